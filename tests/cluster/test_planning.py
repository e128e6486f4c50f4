"""`yoke plan`, and the plans that runs make. bench/planning.py holds the estimates against real runs."""

import json
import random
import re
import runpy
import sys

import pytest
import tiny
from support import ROOT, SHARED, YOKE, assert_same, distance, logits, needs_shared, run, yoke, yoke_json

shapes = runpy.run_path(str(ROOT / "bench" / "shapes.py"))
QWEN, MISTRAL, MUSE = shapes["LARGE_SHAPES"]
GB = 1e9


def as_cpus(preset, count=1):
    """With the preset's speeds, but holding weights and cache as our CPU does."""
    return json.dumps([{"preset": preset, "count": count, "device": "cpu"}])


@pytest.fixture
def plan(tmp_path):
    def ask(name, machines, *flags, status=0):
        machines = machines if isinstance(machines, str) else json.dumps(machines)
        model = shapes["write_config"](name, tmp_path)
        result = yoke_json("plan", "--model", model, "--machines", machines, *flags, status=status)
        spare = [
            rank["limit_bytes"] - rank["device_memory_bytes"] - rank["reserved_bytes"]
            for rank in result["ranks"]
        ]
        assert result["fits"] == (min(spare) >= 0)
        return result

    return ask


def each(result, key):
    return [rank[key] for rank in result["ranks"]]


@pytest.mark.parametrize(
    ("name", "weights", "cache", "most"), [(QWEN, 53.8, 4.45, 60), (MISTRAL, 128.2, 23.6, 154)]
)
def test_65536_tokens_on_one_mac(plan, name, weights, cache, most):
    result = plan(name, "m5-ultra-512", "--context", 65536)
    assert result["weights_bytes"] / GB == pytest.approx(weights, rel=0.002)
    assert each(result, "cache_bytes")[0] / GB == pytest.approx(cache, rel=0.002)
    assert weights + cache < each(result, "memory_bytes")[0] / GB <= most


def test_muse_fits_on_two_macs_only_when_quantised(plan):
    whole = plan(MUSE, "2xm5-ultra-512", status=1)
    assert whole["weights_bytes"] > 1.6e12
    assert whole["missing_bytes"] == pytest.approx(
        whole["weights_bytes"] - sum(each(whole, "limit_bytes")), rel=0.01
    )
    assert whole["remedies"] == ["--quantize affine8", "2 more machines like rank 0"]
    assert plan(MUSE, "2xm5-ultra-512", "--quantize", "nvfp4")["fits"]
    published = plan(MUSE, "2xm5-ultra-512", *shapes["MUSE_NVFP4"])
    routers = 62 * 256 * 8192 * 2  # its files have them in F32, which the config does not say
    assert (published["weights_bytes"] + routers) / GB == pytest.approx(528.9, abs=0.1)
    four = [MUSE, as_cpus("m5-ultra-512", 4), *shapes["MUSE_NVFP4"], "--split", "tensor"]
    assert (plan(*four)["experts"], plan(*four, "--link", "10gbe")["experts"]) == ("sliced", "whole")
    assert plan(MUSE, "4xstrix-halo-512", *four[2:], "--link", "10gbe")["experts"] == "sliced"


@needs_shared
@pytest.mark.parametrize(
    ("name", "file"), [(QWEN, "Qwen3.8-27B"), (MISTRAL, "Mistral-Medium-3.5"), (MUSE, "Muse-Spark")]
)
def test_the_published_configs_plan_as_our_shapes_do(plan, name, file):
    (config,) = (SHARED / "configs").glob(f"{file}*")
    ours = plan(name, "8xm5-ultra", "--context", 65536)
    flags = ["--machines", "8xm5-ultra", "--context", 65536, "--text-only"]
    theirs = yoke_json("plan", "--model", config, *flags)
    assert each(theirs, "memory_bytes") == pytest.approx(each(ours, "memory_bytes"), rel=1e-3)


