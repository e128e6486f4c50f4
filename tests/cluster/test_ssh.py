"""Jobs through a real sshd, between two network namespaces."""

# ruff: noqa: F811

import json
import os
import shutil
import signal

import pytest
from hosts import FAR, NEAR, NOWHERE, eventually, two_hosts  # noqa: F401
from support import YOKE, tool, yoke

ACT = [tool("cli/tool_ranks"), "act"]
AWKWARD = 'it\'s "$(echo a)" `echo b`; \\ ! * é'


def test_ranks_on_two_hosts_exchange_messages(two_hosts):
    done = two_hosts.yoke(
        "launch", "--hosts", f"{NEAR},far", "-n", 2, "--", tool("comm/tool_group"), "exchange"
    )
    assert sorted(done.stdout.splitlines()) == [
        f"rank {rank} of 4 on {host} is local rank {rank % 2} of 2"
        for rank, host in enumerate([NEAR, NEAR, "far", "far"])
    ]
    two_hosts.assert_idle()


@pytest.mark.parametrize("name", ["far", "far-link-local", f"root@{FAR}"])
def test_addresses_are_found_without_a_hostfile(two_hosts, name):
    done = two_hosts.yoke("launch", "--hosts", f"127.0.0.1,{name}", "--", "sh", "-c", "cat $MLX_HOSTFILE")
    assert done.stdout.splitlines() == [json.dumps([[f"{NEAR}:32323"], [f"{FAR}:32324"]])] * 2


def test_text_stays_text(two_hosts, tmp_path):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    program = shutil.copy(YOKE, folder)
    words = [AWKWARD, "", "two\nlines", "-n", "x" * 100000]
    script = 'printf "%s|" "$(pwd)" "$A" "$@"'
    flags = ["--hosts", "far", "--env", f"A={AWKWARD}"]
    done = two_hosts.run(program, "launch", *flags, "--", "sh", "-c", script, "sh", *words, cwd=folder)
    assert done.stdout.split("|") == [str(folder), AWKWARD, *words, ""]


@pytest.mark.parametrize("name", ["-oX", "me@-oX", "a b", "a\nb", "$(a)", "`a`", "a'b", "a|b", "a*", "a\0b"])
def test_a_hostfile_gives_ssh_only_names(tmp_path, name):
    (tmp_path / "hosts.json").write_text(json.dumps([{"ssh": name}]))
    done = yoke("launch", "--hostfile", tmp_path / "hosts.json", "--", "true", env={"PATH": ""}, status=1)
    assert "is not a host name" in done.stderr or "needs a name" in done.stderr


@pytest.mark.parametrize("word", [":", "--mca", "-gmca"])
def test_no_word_of_the_command_becomes_mpiruns(word):
    done = yoke("launch", "--backend", "mpi", "--", "echo", word, "a", "b", env={"PATH": ""}, status=1)
    assert f"mpirun would take the word '{word}'" in done.stderr


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_secret_is_on_no_command_line_and_nothing_outlives_the_launcher(two_hosts, begin, number, status):
    script = 'echo "$YOKE_SECRET rank $MLX_RANK pid $$"; sleep 600; true'
    job = begin(*two_hosts.command(YOKE, "launch", "--hosts", two_hosts.both, "--", "sh", "-c", script))
    assert job.pids(2)[1] in two_hosts.far.processes()
    secret = job.stdout.split()[0]
    assert len(secret) == 64 and not any(secret in line for line in two_hosts.processes().values())
    os.killpg(job.process.pid, number)
    job.finish(status)
    two_hosts.assert_idle()


def test_the_token_of_hf_auth_login_goes_to_every_host(two_hosts, begin, tmp_path):
    (tmp_path / "token").write_text("made-up\n")
    command = two_hosts.command(*ACT, "--hosts", "far,localhost", "--show", "HF_TOKEN")
    job = begin(*command, env=os.environ | {"HF_TOKEN": "", "HF_TOKEN_PATH": str(tmp_path / "token")})
    job.pids(2)
    assert job.stdout.endswith("value made-up\n")
    job.process.stdin.write(b"exit 0\n")
    job.finish(0)


def test_an_error_names_a_remote_rank_0(two_hosts):
    done = two_hosts.yoke("generate", "/no/such/folder", "--hosts", "far,localhost", status=1)
    assert "yoke: rank 0 on far: there is no folder" in done.stderr


def test_a_remote_rank_0_stands_in_for_the_command(two_hosts, begin):
    command = two_hosts.command(*ACT, "--hosts", "far,localhost", "--show", "HF_TOKEN")
    job = begin(*command, env=os.environ | {"HF_TOKEN": "made-up"})
    job.pids(2)
    assert job.stdout.startswith("rank 0 of 2 on far, 1 here") and job.stdout.endswith("value made-up\n")
    job.ask("catch")
    os.killpg(job.process.pid, signal.SIGINT)
    eventually(lambda: job.ask("count") == "caught 1")
    job.process.stdin.write(b"exit 2\n")
    job.finish(2)
    assert "rank 0 has its reasons\n" in job.stderr and "yoke:" not in job.stderr
    two_hosts.assert_idle()


def test_a_broken_connection_ends_the_job_on_both_hosts(two_hosts, begin):
    job = begin(*two_hosts.command(*ACT, "--hosts", two_hosts.both))
    job.pids(2)
    [ssh] = [pid for pid, line in two_hosts.near.processes().items() if "BatchMode" in line]
    os.kill(ssh, signal.SIGKILL)
    job.finish(1)
    assert f"yoke: lost rank 1 on {FAR}: ssh was killed by signal 9" in job.stderr
    two_hosts.assert_idle()


def test_an_unreachable_host_is_named(two_hosts):
    done = two_hosts.run(*ACT, "--hosts", f"localhost,far,{NOWHERE}", status=1, timeout=60)
    assert done.stderr.startswith(f"yoke: cannot start rank 2 on {NOWHERE}: ssh: connect to host")
    assert done.stdout == ""
    two_hosts.assert_idle()


def test_an_address_that_the_host_lacks_is_named(two_hosts, tmp_path):
    path = tmp_path / "hosts.json"
    path.write_text(json.dumps([{"ssh": "localhost"}, {"ssh": "far", "ips": [NOWHERE]}]))
    done = two_hosts.run(*ACT, "--hostfile", path, status=1)
    assert f"cannot start rank 1 on far: cannot listen on {NOWHERE}" in done.stderr
