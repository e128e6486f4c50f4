"""Tiny models of every family, made and saved by transformers, with every parameter random.

The shapes are awkward on purpose: no size is a multiple of a vector, a block or a strip. `aligned` gives
sizes that every quantised format can take instead.
"""

import json
import re
from pathlib import Path

import checkpoints
import numpy as np
import vlm_reference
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
# An indexer has many heads, so that ReLU leaves no ties at zero. Each limit is low enough to clamp.
INDEXER = {"index_n_heads": 23, "index_head_dim": 18, "index_topk": 24}
LIMIT = {"swiglu_limit": 0.9}
GLM_DSA = {
    **DEEPSEEK,
    **INDEXER,
    "num_hidden_layers": 5,
    "indexer_types": ["full", "shared", "shared", "full", "shared"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 900.0},
}
GLM5_NEXT = {
    **{
        key: value
        for key, value in DEEPSEEK.items()
        if key not in ["rope_parameters", "first_k_dense_replace"]
    },
    **INDEXER,
    **LIMIT,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "mlp_layer_types": ["dense"] + ["sparse"] * 3,
    "qk_rope_head_dim": 0,
    "index_kpool": 3,
    "linear_num_heads": 5,
    "linear_head_dim": 13,
    "hc_mult": 3,
}
DEEPSEEK_V4 = {
    **EXPERTS,
    **INDEXER,
    **LIMIT,
    "intermediate_size": 37,
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 40,
    "qk_rope_head_dim": 10,
    "q_lora_rank": 29,
    "o_groups": 3,
    "o_lora_rank": 19,
    "n_routed_experts": 7,
    "index_topk": 9,
    "sliding_window": 11,
    "compress_ratios": [0, 4, 128, 4],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 70},
    "num_hash_layers": 3,
    "compress_rope_theta": 700.0,
    "rope_parameters": YARN,
}
GEMMA = {"num_hidden_layers": 4, "sliding_window": 37, "tie_word_embeddings": True}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"] * 2
GEMMA3 = {**GEMMA, "query_pre_attn_scalar": 15, "rope_local_base_freq": 300.0, "rope_theta": 900.0}
GEMMA4 = {
    **GEMMA,
    "final_logit_softcapping": 3.0,
    "global_head_dim": 40,
    "vocab_size_per_layer_input": 260,
    "pad_token_id": 0,
}
MIXTRAL = {"num_experts_per_tok": 3, "num_local_experts": 7}
PARTIAL = {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0, "partial_rotary_factor": 0.5}}
MINIMAX_M3 = {
    **MIXTRAL,
    **PARTIAL,
    **LIMIT,
    "dense_intermediate_size": 83,
    "shared_intermediate_size": 45,
    "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "index_n_heads": 2,
    "index_head_dim": 14,
    "index_block_size": 7,
    "index_topk_blocks": 4,
}
QWEN3_NEXT = {**QWEN3_5_MOE, **PARTIAL, "mlp_only_layers": [1]}
QWEN4_EXP = {
    **QWEN3_5_MOE,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 17,
    "indexer_n_heads": 23,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 22,
    "indexer_budget": 24,
    "indexer_compress_ratio": 3,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 52,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 90,
    "split_ngram_parts": 3,
    "eos_token_id": 25,
}
DEEPSEEK_V41 = {
    **{key: value for key, value in DEEPSEEK_V4.items() if key not in ["compress_rates", "rope_parameters"]},
    "num_hidden_layers": 6,
    "rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
    "compress_ratios": [0, 3, 3, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 5,
    "engram_layer_ids": [1, 4],
    "engram_num_embeddings": [700, 900],
    "engram_vocab_size": 90,
    "engram_n_heads": 2,
    "engram_head_dim": 13,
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
    "idefics3": ("idefics3", {}),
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
    "deepseek_v32": ("deepseek_v32", {**DEEPSEEK, **INDEXER}),
    "glm_moe_dsa": ("glm_moe_dsa", GLM_DSA),
    "glm5_next": ("glm5_next", GLM5_NEXT),
    "deepseek_v4": ("deepseek_v4", DEEPSEEK_V4),
    "deepseek_v41": ("deepseek_v41", DEEPSEEK_V41),
    "gpt_oss": (
        "gpt_oss",
        {**MIXTRAL, **LIMIT, "sliding_window": 37, "rope_parameters": {**YARN, "truncate": False}},
    ),
    "gemma3": ("gemma3", {**GEMMA3, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "gemma4": (
        "gemma4",
        {**GEMMA4, "hidden_size_per_layer_input": 11, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 37,
        },
    ),
    "qwen4_exp": ("qwen4_exp", QWEN4_EXP),
    "minimax_m3": ("minimax_m3_vl", MINIMAX_M3),
    "minimax_m2": ("minimax_m2", {**MIXTRAL, **PARTIAL}),
    "qwen3_next": ("qwen3_next", QWEN3_NEXT),
    "glm4_moe": (
        "glm4_moe",
        {**EXPERTS, **PARTIAL, "n_routed_experts": 7, "use_qk_norm": True, "attention_bias": True},
    ),
    "mixtral": ("mixtral", {**MIXTRAL, "sliding_window": 37}),
    "phi3": ("phi3", {**PARTIAL, "sliding_window": 37}),
    "muse_glimmer": ("muse_glimmer", {"num_hidden_layers": 5, "sliding_window": 37}),
}

QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_TYPES = {"mistral3": "ministral3", "idefics3": "llama"}
SENSES = {
    "idefics3": {"vision_config": {**VISION, "image_size": 28, "patch_size": 14}},
    "qwen4_exp": {"vision_config": QWEN_VISION},
    "glm5_next": {"vision_config": {**QWEN_VISION, "projection_intermediate_size": 8}},
    "gemma3": {"vision_config": {**VISION, "image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": {**VISION, "num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
    },
    "minimax_m3_vl": {"vision_config": VISION, "projector_hidden_size": 8},
    "muse_glimmer": {"vision_config": VISION, "out_hidden_size": 32, "projector_hidden_size": 8},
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
    "index_head_dim": 64,
    "indexer_head_dim": 64,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 64,
    "dense_intermediate_size": 128,
    "shared_intermediate_size": 128,
}


# One case for each family that keeps more than keys, values and a delta state, or that came with those.
LATER = list(CASES)[list(CASES).index("deepseek_v32") :]

# The cases whose family has an MTP layer, and the layers whose attention and MLP that resembles.
PREDICTING = {"qwen3_5_text": (3, 3), "qwen3_5_moe_text": (3, 3), "qwen3_next": (3, 3), "qwen4_exp": (3, 3)}
PREDICTING |= {"deepseek_v3": (2, 2), "deepseek_v32": (2, 2), "glm4_moe": (2, 2), "glm_moe_dsa": (3, 3)}
PREDICTING |= {"glm5_next": (3, 3), "deepseek_v4": (0, 3)}


def prediction_parts(kind, text):
    """Where an MTP layer's block and the rest are, its norms, and what each projection takes."""
    hidden = text["hidden_size"]
    if kind == "deepseek_v4":
        norms = dict.fromkeys(["enorm", "hnorm", "norm"], hidden)
        return "mtp.0.", "mtp.0.", norms, {"e_proj": "next", "h_proj": "state"}
    if kind == "qwen4_exp":
        norms = {"pre_fc_norm_embedding": hidden, "pre_fc_norm_hidden": hidden * text["hc_count"]}
        return "mtp.layers.0.", "mtp.", norms, {"fc_embedding": "next", "fc_hidden": "state"}
    if kind.startswith("qwen"):
        norms = dict.fromkeys(["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"], hidden)
        return "mtp.layers.0.", "mtp.", norms, {"fc": "both"}
    root = f"model.{'language_model.' * (kind == 'glm5_next')}layers.{text['num_hidden_layers']}."
    return root, root, dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], hidden), {"eh_proj": "both"}


def add_prediction_layer(folder, case):
    """As its makers publish it. Its projection mostly passes the next token's embedding on, so that with a
    loud embedding it often agrees with the model."""
    from safetensors.numpy import load_file, save_file

    weights, config = load_file(folder / "model.safetensors"), read_config(folder)
    text, kind = config.get("text_config", config), config["model_type"]
    block, root, norms, projections = prediction_parts(kind, text)
    shapes = {f"{root}{norm}.weight": (width,) for norm, width in norms.items()}
    attention, mlp = (min(i, text["num_hidden_layers"] - 1) for i in PREDICTING.get(case, (3, 3)))
    for name, array in weights.items():
        rest = name.partition(f"layers.{mlp if re.search('mlp|ffn', name) else attention}.")[2]
        if rest and "visual" not in name and not (kind == "glm5_next" and "hc" in rest):
            shapes[block + rest] = array.shape
        elif mixer := re.search("(hc_head|hyper_connection_mixer).*", name):
            shapes[root + mixer[0]] = array.shape
    if kind == "deepseek_v3":
        weights[f"{root}embed_tokens.weight"] = weights["model.embed_tokens.weight"]
        weights[f"{root}shared_head.head.weight"] = weights["lm_head.weight"]
    weights |= {name: random_values(name, shape).astype(np.float32) for name, shape in shapes.items()}
    for projection, taken in projections.items():
        shape = (text["hidden_size"], text["hidden_size"] * (2 if taken == "both" else 1))
        mixing = np.eye(*shape) * (taken != "state") + 0.3 * random_values(projection, shape)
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
    tokenizer=None,
    senses=None,
    **changes,
):
    """Writes a case to `folder`, and returns that. `loudness` scales the embedding, `save` has arguments for
    save_pretrained, and `senses` changes the config around the language model's."""
    kind, settings = CASES[name]
    settings = {**BASE, **settings}
    if aligned:
        settings = {key: value and ALIGNED.get(key, value) for key, value in settings.items()}
        settings["num_key_value_heads"] = (
            4 if "kv_lora_rank" in settings else 1 if "o_groups" in settings else 2
        )
    settings |= changes
    if kind == "deepseek_v41":
        vlm_reference.save(settings, folder, tokenizer, loudness)
        return Path(folder)
    if kind in SENSES:
        text = {**settings, "model_type": TEXT_TYPES.get(kind, f"{kind}_text")}
        settings = {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"], **SENSES[kind]}
        settings |= senses or {}
    if "audio_config" in settings:
        settings["audio_config"] = settings["audio_config"] | {"out_hidden_size": text["hidden_size"]}
    description = {"kind": kind, "class": class_name(kind), "settings": settings, "aligned": aligned}
    description |= {"dtype": dtype, "loudness": loudness}
    checkpoints.save(description | {"save": {"save_original_format": not stacked} | (save or {})}, folder)
    if predicts:
        add_prediction_layer(Path(folder), name)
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
    kind = read_config(folder)["model_type"]
    if kind == "deepseek_v41":
        return vlm_reference.reference_logits(folder, tokens)
    import torch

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
        name,
        folder,
        **{
            "vocab_size": 260,
            "tie_word_embeddings": False,
            "loudness": 12,
            "tokenizer": tokenizer,
            **options,
        },
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast"} | ({"eos_token": "<end>"} if ends else {})
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
