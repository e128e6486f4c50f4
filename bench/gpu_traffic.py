"""Counts the launches of one decoded token, and the bytes that they move, on the emulator.

It runs one period of a model's layers at full width, and multiplies that by the number of periods. The
context is one token. Allow twenty minutes on two cores.
"""

import argparse
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from checking import serving, write_model
from gpu_models import MISTRAL, MUSE, QWEN, QWEN_BF16, QWEN_MOE, Model
from measuring import print_heading

# Of an H100: a measured copy, and what a kernel in a CUDA graph is reported to cost.
BANDWIDTH, LAUNCH_SECONDS = 3.0e12, 1.3e-6
# Each with the layers of a period. A token reads 8 of Muse's experts, however many there are.
PERIODS = [(QWEN, 4), (QWEN_BF16, 4), (MISTRAL, 1), (MUSE.changed(num_local_experts=16), 4), (QWEN_MOE, 1)]


@dataclass(frozen=True)
class Launch:
    kernel: str
    bytes_moved: int

    @property
    def is_matmul(self) -> bool:
        return self.kernel.startswith("matmul")


def decode_launches(model: Model, period: int, folder: Path) -> list[Launch]:
    """Of the second step, since the first reads no recurrent state."""
    log = folder / "launches"
    flags = [
        *model.flags,
        "--device",
        "emulator",
        "--timeout",
        3600,
        "--context",
        64,
        "--prompt-cache-size",
        0,
    ]
    write_model(folder, model.first_layers(period).config)
    with serving(folder, *flags, "--speculate", "off", YOKE_EMULATOR_LOG=str(log)) as server:
        server.ask("/v1/completions", {"prompt": [1], "max_tokens": 2, "temperature": 0, "stream": True})
    lines = [line.split() for line in log.read_text().splitlines()]
    launches = [Launch(kernel, int(read) + int(written)) for kernel, _, read, written in lines]
    *_, previous, last = (place for place, launch in enumerate(launches) if launch.kernel == "sample")
    step = launches[previous + 2 : last + 2]  # a signal follows the sample
    first = next(place for place, launch in enumerate(step) if launch.is_matmul)
    end = next(place for place, launch in enumerate(step) if launch.kernel == "signal_host")
    periods: int = model.config["num_hidden_layers"] // period
    return step[:first] + step[first:end] * periods + step[end:]


def describe(model: Model, period: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        launches = decode_launches(model, period, Path(folder))
    matmuls = [launch for launch in launches if launch.is_matmul]
    moved, by_matmuls = (sum(launch.bytes_moved for launch in some) for some in (launches, matmuls))
    share = moved / (moved + len(launches) * LAUNCH_SECONDS * BANDWIDTH)
    cells = [len(launches), len(matmuls), f"{by_matmuls / 1e9:.2f}", f"{(moved - by_matmuls) / 1e9:.3f}"]
    return f"| {model.title} | {' | '.join(map(str, cells))} | {share:.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks models")
    options = parser.parse_args()
    print_heading("Model", "Launches", "Of matmuls", "Moved by matmuls, GB", "By the rest, GB", "Bound")
    chosen = [row for row in PERIODS if re.search(options.only, row[0].title)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 2)) as pool:
        for row in pool.map(lambda row: describe(*row), chosen):
            print(row, flush=True)


if __name__ == "__main__":
    main()
