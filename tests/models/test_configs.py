"""What a config.json may say or leave out, and what else converters leave in a folder."""

import json

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from support import assert_same, distance, logits, yoke, yoke_json

TYPES = (
    "llama mistral ministral3 qwen2 qwen3 qwen3_moe qwen3_5_text qwen3_5_moe_text muse_spark_text deepseek_v3"
    " deepseek_v32 glm_moe_dsa glm5_next_text deepseek_v4 gpt_oss gemma3_text gemma4_text"
    " minimax_m3_vl_text minimax_m2 qwen3_next mixtral phi3 muse_glimmer_text"
)


def planned(folder):
    return yoke_json("plan", "--model", folder, "--machines", "m3-ultra", "--context", 1024, status=None)


@pytest.mark.parametrize("kind", TYPES.split())
def test_absent_sizes_are_those_of_transformers(tmp_path, kind):
    import transformers

    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    expected = planned(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    assert expected["weights_bytes"] > 1e9 and planned(tmp_path) == expected


@pytest.mark.parametrize("name", ["llama", "ministral3", "qwen3_moe", "qwen3_5_text", "deepseek_v3"])
@pytest.mark.full
def test_absent_settings_are_those_of_transformers(tiny_copy, name):
    folder = tiny_copy(name)
    absent = [
        "rope_parameters",
        "rms_norm_eps",
        "max_position_embeddings",
        "norm_topk_prob",
        "sliding_window",
    ]
    tiny.edit_config(
        folder, **dict.fromkeys([*absent, "routed_scaling_factor", "partial_rotary_factor"], ...)
    )
    assert distance(logits(folder, tiny.TOKENS, "--precise"), tiny.reference_logits(folder)) < 1e-3


LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 900.0,
    "short_factor": np.linspace(1, 2, 10).tolist(),
    "long_factor": np.linspace(1, 9, 10).tolist(),
}
ROPES = {
    "dynamic": {"rope_type": "dynamic", "rope_theta": 900.0, "factor": 4.0},
    "long": LONGROPE | {"original_max_position_embeddings": 64},
    "long_with_factors": LONGROPE
    | {"original_max_position_embeddings": 64, "factor": 3.0, "attention_factor": 1.2},
    "short": LONGROPE | {"original_max_position_embeddings": 512},
}


@pytest.mark.parametrize("name", ROPES)
@pytest.mark.full
def test_rope_types(tmp_path, name):
    folder = tiny.make("llama", tmp_path, rope_parameters=ROPES[name])
    assert distance(logits(folder, tiny.TOKENS, "--precise"), tiny.reference_logits(folder)) < 1e-3


FOR_MLX = {
    "traditional": ("llama", {"rope_traditional": True}),
    "traditional_qwen": (
        "qwen2_yarn_old",
        {
            "rope_traditional": True,
            "rope_scaling": None,
            "layer_types": ...,
            "use_sliding_window": False,
            "head_dim": ...,
        },
    ),
    "sliding": (
        "llama",
        {
            "layer_types": ["sliding_attention", "full_attention"] * 3 + ["full_attention"],
            "sliding_window": 9,
        },
    ),
    "short_prompt_with_longrope": ("llama", {"rope_scaling": ROPES["long"]}),
}


@pytest.mark.parametrize("case", FOR_MLX)
def test_settings_that_only_mlx_lm_reads(tiny_copy, case):
    name, changes = FOR_MLX[case]
    folder = tiny_copy(name, hidden_size=120)
    before = logits(folder, mlx.TOKENS, "--precise")
    tiny.edit_config(folder, rope_theta=900.0, rope_parameters=..., **changes)
    expected = mlx.reference_logits(folder)
    assert distance(logits(folder, mlx.TOKENS, "--precise"), expected) < 1e-3 < distance(before, expected)


def test_an_index_of_other_shards_is_passed_over(tmp_path, tiny_model):
    old, new = (
        tiny.make("llama", tmp_path / size, save={"max_shard_size": size}) for size in ("100KB", "300KB")
    )
    index = "model.safetensors.index.json"
    (new / index).write_bytes((old / index).read_bytes())
    assert_same(logits(new, tiny.TOKENS), logits(tiny_model("llama"), tiny.TOKENS))
    lost = sorted(old.glob("*.safetensors"))[1]
    lost.unlink()
    assert lost.name in yoke("benchmark", "--model", old, status=1).stderr


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_scales_of_a_quantised_cache_change_nothing(tiny_model, tiny_copy, name):
    folder = tiny_copy(name)
    parts = "k_scale v_scale q_scale k_zero_point prob_scale"
    parts += " k_proj.k_scale v_proj.v_scale k_proj.k_bias v_proj.v_bias"
    extras = {f"model.layers.1.self_attn.{part}": np.ones(1, np.float32) for part in parts.split()}
    save_file(load_file(folder / "model.safetensors") | extras, folder / "model.safetensors")
    assert_same(logits(folder, tiny.TOKENS), logits(tiny_model(name), tiny.TOKENS))


LAYERS, SQUARE, WIDE = 8, 4096**2, 4096 * 16384
SIZES = {"vocab_size": 1024, "intermediate_size": 16384, "num_hidden_layers": LAYERS}
ATTENTION = [f"model.layers.{i}.self_attn.{part}_proj" for i in range(LAYERS) for part in "qkvo"]
MLP = [f"model.layers.{i}.mlp.{part}_proj" for i in range(LAYERS) for part in ("gate", "up", "down")]
FP4 = {"num_bits": 4, "type": "float", "group_size": 16}
# What a config states, and the bits of a weight in attention and in the MLP.
STATED = {
    "beside": ({"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "*self_attn*"]}, 16, 4.5),
    "modelopt_layers": (
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                name: {"quant_algo": "FP8" if name in ATTENTION else "W4A16_NVFP4"}
                for name in ATTENTION + MLP
            },
        },
        8,
        4.5,
    ),
    "groups": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {
                "group_0": {"weights": {"num_bits": 8, "type": "float"}, "targets": ["Linear"]},
                "group_1": {"weights": FP4, "targets": ["re:.*mlp.*"]},
            },
        },
        8,
        4.5,
    ),
    "mlx": (
        {"bits": 4, "group_size": 64} | {name: {"bits": 8, "group_size": 64} for name in ATTENTION},
        8.5,
        4.5,
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.2, 4.2),
    "reordered_gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, 16, 16),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ATTENTION}, 16, 8),
}


@pytest.mark.parametrize("case", STATED)
def test_a_plan_knows_each_layers_format(tmp_path, case):
    import transformers

    stated, attention_bits, mlp_bits = STATED[case]
    transformers.LlamaConfig(**SIZES).save_pretrained(tmp_path)
    if case == "beside":
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    else:
        tiny.edit_config(tmp_path, quantization_config=stated)
    expected = LAYERS * (4 * SQUARE * attention_bits + 3 * WIDE * mlp_bits) / 8
    assert planned(tmp_path)["weights_bytes"] == pytest.approx(expected, rel=0.03)
