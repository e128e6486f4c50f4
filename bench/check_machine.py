"""Checks that this machine and its GPU compute what they should, and prints a report to send in.

It needs only the build. The report names no host or user. Exits with 1 if a check fails.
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
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from measuring import YOKE, print_heading
from shapes import LARGE_SHAPES, SHAPES, Config, write_config

TOKENS, VOCABULARY, SECONDS = 97, 512, 1800
NARROW: Config = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "dtype": "bfloat16",
}
FAMILIES: dict[str, Config] = {
    "Qwen3": SHAPES["Qwen3-0.6B"] | NARROW,
    "Qwen3.5": SHAPES["Qwen3.5-0.8B"] | NARROW | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "Muse": LARGE_SHAPES["Muse-Spark-Open"]
    | NARROW
    | {"num_local_experts": 16, "moe_hidden_size": 256, "sliding_window": 40, "layer_types": None}
    | {"qk_scale_factor": 1},
    "DeepSeek": NARROW
    | {"model_type": "deepseek_v3", "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256}
    | {
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
    },
}


class CheckError(Exception):
    pass


def run(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables, timeout=SECONDS)
    if done.returncode != 0:
        raise CheckError(f"exit {done.returncode}: {' '.join(done.stderr.split())[-600:]}")
    return done.stdout


def run_harness(name: str, device: str) -> str:
    run(YOKE.parent / "tests/device" / name, YOKE_TEST_DEVICE=device)
    return ""


def benchmark(folder: Path, *flags: object) -> Any:
    return json.loads(run(YOKE, "benchmark", "--model", folder, "--random-weights", "--json", *flags))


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
    if not error <= limit < 0.2:
        raise CheckError(summary)
    fallbacks = benchmark(folder, *flags, "-p1", "-g1", "-n1")["ranks"][0].get("fallbacks")
    return f"{summary}; left to the CPU: {fallbacks or 'nothing'}"


def time_model(folder: Path, *flags: object) -> str:
    result = benchmark(folder, "--quantize", "nvfp4", "-p", 256, "-g", 32, "-n", 3, *flags)
    rank = result["ranks"][0]
    return (
        f"{rank['device']}: prompt {result['prompt_tps']:.0f} and "
        f"decode {result['generation_tps']:.1f} tokens/s; "
        f"{rank['synchronisations']} synchronisations; {rank['added_bytes'] / 1e6:.0f} MB added"
    )


def list_checks(parent: Path, device: str, timed: bool) -> dict[str, Callable[[], str]]:
    checks: dict[str, Callable[[], str]] = {"CPU kernels": partial(run_harness, "test_kernels", device)}
    if device != "cpu":
        checks["GPU types and operations"] = partial(run_harness, "test_gpu", device)
    tensor: list[object] = ["--ranks", 2, "--split", "tensor"]
    for name, config in FAMILIES.items():
        (parent / name).mkdir()
        (parent / name / "config.json").write_text(json.dumps(config))
        checks[name] = partial(compare, parent / name, device, [])
    checks["Muse on two tensor ranks"] = partial(compare, parent / "Muse", device, tensor)
    if timed:
        folder = write_config("Qwen3-0.6B", parent)
        for each in dict.fromkeys(["cpu", device]):
            checks[f"Qwen3-0.6B on {each}"] = partial(time_model, folder, "--device", each)
        checks["The same on two tensor ranks"] = partial(time_model, folder, "--device", device, *tensor)
    return checks


def find_device(parent: Path) -> tuple[str, str]:
    """The GPU if there is one, and else the CPU and the reason."""
    (parent / "config.json").write_text(json.dumps(FAMILIES["Qwen3"]))
    try:
        return "gpu", benchmark(parent, "--device", "gpu", "-p1", "-g1", "-n1")["ranks"][0]["device"]
    except CheckError as error:
        return "cpu", f"none ({error})"


def without_paths(text: str, scratch: str) -> str:
    return text.replace(scratch, "...").replace(str(Path.home()), "~")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="as for yoke (default: any GPU)")
    parser.add_argument("--untimed", action="store_true", help="leave the speeds out")
    options = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        device, gpu = (options.device, options.device) if options.device else find_device(Path(scratch))
        print(f"{run(YOKE, '--version').strip()} on {platform.platform()}, {os.cpu_count()} processors")
        print(f"GPU: {without_paths(gpu, scratch)}\n")
        print_heading("Check", "Result", "Notes")
        for name, check in list_checks(Path(scratch), device, not options.untimed).items():
            try:
                verdict, notes = "passed", check()
            except (CheckError, subprocess.TimeoutExpired) as error:
                verdict, notes, failures = "FAILED", str(error), failures + 1
            print(f"| {name} | {verdict} | {without_paths(notes, scratch)} |", flush=True)
    print(
        f"\n{failures} checks failed." if failures else "\nAll checks passed.", "Please send in this report."
    )
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
