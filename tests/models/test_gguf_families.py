"""Each family as llama.cpp's converter writes it, against the checkpoint that it came from."""

import json

import pytest
import tiny
from gguf_files import convert, dequantized, needs_llama_cpp_files, program
from published import deepseek_sizes, publish_deepseek
from support import UNEVEN_TENSOR_SPLIT, distance, logits, run, yoke_json

pytestmark = [pytest.mark.full, needs_llama_cpp_files]

TOKENS = tiny.TOKENS[:80]
SPLITS = [], ["--ranks", 3, "--pipeline"], UNEVEN_TENSOR_SPLIT
# A file cannot hold some settings. These have the published models' values, which llama.cpp assumes.
MSCALE = {"rope_parameters": tiny.YARN | {"mscale": 1.1, "mscale_all_dim": 1.1}}
CASES = {
    "llama": {},
    "llama_llama3": {},
    "llama_linear": {},
    "mixtral": {"sliding_window": None},
    "ministral3": {},
    "qwen2_yarn_old": {"use_sliding_window": False, "vocab_size": 264},
    "qwen3_yarn": {},
    "qwen3_moe": {"mlp_only_layers": []},
    "qwen3_next": {"predicts": True, "mlp_only_layers": []},
    "qwen3_5_text": {"predicts": True},
    "qwen3_5_moe_text": {"predicts": True, "vocab_size": 272},
    "phi3": {"head_dim": 128},
    "gemma3": {"query_pre_attn_scalar": 20, "num_hidden_layers": 7, "layer_types": None},
    "gemma4": {},
    "gemma4_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "minimax_m2": {"rotary_dim": 10},
    "glm4_moe": {"predicts": True},
    "deepseek_v3": MSCALE,
    "deepseek_v3_plain": MSCALE | {"rope_interleave": True},
    "deepseek_v32": MSCALE | {"predicts": True, "num_nextn_predict_layers": 1},
    "glm_moe_dsa": {"predicts": True, "num_nextn_predict_layers": 1},
    "muse_spark": {},
    "muse_glimmer": {},
    "minimax_m3": {"swiglu_limit": 7.0},
    "qwen4_exp": {"predicts": True, "ple_layer_ids": [3], "vocab_size": 272},
    "glm5_next": {"predicts": True, "num_nextn_predict_layers": 1, "linear_num_heads": 6},
    "deepseek_v4": deepseek_sizes("deepseek_v4") | {"predicts": True, "num_nextn_predict_layers": 1},
    "deepseek_v41": deepseek_sizes("deepseek_v41")
    | {"engram_num_embeddings": [630, 834], "num_hash_layers": 0},
}
# Where the converter wants the publisher's words, which transformers and mlx-vlm do not save.
SPARSE = {
    "sparse_num_index_heads": 2,
    "sparse_topk_blocks": 4,
    "sparse_block_size": 7,
    "sparse_local_block": 1,
}
STREAMS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
PUBLISHED = {
    "minimax_m3": lambda text: {
        "sparse_attention_config": SPARSE
        | {"sparse_index_dim": text["index_head_dim"], "sparse_attention_freq": [0, 1, 1]},
        "moe_layer_freq": [0, 1, 1],
        "n_shared_experts": 1,
        "rotary_dim": text["head_dim"] // 2,
    },
    "glm5_next": lambda text: {
        "linear_attn_config": {
            "num_heads": text["linear_num_heads"],
            "head_dim": text["linear_head_dim"],
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        },
        "mla_use_nope": True,
        "first_k_dense_replace": 1,
    },
    "deepseek_v41": lambda _: (
        STREAMS
        | {
            "n_shared_experts": 1,
            "routed_scaling_factor": 1.5,
            "norm_topk_prob": True,
            "engram_max_ngram_size": 4,
            "engram_pad_token_id": 2,
            "rope_theta": 10000.0,
        }
    ),
}
CLASSES = {"minimax_m3": "MiniMaxM3SparseForConditionalGeneration", "deepseek_v41": "DeepseekV41ForCausalLM"}
PREDICTING = [name for name in CASES if "predicts" in CASES[name]]
SEPARATE_MTP = ["qwen3_5_moe_text", "glm_moe_dsa", "deepseek_v4"]
FUSED = ["llama_llama3", "qwen3_5_text", "muse_spark"]
# The llama-quantize of `make ggml` is older than the converter, which writes these in Q8_0 instead.
NEWER = [
    "deepseek_v3_plain",
    "deepseek_v32",
    "glm5_next",
    "qwen4_exp",
    "minimax_m3",
    "muse_spark",
    "muse_glimmer",
]
every_family = pytest.mark.parametrize("name", CASES)


