"""Comparing a device with our CPU in --precise."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tiny
from serving import serving
from support import logits, yoke_json

# For the median token, as a share of its logits' length. Vulkan rounds F32 to F16 in matmuls and attention.
GPU_ERROR = 0.02
QUANTIZED_ERROR = 0.04


def float_error(device):
    """With --precise."""
    return 1e-4 if device in ("ggml:CPU", "emulator") else GPU_ERROR


def probe(model, *flags, **options):
    return yoke_json("benchmark", "--model", model, "-p2", "-g2", "-n1", *flags, **options)["ranks"]


def error_of(found, expected):
    assert np.isfinite(found).all()
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def error_on_device(device, folder, *flags, own=(), **options):
    expected = logits(folder, tiny.TOKENS, *flags, "--precise", "--device", "cpu")
    return error_of(logits(folder, tiny.TOKENS, *flags, "--device", device, *own, **options), expected)


def scores_of(server, prompt):
    """The next token's top logprobs, and how many tokens were cached."""
    reply = server.json(
        "/v1/completions", {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logprobs": 5}
    )
    best = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return [entry["logprob"] for entry in best], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_serves_as_our_cpu(folder, flags, own, tolerance, clients=8, **options):
    """Gives the ranks' status."""
    chance = random.Random(1)
    prompts = [
        tiny.TOKENS[: 80 + 9 * i] + chance.choices(range(tiny.VOCABULARY), k=9) for i in range(clients)
    ]
    with serving(folder, *flags, "--precise", "--device", "cpu") as server:
        expected = np.array([scores_of(server, prompt)[0] for prompt in prompts])
    with serving(folder, *flags, *own, **options) as server, ThreadPoolExecutor(clients) as pool:
        for _ in range(2):
            found, cached = zip(*pool.map(lambda prompt: scores_of(server, prompt), prompts), strict=True)
            assert error_of(np.array(found), expected) < tolerance
        assert max(cached) >= 64
        return server.json("/status")["ranks"]
