"""What holds on both roads to a GPU, our own kernels and ggml, against our CPU."""

import os
import signal

import psutil
import pytest
import tiny
from device.comparing import (
    QUANTIZED_ERROR,
    assert_serves_as_our_cpu,
    error_on_device,
    float_error,
    probe,
    scores_of,
)
from hosts import eventually
from serving import serving
from support import GGML_DEVICE, UNEVEN_TENSOR_SPLIT, yoke, yoke_json

pytestmark = pytest.mark.full

FAMILIES = ["llama", "mistral_old", "qwen2_yarn_old", "qwen3_yarn", "qwen3_moe", "mistral3"]
FAMILIES += ["qwen3_5", "qwen3_5_moe", "muse_spark_dense", "deepseek_v3", "deepseek_v3_plain"]
CACHE_KINDS = ["mistral_old", "qwen3_5_moe", "muse_spark_dense", "deepseek_v3"]
FORMATS = ["nvfp4", "mxfp4", "mxfp8", *(f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8))]
# ggml has no type for these, so their weights are rounded once more.
WIDENED, WIDENED_ERROR = ["mxfp8", "affine6", "affine8"], 0.06


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(gpu, tame_model, name):
    assert error_on_device(gpu, tame_model(name), "--precise") < float_error(gpu)
    (rank,) = probe(tame_model(name), "--device", gpu, "--precise")
    assert rank["device"].startswith("ggml ") == (gpu == GGML_DEVICE) and "fallbacks" not in rank
    assert rank["synchronisations"] == (2 if gpu == GGML_DEVICE else 1)


@pytest.mark.parametrize("format", ["float16", "bfloat16", *FORMATS])
def test_every_format(gpu, tame_model, format):
    folder = tame_model("qwen3_moe", aligned=True, dtype=format if "float" in format else "bfloat16")
    flags = [] if "float" in format else ["--quantize", format]
    widened = gpu == GGML_DEVICE and format in WIDENED
    assert error_on_device(gpu, folder, *flags) < (WIDENED_ERROR if widened else QUANTIZED_ERROR)
    (rank,) = probe(folder, "--device", gpu, *flags)
    assert "fallbacks" not in rank and (gpu == GGML_DEVICE or rank["weight_error"] == 0)


@pytest.mark.parametrize("name", CACHE_KINDS)
@pytest.mark.parametrize(
    ("devices", "split"),
    [
        ("cpu,{0},{0}", ["--ranks", 3, "--prefill-step-size", 7]),
        ("{0},cpu,{0}", [*UNEVEN_TENSOR_SPLIT, "--experts", "whole"]),
        ("{0}", ["--ranks", 4, "--stages", 2, "--experts", "sliced"]),
    ],
    ids=["pipeline", "tensor", "both"],
)
def test_every_split_alone_and_beside_a_cpu(gpu, tame_model, name, devices, split):
    assert error_on_device(devices.format(gpu), tame_model(name), "--precise", own=split) < float_error(gpu)


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_cache_is_about_as_good_as_ours(gpu, tame_model, name, bits):
    folder, flags = tame_model(name, aligned=True), ["--kv-bits", bits]
    ours = error_on_device("cpu", folder, own=flags)
    assert error_on_device(gpu, folder, own=flags) < ours * 1.2 + float_error(gpu)


@pytest.mark.parametrize(("name", "bits"), [*((name, 16) for name in CACHE_KINDS), ("llama", 8)])
def test_prompt_caches_pass_between_devices(gpu, tame_model, tmp_path, name, bits):
    """A cache of noise would give other tokens."""
    flags = ["--model", tame_model(name, text=True), "--kv-bits", bits]
    document, path = "Two oxen under one yoke pull more than either alone. " * 3 + "\n", tmp_path / "cache"
    expected = yoke_json("generate", *flags, "--prompt", document + " Why?", "-m", 3)["tokens"]
    for saver, reader in [(gpu, "cpu"), ("cpu", gpu)]:
        yoke("cache_prompt", *flags, "--prompt", document, "--prompt-cache-file", path, "--device", saver)
        reply = yoke_json(
            "generate", *flags, "--prompt", " Why?", "-m", 3, "--prompt-cache-file", path, "--device", reader
        )
        assert reply["tokens"] == expected and reply["cached_tokens"] > 128


@pytest.mark.parametrize("name", CACHE_KINDS)
def test_batching_and_the_prefix_cache(gpu, tame_model, name):
    own = ["--device", gpu, "--ranks", 2]
    assert_serves_as_our_cpu(tame_model(name, text=True), ["--precise"], own, float_error(gpu))


def test_a_lost_rank_comes_back_on_its_own_device(gpu, tame_model):
    flags = "--device", f"cpu,{gpu}", "--ranks", 2, "--precise"
    with serving(tame_model("qwen3_5", text=True), *flags) as server:
        before, _ = scores_of(server, tiny.TOKENS)
        ranks = server.json("/status")["ranks"]
        os.kill(ranks[1]["pid"], signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(ranks[1]["pid"]))
        assert scores_of(server, tiny.TOKENS)[0] == before
        devices = [rank["device"] for rank in server.json("/status")["ranks"]]
        assert devices == [rank["device"] for rank in ranks] and not devices[1].startswith("cpu")


def test_the_real_model_answers(gpu, real_model):
    question = "-p", "What is the capital of France?", "--quantize", "nvfp4", "-m", 8, "--device", gpu
    reply = yoke_json("generate", "--model", real_model, *question)
    assert "Paris" in reply["text"] and "fallbacks" not in reply["ranks"][0]
