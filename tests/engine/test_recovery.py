"""Ranks that die, freeze, stall or compute nonsense, and hosts that go and come back."""

import ctypes
import json
import os
import re
import shutil
import signal
import sys
import time
from contextlib import closing, suppress

import draft_heads
import psutil
import pytest
import tiny
from hosts import eventually, require_namespaces
from running import Running
from safetensors.numpy import load_file
from serving import ask, serving
from support import MPI_ON_LOOPBACK, YOKE, tool, yoke

pytestmark = pytest.mark.races

PATH = "/v1/completions"
SHORT = {"prompt": "b", "max_tokens": 20, "temperature": 1, "seed": 1}
LONG_STEP = 2000 if "TSAN_OPTIONS" in os.environ else 8000  # tokens that take some seconds
SAMPLED = ["--temp", 1, "--seed", 7]
SPLITS = {
    "pipeline": ["--ranks", 3, "--split", "pipeline"],
    "tensor": ["--ranks", 3, "--split", "tensor"],
    "both": ["--ranks", 4, "--stages", 2],
}


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True, max_position_embeddings=1 << 20)


@pytest.fixture
def begin(tmp_path):
    """Starts a job, of which nothing may be left in the end."""
    jobs, seen = [], []

    class Job(Running):
        stdout = property(lambda self: self.paths[0].read_bytes().decode(errors="ignore"))

        def ranks(self):
            family = psutil.Process(self.process.pid).children(recursive=True)
            seen.extend(process.pid for process in family)
            found = {}
            for process in family:
                with suppress(psutil.Error):
                    if "launch" not in process.cmdline():
                        variables = process.environ()
                        # One that is just starting or ending has none.
                        if rank := variables.get("MLX_RANK") or variables.get("OMPI_COMM_WORLD_RANK"):
                            found[int(rank)] = process.pid
            return found

        def in_mid_reply(self, rank, number):
            """The reply is held meanwhile, so that it cannot end first."""
            eventually(lambda: self.paths[0].stat().st_size)
            pids = self.ranks()
            os.kill(pids[0], signal.SIGSTOP)
            os.kill(pids[rank], number)
            if rank:
                os.kill(pids[0], signal.SIGCONT)
            return pids[rank]

    def begin(*command, **options):
        jobs.append(Job([YOKE, *command], tmp_path, **options))
        return jobs[-1]

    yield begin
    for job in jobs:
        job.process.kill()
        job.process.wait()
    Running.assert_gone(set(seen))


def reply_of(model, *flags, length=600):
    return ["generate", "--model", model, "-m", length, "--threads", 1, *SAMPLED, *flags]


@pytest.mark.parametrize(
    ("split", "rank", "number", "words"),
    [
        ("pipeline", 1, signal.SIGKILL, "lost rank 1 on 127.0.0.1"),
        ("pipeline", 2, signal.SIGSTOP, "rank 2 on 127.0.0.1 has not answered for 1 s"),
        ("tensor", 2, signal.SIGKILL, "lost rank 2 on 127.0.0.1"),
        ("both", 3, signal.SIGSTOP, "rank 3 on 127.0.0.1 has not answered for 1 s"),
    ],
)
def test_a_reply_goes_on_as_if_nothing_had_happened(model, begin, split, rank, number, words):
    command = reply_of(model, *SPLITS[split], "--timeout", 1)
    job = begin(*command)
    job.in_mid_reply(rank, number)
    job.finish(0)
    assert words in job.stderr and job.stdout == yoke(*command).stdout


@pytest.mark.parametrize("family", ["qwen3_5", "muse_spark"])
def test_states_and_windows_are_computed_again(tiny_model, begin, family):
    command = reply_of(tiny_model(family, text=True, max_position_embeddings=4096), "--ranks", 2, length=500)
    job = begin(*command)
    job.in_mid_reply(1, signal.SIGKILL)
    job.finish(0)
    assert "running on 2 of 2" in job.stderr and job.stdout == yoke(*command).stdout


