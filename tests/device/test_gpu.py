"""What is particular to our own kernels, on the emulator or the device in YOKE_TEST_DEVICE."""

import json
import os
import runpy
import sys

import pytest
import tiny
from device.comparing import error_on_device, probe
from serving import CHAT, serving, user
from support import BUILD, ROOT, run, yoke, yoke_json

TENSOR = ["--ranks", 2, "--split", "tensor"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a folder to carry")
@pytest.mark.full
def test_check_machine_passes_from_a_carried_folder(native_gpu, real_model, tmp_path):
    run(sys.executable, ROOT / "scripts/carry.py", BUILD, tmp_path / "made")
    folder = (tmp_path / "made").rename(tmp_path / "a new place")
    flags = "--device", native_gpu, "--model", real_model, "--untimed"
    done = run(folder / "check-machine", *flags, status=None, cwd=tmp_path, timeout=1200)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("| passed |") == 18
    done = run(folder / "gpu-targets", "--device", native_gpu, "--rehearsal", "--only", "wire", status=None)
    assert " us (at most 10.0 us" in done.stdout, done.stdout + done.stderr

    found = run("ldd", folder / "bin/yoke", env={"LD_LIBRARY_PATH": str(folder / "lib")}).stdout.splitlines()
    outside = {line.split(".so")[0].strip() for line in found if "=>" in line and str(folder) not in line}
    assert outside <= {"libc", "libm", "libresolv", "libdl", "libpthread", "librt"}


@pytest.mark.full
def test_checks_of_a_machine_need_no_model(native_gpu, tmp_path):
    """The same promises as above, for a clone without the hub."""
    script = (
        "import gpu_checks as g, pathlib, sys; p, d = pathlib.Path(sys.argv[1]), sys.argv[2];"
        "g.expire_waits(p, d); g.compare_bits(p, d, 'Qwen3')"
    )
    run(
        sys.executable,
        "-B",
        "-c",
        script,
        tmp_path,
        native_gpu,
        cwd=ROOT / "bench",
        env={"YOKE_BUILD": str(BUILD)},
    )


@pytest.mark.parametrize("name", ["qwen3_5_moe", "muse_spark_dense", "deepseek_v3"])
@pytest.mark.full
def test_no_kernel_of_a_model_has_a_race_or_an_overrun(native_gpu, tame_model, name):
    flags = "--model", tame_model(name, text=True), "--device", "emulator", *TENSOR, "-m", 3, "--temp", 1
    yoke("generate", *flags, "--top-p", 0.9, "--timeout", 120, env={"YOKE_EMULATOR_CHECKS": "1"})


@pytest.mark.parametrize("name", tiny.LATER)
@pytest.mark.full
def test_the_later_families(native_gpu, tame_model, name):
    assert error_on_device(native_gpu, tame_model(name), "--precise") < 1e-4


@pytest.mark.parametrize("split", [[], TENSOR], ids=["one", "tensor"])
def test_penalties_biases_masks_and_logprobs_are_the_cpus(native_gpu, tame_model, split):
    schema = {"type": "array", "items": {"enum": ["ox", "cart", 12]}, "minItems": 3, "maxItems": 4}
    requests = [
        {"repetition_penalty": 1.5, "presence_penalty": 0.7, "frequency_penalty": 0.4},
        {"logit_bias": {"7": 3, "8": 2.5}, "frequency_penalty": 1},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
    ]
    usual = {
        "messages": user("Hello"),
        "temperature": 0,
        "max_tokens": 24,
        "logprobs": True,
        "top_logprobs": 3,
    }
    replies = []
    for device in ("cpu", native_gpu):
        with serving(tame_model("llama", text=True), "--precise", "--device", device, *split) as server:
            replies.append([server.json(CHAT, usual | request)["choices"][0] for request in requests])
    for expected, found in zip(*replies, strict=True):
        assert found["message"] == expected["message"]
        a, b = (
            [top["logprob"] for token in reply["logprobs"]["content"] for top in token["top_logprobs"]]
            for reply in (found, expected)
        )
        assert a == pytest.approx(b, abs=1e-3)
    assert len(json.loads(replies[1][2]["message"]["content"])) >= 3


@pytest.mark.parametrize(("split", "rank"), [([], 0), (["--ranks", 2, "--shares", "1,1"], 1)])
def test_a_nan_names_the_rank_that_made_it(native_gpu, tiny_copy, split, rank):
    model = tiny.plant_nan(tiny_copy("llama", text=True), "model.layers.6.mlp.down_proj.weight", (0, 0))
    said = yoke("generate", "--model", model, "--device", native_gpu, *split, status=1).stderr
    assert f"rank {rank} on " in said and "computed NaN or Inf" in said


def test_a_benchmark_gives_shares_of_the_limits_and_time_by_kernel(native_gpu, tame_model, tmp_path):
    flags = "--model", tame_model("qwen3_moe", aligned=True), "--device", native_gpu, "-p20", "-g3", "-n1"
    result = yoke_json("benchmark", *flags, "--trace", tmp_path / "trace")
    assert result["read_bandwidth"] > 0 and result["float_multiply_adds"] > 0
    assert result["prompt_share"] > 0 and result["generation_share"] > 0
    prefill, decode = (json.dumps(result["profile"][phase]) for phase in ("prompt", "generation"))
    assert all(kernel in prefill and kernel in decode for kernel in ("matmul", "attention", "kv_write"))
    assert "moe_sort" in prefill and "moe_sort" not in decode


def test_plan_knows_the_memory_and_the_host_waits(native_gpu, tame_model):
    flags = tame_model("muse_spark_dense", aligned=True), "--quantize", "nvfp4", "--split", "tensor"
    flags += "--experts", "sliced", "--shares", "1,1"
    planned = yoke_json("plan", "--model", *flags, "--machines", "2xdgx-spark", "--context", 64)["ranks"]
    for plan, found in zip(planned, probe(*flags, "--ranks", 2, "--device", native_gpu), strict=True):
        assert plan["device_memory_bytes"] - plan["memory_bytes"] == found["added_bytes"]
        assert found["synchronisations"] == plan["synchronisations"] == (plan is planned[0])


def test_a_big_model_takes_no_more_memory_than_its_own_bits(tmp_path):
    shapes = runpy.run_path(ROOT / "bench/shapes.py")
    flags = "--model", shapes["write_config"]("Qwen3.8-27B", tmp_path), "--machines", "dgx-spark"
    for format in ("nvfp4", "mxfp8", "affine3", "affine6"):
        (rank,) = yoke_json("plan", *flags, "--quantize", format)["ranks"]
        assert rank["device_memory_bytes"] - rank["memory_bytes"] < rank["weights_bytes"] / 200


def test_a_gpu_is_timed_for_a_plan(native_gpu, tame_model):
    flags = "--model", tame_model("llama", aligned=True), "--device", native_gpu, "--context", 64
    (machine,) = yoke_json("plan", *flags, "--timeout", 120)["cluster"]["machines"]
    assert machine["device"] == "gpu-native" and machine["tflops"] > 0


def test_a_damaged_kernel_cache_is_a_miss(tame_model, tmp_path):
    flags = "--model", tame_model("llama", text=True), "--device", "emulator", "-m", 3, "--temp", 0
    env = {"YOKE_CACHE": str(tmp_path)}
    expected = yoke_json("generate", *flags, env=env)["tokens"]
    files = sorted((tmp_path / "kernels-1").iterdir())
    os.truncate(files[0], files[0].stat().st_size // 2)
    files[1].write_bytes(b"")
    assert yoke_json("generate", *flags, env=env)["tokens"] == expected
