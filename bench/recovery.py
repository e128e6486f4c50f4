"""Kills a rank in the middle of a stream, and times the longest gap between two of its tokens after that.

Exits with 1 if the target is missed, or a reply differs from the undisturbed one.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import Request, urlopen

from measuring import YOKE, print_heading

TARGET_SECONDS, KILLED_AFTER, GENERATED = 2, 40, 80
CASES = [(2, "pipeline", ""), (2, "tensor", ""), (4, "pipeline", ""), (2, "pipeline", "nvfp4")]


@contextmanager
def server(*flags: object) -> Iterator[str]:
    command = [str(word) for word in [YOKE, "server", "--port", 0, "--log-level", "ERROR", *flags]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"http:\S+", line)))
        finally:
            process.terminate()


def stream(url: str, words: int, kill: bool) -> tuple[list[str], float]:
    """The reply's pieces, and the longest time between two of them."""
    request = {"prompt": "Once upon a time " * (words // 4), "max_tokens": GENERATED, "stream": True}
    request |= {"temperature": 1, "seed": 1, "ignore_eos": True}
    pid = json.load(urlopen(f"{url}/status"))["ranks"][-1]["pid"]
    pieces, times = [], []
    for line in urlopen(Request(f"{url}/v1/completions", json.dumps(request).encode())):
        # An empty piece only keeps a silent stream alive.
        if line.startswith(b"data: {") and (piece := json.loads(line[6:])["choices"][0]["text"]):
            pieces.append(piece)
            times.append(time.monotonic())
            if kill and len(pieces) == KILLED_AFTER:
                os.kill(pid, signal.SIGKILL)
    return pieces, max(later - earlier for earlier, later in zip(times, times[1:], strict=False))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_heading("Ranks", "Weights", "Pause, s: median (range)", "Target")
    met = True
    for ranks, split, kind in CASES:
        flags = ["--model", options.model, "--ranks", ranks, "--split", split]
        pauses = []
        for _ in range(options.rounds):  # a server each, since it backs off after faults in a row
            with server(*flags, *(["--quantize", kind] if kind else [])) as url:
                expected, _ = stream(url, options.prompt_tokens, False)
                pieces, pause = stream(url, options.prompt_tokens, True)
            if pieces != expected:
                sys.exit("a reply changed")
            pauses.append(pause)
        within = max(pauses) <= TARGET_SECONDS
        spread = f"{statistics.median(pauses):.2f} ({min(pauses):.2f} to {max(pauses):.2f})"
        weights = f"{kind}, made while loading" if kind else "As stored"
        print(
            f"| {ranks}, {split} | {weights} | {spread} | {TARGET_SECONDS}{'' if within else ', missed'} |",
            flush=True,
        )
        met &= within
    return not met


if __name__ == "__main__":
    sys.exit(main())
