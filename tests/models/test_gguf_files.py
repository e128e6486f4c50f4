"""Where GGUF files are found, what takes them, and which are refused."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import tiny
from gguf_files import program, write_llama
from serving import CHAT, serving, user
from support import assert_same, distance, logits, run, yoke, yoke_json

TOKENS = tiny.TOKENS[:9]
KINDS = ("Q4_K", "Q6_K", "IQ3_S", "Q8_0")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf", KINDS)


@pytest.fixture(scope="module")
def expected(model):
    return logits(model, TOKENS)


def refusal(model, *flags):
    return yoke("generate", "--model", model, *flags, status=1).stderr


def test_the_tokenizer_template_and_stop_token_come_from_the_metadata(model):
    assert yoke_json("tokenize", "--model", model, "--prompt", "ab<end>")["tokens"] == [260, 261, 259]
    rendered = yoke_json("tokenize", "--model", model, "--messages", "-", stdin=json.dumps(user("ab")))
    assert rendered == {"text": "<start><user>ab<end><assistant>", "tokens": [260, 257, 261, 259, 258]}
    with serving(model, "--ranks", 2) as server:
        request = {"messages": user("ab"), "max_tokens": 20}
        said = server.json(CHAT, request)["choices"][0]["message"]["content"]
        assert said == yoke_json("generate", "--model", model, "-p", "ab", "-m", 20, "--ranks", 2)["text"]
        assert (
            server.json(CHAT, request | {"logit_bias": {"259": 100}})["choices"][0]["finish_reason"] == "stop"
        )


def test_its_sampling_settings_are_the_defaults(model, tmp_path):
    def change(writer):
        writer.add_sampling_temp(0.75)
        writer.add_sampling_top_k(3)

    sampling = write_llama(tmp_path / "model.gguf", KINDS, change=change)
    flags = ["-m", 20, "--seed", 1]
    replies = [
        yoke_json("generate", *flags, *more)["tokens"]
        for more in [[sampling], [model, "--temp", 0.75, "--top-k", 3], [model]]
    ]
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_parts_that_llama_gguf_split_wrote(model, expected, tmp_path, flags):
    run(program("llama-gguf-split"), "--split-max-tensors", 12, *flags, model, tmp_path / "split")
    first, second, *_ = sorted(tmp_path.iterdir())
    for name in first, second, tmp_path:
        assert_same(logits(name, TOKENS), expected)
    alone = shutil.copy(first, tmp_path / "alone.gguf")
    assert "holds part 1 of" in refusal(alone)
    second.unlink()
    assert f"lacks the part {second.name}" in refusal(first)


def test_a_folder_gives_the_usual_variant_or_the_one_asked_for(model, expected, tmp_path):
    for name in "mmproj-b-Q4_K_M", "a-UD-Q4_K_M", "a-BF16", "a-Q8_0":
        (tmp_path / f"{name}.gguf").write_text("not this one")
    (tmp_path / "config.json").write_text("{}")
    for name, asked in ("a-Q4_K_M", ""), ("a.F16", ":f16"):
        shutil.copy(model, tmp_path / f"{name}.gguf")
        assert_same(logits(f"{tmp_path}{asked}", TOKENS), expected)
    assert "has no GGUF file for 'Q4_K'; it has" in refusal(f"{tmp_path}:Q4_K")


def test_the_folders_of_lm_studio_and_ollama(model, expected, tmp_path):
    studio, ollama = tmp_path / ".lmstudio/models/someone/tiny-GGUF", tmp_path / ".ollama/models"
    for folder in studio, ollama / "blobs", ollama / "manifests/registry.example/library/tiny":
        folder.mkdir(parents=True)
    shutil.copy(model, studio)
    blob = shutil.copy(model, ollama / "blobs/sha256-12ab")
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind, digest in [("license", "00"), ("model", "12ab")]
    ]
    for tag in "latest", "1b":
        (folder / tag).write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    env = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "OLLAMA_MODELS": ""}
    for name in "someone/tiny-GGUF", "someone/tiny-GGUF:Q4_K_M", "tiny", "tiny:1b", blob:
        assert_same(logits(name, TOKENS, "--ranks", 2, "--pipeline", env=env), expected)
    assert not list(tmp_path.rglob("*.pack"))


def test_plan_perplexity_and_a_saved_prompt(model, tmp_path):
    plan = yoke_json("plan", "--model", model, "--machines", "2xdgx-spark")
    assert plan["fits"] and plan["weights_bytes"] == pytest.approx(model.stat().st_size, rel=0.02)
    assert yoke_json("plan", "--model", model, "--ranks", 2)["generation_tps"] > 0
    (tmp_path / "text").write_text("Some words " * 20)
    scores = yoke_json(
        "perplexity",
        "--model",
        model,
        "--data",
        tmp_path / "text",
        "--sequence-length",
        64,
        "--against",
        model,
    )
    assert 0 < scores["kl_divergence"] < 0.01
    yoke("cache_prompt", "--model", model, "-p", "Some words " * 9, "--prompt-cache-file", tmp_path / "saved")
    reply = yoke_json("generate", "--prompt-cache-file", tmp_path / "saved", "-p", "and", "-m", 9)
    assert reply["tokens"] == yoke_json("generate", model, "-p", "Some words " * 9 + "and", "-m", 9)["tokens"]
    assert reply["cached_tokens"] > 90


def test_it_may_be_a_draft_model(model):
    flags = ["generate", "--model", model, "-m", 20]
    reply = yoke_json(*flags, "--draft-model", model, "--always-guess", "--ranks", 2, "--pipeline")
    assert reply["tokens"] == yoke_json(*flags)["tokens"] and reply["speculation"]["acceptance_rate"] > 0.7


def test_an_adapter_is_trained_on_it(model, tmp_path):
    (tmp_path / "data").mkdir()
    for name in "train", "valid":
        (tmp_path / f"data/{name}.jsonl").write_text('{"text": "One, two, three"}\n' * 4)
    flags = ["--data", tmp_path / "data", "--adapter-path", tmp_path / "adapter", "--learning-rate", 1e-3]
    losses = yoke_json("lora", "--model", model, "--train", "--iters", 10, "--num-layers", -1, *flags)[
        "losses"
    ]
    assert str(losses[-1]) != str(losses[0])
    assert (
        distance(logits(model, TOKENS, "--adapter-path", tmp_path / "adapter"), logits(model, TOKENS)) > 0.1
    )


def test_convert_refuses_it(model, tmp_path):
    done = yoke("convert", "--hf-path", model, "--mlx-path", tmp_path / "out", status=1)
    assert "GGUF, which yoke runs but does not convert" in done.stderr and not list(tmp_path.iterdir())


def test_a_cut_file_is_refused_wherever_it_ends(model, tmp_path):
    whole, path = model.read_bytes(), tmp_path / "cut.gguf"
    for size in [0, 3, 20, *np.random.RandomState(1).randint(24, 6000, 12), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert f"cut.gguf is cut off: its {size} bytes end within" in refusal(path)


def with_type(whole, number):
    place = whole.index(b"blk.0.attn_q.weight") + len("blk.0.attn_q.weight") + 4 + 16
    return whole[:place] + struct.pack("<I", number) + whole[place + 4 :]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda whole: with_type(whole, 35),
            "tensor blk.0.attn_q.weight has type 35 (TQ2_0), which is not supported",
        ),
        (lambda whole: with_type(whole, 139), "has type 139 (unknown)"),
        (
            lambda whole: whole.replace(b"llama-bpe", b"bloom-bpe"),
            "the pre-tokenizer bloom-bpe is not supported",
        ),
        (lambda whole: whole.replace(b"gpt2", b"rwkv"), "the tokenizer model rwkv is not supported"),
        (
            lambda whole: whole.replace(b"llama", b"mamba", 1),
            "the architecture mamba is not supported in GGUF",
        ),
        (
            lambda whole: whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_uq"),
            "layers.1.mlp.up_proj.weight is missing",
        ),
        (lambda whole: b"GGUF\1\0\0\0" + whole[8:], "has version 1 of GGUF"),
        (
            lambda whole: whole[:8] + struct.pack("<Q", 1 << 40) + whole[16:],
            "beyond the limits of 2097152 tensors",
        ),
        (lambda whole: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\noid sha256:1", "LFS"),
    ],
    ids=range(10),
)
def test_what_is_not_supported_is_named(model, tmp_path, change, words):
    (tmp_path / "changed.gguf").write_bytes(change(model.read_bytes()))
    assert words in refusal(tmp_path / "changed.gguf")


def test_other_refusals(tmp_path):
    assert "there is no file" in refusal(tmp_path / "none.gguf")
    assert "big-endian" in refusal(
        write_llama(tmp_path / "big.gguf", ["Q8_0"], endianess=gguf.GGUFEndian.BIG)
    )
    more = write_llama(
        tmp_path / "more.gguf", change=lambda writer: writer.add_tensor("blk.0.novel", np.ones(3, "f"))
    )
    assert "tensor blk.0.novel has no place" in refusal(more)