def test_the_documented_errors_beside_apples_table_are_current():
    table = run(
        sys.executable, ROOT / "bench" / "apple_table.py", env={"YOKE_BUILD": str(YOKE.parent)}
    ).stdout
    assert table.count("%") == 14
    assert all(part in (ROOT / "docs/performance.md").read_text() for part in table.split("\n\n"))


def test_the_links_decide_the_split(plan):
    assert plan(QWEN, "4xm5-ultra")["stages"] == 1
    assert plan(QWEN, "4xm5-ultra", "--link", "1gbe")["stages"] == 4
    islands = plan(QWEN, {"machines": json.loads(as_cpus("m5-ultra", 4)), "links": ["tb5", "1gbe", "tb5"]})
    assert (islands["split"], each(islands, "stage")) == ("tensor", [0, 0, 1, 1])
    others = {other["stages"]: other for other in islands["other_splits"]}
    assert others[4]["bottleneck"] == "memory bandwidth" and others[1]["bottleneck"].startswith("link")
    assert islands["generation_tps"] > max(other["generation_tps"] for other in others.values())


def test_faster_machines_get_more_until_they_are_full(plan):
    def machines(memory):
        return [
            {"memory_gb": memory, "bandwidth_gb_s": 900, "tflops": 90},
            {"memory_gb": 500, "bandwidth_gb_s": 300, "tflops": 30},
        ]

    assert each(plan(MISTRAL, machines(500), "--split", "tensor"), "share") == pytest.approx([0.75, 0.25])
    assert each(plan(MISTRAL, machines(500), "--split", "pipeline"), "layers") == [66, 22]
    for split in ["tensor", "pipeline"]:
        assert 30 < each(plan(MISTRAL, machines(50), "--split", split), "weights_bytes")[0] / GB < 48


def test_it_says_when_fewer_machines_are_faster(plan):
    macs = as_cpus("m5-ultra-96", 2)
    mixed = plan(QWEN, ["strix-halo", *json.loads(macs)])
    assert mixed["fewer_machines"]["ranks"] == [1, 2]
    assert mixed["fewer_machines"]["generation_tps"] == plan(QWEN, macs)["generation_tps"]
    assert plan(QWEN, "4xm5-ultra")["fewer_machines"] is None


def test_every_remedy_works(plan):
    tight = [MISTRAL, as_cpus("strix-halo-192"), "--context", 100_000]
    assert plan(*tight, status=1)["remedies"][1:] == [
        "--kv-bits 8",
        "--quantize affine6",
        "1 more machine like rank 0",
    ]
    for remedy in plan(*tight, status=1)["remedies"][:3]:
        assert plan(*tight, *remedy.split())["fits"]
    assert plan(MISTRAL, "2xstrix-halo-192", "--context", 100_000)["fits"]


@pytest.mark.parametrize("seed", range(12))
def test_the_longest_context_is_exact_on_any_cluster(plan, seed):
    rng = random.Random(seed)
    parts = [rng.uniform(1, 4) for _ in range(rng.choice([1, 2, 3, 4, 6, 12]))]
    total = rng.uniform(152, 190)
    machines = [
        {
            "memory_gb": total * part / sum(parts),
            "bandwidth_gb_s": rng.uniform(100, 900),
            "tflops": rng.uniform(5, 90),
        }
        for part in parts
    ]
    flags = [MISTRAL, machines, "--split", rng.choice(["tensor", "pipeline"])]
    longest = plan(*flags)["longest_context"]
    full = plan(*flags, "--context", longest)
    assert sum(rank["layers"] * rank["share"] for rank in full["ranks"]) == pytest.approx(88)
    assert sum(each(full, "weights_bytes")) >= full["weights_bytes"]
    model = shapes["LARGE_SHAPES"][MISTRAL]
    assert longest < model["max_position_embeddings"]
    assert plan(*flags, "--context", longest + 1, status=1)["missing_bytes"] > 0


