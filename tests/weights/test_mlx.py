"""Checkpoints that mlx-lm wrote."""

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
from hub.machines import streamed_logits
from support import UNEVEN_TENSOR_SPLIT, assert_same, distance, logits, yoke_json

AFFINE = [{"bits": bits, "group_size": group} for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
FORMATS = [{"mode": "nvfp4"}, {"mode": "mxfp4"}, {"mode": "mxfp8"}, *AFFINE]


def assert_runs_as_in_mlx(folder):
    expected = mlx.reference_logits(folder)
    for split in [[], UNEVEN_TENSOR_SPLIT]:
        assert distance(logits(folder, mlx.TOKENS, "--precise", *split), expected) < 1e-3


@pytest.mark.parametrize("quantization", FORMATS, ids=lambda format: "-".join(map(str, format.values())))
def test_every_format(tiny_model, tmp_path, quantization):
    folder = mlx.convert(tiny_model("llama_llama3", aligned=True), tmp_path, **quantization)
    assert_runs_as_in_mlx(folder)
    precise = logits(folder, mlx.TOKENS, "--precise")
    assert np.std(logits(folder, mlx.TOKENS) - precise) < 0.03 * precise.std()
    held = yoke_json("benchmark", "--model", folder, "-p1", "-g1", "-n1")["ranks"][0]["weights_bytes"]
    assert held <= (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scales_in_half_precision(tiny_model, tmp_path, dtype):
    folder = mlx.convert(tiny_model("llama", aligned=True, dtype=dtype), tmp_path, bits=5)
    assert_runs_as_in_mlx(folder)
    assert_same(streamed_logits(folder, mlx.TOKENS), logits(folder, mlx.TOKENS, *UNEVEN_TENSOR_SPLIT))


@pytest.mark.parametrize(
    "quantization", [{}, {"bits": 4}, {"mode": "nvfp4"}], ids=["float", "affine4", "nvfp4"]
)
@pytest.mark.parametrize("name", mlx.FAMILIES)
@pytest.mark.full
def test_every_family_with_its_renamed_stacked_and_shifted_tensors(tiny_model, tmp_path, name, quantization):
    source = mlx.published(tiny_model, name)
    folder = mlx.convert(source, tmp_path / "mlx", **quantization)
    assert_runs_as_in_mlx(folder)
    if not quantization:
        assert (
            distance(logits(folder, mlx.TOKENS, "--precise"), tiny.reference_logits(source, mlx.TOKENS))
            < 1e-3
        )


def test_a_format_for_each_matrix(tiny_model, tmp_path):
    choices = iter(
        [False, True, {"bits": 3, "group_size": 32}, {"bits": 8, "group_size": 32, "mode": "mxfp8"}] * 99
    )
    source = tiny_model("qwen3_moe", aligned=True)
    assert_runs_as_in_mlx(
        mlx.convert(source, tmp_path, mode="nvfp4", quant_predicate=lambda *_: next(choices))
    )


def test_muse_with_every_matrix_quantised(tiny_model, tmp_path):
    source = tiny_model("muse_spark", aligned=True)
    assert_runs_as_in_mlx(
        mlx.convert(source, tmp_path, bits=6, quant_predicate=lambda name, _: "vision" not in name)
    )


def test_experts_with_a_tensor_scale(tiny_model, tmp_path):
    folder = mlx.convert(tiny_model("muse_spark", aligned=True), tmp_path, mode="nvfp4", global_scale=True)
    assert "global_scale" in (folder / "model.safetensors.index.json").read_text()
    assert_runs_as_in_mlx(folder)
