"""A reply must not depend on its neighbours or on the cache. Its scores show every bit of the logits."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from serving import SPLITS, serving

# Layers that see all, that recur, that see a window among others, and that all see a window.
KINDS = ["llama", "qwen3_5_text", "muse_spark", "mistral_old"]
SAMPLING = {"max_tokens": 12, "temperature": 1, "logprobs": 2}


def tokens(seed, count):
    return random.Random(seed).choices(range(tiny.VOCABULARY), k=count)


def ask(server, prompt, seed=1, **options):
    """Gives the reply's scores, and how many tokens were cached."""
    reply = server.json("/v1/completions", {"prompt": prompt, "seed": seed, **SAMPLING, **options})
    return reply["choices"][0]["logprobs"]["content"], reply["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]


@pytest.fixture(scope="module")
def model(tiny_model):
    return lambda kind: tiny_model(kind, max_position_embeddings=2048)


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("kind", KINDS)
def test_alone_among_others_streamed_and_cached(model, kind, split):
    prompt = tokens(0, 300)
    others = [prompt[: 19 * i] + tokens(i, 1 + 7 * i) for i in range(16)]
    with serving(model(kind), "--random-weights", *SPLITS[split], "--prompt-cache-size", 0) as server:
        alone, cached = ask(server, prompt)
        expected = [ask(server, other)[0] for other in others]
        assert cached == 0 == ask(server, prompt)[1] and len(alone) == 12
    with serving(model(kind), "--random-weights", *SPLITS[split]) as server, ThreadPoolExecutor(17) as pool:
        assert [reply for reply, _ in pool.map(lambda each: ask(server, each), [*others, prompt])] == [
            *expected,
            alone,
        ]
        assert ask(server, prompt) == (alone, 256)
        events = server.events("/v1/completions", {"prompt": prompt, "seed": 1, **SAMPLING})
        assert [
            entry for event in events for entry in (event["choices"][0]["logprobs"] or {}).get("content", [])
        ] == alone
        for shared in (63, 64, 130, 255):
            assert (
                ask(server, prompt[:shared] + [(prompt[shared] + 1) % tiny.VOCABULARY] * 70)[1]
                == shared // 64 * 64
            )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "flags", [["--prompt-cache-bytes", "1500KB"], ["--prefill-step-size", 50, "--prompt-cache-size", 2]]
)
def test_eviction_changes_no_reply(model, kind, flags):
    chance = random.Random(3)
    prompts = [tokens(chance.randrange(4), chance.randrange(1, 400)) + tokens(i, 5) for i in range(40)]
    with serving(model(kind), "--random-weights", "--prompt-cache-size", 0) as server:
        expected = [ask(server, prompt)[0] for prompt in prompts]
    with (
        serving(model(kind), "--random-weights", "--ranks", 2, *flags) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        replies, cached = zip(*pool.map(lambda prompt: ask(server, prompt), prompts), strict=True)
        assert list(replies) == expected and sum(cached) > 0
        status = server.await_status(running=0)
        if flags[0] == "--prompt-cache-bytes":
            assert 0 < sum(rank["cache_bytes"] for rank in status["ranks"]) <= 1.5e6
        else:
            assert status["cached_prompts"] == 2


def test_the_least_recently_used_prompt_goes(model):
    with serving(model("llama"), "--random-weights", "--prompt-cache-size", 2) as server:
        assert [ask(server, tokens(seed, 70))[1] for seed in (1, 2, 1, 3, 1, 2)] == [0, 0, 64, 0, 64, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_is_cached_for_the_next_turn(model, kind):
    with serving(model(kind), "--random-weights") as server:
        reply, _ = ask(server, tokens(1, 60), max_tokens=140)
        assert ask(server, tokens(1, 60) + [entry["id"] for entry in reply] + [1, 2])[1] == 192


def test_choices_share_their_prompt(model):
    with serving(model("qwen3_5_text"), "--random-weights") as server:
        server.json("/v1/completions", {"prompt": tokens(1, 1030), "n": 8, "max_tokens": 1})
        server.await_status(running=0)
        assert server.metric("prompt_tokens_total") < 1030 + 8 * 64


@pytest.mark.full
def test_echoed_scores_are_transformers(tiny_model):
    folder = tiny_model("llama", text=True)
    logits = tiny.reference_logits(folder).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    with serving(folder, "--precise") as server:
        ask(server, tiny.TOKENS)
        request = {"prompt": [tiny.TOKENS[:9], tiny.TOKENS], "echo": True, "logprobs": 5, "max_tokens": 0}
        short, whole = (choice["logprobs"] for choice in server.json("/v1/completions", request)["choices"])
    assert whole["token_logprobs"][:9] == short["token_logprobs"] and whole["token_logprobs"][0] is None
    assert np.allclose(whole["token_logprobs"][1:], expected[range(149), tiny.TOKENS[1:]], atol=1e-3)
    for entry, row in zip(whole["content"][1:], expected, strict=False):
        assert [other["id"] for other in entry["top_logprobs"]] == list(np.argsort(-row)[:5])
