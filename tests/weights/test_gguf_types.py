"""Each of GGUF's types, with random bits, against what the `gguf` package dequantises from them."""

import functools

import numpy as np
import pytest
import tiny
from gguf_files import LEGACY, SUPERBLOCKS, dequantized, write_llama
from support import assert_same, distance, logits, yoke_json

TOKENS = tiny.TOKENS[:21]
TENSOR = ["--ranks", 3, "--split", "tensor"]
every_type = pytest.mark.parametrize("kind", LEGACY + SUPERBLOCKS)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a file, and the precise logits of its weights."""

    @functools.cache
    def make(*kinds, layers=1):
        folder = tmp_path_factory.mktemp("gguf")
        path = write_llama(folder / "model.gguf", kinds, layers)
        return path, logits(dequantized(path, folder / "floats.gguf"), TOKENS, "--precise")

    return make


def relative(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


@every_type
@pytest.mark.parametrize("split", [[], TENSOR], ids=["one", "tensor"])
def test_precise_logits_are_those_of_the_dequantised_weights(kind, split, made):
    path, expected = made(kind)
    assert distance(logits(path, TOKENS, "--precise", *split), expected) < 1e-3 < 0.3 < expected.std()


@every_type
def test_activations_in_bytes_change_little_and_any_step_gives_the_same_bits(kind, made):
    path, expected = made(kind)
    whole = logits(path, TOKENS)
    assert relative(whole, expected) < 0.03
    assert_same(logits(path, TOKENS, "--prefill-step-size", 1, "--threads", 1), whole)
    assert_same(logits(path, TOKENS, env={"YOKE_ISA": "plain"}), whole)


@every_type
def test_weights_take_what_they_take_in_the_file(kind, made):
    path, _ = made(kind)
    [rank] = yoke_json("generate", "--model", path, "-m", 1)["ranks"]
    assert rank["weights_bytes"] == pytest.approx(path.stat().st_size, rel=0.03)


def test_a_mixture_of_all_types_in_a_pipeline(made):
    path, expected = made(*LEGACY, *SUPERBLOCKS, layers=3)
    assert distance(logits(path, TOKENS, "--precise", "--ranks", 3, "--pipeline"), expected) < 1e-3


def test_a_mixture_of_all_types_on_a_gpu(made, gpu):
    path, expected = made(*LEGACY, *SUPERBLOCKS, layers=3)
    assert relative(logits(path, TOKENS[:5], "--device", gpu), expected[:5]) < 0.04


def test_wider_types_are_quantised_while_loading(made):
    path, expected = made("Q6_K")
    assert 1e-3 < relative(logits(path, TOKENS, "--quantize", "affine5", *TENSOR), expected) < 0.2
