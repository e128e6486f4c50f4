"""Checks that this machine and its GPU compute what they should, and prints a report to send in.

It needs only the build and Python's own library. The report names no host or user. A failure exits with 1.
"""

import argparse
import array
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gpu_checks
from checking import FAMILIES, VOCABULARY, CheckError, benchmark, require, run, write_model
from measuring import YOKE, print_heading
from shapes import write_config

TOKENS = 65
REAL_MODEL, MOST_PERPLEXITY_CHANGE = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.005
CONFORMANCE = ["weights", "rowwise", "caches", "sampling", "splits"]

TENSOR_SPLIT: list[object] = ["--ranks", 2, "--split", "tensor"]

Checks = dict[str, Callable[[], str]]


class SkippedError(CheckError):
    pass


def run_harness(name: str, device: str) -> str:
    run(YOKE.parent / "tests/device" / name, YOKE_TEST_DEVICE=device, YOKE_TEST_GGML=device)
    return ""


def logits(folder: Path, *flags: object) -> list[list[float]]:
    tokens, path = ",".join(str(i * 37 % VOCABULARY) for i in range(TOKENS)), folder / "logits"
    run(YOKE, "logits", "--model", folder, "--random-weights", "--tokens", tokens, "--output", path, *flags)
    numbers = array.array("f", path.read_bytes()[-4 * TOKENS * VOCABULARY :]).tolist()
    return [numbers[first : first + VOCABULARY] for first in range(0, len(numbers), VOCABULARY)]


def error_of(found: list[list[float]], expected: list[list[float]]) -> float:
    errors = [math.dist(found[i], expected[i]) / math.hypot(*expected[i]) for i in range(TOKENS)]
    return statistics.median(errors) if all(map(math.isfinite, errors)) else math.inf


def compare(folder: Path, device: str, split: list[object]) -> str:
    """Random weights magnify rounding, each family's differently. So the CPU's own sets the limit."""
    flags: list[object] = ["--quantize", "nvfp4", "--timeout", 120]
    expected = logits(folder, *flags, "--device", "cpu", "--precise")
    limit = 1.5 * error_of(logits(folder, *flags, "--device", "cpu"), expected) + 0.01
    flags += ["--device", device, *split]
    error = error_of(logits(folder, *flags, "--prefill-step-size", TOKENS - 1), expected)
    summary = f"error {error:.1%}, of {limit:.1%} allowed"
    require(error <= limit < 0.2, summary)
    fallbacks = benchmark(folder, *flags, "-p1", "-g1", "-n1")["ranks"][0].get("fallbacks")
    return f"{summary}; left to the CPU: {fallbacks or 'nothing'}"


def compare_perplexity(model: str, device: str) -> str:
    text = Path(__file__).resolve().parent.parent / "docs/internals/architecture.md"
    flags: list[object] = ["--model", model, "--quantize", "nvfp4", "--data-path", text, "--json"]
    flags += ["--sequence-length", 257, "--num-samples", 1]
    try:
        expected = json.loads(run(YOKE, "perplexity", *flags, "--device", "cpu", "--precise"))["perplexity"]
    except CheckError as error:
        raise SkippedError(f"name a model's folder with --model; {error}") from error
    found = json.loads(run(YOKE, "perplexity", *flags, "--device", device))["perplexity"]
    summary = f"{found:.3f}, and {expected:.3f} with --precise on the CPU"
    require(abs(found / expected - 1) <= MOST_PERPLEXITY_CHANGE, summary)
    return summary


def time_model(folder: Path, *flags: object) -> str:
    result = benchmark(folder, "--quantize", "nvfp4", "-p", 256, "-g", 32, "-n", 3, "--timeout", 120, *flags)
    rank = result["ranks"][0]
    return (
        f"{rank['device']}: prompt {result['prompt_tps']:.0f} and "
        f"decode {result['generation_tps']:.1f} tokens/s; "
        f"{rank['synchronisations']} synchronisations; {rank['added_bytes'] / 1e6:.0f} MB added"
    )


