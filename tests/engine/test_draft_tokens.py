"""Guesses that are right and wrong as a test decides, down to the bits of every logit."""

import importlib

import pytest
import tiny
import vlm_reference as vlm
from drafting import PROMPT, decoder_in, plain_logits, verdicts_of
from support import assert_same, distance


@pytest.fixture
def decode(tmp_path):
    return decoder_in(tmp_path)


# The model and its draft differ in what they keep: all keys, a window, a recurrent state.
PAIRS = [
    ("llama", "qwen3_5_text"),
    ("llama", "mistral_old"),
    ("mistral_old", "qwen2_yarn_old"),
    ("muse_spark", "qwen3_5_text"),
    ("qwen3_5_text", "qwen3_5_text"),
    ("qwen3_5_text", "mistral_old"),
    ("qwen3_5_text", None),
    ("deepseek_v3", None),
]


def models_of(tiny_model, name, draft):
    return {"model": tiny_model(name, predicts=not draft), "draft": draft and tiny_model(draft)}


@pytest.mark.parametrize(("name", "draft"), PAIRS)
def test_any_verdicts_leave_every_bit(tiny_model, decode, name, draft):
    models = models_of(tiny_model, name, draft)
    alone = "draft" if draft else "mtp"
    for seed, (ranks, method, most, rows) in enumerate(
        [(1, alone, 63, 0), (3, alone, 5, 0), (2, "auto", 63, 0), (3, "auto", 2, 13), (2, alone, 1, 4)]
    ):
        trial = decode(
            verdicts=verdicts_of(seed), ranks=ranks, speculate=method, most=most, rows=rows, **models
        )
        assert 0 < trial.accepted < trial.guessed
        assert_same(trial.logits, plain_logits(models["model"], trial))


@pytest.mark.parametrize("name", tiny.LATER)
def test_later_families_keep_every_bit(tiny_model, decode, name):
    model = tiny_model(name, predicts=name in tiny.PREDICTING)
    for seed, (ranks, most) in enumerate([(1, 63), (3, 4)]):
        trial = decode(
            model,
            verdicts_of(seed),
            ranks,
            speculate="mtp" if name in tiny.PREDICTING else "lookup",
            most=most,
        )
        assert 0 < trial.accepted < trial.guessed
        assert_same(trial.logits, plain_logits(model, trial))


