"""Writes random weights in one of the shapes as a GGUF file, with every matrix but routers in one format."""

import functools
import math
import re
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
from shapes import Config

Tensors = dict[str, tuple[int, ...]]

ARCHITECTURES = {"qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= {"ministral3": "llama", "muse_spark_text": "muse-spark"}
KEPT_IN_F32 = ("ffn_gate_inp", "ssm_conv1d")
BIASES = ("ssm_dt", "exp_probs_b")
SAMPLE_BLOCKS = 100_003  # a prime, so that repeating the sample repeats no row soon


def attention(config: Config, gated: bool) -> Tensors:
    hidden, width = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    tensors: Tensors = {"attn_q": (queries * (1 + gated), hidden), "attn_output": (hidden, queries)}
    tensors |= {"attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    norms: Tensors = {"attn_q_norm": (width,), "attn_k_norm": (width,)}
    return tensors if config["model_type"] == "ministral3" else tensors | norms


def delta_net(config: Config) -> Tensors:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    tensors: Tensors = {
        "attn_qkv": (mixed, hidden),
        "attn_gate": (values, hidden),
        "ssm_out": (hidden, values),
    }
    tensors |= {
        "ssm_alpha": (heads, hidden),
        "ssm_beta": (heads, hidden),
        "ssm_a": (heads,),
        "ssm_dt": (heads,),
    }
    return tensors | {"ssm_conv1d": (mixed, config["linear_conv_kernel_dim"]), "ssm_norm": (values // heads,)}


def muse_layer(config: Config) -> Tensors:
    """All but the attention and the norms that other families have too."""
    hidden, latent, experts = config["hidden_size"], config["moe_hidden_size"], config["num_local_experts"]
    up = (experts, config["moe_intermediate_size"], latent)
    tensors: Tensors = {"ffn_gate_exps": up, "ffn_up_exps": up, "ffn_down_exps": (experts, latent, up[1])}
    tensors |= {"ffn_gate_inp": (experts, hidden), "exp_probs_b": (experts,), "post_ffw_norm": (hidden,)}
    tensors |= {"ffn_latent_down": (latent, hidden), "ffn_latent_up": (hidden, latent)}
    tensors |= {"ffn_pre_exp_norm": (latent,), "ffn_post_exp_norm": (latent,)}
    tensors |= {f"{block}_resid_{term}": (hidden,) for block in ("attn", "ffn") for term in ("alpha", "beta")}
    return tensors | {"attn_gate": (config["num_attention_heads"] * config["head_dim"], hidden)}


def feed_forward(config: Config) -> Tensors:
    if config["model_type"] == "muse_spark_text":
        return muse_layer(config)
    hidden, experts = config["hidden_size"], config.get("num_experts")
    if not experts:
        up = (config["intermediate_size"], hidden)
        return {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}
    up = (config["moe_intermediate_size"], hidden)
    stacks = {"ffn_gate_exps": up, "ffn_up_exps": up, "ffn_down_exps": up[::-1]}
    return {"ffn_gate_inp": (experts, hidden)} | {name: (experts, *shape) for name, shape in stacks.items()}


def list_tensors(config: Config) -> Tensors:
    hidden, interval = config["hidden_size"], config.get("full_attention_interval", 1)
    tensors: Tensors = {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        tensors["output"] = tensors["token_embd"]
    for layer in range(config["num_hidden_layers"]):
        own = delta_net(config) if (layer + 1) % interval else attention(config, interval > 1)
        own |= {"attn_norm": (hidden,), "post_attention_norm" if interval > 1 else "ffn_norm": (hidden,)}
        tensors |= {f"blk.{layer}.{name}": shape for name, shape in (own | feed_forward(config)).items()}
    return tensors


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Made up, since llama-server needs a text for every token."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"w{number}" for number in range(len(tokens), size)])


def describe_muse(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_moe_latent_size(config["moe_hidden_size"])
    writer.add_expert_weights_scale(1.0)
    writer.add_expert_weights_norm(True)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    writer.add_rope_freq_base_swa(10000.0)
    writer.add_float32(f"{writer.arch}.post_norm_epsilon", 1e-6)
    writer.add_logit_scale(1.0)
    writer.add_final_logit_softcapping(20.0)


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("intermediate_size", 0))
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(config["vocab_size"])
    add_vocabulary(writer, config["vocab_size"])
    if config["model_type"] == "muse_spark_text":
        describe_muse(writer, config)
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if "full_attention_interval" in config:
        writer.add_full_attention_interval(config["full_attention_interval"])
        writer.add_rope_dimension_count(config["head_dim"] // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


@functools.cache
def sample_blocks(kind: gguf.GGMLQuantizationType) -> npt.NDArray[np.uint8]:
    random = np.random.default_rng(0)
    if kind.name == "NVFP4":  # gguf only reads it: four scales, and then 64 codes
        sample = random.integers(256, size=(SAMPLE_BLOCKS, 36), dtype=np.uint8)
        sample[:, :4] = 4
    else:
        sample = gguf.quantize(random.standard_normal((SAMPLE_BLOCKS, 32), np.float32) * 0.02, kind)
    return sample.ravel()


def write_gguf(config: Config, format_name: str, path: Path, quantized: str = "") -> None:
    """The matrices whose names do not match the regular expression `quantized` are BF16."""
    random = np.random.default_rng(0)
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, ARCHITECTURES[config["model_type"]])
    describe(writer, config)
    for stem, shape in list_tensors(config).items():
        name = stem + ("" if stem.endswith("ssm_a") else ".bias" if stem.endswith(BIASES) else ".weight")
        if len(shape) == 1:
            writer.add_tensor(name, np.full(shape, 1 if "norm" in stem else -0.1, np.float32))
        elif stem.endswith(KEPT_IN_F32):
            writer.add_tensor(name, random.standard_normal(shape, np.float32) * 0.02)
        else:
            kind = gguf.GGMLQuantizationType[format_name if re.search(quantized, stem) else "BF16"]
            sample, stored = sample_blocks(kind), gguf.quant_shape_to_byte_shape(shape, kind)
            start = int(random.integers(SAMPLE_BLOCKS)) * (len(sample) // SAMPLE_BLOCKS)
            data: npt.NDArray[np.uint8] = np.resize(np.roll(sample, start), math.prod(stored))
            writer.add_tensor(name, data.reshape(stored), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)
