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

pytestmark = pytest.mark.full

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


def fbgemm(name, weight):
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).clamp(-448, 448).to(E4M3)
    bound = {name.replace("weight", "input_scale_ub"): torch.tensor([1200.0])}
    return {name: codes, f"{name}_scale": scales} | bound, codes.float() * scales


def words(codes, bits):
    """Packs the last axis into one stream of bits."""
    stream = codes.numpy().astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    packed = np.packbits(stream.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def transposed_integers(weight, bits, groups):
    """Codes, zero points and scales, with a row for each column or group. And the values."""
    chance, count = torch.manual_seed(0), int(groups.max()) + 1
    scales = ((1 + torch.rand(count, len(weight), generator=chance)) * weight.abs().max() / 2**bits).half()
    zeros = torch.randint(2 ** (bits - 1) - 1, 2 ** (bits - 1) + 2, scales.shape, generator=chance)
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
    return codes, zeros, scales, ((codes - zeros[groups]) * scales[groups].float()).T


def awq(name, weight):
    codes, zeros, scales, values = transposed_integers(weight, 4, torch.arange(weight.shape[1]) // 64)
    codes, zeros = (
        each.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for each in (codes, zeros)
    )
    parts = {"qweight": words(codes, 4), "qzeros": words(zeros, 4), "scales": scales}
    return {name: None} | {name.replace("weight", part): tensor for part, tensor in parts.items()}, values


def gptq(bits, group=32, less=1, reordered=False):
    def encode(name, weight):
        columns = weight.shape[1]
        order = (
            torch.randperm(columns, generator=torch.manual_seed(1)) if reordered else torch.arange(columns)
        )
        codes, zeros, scales, values = transposed_integers(weight, bits, order // group)
        parts = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - less, bits), "scales": scales}
        parts |= {"g_idx": (order // group).int(), "bias": torch.zeros(len(weight)).half()}
        tensors = {name.replace("weight", part): tensor for part, tensor in parts.items()}
        return {name: None} | tensors, values.half().float() if reordered else values

    return encode


def rewrite(source, folder, pattern, encode):
    """Returns a folder in the dialect, and one with the same values in floats."""
    floats, encoded = load_file(source / "model.safetensors"), {}
    for name in [name for name in floats if re.search(pattern, name) and "tower" not in name]:
        tensors, floats[name] = encode(name, floats[name])
        encoded |= tensors
    assert encoded
    for name, tensors in [("dialect", floats | encoded), ("floats", floats)]:
        shutil.copytree(source, folder / name)
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items() if tensor is not None}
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
    "fbgemm": ("llama", {}, PROJECTIONS, fbgemm),
    "awq": ("llama", {"aligned": True, "intermediate_size": 2368}, PROJECTIONS, awq),
    "awq_experts": ("deepseek_v3", {"aligned": True}, PROJECTIONS, awq),
    "gptq": ("qwen3_moe", {"aligned": True}, PROJECTIONS, gptq(4)),
    "gptq_3_bits": ("llama", {"aligned": True}, PROJECTIONS, gptq(3, 128)),
    "gptq_v2_of_whole_rows": ("llama", {"aligned": True}, PROJECTIONS, gptq(8, 9999, less=0)),
    "gptq_reordered": ("llama", {"aligned": True}, PROJECTIONS, gptq(4, reordered=True)),
}


@pytest.fixture
def folders(tiny_model, tmp_path):
    def made(dialect):
        name, options, pattern, encode = DIALECTS[dialect]
        encoded, floats = rewrite(tiny_model(name, **options), tmp_path, pattern, encode)
        if dialect.startswith("gptq"):
            version = "gptq_v2" if "v2" in dialect else "gptq"
            stated = {
                "quant_method": "gptq",
                "desc_act": "reordered" in dialect,
                "checkpoint_format": version,
            }
            tiny.edit_config(encoded, quantization_config=stated)
        return encoded, floats

    return made


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_logits_are_those_of_the_values(folders, tmp_path, dialect):
    encoded, floats = folders(dialect)
    expected = tiny.reference_logits(floats)
    assert distance(logits(encoded, tiny.TOKENS, "--precise", "--ranks", 2), expected) < 1e-3
    assert distance(streamed_logits(encoded, tiny.TOKENS, "--precise"), expected) < 1e-3
    yoke("convert", "--hf-path", encoded, "--mlx-path", tmp_path / "back", "-d")
    assert distance(logits(tmp_path / "back", tiny.TOKENS, "--precise"), expected) < 1e-3


def test_mlx_lm_reads_awq_the_same_way(folders, tmp_path):
    from transformers import AwqConfig

    encoded, _ = folders("awq")
    tiny.edit_config(encoded, quantization_config=AwqConfig(group_size=64).to_dict())
    ours = logits(encoded, mlx.TOKENS, "--precise")
    assert distance(ours, mlx.reference_logits(encoded)) < 2e-2  # it rounds each bias to F16
    flags = ["--precise", "--quantize", "affine3"]
    yoke("convert", "--hf-path", encoded, "--mlx-path", tmp_path / "narrow", "-q", "--q-bits", 3)
    assert (
        distance(logits(encoded, mlx.TOKENS, *flags), logits(tmp_path / "narrow", mlx.TOKENS, "--precise"))
        < 1e-3
    )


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
