import hashlib
import json
import os
import random
import signal
import socket
import subprocess
import sys

import pytest
from hosts import eventually
from support import YOKE, run, tool, yoke

LOCAL = {"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}
LAUNCH = ["launch", "-p", 0]

# Each rank has a child of its own, and gives the child's id.
LINGER = 'sleep 600 & echo "rank $MLX_RANK pid $!"; wait'

ALL_SUM = """
import mlx.core as mx
world = mx.distributed.init(strict=True, backend="ring")
print(world.rank(), world.size(), mx.distributed.all_sum(mx.full(100000, world.rank() + 1)).max().item())
"""


def shell(script, *flags, **options):
    return yoke(*LAUNCH, *flags, "--", "sh", "-c", script, **options)


def with_hostfile(folder, content, *flags, script="true", **options):
    path = folder / "hosts.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return shell(script, "--hostfile", path, *flags, **options)


def test_help_explains_the_flags():
    text = yoke("launch", "--help").stdout
    assert all(flag in text for flag in ["--hosts", "--hostfile", "--repeat-hosts", "--env", "--cwd"])
    assert "launch" in yoke("--help").stdout


def test_a_real_mlx_program_runs():
    pytest.importorskip("mlx.core")
    flags = ["-n", 3, "--connections-per-ip", 2, "--python", sys.executable]
    lines = yoke(*LAUNCH, *flags, "--", "-c", ALL_SUM, env={"PYTHONUNBUFFERED": ""}).stdout.splitlines()
    assert sorted(lines) == ["0 3 6", "1 3 6", "2 3 6"]


def mlx_launch(*arguments, **options):
    pytest.importorskip("mlx.core")
    main = "from mlx._distributed_utils.launch import main; main()"
    return run(sys.executable, "-c", main, *arguments, **options)


def test_the_environment_is_that_of_mlx_launch(tmp_path):
    hosts = [{"ssh": "127.0.0.1", "ips": ["127.0.0.1", "127.0.0.1"], "rdma": [None, "rdma_en2"]}, LOCAL]
    path = tmp_path / "hosts.json"
    path.write_text(json.dumps({"backend": "jaccl", "envs": ["A=file", "B=x=y z", "C"], "hosts": hosts}))
    script = 'echo "$MLX_RANK,$A,$B,${C-unset},$MLX_RING_VERBOSE,$PWD,$(cat "$MLX_HOSTFILE")"'
    flags = ["--hostfile", path, "--backend", "ring", "--env", "A=flag", "--verbose", "--cwd", tmp_path]
    flags += ["-p", 21000 + os.getpid() % 9000, "--connections-per-ip", 2, "--", "sh", "-c", script]
    expected = sorted(mlx_launch(*flags, env={"TMPDIR": str(tmp_path)}).stdout.splitlines())
    assert len(expected) == 2
    assert sorted(yoke("launch", *flags).stdout.splitlines()) == expected


def test_ranks_join_under_mlx_launch(tmp_path):
    env = {"YOKE_SECRET": "a secret of the tests", "TMPDIR": str(tmp_path)}
    flags = ["-n", 2, "--backend", "ring", "-p", 21010 + os.getpid() % 9000]
    assert (
        mlx_launch(*flags, "--", tool("comm/tool_group"), "exchange", env=env).stdout.count(" of 2 on ") == 2
    )


def test_each_job_has_its_own_secret_and_leaves_no_file(tmp_path):
    jobs = [
        shell("echo $YOKE_SECRET", "-n", 2, env={"TMPDIR": str(tmp_path)}).stdout.split() for _ in range(2)
    ]
    assert jobs[0][0] == jobs[0][1] != jobs[1][0] == jobs[1][1]
    assert len(jobs[0][0]) == 64
    assert list(tmp_path.iterdir()) == []


def test_input_reaches_every_rank_that_wants_it():
    data = random.Random(1).randbytes(5 << 20)
    program = """
import hashlib, os, sys
if os.environ["MLX_RANK"] != "0":
    os.write(1, hashlib.sha256(sys.stdin.buffer.read()).hexdigest().encode() + b" ")
"""
    done = yoke(*LAUNCH, "-n", 3, "--", sys.executable, "-c", program, stdin=data)
    assert done.stdout.split() == [hashlib.sha256(data).hexdigest()] * 2


def test_a_rank_that_does_not_read_holds_up_no_other(tmp_path):
    script = "if [ $MLX_RANK = 0 ]; then wc -c; touch done; else until [ -e done ]; do sleep 0.1; done; fi"
    assert int(shell(script, "-n", 2, stdin=bytes(5 << 20), cwd=tmp_path, timeout=60).stdout) == 5 << 20


def test_output_is_complete_and_stays_on_its_stream():
    done = shell("cat; echo aside >&2", stdin="".join(f"{i}\n" for i in range(500000)))
    assert done.stdout.split() == [str(i) for i in range(500000)]
    assert done.stderr == "aside\n"


@pytest.mark.parametrize(
    ("action", "words"), [("exit 7", "exited with status 7"), ("kill -9 $$", "was killed by signal 9")]
)
def test_a_failed_rank_ends_the_job_and_is_named(action, words):
    done = shell(f"if [ $MLX_RANK = 1 ]; then {action}; fi; sleep 600", "-n", 3, status=1, timeout=60)
    assert done.stderr.startswith(f"yoke: rank 1 on 127.0.0.1 {words}")
    assert done.stderr.count("rank") == 1


@pytest.mark.parametrize(
    ("number", "status", "script"),
    [
        (signal.SIGINT, 130, LINGER),
        (signal.SIGHUP, 129, LINGER),
        (signal.SIGKILL, -9, LINGER),
        (signal.SIGKILL, -9, 'trap "" TERM; ' + LINGER),
    ],
    ids=["interrupt", "hangup", "kill", "stubborn"],
)
def test_no_process_outlives_the_launcher(begin, number, status, script):
    job = begin(YOKE, *LAUNCH, "-n", 2, "--", "sh", "-c", script)
    pids = job.pids(2)
    os.killpg(job.process.pid, number)
    job.finish(status)
    job.assert_gone(pids)
    assert job.stderr == ""


@pytest.mark.parametrize("close", [True, False])
def test_a_reader_that_left_or_stalled_does_not_keep_the_job(close):
    command = [YOKE, "launch", "--", "yes"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as job:
        assert job.stdout.readline() == b"y\n"
        job.stdout.close() if close else job.terminate()
        eventually(lambda: job.poll() is not None)
        assert job.returncode == (1 if close else 143)
        assert (b"cannot write to standard output" in job.stderr.read()) == close


def test_what_stops_a_rank_from_starting_is_named(tmp_path):
    error = yoke(*LAUNCH, "-n", 3, "no-such-program", status=1).stderr
    assert error.count("on 127.0.0.1: cannot run no-such-program") == 1
    assert "cannot enter the folder" in shell("true", "--cwd", tmp_path / "absent", status=1).stderr
    assert "port 65536" in shell("true", "-n", 2, "-p", 65535, status=1).stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        error = shell("true", "-n", 2, "-p", port, status=1).stderr
    # Another test's connection may have the next port, and either rank may be first to fail.
    assert any(
        f"rank {rank} on 127.0.0.1: cannot listen on 127.0.0.1:{port + rank}" in error for rank in (0, 1)
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "name the program"),
        (["--backend", "nccl", "true"], "not 'nccl'"),
        (["--backend", "jaccl", "-n", "2", "true"], "jaccl needs a hostfile"),
        (["--backend", "shm", "--hosts", "localhost,elm", "true"], "the ranks are on localhost and elm"),
        (["--backend", "mpi", "--hosts", "me@elm", "true"], "no user in 'me@elm'"),
        (["--mpi-arg=-v", "true"], "needs --backend mpi"),
        (["--nccl-port=1", "true"], "not supported"),
        (["--env", "A B=1", "true"], "NAME=VALUE"),
        (["--hosts", "localhost,,localhost", "true"], "name is empty"),
        (["--hosts", "-V", "true"], "not a host name"),
        (["--hosts", "a;b", "true"], "not a host name"),
        (["--hosts", "localhost,localhost", "-n", "65", "true"], "at most 128"),
        (["--hosts", "localhost", "--hostfile", "f", "true"], "not both"),
    ],
)
def test_usage_errors(flags, words):
    assert words in yoke("launch", *flags, status=2).stderr


