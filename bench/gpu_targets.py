"""Measures a GPU's limits, yoke and its peers in one run, and prints the table of targets.

The weights are random and of full size, which needs 80 GB on the GPU and 60 GB under TMPDIR. A missed
target is followed by its profile. Exits with 1 if a target is missed or could not be measured.
"""

import argparse
import contextlib
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from checking import write_model
from gpu_models import MISTRAL, MUSE, QWEN, QWEN_BF16, QWEN_MOE, Model
from gpu_peers import LlamaCpp, MlxLm, Peer
from llama_bench import Work
from measuring import YOKE, CommandError, ask, print_heading

DRAFT_TOKENS, GEMM_SIZE, PROFILE_LINES = 8, 8192, 10
DECODE = Work("decode", generated=128)
DEEP = Work("decode at 65,536", generated=64, depth=65536)


@dataclass(frozen=True)
class Row:
    model: Model
    work: Work
    share: float = 0  # of the bandwidth, or for prefill of the GEMM's rate
    over_peer: float = 0
    over_one_sequence: float = 0
    most_gb: float = 0

    @property
    def title(self) -> str:
        return f"{self.model.title}: {self.work.name}"

    @property
    def phase(self) -> str:
        return "prompt" if self.work.prompt else "generation"


ROWS = [
    Row(QWEN, DECODE, 0.65, 1.4),
    Row(QWEN, DEEP, 0.65, 1.4),
    Row(QWEN, Work("prefill of 2,048", prompt=2048), 0.55, 1.2),
    Row(QWEN, Work("prefill of 16,384", prompt=16384), 0.55, 1.2),
    Row(QWEN, Work("8 sequences", generated=64, depth=16, sequences=8), 0, 1.4, 6),
    Row(QWEN, Work("32 sequences", generated=64, depth=16, sequences=32), 0, 1.4, 16),
    Row(QWEN_BF16, DECODE, 0.85, 1.15),
    Row(QWEN_BF16, DEEP, most_gb=60),
    Row(MISTRAL, DECODE, 0.85, 1.15),
    Row(MUSE, DECODE, 0.7, 1.4),
    Row(QWEN_MOE, DECODE, 0.4, 1.4),
]


