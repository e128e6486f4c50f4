"""Adapters that mlx-lm and PEFT wrote, against what those compute with them."""

import functools
import json
import shutil
import tempfile

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
from hosts import launch_hiding
from mlx_reference import TOKENS
from safetensors.numpy import load_file, save_file
from serving import serving
from support import UNEVEN_TENSOR_SPLIT, assert_same, distance, logits, yoke, yoke_json

FAMILIES = ["llama_llama3", "qwen3_moe", "mistral3", "qwen3_5_moe", "muse_spark", "deepseek_v3"]
TENSOR = ["--split", "tensor", "--ranks", 2]


def write_mlx_adapter(source, folder, layers=-1, rank=4):
    """Gives the logits with it, as the next does."""
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_unflatten
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, config = mlx.load(source)
    settings = {"rank": rank, "scale": 3.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, layers, settings)
    factors = {
        name: mx.array(0.3 * tiny.random_values(name, data.shape), mx.float32)
        for name, data in tree_flatten(model.trainable_parameters())
    }
    model.update(tree_unflatten(list(factors.items())))
    mx.save_safetensors(str(folder / "adapters.safetensors"), factors)
    described = {"fine_tune_type": "lora", "num_layers": layers, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(described))
    with tempfile.TemporaryDirectory() as fused:
        return mlx.adapted_logits(model, config, fused)


def write_peft_adapter(source, folder, **settings):
    import peft
    import torch

    kind = tiny.read_config(source)["model_type"]
    model = tiny.model_class(kind).from_pretrained(
        source, dtype=torch.float32, experts_implementation="eager"
    )
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if not name.endswith(("kv_b_proj", "lm_head"))]
    if kind in ["qwen3_moe", "deepseek_v3"]:  # PEFT would take the names of an MLP's for those of the experts
        targets = [name for name in targets if "mlp" not in name]
    settings = {"r": 4, "lora_alpha": 10, "target_modules": "|".join(targets)} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, data in model.named_parameters():
            if "lora_" in name:
                data.copy_(0.3 * torch.from_numpy(tiny.random_values(name, data.shape)))
        model.save_pretrained(folder)
        return model.eval()(input_ids=torch.tensor([TOKENS])).logits[0].numpy()


@pytest.fixture(scope="module")
def adapted(tiny_model, tmp_path_factory):
    """Gives a model, an adapter of it, and the trainer's logits."""

    @functools.cache
    def adapted(name, trainer="mlx"):
        model, folder = mlx.published(tiny_model, name), tmp_path_factory.mktemp("adapter")
        return model, folder, (write_peft_adapter if trainer == "peft" else write_mlx_adapter)(model, folder)

    return adapted


def with_adapter(model, adapter, *flags, **options):
    return logits(model, TOKENS, "--precise", "--adapter-path", adapter, *flags, **options)


def fuse(model, adapter, folder, *flags):
    yoke("fuse", "--model", model, "--adapter-path", adapter, "--save-path", folder, *flags)
    return folder


