"""The CUDA target without a GPU: NVIDIA's real compiler, and a strict stand-in for its driver (shim/)."""

import importlib.metadata
import re
import runpy
import sys

import psutil
import pytest
from device.comparing import error_on_device, probe, scores_of
from gguf_files import write_llama
from serving import serving
from support import BUILD, ROOT, run, tool, yoke, yoke_json

SHIM = tool("device/libcuda_shim.so")
TENSOR = ["--ranks", 2, "--split", "tensor"]

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="CUDA needs Linux")]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a", "sm_121a"])
def test_the_big_models_compile_without_spills(tmp_path, architecture):
    shapes = runpy.run_path(ROOT / "bench/shapes.py")
    models = [
        ("Muse-Spark-Open", 4, "", shapes["MUSE_NVFP4"][1], 16),
        ("Qwen3.8-27B", 2, "nvfp4", "", 16),
        ("Qwen3.8-27B", 1, "affine4", "", 4),
        ("Mistral-Medium-3.5", 4, "", "", 16),
        ("Mistral-Medium-3.5", 4, "", "", 8),
    ]
    words = [word for name, *rest in models for word in (shapes["write_config"](name, tmp_path), *rest)]
    words += [write_llama(tmp_path / "model.gguf", ["Q4_K", "IQ3_S"], 1), 1, "", "", 16]
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc").locate_file("nvidia/cu13/lib/libnvrtc.so.13")
    report = run(
        tool("plan/tool_kernels"), architecture, tmp_path, *words, env={"YOKE_NVRTC_LIBRARY": str(wheel)}
    ).stdout
    pattern = r"^kernel (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    kernels = re.findall(pattern, report, re.MULTILINE | re.DOTALL)
    assert len(kernels) == len(re.findall("^kernel ", report, re.MULTILINE)) > 70
    assert all(
        any(kind in name for name, *_ in kernels) for kind in ("matmul", "attention", "delta_rule", "sample")
    )
    assert [name for name, _, *spills in kernels if spills != ["0", "0"]] == []
    # NVIDIA's own cosf keeps a table on the stack, for large angles.
    assert [name for name, stack, *_ in kernels if stack != "0" and "_cos" not in name] == []


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """Sets the stand-in's variables. Gives the lines of its log since the last call."""
    if not SHIM.exists():
        pytest.skip("needs NVIDIA's headers when the tests are built")
    log = tmp_path / "log"
    for name, value in [("YOKE_CUDA_LIBRARY", SHIM), ("YOKE_NVRTC_LIBRARY", SHIM), ("CUDA_SHIM_LOG", log)]:
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("YOKE_CACHE", str(BUILD / "cache"))

    def step(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name if "YOKE" in name else f"CUDA_SHIM_{name}", str(value))
        lines = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    return step


@pytest.fixture
def model(tame_model):
    return tame_model("llama", text=True)


def generate(model, *flags):
    return yoke_json("generate", "--model", model, "-m", 6, "--temp", 0, "--precise", *flags)


@pytest.mark.parametrize("suite", ["rowwise", "sampling", "splits"])
def test_the_conformance_suite(cuda, suite):
    run(tool(f"device/test_gpu_{suite}"), env={"YOKE_TEST_DEVICE": "gpu"}, timeout=600)


def test_auto_takes_the_gpu_and_replays_its_steps(cuda, model):
    reply = generate(model, "--device", "auto")
    assert reply["ranks"][0]["device"].startswith("cuda sm_90a") and "remark" not in reply["ranks"][0]
    assert reply["tokens"] == generate(model)["tokens"] and cuda().count("replay") >= 4


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"])
def test_states_and_experts(cuda, tame_model, name):
    assert error_on_device("gpu", tame_model(name), "--precise", own=TENSOR) < 1e-4


