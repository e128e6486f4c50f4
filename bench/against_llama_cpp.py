"""Times yoke and llama.cpp in turn, on random weights of the same shapes and sizes, and prints a table.

Exits with 1 if a target is missed. Allow an hour or more on two cores, and 13 GB of disk.
"""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import family_shapes
from chart import draw_ratios
from llama_bench import Work, run_llama_bench
from measuring import RATIO_COLUMNS, YOKE, Comparison, ask, print_heading
from random_gguf import write_gguf
from shapes import SHAPES, write_config

PROMPT = Work("prompt", prompt=512)
SHORT_PROMPT = Work("prompt of 128", prompt=128)
SHALLOW = Work("decode behind 1,024", generated=32, depth=1024)
DECODE = Work("decode", generated=64)
DEEP = Work("decode behind 4,096", generated=32, depth=4096)
EIGHT = Work("8 sequences", generated=32, depth=16, sequences=8)


@dataclass(frozen=True)
class Row:
    shape: str
    work: Work
    target: float
    ours: str = "nvfp4"
    theirs: str = "Q4_0"
    ik: bool = False
    least_share: float = 0
    device: str = "cpu"

    @property
    def title(self) -> str:
        return f"{self.shape} | {self.work.name} | {self.ours}, {'ik ' * self.ik}{self.theirs}"

    @property
    def is_slow(self) -> bool:
        """Whether the peer takes most of a minute."""
        return self.work == DEEP or (self.work == PROMPT and self.theirs != "Q4_0")


def list_rows() -> list[Row]:
    rows = []
    for shape in ["Qwen3-0.6B", "Qwen3-1.7B"]:
        rows += [Row(shape, PROMPT, 1, ik=True), Row(shape, PROMPT, 2.2), Row(shape, PROMPT, 1.2, "affine4")]
        rows += [Row(shape, DECODE, 1.4, least_share=0.8), Row(shape, DECODE, 1.2, "affine4")]
        rows += [Row(shape, DEEP, 2.2), Row(shape, EIGHT, 3.5)]
        for work in (PROMPT, DECODE):
            rows += [Row(shape, work, 1.2, ours, "Q8_0") for ours in ("affine8", "mxfp8")]
            rows += [Row(shape, work, 1.2, "bf16", "BF16")]
    for shape in ["Qwen3-30B-A3B, 12 layers", "Qwen3.5-0.8B"]:
        rows += [Row(shape, work, 1.3) for work in (PROMPT, DECODE)]
    return rows


def list_family_rows() -> list[Row]:
    return [Row(shape, work, 1.3) for shape in family_shapes.FAMILY_SHAPES for work in (SHORT_PROMPT, DECODE)]


def list_ggml_rows(device: str) -> list[Row]:
    """The same kernels lie beneath both, so these show what our lowering costs."""
    pairs = [("affine4", "Q4_1"), ("nvfp4", "NVFP4"), ("affine8", "Q8_0"), ("bf16", "BF16")]
    rows = [Row("Qwen3-0.6B", work, 0.95, *pair) for pair in pairs for work in (SHORT_PROMPT, DECODE)]
    rows += [Row("Qwen3-0.6B", work, 0.95, *pairs[2]) for work in (SHALLOW, EIGHT)]
    for shape in ["Qwen3-30B-A3B, 12 layers", "Qwen3.5-0.8B"]:
        rows += [Row(shape, work, 0.95, *pairs[0]) for work in (SHORT_PROMPT, DECODE)]
    return [replace(row, device=device) for row in rows]


def run_yoke(row: Row, folder: Path, threads: int) -> tuple[float, float]:
    """The speed, and its share of the machine's limit."""
    work = row.work
    flags = [*work.flags, "--device", row.device]
    flags += [] if row.ours == "bf16" else ["--quantize", row.ours]
    result = ask(
        YOKE, "benchmark", "--model", folder, "--random-weights", "--threads", threads, "--json", *flags
    )
    phase = "prompt" if work.prompt else "generation"
    return result[f"{phase}_tps"], result.get(f"{phase}_share") or 0


def write_models(row: Row, options: argparse.Namespace) -> tuple[Path, Path]:
    """Our folder, and the peer's file in it."""
    folder = write_config(row.shape, options.keep) if row.shape in SHAPES else options.keep / row.shape
    model = folder / f"{row.theirs}.gguf"
    if not model.exists() and row.shape in SHAPES:
        write_gguf(SHAPES[row.shape], row.theirs, model)
    elif not model.exists():
        family_shapes.write_checkpoint(row.shape, folder)
        family_shapes.convert(folder, options.llama, row.theirs, model)
        (folder / "model.safetensors").unlink()
    return folder, model


def measure(rows: list[Row], options: argparse.Namespace) -> Iterator[tuple[Row, Comparison, float]]:
    """The rows share their peer's runs, in whichever of its two settings is faster in the first round."""
    first = rows[0]
    folder, model = write_models(first, options)
    choices = [("-rtr", "1"), ("-rtr", "0")] if first.ik else [("-fa", "on"), ("-fa", "off")]
    programs = options.ik_llama if first.ik else options.llama
    ours, theirs = [], []
    for _ in range(min(options.rounds, options.slow_rounds) if first.is_slow else options.rounds):
        speeds = {
            flags: run_llama_bench(programs, first.work, model, (*flags, "-t", options.threads))
            for flags in choices
        }
        choices = [max(speeds, key=speeds.__getitem__)]
        theirs.append(speeds[choices[0]])
        ours.append([run_yoke(row, folder, options.threads) for row in rows])
    for row, runs in zip(rows, zip(*ours, strict=True), strict=True):
        comparison = Comparison(row.title, [speed for speed, _ in runs], theirs, row.target)
        yield row, comparison, statistics.median(share for _, share in runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="the folder with llama-bench and llama-batched-bench")
    parser.add_argument("--ik-llama", type=Path, help="the same of ik_llama.cpp, for two more rows")
    parser.add_argument("--device", help="compare one of ggml's instead, such as gpu or ggml:CPU")
    parser.add_argument(
        "--families", action="store_true", help="compare the shapes of family_shapes.py instead"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--slow-rounds", type=int, default=3, help="for the rows in which the peer is slowest"
    )
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument("--keep", type=Path, help="a folder in which the peer's files stay for the next run")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    rows = (
        list_ggml_rows(options.device)
        if options.device
        else list_family_rows()
        if options.families
        else list_rows()
    )
    rows = [row for row in rows if re.search(options.only, row.title) and (options.ik_llama or not row.ik)]
    if not rows:
        parser.error(f"no row matches {options.only}")
    print_heading("Shape", "Work", "Formats", "yoke", "Peer", *RATIO_COLUMNS, "Share of the limit")
    comparisons, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        groups = groupby(rows, lambda row: (row.shape, row.work, row.theirs, row.ik))
        for row, comparison, share in (
            result for _, group in groups for result in measure(list(group), options)
        ):
            comparisons.append(comparison)
            short = share < row.least_share
            met &= comparison.report(f"{share:.0%}{', missed' * short}" if share else "") and not short
    if options.chart:
        options.chart.write_text(draw_ratios(comparisons, "yoke's speed, as a multiple of the peer's"))
    return not met


if __name__ == "__main__":
    sys.exit(main())
