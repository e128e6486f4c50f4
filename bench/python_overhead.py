"""Compares decoding through Python's stream_generate with `yoke generate`, in alternating rounds.

Exits with 1 if Python adds 2% or more, or the tokens differ.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from measuring import YOKE

MOST_OVERHEAD = 0.02

SCRIPT = """
import json, sys, yoke
model, tokenizer = yoke.load(sys.argv[1], ranks=int(sys.argv[2]), speculate="off", disk_cache_bytes=0)
prompt = tokenizer.apply_chat_template([{"role": "user", "content": sys.argv[3]}], add_generation_prompt=True)
responses = list(yoke.stream_generate(model, tokenizer, prompt, int(sys.argv[4])))
tokens = [response.token for response in responses]
print(json.dumps({"tokens": tokens, "generation_tps": responses[-1].generation_tps}))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", default="1")
    parser.add_argument("--tokens", default="128")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    prompt = "Write a long story about a lighthouse."
    program = [
        str(YOKE),
        "generate",
        options.model,
        "--ranks",
        options.ranks,
        "-p",
        prompt,
        "-m",
        options.tokens,
    ]
    program += ["--temp", "0", "--repetition-penalty", "1", "--speculate", "off", "--json"]
    python = [sys.executable, "-c", SCRIPT, options.model, options.ranks, prompt, options.tokens]
    library = Path(YOKE).with_name("libyoke.dylib" if sys.platform == "darwin" else "libyoke.so")
    variables = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent.parent / "python"),
        "YOKE_LIBRARY": str(library),
    }
    ratios, rates = [], []
    for turn in range(options.rounds):
        order = (-1) ** turn
        results = [
            json.loads(subprocess.check_output(one, env=variables)) for one in [program, python][::order]
        ]
        plain, wrapped = results[::order]
        if plain["tokens"] != wrapped["tokens"]:
            sys.exit("the tokens differ")
        ratios.append(plain["generation_tps"] / wrapped["generation_tps"] - 1)
        rates.append(plain["generation_tps"])
    low, overhead, high = statistics.quantiles(ratios)
    rate = statistics.median(rates)
    print(f"At {rate:.0f} tokens/s, Python adds {overhead:+.1%} (quartiles {low:+.1%} and {high:+.1%})")
    return bool(overhead >= MOST_OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