@pytest.mark.parametrize("draft", ["llama", "mistral_old", "qwen3_5_text"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_draft_guesses_what_it_would_say_alone(tiny_model, decode, draft, ranks):
    trial = decode(
        tiny_model("llama"), verdicts_of(7), ranks, speculate="draft", draft=tiny_model(draft), most=4
    )
    said = plain_logits(tiny_model(draft), trial).argmax(axis=1)
    firsts = {place: chain[0] for place, chain in enumerate(trial.guesses) if chain}
    assert len(firsts) > 120 and firsts == {place: said[place] for place in firsts}


def test_guesses_go_ahead_on_a_pipeline(tiny_model, decode):
    def unsettled(ranks):
        trial = decode(tiny_model("qwen3_5_text"), "y" * 100, ranks, speculate="lookup", most=3)
        assert trial.accepted == trial.guessed
        return max(map(len, trial.guesses))

    assert unsettled(1) == 3 < unsettled(3) <= 11


@pytest.mark.parametrize(("name", "draft"), PAIRS[2:])
def test_tensor_splits_and_quantised_caches(tiny_model, decode, name, draft):
    models = models_of(tiny_model, name, draft)
    trial = decode(verdicts=verdicts_of(8), ranks=2, split="tensor", kv_bits=8, most=4, **models)
    flags = ["--ranks", 2, "--split", "tensor", "--kv-bits", 8]
    assert trial.accepted > 50
    assert_same(trial.logits, plain_logits(models["model"], trial, *flags))


@pytest.mark.parametrize(("name", "draft"), [PAIRS[3], *PAIRS[-2:]])
@pytest.mark.full
def test_the_gpu_path(tiny_model, decode, gpu, name, draft):
    models = models_of(tiny_model, name, draft)
    trial = decode(verdicts=verdicts_of(9, 90), ranks=2, device=gpu, precise=True, most=4, **models)
    assert trial.accepted > 20
    assert distance(trial.logits, plain_logits(models["model"], trial, "--precise")) < 2e-3


def reference_predictor(folder):
    """Gives a function from tokens to the logits of the next few guesses, by transformers' MtpModel."""
    import torch
    from transformers.modeling_layers import MtpModel

    kind = tiny.read_config(folder)["model_type"]
    model = tiny.model_class(kind).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    if not kind.startswith("qwen"):  # transformers expects the published model's number of layers
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
    predictor = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def predict(tokens, guesses):
        states = model.get_decoder()(input_ids=torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(guesses)):
            following = torch.tensor([tokens[1:] + guesses[:count]])
            positions = torch.arange(following.shape[1])[None]
            if kind.startswith("qwen3_5"):
                positions = positions[None]
            last = predictor.forward_layer(0, states, positions, None, input_ids=following)[:, -1:]
            states = torch.cat([states, last], dim=1)
            yield predictor.shared_head(last)[0, 0].numpy()

    return predict


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe_text", "deepseek_v3", "glm4_moe", "qwen3_next"])
@pytest.mark.full
def test_the_prediction_layer_guesses_as_transformers_does(tiny_model, decode, name):
    """transformers makes it like the last layer, which has full attention in the published models."""
    model = tiny_model(name, predicts=True, num_hidden_layers=4)
    predict, verdicts = reference_predictor(model), "n" + "nynyynnyyy" * 3
    trial = decode(model, verdicts, speculate="mtp", most=3, precise=True)
    checked = set()
    for place, chain in enumerate(trial.guesses):
        if verdicts[place - 1] == "n" and chain:
            for guess, expected in zip(
                chain, predict(trial.tokens[: len(PROMPT) + place], chain), strict=True
            ):
                assert expected[guess] > expected.max() - 1e-4
                checked.add((place, guess))
    assert len(checked) > 20
    split = decode(model, verdicts, 3, split="tensor", speculate="mtp", most=3, precise=True)
    assert split.guesses == trial.guesses


@pytest.mark.parametrize("name", ["glm_moe_dsa", "glm5_next", "deepseek_v4", "qwen4_exp"])
@pytest.mark.full
def test_later_mtp_layers_propose_what_mlx_vlms_do(tiny_copy, decode, tmp_path, name):
    import mlx.core as mx
    from mlx_vlm.speculative.drafters import load_drafter
    from safetensors.numpy import load_file, save_file

    options = {"deepseek_v4": vlm.V4 | {"aligned": True}, "qwen4_exp": {"stacked": True}}.get(name, {})
    folder = tiny_copy(name, predicts=True, **options)
    if name == "deepseek_v4":
        weights = load_file(folder / "model.safetensors")
        named = {vlm.published_name(key.removeprefix("model.")): value for key, value in weights.items()}
        save_file(named, folder / "model.safetensors")
    required = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    tiny.edit_config(folder, **required if name == "glm_moe_dsa" else vlm.published_config(folder))
    splitter = importlib.import_module(f"mlx_vlm.speculative.drafters.{name}_mtp.split")
    getattr(splitter, f"split_{name}_mtp")(str(folder), str(tmp_path / "draft"))
    draft, model = load_drafter(str(tmp_path / "draft"))[0], vlm.load(folder, strict=False)
    trial = decode(folder, "n" * 30, speculate="mtp", most=1, precise=True)
    language = model.language_model
    output = language(mx.array([trial.tokens[:-1]]), cache=language.make_cache(), return_hidden=True)
    draft.reset(model)
    if name == "glm5_next":  # it zeroes the embedding at position 0, which we do not, and has no RoPE
        draft._next_position = 1
    states = draft._forward_tokens(mx.array([trial.tokens[1:]]), output.hidden_states[-1], mx.int32)
    best = draft._lm_head_fn(states[0] if isinstance(states, tuple) else states)[0].argmax(-1).tolist()
    drafts = {place: chain[0] for place, chain in enumerate(trial.guesses) if chain}
    assert len(drafts) > 25 and drafts == {place: best[len(PROMPT) + place - 2] for place in drafts}
