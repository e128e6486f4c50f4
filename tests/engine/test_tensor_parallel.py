"""Ranks that share each layer. Their sums have another order than one rank's, so these have a tolerance."""

import json
import random

import pytest
import tiny
from comm.rdma_shim import Cabling
from hosts import two_hosts  # noqa: F401
from safetensors.numpy import load_file, save_file
from support import distance, logits, yoke, yoke_json

TENSOR = ["--split", "tensor"]
SPLITS = {
    "2": [*TENSOR, "--ranks", 2],
    "3": [*TENSOR, "--ranks", 3],
    "4": [*TENSOR, "--ranks", 4],
    "2x2": [*TENSOR, "--ranks", 4, "--stages", 2],
}
WITH_EXPERTS = [name for name, (_, settings) in tiny.CASES.items() if "moe_intermediate_size" in settings]
PLACED = [
    (name, way) for name in tiny.CASES for way in (["whole", "sliced"] if name in WITH_EXPERTS else ["auto"])
]
FAMILIES = ["llama", "qwen3_moe", "mistral3", "qwen3_5_moe", "muse_spark", "deepseek_v3"]


def ranks_of(model, *flags):
    return yoke_json("benchmark", "--model", model, "-p", 70, "-g", 1, "-n", 1, *flags)["ranks"]


@pytest.mark.parametrize(("name", "experts"), PLACED)
def test_every_family_on_every_split(tiny_model, name, experts):
    question = tiny_model(name), tiny.TOKENS, "--precise", "--experts", experts
    alone = logits(*question)
    for split, flags in SPLITS.items():
        assert distance(logits(*question, *flags), alone) < 1e-3, split


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.full
def test_any_ranks_shares_and_formats(tiny_model, seed):
    pick = random.Random(seed)
    name, stages, width = FAMILIES[seed % len(FAMILIES)], pick.randint(1, 2), pick.randint(2, 5)
    quantize = pick.choice([[], ["--quantize", "nvfp4"], ["--quantize", "affine3"], ["--quantize", "mxfp8"]])
    made_up = pick.choice([[], ["--random-weights"]])
    question = tiny_model(name, aligned=bool(quantize)), tiny.TOKENS, "--precise", *quantize, *made_up
    shares = ",".join(str(pick.choice([0.5, 1, 2, 7])) for _ in range(stages * width))
    flags = ["--ranks", stages * width, "--stages", stages, "--shares", shares]
    flags += ["--experts", pick.choice(["whole", "sliced"]), "--prefill-step-size", pick.choice([5, 256])]
    assert distance(logits(*question, *flags), logits(*question)) < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_a_plan_gives_the_same_bits_in_any_chunks_and_threads(tiny_model, name):
    """150 tokens in one step go as two halves, which overlap their sums with each other's work."""
    question = tiny_model(name, aligned=True), tiny.TOKENS, "--quantize", "nvfp4", *SPLITS["3"]
    halved = logits(*question, "--threads", 1)
    for chunk, threads in [(1, 1), (127, 2)]:
        assert (
            logits(*question, "--prefill-step-size", chunk, "--threads", threads).tobytes()
            == halved.tobytes()
        )


