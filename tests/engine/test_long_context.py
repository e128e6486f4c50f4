"""65,536 tokens, in models so narrow that they take seconds."""

import json
import os
import pty
import re
import select
import signal
import subprocess

import numpy as np
import pytest
import tiny
from support import YOKE, distance, logits, yoke_json

CONTEXT = 65536
# Ids of one digit just fit into one argument on Linux.
TOKENS = np.random.RandomState(3).randint(0, 10, CONTEXT).tolist()
COMPARED, WINDOW = 70, 37
NARROW = {"vocab_size": 10, "hidden_size": 16, "intermediate_size": 8, "max_position_embeddings": CONTEXT}
NARROW |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": CONTEXT // 8}
ROPES = {
    "default": ("mistral_old", {"rope_type": "default", "rope_theta": 1e6}),
    "linear": ("mistral_old", {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}),
    "llama3": ("mistral_old", {**tiny.LLAMA3, **STRETCHED, "rope_theta": 5e5}),
    "yarn": ("ministral3", {**tiny.MINISTRAL3["rope_parameters"], **STRETCHED, "rope_theta": 1e6}),
}


def reference(folder, first_seen):
    """What transformers gives for the last tokens, in a model of one layer whose queries see nothing before
    `first_seen`. That layer's keys and values depend on no other token, so they can come in short chunks."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, positions = torch.tensor([TOKENS]), torch.arange(CONTEXT)[None]
    earlier = transformers.DynamicCache()
    with torch.no_grad():
        for chunk in torch.arange(first_seen, CONTEXT - COMPARED).split(512):
            alone = transformers.DynamicCache()
            model(tokens[:, chunk], position_ids=positions[:, chunk], cache=alone)
            earlier.update(alone.layers[0].keys, alone.layers[0].values, 0)
        last = model(tokens[:, -COMPARED:], position_ids=positions[:, -COMPARED:], cache=earlier)
    return last.logits[0].numpy()


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.full
def test_angles_at_the_end_of_the_context_are_those_of_transformers(tmp_path, rope):
    name, parameters = ROPES[rope]
    model = tiny.make(
        name, tmp_path, **NARROW, head_dim=128, sliding_window=WINDOW, rope_parameters=parameters
    )
    expected = reference(model, CONTEXT - COMPARED - WINDOW)
    assert expected.std() > 0.1
    assert distance(logits(model, TOKENS, "--precise")[-COMPARED:], expected) < 1e-3


@pytest.mark.full
def test_attention_over_the_whole_context_is_that_of_transformers(tmp_path):
    model = tiny.make("llama", tmp_path, **NARROW, head_dim=8)
    expected = reference(model, 0)
    assert expected.std() > 0.1
    assert distance(logits(model, TOKENS, "--precise")[-COMPARED:], expected) < 1e-3


def described(folder, **sizes):
    """The flags for random weights in this shape. Their tokens are a text's bytes."""
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **NARROW, **sizes}))
    return "--model", folder, "--random-weights", "--threads", 1


def memory(*command, tokens):
    """The bytes of the cache, and of all else, on each rank."""
    ranks = yoke_json(*command, "--prompt", "-", stdin="x" * tokens)["ranks"]
    return np.array(
        [(rank["cache_bytes"], rank["peak_memory"] * 1e9 - rank["cache_bytes"]) for rank in ranks]
    ).T


def test_only_the_cache_grows_with_the_context(tmp_path):
    """Scores of one step against all keys would take 33 MB, and the pages of a whole context 67 MB."""
    model = described(
        tmp_path, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4, head_dim=64
    )
    command = "generate", *model, "-m", 1, "--ranks", 2, "--prefill-step-size", 256
    (short_cache, short_rest), (cache, rest) = memory(*command, tokens=1000), memory(*command, tokens=8190)
    assert (short_cache == 1024 * 1024).all() and (cache == 8192 * 1024).all()
    assert (abs(rest - short_rest) < 4e6).all()
    tiny.edit_config(tmp_path, max_position_embeddings=1024)
    assert (abs(memory(*command, tokens=1000)[1] - short_rest) < 4e6).all()


def test_a_cache_is_saved_and_loaded_without_a_second_copy(tmp_path):
    model = described(tmp_path, num_attention_heads=64, num_key_value_heads=64, head_dim=256)
    flags = *model, "--precise", "--ranks", 2, "--split", "tensor", "--prefill-step-size", 16
    file = "--prompt-cache-file", tmp_path / "cache"
    cache, rest = memory("generate", *flags, "-m", 1, tokens=1000)
    assert (cache > 60e6).all()
    assert (memory("cache_prompt", *flags, *file, tokens=1000)[1] < rest + cache / 2).all()
    assert (memory("generate", *flags, *file, "-m", 1, tokens=1)[1] < rest + cache / 2).all()


def read_until(terminal, pattern):
    seen = b""
    while not re.search(pattern, seen):
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096)
    return seen


@pytest.mark.parametrize("command", ["generate", "cache_prompt"])
def test_a_terminal_gets_a_bar_until_ctrl_c(tmp_path, command):
    """The prompt would take many minutes."""
    model = described(tmp_path, num_hidden_layers=64, num_attention_heads=2, head_dim=64)
    file = ["--prompt-cache-file", tmp_path / "cache"] if command == "cache_prompt" else []
    words = [str(word) for word in [YOKE, command, *model, *file, "--prompt", "x" * 60000, "--json"]]
    ours, theirs = pty.openpty()
    piped = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    shown = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=theirs)
    try:
        read_until(ours, rb"\rPrompt \[[= ]{30}\] \d+ of \d{5} tokens, [\d:]+ left\x1b\[K")
        for process in piped, shown:
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        read_until(ours, rb"\r\x1b\[K")
        assert b"Prompt [" not in piped.stderr.read()
        assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    finally:
        for process in piped, shown:
            process.kill()
        os.close(ours)
        os.close(theirs)
