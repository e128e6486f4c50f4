"""What is particular to ggml's devices. test_devices.py has the rest.

The device is ggml's own CPU, since lavapipe takes half a minute or more to compile a model's shaders. Only
the last two tests need Vulkan. YOKE_TEST_GGML names another for all: docs/reference/gpus.md has the command.
"""

import os
import resource
import subprocess

import psutil
import pytest
import tiny
from device.comparing import (
    GPU_ERROR,
    QUANTIZED_ERROR,
    assert_serves_as_our_cpu,
    error_on_device,
    float_error,
    probe,
)
from support import GGML_DEVICE as DEVICE
from support import ROOT, YOKE, require_ggml, yoke, yoke_json

WITHOUT_NVFP4 = '[{"preset": "m5-ultra", "device": "gpu-without-nvfp4"}]'
ON_DEVICE = ["--device", DEVICE, "--threads", 1]
LAVAPIPE = {"GGML_VK_VISIBLE_DEVICES": "0"}


@pytest.fixture(scope="module")
def model(tame_model):
    if "YOKE_TEST_GGML" not in os.environ:
        require_ggml()
    return tame_model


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
    assert error_on_device(DEVICE, *flags, **refusal) < QUANTIZED_ERROR
    (found,) = probe(*flags, *ON_DEVICE, **refusal)
    (planned,) = yoke_json("plan", "--model", *flags, "--machines", WITHOUT_NVFP4, "--context", 64)["ranks"]
    assert (
        planned["device_memory_bytes"] - planned["memory_bytes"]
        == found["added_bytes"]
        > found["weights_bytes"] / 2
    )
    limit = planned["device_memory_bytes"] + planned["reserved_bytes"] - found["added_bytes"] // 2
    for machine, fits in [(WITHOUT_NVFP4, False), ("strix-halo", True)]:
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


def assert_q6_k_costs_no_perplexity(folder, tokens, device):
    """`tokens` is a multiple of the head's 32 rows: lavapipe takes minutes to compile NVFP4 for 2 to 8."""
    text = (ROOT / "docs/internals/architecture.md").read_text()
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


@pytest.mark.skipif(
    DEVICE == "ggml:CPU", reason="needs hardware: a GPU, since ggml's CPU rounds Q6_K's input more coarsely"
)
def test_q6_k_costs_the_real_model_no_perplexity(real_model):
    assert_q6_k_costs_no_perplexity(real_model, 256, DEVICE)


def test_an_operation_that_the_device_lacks_is_reported(model):
    refusal = {"env": {"YOKE_GGML_REFUSE": "mul_mat_id,rope,get_rows"}}
    assert error_on_device(DEVICE, model("qwen3_moe"), "--precise", **refusal) < float_error(DEVICE)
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


@pytest.mark.full
def test_a_vulkan_rank_and_a_cpu_rank_serve_together(vulkan_model):
    own = "--ranks", 2, "--device", "gpu,cpu", "--timeout", 60
    ranks = assert_serves_as_our_cpu(vulkan_model, [], own, GPU_ERROR, 1, env=os.environ | LAVAPIPE)
    assert "Vulkan0" in ranks[0]["device"] and ranks[0]["layers"] and "fallbacks" not in ranks[0]


@pytest.mark.full
def test_q6_k_costs_no_perplexity_on_vulkan(vulkan_model):
    assert_q6_k_costs_no_perplexity(vulkan_model, 96, "gpu")
