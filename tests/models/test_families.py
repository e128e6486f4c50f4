"""Every family against transformers. scripts/make_expected_logits.py makes the expected logits."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from support import distance, logits, yoke

EXPECTED = load_file(Path(__file__).with_name("expected_logits.safetensors"))
WAYS = {"whole": [], "token_by_token": ["--prefill-step-size", 1], "three_ranks": ["--ranks", 3]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", tiny.CASES)
def test_precise_logits_are_those_of_transformers(tiny_model, name, way):
    assert distance(logits(tiny_model(name), tiny.TOKENS, "--precise", *WAYS[way]), EXPECTED[name]) < 1e-3


@pytest.mark.parametrize("name", tiny.CASES)
@pytest.mark.full
def test_the_expected_logits_are_what_transformers_gives_today(tiny_model, name):
    assert EXPECTED[name].std() > 0.1
    assert distance(tiny.reference_logits(tiny_model(name), dtype="float64"), EXPECTED[name]) < 1e-4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.full
def test_half_precision_in_several_files(tmp_path, dtype):
    folder = tiny.make("qwen3_yarn", tmp_path, dtype=dtype, save={"max_shard_size": "50KB"})
    assert len(list(folder.glob("*.safetensors"))) > 3
    expected = tiny.reference_logits(folder)
    assert distance(logits(folder, tiny.TOKENS, "--precise"), expected) < 1e-3
    assert distance(logits(folder, tiny.TOKENS), expected) < 2e-2  # the cache is in F16


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "mistral3"])
def test_the_names_that_transformers_uses_in_memory(tmp_path, name):
    folder = tiny.make(name, tmp_path, save={"save_original_format": False})
    assert distance(logits(folder, tiny.TOKENS, "--precise"), EXPECTED[name]) < 1e-3


def test_muse_without_its_wrapper(tiny_copy):
    folder = tiny_copy("muse_spark")
    (folder / "config.json").write_text(json.dumps(tiny.read_config(folder)["text_config"]))
    tensors = load_file(folder / "model.safetensors").items()
    text = {key.replace("language_model.", ""): value for key, value in tensors if "_tower" not in key}
    save_file(text, folder / "model.safetensors")
    assert distance(logits(folder, tiny.TOKENS, "--precise"), EXPECTED["muse_spark"]) < 1e-3


def test_kimi_is_deepseek_with_or_without_a_wrapper(tiny_copy):
    folder = tiny_copy("deepseek_v3")
    tiny.edit_config(folder, model_type="kimi_k2")
    assert distance(logits(folder, tiny.TOKENS, "--precise"), EXPECTED["deepseek_v3"]) < 1e-3

    text = tiny.read_config(folder)
    tiny.edit_config(folder, **dict.fromkeys(text, ...) | {"model_type": "kimi_k25", "text_config": text})
    tensors = {
        f"language_model.{key}": value for key, value in load_file(folder / "model.safetensors").items()
    }
    tensors |= dict.fromkeys(["vision_tower.norm.weight", "mm_projector.proj.weight"], np.ones(3, np.float32))
    save_file(tensors, folder / "model.safetensors")
    assert distance(logits(folder, tiny.TOKENS, "--precise"), EXPECTED["deepseek_v3"]) < 1e-3


@pytest.mark.parametrize(
    ("name", "extra"), [("qwen3_5", "mtp.fc.weight"), ("deepseek_v3", "model.layers.3.eh_proj.weight")]
)
def test_prediction_layers_are_left_out(tiny_copy, name, extra):
    folder = tiny_copy(name)
    tiny.edit_config(folder, num_nextn_predict_layers=1)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {extra: np.ones((2, 2), np.float32)}, path)
    assert distance(logits(folder, tiny.TOKENS, "--precise"), EXPECTED[name]) < 1e-3


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.full
def test_a_stored_head_in_a_tied_model(tiny_copy, factor):
    folder = tiny_copy("llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert distance(logits(folder, tiny.TOKENS, "--precise"), tiny.reference_logits(folder)) < 1e-3


@pytest.mark.parametrize(("all_dim", "beta", "warned"), [(1, 0, True), (0, 0, False), (1, 0.1, False)])
@pytest.mark.full
def test_mistral_mediums_first_upload_is_warned_about(tiny_copy, all_dim, beta, warned):
    folder = tiny_copy("ministral3")
    rope = tiny.read_config(folder)["rope_parameters"] | {
        "mscale_all_dim": all_dim,
        "llama_4_scaling_beta": beta,
    }
    tiny.edit_config(folder, rope_parameters=rope)
    assert ("mscale_all_dim" in yoke("benchmark", "--model", folder, "-p1", "-g1", "-n1").stderr) == warned
    assert distance(logits(folder, tiny.TOKENS, "--precise"), tiny.reference_logits(folder)) < 1e-3
