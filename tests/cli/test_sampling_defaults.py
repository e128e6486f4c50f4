"""Unless a flag or a request says otherwise, replies follow generation_config.json and run to their end."""

import json

import pytest
import tiny
from serving import CHAT, serving, user
from support import yoke, yoke_json

CONTEXT = 700
CONFIG = {"do_sample": True, "temperature": 1.7, "top_p": 0.9, "top_k": 9, "min_p": 0.01}
FLAGS = ["--temp", 1.7, "--top-p", 0.9, "--top-k", 9, "--min-p", 0.01]


@pytest.fixture
def plain(tiny_model):
    return tiny_model("llama", text=True, max_position_embeddings=CONTEXT)


@pytest.fixture
def configured(tiny_copy):
    def made(**settings):
        from transformers import GenerationConfig

        GenerationConfig(**settings).save_pretrained(model)
        return model

    model = tiny_copy("llama", text=True, max_position_embeddings=CONTEXT)
    return made


def tokens(model, *flags):
    return yoke_json("generate", "--model", model, "--prompt", "Hi", "--seed", 1, "-m", 60, *flags)["tokens"]


def test_generate_samples_as_the_model_says_and_flags_override_that(plain, configured):
    model = configured(**CONFIG)
    assert tokens(model) == tokens(plain, *FLAGS) != tokens(plain) == tokens(model, "--temp", 0)
    assert tokens(model, "--top-k", 0) == tokens(plain, *FLAGS, "--top-k", 0) != tokens(model)


def test_so_does_the_server(plain, configured):
    def text(model, *flags, **fields):
        with serving(model, *flags) as server:
            request = {"messages": user("Hi"), "seed": 1, "max_tokens": 60, **fields}
            return server.json(CHAT, request)["choices"][0]["message"]["content"]

    model = configured(**CONFIG)
    assert text(model) == text(plain, *FLAGS) != text(plain) == text(model, temperature=0)


@pytest.mark.full
def test_the_models_repetition_penalty_is_that_of_transformers(plain, configured):
    from transformers import AutoTokenizer

    model = configured(repetition_penalty=1.5)
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(
        user("Hi"), add_generation_prompt=True, return_tensors="pt"
    )
    theirs = tiny.model_class("llama").from_pretrained(model).generate(**prompt, max_new_tokens=60)
    assert tokens(model, "--precise") == theirs[0, -60:].tolist() != tokens(plain, "--precise")


def test_a_bad_setting_names_its_file(configured):
    model = configured()
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_p": 7}))
    assert "generation_config.json: top_p" in yoke("generate", "--model", model, "-p", "Hi", status=1).stderr


def test_a_reply_runs_to_the_end_of_the_context(plain):
    reply = yoke_json("generate", "--model", plain, "--prompt", "Hi")
    assert reply["prompt_tokens"] + len(reply["tokens"]) == CONTEXT
    assert yoke("chat", "--model", plain, stdin="Hi\n").stdout.strip() == reply["text"].strip()
    with serving(plain) as server:
        assert server.json(CHAT, {"messages": user("Hi")})["usage"]["total_tokens"] == CONTEXT
