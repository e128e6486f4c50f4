"""What yoke promises of its own kernels, beyond right results. Each check gives a summary or raises."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checking import FAMILIES, VOCABULARY, benchmark, require, serving, write_model

SMALL = {"hidden_size": 128, "intermediate_size": 128, "moe_hidden_size": 64, "moe_intermediate_size": 64}
MUSE = FAMILIES["Muse"] | SMALL | {"num_key_value_heads": 4, "num_experts_per_tok": 2}
PROMPT = [i * 37 % VOCABULARY for i in range(9)]


def on_four_ranks(device: str) -> list[object]:
    return ["--device", device, "--quantize", "nvfp4", "--ranks", 4, "--split", "tensor", "--threads", 1]


def count_host_waits(parent: Path, device: str) -> str:
    """From what more tokens add to each rank's count."""
    folder, few, more = write_model(parent / "deep", MUSE | {"num_hidden_layers": 62}), 3, 3
    flags = [*on_four_ranks(device), "--timeout", 120, "-p1", "-n1"]
    short, long = (benchmark(folder, *flags, "-g", tokens)["ranks"] for tokens in (few, few + more))
    waits = [
        (b["total_synchronisations"] - a["total_synchronisations"]) / more
        for a, b in zip(short, long, strict=True)
    ]
    summary = f"host waits a token, by rank: {', '.join(f'{each:.2g}' for each in waits)}"
    require(0 < max(waits) <= 1, summary)
    return summary


def lose_ranks(parent: Path, device: str) -> str:
    """A rank stops before a request comes, so that the others are in a collective when it is lost."""
    flags = [*on_four_ranks(device), "--timeout", 4, "--prompt-cache-size", 0]
    seconds = []
    with serving(write_model(parent / "faults", MUSE), *flags) as server, ThreadPoolExecutor(1) as pool:
        expected = server.complete(PROMPT)
        for rank, last_signal, words in [
            (2, signal.SIGKILL, "lost rank 2"),
            (1, signal.SIGSTOP, "has not answered"),
        ]:
            pid = json.loads(server.ask("/status"))["ranks"][rank]["pid"]
            os.kill(pid, signal.SIGSTOP)
            reply, start = pool.submit(server.complete, PROMPT), time.monotonic()
            time.sleep(0.5)
            os.kill(pid, last_signal)
            require(reply.result() == expected, f"the reply changed after {last_signal.name}")
            require(words in server.log.read_text(), f"{last_signal.name} went unnoticed")
            seconds.append(time.monotonic() - start)
    return "the same reply {:.1f} s after a kill, and {:.1f} s after a freeze".format(*seconds)


def expire_waits(parent: Path, device: str) -> str:
    folder, flags, replies = write_model(parent / "faults", MUSE), on_four_ranks(device), []
    for milliseconds in ("", "0"):
        with serving(folder, *flags, YOKE_GPU_WAIT_MS=milliseconds) as server:
            replies.append(server.complete(PROMPT))
    ranks = benchmark(folder, *flags, "-p1", "-g3", "-n1", YOKE_GPU_WAIT_MS="0")["ranks"]
    expired = sum(rank["expired_waits"] for rank in ranks)
    require(expired > 0, "no wait expired")
    require(replies[0] == replies[1], "the reply changed")
    return f"the same bits; {expired} waits expired in a short benchmark"


def compare_bits(parent: Path, device: str, family: str) -> str:
    """A bias leaves two likely tokens, so that some draft tokens are right and some wrong."""
    folder = write_model(parent / f"small {family}", FAMILIES[family] | SMALL)
    flags: list[object] = ["--device", device, "--quantize", "nvfp4", "--prompt-cache-size", 0]
    prompts = [PROMPT[: 9 - i] + PROMPT[:i] * 2 for i in range(8)]
    options: dict[str, object] = {"max_tokens": 12, "logit_bias": {"0": 12, "37": 12}}

    with serving(folder, *flags, "--speculate", "off") as server, ThreadPoolExecutor(8) as pool:
        alone = [server.complete(prompt, **options) for prompt in prompts[:2]]
        together = list(pool.map(lambda prompt: server.complete(prompt, **options), prompts))
        require(together[:2] == alone, "the bits differ among others")
    with serving(
        folder, *flags, "--speculate", "lookup", "--always-guess", "--num-draft-tokens", 3
    ) as server:
        require(
            [server.complete(prompt, **options) for prompt in prompts[:2]] == alone,
            "the bits differ with speculation",
        )
        counts = dict(re.findall(r"^yoke_(guessed|accepted)\w* (\d+)", server.ask("/metrics"), re.MULTILINE))
    summary = f"{counts['accepted']} of {counts['guessed']} draft tokens accepted"
    require(0 < int(counts["accepted"]) < int(counts["guessed"]), summary)
    return summary
