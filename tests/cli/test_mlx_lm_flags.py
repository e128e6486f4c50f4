"""The command lines of the installed mlx-lm."""

import argparse
import importlib
import inspect
import re

import pytest
from support import yoke, yoke_json

OURS = ["generate", "chat", "server", "convert", "lora", "fuse", "cache_prompt", "benchmark", "perplexity"]


class Parsing(Exception):
    pass


def parser_of(command, monkeypatch):
    def stop(parser, *arguments, **options):
        raise Parsing(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    with pytest.raises(Parsing) as caught:
        importlib.import_module(f"mlx_lm.{command}").main()
    return caught.value.args[0]


@pytest.mark.parametrize("command", OURS)
def test_every_flag_works_or_is_refused_with_a_reason(command, monkeypatch):
    actions = parser_of(command, monkeypatch)._actions
    assert len(actions) > 5
    for action in actions:
        usual = action.default if isinstance(action.default, int | float | str) else None
        value = next(iter(action.choices)) if action.choices else "8" if usual is None else usual
        for flag in action.option_strings:
            done = yoke(command, flag, *[value] * (action.nargs != 0), "--help", status=None)
            assert done.returncode == 0 or re.search(f"{flag} is not supported: .+; .+", done.stderr), flag


def test_every_command_is_known():
    from mlx_lm import cli

    commands = re.findall(r'"(\w+)",', inspect.getsource(cli.main).split(")\n")[0])
    assert set(OURS) < set(commands)
    for command in set(commands) - set(OURS):
        assert f"mlx-lm's {command} is not supported: " in yoke(command, status=2).stderr


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True)


def tokens(*flags, **options):
    return yoke_json("generate", "-m", 12, *flags, **options)["tokens"]


def test_escapes_in_a_prompt_but_not_in_stdin(model):
    flags = ["--model", model, "--ignore-chat-template", "--prompt"]
    assert tokens(*flags, r"a\n\tb\c") == tokens(*flags, "-", stdin="a\n\tb\\c")
    assert yoke_json("generate", "-m", 1, *flags, "-", stdin=r"a\n")["prompt_tokens"] == 3


def test_a_model_without_its_flag(model):
    assert tokens(model, "--ranks", 2) == tokens("--model", model)
    assert "unexpected argument 'hello'" in yoke("generate", "--model", model, "hello", status=2).stderr
    assert "unexpected argument 'hello'" in yoke("generate", model, "hello", status=2).stderr


def test_xtc_and_several_stop_tokens(model):
    greedy = tokens(model)
    assert (
        tokens(model, "--temp", 0.01, "--xtc-probability", 1, "--xtc-threshold", 0.001, "--seed", 1)[0]
        != greedy[0]
    )
    assert tokens(model, "--extra-eos-token", "<user>", "<system>", "--min-tokens-to-keep", 1)[0] == greedy[0]
    assert (
        "'none' is not a token"
        in yoke("generate", model, "--extra-eos-token", "<user>", "none", status=1).stderr
    )
