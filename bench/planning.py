"""Sets what `yoke plan` predicts beside what `yoke benchmark` then measures, with random weights.

The two take turns, and the median ratio counts. Needs root, for the shaped links. Exits with 1 if a target is
missed.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from measuring import YOKE, ask, print_heading
from network import Pair
from shapes import write_config

GENERATED, MEMORY_TARGET, SPEED_TARGET = 48, 0.05, 0.2
# With each rate, its burst. Below a whole 64 KB segment the shaper cuts packets in software, which at
# 1 Gbit/s takes a third of two cores from the ranks.
RATES = {"100mbit": "3100b", "1gbit": "70kb"}

# Shape, format, context, split, and a cable's rate or "" for shared memory. None was used to tune the method.
CASES = [
    ("Qwen3-1.7B", "nvfp4", 768, "", ""),
    ("Qwen3-1.7B", "affine8", 512, "tensor", ""),
    ("Qwen3-1.7B", "mxfp4", 512, "pipeline", "100mbit"),
    ("Qwen3-1.7B", "nvfp4", 384, "tensor", "1gbit"),
    ("Qwen3-0.6B", "", 1024, "pipeline", "1gbit"),
    ("Qwen3-0.6B", "affine4", 256, "tensor", "100mbit"),
    ("Qwen3-0.6B", "mxfp8", 2048, "", ""),
    ("Qwen3.5-0.8B", "nvfp4", 1024, "", ""),
    ("Qwen3.5-0.8B", "affine4", 768, "tensor", "1gbit"),
    ("Qwen3-30B-A3B, 12 layers", "mxfp4", 512, "tensor", ""),
    ("Qwen3-30B-A3B, 12 layers", "affine4", 1024, "pipeline", "1gbit"),
]


def compare(run: Callable[..., Any], flags: list[object], context: int) -> list[float]:
    """Predicted over measured: the memory of the rank that is furthest off, and the two speeds."""
    plan = run(YOKE, "plan", *flags, "--context", context)
    real = run(YOKE, "benchmark", *flags, "-p", context - GENERATED, "-g", GENERATED, "-n", 1)
    memory = [
        ours["memory_bytes"] / 1e9 / theirs["peak_memory"]
        for ours, theirs in zip(plan["ranks"], real["ranks"], strict=True)
    ]
    speeds = [plan[key] / real[key] for key in ("prompt_tps", "generation_tps")]
    return [max(memory, key=lambda ratio: abs(ratio - 1)), *speeds]


def report(labels: list[str], rounds: list[list[float]]) -> bool:
    cells, met = [], True
    for ratios, target in zip(
        zip(*rounds, strict=True), [MEMORY_TARGET, SPEED_TARGET, SPEED_TARGET], strict=True
    ):
        error = statistics.median(ratios) - 1
        spread = f" ({min(ratios) - 1:+.0%} to {max(ratios) - 1:+.0%})" if target == SPEED_TARGET else ""
        cells.append(f"{error:+.1%}{spread}{'' if abs(error) <= target else ', missed'}")
        met &= abs(error) <= target
    print("|", " | ".join([*labels, *cells]), "|", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_heading("Model", "Context", "Split", "Memory", "Prompt speed", "Decoding speed")
    met = True
    with ExitStack() as stack:
        parent, pair = Path(stack.enter_context(tempfile.TemporaryDirectory())), Pair(stack)
        for cable, (rate, burst) in enumerate(RATES.items()):
            pair.lay_cable(cable, f"tbf rate {rate} burst {burst} latency 50ms")
        for shape, kind, context, split, rate in CASES:
            flags: list[object] = ["--model", write_config(shape, parent), "--random-weights", "--json"]
            flags += ["--quantize", kind] if kind else []
            flags += ["--split", split, "--shares", "1,1", "--threads", 1] if split else []
            flags += ["--ranks", 2] if split and not rate else []
            run = partial(pair.ask, [list(RATES).index(rate)]) if rate else ask
            way = (
                f"{split.title()}, {rate.replace('bit', 'bit/s') or 'shared memory'}" if split else "One rank"
            )
            rounds = [compare(run, flags, context) for _ in range(options.rounds)]
            met &= report([f"{shape}, {kind or 'bf16'}", str(context), way], rounds)
    return not met


if __name__ == "__main__":
    sys.exit(main())
