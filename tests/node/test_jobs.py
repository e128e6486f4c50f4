"""Models on paired machines that come, go and come back."""

import json
import os
import signal
import sys
import time

import psutil
import pytest
from hosts import eventually
from nodes import Installed, await_hosts, weights_read
from serving import serving
from support import yoke

PATH = "/v1/completions"
REQUEST = {"prompt": "b" * 200, "max_tokens": 20, "temperature": 1, "seed": 1}
QUICK = ["--timeout", 1, "--threads", 1]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of bytes read")


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True, max_position_embeddings=1 << 20)


def text_of(server):
    return server.json(PATH, REQUEST)["choices"][0]["text"]


def assert_idle(*nodes):
    eventually(lambda: all(len(node.processes()) == 1 for node in nodes))


def test_commands_run_on_named_machines_and_on_all_that_answer(machines, model, tmp_path):
    ash, elm, oak = machines("ash", "elm", "oak")
    command = ["generate", model, "-p", "hello", "-m", 20, "--json"]
    expected = json.loads(yoke(*command).stdout)["text"]

    def hosts_of(*flags):
        result = json.loads(elm.yoke(*command, *flags).stdout)
        assert result["text"] == expected
        return [rank["host"] for rank in result["ranks"]]

    assert hosts_of("--hosts", "all") == ["elm", "ash", "oak"]
    assert hosts_of("--hosts", "oak,ash,ash") == ["oak", "ash", "ash"]
    elm.yoke("doctor", "--hosts", "all", "--output", hostfile := tmp_path / "hosts.json", "--verify", model)
    assert hosts_of("--hostfile", hostfile) == ["elm", "ash", "oak"]
    oak.stop()
    assert hosts_of("--hosts", "all") == ["elm", "ash"]
    error = elm.yoke(*command, "--hosts", "elm,oak", status=1).stderr
    assert "cannot start rank 1 on oak: its node cannot be reached" in error
    assert "only model commands" in elm.yoke("launch", "--hosts", "all", "true", status=2).stderr
    assert_idle(ash, elm)


def test_the_leader_uses_its_files_while_followers_get_none(machines, model, tmp_path):
    ash, _ = machines("ash", "elm")
    (tmp_path / "train.jsonl").write_text('{"text": "hello there"}\n' * 8)
    (tmp_path / "valid.jsonl").write_text('{"text": "hello"}\n' * 8)
    (tmp_path / "text").write_text("hello there " * 100)
    (tmp_path / "lora.yaml").write_text("iters: 2\n")
    for words in [
        ["lora", "--train", "--data", ".", "-c", "lora.yaml", "--num-layers", 2, "--batch-size", 2],
        [
            "lora",
            "--train",
            "--data",
            ".",
            "--iters",
            1,
            "--num-layers",
            2,
            "--adapter-path",
            "more",
            "--resume-adapter-file",
            "adapters/adapters.safetensors",
        ],
        ["cache_prompt", "-p", "hello", "--prompt-cache-file", "cache.safetensors"],
        ["generate", "-p", "a", "-m", 2, "--prompt-cache-file", "cache.safetensors"],
        ["generate", "-p", "a", "-m", 2, "--adapter-path", "adapters"],
        ["perplexity", "--data", "text", "--sequence-length", 64],
        ["logits", "--tokens", "1,2,3", "-o", "logits.safetensors"],
        ["plan"],
        ["pull"],
    ]:
        ash.yoke(*words, "--model", model, "--hosts", "all", cwd=tmp_path)


def test_a_server_waits_for_a_late_machine_and_takes_in_a_new_one(machines, model, tmp_path):
    ash, elm, oak = machines("ash", "elm", "oak")
    elm.stop()
    with serving(model, "--hosts", "all", *QUICK, **ash.options) as server:
        assert "waiting for elm (its node cannot be reached" in server.stderr
        assert [each["host"] for each in await_hosts(server, "ash", "oak")["missing"]] == ["elm"]
        expected = text_of(server)
        elm.start()
        await_hosts(server, "ash", "elm", "oak")
        (fir,) = machines("fir")
        assert await_hosts(server, "ash", "elm", "oak", "fir")["missing"] == []
        fir.yoke("nodes", "--remove", "oak")
        assert await_hosts(server, "ash", "elm", "fir")["missing"] == []
        assert text_of(server) == expected
        assert_idle(oak)
    assert_idle(ash, elm, fir)


def test_a_server_that_needs_a_late_machine_says_so_until_it_comes(machines, tmp_path):
    ash, elm = machines("ash", "elm")
    config = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 4, "vocab_size": 256, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    elm.stop()
    flags = ["--random-weights", "--memory-limit", "70MB", "--prefill-step-size", 16, "--timeout", 0.5]
    server = Installed(ash, tmp_path, "--hosts", "ash,elm", *flags)
    eventually(lambda: server.paths[1].exists() and "does not fit" in server.stderr)
    assert server.json("/health", status=503)["missing"][0]["host"] == "elm"
    elm.start()
    await_hosts(server, "ash", "elm")


