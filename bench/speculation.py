"""Times speculation in turn with plain decoding: what checking guesses costs, and what they gain.

The gains need a trained chat model, and run on two ranks of one thread each. Exits with 1 if a target is
missed.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import RATIO_COLUMNS, YOKE, Comparison, ask, print_heading
from shapes import write_config

CHECKED, MOST_COST = 4, 1.5

CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"]
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price -= price * order["discount"] / 100
        totals[customer] = totals.get(customer, 0) + price
    ranking = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for place, (customer, total) in enumerate(ranking, start=1):
        print(f"{place:3}. {customer:<30} {total:10.2f}")
    return totals
"""
NOTICE = (
    "The ferry to the island leaves the north pier at seven, and returns before dusk. Bicycles travel free, "
    "but cars must be booked a day ahead, since the deck holds only twelve. In a strong westerly wind the "
    "captain may land at the old quarry instead, from where a bus runs to the village. Dogs are welcome on "
    "the upper deck. Tickets are sold at the harbour office, which also keeps whatever was left on board."
)

# Each with the least gain that `auto` must have on it.
TASKS = {
    "Copy": (f"Repeat this text word for word:\n\n{NOTICE}", 2),
    "Edit": (f"Rename the variable totals to sums, and give the whole function:\n\n```python\n{CODE}```", 2),
    "Prose": ("Write a story about a lighthouse keeper who finds something on the beach.", 0.97),
}


def measure_cost(rounds: int) -> bool:
    """A step gives one token, and one more for each guess that it accepts."""
    tokens, checking, plain = 64, list[float](), list[float]()
    with tempfile.TemporaryDirectory() as folder:
        command = [YOKE, "benchmark", "--model", write_config("Qwen3-1.7B", Path(folder)), "--json"]
        command += ["--random-weights", "--quantize", "nvfp4", "-p", 128, "-g", tokens, "-n", 1]
        for _ in range(rounds):
            run = ask(*command, "--speculate", "lookup", "--always-guess", "--num-draft-tokens", CHECKED - 1)
            steps = tokens - run["speculation"]["accepted_tokens"]
            checking.append(1000 * tokens / run["generation_tps"] / steps)
            plain.append(1000 / ask(*command)["generation_tps"])
    print_heading("Shape", f"A step of {CHECKED} tokens, ms", "Of one, ms", *RATIO_COLUMNS)
    cost = Comparison("Qwen3-1.7B, nvfp4", checking, plain, MOST_COST, at_most=True)
    return cost.report()


def measure_gain(options: argparse.Namespace, task: str, split: str) -> bool:
    prompt, target = TASKS[task]
    command = [YOKE, "generate", "--model", options.model, "--prompt", prompt, "-m", options.tokens, "--json"]
    command += ["--ranks", 2, "--threads", 1, "--split", split, "--backend", "ring"]
    guessing = [
        "--speculate",
        options.speculate,
        *(["--draft-model", options.draft] if options.draft else []),
    ]
    pairs = [(ask(*command, *guessing), ask(*command, "--speculate", "off")) for _ in range(options.rounds)]
    if any(ours["tokens"] != plain["tokens"] for ours, plain in pairs):
        sys.exit(f"guessing changed the reply to '{task}'")
    ours, plain = ([run["generation_tps"] for run in runs] for runs in zip(*pairs, strict=True))
    accepted, guessed = (
        statistics.median_low(run["speculation"][key] for run, _ in pairs)
        for key in ["accepted_tokens", "guessed_tokens"]
    )
    gain = Comparison(f"{task}, {split}", ours, plain, target if options.speculate == "auto" else 0)
    return gain.report(f"{accepted} of {guessed}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="without one, only the cost is measured")
    parser.add_argument("--speculate", default="auto")
    parser.add_argument("--draft")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--splits", nargs="+", default=["pipeline", "tensor"])
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if not options.model:
        return not measure_cost(options.rounds)
    print_heading("Task", "Guessing, tokens/s", "Plain", *RATIO_COLUMNS, "Guesses accepted")
    met = [measure_gain(options, task, split) for task in options.tasks for split in options.splits]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
