"""Small data sets, and the command that trains on them."""

import json
import random

import numpy as np
import tiny
from safetensors.numpy import load_file, save_file
from support import yoke

SCALE = 3


def texts_of(seed, lengths):
    chance = random.Random(seed)
    return ["".join(chance.choices("abc defghij", k=length)) for length in lengths]


TEXTS = texts_of(0, [140, 1, 30, 75, 9, 150])


def write_data(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, rows in files.items():
        rows = [{"text": row} if isinstance(row, str) else row for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def command(model, data, folder, *flags):
    usual = ["--scale", SCALE, "--rank", 3, "--threads", 1, "--precise"]
    return ["lora", "--model", model, "--data", data, "--adapter-path", folder, "--train", *usual, *flags]


def anew(words):
    """Gives a command, after removing the adapter that an earlier one left in its folder."""
    folder = words[words.index("--adapter-path") + 1]
    for name in ("adapters.safetensors", "adapter_config.json"):
        (folder / name).unlink(missing_ok=True)
    return words


def factors_in(folder):
    return load_file(folder / "adapters.safetensors")


def flat(factors):
    return np.concatenate([factors[name].ravel() for name in sorted(factors)])


def random_start(model, data, folder, *flags):
    """An adapter in which no factor is zero."""
    yoke(*command(model, data, folder / "first", "--iters", 1, "--batch-size", 1, "--val-batches", 0, *flags))
    start = {
        name: 0.2 * tiny.random_values(name, data.shape)
        for name, data in factors_in(folder / "first").items()
    }
    save_file({name: data.astype(np.float32, order="C") for name, data in start.items()}, folder / "start")
    return load_file(folder / "start"), ["--resume-adapter-file", folder / "start"]
