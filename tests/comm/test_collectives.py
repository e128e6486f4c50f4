"""Conformance and failures on each kind of link. In a "line", only neighbouring ranks reach each other."""

import re
import signal

import pytest
from support import BUILD, run, tool, yoke, yoke_json

CONFORMANCE, FAULTS = tool("comm/tool_conformance"), tool("comm/tool_faults")
LINKS = {"shm": "shared memory", "ring": "TCP", "line": "TCP"}


@pytest.fixture
def start_job(start_rank, free_addresses):
    def start(kind, count, *command):
        *addresses, closed = free_addresses(count + 1)
        ranks = []
        for rank in range(count):
            told = [
                closed if kind == "line" and abs(peer - rank) > 1 else own
                for peer, own in enumerate(addresses)
            ]
            ranks.append(start_rank(rank, told, *command, YOKE_BACKEND="shm" if kind == "shm" else "ring"))
        return ranks

    return start


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", LINKS)
def test_conformance(start_job, kind, count):
    for rank, process in enumerate(start_job(kind, count, CONFORMANCE, "--seed", count)):
        *links, verdict = process.finish().splitlines()
        assert verdict.startswith(f"rank {rank} of {count} passed")
        for peer, link in zip((peer for peer in range(count) if peer != rank), links, strict=True):
            way = f"forwarded by rank {rank + (1 if peer > rank else -1)}, over "
            forwarded = kind == "line" and abs(peer - rank) > 1
            assert link == f"rank {rank} to rank {peer}: {way * forwarded}{LINKS[kind]}"


@pytest.mark.parametrize(("kind", "count"), [("shm", 2), ("shm", 5), ("ring", 2), ("ring", 3), ("line", 4)])
@pytest.mark.full
def test_256_megabytes_need_little_more_memory(start_job, kind, count):
    for process in start_job(kind, count, CONFORMANCE, "--largest", 256 << 20):
        before, after = map(int, re.search(r"passed.* from (\d+) to (\d+) MiB", process.finish()).groups())
        assert after - before < 256 + 48


def test_a_group_of_one_conforms():
    assert run(CONFORMANCE).stdout.startswith("rank 0 of 1 passed")


@pytest.mark.parametrize("kind", ["ring", "line"])
@pytest.mark.parametrize(
    ("scene", "words"),
    [
        ("count", ["all_sum of 1000000 F32", "all_sum of 4 F32"]),
        ("type", ["all_sum of 1000000 F32", "all_sum of 1000000 I32"]),
        ("operation", ["all_sum of 1000000 F32", "called barrier"]),
        ("root", ["broadcast of 4 bytes from rank 0", "broadcast of 4 bytes from rank 1"]),
        ("argument", ["99 is not a yoke_type"]),
    ],
)
def test_every_rank_learns_of_a_mismatched_call(start_job, kind, scene, words):
    for process in start_job(kind, 4, FAULTS, scene):
        error, later = process.finish().splitlines()
        assert all(word in error for word in words), error
        assert later == "an earlier collective of this group failed"


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("kind", LINKS)
def test_a_rank_killed_among_sums_is_named_by_all(start_job, kind, victim):
    ranks = start_job(kind, 4, FAULTS, "forever")
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 4
    ranks.pop(victim).kill()
    for process in ranks:
        assert re.search(rf"rank {victim} on 127.0.0.1(:|, and) it closed the connection", process.finish())


@pytest.mark.parametrize("kind", LINKS)
def test_a_frozen_rank_is_named_at_the_timeout(start_job, kind):
    *ranks, frozen = start_job(kind, 3, FAULTS, "freeze")
    assert frozen.stdout.readline() == "frozen\n"
    for process in ranks:
        assert "rank 2 on 127.0.0.1 sent no message within 1 s" in process.stdout.readline()
    frozen.send_signal(signal.SIGKILL)
    for process in ranks:
        process.finish()


@pytest.mark.parametrize("kind", LINKS)
def test_groups_fail_and_end_without_harm_to_others(start_job, kind):
    first, *others = (process.finish() for process in start_job(kind, 3, FAULTS, "apart"))
    assert first.splitlines() == [
        "rank 2 on 127.0.0.1 sent 4 bytes, but 8 were expected",
        "lost rank 2 on 127.0.0.1: it left the group",
    ]
    assert others == ["", ""]


@pytest.mark.parametrize("kind", LINKS)
def test_a_thread_that_waits_for_a_message_holds_up_no_collective(start_job, kind):
    assert [process.finish() for process in start_job(kind, 3, FAULTS, "overtake")] == ["300\n"] * 3


def test_a_rank_that_is_leaving_still_forwards(start_job):
    first, _, last, _ = (process.finish() for process in start_job("line", 4, FAULTS, "linger"))
    assert (first, last) == ("lost rank 1 on 127.0.0.1: it left the job\n", "7\n")


def test_the_example():
    lines = yoke("launch", "-p", 0, "-n", 3, "--", BUILD / "examples/all_sum").stdout.splitlines()
    assert sorted(lines) == [
        *(f"link to rank {peer}: shared memory" for peer in (1, 2)),
        *(f"rank {rank} of 3: pi is about 3.141592654" for rank in range(3)),
    ]


def test_the_benchmark_reports_each_size():
    result = yoke_json("benchmark", "--comm", "--ranks", 3, "--peer", 2, "--backend", "ring", "--largest", 63)
    assert [(link["rank"], link["link"]) for link in result["links"]] == [(1, "TCP"), (2, "TCP")]
    assert [row["bytes"] for row in result["sizes"]] == [4, 16]
    for row in result["sizes"]:
        for call in "message", "all_sum":
            assert row[f"{call}_gb_s"] == pytest.approx(row["bytes"] / row[f"{call}_us"] / 1e3)
    table = yoke("benchmark", "--comm", "--ranks", 2, "--largest", 4)
    assert [line.split()[0] for line in table.stdout.splitlines()] == ["Bytes", "4"]
    assert "Rank 0 to rank 1 on 127.0.0.1: shared memory" in table.stderr


def test_the_benchmark_explains_bad_flags():
    assert "needs two ranks" in yoke("benchmark", "--comm", status=1).stderr
    assert "multiple of 4" in yoke("benchmark", "--comm", "--smallest", 6, status=2).stderr
    assert "ranks 0 to 1" in yoke("benchmark", "--comm", "--ranks", 2, "--peer", 2, status=1).stderr
