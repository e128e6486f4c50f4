"""Each family as llama.cpp's converter writes it, against the checkpoint that it came from."""

import pytest
import tiny
from gguf_files import convert, needs_llama_cpp_files
from support import UNEVEN_TENSOR_SPLIT, distance, logits, yoke_json

pytestmark = [pytest.mark.full, needs_llama_cpp_files]

TOKENS = tiny.TOKENS[:80]
# A file cannot hold some settings. These have the values that llama.cpp assumes, which the published models have.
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
    "phi3": {"hidden_size": 120},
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
}
every_family = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a case's folder, and its file."""
    folder = tmp_path_factory.mktemp("converted")
    pairs = {
        name: (tiny.text_model(folder / name, name, **options), folder / f"{name}.gguf")
        for name, options in CASES.items()
    }
    convert(list(pairs.values()))
    return pairs


@every_family
def test_logits_are_those_of_the_checkpoint(name, converted):
    folder, path = converted[name]
    expected = logits(folder, TOKENS, "--precise")
    for split in [], ["--ranks", 3, "--pipeline"], UNEVEN_TENSOR_SPLIT:
        assert distance(logits(path, TOKENS, "--precise", *split), expected) < 1e-3, split


@pytest.mark.parametrize("name", [name for name in CASES if "predicts" in CASES[name]])
def test_the_mtp_layer_drafts_the_same_tokens(name, converted):
    flags = [
        "-p",
        "Some words",
        "-m",
        300,
        "--temp",
        1,
        "--seed",
        1,
        "--precise",
        "--speculate",
        "mtp",
        "--always-guess",
        "--num-draft-tokens",
        2,
    ]
    theirs, ours = (yoke_json("generate", "--model", model, *flags) for model in converted[name])
    assert (ours["tokens"], ours["speculation"]) == (theirs["tokens"], theirs["speculation"])
    assert ours["speculation"]["accepted_tokens"]
