"""Times a pipeline of two ranks with and without encryption, and then their bare link.

The ranks are in two network namespaces, joined by a cable that is as fast as the processor, and the runs take
turns. Needs root on Linux and iproute2. Exits with 1 if encryption costs the pipeline 5% or more.
"""

import argparse
import sys
from contextlib import ExitStack
from typing import Any

from measuring import RATIO_COLUMNS, YOKE, compare, print_heading
from network import Pair

TARGET = 0.95
SMALL, LARGE = 4 << 10, 16 << 20
Runs = tuple[list[Any], list[Any]]


def take_turns(pair: Pair, rounds: int, *flags: object) -> Runs:
    """The results with encryption, and those without. Each goes first in every second round."""
    runs: dict[str, list[Any]] = {"on": [], "off": []}
    for turn in range(rounds):
        for state in ["off", "on"] if turn % 2 else ["on", "off"]:
            result = pair.ask([0], "env", f"YOKE_ENCRYPTION={state}", YOKE, "benchmark", "--json", *flags)
            if ("TCP, encrypted" in str(result)) != (state == "on"):
                sys.exit(f"encryption should be {state}, but the result is {result}")
            runs[state].append(result)
    return runs["on"], runs["off"]


def compare_pipeline(pair: Pair, options: argparse.Namespace) -> bool:
    flags = ["--model", options.model, "--split", "pipeline", "--shares", "1,1", "--threads", options.threads]
    on, off = take_turns(pair, options.rounds, *flags, "-p", 512, "-g", 128, "-n", 1)
    print_heading("Pipeline", "Encrypted, tokens/s", "Plain, tokens/s", *RATIO_COLUMNS)
    works = {"Prompt": "prompt_tps", "Decoding": "generation_tps"}
    return all([compare(work, key, on, off, TARGET) for work, key in works.items()])


def compare_link(pair: Pair, rounds: int) -> None:
    print_heading("Link", "Encrypted", "Plain", *RATIO_COLUMNS)
    rows = [("16 MiB message, GB/s", LARGE, "message_gb_s"), ("4 KiB message, us", SMALL, "message_us")]
    for work, size, key in rows:
        on, off = take_turns(pair, rounds, "--comm", "--smallest", size, "--largest", size)
        compare(work, key, [run["sizes"][0] for run in on], [run["sizes"][0] for run in off])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    options = parser.parse_args()
    with ExitStack() as stack:
        pair = Pair(stack)
        pair.lay_cable(0)
        met = compare_pipeline(pair, options)
        print()
        compare_link(pair, options.rounds)
    return not met


if __name__ == "__main__":
    sys.exit(main())
