"""Models on one of ggml's devices, against our CPU.

The device is ggml's own CPU, since lavapipe takes half a minute or more to compile a model's shaders. Only
the last two tests need Vulkan. YOKE_TEST_GGML names another for all: docs/gpus.md has the command.
"""

import os
import random
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tiny
from hosts import eventually
from serving import serving
from support import ROOT, UNEVEN_TENSOR_SPLIT, YOKE, logits, require_ggml, yoke, yoke_json

DEVICE = os.environ.get("YOKE_TEST_GGML", "ggml:CPU")
ON_DEVICE = ["--device", DEVICE, "--threads", 1]
LAVAPIPE = {"GGML_VK_VISIBLE_DEVICES": "0"}
FAMILIES = ["llama", "mistral_old", "qwen2_yarn_old", "qwen3_yarn", "qwen3_moe", "mistral3"]
FAMILIES += ["qwen3_5", "qwen3_5_moe", "muse_spark_dense", "deepseek_v3", "deepseek_v3_plain"]
MEMORIES = ["mistral_old", "qwen3_5_moe", "muse_spark_dense", "deepseek_v3"]
FORMATS = ["nvfp4", "mxfp4", "mxfp8", *(f"affine{bits}" for bits in (2, 3, 4, 5, 6, 8))]

# For the median token, as a share of its logits' length. GPUs round F32 to F16 in products and in attention.
GPU_ERROR = 0.02
FLOAT_ERROR = 1e-4 if DEVICE == "ggml:CPU" else GPU_ERROR
QUANTIZED_ERROR = 0.04
# These have no type of their own, so their weights are rounded once more.
WIDENED, WIDENED_ERROR = ["mxfp8", "affine6", "affine8"], 0.06


def probe(model, *flags, **options):
    return yoke_json("benchmark", "--model", model, "-p2", "-g2", "-n1", *flags, **options)["ranks"]


@pytest.fixture(scope="module")
def model(tiny_model):
    """Muse's own query scale is made for wide heads, and would magnify any rounding a hundredfold."""
    if "YOKE_TEST_GGML" not in os.environ:
        require_ggml()
    return lambda name, **options: tiny_model(
        name, **options, **{"qk_scale_factor": 1.0} if "muse" in name else {}
    )


def error_of(found, expected):
    assert np.isfinite(found).all()
    return np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


def error_on_device(folder, *flags, own=(), **options):
    expected = logits(folder, tiny.TOKENS, *flags, "--precise", "--device", "cpu")
    return error_of(logits(folder, tiny.TOKENS, *flags, *ON_DEVICE, *own, **options), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(model, name):
    assert error_on_device(model(name), "--precise") < FLOAT_ERROR
    (rank,) = probe(model(name), *ON_DEVICE, "--precise")
    assert rank["device"].startswith("ggml ") and "fallbacks" not in rank and rank["synchronisations"] == 2


@pytest.mark.parametrize("format", ["float16", "bfloat16", *FORMATS])
def test_every_format(model, format):
    folder = model("qwen3_moe", aligned=True, dtype=format if "float" in format else "bfloat16")
    flags = [] if "float" in format else ["--quantize", format]
    assert error_on_device(folder, *flags) < (WIDENED_ERROR if format in WIDENED else QUANTIZED_ERROR)
    assert "fallbacks" not in probe(folder, *ON_DEVICE, *flags)[0]


@pytest.mark.parametrize("name", MEMORIES)
@pytest.mark.parametrize(
    "split",
    [
        ["--ranks", 3, "--prefill-step-size", 7, "--device", f"cpu,{DEVICE},{DEVICE}"],
        [*UNEVEN_TENSOR_SPLIT, "--experts", "whole", "--device", f"{DEVICE},cpu,{DEVICE}"],
        ["--ranks", 4, "--stages", 2, "--experts", "sliced"],
    ],
    ids=["pipeline", "tensor", "both"],
)
def test_every_split_alone_and_beside_a_cpu(model, name, split):
    assert error_on_device(model(name), "--precise", own=split) < FLOAT_ERROR


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_cache_is_about_as_good_as_ours(model, name, bits):
    folder = model(name, aligned=True)
    ours = error_on_device(folder, own=["--kv-bits", bits, "--device", "cpu"])
    assert error_on_device(folder, own=["--kv-bits", bits]) < ours * 1.2 + FLOAT_ERROR


@pytest.mark.parametrize(("name", "bits"), [*((name, 16) for name in MEMORIES), ("llama", 8)])
def test_prompt_caches_pass_between_devices(model, tmp_path, name, bits):
    """A cache of noise would give other tokens."""
    flags = ["--model", model(name, text=True), "--kv-bits", bits]
    document, path = "Two oxen under one yoke pull more than either alone. " * 3 + "\n", tmp_path / "cache"
    expected = yoke_json("generate", *flags, "--prompt", document + " Why?", "-m", 3)["tokens"]
    for saver, reader in [(DEVICE, "cpu"), ("cpu", DEVICE)]:
        yoke("cache_prompt", *flags, "--prompt", document, "--prompt-cache-file", path, "--device", saver)
        reply = yoke_json(
            "generate", *flags, "--prompt", " Why?", "-m", 3, "--prompt-cache-file", path, "--device", reader
        )
        assert reply["tokens"] == expected and reply["cached_tokens"] > 128


def scores_of(server, prompt):
    """The logarithms of the next token's best chances, and how many tokens were cached."""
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


@pytest.mark.parametrize("name", MEMORIES)
def test_batches_and_kept_prefixes(model, name):
    assert_serves_as_our_cpu(model(name, text=True), ["--precise"], [*ON_DEVICE, "--ranks", 2], FLOAT_ERROR)


def test_a_lost_rank_comes_back_on_its_own_device(model):
    flags = "--device", f"cpu,{DEVICE}", "--ranks", 2, "--threads", 1, "--precise"
    with serving(model("qwen3_5", text=True), *flags) as server:
        before, _ = scores_of(server, tiny.TOKENS)
        pid = server.json("/status")["ranks"][1]["pid"]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(pid))
        assert scores_of(server, tiny.TOKENS)[0] == before
        assert [rank["device"][:3] for rank in server.json("/status")["ranks"]] == ["cpu", "ggm"]


