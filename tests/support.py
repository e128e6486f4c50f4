"""What the Python tests share: where the programs are, and how to run them."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("YOKE_BUILD", ROOT / "build")).resolve()
YOKE = BUILD / "yoke"
SHARED = ROOT.parent / "shared" / "data"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGML_DEVICE = os.environ.get("YOKE_TEST_GGML", "ggml:CPU")
NATIVE_DEVICE = os.environ.get("YOKE_TEST_DEVICE", "emulator")
SANITIZED = "ASAN_OPTIONS" in os.environ or "TSAN_OPTIONS" in os.environ
UNEVEN_TENSOR_SPLIT = ["--split", "tensor", "--ranks", 3, "--shares", "3,2,2"]

# This also spares Open MPI the search for network cards.
MPI_ON_LOOPBACK = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def has_loopbacks(count):
    """Linux answers to all of 127.0.0.0/8, and macOS only to the first address and its aliases."""
    try:
        for number in range(1, count + 1):
            with socket.socket() as probe:
                probe.bind((f"127.0.0.{number}", 0))
    except OSError:
        return False
    return True


NEEDS_HARDWARE, NEEDS_SHARED = "needs hardware: ", "needs the published files in ../shared/data"
NEEDS_PLAIN_BUILD = "runs only in the build without sanitizers: "
LOOPBACK_ADVICE = "needs more loopback addresses: `sudo ifconfig lo0 alias 127.0.0.2`, and so on"
needs_second_loopback = pytest.mark.skipif(not has_loopbacks(2), reason=LOOPBACK_ADVICE)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=NEEDS_SHARED)


def tool(name):
    """The path of a test tool, such as text/tool_tokenizer."""
    return BUILD / "tests" / name


def run(*command, status=0, stdin=None, env=None, cwd=None, timeout=300):
    """Runs a program to its end and checks its exit status, unless that is None."""
    done = subprocess.run(
        [str(word) for word in command],
        input=(stdin.encode() if isinstance(stdin, str) else stdin) or b"",
        capture_output=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode(errors="replace")
    assert status is None or done.returncode == status, f"exit {done.returncode}: {done.stderr}"
    return done


def yoke(*arguments, **options):
    return run(YOKE, *arguments, **options)


def yoke_json(*arguments, **options):
    return json.loads(yoke(*arguments, "--json", **options).stdout)


def require_ggml():
    done = yoke("generate", "--model", "none", "--device", "ggml:CPU", status=1)
    if "ggml" in done.stderr:
        pytest.skip(done.stderr)


def logits(model, tokens, *flags, program=yoke, **options):
    """What `yoke logits` writes, read back by the safetensors library."""
    from safetensors.numpy import load_file

    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits.safetensors"
        ids = ",".join(map(str, tokens))
        program("logits", "--model", model, "--tokens", ids, "--output", output, *flags, **options)
        return load_file(output)["logits"]


def assert_same(a, b):
    assert np.isfinite(a).all() and a.tobytes() == b.tobytes()


def distance(a, b):
    assert a.shape == b.shape
    return float(abs(a - b).max())