def test_print_python():
    assert yoke("launch", "--print-python", "--python", "/a/b").stdout == "/a/b\n"
    assert os.access(yoke("launch", "--print-python").stdout.strip(), os.X_OK)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_saved_on_windows_works(tmp_path, encoding):
    text = json.dumps({"envs": ["A=é"], "hosts": [LOCAL, {"ssh": "localhost"}]}, indent=1, ensure_ascii=False)
    content = text.replace("\n", "\r\n").encode(encoding)
    done = with_hostfile(tmp_path, content, script="echo $YOKE_HOSTS $A")
    assert done.stdout == "127.0.0.1,localhost é\n" * 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "cut off"),
        (b"localhost slots=2\n", "not valid JSON"),
        ([], "lists no hosts"),
        ({"host": [LOCAL]}, "lists no hosts"),
        ([LOCAL, "localhost"], "rank 1: it needs a name"),
        ([{"ssh": "localhost\0x"}], "needs a name"),
        ([{"ssh": "localhost", "ips": "127.0.0.1"}], '"ips" must be a list'),
        ([{"ssh": "localhost", "ips": ["localhost"]}], "not an IP address"),
        ([{"ssh": "localhost", "ips": ["127.0.0.1"] * 17}], "at most 16"),
        ([LOCAL] * 129, "at most 128"),
        ({"hosts": [LOCAL], "envs": {"A": "b"}}, '"envs" must be a list'),
        ({"hosts": [LOCAL], "backend": 1}, '"backend" must be a string'),
        ({"hosts": [LOCAL], "backend": "nccl"}, "'nccl' is not supported"),
    ],
)
def test_a_bad_hostfile_is_explained(tmp_path, content, words):
    error = with_hostfile(tmp_path, content, status=1).stderr
    assert "hosts.json" in error and words in error


def with_ssh(folder, script, **options):
    """Launches on a host whose ssh is this script, in which $line is the remote command."""
    (folder / "ssh").write_text(f"#!/bin/sh\nfor line; do :; done\n{script}\n")
    (folder / "ssh").chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", "SSH_CONNECTION": "127.0.0.1 1 127.0.0.1 22"}
    return shell("echo ran", "--hosts", "elm", env=env, **options)


def test_a_talkative_login_script_does_no_harm(tmp_path):
    assert with_ssh(tmp_path, 'seq 50000; printf Welcome; eval "$line"').stdout == "ran\n"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo 'yoke: not found' >&2; exit 127", "yoke: not found\nInstall yoke there"),
        (r"printf '\001yoke agent 0.0.1\n'; sleep 600", "it has yoke 0.0.1"),
        ('unset SSH_CONNECTION; eval "$line"', "its IP address is unknown"),
    ],
)
def test_an_unfit_host_is_explained(tmp_path, script, words):
    assert f"cannot start rank 0 on elm: {words}" in with_ssh(tmp_path, script, status=1).stderr
