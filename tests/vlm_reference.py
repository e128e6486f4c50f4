"""mlx-vlm as the writer and the reference of DeepSeek V4.1, which transformers lacks."""

import json
from pathlib import Path

import numpy as np
from checkpoints import random_values

# Some of these differ only in case, accents, width or white space, and so are one token to the engram.
WORDS = [
    "a",
    "A",
    " a",
    "á",
    "ａ",
    "a\n",
    " ",
    "\n\n",
    "\t ",
    "\u00a0",
    "\u2028",
    "\u0301",
    "\u0300",
    "ﬁ",
    "FI",
    "a  b",
]
WORDS += ["a\tB", "İ", "i", "Σ", "σ", "ς", "कि", "क", "한", "\0", " \u0301 "]


# mlx-vlm knows only the published strides, and quantises in groups of 32.
RATIOS = [0, 4, 128, 4]
V4 = {"compress_rates": None, "intermediate_size": 128, "o_groups": 2, "o_lora_rank": 128, "head_dim": 128}
V4 |= {"index_head_dim": 128, "index_n_heads": 24}


def word_tokenizer(size):
    """Byte-level, as DeepSeek's is: those words, and then single bytes of which half are no text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [splitter.pre_tokenize_str(word)[0][0] for word in WORDS]
    tokens = list(dict.fromkeys(spelled + sorted(splitter.alphabet())[::5]))[:size]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return tokenizer


def language_model(folder):
    from mlx_vlm.models.deepseek_v41 import config, language
    from tokenizers import Tokenizer

    settings = config.ModelConfig.from_dict(json.loads((folder / "config.json").read_text()))
    return language.LanguageModel(settings, Tokenizer.from_file(str(folder / "tokenizer.json")))


def save(settings, folder, tokenizer=None, loudness=1):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_vlm.models.deepseek_v41.engram import build_compressed_token_map

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizer or word_tokenizer(settings["vocab_size"])
    tokenizer.save(str(folder / "tokenizer.json"))
    folded = {"engram_compressed_vocab_size": build_compressed_token_map(tokenizer)[1]}
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v41", **settings, **folded}))
    weights = {
        f"language_model.{name}": mx.array(random_values(name, tensor.shape), mx.float32)
        for name, tensor in tree_flatten(language_model(folder).parameters())
    }
    weights["language_model.embed_tokens.weight"] *= loudness
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})


def reference_logits(folder, tokens):
    """With its switch for rounding activations to FP8 and FP4 off, since yoke does not round so."""
    import mlx.core as mx
    from mlx_vlm.models.deepseek_v41 import fakequant

    fakequant.DISABLE = True
    model = language_model(Path(folder))
    weights = mx.load(str(Path(folder) / "model.safetensors"))
    model.load_weights([(name.removeprefix("language_model."), tensor) for name, tensor in weights.items()])
    return np.array(model(mx.array([tokens])).logits[0])


def load(folder, strict=True):
    """Any family's whole model."""
    from mlx_vlm import utils

    return utils.load_model(Path(folder), strict=strict)


def logits_of(model, tokens):
    """With all floats in F32."""
    import mlx.core as mx
    from mlx_vlm.models.deepseek_v41 import fakequant

    fakequant.DISABLE = True
    model.set_dtype(mx.float32, lambda dtype: dtype in (mx.bfloat16, mx.float16))
    language = model.language_model
    return np.array(language(mx.array([tokens]), cache=language.make_cache()).logits[0].astype(mx.float32))


def published_config(folder):
    """transformers saves DeepSeek V4's settings under names that mlx-vlm does not know."""
    if json.loads((folder / "config.json").read_text())["model_type"] != "deepseek_v4":
        return {}
    rope = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    return {
        "compress_ratios": RATIOS,
        "num_hash_layers": 3,
        "rope_scaling": rope,
        "qk_rope_head_dim": 64,
        "moe_intermediate_size": 128,
        "rope_parameters": ...,
    }


def published_name(name):
    """transformers also saves a few of its tensors under other names than DeepSeek does."""
    for saved, own in {
        "embed_tokens": "embed",
        "hc_head.hc_": "hc_head_",
        "attn.norm": "attn.kv_norm",
    }.items():
        name = name.replace(saved, own)
    return name
