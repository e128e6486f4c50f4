"""A timed prefill or decode, and how llama.cpp's benchmarks run it."""

from dataclasses import dataclass
from pathlib import Path

from measuring import ask


@dataclass(frozen=True)
class Work:
    name: str
    prompt: int = 0
    generated: int = 0
    depth: int = 0
    sequences: int = 1

    @property
    def flags(self) -> list[object]:
        """For one trial of `yoke benchmark`."""
        return ["-p", self.prompt, "-g", self.generated, "--depth", self.depth, "-b", self.sequences, "-n", 1]


def run_llama_bench(programs: Path, work: Work, model: Path, flags: tuple[object, ...]) -> float:
    if work.sequences > 1:
        context = max(2048, work.sequences * (work.depth + work.generated))
        sizes = ["-npp", work.depth, "-ntg", work.generated, "-npl", work.sequences, "-c", context]
        result = ask(
            programs / "llama-batched-bench", "-m", model, *sizes, *flags, "--output-format", "jsonl"
        )
        return float(result["speed_tg"])
    sizes = ["-p", work.prompt, "-n", work.generated, "-r", 1, *(["-d", work.depth] if work.depth else [])]
    (result,) = ask(programs / "llama-bench", "-m", model, *sizes, *flags, "-o", "json")
    return float(result["avg_ts"])
