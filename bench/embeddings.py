"""Compares embeddings and reranker scores, and their speed, with sentence-transformers on the same cores.

yoke's times are a client's, over HTTP. Exits with 1 if a target is missed.
"""

import argparse
import base64
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
import torch
from numpy.typing import NDArray
from recovery import server
from sentence_transformers import CrossEncoder, SentenceTransformer

TOLERANCE = 1e-3
QUERY = "What happens when a rank is lost?"


def passages(words: int, count: int) -> list[str]:
    """Of the manual, from half to one and a half times so many words."""
    pages = sorted((Path(__file__).parent.parent / "docs").rglob("*.md"))
    text = " ".join(page.read_text() for page in pages).split()
    chance = np.random.default_rng(0)
    sizes = chance.integers(words // 2, words * 3 // 2, count, endpoint=True)
    starts = chance.integers(0, len(text) - 2 * words, count)
    return [" ".join(text[start : start + size]) for start, size in zip(starts, sizes, strict=True)]


def post(url: str, body: dict[str, object]) -> Any:
    return json.load(urlopen(Request(url, json.dumps(body).encode())))


def embed(url: str, texts: list[str]) -> NDArray[np.float32]:
    reply = post(f"{url}/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    return np.array(
        [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in reply["data"]]
    )


def rerank(url: str, texts: list[str]) -> NDArray[np.float32]:
    results = post(f"{url}/v1/rerank", {"query": QUERY, "documents": texts})["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])])


def compare(
    model: str,
    ours: Callable[[str, list[str]], NDArray[np.float32]],
    theirs: Callable[[list[str]], Any],
    flags: list[str],
) -> bool:
    met = True
    with server("--model", model, *flags) as url:
        for words, count, rounds in (12, 1, 51), (12, 512, 5), (100, 96, 5):
            texts = passages(words, count)
            error = float(np.abs(ours(url, texts) - theirs(texts)).max())
            seconds: list[list[float]] = [[], []]
            for _ in range(rounds):
                for side, times in enumerate(seconds):
                    time.sleep(0.05)  # for the other's threads to stop spinning
                    start = time.monotonic()
                    theirs(texts) if side else ours(url, texts)
                    times.append(time.monotonic() - start)
            ratio = statistics.median(peer / own for own, peer in zip(*seconds, strict=True))
            rate = count / statistics.median(seconds[0])
            print(
                f"{model}, {count} of {words} words: {rate:.0f}/s, {ratio:.2f}x the peer, error {error:.1e}"
            )
            met &= ratio >= 1 and error < TOLERANCE
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to yoke server.")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    options, flags = parser.parse_known_args()
    torch.set_num_threads(os.cpu_count() or 1)
    embedder = SentenceTransformer(options.embedder, device="cpu")
    reranker = CrossEncoder(options.reranker, device="cpu")
    met = compare(options.embedder, embed, embedder.encode, flags)
    met &= compare(
        options.reranker, rerank, lambda texts: reranker.predict([(QUERY, t) for t in texts]), flags
    )
    return not met


if __name__ == "__main__":
    sys.exit(main())
