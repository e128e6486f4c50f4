"""The quantised layouts that only one publisher writes, and mlx-vlm's. MLX's loaders say what they hold."""

import re
import shutil

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
import vlm_reference as vlm
from support import distance, logits

pytestmark = pytest.mark.full


def microscaled(weight, mode):
    """Codes as bytes, and a power of two for each 32 of a row."""
    import mlx.core as mx
    import torch

    codes, scales = mx.quantize(mx.array(weight.contiguous().numpy()), mode=mode)
    return torch.from_numpy(np.array(codes).view(np.uint8)), torch.from_numpy(np.array(scales))


def fp8_blocks(weight, size):
    import torch

    blocks = weight.unflatten(1, (-1, size)).unflatten(0, (-1, size))
    scales = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil()
    codes = (blocks / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
    return codes, scales[:, 0, :, 0].to(torch.float8_e8m0fnu)


def rewrite(folder, change, **config):
    """`change` gives the tensors that stand for one, or None to keep it."""
    from safetensors.torch import load_file, save_file

    changed = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        changed |= change(name, tensor) or {name: tensor}
    assert any("scale" in name and tensor.element_size() == 1 for name, tensor in changed.items())
    save_file(
        {name: t.contiguous() for name, t in changed.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    tiny.edit_config(folder, **config)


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


@pytest.mark.parametrize(("name", "block"), [("deepseek_v4", 128), ("deepseek_v41", 32)])
def test_deepseek_with_fp4_experts_and_fp8_blocks(tiny_copy, name, block):
    import torch

    def change(name, tensor):
        name = name.removeprefix("language_model.").removeprefix("model.")
        name = vlm.published_name(name)
        stem = name.removesuffix(".weight")
        if "switch_mlp" in name:
            matrix = {"gate": "w1", "down": "w2", "up": "w3"}[stem.split(".")[-1].removesuffix("_proj")]
            experts = (
                change(f"{name.split('switch_mlp')[0]}experts.{i}.{matrix}.weight", each)
                for i, each in enumerate(tensor)
            )
            return {key: value for expert in experts for key, value in expert.items()}
        if ".ffn.experts." in name:
            codes, scales = microscaled(tensor, "mxfp4")
            return {name: codes.view(torch.int8), f"{stem}.scale": scales.view(torch.float8_e8m0fnu)}
        if "engram.embed" in name:
            codes, scales = microscaled(tensor, "mxfp8")
            return {name: codes.view(torch.float8_e4m3fn), f"{stem}.scale": scales.view(torch.float8_e8m0fnu)}
        if re.search(r"shared_experts|attn\.(wq_.|wkv|wo_.)\.|indexer.wq_b|engram.wkv", name):
            return dict(zip([name, f"{stem}.scale"], fp8_blocks(tensor.flatten(0, -2), block), strict=True))
        return {name: tensor}

    sizes = {key: value for key, value in vlm.V4.items() if value or name == "deepseek_v4"}
    folder = tiny_copy(name, aligned=True, **sizes, **{"engram_head_dim": 32} if block == 32 else {})
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [block] * 2,
    }
    rewrite(
        folder, change, quantization_config=quantization, expert_dtype="fp4", **vlm.published_config(folder)
    )
    assert_runs_as(folder, vlm.logits_of(vlm.load(folder, strict=block == 128), mlx.TOKENS))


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
