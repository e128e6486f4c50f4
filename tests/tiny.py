"""Tiny models of every family, made and saved by transformers, with every parameter random.

The shapes are awkward on purpose: no size is a multiple of a vector, a block or a strip. `aligned` gives
sizes that every quantised format can take instead.
"""

import json
from pathlib import Path

import checkpoints
import numpy as np
from checkpoints import random_values

VOCABULARY = 67
# Longer than two pages, and than every window and original context below.
TOKENS = [int(token) for token in np.random.RandomState(7).randint(0, VOCABULARY, 150)]

BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"moe_intermediate_size": 37, "num_experts_per_tok": 3}
MINISTRAL3 = {
    "rope_parameters": {
        **YARN,
        "beta_fast": 4.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.0,
        "llama_4_scaling_beta": 0.3,
    }
}
QWEN3_5 = {
    "num_hidden_layers": 5,
    "head_dim": 72,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 13,
    "linear_value_head_dim": 70,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 900.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 3],
        "mrope_interleaved": True,
    },
}
QWEN3_5_MOE = {**QWEN3_5, **EXPERTS, "num_experts": 7, "shared_expert_intermediate_size": 45}
MUSE = {
    **EXPERTS,
    "num_hidden_layers": 6,
    "num_local_experts": 7,
    "moe_hidden_size": 43,
    "sliding_window": 37,
}
DEEPSEEK = {
    **EXPERTS,
    "head_dim": 10,
    "num_key_value_heads": 6,
    "q_lora_rank": 29,
    "kv_lora_rank": 75,
    "qk_nope_head_dim": 67,
    "qk_rope_head_dim": 10,
    "v_head_dim": 21,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "rope_parameters": {**YARN, "mscale": 0.8, "mscale_all_dim": 1.1},
}

# A name, its model type, and what differs from BASE. Names ending in "_old" spell RoPE as older configs do.
CASES = {
    "llama": ("llama", {"num_hidden_layers": 7, "tie_word_embeddings": True}),
    "llama_llama3": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama_llama3_old": ("llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 6}),
    "llama_linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    ),
    "llama_linear_old": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}},
    ),
    "mistral_old": ("mistral", {"sliding_window": 37, "num_key_value_heads": 1}),
    "qwen2_yarn_old": (
        "qwen2",
        {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3_yarn": ("qwen3", {"rope_parameters": {**YARN, "truncate": False, "attention_factor": 1.3}}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "num_experts": 7, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "ministral3": ("ministral3", MINISTRAL3),
    "mistral3": ("mistral3", MINISTRAL3),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5": ("qwen3_5", QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5_MOE),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5_MOE),
    "muse_spark_dense": ("muse_spark", {**MUSE, "mlp_layer_types": ["dense"] + ["sparse"] * 5}),
    "muse_spark": ("muse_spark", MUSE),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3_plain": (
        "deepseek_v3",
        {**DEEPSEEK, "q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_interleave": False},
    ),
}

QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
SENSES = {
    "mistral3": {
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
    },
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
    "muse_spark": {
        "vision_config": {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        },
        "audio_config": {"hidden_sizes": [4, 4, 4, 4]},
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    },
}
ALIGNED = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "head_dim": 64,
    "moe_intermediate_size": 128,
    "moe_hidden_size": 128,
    "shared_expert_intermediate_size": 128,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
}


