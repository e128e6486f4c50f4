"""Every instruction set gives the same bits. What this processor lacks is emulated, by SIMDe or by QEMU."""

import platform
import re
import shlex
from pathlib import Path

import pytest
import tiny
from support import BUILD, YOKE, assert_same, logits, run, tool, yoke

pytestmark = pytest.mark.full

ARM = BUILD / "aarch64"
CPUINFO = Path("/proc/cpuinfo")
FEATURES = set(CPUINFO.read_text().split()) if CPUINFO.exists() else set()

# Each set, and what Linux calls the features that it needs.
X86_SETS = {
    "avx2": "avx2 fma f16c",
    "avx_vnni": "avx_vnni",
    "avx512": "avx512bw avx512vl avx512dq avx512_vnni",
    "avx512_bf16": "avx512_bf16 AuthenticAMD",
}
ARM_SETS = {"neon": "asimd", "neon_dotprod": "asimddp", "neon_i8mm": "i8mm", "neon_bf16": "bf16"}

needs_arm = pytest.mark.skipif(
    not (ARM / "yoke").exists(), reason="needs x86-64 Debian, and the build for Arm that `make cross` makes"
)


def emulator(processor="max"):
    return ["qemu-aarch64", "-cpu", processor, "-L", ARM / "root"]


def arm_yoke(*arguments, processor="max", **options):
    return run(*emulator(processor), ARM / "yoke", *arguments, **options)


def checked_sets(*harness):
    return re.search(r"Checked against plain C:(.*)", run(*harness, env={"YOKE_ISA": ""}).stdout)[1].split()


@pytest.mark.skipif(not FEATURES, reason="needs Linux's list of the processor's features")
def test_every_set_of_this_processor():
    sets = {"x86_64": X86_SETS, "aarch64": ARM_SETS}.get(platform.machine(), {})
    expected = [name for name, needs in sets.items() if FEATURES.issuperset(needs.split())]
    assert checked_sets(tool("device/test_kernels")) == expected


@pytest.mark.skipif(not tool("device/simde_kernels").exists(), reason="needs SIMDe")
@pytest.mark.skipif("avx2" not in FEATURES, reason="needs hardware: AVX2")
def test_every_x86_set():
    assert checked_sets(tool("device/simde_kernels")) == list(X86_SETS)


# An instruction that the processor lacks would end the harness.
@needs_arm
@pytest.mark.parametrize("processor, count", [("max", 4), ("neoverse-n1", 2), ("cortex-a72", 1)])
def test_every_arm_set(processor, count):
    assert checked_sets(*emulator(processor), ARM / "tests/device/test_kernels") == list(ARM_SETS)[:count]


@needs_arm
def test_a_set_that_the_processor_lacks_is_refused(tiny_model):
    question = "benchmark", "--model", tiny_model("llama"), "-p", 1, "-g", 1
    done = arm_yoke(*question, processor="neoverse-n1", env={"YOKE_ISA": "neon_i8mm"}, status=1)
    assert "runs only: plain neon neon_dotprod\n" in done.stderr


WAYS = {
    "bf16": [],
    "nvfp4": ["--quantize", "nvfp4"],
    "affine4": ["--quantize", "affine4", "--kv-bits", 8],
    "mxfp8": ["--quantize", "mxfp8", "--kv-bits", 4],
}
TOKENS = tiny.TOKENS[:70]


@needs_arm
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["qwen3_yarn", "qwen3_moe", "qwen3_5_text", "deepseek_v3"])
def test_arm_gives_the_logits_of_x86(tiny_model, name, way):
    # The last step is of one token.
    question = tiny_model(name, aligned=True, dtype="bfloat16"), TOKENS, *WAYS[way], "--prefill-step-size", 23
    assert_same(logits(*question, program=arm_yoke), logits(*question))


@needs_arm
@pytest.mark.parametrize("split", ["pipeline", "tensor"])
@pytest.mark.parametrize("arm_rank", [0, 1])
def test_an_arm_rank_beside_an_x86_one(tiny_model, arm_rank, split):
    def mixed(*arguments):
        arm = shlex.join(map(str, [*emulator(), ARM / "yoke"]))
        script = f'[ $MLX_RANK = {arm_rank} ] && exec {arm} "$@"; exec "$0" "$@"'
        return yoke("launch", "-p", 0, "-n", 2, "--", "sh", "-c", script, YOKE, *arguments)

    model = tiny_model("qwen3_moe", aligned=True, dtype="bfloat16")
    question = model, TOKENS, *WAYS["nvfp4"], "--split", split, "--backend", "ring"
    assert_same(logits(*question, program=mixed), logits(*question, "--ranks", 2))