@pytest.mark.parametrize(("split", "drafted"), [("pipeline", True), ("both", False)])
def test_guesses_go_on_after_a_loss(tiny_model, begin, split, drafted):
    model = tiny_model("qwen3_5_text", text=True, predicts=True, max_position_embeddings=4096)
    command = reply_of(model, *SPLITS[split], length=400)
    guesser = ["--speculate", "draft", "--draft-model", model] if drafted else ["--speculate", "mtp"]
    job = begin(*command, *guesser, "--always-guess", "--num-draft-tokens", 3)
    job.in_mid_reply(1, signal.SIGKILL)
    job.finish(0)
    assert "lost rank 1" in job.stderr and job.stdout == yoke(*command, "--speculate", "off").stdout
    accepted, guessed = map(int, re.search(r"(\d+) of (\d+) draft tokens", job.stderr).groups())
    assert guessed > 250 and (accepted > 250 or not drafted)


@pytest.mark.quick_races
def test_a_draft_head_goes_on_after_a_loss(tiny_model, begin, tmp_path):
    model = tiny_model("qwen3_5_text", text=True, predicts=True, max_position_embeddings=4096)
    command, draft = (
        reply_of(model, *SPLITS["both"], length=400),
        draft_heads.make("dflash2", tmp_path / "draft", model),
    )
    job = begin(
        *command, "--speculate", "draft", "--draft-model", draft, "--always-guess", "--num-draft-tokens", 2
    )
    job.in_mid_reply(1, signal.SIGKILL)
    job.finish(0)
    assert "lost rank 1" in job.stderr and job.stdout == yoke(*command, "--speculate", "off").stdout
    assert int(re.search(r"of (\d+) draft tokens", job.stderr)[1]) > 600


def test_a_chat_outlasts_a_loss_between_turns(model, begin):
    command = ["chat", "--model", model, "-m", 30, "--ranks", 2, *SAMPLED]
    chat = begin(*command)
    chat.ask("one")
    os.kill(chat.ranks()[1], signal.SIGKILL)
    chat.process.stdin.write(b"two\n")
    chat.process.stdin.close()
    chat.finish(0)
    assert "lost rank 1" in chat.stderr and chat.stdout == yoke(*command, stdin="one\ntwo\n").stdout


def test_a_pause_of_a_rank_or_of_all_is_no_fault(model, begin):
    job = begin(*reply_of(model, "--ranks", 2, "--timeout", 2))
    follower = job.in_mid_reply(1, signal.SIGSTOP)
    time.sleep(0.5)
    family = [
        job.process.pid,
        *(child.pid for child in psutil.Process(job.process.pid).children(recursive=True)),
    ]
    for number, pause in [(signal.SIGSTOP, 2.5), (signal.SIGCONT, 0)]:
        for pid in family:
            os.kill(pid, number)
        time.sleep(pause)
    job.finish(0)
    assert follower in family and "yoke:" not in job.stderr


def test_a_step_may_take_longer_than_the_timeout(model):
    flags = ["--ranks", 2, "--split", "tensor", "--threads", 1, "--timeout", 0.5, "--restarts", 0]
    flags += ["--prefill-step-size", 8192, "--precise", "--ignore-chat-template", "--json"]
    done = yoke("generate", "--model", model, "-m", 1, "-p", "-", *flags, stdin="a" * LONG_STEP)
    assert len(json.loads(done.stdout)["tokens"]) == 1


def stall(pid):
    """Stops the first thread of a stopped process for good, lets the others go on, and waits for its end."""
    ptrace, seize, interrupt = ctypes.CDLL(None).ptrace, 0x4206, 0x4207
    if sys.platform != "linux" or ptrace(seize, pid, None, None) or ptrace(interrupt, pid, None, None):
        pytest.skip("needs the right to trace a thread on Linux")
    os.kill(pid, signal.SIGCONT)
    eventually(lambda: (change := os.waitpid(pid, os.WNOHANG))[0] and not os.WIFSTOPPED(change[1]), 60)


def test_a_rank_that_answers_but_does_no_work_is_caught(model, begin):
    command = reply_of(model, *SPLITS["pipeline"], "--timeout", 0.5)
    job = begin(*command)
    stall(job.in_mid_reply(1, signal.SIGSTOP))
    job.finish(0)
    assert "rank 1 on 127.0.0.1" in job.stderr and job.stdout == yoke(*command).stdout