def add_prediction_layer(folder):
    """As Qwen and DeepSeek publish it. Its projection mostly passes the next token's embedding on, so that
    with a loud embedding it often agrees with the model."""
    from safetensors.numpy import load_file, save_file

    weights, config = load_file(folder / "model.safetensors"), read_config(folder)
    text = config.get("text_config", config)
    hidden, layers = text["hidden_size"], text["num_hidden_layers"]
    if config["model_type"] == "deepseek_v3":
        like, root = layers - 1, f"model.layers.{layers}."
        block, (projection, *norms) = root, ["eh_proj", "enorm", "hnorm", "shared_head.norm"]
        weights[f"{root}embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        weights[f"{root}shared_head.head.weight"] = weights["lm_head.weight"]
    else:
        like, root, block = 3, "mtp.", "mtp.layers.0."
        projection, *norms = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    shapes = {f"{root}{norm}.weight": (hidden,) for norm in norms}
    for name, array in weights.items():
        if "visual" not in name and (rest := name.partition(f".layers.{like}.")[2]):
            shapes[block + rest] = array.shape
    weights |= {name: random_values(name, shape).astype(np.float32) for name, shape in shapes.items()}
    mixing = np.eye(hidden, 2 * hidden) + 0.3 * random_values(projection, (hidden, 2 * hidden))
    weights[f"{root}{projection}.weight"] = mixing.astype(np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def scale_tensor(folder, ending, factor=1, shift=0, noise=0):
    from safetensors.numpy import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    name = min((name for name in weights if name.endswith(ending)), key=len)
    values = weights[name] * factor + shift + noise * random_values("noise", weights[name].shape)
    save_file(weights | {name: values.astype(np.float32)}, folder / "model.safetensors", {"format": "pt"})
    return folder


def plant_nan(folder, name, place):
    from safetensors.numpy import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    weights[name][place] = np.nan
    save_file(weights, folder / "model.safetensors")
    return folder


def make(
    name,
    folder,
    *,
    aligned=False,
    dtype="float32",
    loudness=1,
    save=None,
    predicts=False,
    stacked=False,
    **changes,
):
    """Writes a case to `folder`, and returns that. `loudness` scales the embedding, and `save` has arguments
    for save_pretrained."""
    kind, settings = CASES[name]
    settings = {**BASE, **settings}
    if aligned:
        settings = {key: ALIGNED.get(key, value) for key, value in settings.items()}
        settings["num_key_value_heads"] = 4 if kind == "deepseek_v3" else 2
    settings |= changes
    if kind in SENSES:
        text = {**settings, "model_type": "ministral3" if kind == "mistral3" else f"{kind}_text"}
        settings = {"text_config": text, "tie_word_embeddings": False, **SENSES[kind]}
    if "audio_config" in settings:
        settings["audio_config"] = settings["audio_config"] | {"out_hidden_size": text["hidden_size"]}
    description = {"kind": kind, "class": class_name(kind), "settings": settings, "aligned": aligned}
    description |= {"dtype": dtype, "loudness": loudness}
    checkpoints.save(description | {"save": {"save_original_format": not stacked} | (save or {})}, folder)
    if predicts:
        add_prediction_layer(Path(folder))
    if name.endswith("_old"):
        rope = read_config(folder)["rope_parameters"]
        theta, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
        edit_config(
            folder, rope_parameters=..., rope_theta=theta, rope_scaling=rope if len(rope) > 1 else None
        )
    return Path(folder)


def class_name(kind):
    return "AutoModelForImageTextToText" if kind in SENSES else "AutoModelForCausalLM"


def model_class(kind):
    import transformers

    return getattr(transformers, class_name(kind))


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def edit_config(folder, **changes):
    """A value of ... removes its key."""
    config = {key: value for key, value in (read_config(folder) | changes).items() if value is not ...}
    (Path(folder) / "config.json").write_text(json.dumps(config, indent=2))


def reference_logits(folder, tokens=TOKENS, dtype="float32"):
    """What transformers computes from a folder. In float64 that depends less on the processor."""
    import torch

    kind = read_config(folder)["model_type"]
    model, problems = model_class(kind).from_pretrained(
        folder, dtype=getattr(torch, dtype), experts_implementation="eager", output_loading_info=True
    )
    assert not problems["missing_keys"]
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().numpy()


TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ hint }}{% endif %}"
)


def text_model(folder, name="llama", ends=False, **options):
    """A case with a chat template, and a tokenizer whose tokens are single bytes. A loud embedding keeps
    greedy replies from repeating one token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<system>", "<user>", "<assistant>", "<end>"])
    folder = make(
        name, folder, **{"vocab_size": 260, "tie_word_embeddings": False, "loudness": 12, **options}
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast"} | ({"eos_token": "<end>"} if ends else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
