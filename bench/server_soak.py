"""Sends a server 2,000 mixed requests from 8 clients, some bad and some abandoned, and then lets it idle.

After the first 500, the model's files are replaced and the last rank is killed. Other flags go to
`yoke server`. Exits with 1 if that changes a reply, if a rank's memory grows by more than 5% in the second
half, if a request gets a wrong status, or if the idle ranks use 1% of a core.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from measuring import YOKE, print_heading
from serving import YOKE_SERVER, Server, serving

REQUESTS, PARTS, IDLE_SECONDS = 2000, 4, 20
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WORDS = ["north", "wind", "and", "sun", "argue", "über", "a", "cloak", "🌞"]


def make_request(chance: random.Random) -> tuple[str, dict[str, Any]]:
    """Most start with one of a few longer texts."""
    shared = random.Random(chance.randrange(6))
    text = " ".join(
        shared.choices(WORDS, k=shared.randrange(120)) + chance.choices(WORDS, k=1 + chance.randrange(12))
    )
    messages, length = [{"role": "user", "content": text}], chance.randrange(1, 9)
    function = {"name": "weather", "parameters": SCHEMA}
    kinds: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", {"messages": messages, "n": 2, "logprobs": True, "top_logprobs": 3}),
        (
            "/v1/chat/completions",
            {
                "messages": messages,
                "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            },
        ),
        ("/v1/completions", {"prompt": text, "stop": "e", "xtc_probability": 0.5, "logit_bias": {"9": 2}}),
        (
            "/v1/responses",
            {"input": text, "tools": [{"type": "function", **function}], "tool_choice": "required"},
        ),
        ("/v1/messages", {"messages": messages, "tools": [{"name": "weather", "input_schema": SCHEMA}]}),
        ("/v1/messages/count_tokens", {"messages": messages}),
    ]
    path, body = chance.choice(kinds)
    return path, body | {
        "max_tokens": length,
        "max_output_tokens": length,
        "temperature": 1,
        "stream": chance.random() < 0.5,
    }


def visit(server: Server, seed: int) -> str:
    chance = random.Random(seed)
    path, body = make_request(chance)
    kind = chance.choices(["answered", "abandoned", "cut off", "mistyped"], [6, 2, 1, 1])[0]
    if kind == "abandoned":
        body |= {"max_tokens": 500, "max_output_tokens": 500}
    if kind == "mistyped":
        body |= {"messages": 7, "prompt": 7, "input": 7}
    data = json.dumps(body).encode()
    with contextlib.closing(
        server.send(path, data[: chance.randrange(len(data))] if kind == "cut off" else data)
    ) as connection:
        if kind == "abandoned":
            time.sleep(chance.random() / 4)
            return kind
        response = connection.getresponse()
        whole = b'"error":{' not in response.read()
        return (
            kind
            if (response.status, whole) == ((200, True) if kind == "answered" else (400, False))
            else "wrong"
        )


def busy_seconds(processes: list[psutil.Process]) -> float:
    return sum(float(times.user + times.system) for times in map(psutil.Process.cpu_times, processes))


def link_model(model: str, folder: Path) -> None:
    command = [str(YOKE), "pull", "--model", model, "--whole", "--json"]
    for path in Path(json.loads(subprocess.check_output(command))["folder"]).resolve().iterdir():
        (folder / path.name).symlink_to(path)


def replace_weights(folder: Path) -> None:
    """With zeros, under the same headers."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as old, (folder / "new").open("wb") as new:
            size = old.read(8)
            new.write(size + old.read(int.from_bytes(size, "little")))
            new.truncate(path.stat().st_size)
        (folder / "new").replace(path)


def survives_new_files(server: Server, folder: Path) -> bool:
    def answer() -> Any:
        return server.ask(
            "/v1/completions", {"prompt": "The wind", "max_tokens": 20, "temperature": 0, "logprobs": 1}
        )["choices"]

    expected, ranks = answer(), server.ask("/status")["ranks"]
    replace_weights(folder)
    if len(ranks) > 1:
        psutil.Process(ranks[-1]["pid"]).kill()
    return bool(answer() == expected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        link_model(options.model, model := Path(tempfile.mkdtemp(dir=folder)))
        os.environ["YOKE_CACHE"] = folder
        return soak(model, flags)


def soak(model: Path, flags: list[str]) -> int:
    outcomes: Counter[str] = Counter()
    memory: list[list[float]] = []
    with serving(*YOKE_SERVER, "--model", model, *flags) as server, ThreadPoolExecutor(8) as pool:
        print_heading(
            "Requests", *(f"Rank {number}, MB" for number, _ in enumerate(server.ask("/status")["ranks"]))
        )
        for end in range(REQUESTS // PARTS, REQUESTS + 1, REQUESTS // PARTS):
            if len(memory) == 1 and not survives_new_files(server, model):
                sys.exit("a reply changed with the model's files")
            outcomes.update(pool.map(partial(visit, server), range(end - REQUESTS // PARTS, end)))
            ranks = [psutil.Process(rank["pid"]) for rank in server.ask("/status")["ranks"]]
            memory.append([rank.memory_info().rss / 1e6 for rank in ranks])
            print(f"| {end} |", " | ".join(f"{size:.0f}" for size in memory[-1]), "|", flush=True)
        time.sleep(2)
        status = server.ask("/status")
        processes = psutil.Process().children(recursive=True)
        before = busy_seconds(processes)
        time.sleep(IDLE_SECONDS)
        idle = (busy_seconds(processes) - before) / IDLE_SECONDS
    print(f"\n{dict(outcomes)}; then {status['status']} with {status['running']} running")
    print(f"Idle at {idle:.2%} of a core")
    flat = all(last <= 1.05 * half for half, last in zip(memory[PARTS // 2 - 1], memory[-1], strict=True))
    return not (
        flat and not outcomes["wrong"] and (status["status"], status["running"]) == ("ok", 0) and idle < 0.01
    )


if __name__ == "__main__":
    sys.exit(main())
