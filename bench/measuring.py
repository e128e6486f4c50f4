"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("YOKE_DEVICE", "cpu")

RATIO_COLUMNS = ("Ratio: median (range)", "Target")
YOKE = Path(os.environ.get("YOKE_BUILD", Path(__file__).resolve().parent.parent / "build")) / "yoke"


class CommandError(SystemExit):
    """It ends a script with its message, unless the script can go on."""


def ask(*command: object) -> Any:
    """The JSON that a command prints."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise CommandError(f"{command[0]} failed: {done.stderr}")
    return json.loads(done.stdout)


@dataclass(frozen=True)
class Comparison:
    """Of runs that took turns."""

    work: str
    ours: list[float]
    theirs: list[float]
    target: float = 0
    at_most: bool = False

    @property
    def ratios(self) -> list[float]:
        return [mine / other for mine, other in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def report(self, *more: str) -> bool:
        """Prints a table's row, and says whether the target is met."""
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        figures = [f"{float(f'{statistics.median(runs):.3g}'):,g}" for runs in (self.ours, self.theirs)]
        spread = f"{self.ratio:.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})"
        target = f"{self.target:g}{'' if met else ', missed'}" if self.target else ""
        print("|", " | ".join([self.work, *figures, spread, target, *more]), "|", flush=True)
        return met


def compare(work: str, key: str, ours: list[Any], theirs: list[Any], target: float = 0) -> bool:
    return Comparison(work, [run[key] for run in ours], [run[key] for run in theirs], target).report()


def print_heading(*columns: str) -> None:
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")


def report_memory(results: list[Any]) -> bool:
    """Whether every rank of these benchmarks stayed within its weights and cache, plus 15% plus 100 MB."""
    print()
    print_heading("Rank", "Weights and cache, MB", "Peak, MB", "Allowed, MB")
    met = True
    for result in results:
        for number, rank in enumerate(result["ranks"]):
            held, peak = (rank["weights_bytes"] + rank["cache_bytes"]) / 1e6, rank["peak_memory"] * 1e3
            allowed = held * 1.15 + 100
            print(f"| {number} of {len(result['ranks'])} | {held:.0f} | {peak:.0f} | {allowed:.0f} |")
            met &= peak <= allowed
    return met
