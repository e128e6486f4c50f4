"""The quantised layouts that only one publisher writes, and mlx-vlm's. MLX's loaders say what they hold."""

import re
import shutil

import mlx_reference as mlx
import pytest
import tiny
import vlm_reference as vlm
from published import deepseek_sizes, microscaled, publish_deepseek, rewrite
from support import distance, logits

pytestmark = pytest.mark.full


def assert_runs_as(folder, expected):
    for ranks in [], ["--ranks", 2, "--split", "tensor"]:
        assert distance(logits(folder, mlx.TOKENS, "--precise", *ranks), expected) < 1e-3


def test_gpt_oss_with_interleaved_mxfp4_blocks(tmp_path):
    def change(name, tensor):
        if name.endswith("_proj") and ".experts." in name:
            codes, scales = microscaled(tensor.transpose(1, 2), "mxfp4")
            return {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}

    folder = tiny.make("gpt_oss", tmp_path, aligned=True, **mlx.LATER_FAMILIES["gpt_oss"])
    rope = tiny.read_config(folder)["rope_parameters"]
    rewrite(
        folder, change, quantization_config={"quant_method": "mxfp4"}, rope_theta=900.0, rope_scaling=rope
    )
    assert_runs_as(folder, mlx.reference_logits(folder))


def test_minimax_m3_in_mxfp8(tiny_copy):
    import torch

    def change(name, tensor):
        if re.search(r"language_model.*(_proj|\.w\d)\.weight", name):
            codes, scales = microscaled(tensor, "mxfp8")
            return {name: codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    folder = tiny_copy("minimax_m3", aligned=True, **mlx.LATER_FAMILIES["minimax_m3"])
    rewrite(folder, change, quantization_config={"quant_method": "mxfp8", "weight_block_size": [1, 32]})
    assert_runs_as(folder, mlx.reference_logits(folder))


@pytest.mark.parametrize("name", ["deepseek_v4", "deepseek_v41"])
def test_deepseek_with_fp4_experts_and_fp8_blocks(tiny_copy, name):
    folder = publish_deepseek(tiny_copy(name, **deepseek_sizes(name)))
    assert_runs_as(folder, vlm.logits_of(vlm.load(folder, strict=name == "deepseek_v4"), mlx.TOKENS))


@pytest.mark.parametrize("name", ["glm5_next", "deepseek_v4", "qwen4_exp"])
def test_what_mlx_vlm_quantised(tiny_copy, tmp_path, name):
    import mlx.core as mx
    from mlx import nn
    from mlx.utils import tree_flatten

    source = tiny_copy(name, aligned=True, **vlm.V4 if name == "deepseek_v4" else {})
    tiny.edit_config(source, **vlm.published_config(source))
    model = vlm.load(source, strict=False)
    nn.quantize(
        model.language_model,
        32,
        4,
        class_predicate=lambda _, module: (
            hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0
        ),
    )
    folder = shutil.copytree(source, tmp_path / "mlx")
    mx.save_safetensors(
        str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())), {"format": "mlx"}
    )
    tiny.edit_config(folder, quantization={"group_size": 32, "bits": 4})
    assert_runs_as(folder, vlm.logits_of(model, mlx.TOKENS))
