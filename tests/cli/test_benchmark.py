"""What `yoke benchmark` reports beside speed: work against limits, sweeps, energy, profiles and traces."""

import json
import os
import re
import threading
from itertools import count, pairwise

import pytest
import tiny
from support import YOKE, needs_root, run, yoke, yoke_json

LAYERS, HIDDEN, INNER, HEADS, SHARED_HEADS, VOCABULARY = 4, 256, 512, 4, 2, 1024
ATTENTION = 2 * HIDDEN * HIDDEN * (HEADS + SHARED_HEADS) // HEADS  # a layer's weights
MLP, HEAD = 3 * HIDDEN * INNER, HIDDEN * VOCABULARY
CACHED = LAYERS * 2 * HIDDEN * SHARED_HEADS // HEADS * 2  # bytes a token
CONFIG = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": SHARED_HEADS,
    "head_dim": HIDDEN // HEADS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": INNER,
}


@pytest.fixture
def question(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return ["benchmark", "--model", tmp_path, "--random-weights", "-n", 1]


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


def slices(trace, name, rank):
    events = json.loads(trace.read_text())["traceEvents"]
    return [(e["ts"], e["ts"] + e["dur"]) for e in events if (e["name"], e["pid"]) == (name, rank + 1)]


@pytest.mark.parametrize("ranks", [[], ["--ranks", 2], ["--ranks", 2, "--split", "tensor"]])
def test_shares_come_from_the_work_of_a_token(question, ranks):
    result = yoke_json(*question, "-p", 99, "-g", 3, *ranks)
    matrices = LAYERS * (ATTENTION + MLP)
    read = 2 * (matrices + HEAD) + 101 * CACHED
    products = matrices + HEAD / 99 + 50 * LAYERS * 2 * HIDDEN
    assert result["generation_bytes_per_token"] == pytest.approx(read)
    assert result["prompt_multiply_adds_per_token"] == pytest.approx(products)
    assert result["generation_share"] == pytest.approx(
        read * result["generation_tps"] / result["read_bandwidth"]
    )
    assert result["prompt_share"] == pytest.approx(
        products * result["prompt_tps"] / result["float_multiply_adds"]
    )
    assert result["ttft_s"] == pytest.approx(99 / result["prompt_tps"])
    assert "profile" not in result and "depths" not in result


@pytest.mark.parametrize("batch, experts", [(1, 2), (2, 3.5)])
def test_a_step_reads_only_the_experts_that_it_picks(question, tmp_path, batch, experts):
    tiny.edit_config(tmp_path, **EXPERTS)
    result = yoke_json(*question, "-p", 9, "-g", 1, "-b", batch)
    weights = LAYERS * (ATTENTION + 8 * HIDDEN + experts * MLP) + HEAD
    assert result["generation_bytes_per_token"] == pytest.approx(2 * weights / batch + 10 * CACHED)


def test_a_sweep_has_figures_for_each_depth(question):
    result = yoke_json(*question, "-p", 4, "-g", 1, "--depth", "0,100,300")
    reads = [one["generation_bytes_per_token"] for one in result["depths"]]
    assert [one["depth"] for one in result["depths"]] == [0, 100, 300]
    assert [read - reads[0] for read in reads] == [0, 100 * CACHED, 300 * CACHED]
    assert result["generation_tps"] == result["depths"][0]["generation_tps"]
    assert yoke(*question, "-p", 4, "-g", 0, "--depth", "1,2").stdout.count("Medians at depth") == 2
    for wrong in ["", "4,", "8,4", "-1", "1x", "9" * 30, ",".join(map(str, range(33)))]:
        assert "--depth takes" in yoke(*question, "--depth", wrong, status=2).stderr


DELTA_NET = {"model_type": "qwen3_5_text", **tiny.QWEN3_5}


@pytest.mark.parametrize("kind", [{}, {"model_type": "mistral", "sliding_window": 20}, DELTA_NET])
def test_each_depth_is_computed_once(question, tmp_path, kind):
    tiny.edit_config(tmp_path, **kind)
    flags = ["-p", 100, "-g", 2, "-n", 2, "-b", 2, "--depth", "70,200", "--ranks", 2]
    said = yoke(*question, *flags, env={"TMPDIR": str(tmp_path)}).stderr
    assert re.findall(r"Computing (\d+) tokens", said) == ["70", "130"]
    assert os.listdir(tmp_path) == ["config.json"]


def assert_slices_nest(trace):
    """Perfetto drops a slice that only partly overlaps another of its thread."""
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    open_ends = {event["tid"]: [] for event in events}
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        ends, start = open_ends[event["tid"]], round(event["ts"] * 1000)
        while ends and ends[-1] <= start:
            ends.pop()
        ends.append(start + round(event["dur"] * 1000))
        assert ends[-1] == min(ends), event


@pytest.mark.parametrize(
    "ranks, idle",
    [([], {"between steps"}), (["--ranks", 2, "--split", "tensor"], {"waiting", "exchange"})],
)
def test_a_profile_accounts_for_all_the_time(question, tmp_path, ranks, idle):
    done = yoke(*question, "-p", 200, "-g", 5, "-n", 2, "--profile", "--json", *ranks, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert slices(tmp_path / result["trace"], "attention", 0)
    assert_slices_nest(tmp_path / result["trace"])
    for phase, steps in [("prompt", 2), ("generation", 10)]:
        profile = result["profile"][phase]
        assert len(profile["ranks"]) == len(result["ranks"])
        assert profile["ranks"][0]["sampling"]["calls"] == steps
        assert sum(t["seconds"] for t in profile["ranks"][0].values()) == pytest.approx(profile["seconds"])
        for rank, times in enumerate(profile["ranks"]):
            assert times.keys() >= {"attention", "matmul mlp.down_proj", *idle}
            assert times["head"]["calls"] == steps
            assert f"Profile of the {phase}, rank {rank}" in done.stderr
    assert result["profile"]["generation"]["ranks"][-1]["attention"]["calls"] == 10 * LAYERS


def assert_steps_go_down_the_pipeline(trace):
    doubt = json.loads(trace.read_text())["otherData"]["clock_doubt_us"]
    first, second = slices(trace, "layers", 0), slices(trace, "layers", 1)
    ((start, end),) = slices(trace, "prompt", 0)
    assert len(first) == len(second) > 8
    assert all(a[1] <= b[0] + doubt for a, b in zip(first, second, strict=True))
    assert start <= first[0][0] and second[-1][1] <= end + doubt
    return first, second


def test_the_trace_of_a_pipeline_shows_its_stages_overlapping(question, trace):
    yoke(*question, "-p", 4000, "-g", 0, "--ranks", 2, "--trace", trace)
    first, second = assert_steps_go_down_the_pipeline(trace)
    assert any(a[0] < b[1] and b[0] < a[1] for a in first for b in second)


@needs_root
def test_ranks_with_other_clocks_are_aligned(question, trace):
    if run("sh", "-c", "unshare --time --fork true", status=None).returncode:
        pytest.skip("needs time namespaces")
    shifted = 'exec unshare --time --fork --monotonic "$((MLX_RANK * 5000))" "$@"'
    flags = ["-p", 512, "-g", 0, "--trace", trace]
    yoke("launch", "-n", 2, "--backend", "ring", "--", "sh", "-c", shifted, "sh", YOKE, *question, *flags)
    assert_steps_go_down_the_pipeline(trace)


def test_a_trace_is_bounded_and_keeps_whole_steps_longest(question, trace):
    depths = ",".join(map(str, range(32)))  # each has a 32nd of the room
    yoke(*question, "-p", 0, "-g", 80, "--depth", depths, "--trace", trace, "--quantize", "nvfp4")
    written = json.loads(trace.read_text())
    events = [event for event in written["traceEvents"] if event["ph"] == "X"]
    assert written["otherData"]["dropped_events"] > 0
    assert len(events) <= 250_000 / 2 and trace.stat().st_size < 200 * len(events)
    steps = slices(trace, "layers", 0)
    assert len(steps) == 32 * 80 and all(a[1] <= b[0] for a, b in pairwise(steps))


def test_a_failure_leaves_no_trace(question, trace, tmp_path):
    assert "nowhere" in yoke(*question, "--trace", tmp_path / "nowhere/trace.json", status=1).stderr
    assert "does not fit" in yoke(*question, "--trace", trace, "--memory-limit", "1MB", status=1).stderr
    assert os.listdir(tmp_path) == ["config.json"]


def count_a_joule_for_each_reading(path):
    for joules in count():
        with open(path, "w") as pipe:
            os.mkfifo(f"{path}.next")
            os.rename(f"{path}.next", path)
            print(joules * 10**6, file=pipe)


def test_energy_is_counted_once_for_a_machine(question, tmp_path):
    flags, environment = ["-p", 8, "-g", 8, "--ranks", 2], {"YOKE_SYSFS": str(tmp_path)}
    assert "no energy counter" in yoke(*question, *flags, env=environment).stderr
    assert yoke_json(*question, *flags, env=environment)["generation_watts"] is None
    zone = tmp_path / "class/powercap/intel-rapl:0"
    zone.mkdir(parents=True)
    (zone / "name").write_text("package-0\n")
    os.mkfifo(zone / "energy_uj")
    threading.Thread(target=count_a_joule_for_each_reading, args=[zone / "energy_uj"], daemon=True).start()
    result = yoke_json(*question, *flags, env=environment)
    assert [machine["counters"] for machine in result["energy"]] == [["package-0"]]
    for phase in ["prompt", "generation"]:
        watts = result[f"{phase}_joules_per_token"] * result[f"{phase}_tps"]
        assert result[f"{phase}_watts"] == pytest.approx(watts) and watts > 0
