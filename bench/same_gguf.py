"""Compares yoke with llama.cpp on the same GGUF files: speed in turns, memory, and perplexity on a text.

Exits with 1 if a target is missed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from measuring import RATIO_COLUMNS, YOKE, Comparison, ask, print_heading
from safetensors.numpy import load_file

WINDOW, MOST_DIFFERENCE = 512, 0.005


@contextmanager
def rpc_servers(options: argparse.Namespace) -> Iterator[list[str]]:
    """Two of llama.cpp's on loopback, with half of the threads each. Gives the flags for them, if any."""
    ports, processes = [options.rpc, options.rpc + 1] if options.rpc else [], []
    try:
        for port in ports:
            words = [
                options.programs / "ggml-rpc-server",
                "-H",
                "127.0.0.1",
                "-p",
                port,
                "-t",
                options.threads // 2,
            ]
            processes.append(subprocess.Popen(list(map(str, words)), stdout=subprocess.DEVNULL))
        time.sleep(len(ports) / 2)
        yield ["--rpc", ",".join(f"127.0.0.1:{port}" for port in ports), "-ngl", "999"] if ports else []
    finally:
        for process in processes:
            process.kill()
            process.wait()


def compare_speed(path: Path, options: argparse.Namespace, rpc: list[str]) -> bool:
    """llama.cpp gets the faster of its attention modes."""
    ranks = 2 if rpc else 1
    own = ["-p", options.prompt, "-g", 32, "-n", 1, "--ranks", ranks, "--threads", options.threads // ranks]
    other = ["-p", options.prompt, "-n", 32, "-r", 1, "-t", options.threads, "-fa", options.attention, *rpc]
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(ask(YOKE, "benchmark", "--model", path, *own, "--json"))
        runs = ask(options.programs / "llama-bench", "-m", path, *other, "-o", "json", "--no-warmup")
        theirs.append([max(run["avg_ts"] for run in runs if run[key]) for key in ["n_prompt", "n_gen"]])
    target = 1.5 if rpc else 1.0 if "IQ" in path.name else 1.3
    peak, cache = (sum(rank[key] for rank in ours[-1]["ranks"]) for key in ["peak_memory", "cache_bytes"])
    allowed = (path.stat().st_size + cache) * 1.15e-6 + 100
    met = []
    for i, (work, key) in enumerate([("prefill", "prompt_tps"), ("decode", "generation_tps")]):
        speeds = [run[key] for run in ours], [run[i] for run in theirs]
        met += [
            Comparison(f"{path.stem} | {work}", *speeds, target).report(f"{peak * 1e3:.0f} of {allowed:.0f}")
        ]
    return all(met) and peak * 1e3 <= allowed


def our_perplexity(path: Path, text: Path, windows: int) -> float:
    """As llama-perplexity scores it: the second half of each window."""
    tokens, losses = (
        ask(YOKE, "tokenize", "--model", path, "--prompt", text.read_text(), "--json")["tokens"],
        [],
    )
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, windows * WINDOW, WINDOW):
            window = tokens[first : first + WINDOW]
            ids = ",".join(map(str, window))
            ask(YOKE, "logits", "--model", path, "--tokens", ids, "--output", f"{folder}/logits", "--json")
            logits = load_file(f"{folder}/logits")["logits"][WINDOW // 2 : -1].astype(np.float64)
            wanted = logits[np.arange(len(logits)), window[WINDOW // 2 + 1 :]]
            losses.append(np.log(np.exp(logits).sum(1)) - wanted)
    return float(np.exp(np.mean(losses)))


def compare_perplexity(path: Path, options: argparse.Namespace) -> bool:
    words = [options.programs / "llama-perplexity", "-m", path, "-f", options.text, "-c", WINDOW]
    words += ["-b", WINDOW, "--chunks", options.windows, "-t", options.threads, "--no-warmup"]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True)
    theirs = float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
    ours = our_perplexity(path, options.text, options.windows)
    print(f"| {path.stem} | {ours:.4f} | {theirs:.4f} | {ours / theirs - 1:+.2%} |", flush=True)
    return abs(ours / theirs - 1) <= MOST_DIFFERENCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="llama.cpp's folder of programs")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, help="up to 100 kB, for a model that adds no BOS")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--attention", default="0,1", help="llama-bench's -fa")
    parser.add_argument(
        "--rpc", type=int, metavar="PORT", help="two ranks against RPC on this port and the next"
    )
    options = parser.parse_args()
    met = []
    if options.rounds:
        print_heading("File", "Work", "yoke, tokens/s", "llama.cpp", *RATIO_COLUMNS, "Peak memory, MB")
        with rpc_servers(options) as rpc:
            met += [compare_speed(path, options, rpc) for path in options.files]
    if options.text:
        print()
        print_heading("File", "Perplexity", "llama.cpp's", "Difference")
        met += [compare_perplexity(path, options) for path in options.files]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
