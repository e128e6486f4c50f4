"""A few layers of each large family, with random weights that transformers saves and llama.cpp converts.

All widths are those of transformers' default config, which are a published model's unless they stand here.
The vocabulary and the number of experts are cut, so that each model has one or two billion weights.
llama.cpp spares a prompt its last layer's MLP, which counts for more here than in a whole model.
"""

import json
import subprocess
from pathlib import Path

from shapes import Config

_CUT: Config = {"vocab_size": 16384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DSA: Config = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}
_DSA |= {"n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 0, "scoring_func": "sigmoid"}
_M3_INDEXER: Config = {"sparse_num_index_heads": 4, "sparse_index_dim": 128, "sparse_topk_blocks": 16}
_M3_INDEXER |= {"sparse_block_size": 128, "sparse_local_block": 1, "sparse_attention_freq": [0, 1]}
_HYBRID: Config = {"num_hidden_layers": 4}

FAMILY_SHAPES: dict[str, tuple[str, Config]] = {
    "GLM-5": ("glm_moe_dsa", _DSA),
    "DeepSeek-V3.2": ("deepseek_v32", _DSA),
    "GLM-5.3-Flash": (
        "glm5_next",
        _DSA
        | _HYBRID
        | {
            "first_k_dense_replace": 2,
            "mlp_layer_types": ["dense", "dense", "sparse", "sparse"],
            "mla_use_nope": True,
        }
        | {
            "linear_attn_config": {
                "num_heads": 64,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -5.0,
            }
        },
    ),
    "DeepSeek-V4-Flash": (
        "deepseek_v4",
        {"num_hidden_layers": 3, "n_routed_experts": 12, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
        | {"num_nextn_predict_layers": 0, "qk_rope_head_dim": 64, "compress_rope_theta": 160000},
    ),
    "gpt-oss": ("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 12}),
    "Gemma-3": ("gemma3_text", {"num_hidden_layers": 12}),
    "Gemma-4": ("gemma4_text", {"num_hidden_layers": 12, "vocab_size_per_layer_input": 16384}),
    "Qwen3.8-Flash-Next": (
        "qwen4_exp_text",
        _HYBRID
        | {"num_experts": 64, "ple_layer_ids": [2], "ngram_vocab_size_base": 20000, "indexer_n_heads": 4}
        | {
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        }
        | {"partial_rotary_factor": 0.25},
    ),
    "MiniMax-M3": (
        "minimax_m3_vl",
        {"num_hidden_layers": 2, "num_local_experts": 8, "mlp_layer_types": ["dense", "sparse"]}
        | {"layer_types": ["full_attention", "indexed_attention"], "partial_rotary_factor": 0.5}
        | {
            "sparse_attention_config": _M3_INDEXER,
            "moe_layer_freq": [0, 1],
            "n_shared_experts": 1,
            "scoring_func": "sigmoid",
        },
    ),
    "MiniMax-M2": (
        "minimax_m2",
        {
            "num_hidden_layers": 3,
            "num_local_experts": 24,
            "partial_rotary_factor": 0.5,
            "rotary_dim": 64,
            "scoring_func": "sigmoid",
        },
    ),
    "Qwen3-Next": ("qwen3_next", _HYBRID | {"num_experts": 64}),
    "GLM-4.5-Air": ("glm4_moe", _DSA | {"num_hidden_layers": 3, "head_dim": 128}),
    "Mixtral": ("mixtral", {"num_hidden_layers": 4, "num_local_experts": 3}),
    "Phi-3": ("phi3", {"num_hidden_layers": 8}),
    "Muse-Glimmer": ("muse_glimmer", {"num_hidden_layers": 4}),
}


def rewrite_for_converter(path: Path, kind: str) -> None:
    """llama.cpp takes DeepSeek V4 only with its FP4 experts, and one of M3's norms by another name."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {}
    for key, tensor in load_file(path).items():
        name = key.replace("index_k_norm", "indexer.k_norm")
        if kind == "deepseek_v4":
            name = (
                name.removeprefix("model.")
                .replace("embed_tokens", "embed")
                .replace("hc_head.hc_", "hc_head_")
            )
            name = name.replace("attn.norm", "attn.kv_norm")
        tensors[name] = tensor
        if ".ffn.experts." in name:
            rows, columns = tensor.shape
            tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            scales = torch.full((rows, columns // 32), 2.0**-7)
            tensors[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    save_file(tensors, path.with_suffix(".part"))
    path.with_suffix(".part").rename(path)


def write_checkpoint(name: str, folder: Path) -> None:
    import torch
    import transformers

    kind, settings = FAMILY_SHAPES[name]
    wrapped = kind in ("glm5_next", "minimax_m3_vl", "muse_glimmer")
    given = json.loads(json.dumps(_CUT | settings))
    given = (
        {"text_config": given, "vision_config": {"depth": 1, "num_hidden_layers": 1}} if wrapped else given
    )
    maker = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = maker.from_config(transformers.AutoConfig.for_model(kind, **given), dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    sample = torch.randn(1_000_003).mul(0.02)  # of a prime size, so that repeating it repeats no row soon
    for module in model.modules():
        if hasattr(module, "layer_multipliers"):  # the constants of an n-gram hash
            model._init_weights(module)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                values = sample.roll(len(key)).to(tensor.dtype).repeat(tensor.numel() // len(sample) + 1)
                tensor.copy_(values[: tensor.numel()].view(tensor.shape) + ("norm" in key))
            elif "tid2eid" in key:
                tensor.copy_(torch.arange(tensor.numel()).view(tensor.shape) % model.config.n_routed_experts)
    model.tie_weights()
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)  # llama.cpp wants the publishers' keys
    (folder / "config.json").write_text(json.dumps(config))
    if kind.startswith("gemma"):  # whose converter counts the tokens
        vocabulary = {"model": {"vocab": [""] * _CUT["vocab_size"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    if kind in ("deepseek_v4", "minimax_m3_vl"):
        rewrite_for_converter(folder / "model.safetensors", kind)


def convert(folder: Path, programs: Path, format_name: str, path: Path) -> None:
    """llama.cpp's `conversion` package and its `gguf` must be on the path. The model gets no tokenizer."""
    import conversion
    import gguf

    settings = conversion.ModelBase.load_hparams(folder, False)
    if "sparse_attention_config" in (folder / "config.json").read_text():  # which transformers would drop
        settings = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))

    def set_vocab(self: "conversion.ModelBase") -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(_CUT["vocab_size"])

    kind.set_vocab, kind.no_mtp = set_vocab, True
    floats = path.with_suffix(".bf16")
    kind(folder, gguf.LlamaFileType.MOSTLY_BF16, floats, hparams=settings).write()
    flags = ["--pure", "--allow-requantize", str(floats), str(path), format_name]
    subprocess.run([programs / "llama-quantize", *flags], check=True, capture_output=True)
    floats.unlink()
