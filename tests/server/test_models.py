"""A server of several models."""

import contextlib
import json
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ollama
import psutil
import pytest
import tiny
from hosts import eventually
from safetensors.numpy import load_file, save_file
from serving import CHAT, serving, user
from support import SANITIZED, yoke

GREEDY = {"temperature": 0, "max_tokens": 6}
TWO_RANKS = ["--ranks", 2, "--split", "tensor"]
# With its requests, each of the models needs about 120 MB on rank 0.
ROOM_FOR_TWO = 300_000_000


@pytest.fixture(scope="module")
def models(endless, tmp_path_factory):
    """Three that say different things, and an adapter of the first."""
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        shutil.copytree(endless, folder / name)
        tiny.edit_config(folder / name, max_position_embeddings=1024)
        weights = load_file(folder / name / "model.safetensors")
        weights["lm_head.weight"] = np.random.default_rng(seed).permutation(weights["lm_head.weight"])
        save_file(weights, folder / name / "model.safetensors")
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text(json.dumps({"text": "z" * 40}) + "\n")
    flags = ["--data", folder / "data", "--iters", 8, "--batch-size", 1, "--learning-rate", 0.01]
    yoke("lora", "--model", folder / "a", "--train", *flags, "--adapter-path", folder / "tuned")
    return folder


def several(models, *flags, more=""):
    listed = f"b={models / 'b'},c={models / 'c'}{more}"
    return serving(models / "a", "--served-model-name", "a", "--models", listed, *flags)


def states(server):
    return {status["model"]: status["state"] for status in server.json("/status")["models"]}


def loaded(server):
    return {name for name, state in states(server).items() if state != "unloaded"}


def say(server, model, text="Hello", api="chat"):
    """Gives the model that answered, and its text."""
    body = {"model": model, "messages": user(text)} | GREEDY
    if api == "stream":
        events = server.events(CHAT, body)
        return events[0]["model"], "".join(e["choices"][0]["delta"].get("content", "") for e in events)
    if api == "messages":
        reply = server.json("/v1/messages", body)
        return reply["model"], "".join(block["text"] for block in reply["content"])
    if api == "ollama":
        lines = server.fetch("/api/chat", body | {"options": {"temperature": 0, "num_predict": 6}}).text
        parts = [json.loads(line) for line in lines.split("\n") if line]
        return parts[-1]["model"].removesuffix(":latest"), "".join(
            part["message"]["content"] for part in parts
        )
    reply = server.json(CHAT, body)
    return reply["model"], reply["choices"][0]["message"]["content"]


def rank_memory(server):
    """For each rank: the limits of all its processes, and what they hold. The router counts for rank 0."""
    router = psutil.Process(server.process.pid)
    limits, resident = [0, 0], [router.memory_info().rss, 0]
    for process in router.children(recursive=True):
        with contextlib.suppress(psutil.Error, KeyError, ValueError):
            environment, words = process.environ(), process.cmdline()
            rank = int(environment["MLX_RANK"])
            # A clone that has not called exec, such as LeakSanitizer's tracer, has its parent's memory.
            if environment == psutil.Process(process.ppid()).environ():
                continue
            limits[rank] += int(words[words.index("--memory-limit") + 1].split(",")[rank])
            resident[rank] += process.memory_info().rss
    return limits, resident