@pytest.mark.parametrize("trainer", ["mlx", "peft"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.full
def test_every_family_alone_split_and_fused(adapted, tmp_path, name, trainer):
    model, adapter, expected = adapted(name, trainer)
    alone = with_adapter(model, adapter)
    assert distance(alone, expected) < 1e-3 < 0.1 < distance(logits(model, TOKENS, "--precise"), expected)
    assert_same(with_adapter(model, adapter, "--ranks", 2, "--pipeline"), alone)
    for split in [[*UNEVEN_TENSOR_SPLIT, "--experts", "sliced"], [*TENSOR, "--experts", "whole"]]:
        assert distance(with_adapter(model, adapter, *split), expected) < 1e-3
    assert distance(mlx.reference_logits(fuse(model, adapter, tmp_path / "fused")), expected) < 1e-3


@pytest.mark.parametrize("name", mlx.LATER_FAMILIES)
@pytest.mark.full
def test_mlx_lms_adapters_of_the_later_families(tmp_path, name):
    source, model = (
        tiny.make(name, tmp_path / "source", aligned=True, **mlx.LATER_FAMILIES[name]),
        tmp_path / "mlx",
    )
    yoke("convert", "--model", source, "--mlx-path", model)
    expected = write_mlx_adapter(model, tmp_path)
    assert distance(logits(model, TOKENS, "--precise"), expected) > 0.1
    for split in [], TENSOR:
        assert distance(with_adapter(model, tmp_path, *split), expected) < 1e-3
    assert distance(logits(fuse(model, tmp_path, tmp_path / "fused"), TOKENS, "--precise"), expected) < 1e-3


@pytest.mark.parametrize("experts", ["whole", "sliced"])
@pytest.mark.parametrize("name", FAMILIES)
def test_it_adds_no_exchange_and_no_cache_to_a_tensor_split(adapted, name, experts):
    model, adapter, _ = adapted(name)
    command = [
        "plan",
        "--model",
        model,
        "--machines",
        "3xstrix-halo",
        "--split",
        "tensor",
        "--shares",
        "3,2,2",
    ]
    command += ["--experts", experts, "--quantize", "nvfp4", "--context", 100]
    plain, ours = (yoke_json(*command, *flags)["ranks"] for flags in [[], ["--adapter-path", adapter]])
    for before, after in zip(plain, ours, strict=True):
        assert 0 < after["synchronisations"] <= before["synchronisations"]
        assert after["cache_bytes"] == before["cache_bytes"]
        assert after["weights_bytes"] > before["weights_bytes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 70}},
        {"target_modules": ["v_proj", "lm_head"], "r": 1, "init_lora_weights": "gaussian"},
    ],
)
@pytest.mark.full
def test_pefts_settings(tiny_model, tmp_path, settings):
    model = tiny_model("llama_llama3")
    expected = write_peft_adapter(model, tmp_path, **settings)
    assert distance(with_adapter(model, tmp_path), expected) < 1e-3
    assert distance(with_adapter(model, tmp_path, *UNEVEN_TENSOR_SPLIT), expected) < 1e-3


def test_some_layers_of_a_quantised_model_and_a_large_rank(tiny_model, tmp_path):
    model = mlx.convert(tiny_model("qwen3_moe", aligned=True), tmp_path / "model", bits=8, group_size=32)
    expected = write_mlx_adapter(model, tmp_path, layers=2, rank=70)
    assert distance(with_adapter(model, tmp_path), expected) < 1e-3
    floats, again = (
        fuse(model, tmp_path, tmp_path / "floats", "-d"),
        fuse(model, tmp_path, tmp_path / "again", "-q", "--q-bits", 8, "--q-group-size", 32),
    )
    assert distance(logits(floats, TOKENS, "--precise"), expected) < 1e-3
    assert tiny.read_config(again)["quantization"]["bits"] == 8
    yoke(
        "convert",
        "--hf-path",
        floats,
        "--mlx-path",
        tmp_path / "rounded",
        "-q",
        "--q-bits",
        8,
        "--q-group-size",
        32,
    )
    rounded, found = (load_file(folder / "model.safetensors") for folder in [tmp_path / "rounded", again])
    adapted = [name for name in found if "layers.2." in name and "_proj" in name]
    assert adapted and all(np.array_equal(found[name], rounded[name]) for name in adapted)
    untouched = {
        name: data for name, data in load_file(model / "model.safetensors").items() if "layers.0." in name
    }
    assert all(np.array_equal(found[name], data) for name, data in untouched.items() if "_proj" in name)


@pytest.mark.parametrize("bits", [4, 16])
def test_fusing_does_not_round_a_small_adapter_away(tiny_model, tmp_path, bits):
    model = tiny_model("llama_llama3", aligned=True, dtype="bfloat16")
    if bits < 16:
        model = mlx.convert(model, tmp_path / "model", bits=bits, group_size=32)
    write_mlx_adapter(tiny_model("llama_llama3", aligned=True), tmp_path)
    factors = load_file(tmp_path / "adapters.safetensors")
    save_file({name: data / 100 for name, data in factors.items()}, tmp_path / "adapters.safetensors")
    expected, fused = with_adapter(model, tmp_path), fuse(model, tmp_path, tmp_path / "fused")
    effect = distance(expected, logits(model, TOKENS, "--precise"))
    assert distance(logits(fused, TOKENS, "--precise"), expected) < effect / 20
    assert distance(mlx.reference_logits(fused), expected) < effect / 20


def test_the_gpu_path(adapted, gpu):
    model, adapter, expected = adapted("qwen3_moe")
    assert distance(with_adapter(model, adapter, "--device", gpu, *TENSOR), expected) < 2e-3


def test_only_the_first_machine_needs_it_and_a_change_reaches_the_others(adapted, tmp_path):
    model, original, _ = adapted("qwen3_moe")
    adapter = shutil.copytree(original, tmp_path / "adapter")

    def apart(*words):
        return yoke(*launch_hiding(adapter, 3), *words, env={"YOKE_CACHE": str(tmp_path / "cache")})

    seen = []
    for split in ["tensor", "tensor", "pipeline"]:
        flags = ["--split", split, "--shares", "1,1,1", "--quantize", "nvfp4"]
        seen.append(with_adapter(model, adapter, *flags, program=apart))
        assert_same(seen[-1], with_adapter(model, adapter, *flags, "--ranks", 3))
        factors = load_file(adapter / "adapters.safetensors")
        save_file({name: data / 2 for name, data in factors.items()}, adapter / "adapters.safetensors")
    assert distance(seen[0], seen[1]) > 0.1 and any((tmp_path / "cache").rglob("*"))


@pytest.mark.full
def test_replies_saved_prompts_and_guesses_have_it(tiny_model, tmp_path):
    model = tiny_model("deepseek_v3", text=True, predicts=True)
    adapter, other = tmp_path / "adapter", tmp_path / "other"
    write_peft_adapter(model, adapter, target_modules=["o_proj", "lm_head"])
    write_peft_adapter(model, other, target_modules=["o_proj", "lm_head"], lora_alpha=11)
    question = ["--ignore-chat-template", "-p", "Some words", "-m", 20, "--precise"]
    expected = yoke_json("generate", "--model", fuse(model, adapter, tmp_path / "fused"), *question)
    command = ["generate", "--model", model, *question]
    assert yoke_json(*command)["tokens"] != expected["tokens"]
    for guesser in [["--speculate", "mtp"], ["--speculate", "draft", "--draft-model", model]]:
        reply = yoke_json(*command, "--adapter-path", adapter, *guesser, "--always-guess")
        assert reply["tokens"] == expected["tokens"]
    with serving(model, "--adapter-path", adapter, "--precise", *TENSOR) as server:
        served = server.json("/v1/completions", {"prompt": "Some words", "max_tokens": 20})
        assert served["choices"][0]["text"] == expected["text"]

    saved = ["--prompt-cache-file", tmp_path / "saved"]
    yoke(
        "cache_prompt",
        "--model",
        model,
        "--prompt",
        "Earlier",
        "--precise",
        "--adapter-path",
        adapter,
        *saved,
    )
    assert yoke_json(*command, *saved, "--adapter-path", adapter)["cached_tokens"] > 0
    assert "was saved with --adapter-path" in yoke(*command, *saved, status=1).stderr
    assert "the weights differ" in yoke(*command, *saved, "--adapter-path", other, status=1).stderr


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("trainer", "config", "tensors", "words"),
    [
        ("mlx", {"fine_tune_type": "dora"}, {}, "fine_tune_type dora is not supported"),
        ("mlx", {"lora_parameters": {"alpha": 8}}, {}, "in lora_parameters: scale must be a number"),
        ("mlx", {}, {f"{Q}.lora_b": None}, "tensor layers.0.self_attn.q_proj.lora_b is missing"),
        ("mlx", {}, {f"{Q}.lora_a": np.ones((3, 4), np.float32)}, "the adapter does not fit the model"),
        ("mlx", {}, {f"{Q}.lora_a": np.ones((128, 0), np.float32)}, "the adapter does not fit the model"),
        ("mlx", {}, {f"{Q}.lora_a": np.ones((128, 4), np.uint32)}, "lora_a does not hold floats"),
        (
            "mlx",
            {},
            {"model.embed_tokens.lora_a": np.ones(1, np.float32)},
            "embed_tokens.lora_a has no place",
        ),
        ("peft", {"use_dora": True}, {}, "use_dora is not supported"),
        ("peft", {"later_config": {"a": 1}}, {}, "later_config is not supported"),
        ("peft", {"peft_type": "IA3"}, {}, "peft_type IA3 is not supported"),
        ("peft", {"init_lora_weights": "pissa"}, {}, "init_lora_weights pissa is not supported"),
    ],
)
@pytest.mark.full
def test_what_cannot_be_used_is_named(adapted, tmp_path, trainer, config, tensors, words):
    model, original, _ = adapted("llama_llama3", trainer)
    adapter = shutil.copytree(original, tmp_path / "adapter")
    path, (file,) = adapter / "adapter_config.json", adapter.glob("*.safetensors")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file({name: data for name, data in (load_file(file) | tensors).items() if data is not None}, file)
    for command in [["benchmark"], ["fuse", "--save-path", tmp_path / "fused"]]:
        assert words in yoke(*command, "--model", model, "--adapter-path", adapter, status=1).stderr
    assert list(tmp_path.iterdir()) == [adapter]


