"""Speculation as people use it: the reply is that of plain decoding, whatever is guessed."""

import bisect
import functools
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
from serving import SPLITS, serving
from support import yoke, yoke_json

FAMILIES = [
    *("llama", "mistral_old", "ministral3", "qwen2_yarn_old", "qwen3_yarn", "qwen3_moe", "muse_spark"),
    *("qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3"),
]
PREDICTING = FAMILIES[-3:]
ALWAYS = ["--always-guess", "--num-draft-tokens", 3]
SAMPLINGS = [[], ["--temp", 1.5, "--top-k", 5, "--seed", 11]]
PROMPT = "Some words, and then some more of them: aaaaaaaaaaaaaaaaaaaa"
SLACK = 1 << 20  # a process's own memory varies a little

# Penalties steer a reply so that it only repeats its last token, never repeats any, or often does.
REPEATING = ["--presence-penalty", -100, "--repetition-context-size", 1]
NEVER_REPEATING = ["--presence-penalty", 100, "--repetition-context-size", 500]
OFTEN_REPEATING = ["--presence-penalty", -100, "--frequency-penalty", 60, "--repetition-context-size", 9]


@pytest.fixture
def text_model(tiny_model):
    return lambda name: tiny_model(name, text=True, predicts=name in PREDICTING)


@pytest.fixture
def changed(tmp_path):
    def changed(model, tensor, **change):
        folder = shutil.copytree(model, tmp_path / str(len(list(tmp_path.iterdir()))))
        return tiny.scale_tensor(folder, tensor, **change)

    return changed


def generate(model, *flags):
    question = ["--ignore-chat-template", "-p", PROMPT, "-m", 40, "--threads", 1]
    return yoke_json("generate", "--model", model, *question, *flags)


def situations(method, name, model, changed):
    """For guesses that are all right, all wrong and mixed: the model, its penalties, and its draft."""
    if method == "lookup":
        return [(model, penalties, []) for penalties in (REPEATING, NEVER_REPEATING, OFTEN_REPEATING)]
    if method == "draft":
        drafts = [
            model,
            changed(model, "lm_head.weight", factor=-1),
            changed(model, "lm_head.weight", noise=0.4),
        ]
        return [(model, [], ["--draft-model", draft]) for draft in drafts]
    norm, shift = ("shared_head.norm.weight", 0) if name == "deepseek_v3" else ("mtp.norm.weight", -2)
    contrary = changed(model, norm, factor=-1, shift=shift)
    return [(model, REPEATING, []), (contrary, NEVER_REPEATING, []), (model, OFTEN_REPEATING, [])]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.full
def test_the_tokens_are_those_of_plain_decoding(text_model, changed, name):
    model = text_model(name)
    plain = functools.cache(lambda *flags: generate(model, "--speculate", "off", *flags))
    for method in ["lookup", "draft", "mtp"][: 2 + (name in PREDICTING)]:
        for outcome, (guessing, penalties, draft) in zip(
            ["right", "wrong", "mixed"], situations(method, name, model, changed), strict=True
        ):
            for sampling in SAMPLINGS:
                expected = plain(*penalties, *sampling)
                assert len(expected["tokens"]) == 40 and expected["speculation"]["guessed_tokens"] == 0
                for ranks in [[], ["--ranks", 3, "--pipeline"]]:
                    reply = generate(
                        guessing, "--speculate", method, *ALWAYS, *draft, *penalties, *sampling, *ranks
                    )
                    rate = reply["speculation"]["acceptance_rate"]
                    assert reply["tokens"] == expected["tokens"]
                    assert {1: "right", 0: "wrong"}.get(rate, "mixed") == outcome, (method, sampling, rate)


def test_by_default_it_guesses_where_that_pays_and_says_so(real_model):
    text = "The committee met on Tuesday to discuss the harbour, the new school and the price of bread. "
    command = ["generate", "--model", real_model, "--ignore-chat-template", "-p", text * 3, "-m", 60]
    guessing, plain = yoke(*command), yoke(*command, "--speculate", "off")
    accepted = re.search(r"Speculation: (\d+) of \d+ draft tokens accepted \(\d+%\)", guessing.stderr)[1]
    assert guessing.stdout == plain.stdout and int(accepted) > 0 and "Speculation" not in plain.stderr
    assert "Speculation" not in yoke(*command, "--num-draft-tokens", 0).stderr