def checkpoint(folder, name, **options):
    folder = tiny.text_model(
        folder,
        name,
        **{"hidden_size": 768 if name.startswith(("llama", "phi", "gemma3", "muse")) else 256}
        | CASES[name]
        | options,
    )
    config = tiny.read_config(folder)
    text = config.get("text_config", config)
    text |= PUBLISHED[name](text) if name in PUBLISHED else {}
    tiny.edit_config(folder, **config | ({"architectures": [CLASSES[name]]} if name in CLASSES else {}))
    if name.startswith("deepseek_v4"):
        publish_deepseek(folder, fp8=name == "deepseek_v41")  # the converter rounds V4's to Q8_0
    if name == "deepseek_v41":
        text = tiny.read_config(folder)
        outer = {key: text[key] for key in ["model_type", "architectures", "quantization_config"]}
        (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a case's folder, and its file. All files share a folder, with the MTP layers of some."""
    root = tmp_path_factory.mktemp("converted")
    pairs = {name: (checkpoint(root / name, name), root / f"{name}-F32.gguf") for name in CASES}
    jobs = [
        (*pairs[name], *["--no-nextn"] * (name in SEPARATE_MTP), *["--fuse-qkv"] * (name in FUSED))
        for name in CASES
    ]
    jobs += [(pairs[name][0], root / f"{name}-Q8_0.gguf", "--outtype", "q8_0") for name in NEWER]
    convert(*jobs, *[(pairs[name][0], root / f"mtp-{name}-F32.gguf", "--mtp") for name in SEPARATE_MTP])
    return pairs


@every_family
def test_logits_are_those_of_the_checkpoint(name, converted):
    folder, path = converted[name]
    expected = logits(folder, TOKENS, "--precise")
    for split in SPLITS:
        assert distance(logits(path, TOKENS, "--precise", *split), expected) < 1e-3, split


@pytest.mark.parametrize("name", PREDICTING)
def test_the_mtp_layer_drafts_the_same_tokens(name, converted):
    flags = ["-p", "Some words", "-m", 150, "--temp", 1, "--seed", 1, "--precise"]
    flags += ["--speculate", "mtp", "--always-guess", "--num-draft-tokens", 2]
    theirs, ours = (yoke_json("generate", "--model", model, *flags) for model in converted[name])
    assert ours["tokens"] == theirs["tokens"]
    rounded = name == "deepseek_v4"  # its eh_proj is always Q8_0
    assert ours["speculation"] == pytest.approx(theirs["speculation"], rel=0.1 * rounded)
    assert ours["speculation"]["accepted_tokens"]


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("deepseek_v4")])
def test_quantized_files_give_the_logits_of_their_values(name, converted, tmp_path):
    """DeepSeek V4's files are always in MXFP4."""
    floats = converted[name][1]
    path = floats.with_name(f"{name}-Q8_0.gguf") if name in NEWER else tmp_path / "quantized.gguf"
    if name not in NEWER:
        run(program("llama-quantize"), floats, path, "Q4_K_M")
    assert path.stat().st_size < 0.7 * floats.stat().st_size
    expected = logits(dequantized(path, tmp_path / "floats.gguf"), TOKENS, "--precise")
    for split in [], UNEVEN_TENSOR_SPLIT:
        assert distance(logits(path, TOKENS, "--precise", *split), expected) < 1e-3, split
