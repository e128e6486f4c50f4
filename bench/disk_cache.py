"""Times a long prompt's first token, cold and after a restart, and decoding with and without the disk cache.

Exits with 1 if a target is missed, or the reply differs.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import Request, urlopen

from huggingface_hub import hf_hub_download
from recovery import server

LEAST_GAIN, MOST_SLOWDOWN = 30, 0.03


def with_long_context(model: str, folder: Path) -> Path:
    """What it says beyond its own context does not matter here."""
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (folder / name).symlink_to(hf_hub_download(model, name))
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32768}))
    return folder


def complete(url: str, seed: int, tokens: int, generated: int) -> tuple[str, float, float]:
    """The reply, and the seconds up to its first piece and from there to its last."""
    chance = random.Random(seed)
    request: dict[str, object] = {
        "prompt": [chance.randrange(100, 20000) for _ in range(tokens)],
        "max_tokens": generated,
    }
    request |= {"temperature": 1, "seed": 1, "ignore_eos": True, "stream": True}
    text, times = "", [time.monotonic()]
    for line in urlopen(Request(f"{url}/v1/completions", json.dumps(request).encode())):
        if line.startswith(b"data: {") and (piece := json.loads(line[6:])["choices"][0]["text"]):
            text += piece
            times.append(time.monotonic())
    return text, times[1] - times[0], times[-1] - times[1]


def leave_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["YOKE_CACHE"] = name
        model = with_long_context(options.model, Path(name) / "model")
        flags = ["--model", model, "--ranks", options.ranks, "--speculate", "off"]
        with server(*flags) as url:
            expected, cold, _ = complete(url, 0, options.tokens + 1, 16)
        leave_page_cache(Path(name))
        with server(*flags) as url:
            text, warm, _ = complete(url, 0, options.tokens + 1, 16)
        print(f"First token: {cold:.1f} s cold, {warm:.2f} s after a restart, {cold / warm:.0f} times sooner")
        with server(*flags) as saving, server(*flags, "--no-disk-cache") as plain:
            ratios = []
            for seed in range(1, options.rounds + 1):
                seconds = {url: complete(url, seed, 8, 320)[2] for url in [saving, plain][:: (-1) ** seed]}
                ratios.append(seconds[saving] / seconds[plain])
    slowdown = statistics.median(ratios) - 1
    print(f"Decoding takes {slowdown:+.1%} ({min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}) while it saves")
    if text != expected:
        sys.exit("the reply changed")
    return cold / warm < LEAST_GAIN or slowdown >= MOST_SLOWDOWN


if __name__ == "__main__":
    sys.exit(main())
