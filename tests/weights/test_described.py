"""Dialects whose writers cannot run here. These files are made from their descriptions, with torch's own FP8,
and compared with transformers on the values that they stand for."""

import json
import re
import shutil
import struct

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
import torch
from hub.machines import streamed_logits
from safetensors.torch import load_file, save_file
from support import distance, logits, yoke

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn


def nvfp4(weight, factors):
    """The codes, the block scales and the values. `factors` broadcasts to the rows."""
    blocks = (weight / factors).unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).to(E4M3)
    codes = ((blocks / scales.float()).abs()[..., None] - E2M1).abs().argmin(-1)
    values = (E2M1[codes] * blocks.sign() * scales.float()).flatten(-2) * factors
    codes = (codes + 8 * (blocks < 0)).flatten(-2).byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales[..., 0], values


def modelopt(name, weight):
    factor = weight.abs().max() / 2688
    codes, scales, values = nvfp4(weight, factor)
    extras = {"_scale": scales, "_scale_2": factor}
    tensors = {name + suffix: tensor for suffix, tensor in extras.items()}
    return {name: codes, name.replace(".weight", ".input_scale"): torch.tensor(0.3)} | tensors, values


def muse_stack(name, weight):
    halves = 2 if "gate_up" in name else 1
    factors = weight.reshape(len(weight), halves, -1).abs().amax(-1) / 2688
    codes, scales, values = nvfp4(weight, factors.repeat_interleave(weight.shape[1] // halves, 1)[..., None])
    extras = {
        "weight_scale": scales,
        "weight_scale_2": factors.squeeze(1),
        "input_scale": torch.ones(len(weight)),
    }
    return {name: codes} | {f"{name}_{suffix}": tensor for suffix, tensor in extras.items()}, values


def fp8_whole(name, weight):
    scale = (weight.abs().max() / 448).bfloat16()
    codes, activation = (
        (weight / scale.float()).clamp(-448, 448).to(E4M3),
        name.replace(".weight", ".activation_scale"),
    )
    return {name: codes, f"{name}_scale_inv": scale, activation: scale.clone()}, codes.float() * scale.float()


def fp8_blocks(name, weight, dtype=torch.float32):
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0]
    scales = (largest / 448 * (1 + 8 * torch.rand(largest.shape, generator=torch.manual_seed(0)))).to(dtype)
    spread = (
        scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    )
    codes = (weight / spread).clamp(-448, 448).to(E4M3)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * spread


def fp8_powers(name, weight):
    return fp8_blocks(name, weight, torch.float8_e8m0fnu)


def rewrite(source, folder, pattern, encode):
    """Returns a folder in the dialect, and one with the same values in floats."""
    floats, encoded = load_file(source / "model.safetensors"), {}
    for name in [name for name in floats if re.search(pattern, name) and "tower" not in name]:
        tensors, floats[name] = encode(name, floats[name])
        encoded |= tensors
    assert encoded
    for name, tensors in [("dialect", floats | encoded), ("floats", floats)]:
        shutil.copytree(source, folder / name)
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors", {"format": "pt"})
    return folder / "dialect", folder / "floats"


PROJECTIONS = r"_proj(_with_mqa)?\.weight"
MUSE_EXPERTS = r"layers\.[1-4]\.mlp\.experts\.(gate_up|down)_proj$"
DIALECTS = {
    "modelopt": ("llama_llama3", {"aligned": True}, PROJECTIONS, modelopt),
    "modelopt_experts": ("deepseek_v3", {"aligned": True}, PROJECTIONS, modelopt),
    "muse_stacks": (
        "muse_spark",
        {"moe_hidden_size": 48, "moe_intermediate_size": 80},
        MUSE_EXPERTS,
        muse_stack,
    ),
    "fp8_as_in_mistral": ("mistral3", {}, PROJECTIONS, fp8_whole),
    "fp8_as_in_deepseek": ("deepseek_v3", {"hidden_size": 270, "kv_lora_rank": 150}, PROJECTIONS, fp8_blocks),
    "fp8_blocks_of_whole_heads": ("deepseek_v3", {"aligned": True}, PROJECTIONS, fp8_blocks),
    "fp8_with_powers_of_two": ("qwen3_5", {"hidden_size": 270}, PROJECTIONS, fp8_powers),
}


@pytest.fixture
def folders(tiny_model, tmp_path):
    def made(dialect):
        name, options, pattern, encode = DIALECTS[dialect]
        return rewrite(tiny_model(name, **options), tmp_path, pattern, encode)

    return made


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_logits_are_those_of_the_values(folders, tmp_path, dialect):
    encoded, floats = folders(dialect)
    expected = tiny.reference_logits(floats)
    assert distance(logits(encoded, tiny.TOKENS, "--precise", "--ranks", 2), expected) < 1e-3
    assert distance(streamed_logits(encoded, tiny.TOKENS, "--precise"), expected) < 1e-3
    yoke("convert", "--hf-path", encoded, "--mlx-path", tmp_path / "back", "-d")
    assert distance(logits(tmp_path / "back", tiny.TOKENS, "--precise"), expected) < 1e-3


def test_mlx_lm_reads_muses_stacks_the_same_way(tiny_model, tmp_path):
    encoded, floats = rewrite(tiny_model("muse_spark", aligned=True), tmp_path, MUSE_EXPERTS, muse_stack)
    tiny.edit_config(encoded, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    expected = mlx.reference_logits(encoded)
    assert distance(logits(encoded, mlx.TOKENS, "--precise"), expected) < 1e-3
    yoke("convert", "--hf-path", encoded, "--mlx-path", tmp_path / "mlx")
    assert distance(mlx.reference_logits(tmp_path / "mlx"), expected) < 1e-3


def test_quantize_takes_only_the_float_matrices_of_a_mixed_checkpoint(tiny_model, tmp_path):
    encoded, _ = rewrite(tiny_model("muse_spark", aligned=True), tmp_path, MUSE_EXPERTS, muse_stack)
    yoke("convert", "--hf-path", encoded, "--mlx-path", tmp_path / "mixed", "-q", "--q-bits", 8)
    before, after = (load_file(folder / "model.safetensors") for folder in [encoded, tmp_path / "mixed"])
    layer = "model.language_model.layers.2."
    assert after[layer + "self_attn.o_proj.weight"].dtype == torch.uint32
    for name in ["mlp.gate.weight", "input_layernorm.weight"]:
        assert torch.equal(after[layer + name], before[layer + name])
    down = layer + "mlp.experts.down_proj"
    assert torch.equal(after[down + ".weight"].view(torch.uint8), before[down])
    while_loading = logits(
        encoded, tiny.TOKENS, "--precise", "--quantize", "affine8", "--quantize-except", "lm_head"
    )
    assert distance(while_loading, logits(tmp_path / "mixed", tiny.TOKENS, "--precise")) < 1e-4


def test_a_scale_that_is_missing_is_named(folders):
    encoded, _ = folders("modelopt")
    tensors = load_file(encoded / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_2"]
    save_file(tensors, encoded / "model.safetensors")
    assert "layers.1.mlp.up_proj.weight_scale_2" in yoke("benchmark", "--model", encoded, status=1).stderr


def test_tensors_past_4_gib_at_odd_offsets(tiny_model, tiny_copy):
    folder, gap = tiny_copy("mistral3"), 2**32 + 12345
    original = (folder / "model.safetensors").read_bytes()
    (size,) = struct.unpack("<Q", original[:8])
    header = json.loads(original[8 : 8 + size])
    del header["__metadata__"]
    for tensor in header.values():
        tensor["data_offsets"] = [offset + gap for offset in tensor["data_offsets"]]
    header["vision_tower.large"] = {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(gap, 1)  # a hole, which takes no room
        file.write(original[8 + size :])
    assert np.array_equal(logits(folder, tiny.TOKENS), logits(tiny_model("mistral3"), tiny.TOKENS))