@dataclass
class Bench:
    options: argparse.Namespace
    scratch: Path
    peers: list[Peer]
    limits: dict[str, float]
    misses: int = 0
    remarks: list[str] = field(default_factory=list)

    def yoke(self, command: str, model: Model, *flags: object) -> Any:
        folder = write_model(self.scratch / "config", model.config)
        flags = ("--random-weights", "--device", self.options.device, "--timeout", 120, *model.flags, *flags)
        return ask(YOKE, command, "--model", folder, "--json", *flags)

    def judge(self, figure: float | None, form: str, least: float = 0, most: float = float("inf")) -> str:
        """A table's cell, with its target."""
        missed = figure is None or not least <= figure <= most
        self.misses += missed
        target = f"at least {form.format(least)}" if least else f"at most {form.format(most)}"
        return f"{'not measured' if figure is None else form.format(figure)} ({target}{', missed' * missed})"

    def try_peer(self, peer: Peer, title: str, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except CommandError as error:
            self.remarks.append(f"{peer.name} did not run {title}: {str(error).strip().splitlines()[-1]}")
            return None


@contextlib.contextmanager
def watching_device_memory() -> Iterator[list[float]]:
    """The list gets the GB that were in use at the peak beyond those at the start, if nvidia-smi is there."""
    peak: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield peak
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = int(subprocess.check_output(query))
    with tempfile.TemporaryFile() as file:
        with subprocess.Popen([*query, "--loop-ms=100"], stdout=file) as process:
            try:
                yield peak
            finally:
                process.terminate()
        file.seek(0)
        peak.append((max(map(int, file.read().split()), default=before) - before) * 2**20 / 1e9)


def share_of(bench: Bench, row: Row, run: Any) -> float | None:
    if not row.work.prompt:
        return float(run["generation_share"])
    rate = run["prompt_tps"] * run["prompt_multiply_adds_per_token"]
    return float(rate / bench.limits["gemm"]) if "gemm" in bench.limits else None


def judge_scaling(bench: Bench, row: Row, run: Any, speed: float) -> str:
    if row.over_one_sequence:
        alone = bench.yoke("benchmark", row.model, *replace(row.work, sequences=1).flags)["generation_tps"]
        return bench.judge(speed / alone, "{:.1f}x one", row.over_one_sequence)
    return bench.judge(share_of(bench, row, run), "{:.0%}", row.share) if row.share else ""


def judge_plan(bench: Bench, row: Row, speed: float) -> str:
    if row.work.sequences > 1:
        return ""
    plan = bench.yoke("plan", row.model, "--context", row.work.prompt + row.work.depth + row.work.generated)
    return bench.judge(abs(plan[f"{row.phase}_tps"] / speed - 1), "{:.0%}", most=0.15)


def note_profile(bench: Bench, title: str, model: Model, phase: str, *flags: object) -> None:
    run = bench.yoke("benchmark", model, *flags, "--trace", bench.scratch / "trace.json")
    profile = run["profile"][phase]
    longest = sorted(profile["ranks"][0].items(), key=lambda item: -item[1]["seconds"])[:PROFILE_LINES]
    lines = [
        f"  {name}: {spent['seconds'] / profile['seconds']:.0%}, {spent['calls']} calls of "
        f"{1e6 * spent['seconds'] / max(spent['calls'], 1):.1f} us"
        for name, spent in longest
    ]
    bench.remarks.append("\n".join([f"The profile of {title}, launched without graphs:", *lines]))


def measure_row(bench: Bench, row: Row) -> list[str]:
    """All peers run in the first round, and only the faster after it."""
    runs, peaks, ratios, misses = [], [], [], bench.misses
    peers, fastest = bench.peers if row.over_peer else [], ""
    for _ in range(bench.options.rounds):
        with watching_device_memory() as peak:
            runs.append(bench.yoke("benchmark", row.model, *row.work.flags))
        peaks += peak
        speeds = [
            (bench.try_peer(peer, row.title, partial(peer.speed, row.model, row.work)), peer)
            for peer in peers
        ]
        best, peer = max((pair for pair in speeds if pair[0]), key=lambda pair: pair[0], default=(0, None))
        peers = [peer] if peer else []
        if peer:
            ratios.append(runs[-1][f"{row.phase}_tps"] / best)
            fastest = f"{peer.name}, {best:,.1f}"
    run = sorted(runs, key=lambda run: run[f"{row.phase}_tps"])[len(runs) // 2]
    speed, rank = run[f"{row.phase}_tps"], run["ranks"][0]
    cells = [f"{speed:,.1f} tokens/s", judge_scaling(bench, row, run, speed), fastest]
    ratio = statistics.median(ratios) if ratios else None
    cells.append(bench.judge(ratio, "{:.2f}x", row.over_peer) if row.over_peer else "")
    if bench.misses > misses:
        note_profile(bench, row.title, row.model, row.phase, *row.work.flags)
    allowed = row.most_gb or 1.05 * (rank["weights_bytes"] + rank["cache_bytes"]) / 1e9 + 1.5
    bench.limits["read"] = run["read_bandwidth"]
    return [
        *cells,
        bench.judge(max(peaks, default=None), "{:.1f}", most=allowed),
        judge_plan(bench, row, speed),
    ]


def measure_verifying(bench: Bench, model: Model, work: Work) -> list[str]:
    """A step gives one token, and one more for each draft token that it accepts."""
    drafting = [*work.flags, "--speculate", "lookup", "--always-guess", "--num-draft-tokens", DRAFT_TOKENS]
    steps, ratios, misses = [], [], bench.misses
    for _ in range(bench.options.rounds):
        run = bench.yoke("benchmark", model, *drafting)
        count = work.generated - run["speculation"]["accepted_tokens"]
        steps.append(work.generated / run["generation_tps"] / count)
        ratios.append(steps[-1] * bench.yoke("benchmark", model, *work.flags)["generation_tps"])
    cost = bench.judge(statistics.median(ratios), "{:.2f}x one", most=1.25)
    if bench.misses > misses:
        note_profile(bench, "verifying", model, "generation", *drafting)
    return [f"{1e3 * statistics.median(steps):.2f} ms", cost]


def measure_collective(bench: Bench) -> list[str]:
    seconds = ask(YOKE.parent / "tests/device/tool_collective_latency", bench.options.device)
    return [bench.judge(1e6 * seconds, "{:.1f} us", most=10)]


def seconds_of(start: Callable[[], object]) -> float:
    begun = time.monotonic()
    start()
    return time.monotonic() - begun


def time_starts(bench: Bench, peer: Peer, model: Model) -> tuple[float, float, int]:
    """Both compute one token from the peer's file. Gives its seconds, ours, and the weights' bytes."""
    path = peer.checkpoint(model)
    flags = ["--model", path, "--tokens", 1, "--output", bench.scratch / "logits", "--json"]
    ours = partial(ask, YOKE, "logits", *flags, "--device", bench.options.device, "--timeout", 120)
    weights, theirs = ours()["ranks"][0]["weights_bytes"], partial(peer.start, path)
    theirs()
    rounds = [(seconds_of(theirs), seconds_of(ours)) for _ in range(bench.options.rounds)]
    return statistics.median(run[0] for run in rounds), statistics.median(run[1] for run in rounds), weights


def measure_start(bench: Bench, model: Model) -> list[str]:
    tried = {
        peer.name: bench.try_peer(peer, "a start", partial(time_starts, bench, peer, model))
        for peer in bench.peers
    }
    shutil.rmtree(bench.scratch / "mlx", ignore_errors=True)
    times = {name: found for name, found in tried.items() if found}
    if not times:
        return ["", bench.judge(None, "{:.0%}", 0.5), "", bench.judge(None, "{:.2f}x", 1)]
    name = min(times, key=times.__getitem__)
    theirs, ours, weights = times[name]
    share = weights / ours / bench.limits["upload"] if "upload" in bench.limits else None
    return [
        f"{ours:.2f} s",
        bench.judge(share, "{:.0%}", 0.5),
        f"{name}, {theirs:.2f} s",
        bench.judge(theirs / ours, "{:.2f}x", 1),
    ]


def shrunk(row: Row) -> Row:
    sizes = {"hidden_size": 256, "vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 64, "moe_intermediate_size": 64, "moe_hidden_size": 64, "num_experts": 8}
    sizes |= {"num_local_experts": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = row.model.first_layers(4).changed(**{key: sizes[key] for key in sizes.keys() & row.model.config})
    work = replace(
        row.work,
        prompt=row.work.prompt // 512,
        generated=row.work.generated // 32,
        depth=min(row.work.depth, 16),
    )
    return replace(row, model=model, work=work)


def list_measurements(bench: Bench) -> dict[str, Callable[[], list[str]]]:
    rows = [shrunk(row) for row in ROWS] if bench.options.rehearsal else ROWS
    model, work = rows[0].model, replace(rows[0].work, depth=16)
    measurements: dict[str, Callable[[], list[str]]] = {
        f"{model.title}: a second start": partial(measure_start, bench, model),
        f"{model.title}: verifying {DRAFT_TOKENS} draft tokens": partial(
            measure_verifying, bench, model, work
        ),
    }
    measurements |= {row.title: partial(measure_row, bench, row) for row in rows}
    return measurements | {"A collective, apart from the wire": partial(measure_collective, bench)}


def measure_limits(bench: Bench) -> None:
    options = bench.options
    where = ("cpu", 256) if options.rehearsal else ("cuda", GEMM_SIZE)
    try:
        bench.limits |= ask(options.python, Path(__file__).with_name("torch_limits.py"), *where)
    except CommandError as error:
        bench.remarks.append(f"PyTorch measured no limits: {str(error).strip().splitlines()[-1]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--python", type=Path, default=sys.executable, help="one with PyTorch and mlx-lm for the GPU"
    )
    parser.add_argument("--llama", type=Path, help="the folder with llama-bench and llama-batched-bench")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument(
        "--rehearsal", action="store_true", help="tiny sizes, to try the set-up without a GPU"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, on_gpu = Path(folder), not options.rehearsal
        bench = Bench(options, scratch, [MlxLm(options.python, scratch, on_gpu)], {})
        bench.peers += [LlamaCpp(options.llama.resolve(), scratch, on_gpu)] if options.llama else []
        measure_limits(bench)
        columns = [
            "Work",
            "yoke",
            "Share of the limit",
            "Peer",
            "Against it",
            "Peak memory, GB",
            "Error of the plan",
        ]
        print_heading(*columns)
        for title, measure in list_measurements(bench).items():
            if not re.search(options.only, title):
                continue
            try:
                cells = [title, *measure()]
            except CommandError as error:
                cells, bench.misses = [title, "failed"], bench.misses + 1
                bench.remarks.append(f"{title}: {error}")
            print("|", " | ".join(cells + [""] * (len(columns) - len(cells))), "|", flush=True)
    forms = {
        "read": ("a plain read {:,.0f} GB/s", 1e9),
        "gemm": ("a BF16 GEMM {:.3g} TFLOPS", 5e11),
        "upload": ("an upload {:.1f} GB/s", 1e9),
    }
    limits = [
        form.format(bench.limits[key] / unit) for key, (form, unit) in forms.items() if key in bench.limits
    ]
    print(
        "",
        f"Limits: {', '.join(limits) or 'none measured'}.",
        *bench.remarks,
        f"Targets not met: {bench.misses}.",
        sep="\n",
    )
    return bench.misses > 0


if __name__ == "__main__":
    sys.exit(main())