@pytest.mark.parametrize("shares", [(1, 1), (1, 1, 1, 1), (3, 1), (2, 1, 1)])
@pytest.mark.parametrize("experts", ["whole", "sliced"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.full
def test_no_rank_holds_more_than_its_share(tiny_model, tmp_path, name, experts, shares):
    config = tiny.read_config(tiny_model(name, aligned=True))
    text = config.get("text_config", config)
    wider = {"hidden_size": 512, "intermediate_size": 1024, "moe_intermediate_size": 256, "vocab_size": 1024}
    wider |= {"num_attention_heads": 16, "num_key_value_heads": 4, "moe_hidden_size": 256}
    wider |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "shared_expert_intermediate_size": 256}
    wider |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 16)
    text |= {key: value for key, value in wider.items() if key in text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (whole,) = ranks_of(tmp_path, "--random-weights", "--text-only")
    flags = [
        "--ranks",
        len(shares),
        "--shares",
        ",".join(map(str, shares)),
        "--experts",
        experts,
        "--text-only",
    ]
    # All ranks repeat the norms and routers, and latent attention's two narrow projections and one cache.
    latent = sum(text.get(key, 0) for key in ["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim"])
    repeated = 4 * latent * text["hidden_size"] * text["num_hidden_layers"]
    for rank, share in zip(ranks_of(tmp_path, "--random-weights", *TENSOR, *flags), shares, strict=True):
        most = share / sum(shares) + 0.01
        assert rank["weights_bytes"] - repeated < most * (whole["weights_bytes"] - repeated)
        assert latent or rank["cache_bytes"] < most * whole["cache_bytes"]


def test_keys_are_repeated_where_there_are_too_few_heads(tiny_model):
    model = tiny_model("llama", aligned=True)
    (whole,) = ranks_of(model)
    assert [rank["cache_bytes"] for rank in ranks_of(model, *SPLITS["4"])] == [whole["cache_bytes"] // 2] * 4


@pytest.mark.parametrize(
    ("name", "placed"), [("muse_spark", "whole"), ("qwen3_moe", "sliced"), ("llama", None)]
)
def test_experts_that_are_normalised_stay_whole(tiny_model, name, placed):
    assert ranks_of(tiny_model(name, aligned=True), *SPLITS["2"])[1].get("experts") == placed


@pytest.mark.parametrize("split", SPLITS)
def test_replies_are_those_of_one_rank(tiny_model, split):
    question = "generate", "--model", tiny_model("muse_spark", text=True), "--prompt", "Hi", "--precise"
    assert yoke_json(*question, *SPLITS[split])["tokens"] == yoke_json(*question)["tokens"]


def test_over_ssh_between_two_hosts(two_hosts, tiny_model):  # noqa: F811
    """Ranks on one host share memory and the others use TCP, which changes no bit."""
    question = tiny_model("muse_spark"), tiny.TOKENS, *TENSOR
    there = logits(*question, "--hosts", f"{two_hosts.both},{two_hosts.both}", program=two_hosts.yoke)
    assert there.tobytes() == logits(*question, "--ranks", 4).tobytes()
    two_hosts.assert_idle()


@pytest.mark.full
def test_a_narrow_muse_spark_on_a_mesh_of_four_with_two_cables_a_pair(tiny_copy, tmp_path):
    source = tiny_copy("muse_spark", text=True, aligned=True, num_hidden_layers=62, num_local_experts=16)
    # With residual gates half open, a dozen random layers blow any rounding up, also against transformers.
    tensors = load_file(source / "model.safetensors")
    tensors |= {name: gate / 3 - 0.9 for name, gate in tensors.items() if name.endswith("residual_gate.gate")}
    save_file(tensors, source / "model.safetensors")
    model, mesh = tmp_path / "nvfp4", Cabling(tmp_path, ranks=4, cables=2)
    yoke("convert", "--hf-path", source, "--mlx-path", model, "-q", "--q-mode", "nvfp4")
    cabled = *TENSOR, "--hostfile", mesh.hostfile
    question = model, tiny.TOKENS, "--precise"
    alone = logits(*question)
    assert alone.std() > 0.1 and distance(logits(*question, *cabled), alone) < 1e-3

    question = "generate", "--model", model, "--prompt", "Hello " * 30, "-m", 8
    reply = yoke_json(*question, *cabled)
    assert reply["tokens"] == yoke_json(*question, *SPLITS["4"], "--backend", "ring")["tokens"]
    assert [rank["layers"] for rank in reply["ranks"]] == [62] * 4
    assert (
        sum(link.startswith("RDMA over 2 cables") for rank in reply["ranks"] for link in rank["links"]) == 12
    )
    assert len(mesh.meters()) == 24 and all(meter.bytes for meter in mesh.meters().values())


def test_links_are_reported_and_a_fallback_is_announced(tiny_model, tmp_path):
    question = "benchmark", "--model", tiny_model("llama"), "-p", 1, "-g", 1, "-n", 1
    report = yoke(*question, *SPLITS["3"]).stderr
    assert "to ranks 1-2: shared memory" in report and "warning" not in report
    mesh = Cabling(tmp_path, ranks=2, apart=True, quirks="down")
    report = yoke(*question, "--hostfile", mesh.hostfile, "--backend", "auto").stderr
    assert "warning: rank 0 reaches rank 1 on Localhost by TCP, encrypted; RDMA through rdma_0_1_0" in report


def test_a_batch_is_halved_too(tiny_model):
    sizes = "-p", 50, "-g", 3, "-b", 5, "-n", 1
    assert (
        yoke_json("benchmark", "--model", tiny_model("qwen3_5"), *sizes, *SPLITS["2"])["generation_tps"] > 0
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--stages", 2], "2 stages cannot have equally many of 3 ranks"),
        (["--stages", 4], "4 stages cannot have equally many of 3 ranks"),
        (["--pipeline", "--stages", 1], "ask for tensor parallelism"),
        (["--shares", "1,2"], "must be 3 positive numbers"),
        (["--shares", "1,0,2"], "must be 3 positive numbers"),
        (["--shares", "1,x,2"], "must be 3 positive numbers"),
        ([*TENSOR, "--shares", "1000,1,1"], "rank 1: its shard is too small"),
    ],
)
def test_an_impossible_plan_is_refused(tiny_model, flags, cause):
    question = "benchmark", "--model", tiny_model("llama"), "-p", 1, "-g", 1, "--ranks", 3
    assert cause in yoke(*question, *flags, status=1).stderr