def test_64_ranks(plan):
    result = plan(MUSE, "32xm5-ultra-96,32xm3-ultra-64")
    assert len(result["ranks"]) == 64 and len(result["other_splits"]) == 6


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5", "muse_spark", "deepseek_v3"])
@pytest.mark.parametrize(
    "split", [["--pipeline"], ["--stages", 2], ["--split", "tensor", "--experts", "whole"]]
)
def test_a_run_holds_the_weights_and_cache_that_were_planned(tiny_model, name, split):
    flags = ["--model", tiny_model(name), "--shares", "3,2,2,1", "--experts", "sliced", *split]
    planned = yoke_json("plan", *flags, "--machines", as_cpus("m3-ultra", 4), "--context", 128)
    real = yoke_json("benchmark", *flags, "--ranks", 4, "-p", 120, "-g", 8, "-n", 1)
    assert planned["from_headers"]
    for key in ["layers", "cache_bytes"]:
        assert each(planned, key) == each(real, key)
    assert each(planned, "weights_bytes") == pytest.approx(each(real, "weights_bytes"), rel=0.01)


@pytest.fixture(scope="module")
def middling(tmp_path_factory):
    """170 MB of weights."""
    folder = tmp_path_factory.mktemp("middling")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 13, "vocab_size": 2048}
    (folder / "config.json").write_text(json.dumps(shapes["SHAPES"]["Qwen3-0.6B"] | sizes))
    return folder


def test_two_ranks_run_what_neither_could_alone(middling):
    flags = ["--random-weights", "--precise", "--prefill-step-size", 16]
    for limit in ["56MB", "168MB"]:
        refusal = yoke(
            "logits",
            "--model",
            middling,
            *flags,
            "--tokens",
            1,
            "--output",
            middling / "no",
            "--memory-limit",
            limit,
            status=1,
        )
        assert "does not fit by" in refusal.stderr
    alone = logits(middling, tiny.TOKENS[:20], *flags)
    flags += ["--ranks", 2, "--memory-limit", "56MB,168MB"]
    assert_same(logits(middling, tiny.TOKENS[:20], *flags, "--pipeline"), alone)
    for split in ["tensor", "auto"]:
        assert distance(logits(middling, tiny.TOKENS[:20], *flags, "--split", split), alone) < 1e-3


def test_a_prompt_that_cannot_fit_is_refused_with_the_length_that_would(middling):
    flags = ["--model", middling, "--random-weights", "--memory-limit", "300MB"]
    message = yoke("benchmark", *flags, "-p", 9000, "-g", 1, status=1).stderr
    longest = yoke_json("plan", *flags, "--machines", as_cpus("m3-ultra"))["longest_context"]
    assert f"with 9001 tokens, though it does with {longest}" in message


def test_real_ranks_are_timed_and_can_be_planned_for_again(middling, tmp_path):
    measured = yoke_json("plan", "--model", middling, "--ranks", 2, "--threads", 1)
    assert measured["measured_machines"] and measured["estimated"] and not measured["from_headers"]
    assert len(measured["cluster"]["links"]) == 2
    (tmp_path / "mine.json").write_text(json.dumps(measured))
    again = yoke_json("plan", "--model", middling, "--machines", tmp_path / "mine.json")
    assert again["generation_tps"] == pytest.approx(measured["generation_tps"], rel=1e-6)