def test_a_narrow_muse_of_62_layers_waits_as_often_as_planned(model):
    folder = model("muse_spark", num_hidden_layers=62)
    flags = "--ranks", 4, "--split", "tensor", "--experts", "sliced", "--timeout", 60
    planned = yoke_json("plan", "--model", folder, *flags[2:], "--machines", "4xstrix-halo", "--context", 512)
    found = probe(folder, *ON_DEVICE, *flags)
    assert [rank["synchronisations"] for rank in found] == [
        rank["synchronisations"] for rank in planned["ranks"]
    ]
    assert not any("fallbacks" in rank for rank in found)
    wait = planned["cluster"]["machines"][0]["synchronisation_us"] / 1e6
    assert planned["token_seconds"]["waiting for GPUs"] == pytest.approx(found[0]["synchronisations"] * wait)
    print(f"{found[0]['synchronisations']} synchronisations a token")


def test_a_refused_nvfp4_takes_what_plan_says_and_that_decides(model):
    flags = [model("llama", aligned=True), "--quantize", "nvfp4"]
    refusal = {"env": {"YOKE_GGML_REFUSE": "nvfp4"}}
    assert error_on_device(*flags, **refusal) < QUANTIZED_ERROR
    (found,) = probe(*flags, *ON_DEVICE, **refusal)
    (planned,) = yoke_json("plan", "--model", *flags, "--machines", "m5-ultra", "--context", 64)["ranks"]
    assert (
        planned["device_memory_bytes"] - planned["memory_bytes"]
        == found["added_bytes"]
        > found["weights_bytes"] / 2
    )
    limit = planned["device_memory_bytes"] + planned["reserved_bytes"] - found["added_bytes"] // 2
    for machine, fits in [("m5-ultra", False), ("strix-halo", True)]:
        asked = "--machines", machine, "--context", 64, "--memory-limit", limit
        assert yoke_json("plan", "--model", *flags, *asked, status=None)["fits"] == fits


def test_a_gpu_is_timed_for_a_plan(model):
    plan = yoke_json(
        "plan",
        "--model",
        model("llama", aligned=True),
        "--ranks",
        2,
        "--device",
        f"{DEVICE},cpu",
        "--context",
        64,
    )
    gpu, cpu = plan["cluster"]["machines"]
    assert gpu["device"].startswith("gpu") and gpu["synchronisation_us"] > 0 and gpu["attention_tflops"] > 0
    assert cpu["device"] == "cpu" and "synchronisation_us" not in cpu


def test_the_real_model_answers(model, real_model):
    question = "-p", "What is the capital of France?", "--quantize", "nvfp4", "-m", 12, "--device", DEVICE
    reply = yoke_json("generate", "--model", real_model, *question)
    assert "Paris" in reply["text"] and "fallbacks" not in reply["ranks"][0]