@pytest.mark.parametrize("flags", [[], ["--speculate", "lookup"]])
def test_benchmark_guesses_only_when_asked(tiny_model, flags):
    command = ["benchmark", "--model", tiny_model("llama"), "-p", 20, "-g", 30, "-n", 2, "-b", 3]
    result = yoke_json(*command, *flags, *(ALWAYS if flags else []))
    assert bool(result["speculation"]["guessed_tokens"]) == bool(flags)


def test_auto_takes_the_prediction_layer_and_holds_the_head_once(text_model, tiny_model):
    def weights(model, *flags):
        return sum(rank["weights_bytes"] for rank in generate(model, *flags)["ranks"])

    model, without = text_model("deepseek_v3"), tiny_model("deepseek_v3", text=True)
    assert weights(without) == weights(model, "--speculate", "lookup") < weights(model)
    added = (model / "model.safetensors").stat().st_size - (without / "model.safetensors").stat().st_size
    copies = 2 * 260 * 78 * 4
    assert weights(model) - weights(without) <= added - copies


def test_an_unasked_prediction_layer_gives_way_when_memory_is_short(text_model):
    model, split = text_model("deepseek_v3"), ["--ranks", 2, "--split", "tensor", "--shares", "1,1"]

    def attempt(method, limit):
        command = [
            "generate",
            "--model",
            model,
            "--ignore-chat-template",
            "-p",
            "a",
            "-m",
            9,
            "--json",
            *split,
        ]
        return yoke(*command, "--threads", 1, "--speculate", method, "--memory-limit", limit, status=None)

    limits = range(SLACK, 1 << 28, SLACK)
    least = (
        SLACK
        + limits[bisect.bisect(limits, False, key=lambda limit: attempt("lookup", limit).returncode == 0)]
    )
    assert "does not fit" in attempt("mtp", least).stderr
    plain, auto = (json.loads(attempt(method, least).stdout) for method in ["lookup", "auto"])
    assert auto["tokens"] == plain["tokens"]
    assert [rank["weights_bytes"] for rank in auto["ranks"]] == [
        rank["weights_bytes"] for rank in plain["ranks"]
    ]


@pytest.mark.parametrize("name", ["llama", "muse_spark", "qwen3_5_text"])
def test_turns_of_a_chat_and_a_saved_prompt(text_model, changed, tmp_path, name):
    model = text_model(name)
    draft = [] if name in PREDICTING else ["--draft-model", changed(model, "lm_head.weight", noise=0.4)]
    yoke("cache_prompt", "--model", model, "--prompt", PROMPT * 2, "--prompt-cache-file", tmp_path / "saved")
    for saved in [[], ["--prompt-cache-file", tmp_path / "saved"]]:
        command = ["chat", "--model", model, "-m", 35, "--ranks", 2, "--pipeline", "--verbose", True, *saved]
        turns = "one\ntwo\nr\nthree\n"
        guessing = yoke(*command, *ALWAYS, *draft, stdin=turns)
        assert guessing.stdout == yoke(*command, "--speculate", "off", stdin=turns).stdout
        assert guessing.stderr.count("Speculation: ") == 3


def requests():
    """Prompts that share prefixes, with replies that cross pages, some under a grammar."""
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 12}
    grammar = {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}
    for i in range(10):
        request = {"prompt": tiny.TOKENS[: 15 * i + 1], "max_tokens": 30 + 9 * i, "seed": i, "logprobs": 1}
        yield request | {"temperature": i % 2} | (grammar if i % 3 == 0 else {})


