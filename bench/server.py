"""Times the server on random weights: against llama-server, with a repeated prefix, and on two ranks.

Exits with 1 if a target is missed. Allow 15 minutes on two cores.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from measuring import RATIO_COLUMNS, Comparison, print_heading
from random_gguf import write_gguf
from serving import YOKE_SERVER, Server, serving
from shapes import SHAPES, write_config

SHAPE = "Qwen3-0.6B"
CHANCE = random.Random(0)


def fresh_tokens(count: int) -> list[int]:
    return CHANCE.choices(range(1000, 100_000), k=count)


def complete(server: Server, prompt: list[int], length: int) -> None:
    request = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
    usage = server.ask("/v1/completions", request)["usage"]
    assert usage["completion_tokens"] == length, usage


def throughput(server: Server, clients: int, prompt: int, length: int) -> float:
    """Tokens of prompts and replies a second, when all clients ask at once."""
    prompts = [fresh_tokens(prompt) for _ in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(partial(complete, server, length=length), prompts))
    return clients * (prompt + length) / (time.perf_counter() - start)


def in_turn(
    work: str, servers: tuple[Server, Server], measure: Callable[[Server], float], rounds: int, target: float
) -> bool:
    for server in servers:
        throughput(server, 2, 8, 2)
    ours, theirs = zip(*([measure(server) for server in servers] for _ in range(rounds)), strict=True)
    return Comparison(work, list(ours), list(theirs), target).report()


def against_llama(ours: list[object], folder: Path, options: argparse.Namespace) -> bool:
    write_gguf(SHAPES[SHAPE], "Q4_0", folder / "Q4_0.gguf")
    flags = [
        "-m",
        folder / "Q4_0.gguf",
        "-t",
        2,
        "-np",
        8,
        "-c",
        4096,
        "-fa",
        options.flash_attention,
        "--log-disable",
    ]
    with serving(*ours, "--threads", 2) as server, serving(options.llama / "llama-server", *flags) as peer:
        return all(
            [
                in_turn(
                    f"8 clients, {prompt} + 128 tokens: yoke, llama-server",
                    (server, peer),
                    partial(throughput, clients=8, prompt=prompt, length=128),
                    options.rounds,
                    2,
                )
                for prompt in (128, 16)
            ]
        )


def repeated_prefix(ours: list[object], rounds: int) -> bool:
    def wait(prompt: list[int]) -> float:
        start = time.perf_counter()
        complete(server, prompt + fresh_tokens(32), 1)
        return time.perf_counter() - start

    with serving(*ours, "--threads", 2) as server:
        first, again = zip(
            *((wait(prefix), wait(prefix)) for prefix in map(fresh_tokens, [4096] * rounds)), strict=True
        )
    return Comparison(
        "Seconds to the first token after 4,096 + 32: new, repeated", list(first), list(again), 20
    ).report()


def two_ranks(ours: list[object], rounds: int) -> bool:
    with serving(*ours, "--threads", 1, "--ranks", 2) as two, serving(*ours, "--threads", 1) as one:
        return all(
            [
                in_turn(
                    f"32 clients, {prompt} + {length} tokens: 2 ranks, 1 rank",
                    (two, one),
                    partial(throughput, clients=32, prompt=prompt, length=length),
                    times,
                    1.7,
                )
                for prompt, length, times in [(16, 128, rounds), (64, 16, min(rounds, 3))]
            ]
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="the folder of llama-server")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--flash-attention", choices=["on", "off", "auto"], default="auto", help="for llama-server"
    )
    parser.add_argument("--only", choices=["llama", "prefix", "ranks"])
    options = parser.parse_args()
    print_heading("Work", "First", "Second", *RATIO_COLUMNS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(SHAPE, Path(scratch))
        ours: list[object] = [*YOKE_SERVER, "--model", folder, "--random-weights", "--quantize", "nvfp4"]
        ours += ["--speculate", "off"]  # random weights repeat themselves, which would be easy to guess
        parts = {
            "llama": partial(against_llama, ours, folder, options),
            "prefix": partial(repeated_prefix, ours, min(options.rounds, 3)),
            "ranks": partial(two_ranks, ours, options.rounds),
        }
        return not all([part() for name, part in parts.items() if options.only in (None, name)])


if __name__ == "__main__":
    sys.exit(main())
