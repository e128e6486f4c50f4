import json

import numpy as np
import pytest
import tiny
from support import logits, yoke, yoke_json
from tokenizers import Tokenizer

TEXT = "Two oxen under one yoke pull more than either alone.\nÇa va très bien.\n" * 5


@pytest.fixture
def model(tiny_model):
    return tiny_model("qwen3_5", text=True, aligned=True)


def log_probabilities(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


@pytest.mark.full
def test_the_figures_follow_their_definitions(model, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT).ids
    windows = [tokens[:300], tokens[300:]]
    targets = np.concatenate([window[1:] for window in windows])
    floats = np.concatenate([log_probabilities(tiny.reference_logits(model, w[:-1])) for w in windows])
    coarse = np.concatenate(
        [log_probabilities(logits(model, w[:-1], "--quantize", "mxfp4")) for w in windows]
    )
    flags = ["--quantize", "mxfp4", "--against", model, "--sequence-length", 300, "--ranks", 2]
    result = yoke_json("perplexity", "--model", model, "--data-path", tmp_path / "text", *flags)
    expected = {
        "tokens": len(targets),
        "perplexity": np.exp(-coarse[range(len(targets)), targets].mean()),
        "against_perplexity": np.exp(-floats[range(len(targets)), targets].mean()),
        "kl_divergence": (np.exp(floats) * (floats - coarse)).sum(-1).mean(),
        "top1_agreement": (floats.argmax(-1) == coarse.argmax(-1)).mean(),
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_every_form_of_a_row_and_a_file(model, tmp_path):
    def perplexity(name, data):
        (tmp_path / name).write_bytes(data.encode())
        return yoke_json("perplexity", "--model", model, "--data-path", tmp_path / name)["perplexity"]

    assert perplexity("windows.txt", "\ufeff" + TEXT.replace("\n", "\r\n")) == perplexity("unix.txt", TEXT)
    rendered = "<user>Why?<end><assistant>Because.<end>"
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    for row in [{"text": rendered}, {"messages": messages}, {"prompt": "Why?", "completion": "Because."}]:
        assert perplexity("rows.jsonl", f"\ufeff{json.dumps(row)}\r\n \r\n") == perplexity(
            "row.txt", rendered
        )


@pytest.mark.parametrize("row", ['{"text": "cut', '{"words": "other"}', "[1]"])
def test_a_bad_row_is_named(model, tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(f'{{"text": "fine"}}\n\n{row}\n')
    done = yoke("perplexity", "--model", model, "--data-path", tmp_path / "rows.jsonl", status=1)
    assert "rows.jsonl, line 3" in done.stderr


def test_a_text_may_be_longer_than_the_context(model):
    result = yoke_json("perplexity", "--model", model, "--data-path", "-", stdin="ox" * 1024)
    assert result["tokens"] == 4 * 511


def test_another_vocabulary_is_refused(model, tiny_model):
    flags = ["--data-path", "-", "--against", tiny_model("llama")]
    assert "vocabulary" in yoke("perplexity", "--model", model, *flags, stdin=TEXT, status=1).stderr
