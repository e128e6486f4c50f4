"""A cache of 8 or 4 bits a number."""

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file
from support import logits, yoke, yoke_json

DOCUMENT = "".join(map(chr, np.random.RandomState(1).randint(32, 127, 170)))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", ["llama", "mistral_old", "deepseek_v3"])
def test_any_chunks_and_a_saved_cache_give_the_same_answer(tiny_model, tmp_path, name, bits):
    model, flags = tiny_model(name, text=True), ["--kv-bits", bits]
    whole = logits(model, tiny.TOKENS, *flags)
    assert np.isfinite(whole).all() and (whole != logits(model, tiny.TOKENS)).any()
    assert (logits(model, tiny.TOKENS, *flags, "--prefill-step-size", 7, "--ranks", 2) == whole).all()
    flags, file = ["--model", model, *flags], ["--prompt-cache-file", tmp_path / "cache"]
    yoke("cache_prompt", *flags, *file, "--prompt", DOCUMENT)
    reply = yoke_json("generate", *flags, *file, "--prompt", " Why?", "-m", 24, "--ranks", 2)
    assert reply["cached_tokens"] > 150
    assert (
        reply["tokens"] == yoke_json("generate", *flags, "--prompt", DOCUMENT + " Why?", "-m", 24)["tokens"]
    )


def decode(pieces, bits):
    """Records of whole pieces, as docs/internals/formats.md describes them."""
    pieces = pieces.reshape(-1, 2 + 8 * bits)
    scales = (pieces[:, :2].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    codes = (
        pieces[:, 2:] if bits == 8 else np.stack([pieces[:, 2:] & 15, pieces[:, 2:] >> 4], -1).reshape(-1, 64)
    )
    hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
    return (codes - 2.0 ** (bits - 1)) * scales @ hadamard / 64


@pytest.mark.parametrize("bits", [8, 4])
def test_records_are_as_documented_and_take_their_bits(tmp_path, bits):
    model = tiny.make("llama", tmp_path / "model", head_dim=128, num_hidden_layers=1)
    records, sizes = {}, {}
    for kept in [16, bits]:
        flags = ["--model", model, "--random-weights", "--kv-bits", kept, "--prompt", DOCUMENT]
        result = yoke_json("cache_prompt", *flags, "--prompt-cache-file", tmp_path / "cache")
        records[kept] = load_file(tmp_path / "cache")["layers.0.attention"]
        sizes[kept] = result["ranks"][0]["cache_bytes"]
    assert sizes[bits] / sizes[16] == (bits + 0.25) / 16
    expected = records[16].view(np.float16).astype(float).reshape(-1, 64)
    # A step is about 2.6 deviations over half the codes, and rounding's error is 0.29 of a step.
    assert np.std(decode(records[bits], bits) - expected) < 2 ** (1 - bits) * np.std(expected)


def test_other_bits_are_refused(tiny_model):
    done = yoke("generate", "--model", tiny_model("llama"), "--kv-bits", 6, status=2)
    assert "16|8|4" in done.stderr