def converse(server, request):
    """The second turn goes on from the first's reply."""
    first = server.json("/v1/completions", request)["choices"][0]["logprobs"]["content"]
    prompt = request["prompt"] + [entry["id"] for entry in first] + [1, 2]
    second = server.json("/v1/completions", request | {"prompt": prompt, "max_tokens": 20})
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= (len(prompt) - 3) // 64 * 64
    return first, second["choices"][0]["logprobs"]["content"]


@pytest.mark.parametrize(
    ("name", "drafted"), [("qwen3_5_text", False), ("qwen3_5_text", True), ("muse_spark", True)]
)
@pytest.mark.full
def test_with_batches_kept_prefixes_and_grammars(text_model, changed, name, drafted):
    model = text_model(name)
    draft = ["--draft-model", changed(model, "lm_head.weight", noise=0.2)] if drafted else []
    for split in [SPLITS["tensor"], ["--ranks", 3, "--pipeline"]]:
        with serving(model, *split, "--speculate", "off") as server:
            expected = [converse(server, request) for request in requests()]
            assert server.json("/status")["speculation"]["acceptance_rate"] is None
        for clients, forced in [(2, ALWAYS), (10, ALWAYS), (3, [])]:
            with serving(model, *split, *forced, *draft) as server, ThreadPoolExecutor(clients) as pool:
                assert list(pool.map(functools.partial(converse, server), requests())) == expected
                told = server.await_status(running=0)["speculation"]
                assert told["accepted_tokens"] == server.metric("accepted_tokens_total")
                assert told["guessed_tokens"] == server.metric("guessed_tokens_total")
                assert not forced or 0 < told["acceptance_rate"] < 1


@pytest.mark.parametrize("name", ["muse_spark", "qwen3_5_text"])
def test_a_kept_prefix_has_the_drafts_cache_too(text_model, name):
    model = text_model(name)
    with serving(model, "--speculate", "draft", "--draft-model", model, *ALWAYS) as server:
        request = {"prompt": tiny.TOKENS[:70], "max_tokens": 70, "logprobs": 1}
        converse(server, request | {"num_draft_tokens": 0})
        assert server.await_status(running=0)["speculation"]["guessed_tokens"] == 0
        converse(server, request | {"prompt": tiny.TOKENS[:66]})
        reply, _ = converse(server, request)
        assert len(reply) == 70 and server.await_status(running=0)["speculation"]["acceptance_rate"] == 1


def test_a_draft_with_another_vocabulary_is_refused(text_model, tiny_model, tiny_copy):
    model, other = text_model("llama"), tiny_copy("qwen3_yarn", text=True)
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for draft, why in [
        (other, f"token {vocabulary['b']} stands for"),
        (tiny_model("llama"), "it has 67 tokens"),
    ]:
        said = yoke("generate", "--model", model, "--draft-model", draft, status=1).stderr
        assert f"the draft model {draft} has another vocabulary than {model}: {why}" in said


@pytest.mark.parametrize("sizes", [(260, 320), (320, 260)])
def test_a_vocabulary_may_be_padded_differently(tiny_model, sizes):
    model, draft = (tiny_model("llama", text=True, vocab_size=size) for size in sizes)
    guessing = generate(model, "--speculate", "draft", "--draft-model", draft, *ALWAYS, *SAMPLINGS[1])
    assert guessing["tokens"] == generate(model, "--speculate", "off", *SAMPLINGS[1])["tokens"]
    assert guessing["speculation"]["guessed_tokens"] > 0


@pytest.mark.parametrize(
    ("name", "flags", "status", "words"),
    [
        ("llama", ["--speculate", "draft"], 2, "--speculate draft needs --draft-model"),
        ("llama", ["--speculate", "mtp", "--draft-model", "a"], 2, "has no use for --draft-model"),
        ("llama", ["--speculate", "mtp"], 1, "models of type llama have no MTP layer"),
        ("deepseek_v3", ["--speculate", "mtp"], 1, "has no MTP layer that can be used"),
        ("llama", ["--draft-model", "./nowhere"], 1, "the draft: "),
    ],
)
def test_what_cannot_guess_is_named(tiny_model, name, flags, status, words):
    assert words in yoke("generate", "--model", tiny_model(name, text=True), *flags, status=status).stderr