@needs_linux
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
def test_an_installed_server_comes_back_and_healthy_ranks_keep_their_weights(machines, model, split):
    ash, elm, oak = machines("ash", "elm", "oak")
    server = Installed(ash, model, "--hosts", "all", "--split", split, *QUICK)
    pids = [rank["pid"] for rank in await_hosts(server, "ash", "elm", "oak")["ranks"]]
    expected, read = text_of(server), weights_read(pids[1])

    def outlast(victims):
        nonlocal pids
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        ranks = eventually(
            lambda: (
                (now := await_hosts(server, "ash", "elm", "oak")["ranks"])
                and not {rank["pid"] for rank in now} & {*victims}
                and now
            )
        )
        assert text_of(server) == expected
        kept, pids = (
            [a == b["pid"] for a, b in zip(pids, ranks, strict=True)],
            [rank["pid"] for rank in ranks],
        )
        return kept

    assert outlast([pids[2]]) == [True, True, False]
    assert outlast([pids[0]]) == [False, True, True]
    assert outlast([pids[0], psutil.Process(pids[0]).parent().parent().pid]) == [False, True, True]
    ash.kill()
    ash.start()
    assert outlast([]) == [False, True, True]
    assert weights_read(pids[1]) - read < (model / "model.safetensors").stat().st_size / 20
    assert "stopped and removed" in ash.yoke("server", "--uninstall").stdout
    assert_idle(ash, elm, oak)
    assert not (ash.home / "server.json").exists()


def test_a_new_leader_with_other_files_gets_no_old_weights(machines, tiny_copy):
    from safetensors.numpy import load_file, save_file

    ash, elm = machines("ash", "elm")
    model = tiny_copy("llama", text=True, max_position_embeddings=4096)
    server = Installed(ash, model, "--hosts", "all", *QUICK)
    leader = await_hosts(server, "ash", "elm")["ranks"][0]["pid"]
    before, weights = text_of(server), load_file(model / "model.safetensors")
    save_file({name: array * (1 - 2 * ("down" in name)) for name, array in weights.items()}, model / "new")
    (model / "new").replace(model / "model.safetensors")
    os.kill(leader, signal.SIGKILL)
    eventually(lambda: await_hosts(server, "ash", "elm")["ranks"][0]["pid"] != leader)
    with serving(model) as alone:
        assert text_of(server) == text_of(alone) != before


def test_a_follower_whose_leader_is_gone_gives_way_to_another_job(machines, model):
    ash, elm = machines("ash", "elm")
    server = Installed(ash, model, "--hosts", "all", *QUICK)
    await_hosts(server, "ash", "elm")
    ash.kill()
    eventually(lambda: list((elm.home / "agents").glob("*.orphan")))
    (ash.home / "server.json").unlink()
    ash.start()
    ash.yoke("generate", model, "--hosts", "all", "-p", "a", "-m", 2)
    assert_idle(ash, elm)


def test_a_killed_launcher_leaves_no_rank_and_a_stopped_node_none_of_its_own(machines, model):
    ash, elm, oak = machines("ash", "elm", "oak")
    with serving(model, "--hosts", "all", *QUICK, **ash.options) as server:
        oak.stop()
        eventually(lambda: not oak.processes())
        server.process.kill()
        server.process.wait()
    assert_idle(ash, elm)


def test_a_launcher_killed_while_a_frozen_follower_is_recalled_leaves_no_process(machines, model):
    ash, elm, oak = machines("ash", "elm", "oak")
    with serving(model, "--hosts", "all", *QUICK, **ash.options) as server:
        (frozen,), (lost,) = elm.ranks(), oak.ranks()
        frozen.suspend()
        lost.kill()
        eventually(lambda: "starting the ranks again" in server.stderr)
        time.sleep(0.2)  # The recall arrives, and the follower's timeout has yet to end.
        server.process.kill()
        server.process.wait()
    assert_idle(ash, elm, oak)


@pytest.mark.full
def test_a_machine_that_would_only_slow_the_job_is_left_out(machines, tmp_path):
    ash, elm = machines("ash", "elm")
    elm.stop()
    elm.variables["YOKE_ISA"] = "plain"
    elm.start()
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 8, "vocab_size": 256, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--random-weights", "--hosts", "all", "--threads", 1]
    with serving(tmp_path, *flags, **ash.options) as server:
        assert await_hosts(server, "ash")["missing"] == [
            {"host": "elm", "reason": "it would only slow the job"}
        ]
    with serving(
        tmp_path, *flags, "--memory-limit", "130MB", "--prefill-step-size", 16, **ash.options
    ) as server:
        await_hosts(server, "ash", "elm")
