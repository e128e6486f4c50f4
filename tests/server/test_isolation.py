"""No request takes the memory, the KV cache or the step's time that others need."""

import json
import os
import random
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hosts import eventually
from serving import CHAT, SPLITS, serving, user
from support import NEEDS_PLAIN_BUILD, SANITIZED

PATH = "/v1/completions"
SHORT = {"prompt": "b", "max_tokens": 3}
LIMIT = 300_000_000


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def slow_schema():
    """Each of its masks follows many alternatives at once. Under TSan a quarter of them are slower still."""
    count = 150 if "TSAN_OPTIONS" in os.environ else 600
    return {"anyOf": [{"type": "string", "minLength": 30 + n, "maxLength": 40 + n} for n in range(count)]}


def assert_within_limit(server):
    """A sanitizer's shadow memory is not the server's."""
    assert SANITIZED or server.json("/status")["ranks"][0]["peak_memory"] * 1e9 < LIMIT


def size_of_reply(server, path, body):
    with closing(server.send(path, body)) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return sum(iter(lambda: len(response.read(1 << 20)), 0))


def test_logprobs_are_held_compactly(endless):
    with serving(endless, "--memory-limit", LIMIT) as server:
        wide = {"messages": user("a"), "n": 32, "max_tokens": 512, "logprobs": True, "top_logprobs": 20}
        echoed = {"prompt": "a" * 1500, "echo": True, "logprobs": 20, "n": 8, "max_tokens": 1}
        assert size_of_reply(server, CHAT, wide) > 20e6 and size_of_reply(server, PATH, echoed) > 20e6
        assert_within_limit(server)


def test_what_needs_too_much_is_refused_before_it_is_computed(endless):
    with serving(endless, "--memory-limit", LIMIT) as server:
        for body in [
            SHORT | {"ignored": [{}] * 1_500_000},
            SHORT | {"logprobs": 20, "n": 128, "max_tokens": 20_000},
            SHORT | {"prompt": "a" * 20_000, "echo": True, "logprobs": 20, "n": 128},
        ]:
            assert "MB of memory that one may hold" in server.refusal(PATH, body, 413)
        assert server.metric("prompt_tokens_total") == 0
        assert server.json(PATH, SHORT | {"ignored": "a" * 5_000_000})["usage"]["completion_tokens"] == 3
        assert_within_limit(server)
        eventually(lambda: server.metric("request_memory_bytes") < 1e6)


def test_a_stream_that_outgrows_its_memory_ends_with_an_error(endless):
    with serving(endless, "--memory-limit", "30MB") as server:
        events = server.events(PATH, {"prompt": "a", "n": 128, "logprobs": 20})
        assert "MB of memory that one may hold" in events[-1]["error"]["message"] and events[0]["choices"]
        server.json(PATH, SHORT)


def test_any_mix_of_large_requests_stays_within_the_limit(endless):
    bodies = [
        SHORT | {"ignored": [{}] * 50_000},
        SHORT | {"ignored": [{}] * 1_000_000},
        SHORT | {"ignored": "a" * 20_000_000},
        SHORT | {"ignored": {str(key): [] for key in range(50_000)}},
        SHORT | {"prompt": "a b" * 3_000_000},
        SHORT | {"logprobs": 20, "n": 16, "max_tokens": 30},
        SHORT | schema_format({"enum": [f"word {n}" for n in range(5000)]}),
    ]
    texts = random.Random(1).choices([json.dumps(body) for body in bodies], k=60)
    with serving(endless, "--memory-limit", LIMIT) as server, ThreadPoolExecutor(20) as pool:
        statuses = set(pool.map(lambda text: server.fetch(PATH, text).status, texts))
        assert {200, 413} <= statuses <= {200, 400, 413, 429}
        assert_within_limit(server)
        eventually(lambda: server.metric("request_memory_bytes") < 1e6)


@pytest.mark.parametrize("path", [PATH, CHAT])
def test_only_the_start_of_a_prompt_far_beyond_the_context_is_tokenised(tiny_model, path):
    text = "a b " * 5_000_000
    with serving(tiny_model("llama", text=True)) as server:
        error = server.json(path, {"prompt": text} if path == PATH else {"messages": user(text)}, 400)[
            "error"
        ]
    assert error["code"] == "context_length_exceeded"
    assert int(error["message"].removeprefix("prompt is too long: ").split()[0]) < 50_000


def test_more_biases_than_tokens_are_refused(scripted):
    with serving(scripted) as server:
        biases = {"0" * zeros + "1": 1 for zeros in range(1000)}
        assert "more entries" in server.refusal(PATH, SHORT | {"logit_bias": biases})


@pytest.mark.skipif(SANITIZED, reason=NEEDS_PLAIN_BUILD + "they need much address space")
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_serves_under_a_limit_on_address_space(endless, ranks):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (4_000_000 << 10,) * 2)

    request = SHORT | schema_format({"type": "string"})
    with serving(endless, "--ranks", ranks, preexec_fn=limit) as server, ThreadPoolExecutor(64) as pool:
        assert set(pool.map(lambda _: server.fetch(PATH, request).status, range(128))) == {200}