def test_three_models_of_which_two_fit_serve_500_mixed_requests(models):
    texts = [f"Question {number}: " + "x" * number * 9 for number in range(10)]
    expected = {}
    for name in "abc":
        with serving(models / name, *TWO_RANKS) as alone:
            expected |= {(name, text): say(alone, name, text)[1] for text in texts}
    assert all(len({expected[name, text] for name in "abc"}) == 3 for text in texts)
    chance = random.Random(0)
    apis = ["chat", "stream", "messages", "ollama"]
    requests = [(chance.choice("abc"), chance.choice(texts), chance.choice(apis)) for _ in range(500)]
    samples, done = [], threading.Event()
    with (
        several(models, *TWO_RANKS, "--memory-limit", ROOM_FOR_TWO) as server,
        ThreadPoolExecutor(25) as pool,
    ):

        def sample():
            while not done.wait(0.05):
                samples.append(rank_memory(server))

        sampler = pool.submit(sample)
        try:
            replies = list(pool.map(lambda request: say(server, *request), requests))
        finally:
            done.set()
        sampler.result()
        assert replies == [(name, expected[name, text]) for name, text, _ in requests]
        assert server.metric('requests_total{status="200"}') == 500 and server.stderr.count("Unloaded") > 5
    assert max(max(limits) for limits, _ in samples) in range(ROOM_FOR_TWO * 9 // 10, ROOM_FOR_TWO + 1)
    assert SANITIZED or max(max(resident) for _, resident in samples) < ROOM_FOR_TWO


def test_the_least_recently_used_leaves_and_listing_loads_nothing(models):
    with several(models, "--memory-limit", ROOM_FOR_TWO) as server:
        client = ollama.Client(server.url, trust_env=False)
        assert [model.id for model in server.openai().models.list()] == ["a", "b", "c"]
        assert [model.model for model in client.list().models] == ["a:latest", "b:latest", "c:latest"]
        shown = client.show("c:latest")
        assert (
            shown.capabilities == ["completion", "tools"] and shown.modelinfo["llama.context_length"] == 1024
        )
        assert server.json("/v1/models/b")["max_model_len"] == 1024 and loaded(server) == {"a"}
        for name in "bac":
            assert say(server, name)[0] == name
        assert [model.model for model in client.ps().models] == ["a:latest", "c:latest"]
        assert server.metric('generated_tokens_total{model="c"}') == 6
        assert server.metric('rank_up{model="a",rank="0"}') == 1

        for name in "gpt-4o", str(models / "b"), "HuggingFaceTB/SmolLM2-135M-Instruct":
            assert say(server, name) == say(server, "a")
        assert "no model" in server.refusal("/models/load", {"model": str(models / "b")}, 404)
        assert "messages" in server.refusal(CHAT, {"model": "c", "stream": True})

        assert client.generate("c", keep_alive=0).done_reason == "unload"
        eventually(lambda: loaded(server) == {"a"})
        assert server.json("/models/load", {"model": "b"})["success"] and states(server)["b"] == "loaded"
        server.json("/models/unload", {"model": "a"})
        eventually(lambda: loaded(server) == {"b"})
        assert server.json("/health") == {"status": "ok"}
        client.generate("b", "Hello", keep_alive="200ms", options={"num_predict": 1})
        eventually(lambda: not loaded(server))
        assert "duration" in server.json("/api/chat", {"keep_alive": "soon"}, 400)["error"]


def test_adapters_and_embedding_models_beside_it_leave_when_idle(models, embedder):
    with serving(models / "a", "--adapter-path", models / "tuned") as alone:
        tuned = say(alone, "a")[1]
    more = f",{models / 'tuned'},e={embedder}"
    with several(models, "--idle-seconds", 0.5, "--api-key", "secret", more=more) as server:
        assert "API key" in server.refusal(CHAT, {"model": "b"}, 401)
        send = server.send
        server.send = lambda path, body, _, method: send(path, body, {"x-api-key": "secret"}, method)
        assert say(server, str(models / "tuned")) == (str(models / "tuned"), tuned) != say(server, "a")
        assert say(server, "a")[1] != tuned
        reply = server.json("/v1/embeddings", {"model": "text-embedding-3-small", "input": "a"})
        assert reply["model"] == "e" and np.linalg.norm(reply["data"][0]["embedding"]) == pytest.approx(1)
        assert server.json("/v1/rerank", {"query": "a", "documents": ["b"]})["model"] == "e"
        assert server.json("/api/show", {"model": "e"})["capabilities"] == ["embedding"]
        eventually(lambda: loaded(server) == {"a"})


@pytest.mark.parametrize("routed", [False, True], ids=["one model", "several"])
def test_a_client_that_has_its_reply_finds_it_counted(models, routed):
    counted = 'requests_total{status="200"}'
    with several(models) if routed else serving(models / "a") as server:
        for number, api in enumerate(["chat", "stream", "messages", "ollama"] * 25):
            say(server, "a", api=api)
            assert server.metric(counted) == number + 1
            assert routed or server.stderr.count(" generated, ") == number + 1
        for _ in range(100):  # as OpenAI's clients do, these leave at the last event
            connection = server.send(CHAT, {"messages": user("Hello"), "stream": True} | GREEDY)
            with contextlib.closing(connection), connection.getresponse() as response:
                assert b"data: [DONE]\n" in iter(response.readline, b"")
        eventually(lambda: server.metric(counted) == 200)


def hold(server, name):
    """A stream that does not end."""
    connection = server.send(
        CHAT, {"model": name, "messages": user("Go on"), "stream": True, "max_tokens": -1}
    )
    return connection, connection.getresponse()


def test_streams_are_kept_alive_while_their_model_waits_for_memory(endless, models):
    with serving(endless, "--models", f"b={models / 'b'}", "--memory-limit", "170MB") as server:
        holder, _ = hold(server, "default")
        body = {"model": "b", "messages": user("Hello"), "stream": True} | GREEDY
        waiting = {
            path: server.send(path, body).getresponse() for path in [CHAT, "/v1/messages", "/api/chat"]
        }
        refused = server.send(CHAT, body | {"messages": user("x" * 2000)}).getresponse()
        assert (
            waiting[CHAT].readline() == b": loading\n"
            and not json.loads(waiting["/api/chat"].readline())["done"]
        )
        assert b"event: ping\n" in [waiting["/v1/messages"].readline() for _ in range(3)]
        holder.close()
        for response, end in zip(waiting.values(), [b"[DONE]", b"message_stop", b'"done":true'], strict=True):
            assert end in response.read()
        assert b"context_length_exceeded" in refused.read()


def test_a_model_that_fails_takes_no_other_with_it(endless, models, tmp_path):
    broken = shutil.copytree(models / "b", tmp_path / "broken")
    with serving(models / "a", "--models", f"broken={broken},long={endless}", "--ranks", 2) as server:
        (broken / "tokenizer.json").write_text("{")
        assert "tokenizer.json" in server.refusal(CHAT, {"model": "broken", "messages": user("Hello")}, 503)
        shutil.copy(models / "b/tokenizer.json", broken)
        assert say(server, "broken")[0] == "broken"

        _, response = hold(server, "long")
        os.kill(server.json("/status")["models"][2]["ranks"][0]["pid"], signal.SIGKILL)
        assert "server was lost" in response.read().decode().strip().split("\n")[-1]
        eventually(lambda: states(server)["long"] == "unloaded")
        assert say(server, "long")[0] == "long" and server.stderr.count("Loaded in") == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_router(endless, models, number):
    with serving(endless, "--models", models / "b", "--ranks", 2, "--drain-seconds", 1) as server:
        say(server, str(models / "b"))
        _, response = hold(server, "default")
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(number)
        if number == signal.SIGTERM:
            assert b"shut down" in response.read()
        assert server.process.wait(30) == (0 if number == signal.SIGTERM else -number)
        eventually(lambda: not any(map(is_running, processes)))


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_a_bad_list_stops_the_start(models, tmp_path):
    def refusal(listed, *flags, status=1):
        return yoke("server", models / "a", "--port", 0, "--models", listed, *flags, status=status).stderr

    assert "config.json" in refusal(tmp_path) and "fit" in refusal(models / "b", "--memory-limit", "1MB")
    assert "two models are named b" in refusal(f"b={models / 'b'},b={models / 'c'}", status=2)
    assert "this machine first" in refusal(models / "b", "--hosts", "other.invalid,localhost", status=2)
    assert "--chat-template" in refusal(models / "b", "--chat-template", tmp_path / "absent")
