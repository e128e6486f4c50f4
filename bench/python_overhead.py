"""Compares decoding through Python's stream_generate with the C library's alone, in alternating rounds.

For the second, Python sleeps until a plain request has ended. Exits with 1 if Python adds 2% or more.
"""

import argparse
import math
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from measuring import YOKE

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "python"))
os.environ["YOKE_LIBRARY"] = str(
    YOKE.with_name("libyoke.dylib" if sys.platform == "darwin" else "libyoke.so")
)

import yoke  # noqa: E402
from yoke import _library  # noqa: E402

MOST_OVERHEAD = 0.02


def rate_in_c(model: yoke.Model, prompt: list[int], tokens: int) -> float:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "repetition_penalty": 1}
    with model._engine.request(_library.COMPLETION, body) as request:
        while (event := model._engine.poll(request, math.inf))[0] != _library.EVENT_FINISH:
            pass
    *_, count, seconds = event[1]
    return float((count - 1) / seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=81)
    options = parser.parse_args()
    model, tokenizer = yoke.load(options.model, ranks=options.ranks, speculate="off", disk_cache_bytes=0)
    question = [{"role": "user", "content": "Write a long story about a lighthouse."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
    ways: list[Callable[[], float]] = [
        lambda: rate_in_c(model, prompt, options.tokens),
        lambda: list(yoke.stream_generate(model, tokenizer, prompt, options.tokens))[-1].generation_tps,
    ]
    rates = [[way() for way in ways[:: (-1) ** turn]][:: (-1) ** turn] for turn in range(options.rounds)]
    low, overhead, high = statistics.quantiles([plain / wrapped - 1 for plain, wrapped in rates])
    rate = statistics.median(plain for plain, _ in rates)
    print(f"At {rate:.0f} tokens/s, Python adds {overhead:+.1%} (quartiles {low:+.1%} and {high:+.1%})")
    return bool(overhead >= MOST_OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
