"""Measures what one demanding request adds to the longest gap between another client's tokens.

The prompts that are computed have one token, so no gap is a prefill's. Exits with 1 if a request adds more
than 0.2 s, or if the leader's peak memory is above its limit. Other flags go to `yoke server`.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from measuring import print_heading
from serving import YOKE_SERVER, Server, serving

TARGET_SECONDS = 0.2
USUAL = {"prompt": "Hi", "max_tokens": 24, "ignore_eos": True}
STRINGS = {"anyOf": [{"type": "string", "minLength": 30 + n, "maxLength": 40 + n} for n in range(600)]}


def with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


# Each has its fields, and how many clients send it at once.
CASES: dict[str, tuple[dict[str, Any], int]] = {
    "A plain request": ({}, 1),
    "`n` 32, `logprobs` 20": ({"n": 32, "logprobs": 20}, 1),
    "`n` 128, sampled with `top_p`": ({"n": 128, "max_tokens": 6, "temperature": 1.5, "top_p": 0.99}, 1),
    "An `anyOf` of 600 strings, `n` 8": ({"n": 8, "max_tokens": 2, **with_schema(STRINGS)}, 1),
    "An `enum` of 20,000 strings": (with_schema({"enum": [f"word {n}" for n in range(20_000)]}), 1),
    "A bias for 49,000 tokens, `n` 8": ({"n": 8, "logit_bias": dict.fromkeys(range(49_000), 1)}, 1),
    "12 MB of `{}`": ({"ignored": [{}] * 3_000_000}, 1),
    "1 MB of `{}`, from 16 clients": ({"ignored": [{}] * 250_000, "max_tokens": 1}, 16),
    "A prompt of 30 MB": ({"prompt": "a b " * 7_500_000}, 1),
}


def demand(server: Server, name: str) -> Counter[int]:
    fields, clients = CASES[name]
    body = json.dumps(USUAL | fields).encode()

    def status(_: int) -> int:
        with contextlib.closing(server.send("/v1/completions", body)) as connection:
            response = connection.getresponse()
            response.read()
            return response.status

    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(status, range(clients)))


def measure(server: Server, other: ProcessPoolExecutor, name: str) -> tuple[float, Counter[int]]:
    """The longest gap during the request, less the usual gap before it."""
    request = {
        "prompt": "Once",
        "stream": True,
        "ignore_eos": True,
        "logit_bias": {"260": 100},
        "num_draft_tokens": 0,
    }
    with contextlib.closing(server.send("/v1/completions", request)) as connection:
        times = (time.monotonic() for line in connection.getresponse() if line.startswith(b"data: {"))
        gaps = (later - earlier for earlier, later in itertools.pairwise(times))
        usual = statistics.median(itertools.islice(gaps, 30))
        answer = other.submit(demand, server, name)
        during = list(itertools.takewhile(lambda _: not answer.done(), gaps))
        return max([*during, *itertools.islice(gaps, 30)]) - usual, answer.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory-limit", type=int, default=4_000_000_000, help="in bytes")
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    command = [*YOKE_SERVER, "--model", options.model, "--memory-limit", options.memory_limit, *flags]
    met = True
    print_heading("Request", "Status", "Added gap, s: median (largest)")
    with serving(*command) as server, ProcessPoolExecutor(1) as other:
        for name in CASES:
            added, statuses = zip(*(measure(server, other, name) for _ in range(options.rounds)), strict=True)
            seen = ", ".join(map(str, sorted(sum(statuses, Counter[int]()))))
            print(f"| {name} | {seen} | {statistics.median(added):.3f} ({max(added):.3f}) |", flush=True)
            met &= max(added) <= TARGET_SECONDS
        peak = server.ask("/status")["ranks"][0]["peak_memory"] * 1e9
    print(f"\nThe leader's peak was {peak / 1e6:.0f} MB, with a limit of {options.memory_limit / 1e6:.0f} MB")
    return not (met and peak <= options.memory_limit)


if __name__ == "__main__":
    sys.exit(main())
