"""Rewrites tiny checkpoints in the quantised layouts of their publishers."""

import re

import numpy as np
import tiny
import vlm_reference as vlm

NUMBERED = {"gate": "w1", "down": "w2", "up": "w3"}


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


def deepseek_sizes(name):
    sizes = {key: value for key, value in vlm.V4.items() if value or name == "deepseek_v4"}
    return sizes | {"aligned": True} | ({"engram_head_dim": 32} if name == "deepseek_v41" else {})


def publish_deepseek(folder, fp8=True):
    """V4 or V4.1, with FP4 experts and FP8 blocks."""
    import torch

    block = 128 if tiny.read_config(folder)["model_type"] == "deepseek_v4" else 32

    def change(name, tensor):
        name = name.removeprefix("language_model.").removeprefix("model.")
        name = re.sub(
            r"(?<=shared_experts\.)(\w+)_proj", lambda found: NUMBERED[found[1]], vlm.published_name(name)
        )
        stem = name.removesuffix(".weight")
        if "switch_mlp" in name:
            matrix = NUMBERED[stem.split(".")[-1].removesuffix("_proj")]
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
        if fp8 and re.search(r"shared_experts|attn\.(wq_.|wkv|wo_.)\.|indexer.wq_b|engram.wkv", name):
            return dict(zip([name, f"{stem}.scale"], fp8_blocks(tensor.flatten(0, -2), block), strict=True))
        return {name: tensor}

    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [block] * 2,
    }
    rewrite(
        folder, change, quantization_config=quantization, expert_dtype="fp4", **vlm.published_config(folder)
    )
    return folder
