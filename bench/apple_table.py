"""Sets `yoke plan`'s estimates for M5 Ultras beside the decoding speeds that Apple published.

With --fit it also searches for the three constants of src/plan/presets.c that bring them closest.
"""

import argparse
import itertools
import json
import math
import tempfile
from pathlib import Path
from typing import Any

from measuring import YOKE, ask, print_heading
from shapes import MUSE_NVFP4, write_config

CONTEXT, BANDWIDTH_GB_S = 8192, 1200
WAYS = [(1, "pipeline"), (2, "pipeline"), (2, "tensor"), (4, "tensor")]
PUBLISHED: list[tuple[str, str, list[str], list[float]]] = [
    ("Qwen3.8-27B", "BF16", [], [19.69, 19.44, 33.27, 50.89]),
    ("Mistral-Medium-3.5", "FP8", [], [7.70, 7.70, 13.69, 23.37]),
    ("Muse-Spark-Open", "NVFP4", MUSE_NVFP4, [0, 15.74, 24.99, 36.73]),
]
OUR_CASES = [
    ("Flags, 83% of the bandwidth", 0.83, 27),
    ("Flags, 60% of the bandwidth", 0.60, 27),
    ("Gates, 83% of the bandwidth", 0.83, 177),
]


def plan(folder: Path, flags: list[str], count: int, split: str) -> Any:
    """As MLX runs them: with the weights as stored, and its waits for the GPU in the link's latency."""
    machine = {"preset": "m5-ultra-512", "count": count, "device": "cpu", "synchronisation_us": 0}
    machines = ["--machines", json.dumps([machine]), "--split", split]
    return ask(YOKE, "plan", "--model", folder, *flags, *machines, "--context", CONTEXT, "--json")


def print_our_own(folder: Path) -> None:
    """Muse with tensor parallelism on our kernels. The proxy adds 3 us to a collective, and a gate 150."""
    print()
    print_heading("Muse, estimated tokens/s", "2 Macs", "4 Macs")
    for name, reached, latency_us in OUR_CASES:
        machine = {"preset": "m5-ultra-512", "bandwidth_gb_s": reached * BANDWIDTH_GB_S}
        cells = []
        for count in (2, 4):
            cluster = {
                "machines": [machine | {"count": count}],
                "link": {"preset": "tb5", "latency_us": latency_us},
            }
            flags = ["--machines", json.dumps(cluster), "--split", "tensor", "--context", CONTEXT, "--json"]
            cells.append(f"{ask(YOKE, 'plan', '--model', folder, *MUSE_NVFP4, *flags)['generation_tps']:.1f}")
        print("|", " | ".join([name, *cells]), "|")


def fit(cases: list[tuple[Any, float]]) -> None:
    """Each constant scales one part of a token's time, so the plans need not be made again."""
    cluster = cases[-1][0]["cluster"]
    machine, link = cluster["machines"][0], cluster["links"][0]

    def error(constants: tuple[float, float, float]) -> float:
        reached, operation_us, latency_us = constants
        scales = {
            "memory bandwidth": machine["bandwidth_gb_s"] / (reached * BANDWIDTH_GB_S),
            "starting operations": operation_us / machine["operation_us"],
            "link latency": latency_us / link["latency_us"],
        }
        return sum(
            math.log(
                speed * sum(part * scales.get(cause, 1) for cause, part in ours["token_seconds"].items())
            )
            ** 2
            for ours, speed in cases
        )

    grid = itertools.product([percent / 100 for percent in range(70, 101)], range(21), range(5, 61))
    best = min(grid, key=error)
    print(
        "\nBest:",
        json.dumps(dict(zip(["bandwidth_reached", "operation_us", "latency_us"], best, strict=True))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    print_heading("Estimated / published, tokens/s", "1 Mac", "2, pipeline", "2, tensor", "4, tensor")
    cases = []
    with tempfile.TemporaryDirectory() as parent:
        for name, kind, flags, speeds in PUBLISHED:
            cells = []
            for way, speed in zip(WAYS, speeds, strict=True):
                if not speed:
                    cells.append("")
                    continue
                ours = plan(write_config(name, Path(parent)), flags, *way)
                cases.append((ours, speed))
                estimate = ours["generation_tps"]
                cells.append(f"{estimate:.1f} / {speed:.2f} ({estimate / speed - 1:+.0%})")
            print("|", " | ".join([f"{name}, {kind}", *cells]), "|")
        print_our_own(write_config("Muse-Spark-Open", Path(parent)))
    if options.fit:
        fit(cases)


if __name__ == "__main__":
    main()