@pytest.mark.full
def test_so_is_such_a_leader(model, begin):
    flags = ["--ranks", 2, "--timeout", 0.5, "--prefill-step-size", LONG_STEP // 2, "-p", "a" * 100_000]
    job = begin(*reply_of(model, *flags))
    eventually(lambda: len(pids := job.ranks()) == 2 and psutil.Process(pids[1]).cpu_times().user > 0.5, 200)
    os.kill(leader := job.ranks()[0], signal.SIGSTOP)
    stall(leader)
    job.finish(1)
    assert "rank 0 on 127.0.0.1" in job.stderr.splitlines()[-1]


@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "killed"), (signal.SIGSTOP, "not answered")])
def test_without_its_leader_the_job_ends(model, begin, number, words):
    job = begin(*reply_of(model, "--ranks", 3, "--timeout", 1, length=-1))
    job.in_mid_reply(0, number)
    job.finish(1)
    assert "rank 0 on 127.0.0.1" in (last := job.stderr.splitlines()[-1]) and words in last


def test_under_launch_a_frozen_rank_is_named_and_ends_the_job(model, begin):
    job = begin("launch", "-p", 0, "-n", 3, "--timeout", 1, "--", YOKE, *reply_of(model, length=-1))
    job.in_mid_reply(1, signal.SIGSTOP)
    job.finish(1)
    assert "yoke: rank 1 on 127.0.0.1 has not answered for 1 s\n" in job.stderr


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_under_mpi_a_frozen_rank_is_named_and_ends_the_job(model, begin):
    flags = ["--ranks", 2, "--backend", "mpi", "--timeout", 1]
    job = begin(*reply_of(model, *flags, length=-1), env=os.environ | MPI_ON_LOOPBACK)
    job.in_mid_reply(1, signal.SIGSTOP)
    job.finish(1)
    assert re.search(r"yoke: rank 1 on \S+ has not answered for 1 s", job.stderr)


