"""Checkpoints that compressed-tensors wrote, against transformers on what it decompresses them to."""

import functools
from unittest import mock

import numpy as np
import pytest
import tiny
from hub.machines import streamed_logits
from support import UNEVEN_TENSOR_SPLIT, distance, logits, yoke

pytestmark = pytest.mark.full

PRESETS = [
    "NVFP4",
    "NVFP4A16",
    "MXFP4A16",
    "MXFP8A16",
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "W4A16",
    "W4A16_ASYM",
]
SCHEMES = {name: (name, {}) for name in [*PRESETS, "W2A16", "W3A16", "W5A16", "W6A16", "W8A16"]} | {
    "INT4_as_in_Kimi": ("W4A16", {"group_size": 32}),
    "INT4_per_channel": ("W4A16", {"strategy": "channel", "group_size": None}),
    "INT8_with_zero_points": ("W4A16_ASYM", {"num_bits": 8}),
    "FP8_in_small_blocks": ("FP8_BLOCK", {"block_structure": [32, 64]}),
}


def calibrate(module):
    """Sets a module's scales from the extremes of its weights, as llm-compressor's observers do."""
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings, weight = module.quantization_scheme.weights, module.weight.data
    for name, parameter in module.named_parameters():
        if name.startswith("input_"):
            parameter.data.fill_("scale" in name)
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    down, across = (*module.weight_scale.shape, 1)[:2]
    rows, columns = settings.block_structure or (len(weight) // down, weight.shape[1] // across)
    padded = torch.nn.functional.pad(weight, (0, 0, 0, down * rows - len(weight)))
    blocks = padded.reshape(down, rows, across, columns)
    scales, points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, overall)
    module.weight_scale.data = scales.reshape(module.weight_scale.shape).float()
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = points.reshape(module.weight_scale.shape)


def compress(source, folder, preset, changes):
    """Writes the checkpoint, and returns the logits of its weights."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors.nvfp4 import base
    from transformers import AutoModelForCausalLM

    scheme = q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    model = AutoModelForCausalLM.from_pretrained(source)
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    in_f32 = functools.partial(base.unpack_fp4_from_uint8, dtype=torch.float32)  # and not in BF16
    with mock.patch.object(base, "unpack_fp4_from_uint8", in_f32):
        compressor.decompress_model(model)
    plain = AutoModelForCausalLM.from_pretrained(source)
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    with torch.no_grad():
        return plain(torch.tensor([tiny.TOKENS])).logits[0].numpy()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_format(tiny_model, native_gpu, tmp_path, scheme):
    source = tiny_model("llama_llama3", aligned=True, head_dim=96)
    expected = compress(source, tmp_path, *SCHEMES[scheme])
    assert distance(logits(source, tiny.TOKENS, "--precise"), expected) > 0.01
    assert distance(logits(tmp_path, tiny.TOKENS, "--precise"), expected) < 1e-3
    assert distance(logits(tmp_path, tiny.TOKENS, "--precise", *UNEVEN_TENSOR_SPLIT), expected) < 1e-3
    if scheme in ("W4A16_ASYM", "INT4_per_channel", "FP8_DYNAMIC"):  # each places its scales in another way
        assert distance(streamed_logits(tmp_path, tiny.TOKENS, "--precise"), expected) < 1e-3
    if scheme in ("NVFP4", "FP8", "FP8_BLOCK", "W4A16_ASYM", "INT4_as_in_Kimi", "INT4_per_channel"):
        assert distance(logits(tmp_path, tiny.TOKENS, "--precise", "--device", native_gpu), expected) < 1e-3
    assert np.std(logits(tmp_path, tiny.TOKENS, "--ranks", 2) - expected) < 0.03 * expected.std()


@pytest.mark.parametrize(("preset", "cause"), [("W8A8", "I8"), ("W7A16", "7 bits"), ("MXFP6A16", "6 bits")])
def test_other_formats_are_refused(tiny_model, tmp_path, preset, cause):
    compress(tiny_model("llama_llama3", aligned=True), tmp_path, preset, {})
    message = yoke("benchmark", "--model", tmp_path, status=1).stderr
    assert cause in message and "not supported" in message
