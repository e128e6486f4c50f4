"""The Metal runtime and Metal's own kernel source, on a strict stand-in for Apple's frameworks (metal/)."""

import json

import pytest
import tiny
from device.comparing import QUANTIZED_ERROR, assert_serves_as_our_cpu, error_on_device, probe, scores_of
from serving import serving
from support import BUILD, NEEDS_HARDWARE, run, tool, yoke, yoke_json

SHIM = tool("device/libmetal_shim.so")
TENSOR = ["--ranks", 2, "--split", "tensor"]
FLAGS = {"YOKE_GPU_WAIT_MS": "2000"}  # ranks that share a GPU otherwise use gates
PLAIN, TUNED = "2,2,0,0", "4,1,1,1"

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not SHIM.exists(), reason=NEEDS_HARDWARE + "Linux on x86-64, for Metal's stand-in"),
]


@pytest.fixture(autouse=True)
def metal(monkeypatch):
    def change(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name if "YOKE" in name else f"METAL_SHIM_{name}", str(value))

    change(YOKE_METAL_LIBRARY=SHIM, YOKE_CACHE=BUILD / "cache", YOKE_GPU_TUNING=PLAIN, YOKE_EMULATOR_CHECKS=0)
    return change


@pytest.fixture
def model(tame_model):
    return tame_model("llama", text=True)


def generate(model, *flags, **options):
    return yoke_json("generate", "--model", model, "-m", 6, "--temp", 0, "--precise", *flags, **options)


@pytest.mark.parametrize("suite", ["weights", "caches", "rowwise", "sampling", "splits", "indexer"])
def test_the_conformance_suite_with_simdgroup_matrices(suite):
    run(tool(f"device/test_gpu_{suite}"), env={"YOKE_TEST_DEVICE": "gpu"}, timeout=900)


@pytest.mark.parametrize(("tests", "checks"), [("*_same_bits_*", 0), ("*_a_prefill", 0), ("a_wide_*", 1)])
def test_the_conformance_suite_with_the_neural_accelerators_and_other_tiles(metal, tests, checks):
    """All other kernels are the same in every tuning."""
    metal(GENERATION=17, YOKE_GPU_TUNING=TUNED, YOKE_EMULATOR_CHECKS=checks, YOKE_TEST_DEVICE="gpu")
    assert "1 test(s) run" in run(tool("device/test_gpu_weights"), tests, timeout=900).stdout


FAMILIES = ["llama", "mistral_old", "qwen2_yarn_old", "qwen3_yarn", "qwen3_moe", "ministral3", "mistral3"]
FAMILIES += ["qwen3_5", "qwen3_5_moe", "muse_spark", "deepseek_v3", "idefics3"]
FAMILIES += [name for name in tiny.LATER if name != "gemma4_moe"]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family(tame_model, name):
    assert error_on_device("gpu", tame_model(name), "--precise") < 1e-4


@pytest.mark.parametrize(("generation", "tuning"), [(13, PLAIN), (17, TUNED)])
def test_a_quantised_model_on_either_kind_of_matrix_unit(metal, tame_model, generation, tuning):
    metal(GENERATION=generation, YOKE_GPU_TUNING=tuning)
    folder = tame_model("qwen3_moe", aligned=True, dtype="bfloat16")
    assert error_on_device("gpu", folder, "--quantize", "nvfp4") < QUANTIZED_ERROR


def test_the_families_are_all():
    kinds = {kind.removesuffix("_text") for kind, _ in tiny.CASES.values()}
    assert kinds == {tiny.CASES[name][0] for name in FAMILIES}


@pytest.mark.parametrize("quirk", ["", "incoherent", "no-internals"])
@pytest.mark.parametrize("env", [{}, FLAGS], ids=["gates", "flags"])
def test_a_tensor_split_falls_back_from_flags_that_do_not_work(metal, model, quirk, env):
    metal(QUIRKS=quirk, UNFINISHED=4)
    reply = generate(model, "--device", "auto", *TENSOR, env=env)
    assert reply["tokens"] == generate(model)["tokens"]
    for rank in reply["ranks"]:
        assert rank["device"] == "metal, Stand-in"
        falls_back = quirk == "no-internals" or (quirk == "incoherent" and bool(env))
        assert ("each collective ends a command buffer on Stand-in" in rank.get("remark", "")) == falls_back


