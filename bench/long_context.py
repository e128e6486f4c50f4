"""Gives two ranks a long prompt and decodes after it, with random weights.

Flags that this script does not know go to `yoke benchmark`. Exits with 1 if a rank takes too much memory.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import YOKE, ask, print_heading, report_memory
from shapes import SHAPES, write_config


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3.5-0.8B")
    parser.add_argument("--tokens", type=int, default=65536)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = [
            "--model",
            write_config(options.shape, Path(scratch)),
            "--random-weights",
            "--quantize",
            "nvfp4",
        ]
        sizes = ["-p", options.tokens, "-g", 64, "-n", 1]
        result = ask(YOKE, "benchmark", *model, "--ranks", 2, *sizes, "--json", *flags)
    print_heading("First token, s", "Prompt, tokens/s", "Of the limit", "Decode, tokens/s", "Of the limit")
    print(
        f"| {result['ttft_s']:.0f} | {result['prompt_tps']:.0f} | {result['prompt_share']:.0%} "
        f"| {result['generation_tps']:.1f} | {result['generation_share']:.0%} |"
    )
    return not report_memory([result])


if __name__ == "__main__":
    sys.exit(main())
