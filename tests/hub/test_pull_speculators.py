"""Draft heads, MTP layers and n-gram tables reach the ranks that lack their files."""

import json

import draft_heads
import pytest
import tiny
from hosts import launch_hiding
from hub.machines import Machines, streamed_logits
from support import UNEVEN_TENSOR_SPLIT, assert_same, logits, yoke, yoke_json

# The penalty makes a reply repeat itself, so that some draft tokens are accepted.
QUESTION = ["-p", "Some words", "-m", 40, "--always-guess", "--num-draft-tokens", 2, "--threads", 1]
QUESTION += ["--presence-penalty", -3]
TENSOR = ["--split", "tensor", "--shares", "1,1,1"]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def outcome(reply):
    assert reply["speculation"]["guessed_tokens"]
    return reply["tokens"], reply["speculation"]


@pytest.mark.parametrize("kind", ["dflash2", "eagle"])
def test_a_draft_head_comes_from_the_hub_and_streams_from_rank_0(hub, cache, tiny_model, tmp_path, kind):
    model = tiny_model("llama", text=True, aligned=True)
    draft = draft_heads.make(kind, tmp_path / "draft", model)
    command = [
        "generate",
        "--model",
        model,
        *QUESTION,
        *TENSOR,
        "--quantize",
        "nvfp4",
        "--speculate",
        "draft",
    ]
    expected = outcome(yoke_json(*command, "--ranks", 3, "--draft-model", draft))
    hub.publish(files_of(draft))
    assert outcome(yoke_json(*command, "--ranks", 3, "--draft-model", hub.model)) == expected
    slices = tmp_path / "slices"
    done = yoke(
        *launch_hiding(draft, 3), *command, "--draft-model", draft, "--json", env={"YOKE_CACHE": str(slices)}
    )
    assert outcome(json.loads(done.stdout)) == expected and any(slices.rglob("*.pack"))


def test_a_converted_model_brings_its_mtp_layer_from_the_hub(hub, cache, tiny_model, tmp_path):
    converted = tmp_path / "converted"
    yoke("convert", "--model", tiny_model("qwen3_5_text", text=True, predicts=True), "--mlx-path", converted)
    hub.publish(files_of(converted))
    command = ["generate", *QUESTION, *TENSOR, "--speculate", "mtp"]
    done = Machines(tmp_path / "machines", 3).yoke(*command, "--model", hub.model, "--json")
    assert outcome(json.loads(done.stdout)) == outcome(
        yoke_json(*command, "--model", converted, "--ranks", 3)
    )


@pytest.mark.parametrize("name", ["qwen4_exp", "deepseek_v41", "gpt_oss", "glm5_next"])
def test_tables_and_rearranged_weights_stream_in_slices(tiny_model, name):
    model = tiny_model(name)
    assert_same(streamed_logits(model, tiny.TOKENS), logits(model, tiny.TOKENS, *UNEVEN_TENSOR_SPLIT))
