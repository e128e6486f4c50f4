"""Times two ranks of one thread each, split both ways, in turn with one process of two threads.

All get random weights in NVFP4. Exits with 1 if a target is missed.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import RATIO_COLUMNS, YOKE, ask, compare, print_heading, report_memory

PROMPT, GENERATED = 1024, 64
TARGETS = {("tensor", "decode"): 0.9, ("pipeline", "prompt"): 0.9}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--backend", default="ring")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    two_ranks = ["--ranks", 2, "--threads", 1, "--backend", options.backend, "--split"]
    ways = {"alone": ["--threads", 2], "tensor": [*two_ranks, "tensor"], "pipeline": [*two_ranks, "pipeline"]}
    runs: dict[str, list[Any]] = {way: [] for way in ways}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(options.config, Path(folder) / "config.json")
        command = [YOKE, "benchmark", "--model", folder, "--random-weights", "--quantize", "nvfp4", "--json"]
        for _ in range(options.rounds):
            for way, flags in ways.items():
                runs[way].append(ask(*command, "-p", PROMPT, "-g", GENERATED, "-n", 1, *flags))

    print_heading("Work", "Two ranks, tokens/s", "One process, tokens/s", *RATIO_COLUMNS)
    met = [
        compare(f"{way.title()} {work}", key, runs[way], runs["alone"], TARGETS.get((way, work), 0))
        for way in ["tensor", "pipeline"]
        for work, key in [("prompt", "prompt_tps"), ("decode", "generation_tps")]
    ]
    return not all([*met, report_memory([runs["tensor"][0]])])


if __name__ == "__main__":
    sys.exit(main())