def describe(parent: Path, device: str) -> str:
    folder = write_model(parent / "probe", FAMILIES["Qwen3"] | gpu_checks.SMALL)
    rank = benchmark(folder, "--device", device, "-p1", "-g1", "-n1")["ranks"][0]
    return f"{rank['device']} ({rank['remark']})" if "remark" in rank else str(rank["device"])


def time_on_ggml(parent: Path, folder: Path) -> str:
    for device in ("ggml:CUDA0", "ggml:Vulkan0"):
        try:
            describe(parent, device)
        except CheckError:
            continue
        return time_model(folder, "--device", device)
    raise SkippedError("this ggml does not have the GPU")


def list_checks(parent: Path, device: str, kind: str, model: str) -> Checks:
    """`kind` is the first word of the device's name."""
    checks: Checks = {"CPU kernels": partial(run_harness, "test_kernels", device)}
    if kind == "ggml":
        checks["ggml's types and operations"] = partial(run_harness, "test_ggml", device)
    elif kind != "cpu":
        checks |= {
            f"Conformance: {name}": partial(run_harness, f"test_gpu_{name}", device) for name in CONFORMANCE
        }
    checks |= {
        name: partial(compare, write_model(parent / name, config), device, [])
        for name, config in FAMILIES.items()
    }
    checks["Muse on two tensor ranks"] = partial(compare, parent / "Muse", device, TENSOR_SPLIT)
    if kind in ("cpu", "ggml"):
        return checks
    return checks | {
        "The real model's perplexity": partial(compare_perplexity, model, device),
        "62 layers on four tensor ranks": partial(gpu_checks.count_host_waits, parent, device),
        "A rank is lost in a collective": partial(gpu_checks.lose_ranks, parent, device),
        "Waits expire": partial(gpu_checks.expire_waits, parent, device),
        **{
            f"Same bits: {name}": partial(gpu_checks.compare_bits, parent, device, name)
            for name in ("Muse", "Qwen3.5")
        },
    }


def list_timings(parent: Path, device: str, kind: str) -> Checks:
    folder = write_config("Qwen3-0.6B", parent)
    checks: Checks = {
        f"Qwen3-0.6B on {each}": partial(time_model, folder, "--device", each) for each in ("cpu", device)
    }
    checks["The same on two tensor ranks"] = partial(time_model, folder, "--device", device, *TENSOR_SPLIT)
    if kind not in ("cpu", "ggml"):
        checks["The same through ggml"] = partial(time_on_ggml, parent, folder)
    return checks


def find_device(parent: Path, wanted: str | None) -> tuple[str, str]:
    """Unless one is wanted, the GPU if there is one, and else the CPU. Gives its name too."""
    try:
        return wanted or "gpu", describe(parent, wanted or "gpu")
    except CheckError as error:
        if wanted:
            sys.exit(str(error))
        return "cpu", f"cpu ({error})"


def without_paths(text: str, scratch: str) -> str:
    return text.replace(scratch, "...").replace(str(Path.home()), "~")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="as for yoke (default: any GPU)")
    parser.add_argument("--untimed", action="store_true", help="leave the speeds out")
    parser.add_argument("--model", default=REAL_MODEL, help="a small trained model, or its folder")
    options = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        device, name = find_device(Path(scratch), options.device)
        print(f"{run(YOKE, '--version').strip()} on {platform.platform()}, {os.cpu_count()} processors")
        print(f"Device: {without_paths(name, scratch)}\n")
        print_heading("Check", "Result", "Seconds", "Notes")
        kind = name.split()[0]
        checks = list_checks(Path(scratch), device, kind, options.model)
        if not options.untimed and kind != "emulator":
            checks |= list_timings(Path(scratch), device, kind)
        for title, check in checks.items():
            start = time.monotonic()
            try:
                verdict, notes = "passed", check()
            except SkippedError as error:
                verdict, notes = "skipped", str(error)
            except (CheckError, OSError, subprocess.TimeoutExpired) as error:
                verdict, notes, failures = "FAILED", str(error), failures + 1
            print(
                f"| {title} | {verdict} | {time.monotonic() - start:.0f} | {without_paths(notes, scratch)} |",
                flush=True,
            )
    print(
        f"\n{failures} checks failed." if failures else "\nAll checks passed.", "Please send in this report."
    )
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