def assert_q6_k_costs_no_perplexity(folder, tokens, device):
    """`tokens` is a multiple of the head's 32 rows: lavapipe takes minutes to compile NVFP4 for 2 to 8."""
    text = (ROOT / "docs" / "architecture.md").read_text()
    flags = "--model", folder, "--quantize", "nvfp4", "--data-path", "-", "--device", device
    flags += "--sequence-length", tokens + 1, "--num-samples", 1
    exact, wider = (
        yoke_json(
            "perplexity", *flags, stdin=text, env=LAVAPIPE | {"YOKE_GGML_REFUSE": refused}, timeout=3000
        )
        for refused in ("", "nvfp4")
    )
    print(f"{exact['tokens']} tokens: perplexity {exact['perplexity']}, and {wider['perplexity']} in Q6_K")
    assert wider["ranks"][0]["added_bytes"] > exact["ranks"][0]["added_bytes"]
    assert wider["perplexity"] < exact["perplexity"] * 1.002


@pytest.mark.skipif(DEVICE == "ggml:CPU", reason="needs a GPU: ggml's CPU rounds Q6_K's input more coarsely")
def test_q6_k_costs_the_real_model_no_perplexity(real_model):
    assert_q6_k_costs_no_perplexity(real_model, 256, DEVICE)


def test_an_operation_that_the_device_lacks_is_reported(model):
    refusal = {"env": {"YOKE_GGML_REFUSE": "mul_mat_id,rope,get_rows"}}
    assert error_on_device(model("qwen3_moe"), "--precise", **refusal) < FLOAT_ERROR
    report = yoke("benchmark", "--model", model("qwen3_moe"), "-p2", "-g2", *ON_DEVICE, **refusal).stderr
    assert "it left to the CPU: GET_ROWS, ROPE, MUL_MAT_ID" in report


@pytest.mark.skipif(
    DEVICE != "ggml:CPU" or not psutil.LINUX, reason="needs a device whose memory can be limited"
)
def test_a_device_that_runs_out_of_memory_says_so(model, tiny_copy):
    folder = tiny_copy("llama")
    tiny.edit_config(folder, intermediate_size=1 << 21)
    done = subprocess.run(
        [
            YOKE,
            "benchmark",
            "--model",
            folder,
            "--random-weights",
            "-p1",
            "-g1",
            "--device",
            DEVICE,
            "--memory-limit",
            "1000GB",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30)),
        capture_output=True,
        text=True,
    )
    assert (
        done.returncode == 1 and "the device is out of memory: it refused 13.7 GB for weights" in done.stderr
    )


@pytest.mark.parametrize(
    ("device", "status", "words"),
    [
        *(
            (name, 2, "auto, cpu, gpu, gpu:N, ggml:NAME or emulator")
            for name in ["cuda", "gpu:", "gpu:-1", "gpu:1x", "cpu,"]
        ),
        ("cpu,cpu", 1, "2 values for 1 rank"),
        ("gpu:99", 1, "ggml has no GPU 99; it lists"),
        ("ggml:Abacus", 1, "CPU ("),
    ],
)
def test_a_device_that_is_not_there(model, device, status, words):
    assert words in yoke("benchmark", "--model", model("llama"), "--device", device, status=status).stderr


def test_without_ggml_only_a_gpu_is_refused(model):
    missing = {"env": {"YOKE_GGML_LIBRARY": "/no/libggml.so"}}
    assert probe(model("llama"), "--device", "auto", **missing)[0]["device"].startswith("cpu")
    done = yoke("benchmark", "--model", model("llama"), "--device", "gpu", status=1, **missing)
    assert "ggml cannot be loaded" in done.stderr and "/no/libggml.so" in done.stderr


@pytest.fixture(scope="module")
def vulkan_model(model):
    folder = model("llama", aligned=True, text=True, num_hidden_layers=4)
    listed = yoke("benchmark", "--model", folder, "--device", "gpu:99", env=LAVAPIPE, status=1).stderr
    if "Vulkan0" not in listed:
        pytest.skip(f"needs a Vulkan driver, such as Mesa's lavapipe: {listed}")
    if "llvmpipe" in listed:
        assert probe(folder, "--device", "auto", env=LAVAPIPE)[0]["device"].startswith("cpu")
    return folder


def test_a_vulkan_rank_and_a_cpu_rank_serve_together(vulkan_model):
    own = "--ranks", 2, "--device", "gpu,cpu", "--timeout", 60
    ranks = assert_serves_as_our_cpu(vulkan_model, [], own, GPU_ERROR, 1, env=os.environ | LAVAPIPE)
    assert "Vulkan0" in ranks[0]["device"] and ranks[0]["layers"] and "fallbacks" not in ranks[0]


def test_q6_k_costs_no_perplexity_on_vulkan(vulkan_model):
    assert_q6_k_costs_no_perplexity(vulkan_model, 96, "gpu")