class Hosts:
    """This computer under three names. `ssh` fails for one that is down, and counts the calls."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "ssh").write_text(
            f'#!/bin/sh\nwhile [ "$1" != -- ]; do shift; done; cd {folder}; echo >>calls\n'
            'mkdir -p $2; cd $2; if [ -e down ]; then echo "no route" >&2; exit 255; fi; echo $$ >agent\n'
            'export HF_HOME="$PWD/home"; exec $HIDING sh -c "$3"\n'
        )
        (folder / "ssh").chmod(0o755)
        listed = [{"ssh": name, "ips": ["127.0.0.1"]} for name in ["localhost", "ash", "elm"]]
        (folder / "hosts.json").write_text(json.dumps(listed))
        self.flags = ["--hostfile", folder / "hosts.json", "--timeout", 1, "--threads", 1]
        self.options = {"env": os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}}

    def switch_off(self, name):
        (self.folder / name / "down").touch()
        agent = psutil.Process(int((self.folder / name / "agent").read_text()))
        for process in [*agent.children(), agent]:
            process.kill()

    def switch_on(self, name):
        (self.folder / name / "down").unlink()


@pytest.fixture
def hosts(tmp_path):
    return Hosts(tmp_path)


def await_hosts(server, *names):
    def serving_them():
        now = server.json("/status")
        return now["status"] == "ok" and tuple(rank["host"] for rank in now["ranks"]) == names and now

    return eventually(serving_them, 60)


def text_of(server, request):
    return server.json(PATH, request)["choices"][0]["text"]


def test_the_survivors_finish_a_stream_and_the_host_is_taken_back(model, hosts):
    request = SHORT | {"max_tokens": 1500}
    with serving(model, *hosts.flags, "--pipeline", "--shares", "1,2,3", **hosts.options) as server:
        expected, first = text_of(server, request), server.json("/status")["ranks"]
        os.kill(first[2]["pid"], signal.SIGSTOP)
        connection = server.send(PATH, request)
        server.await_status(running=1)
        hosts.switch_off("ash")
        assert json.load(connection.getresponse())["choices"][0]["text"] == expected
        assert await_hosts(server, "localhost", "elm")["missing"] == [{"host": "ash", "reason": "no route"}]
        assert server.json("/health") == {"status": "ok", "missing": [{"host": "ash", "reason": "no route"}]}
        hosts.switch_on("ash")
        again = await_hosts(server, "localhost", "ash", "elm")
        assert [rank["layers"] for rank in again["ranks"]] == [rank["layers"] for rank in first]
        assert again["missing"] == [] and text_of(server, request) == expected
        assert server.metric("restarts_total") == 2


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_what_fewer_hosts_saved_on_disk_never_changes_a_reply_once_all_are_back(
    tiny_model, hosts, family, split
):
    """Fewer tensor-parallel ranks round differently, and a shorter pipeline does not."""
    model, cache = tiny_model(family, text=True, max_position_embeddings=4096), hosts.folder / "cache"
    flags = [*hosts.flags, "--split", split, "--prompt-cache-size", 1]
    hosts.options["env"]["YOKE_CACHE"] = str(cache)
    before, during = "a" * 200, "b" * 200

    def save(server, prompt):
        """Asks until the prompt has left memory and comes from the disk."""

        def is_on_disk():
            ask(server, prompt)
            time.sleep(0.05)
            ask(server, "z" * 400)
            return ask(server, prompt)[1] == 192

        eventually(is_on_disk)

    with serving(model, *flags, **hosts.options) as server:
        expected, _ = ask(server, during)
    with serving(model, *flags, disk_cache=True, **hosts.options) as server:
        save(server, before)
        hosts.switch_off("ash")
        await_hosts(server, "localhost", "elm")
        assert ask(server, before)[1] == 192
        save(server, during)
        hosts.switch_on("ash")
        await_hosts(server, "localhost", "ash", "elm")
        assert ask(server, during) == (expected, 192 if split == "pipeline" else 0)


def test_a_server_starts_without_a_late_host_and_says_so(model, hosts):
    (hosts.folder / "ash").mkdir()
    (hosts.folder / "ash" / "down").touch()
    with serving(model, *hosts.flags, "--timeout", 0.5, **hosts.options) as server:
        assert "waiting for ash (no route)" in server.stderr
        await_hosts(server, "localhost", "elm")
        expected = text_of(server, SHORT)
        hosts.switch_on("ash")
        await_hosts(server, "localhost", "ash", "elm")
        assert text_of(server, SHORT) == expected


@pytest.mark.parametrize("flags", [["--pipeline"], ["--split", "tensor"], ["--device", "emulator"]])
def test_the_other_ranks_stay_when_one_is_lost(model, flags):
    with serving(model, "--ranks", 3, "--threads", 1, *flags) as server:
        expected, before = text_of(server, SHORT), server.json("/status")["ranks"]
        os.kill(before[1]["pid"], signal.SIGKILL)
        assert text_of(server, SHORT) == expected
        after = server.await_status(status="ok")["ranks"]
        assert [a["pid"] == b["pid"] for a, b in zip(before, after, strict=True)] == [True, False, True]


def test_a_host_is_taken_back_although_a_reply_goes_on_and_on(model, hosts):
    with serving(model, *hosts.flags, "--timeout", 0.5, **hosts.options) as server:
        hosts.switch_off("elm")
        await_hosts(server, "localhost", "ash")
        with closing(server.send(PATH, SHORT | {"max_tokens": 500_000})):
            server.await_status(running=1)
            hosts.switch_on("elm")
            assert await_hosts(server, "localhost", "ash", "elm")["running"] == 1


def test_too_few_hosts_give_503_until_one_is_back(tmp_path, hosts):
    config = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 6}
    config |= {"num_attention_heads": 4, "vocab_size": 256, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = [*hosts.flags, "--random-weights", "--pipeline", "--memory-limit", "60MB,120MB,70MB"]
    with serving(tmp_path, *flags, "--prefill-step-size", 16, **hosts.options) as server:
        expected = text_of(server, SHORT)
        stream = server.send(PATH, SHORT | {"max_tokens": 200, "stream": True}).getresponse()
        next(stream)
        hosts.switch_off("ash")
        error = json.loads(stream.read().split(b"data: ")[-2])["error"]["message"]
        assert "the host ash is missing (no route)" in error and "does not fit" in error
        assert server.refusal(PATH, SHORT, 503) == error
        health = server.json("/health", status=503)
        assert (health["reason"], health["missing"][0]["host"]) == (error, "ash")
        assert len((tmp_path / "calls").read_text()) < 20 + 2 * (
            time.time() - (tmp_path / "ssh").stat().st_mtime
        )
        hosts.switch_on("ash")
        await_hosts(server, "localhost", "ash", "elm")
        assert text_of(server, SHORT) == expected
        hosts.switch_off("elm")  # the second host keeps its own limit, which is enough
        await_hosts(server, "localhost", "ash")
        assert text_of(server, SHORT) == expected


def test_a_rank_that_keeps_dying_is_left_out_and_a_request_that_keeps_failing_ends(model):
    with serving(model, "--ranks", 2, "--restarts", 1, "--timeout", 30) as server:
        doomed, killed = server.send(PATH, {"prompt": "a" * 900_000}), {None}
        while len(killed) <= 3:
            eventually(lambda: server.json("/status")["ranks"][1]["pid"] not in killed)
            done = server.metric("prompt_tokens_total")
            eventually(lambda done=done: len(killed) == 3 or server.metric("prompt_tokens_total") > done)
            killed.add(pid := server.await_status(status="ok")["ranks"][1]["pid"])
            os.kill(pid, signal.SIGKILL)
        response = doomed.getresponse()
        assert response.status == 503 and "ranks were lost 2 times" in response.read().decode()
        assert "failed too often" in await_hosts(server, "127.0.0.1")["missing"][0]["reason"]
        assert text_of(server, SHORT)


def test_a_model_that_only_the_leader_has_streams_again_for_a_new_plan(model, hosts, tmp_path):
    require_namespaces(["unshare"])
    (leader := tmp_path / "leader").mkdir()
    (leader / "model").symlink_to(model)
    (tmp_path / "hide").write_text(f'mount -t tmpfs none {leader} && exec "$@"')
    hosts.options["env"]["HIDING"] = f"unshare --mount sh {tmp_path}/hide"
    with serving(
        "model", *hosts.flags, "--split", "tensor", "--precise", cwd=leader, **hosts.options
    ) as server:
        expected = text_of(server, SHORT | {"temperature": 0})
        hosts.switch_off("ash")
        await_hosts(server, "localhost", "elm")
        assert text_of(server, SHORT | {"temperature": 0}) == expected
        assert list((tmp_path / "elm").rglob("*.pack"))


@pytest.mark.parametrize(
    ("flags", "name", "place", "rank"),
    [
        ([], "lm_head.weight", (3, 3), 0),
        (["--ranks", 3, "--pipeline", "--shares", "1,9,1"], "model.layers.3.mlp.down_proj.weight", (0, 0), 1),
        (["--ranks", 3, "--split", "tensor"], "model.layers.3.mlp.down_proj.weight", (0, -1), 2),
        (["--ranks", 2, "--split", "tensor"], "lm_head.weight", (-1, 0), 1),
    ],
)
def test_logits_that_are_no_numbers_name_their_rank(tiny_copy, flags, name, place, rank):
    model = tiny.plant_nan(tiny_copy("llama", text=True), name, place)
    said = yoke("generate", "--model", model, *flags, status=1).stderr
    assert f"rank {rank} on " in said and "computed NaN or Inf" in said


@pytest.mark.parametrize("flags", [["--ranks", 2], ["--kv-bits", 8], ["--precise"]])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_they_fail_one_request_and_leave_no_trace(tiny_copy, family, flags):
    model = tiny_copy(family, text=True)
    embedding = next(name for name in load_file(model / "model.safetensors") if "embed_tokens" in name)
    request = SHORT | {"prompt": [5] * 70, "temperature": 0, "logit_bias": {"9": -100}}
    with serving(tiny.plant_nan(model, embedding, (9, 0)), *flags) as server:
        expected = text_of(server, request)
        for _ in range(2):
            assert "rank 0 on" in server.refusal(PATH, {"prompt": [9] * 300}, 500)
        assert text_of(server, request) == expected


def test_a_follower_refuses_a_step_without_its_pages(model):
    done = yoke("launch", "-n", 2, "--", tool("api/tool_bad_step"), model, status=None)
    assert "pages" in done.stdout and "accepted" not in done.stdout, done.stdout + done.stderr