def test_the_text_has_the_ranks_and_calls_estimates_so(tmp_path):
    model = shapes["write_config"](QWEN, tmp_path)
    text = yoke("plan", "--model", model, "--machines", "2xm5-ultra-96 + DGX-Spark-128GB").stdout
    assert all(
        part in text for part in ["dgx-spark-128", "Estimates", "* pipeline", "  tensor", "Fewer machines"]
    )
    done = yoke("plan", "--model", model, "--machines", "strix-halo-32", status=1)
    assert "It does not fit, by 28." in done.stdout and "--quantize affine5" in done.stdout
    assert "rank 0 on strix-halo-32 needs 53.8 GB" in done.stderr


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--machines", "2xm9"], 1, "'m9' is no machine"),
        (["--machines", "m5-ultra-0"], 1, "is no machine"),
        (["--machines", "0xm5-ultra"], 1, "1 to 128 machines"),
        (["--machines", "100xm5-ultra,29xm3-ultra"], 1, "1 to 128 machines"),
        (["--machines", ","], 1, "at least one"),
        (["--machines", "absent.json"], 1, "absent.json"),
        (["--machines", '[{"memory_gb": 8, "tflops": 1}]'], 1, "machine 1: bandwidth_gb_s is missing"),
        (["--machines", '[{"preset": "m5-ultra", "memory": 8}]'], 1, "'memory' is no member"),
        (["--machines", '[{"preset": "m5-ultra", "tflops": "8"}]'], 1, "tflops must be a number"),
        (["--machines", '{"machines": ["m5-ultra"], "links": ["tb5", "tb5"]}'], 1, "each of the 1 machines"),
        (["--machines", '{"machines": ["m5-ultra"], "link": "wifi"}'], 1, "'wifi' is no link"),
        (["--machines", "m5-ultra", "--context", 300_000], 1, "beyond the model's context of 262144"),
        (["--machines", "3xm5-ultra", "--stages", 2], 1, "2 stages cannot"),
        (["--machines", "3xm5-ultra", "--memory-limit", "1GB,2GB"], 1, "2 values for 3 ranks"),
        (["--machines", "m5-ultra", "--memory-limit", "1GB,"], 2, "one for each rank"),
        (["--machines", "m5-ultra", "--ranks", 2], 2, "contradicts"),
        (["--link", "tb5"], 2, "needs --machines"),
    ],
)
def test_bad_input_is_named(tmp_path, flags, status, words):
    done = yoke("plan", "--model", shapes["write_config"](QWEN, tmp_path), *flags, status=status)
    assert words in done.stderr and not done.stdout


@pytest.mark.parametrize("macs", [2, 4])
def test_muse_as_published_plans_at_its_stored_size_on_macs(plan, macs):
    result = plan(MUSE, f"{macs}xm5-ultra", *shapes["MUSE_NVFP4"], "--split", "pipeline")
    padding = sum(each(result, "device_memory_bytes")) - sum(each(result, "memory_bytes"))
    assert sum(each(result, "weights_bytes")) == pytest.approx(result["weights_bytes"], rel=1e-4)
    # Each row has its matrix's global scale.
    assert padding < 0.002 * result["weights_bytes"] and each(result, "weight_error") == [0] * macs


def test_a_mac_has_what_metal_offers_and_the_sysctl_gives_it_more(plan):
    assert each(plan(QWEN, "m3-ultra-512"), "limit_bytes") == [460 << 30]
    assert (
        "`sudo sysctl iogpu.wired_limit_mb=61440` on each Mac of 64 GB"
        in plan(QWEN, "m4-pro-mini", status=1)["remedies"]
    )
    assert plan(QWEN, "m4-pro", "--memory-limit", 56 << 30)["fits"]
    for machines, flags in [("m4-pro", ["--memory-limit", "40GB"]), ("rtx-5090", []), ("m4-32", [])]:
        assert "sysctl" not in str(plan(QWEN, machines, *flags, status=1)["remedies"])


@pytest.mark.parametrize(
    ("machine", "best"),
    [("m4-max-48", "affine8"), ("m4-32", "affine6"), ("rtx-4090-20", "affine5"), ("m2-24", "nvfp4")],
)
def test_the_best_format_that_fits_is_suggested(plan, machine, best):
    assert f"--quantize {best}" in plan(QWEN, machine, "--context", 1024, status=1)["remedies"]


def test_mixed_macs_get_the_older_thunderbolt(plan):
    links = plan(QWEN, "m5-ultra,m4-max,m1-max,h100")["cluster"]["links"]
    assert [link["speed_gb_s"] for link in links] == pytest.approx([6.3, 2, 1.17, 1.17])


def test_the_columns_of_memory_add_up(tmp_path):
    model = shapes["write_config"](QWEN, tmp_path)
    text = yoke(
        "plan", "--model", model, "--machines", "m1-max,strix-halo,h100", "--quantize", "affine3"
    ).stdout
    rows = [[float(cell) for cell in re.findall(r"([\d.]+) GB", line)] for line in text.splitlines()]
    rows = [row for row in rows if len(row) == 6]
    assert len(rows) == 3 and all(sum(row[:4]) == pytest.approx(row[4]) for row in rows) and rows[1][3] > 0
