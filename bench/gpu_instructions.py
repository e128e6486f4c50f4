"""Counts the instructions of the CUDA kernels' inner loops, against what an H100 has time for.

It needs no GPU. A scheduler issues one instruction a cycle, one for the integer ALU every two, and a matrix
instruction every four. The cycles of a loop are the largest of those three counts, and so a lower bound.
"""

import importlib.metadata
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sass
from checking import write_model
from gpu_models import MISTRAL, QWEN, QWEN_BF16, Model
from measuring import YOKE, print_heading

# 132 multiprocessors of 4 schedulers, at the clock of the published 989 TFLOPS, and a copy's bandwidth.
LANE_CYCLES, BANDWIDTH = 132 * 4 * sass.WARP_LANES * 1.83e9, 3.0e12
MMA_CYCLES, MMA_LANE_WEIGHTS, PREFILL_TILES = 4, 8, 8
# Each with its model, its name for --quantize, the macro that its kernels have, and the bytes of a weight.
FORMATS = {
    "NVFP4": (QWEN, "nvfp4", "CODE_E2M1", 9 / 16),
    "affine4": (QWEN, "affine4", "CODE_UNSIGNED", 9 / 16),
    "FP8": (MISTRAL, "", "CODE_E4M3", 1),
    "BF16": (QWEN_BF16, "", "CODE_BF16", 2),
}
# In a round of Qwen 3.8's attention, two warps share 16 keys and values of 256 numbers each.
ATTENTION_LANE_ITEMS = 16 * 2 * 256 / 2 / sass.WARP_LANES


@dataclass(frozen=True)
class Count:
    title: str
    loop: sass.Loop
    items: float  # for each lane and round: weights, or numbers of the KV cache
    budget: float  # cycles for each

    @property
    def cycles(self) -> float:
        loop = self.loop
        return (
            max(loop.count(), 2 * loop.count(*sass.INTEGER_ALU), MMA_CYCLES * loop.count("HMMA")) / self.items
        )


def wheel_file(package: str, path: str) -> Path:
    return Path(str(importlib.metadata.distribution(package).locate_file(f"nvidia/cu13/{path}")))


def compile_kernels(model: Model, quantize: str, folder: Path) -> None:
    config = write_model(folder, model.first_layers(4).config)
    command = [YOKE.parent / "tests/plan/tool_kernels", "sm_90a", folder, config, 1, quantize, "", 16]
    variables = {"YOKE_NVRTC_LIBRARY": str(wheel_file("nvidia-cuda-nvrtc", "lib/libnvrtc.so.13"))}
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)


def loop_of(folder: Path, kernel: str, *macros: str) -> sass.Loop:
    (source,) = (
        path
        for path in folder.glob(f"*-{kernel}*.cu")
        if all(re.search(rf"^#define {macro}$", path.read_text(), re.MULTILINE) for macro in macros)
    )
    return sass.inner_loop(wheel_file("nvidia-cuda-nvdisasm", "bin/nvdisasm"), source.with_suffix(".cubin"))


def count_format(name: str, folder: Path) -> Iterator[Count]:
    """Decoding has the time of reading a weight, and prefill that of its matrix instructions."""
    model, quantize, macro, weight_bytes = FORMATS[name]
    compile_kernels(model, quantize, folder)
    for title, tiles in [("up to 8 tokens", 1), ("up to 32 tokens", 4), ("prefill", PREFILL_TILES)]:
        loop = loop_of(folder, "matmul", macro, f"TOKEN_TILES {tiles}")
        reading, multiplying = weight_bytes * LANE_CYCLES / BANDWIDTH, tiles * MMA_CYCLES / MMA_LANE_WEIGHTS
        weights = loop.count("HMMA") * MMA_LANE_WEIGHTS / tiles
        yield Count(f"{name}, {title}", loop, weights, multiplying if tiles == PREFILL_TILES else reading)
    if model == QWEN_BF16:
        loop = loop_of(folder, "attention", "ENTRY_attention", "SPLIT_KV 1")
        yield Count("Attention in F16, decode", loop, ATTENTION_LANE_ITEMS, 2 * LANE_CYCLES / BANDWIDTH)


def main() -> None:
    print_heading("Loop", "Instructions a weight", "Cycles", "Budget", "Bound", "KiB in flight")
    for name in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            for count in count_format(name, Path(folder)):
                figures = [count.loop.count() / count.items, count.cycles, count.budget]
                in_flight = min(count.loop.weight_bytes_in_flight())
                cells = [f"{figure:.1f}" for figure in figures] + [
                    f"{min(count.budget / count.cycles, 1):.0%}"
                ]
                print(
                    "|", " | ".join([count.title, *cells, f"{in_flight / 1024:g}" if in_flight else ""]), "|"
                )


if __name__ == "__main__":
    main()
