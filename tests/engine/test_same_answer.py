"""The same question gets the same bits, however the work is shared."""

import pytest
import tiny
from hosts import FAR, two_hosts  # noqa: F401
from support import YOKE, assert_same, logits, yoke, yoke_json

WAYS = {"f32": [], "precise": ["--precise"], "nvfp4": ["--quantize", "nvfp4"]}
FAMILIES = ["mistral_old", "qwen3_moe", "mistral3", "qwen3_5_moe", "muse_spark", "deepseek_v3"]


@pytest.mark.parametrize("way", WAYS)
def test_seven_layers_on_any_ranks_and_threads(tiny_model, way):
    model = tiny_model("llama", aligned=way == "nvfp4")
    assert tiny.read_config(model)["num_hidden_layers"] == 7
    alone = logits(model, tiny.TOKENS, *WAYS[way])
    for ranks in [1, 2, 3, 4]:
        for threads in [1, 2]:
            assert_same(logits(model, tiny.TOKENS, *WAYS[way], "--ranks", ranks, "--threads", threads), alone)


@pytest.mark.parametrize("way", ["f32", "nvfp4"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_in_any_chunks(tiny_model, name, way):
    model = tiny_model(name, aligned=way == "nvfp4")
    whole = logits(model, tiny.TOKENS, *WAYS[way], "--threads", 1)
    for chunk, ranks, threads in [(1, 1, 2), (7, 2, 1), (64, 4, 2), (101, 1, 5)]:
        flags = ["--prefill-step-size", chunk, "--ranks", ranks, "--threads", threads]
        assert_same(logits(model, tiny.TOKENS, *WAYS[way], *flags), whole)


@pytest.mark.parametrize("name", FAMILIES)
def test_plain_c_gives_the_bits_of_the_fastest_kernels(tiny_model, name):
    question = tiny_model(name, aligned=True), tiny.TOKENS[:70], "--quantize", "nvfp4"
    assert_same(logits(*question, env={"YOKE_ISA": "plain"}), logits(*question))


def test_more_ranks_than_layers(tiny_model):
    model = tiny_model("qwen3_yarn")
    assert_same(logits(model, tiny.TOKENS, "--ranks", 6), logits(model, tiny.TOKENS))


def test_a_rank_holds_only_its_own_layers(tiny_model):
    question = ["benchmark", "--model", tiny_model("llama"), "-p", 70, "-g", 1, "-n", 1]
    (whole,) = yoke_json(*question)["ranks"]
    ranks = yoke_json(*question, "--ranks", 3)["ranks"]
    assert sorted(rank["layers"] for rank in ranks) == [2, 2, 3]
    for key in ["weights_bytes", "cache_bytes"]:
        assert sum(rank[key] for rank in ranks) == whole[key]


def test_a_sliding_layer_keeps_only_its_window(tiny_model):
    def cache(tokens):
        sizes = ["-p", tokens, "-g", 8, "-n", 1, "--prefill-step-size", 32]
        return yoke_json("benchmark", "--model", tiny_model("mistral_old"), *sizes)["ranks"][0]["cache_bytes"]

    assert cache(500) == cache(150) > cache(20)


def test_random_weights_do_not_depend_on_the_split(tiny_model):
    question = tiny_model("muse_spark", aligned=True), tiny.TOKENS, "--random-weights", "--quantize", "nvfp4"
    assert_same(logits(*question, "--ranks", 3), logits(*question))


def test_over_ssh_between_two_hosts(two_hosts, tiny_model):  # noqa: F811
    model = tiny_model("llama", aligned=True)
    hosts = ["--hosts", f"{two_hosts.both},{two_hosts.both}"]
    question = model, tiny.TOKENS, "--quantize", "nvfp4"
    assert_same(logits(*question, *hosts, program=two_hosts.yoke), logits(*question))
    assert f"Rank 3 on {FAR}" in two_hosts.yoke("benchmark", "--model", model, "-p1", "-g1", *hosts).stderr
    two_hosts.assert_idle()


def test_under_the_launcher(tiny_model):
    def launched(*arguments):
        return yoke("launch", "-n", 3, "--", YOKE, *arguments)

    model = tiny_model("llama")
    assert_same(logits(model, tiny.TOKENS, program=launched), logits(model, tiny.TOKENS))