def test_an_endless_reply_reserves_no_memory_for_its_end(endless):
    with serving(endless, "--memory-limit", "200MB") as server:
        context = server.json("/status")["context"]
        assert context < 1 << 20 and f"context of only {context}" in server.stderr
        assert "memory holds" in server.refusal(PATH, {"prompt": [1] * context})
        with closing(server.send(PATH, {"prompt": "a", "max_tokens": 500_000})):
            server.await_status(running=1)
            assert server.json(PATH, SHORT)["usage"]["completion_tokens"] == 3
            server.await_status(running=1)


def scores_of(server, request):
    reply = server.json(PATH, request)
    return [choice["logprobs"]["content"] for choice in reply["choices"]]


@pytest.mark.races
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", []),
        ("llama", [*SPLITS["pipeline"], "--always-guess"]),
        ("qwen3_5_text", ["--prompt-cache-size", 0]),
        ("muse_spark", SPLITS["tensor"]),
    ],
)
def test_when_pages_run_out_the_youngest_is_paused_and_resumes_with_the_same_tokens(
    tiny_model, family, flags
):
    model = tiny_model(family, text=True, max_position_embeddings=1 << 20)
    flags = [*flags, "--prefill-step-size", 64, "--decode-concurrency", 4]
    with (
        serving(model, *flags, "--memory-limit", least_memory(model, flags)) as server,
        ThreadPoolExecutor() as pool,
    ):
        context = server.json("/status")["context"]
        prompt, length = context // 4 - 100, 250
        requests = [
            {"prompt": letter * prompt, "max_tokens": length, "temperature": 1, "seed": 1, "logprobs": 1}
            for letter in "abc"
        ]
        requests.append(
            requests[0]
            | {"prompt": "d" * prompt}
            | schema_format(
                {"type": "array", "minItems": 1, "items": {"type": "string", "pattern": "^[a-z]*$"}}
            )
        )
        expected = [scores_of(server, request) for request in requests]
        assert server.metric("preemptions_total") == 0
        assert list(pool.map(lambda request: scores_of(server, request), requests)) == expected
        assert server.metric("preemptions_total") > 0


def least_memory(model, flags):
    """A limit under which the KV cache holds about 1,500 tokens."""
    figures = []
    for limit in (60_000_000, 70_000_000):
        with serving(model, *flags, "--memory-limit", limit) as server:
            figures.append(server.json("/status")["context"])
    return int(60_000_000 - (figures[0] - 1500) * 10_000_000 / (figures[1] - figures[0]))


@pytest.mark.races
@pytest.mark.quick_races
def test_the_choices_of_one_request_give_way_to_another(endless):
    request = {"prompt": "a", "n": 6, "max_tokens": 300, "temperature": 1, "seed": 1, "logprobs": 0}
    with serving(endless, "--decode-concurrency", 4) as server, ThreadPoolExecutor() as pool:
        with closing(server.send(PATH, request | {"n": 128, "max_tokens": 500_000, "logprobs": None})):
            server.await_status(running=4)
            assert server.json(PATH, SHORT)["usage"]["completion_tokens"] == 3
            crowded = list(pool.map(lambda _: scores_of(server, request), range(2)))
        assert crowded == [scores_of(server, request)] * 2


def test_with_one_sequence_a_request_waits_for_one_choice_only(endless):
    many = {"prompt": "a", "n": 128, "max_tokens": 1000}
    with serving(endless, "--decode-concurrency", 1) as server, closing(server.send(PATH, many)):
        server.await_status(running=1)
        server.json(PATH, SHORT)
        assert server.metric("generated_tokens_total") < 64_000


@pytest.mark.full
def test_a_slow_mask_delays_only_its_own_request(real_model):
    slow = {"messages": user("a"), "n": 8, "max_tokens": 2} | schema_format(slow_schema())
    with serving(real_model, "--quantize", "affine4") as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.json, CHAT, slow)
        server.await_status(waiting=1)
        assert (
            server.json(PATH, SHORT | {"max_tokens": 8, "ignore_eos": True})["usage"]["completion_tokens"]
            == 8
        )
        assert not reply.done()
        assert all(
            choice["message"]["content"].lstrip().startswith('"') for choice in reply.result()["choices"]
        )


@pytest.mark.races
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.quick_races), "qwen3_5_text"])
@pytest.mark.full
def test_masks_that_come_late_change_no_token_even_across_a_lost_rank(tiny_model, family):
    model = tiny_model(family, text=True, max_position_embeddings=4096)
    request = {"prompt": "a", "n": 3, "max_tokens": 25, "temperature": 1, "seed": 1, "logprobs": 1}
    with serving(model, "--ranks", 2, "--always-guess") as server, ThreadPoolExecutor() as pool:
        expected = scores_of(server, request | schema_format({"type": "string", "minLength": 30}))
        done = server.metric("generated_tokens_total")
        reply = pool.submit(scores_of, server, request | schema_format(slow_schema()))
        eventually(lambda: server.metric("generated_tokens_total") > done + 3)
        os.kill(server.json("/status")["ranks"][1]["pid"], signal.SIGKILL)
        assert reply.result() == expected
