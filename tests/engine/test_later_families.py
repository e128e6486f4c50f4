"""Index keys, pooled rows, n-gram history and shared caches survive all that moves a sequence's state."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from hosts import eventually
from serving import serving
from support import assert_same, logits, yoke, yoke_json

every_family = pytest.mark.parametrize("name", tiny.LATER)


@pytest.fixture
def model(tiny_model, name):
    return tiny_model(name, text=True, max_position_embeddings=4096)


@every_family
def test_any_chunks_ranks_and_threads(model):
    whole = logits(model, tiny.TOKENS, "--threads", 1)
    assert_same(logits(model, tiny.TOKENS, "--prefill-step-size", 7, "--ranks", 3, "--threads", 2), whole)


@every_family
def test_a_saved_prompt(model, tmp_path):
    document, path = "".join(chr(32 + token) for token in tiny.TOKENS) + " \n", tmp_path / "saved"
    saving = ["cache_prompt", "--model", model, "--prompt", document, "--prompt-cache-file", path]
    yoke(*saving)
    alone = path.read_bytes()
    yoke(*saving, "--ranks", 3, "--pipeline", "--prefill-step-size", 7)
    assert path.read_bytes() == alone
    asking = ["generate", "--model", model, "-m", 80, "--temp", 1, "--seed", 2, "--speculate", "off"]
    expected = yoke_json(*asking, "--prompt", document + " Why?")
    for split in [], ["--ranks", 3, "--pipeline"]:
        reply = yoke_json(*asking, "--prompt", " Why?", "--prompt-cache-file", path, *split)
        assert reply["tokens"] == expected["tokens"] and reply["cached_tokens"] > 140


@every_family
def test_a_batch_a_cached_prefix_and_a_lost_rank(model):
    def ask(server, count, length=20):
        request = {
            "prompt": tiny.TOKENS[:count],
            "max_tokens": length,
            "temperature": 1,
            "seed": 1,
            "logprobs": 2,
        }
        reply = server.json("/v1/completions", request | {"ignore_eos": True})
        return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(model, "--speculate", "off") as server:
        long, cached = ask(server, 150, 300)
        assert cached == 0 and ask(server, 150, 300) == (long, 128)
        short = ask(server, 30)[0]
    with serving(model, "--ranks", 2, "--pipeline") as server, ThreadPoolExecutor() as pool:
        rank = server.json("/status")["ranks"][1]["pid"]
        replies = [pool.submit(ask, server, 150, 300), pool.submit(ask, server, 30)]
        eventually(lambda: server.metric("generated_tokens_total") > 5)
        os.kill(rank, signal.SIGKILL)
        assert [reply.result()[0] for reply in replies] == [long, short]
        assert ask(server, 150, 300)[0] == long
