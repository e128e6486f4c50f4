"""mlx-lm as the writer and the reader of checkpoints."""

import tempfile
from pathlib import Path

import numpy as np
import tiny
from support import logits

# The cases of tiny.py that mlx-lm computes as transformers does: one for each family.
FAMILIES = [
    "llama",
    "llama_llama3",
    "qwen3_moe",
    "ministral3",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "muse_spark",
    "deepseek_v3",
]
# More, with what they need for that: mlx-lm takes the published models' values for these settings.
PLAIN_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 4.0, "original_max_position_embeddings": 64}
LATER_FAMILIES = {
    **{name: {} for name in ["gemma4", "gemma4_moe", "minimax_m2", "qwen3_next"]},
    **{name: {} for name in ["glm4_moe", "muse_glimmer", "deepseek_v32"]},
    "glm_moe_dsa": {"indexer_types": ["full"] * 5},
    "gemma3": {"hidden_size": 256},  # whose root it rounds to BF16
    "minimax_m3": {"rotary_dim": 32},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": PLAIN_YARN},
    "mixtral": {"head_dim": 32, "sliding_window": None},
    "phi3": {"head_dim": 32, "sliding_window": None},
}
TOKENS = tiny.TOKENS[:45]


def published(tiny_model, name, **options):
    """A case that mlx-lm can load and quantise. Qwen publishes its experts stacked."""
    return tiny_model(name, aligned=True, **options, **{"stacked": True} if name == "qwen3_5_moe" else {})


def load(source):
    from mlx_lm import utils

    # mlx-lm reads these families only with the names of transformers 4.
    given, older = tiny.read_config(source), {}
    if given["model_type"] in ["llama", "qwen3_moe", "deepseek_v3"]:
        rope = given["rope_parameters"]
        older = {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
        older |= {"num_experts": given["num_local_experts"]} if given["model_type"] == "qwen3_moe" else {}
    return utils.load_model(Path(source), model_config=older)


def convert(source, target, **quantization):
    """The steps of mlx_lm.convert that need no tokenizer. `quantization` is for quantize_model."""
    from mlx_lm import utils

    model, config = load(source)
    if quantization:
        model, config = utils.quantize_model(
            model, config, **{"group_size": None, "bits": None} | quantization
        )
    return save(model, config, target)


def save(model, config, folder):
    from mlx_lm import utils

    utils.save_model(folder, model)
    utils.save_config(config, Path(folder) / "config.json")
    return folder


def adapted_logits(model, config, folder):
    """Of a model with an adapter. mlx-lm computes Muse only on Metal, so it fuses that for yoke."""
    import mlx.core as mx
    from mlx.utils import tree_unflatten

    if config["model_type"] != "muse_spark":
        return np.array(model(mx.array([TOKENS]))[0])
    fused = [(name, module.fuse()) for name, module in model.named_modules() if hasattr(module, "fuse")]
    model.update_modules(tree_unflatten(fused))
    return logits(save(model, config, folder), TOKENS, "--precise")


def reference_logits(folder, tokens=TOKENS):
    """What mlx-lm computes in F32 from the dequantised weights."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    model, config = utils.load_model(Path(folder))
    model.set_dtype(mx.float32)
    largest = {
        name: data for name, data in tree_flatten(model.parameters()) if name.endswith(".global_scale")
    }
    model = utils.dequantize_model(model)
    model.set_dtype(mx.float32)
    for name, module in model.named_modules():
        if f"{name}.global_scale" in largest:  # which dequantize_model forgets
            module.weight *= largest[f"{name}.global_scale"][:, None, None] / 2688
    if config["model_type"] != "muse_spark":
        return np.array(model(mx.array([tokens]))[0])
    # mlx-lm loads Muse anywhere, but computes it only on Metal. So yoke runs mlx-lm's floats, a form that
    # test_mlx.py checks against transformers.
    with tempfile.TemporaryDirectory() as floats:
        return logits(save(model, config, floats), tokens, "--precise")