def test_a_missing_folder_or_file_is_named(adapted, tmp_path):
    model, original, _ = adapted("llama_llama3")

    def refusal(folder):
        return yoke("benchmark", "--model", model, "--adapter-path", folder, status=1).stderr

    assert "nowhere is no folder" in refusal(tmp_path / "nowhere")
    assert "adapter_config.json" in refusal(tmp_path)
    shutil.copy(original / "adapter_config.json", tmp_path)
    assert "adapters.safetensors" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["llama_llama3", "qwen3_5_moe", "muse_spark", "deepseek_v3"])
def test_a_full_fine_tune_of_mlx_lm(tiny_model, tmp_path, name):
    import mlx.core as mx
    from mlx.utils import tree_flatten

    source = mlx.convert(mlx.published(tiny_model, name), tmp_path / "model")
    model, config = mlx.load(source)
    changed = {
        key: data * mx.array(1 + 0.3 * tiny.random_values(key, data.shape), mx.float32)
        for key, data in tree_flatten(model.parameters())
        if ".layers.2." in key and "vision" not in key
    }
    model.load_weights(list(changed.items()), strict=False)
    mx.save_safetensors(str(tmp_path / "adapters.safetensors"), changed)
    (tmp_path / "adapter_config.json").write_text('{"fine_tune_type": "full"}')
    whole = mlx.save(model, config, tmp_path / "whole")
    for flags in [[], ["--quantize", "nvfp4", *TENSOR, "--shares", "1,1"]]:
        assert_same(with_adapter(source, tmp_path, *flags), logits(whole, TOKENS, "--precise", *flags))
