"""The sizes of some published models, as much of a config.json as random weights need."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_QWEN3: Config = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}

SHAPES: dict[str, Config] = {
    "Qwen3-0.6B": _QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072},
    "Qwen3-1.7B": _QWEN3 | {"hidden_size": 2048, "intermediate_size": 6144},
    # A quarter of its layers, so that both programs' weights fit in 16 GB.
    "Qwen3-30B-A3B, 12 layers": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": True,
    },
}

# Too large to run here, and only planned.
LARGE_SHAPES: dict[str, Config] = {
    "Qwen3.8-27B": SHAPES["Qwen3.5-0.8B"]
    | {
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "tie_word_embeddings": False,
    },
    "Mistral-Medium-3.5": {
        "model_type": "ministral3",
        "num_hidden_layers": 88,
        "hidden_size": 12288,
        "intermediate_size": 28672,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 131072,
        "max_position_embeddings": 262144,
        "sliding_window": None,
        "rope_theta": 1000000,
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "fp8"},
    },
    "Muse-Spark-Open": {
        "model_type": "muse_spark_text",
        "num_hidden_layers": 62,
        "hidden_size": 8192,
        "num_attention_heads": 128,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_hidden_size": 4096,
        "moe_intermediate_size": 4096,
        "sliding_window": 2048,
        "layer_types": ["full_attention" if i % 4 == 1 else "sliding_attention" for i in range(62)],
        "vocab_size": 202048,
        "max_position_embeddings": 1048576,
        "tie_word_embeddings": False,
    },
}

# Its publisher's NVFP4 covers only the experts, and not those of the first and last layers.
MUSE_NVFP4 = ["--quantize-except", "layers.0.,layers.61.,experts.*_proj=nvfp4"]


def write_config(name: str, parent: Path) -> Path:
    """Makes a folder that --random-weights can run."""
    folder = parent / name.split(",", maxsplit=1)[0]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps((SHAPES | LARGE_SHAPES)[name] | {"dtype": "bfloat16"}))
    return folder
