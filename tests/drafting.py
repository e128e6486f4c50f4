"""Decodes with draft tokens that are right and wrong as a test decides."""

import json
import random
from types import SimpleNamespace

import numpy as np
import tiny
from support import YOKE, logits, run, tool

PROMPT = tiny.TOKENS[:50]


def verdicts_of(seed, count=160):
    """Stretches of hits and of misses, short and long."""
    chance = random.Random(seed)
    return "".join(chance.choice("yyn") * chance.choice([1, 1, 2, 3, 9, 40]) for _ in range(count))[:count]


def decoder_in(tmp_path):
    def decode(model, verdicts, ranks=1, **order):
        order = {"model": model, "prompt": PROMPT, "verdicts": verdicts, "split": "pipeline"} | order
        launch = [YOKE, "launch", "-p", 0, "-n", ranks, "--"] if ranks > 1 else []
        text = json.dumps(order | {"logits": tmp_path / "logits"}, default=str)
        trial = SimpleNamespace(**json.loads(run(*launch, tool("api/tool_drafts"), text).stdout))
        trial.logits = np.fromfile(tmp_path / "logits", np.float32).reshape(len(verdicts), -1)
        return trial

    return decode


def plain_logits(model, trial, *flags):
    return logits(model, trial.tokens, *flags)[len(PROMPT) - 1 :]