@pytest.mark.parametrize(
    ("gpus", "device", "shared"), [(1, "gpu", True), (2, "gpu:1,gpu:1", True), (2, "gpu", False)]
)
def test_ranks_that_share_a_gpu_never_spin(cuda, model, gpus, device, shared):
    cuda(DEVICES=gpus)
    reply = generate(model, "--device", device, *TENSOR)
    events = cuda()
    assert ("gate" in events, "spin" in events) == (shared, not shared)
    assert len({rank["device"] for rank in reply["ranks"]}) == (1 if shared else 2)
    assert reply["tokens"] == generate(model)["tokens"]


def test_a_second_start_compiles_nothing(cuda, model, tmp_path):
    cuda(YOKE_CACHE=tmp_path / "cache")
    for compiles in (True, False):
        generate(model, "--device", "gpu")
        assert ("compile" in cuda()) == compiles


def test_unified_memory_counts_what_the_system_can_give(cuda, model):
    cuda(INTEGRATED=1)
    flags = "--model", model, "--device", "gpu", "--context", 64, "--timeout", 120
    assert (
        yoke_json("plan", *flags)["ranks"][0]["limit_bytes"]
        > min(psutil.virtual_memory().available, 8 << 30) / 2
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"CAPABILITY": 75}, "has compute capability 7.5, and they need 8.0"),
        ({"CAPABILITY": 990}, "cannot compile for sm_990a; install a newer one"),
        ({"YOKE_NVRTC_LIBRARY": "/no/libnvrtc.so"}, "YOKE_NVRTC_LIBRARY cannot be loaded"),
        ({"YOKE_NVRTC_LIBRARY": "", "DRIVER": 12000}, "`pip install nvidia-cuda-nvrtc-cu12`"),
        ({"REFUSE": "signal_host"}, "signal_host"),
        ({"MISCOMPILE": 1}, "they fail their self-test on Stand-in 0"),
    ],
)
def test_a_gpu_that_our_kernels_cannot_use_is_passed_over_with_the_reason(
    cuda, model, tmp_path, settings, words
):
    cuda(**settings, YOKE_CACHE=tmp_path / "cache", YOKE_GGML_LIBRARY="/no/libggml.so")
    (rank,) = probe(model, "--device", "auto")
    if "DRIVER" in settings and "remark" in rank and "NVRTC was not found" not in rank["remark"]:
        pytest.skip("this machine has the NVRTC of CUDA 12")
    assert rank["device"].startswith("cpu") and words in rank["remark"]
    assert words in yoke("generate", "--model", model, "--device", "gpu", status=1).stderr


def test_a_driver_without_a_gpu_is_no_error(cuda, model):
    cuda(DEVICES=0)
    assert probe(model, "--device", "auto")[0]["device"].startswith("cpu")


@pytest.mark.parametrize("split", [[], TENSOR], ids=["one", "tensor"])
def test_memory_that_is_refused_is_an_error(cuda, model, split):
    generate(model, "--device", "gpu")
    cuda(MEGABYTES=1)
    said = yoke("generate", "--model", model, "--device", "gpu", *split, status=1).stderr
    assert "the device is out of memory: it refused" in said and "--memory-limit" in said


def test_a_kernel_that_does_not_compile_is_named(cuda, model, tmp_path):
    cuda(YOKE_CACHE=tmp_path / "cache")
    generate(model, "--device", "gpu")
    cuda(REFUSE="kv_write")
    said = yoke("generate", "--model", model, "--device", "gpu", "--kv-bits", 4, status=1).stderr
    assert "kv_write" in said and "NVRTC" in said


@pytest.mark.parametrize("split", [[], TENSOR], ids=["one", "tensor"])
def test_a_lost_gpu_is_an_error(cuda, model, tmp_path, split):
    cuda(LOSE_WITH=tmp_path / "lost")
    with serving(model, "--device", "gpu", "--restarts", 0, *split) as server:
        scores_of(server, [1, 2, 3])
        (tmp_path / "lost").touch()
        response = server.fetch("/v1/completions", {"prompt": [4, 5, 6]})
        assert response.status >= 500 and "Stand-in 0 has failed" in response.text
        server.finish(1)
