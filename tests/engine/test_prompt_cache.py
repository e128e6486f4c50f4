"""A saved prompt cache gives what the prompt itself does, wherever it is loaded, or is refused."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import UNEVEN_TENSOR_SPLIT, YOKE, run, yoke, yoke_json

# Over two pages and every window, and a byte is a token.
DOCUMENT = "".join(map(chr, np.random.RandomState(1).randint(32, 127, 170))) + " \n"
QUESTION = " Why?"
TENSOR = ["--split", "tensor"]
# With 2 key heads, 3 ranks cut through a group of heads, and 4 ranks repeat keys.
SPLITS = [
    ["--ranks", 3],
    UNEVEN_TENSOR_SPLIT,
    [*TENSOR, "--ranks", 4, "--experts", "sliced"],
    [*TENSOR, "--ranks", 6, "--stages", 3, "--experts", "whole"],
]
FAMILIES = ["llama", "mistral_old", "qwen3_5_moe", "muse_spark", "deepseek_v3"]


def save(model, path, *flags, prompt=DOCUMENT, **options):
    flags = "--model", model, "--prompt", "-", "--prompt-cache-file", path, *flags
    return yoke("cache_prompt", *flags, stdin=prompt, **options)


def answer(model, prompt, *flags):
    return yoke_json("generate", "--model", model, "--prompt", prompt, "-m", 24, *flags)


def assert_continues(model, path, expected, *flags, question=QUESTION):
    reply = answer(model, question, "--prompt-cache-file", path, *flags)
    assert (reply["tokens"], reply["prompt_tokens"]) == (expected["tokens"], expected["prompt_tokens"])
    assert reply["cached_tokens"] == len(load_file(path)["tokens"]) > 0


def refusal(model, path, *flags):
    done = yoke("generate", "--model", model, "--prompt-cache-file", path, *flags, status=1)
    assert done.stdout == "" and str(path) in done.stderr
    return done.stderr


def rewrite(path, tensors=None, **changes):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(tensors or load_file(path), path, metadata | changes)


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "caches").mkdir()
    return tmp_path / "caches" / "prompt.safetensors"


@pytest.mark.parametrize("name", FAMILIES)
def test_one_rank_and_a_pipeline_save_the_same_bytes(tiny_model, path, name):
    model = tiny_model(name, text=True)
    save(model, path)
    alone = path.read_bytes()
    save(model, path, "--ranks", 3, "--prefill-step-size", 7)
    assert path.read_bytes() == alone
    expected = answer(model, DOCUMENT + QUESTION)
    assert_continues(model, path, expected)
    assert_continues(model, path, expected, "--ranks", 2)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_split_saves_and_loads_the_cache_of_one_rank(tiny_model, path, name):
    model = tiny_model(name, text=True)
    expected = answer(model, DOCUMENT + QUESTION, "--precise")
    save(model, path, "--precise")
    alone = {key: value for key, value in load_file(path).items() if value.ndim == 3}
    assert len(alone) >= 3
    for saving, loading in zip(SPLITS, SPLITS[1:] + SPLITS[:1], strict=True):
        save(model, path, "--precise", *saving)
        saved = load_file(path)
        for key, records in alone.items():
            assert abs(saved[key].view(np.float32) - records.view(np.float32)).max() < 1e-3, (key, saving)
        assert_continues(model, path, expected, "--precise", *loading)


def test_a_cache_of_several_blocks(tiny_model, path):
    """A token has 8 KiB in each layer, so a block has 512."""
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 256}
    model = tiny_model("qwen2_yarn_old", text=True, sliding_window=600, max_position_embeddings=2048, **sizes)
    document, flags = DOCUMENT * 7, ["--precise", *TENSOR, "--ranks", 4, "--stages", 2]
    save(model, path, *flags, prompt=document)
    tensors = load_file(path)
    for layer, tokens in enumerate([len(tensors["tokens"]), 599]):
        records = tensors[f"layers.{layer}.attention"]
        blocks = [records[first : first + 512].tobytes() for first in range(0, tokens, 512)]
        checksums = b"".join(hashlib.blake2b(block, digest_size=16).digest() for block in blocks)
        assert records.shape == (tokens, 4, 2048) and len(blocks) > 1
        assert tensors[f"layers.{layer}.attention.checksums"].tobytes() == checksums
    assert_continues(model, path, answer(model, document + QUESTION, "--precise"), *flags)


@pytest.mark.parametrize(
    "flags", [["--ignore-chat-template"], ["--system-prompt", "Be brief."], ["--quantize", "nvfp4"]]
)
def test_flags_that_change_the_prompt_or_the_model(tiny_model, path, flags):
    model = tiny_model("qwen3_5", text=True, aligned=True)
    save(model, path, *flags)
    again = flags if "--quantize" in flags else []
    assert_continues(model, path, answer(model, DOCUMENT + QUESTION, *flags), *again)
    assert_continues(model, path, answer(model, DOCUMENT, *flags), *again, question="")


def test_tokens_that_span_the_seam_and_a_template_that_trims(tiny_copy, path):
    model = tiny_copy("qwen3_5", text=True)
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("m.content", "m.content | trim"))
    for document, question in [(DOCUMENT, QUESTION), (DOCUMENT + "<sys", "tem>")]:
        save(model, path, prompt=document)
        assert_continues(model, path, answer(model, document + question), question=question)


def test_a_chat_starts_from_the_file_each_time(tiny_model, path):
    model = tiny_model("qwen3_5", text=True)
    chat = "chat", "--model", model, "-m", 8, "--ranks", 3, "--verbose", "True"
    document = DOCUMENT.rstrip()
    save(model, path, prompt=document)
    done = yoke(*chat, "--prompt-cache-file", path, stdin="A\nB\nr\nC\n")
    assert done.stdout == yoke(*chat, stdin=f"{document}A\nB\nr\n{document}C\n").stdout
    cached = [int(line.split()[3]) for line in done.stderr.splitlines() if line.startswith("Prompt")]
    assert len(cached) == 3 and min(cached) == len(load_file(path)["tokens"])


def test_the_file_names_the_model(model, path):
    save(model, path)
    question = "generate", "--prompt", QUESTION, "-m", 24, "--prompt-cache-file", path
    assert yoke_json(*question, "--ranks", 2)["tokens"] == answer(model, DOCUMENT + QUESTION)["tokens"]
    assert "system prompt" in yoke(*question, "--system-prompt", "Hi", status=2).stderr


def test_only_rank_0_needs_the_file(model, path):
    script = '[ "$MLX_RANK" = 0 ] && file=$0 || file=/nowhere/at/all; exec "$@" --prompt-cache-file "$file"'
    launch = "launch", "-n", 3, "--", "sh", "-c", script, path, YOKE
    yoke(*launch, "cache_prompt", "--model", model, "--prompt", DOCUMENT)
    reply = yoke_json(*launch, "generate", "--model", model, "--prompt", QUESTION, "-m", 24)
    assert reply["cached_tokens"] and reply["tokens"] == answer(model, DOCUMENT + QUESTION)["tokens"]


def test_the_same_model_elsewhere_and_in_other_files(model, tiny_copy, path):
    save(model, path)
    copy = tiny_copy("llama", text=True)
    config = tiny.read_config(copy) | {"transformers_version": "9"}
    (copy / "config.json").write_text(json.dumps(dict(reversed(config.items()))))
    tensors = load_file(copy / "model.safetensors")
    (copy / "model.safetensors").unlink()
    files = {name: f"model-{len(name) % 2}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, copy / file)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_continues(copy, path, answer(model, DOCUMENT + QUESTION))


def test_another_model_is_refused(model, tiny_copy, path):
    save(model, path)
    tuned = tiny_copy("llama", text=True)
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.layers.5.self_attn.v_proj.weight"] *= 1.001
    save_file(tensors, tuned / "model.safetensors")
    assert f"another model, {model}: the weights differ" in refusal(tuned, path)
    shutil.copy(model / "model.safetensors", tuned)
    tiny.edit_config(tuned, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert "config.json differs" in refusal(tuned, path, "--ranks", 2)


@pytest.mark.parametrize("flags", ["--precise", "--quantize affine8", "--random-weights"])
def test_other_settings_are_refused(tiny_model, path, flags):
    model = tiny_model("qwen3_5", text=True, aligned=True)
    save(model, path)
    assert f"with the default settings, but this run has {flags}" in refusal(model, path, *flags.split())
    save(model, path, *flags.split())
    assert f"saved with {flags}, but this run has the default settings" in refusal(model, path)


def test_other_kv_bits_are_refused(model, path):
    save(model, path, "--precise")
    assert "this run has --kv-bits 16 --precise" in refusal(model, path, "--precise", "--kv-bits", 16)
    save(model, path, "--kv-bits", 16)
    assert_continues(model, path, answer(model, DOCUMENT + QUESTION))


def test_other_files_are_refused(model, path):
    assert "No such file" in refusal(model, path)
    assert "no plain file" in refusal(model, path.parent)
    assert "not a prompt cache" in refusal(model, model / "model.safetensors")
    assert "not a safetensors file" in refusal(model, model / "config.json")
    save(model, path)
    rewrite(path, version="3")
    assert "version 3" in refusal(model, path)


def test_a_damaged_file_is_refused(model, path):
    save(model, path)
    whole = path.read_bytes()
    for kept in [0, 100, len(whole) // 2, -1]:
        path.write_bytes(whole[:kept])
        assert "cut off" in refusal(model, path)
    for name in ["tokens", "note", "layers.6.attention"]:
        path.write_bytes(whole)
        tensors = load_file(path)
        tensors[name].flat[9] ^= 1
        rewrite(path, tensors)
        assert f"damaged: tensor {name} does not match" in refusal(model, path, "--ranks", 3)
        del tensors[name]
        rewrite(path, tensors)
        assert f"damaged: it has no tensor {name}" in refusal(model, path)


def test_a_failed_save_leaves_the_earlier_file(model, path):
    save(model, path, prompt="Hi")
    before = path.read_bytes()
    flags = (
        "--model",
        model,
        "--prompt",
        DOCUMENT,
        "--prompt-cache-file",
        path,
        "--backend",
        "ring",
        "--ranks",
        3,
    )
    done = run("sh", "-c", 'ulimit -f 64; exec "$@"', "sh", YOKE, "cache_prompt", *flags, status=1)
    assert f"cannot write {path}" in done.stderr
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    assert "is not a prompt cache" in save(model, path.parent, status=1).stderr
    assert "cannot create" in save(model, path.parent / "absent" / "file", status=1).stderr
    assert "empty" in save(model, path, "--ignore-chat-template", prompt="", status=1).stderr


def test_a_file_of_version_1_still_loads(tiny_copy):
    """The file has all three kinds of cache. The config is fixed here, since transformers' changes."""
    path = Path(__file__).with_name("prompt_cache_1.safetensors")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    sizes |= {"linear_key_head_dim": 3, "linear_value_head_dim": 5}
    model = tiny_copy("qwen3_5_text", text=True, **sizes)
    config = {"model_type": "qwen3_5_text", "vocab_size": 260, "tie_word_embeddings": False, **sizes}
    (model / "config.json").write_text(json.dumps(config))
    document = "A file of the first version."
    assert_continues(model, path, answer(model, document + QUESTION))


def test_another_chat_template_is_refused(tiny_copy, path):
    model = tiny_copy("llama", text=True)
    save(model, path)
    (model / "chat_template.jinja").write_text("Be brief. " + tiny.TEMPLATE)
    assert "another chat template" in refusal(model, path)


def test_only_a_prompt_cache_is_replaced(tiny_copy, path):
    model = tiny_copy("llama", text=True)
    path.write_text(DOCUMENT)
    for victim in (path, model / "model.safetensors"):
        before = victim.read_bytes()
        assert "prompt cache" in save(model, victim, status=1).stderr and victim.read_bytes() == before


def test_only_its_owner_can_read_it(model, path):
    for _ in range(2):
        save(model, path)
        assert path.stat().st_mode & 0o777 == 0o600
