"""DFlash, DFlash2 and EAGLE drafts propose what their references do, and leave every bit of a reply."""

import functools

import draft_heads
import pytest
import tiny
from drafting import PROMPT, decoder_in, plain_logits, verdicts_of
from serving import serving
from support import assert_same, distance, yoke, yoke_json

WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}
PAIRS = [("muse_spark", "dflash2"), ("qwen3_5_text", "dflash"), ("ministral3", "eagle")]


@pytest.fixture
def decode(tmp_path):
    return functools.partial(decoder_in(tmp_path), speculate="draft")


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        ("muse_glimmer", "assistant", {}),
        ("muse_spark", "dflash2", {"no_rope_layers": [1]}),
        ("glm_moe_dsa", "dflash2", {}),
        ("qwen3_5_text", "dflash", {}),
        ("qwen3_5_text", "dflash", {"is_causal": True, "attention_sink_bias": True, **WINDOWS}),
        ("ministral3", "eagle", {}),
    ],
)
@pytest.mark.full
def test_proposals_are_those_of_the_reference(tame_model, decode, tmp_path, name, kind, changes):
    model = tame_model(name)
    draft = draft_heads.make(kind, tmp_path / "draft", model, **changes)
    scores, verdicts = draft_heads.reference(kind, draft, model), "n" + "nynyyyynnyyy" * 3
    trial = decode(model, verdicts, draft=draft, most=5, precise=True)
    checked = set()
    for place, chain in enumerate(trial.guesses[: -draft_heads.BLOCK]):
        if verdicts[place - 1] == "n" and chain:
            for token, expected in zip(
                chain, scores(trial.tokens[: len(PROMPT) + place], chain), strict=True
            ):
                assert expected[token] > expected.max() - 1e-4
                checked.add(token)
    assert len(checked) > 10


@pytest.mark.parametrize(("name", "kind"), [*PAIRS, ("glm5_next", "dflash2")])
def test_any_split_proposes_the_same_and_leaves_every_bit(tame_model, decode, tmp_path, name, kind):
    model = tame_model(name)
    draft = draft_heads.make(kind, tmp_path / "draft", model, **WINDOWS)
    alone = decode(model, "n" * 30, draft=draft, most=3, precise=True)
    assert all(len(chain) == 3 for chain in alone.guesses[1:-4])
    for split in "pipeline", "tensor":
        trial = decode(model, "n" * 30, 3, split=split, draft=draft, most=3, precise=True)
        assert [chain[:3] for chain in trial.guesses] == alone.guesses
    for seed, (ranks, most, rows) in enumerate([(1, 63, 0), (3, 2, 13), (2, 1, 4)]):
        trial = decode(model, verdicts_of(seed), ranks, draft=draft, most=most, rows=rows)
        assert 0 < trial.accepted < trial.guessed
        assert_same(trial.logits, plain_logits(model, trial))


@pytest.mark.parametrize(("name", "kind"), PAIRS)
@pytest.mark.full
def test_the_gpu_path(tame_model, decode, native_gpu, tmp_path, name, kind):
    model, verdicts = tame_model(name), "nynyyynnyn" * 2
    order = {
        "draft": draft_heads.make(kind, tmp_path / "draft", model, **WINDOWS),
        "most": 5,
        "precise": True,
    }
    trial = decode(model, verdicts, device=native_gpu, **order)
    assert trial.guesses == decode(model, verdicts, **order).guesses
    assert distance(trial.logits, plain_logits(model, trial, "--precise")) < 2e-3


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "eagle"])
def test_batches_and_cached_prefixes(tiny_model, tmp_path, kind):
    model = tiny_model("llama", text=True)
    draft = ["--draft-model", draft_heads.make(kind, tmp_path / "draft", model, **WINDOWS), "--always-guess"]
    request = {"max_tokens": 70, "n": 9, "temperature": 1, "seed": 3, "logit_bias": {"5": 20, "6": 20}}
    replies = []
    for flags in ["--speculate", "off"], ["--speculate", "draft", *draft]:
        with serving(model, "--ranks", 2, "--split", "tensor", *flags) as server:
            replies.append(
                [
                    server.json("/v1/completions", request | {"prompt": tiny.TOKENS[:count]})["choices"]
                    for count in (70, 140)
                ]
            )
            drafted = server.json("/status")["speculation"]["guessed_tokens"]
    assert replies[0] == replies[1] and drafted > 0


def test_a_draft_for_another_model_is_refused(tiny_model, tmp_path):
    model = tiny_model("llama", text=True)
    own = {"mask_token_id": 1, "target_layer_ids": [0, 1]}
    for i, (cause, changes) in enumerate(
        {
            "a hidden size of 60": {"hidden_size": 60},
            "a model of 40 layers": {"num_target_layers": 40},
            "reads layer 99": {"dflash_config": own | {"target_layer_ids": [0, 99]}},
            "mask_token_id": {"dflash_config": own | {"mask_token_id": 9999}},
            "fc": {"dflash_config": own | {"target_layer_ids": [0]}},
        }.items()
    ):
        draft = draft_heads.make("dflash", tmp_path / str(i), model)
        tiny.edit_config(draft, **changes)
        refusal = yoke("generate", "--model", model, "--draft-model", draft, "-p", "a", status=1).stderr
        assert "the draft" in refusal and cause in refusal


def test_a_draft_shares_the_embedding_and_the_head(tiny_model, tmp_path):
    model = tiny_model("llama", text=True)
    draft = draft_heads.make("eagle", tmp_path / "draft", model)
    plain, drafted = (
        yoke_json("generate", "--model", model, "-p", "a", "-m", 3, *flags)["ranks"][0]["weights_bytes"]
        for flags in ([], ["--draft-model", draft])
    )
    assert 0 < drafted - plain <= (draft / "consolidated.safetensors").stat().st_size
