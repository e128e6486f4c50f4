"""Runs libFuzzer on each target, for so many seconds of processor time or up to its first finding."""

import argparse
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

SEEDS = Path(__file__).resolve().parent.parent / "tests/fuzz/seeds"
# A template may take 512 MiB, and the sanitizer keeps freed memory for a while.
FLAGS = "-max_len=8192 -timeout=60 -malloc_limit_mb=1024 -rss_limit_mb=3072 -entropic_scale_per_exec_time=1"
# Checking all of the haystack at each search would make a replacement quadratic.
SANITIZERS = {"ASAN_OPTIONS": "intercept_memmem=0", "UBSAN_OPTIONS": "print_stacktrace=1"}


def run(build: Path, target: str, seconds: float) -> tuple[bool, float]:
    """Gives whether nothing was found, and the processor's seconds. libFuzzer counts those of the clock."""
    folder = build / "runs" / target
    limits = [*FLAGS.split(), f"-max_total_time={math.ceil(seconds)}", "-print_final_stats=1"]
    with (folder / "log").open("a") as log:
        fuzzer = subprocess.Popen(
            [
                build / "tests/fuzzer",
                *limits,
                f"-artifact_prefix={folder}/",
                folder / "corpus",
                SEEDS / target,
            ],
            env=os.environ | {"YOKE_FUZZ": target, **SANITIZERS},
            stderr=log,
        )
        _, fuzzer.returncode, usage = os.wait4(fuzzer.pid, 0)
    return fuzzer.returncode == 0, usage.ru_utime + usage.ru_stime


def is_clean(build: Path, seconds: float, target: str) -> bool:
    log = build / "runs" / target / "log"
    (log.parent / "corpus").mkdir(parents=True, exist_ok=True)
    log.write_text("")
    clean, spent = True, 0.0
    while clean and spent < seconds:
        clean, more = run(build, target, max(seconds - spent, min(seconds, 20)))
        spent += more
    text = log.read_text(errors="replace")
    inputs = sum(map(int, re.findall(r"number_of_executed_units: (\d+)", text)))
    edges = max(map(int, re.findall(r" cov: (\d+)", text)), default=0)
    verdict = "nothing found" if clean else f"a finding, see {log}"
    print(f"{target}: {spent:.0f} s, {inputs} inputs, {edges} edges: {verdict}", flush=True)
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("targets", nargs="*", default=sorted(path.name for path in SEEDS.iterdir()))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        return not all(list(pool.map(partial(is_clean, options.build, options.seconds), options.targets)))


if __name__ == "__main__":
    sys.exit(main())