def test_a_server_with_small_buffers(metal, tame_model):
    metal(BUFFER_KB=64 << 10)
    (rank,) = assert_serves_as_our_cpu(
        tame_model("qwen3_5_moe", text=True), [], ["--device", "gpu"], 0.02, clients=3
    )
    assert rank["device"] == "metal, Stand-in"


def test_weights_are_spread_over_buffers(metal, tame_model):
    folder = tame_model("llama", aligned=True, vocab_size=4096, intermediate_size=4096, num_hidden_layers=3)
    generate(tame_model("llama", text=True), "--device", "gpu")
    metal(BUFFER_KB=12 << 10)
    flags = "--prefill-step-size", 8
    assert probe(folder, "--device", "gpu", *flags)[0]["weights_bytes"] > 16 << 20
    metal(BUFFER_KB=1 << 10)
    assert (
        "Metal allows a buffer at most"
        in yoke("benchmark", "--model", folder, "--device", "gpu", "-p2", "-g2", *flags, status=1).stderr
    )


def test_a_profile_has_every_kernel(model, tmp_path):
    yoke("benchmark", "--model", model, "--device", "gpu", "-p4", "-g2", "-n1", "--profile", cwd=tmp_path)
    events = json.loads((tmp_path / "yoke-trace.json").read_text())["traceEvents"]
    durations = [event["dur"] for event in events if "dur" in event]
    assert len(durations) > 100 and min(durations) >= 0


@pytest.fixture
def first_use(metal, monkeypatch):
    """Forgets what was checked, but keeps the compiled kernels."""
    monkeypatch.delenv("YOKE_GPU_TUNING")

    def records():
        return [path for path in (BUILD / "cache").glob("kernels-*/*.checked") if path not in before]

    before = set((BUILD / "cache").glob("kernels-*/*.checked"))
    metal(YOKE_GGML_LIBRARY="/no/libggml.so")
    yield records
    for path in records():
        path.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        ("none", None),
        ("no-tensors", "Metal cannot compile it: error: unknown name"),
        ("other-tensors", "is off by"),
    ],
)
def test_the_first_use_tunes_and_is_remembered(metal, first_use, model, quirk, words):
    metal(GENERATION=17, QUIRKS=quirk)
    remarks = [probe(model, "--device", "auto")[0].get("remark")]
    stamps = {path: path.stat().st_mtime_ns for path in first_use()}
    (rank,) = probe(model, "--device", "auto")
    assert stamps and all(path.stat().st_mtime_ns == stamp for path, stamp in stamps.items())
    assert rank["device"] == "metal, Stand-in" and [rank.get("remark")] == remarks
    assert (
        "the Neural Accelerators are not used on Stand-in" in remarks[0] and words in remarks[0]
        if words
        else not remarks[0]
    )


@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        ("intel", "they need the GPU of an M1 or later, and this is Intel Iris"),
        ("macos-14", "they need macOS 15 or later"),
        ("other-lanes", "they fail their self-test on Stand-in (applegpu_g15d), macOS Version 26.2"),
    ],
)
def test_a_mac_that_our_kernels_cannot_use_is_passed_over_with_the_reason(
    metal, first_use, model, quirk, words
):
    metal(QUIRKS=quirk)
    (rank,) = probe(model, "--device", "auto")
    assert rank["device"].startswith("cpu") and words in rank["remark"]


@pytest.mark.parametrize("split", [[], TENSOR], ids=["one", "tensor"])
def test_a_failed_command_buffer_is_an_error(metal, model, tmp_path, split):
    metal(FAIL_WITH=tmp_path / "fault")
    with serving(model, "--device", "gpu", "--restarts", 0, *split) as server:
        scores_of(server, [1, 2, 3])
        (tmp_path / "fault").touch()
        response = server.fetch("/v1/completions", {"prompt": [4, 5, 6]})
        assert response.status >= 500 and "GPU Address Fault" in response.text
        server.finish(1)


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        ("none", ""),
        ("selector", "endEncoding is an unknown selector to a MTLDevice"),
        ("narrow-lengths", "maxBufferLength is sent with the wrong signature"),
        ("leak", "a MTLBuffer has leaked"),
        ("pool", "for lack of an autorelease pool"),
        ("residency", "a buffer is not resident"),
        ("concurrent", "a barrier is missing between concurrent dispatches"),
        ("untracked", "a barrier is missing between encoders"),
    ],
)
def test_the_stand_in_fails_what_breaks_a_rule(metal, mistake, rule):
    metal(QUIRKS=mistake)
    assert rule in run(tool("device/tool_metal_mistakes"), mistake, status=-6 if rule else 0).stderr
