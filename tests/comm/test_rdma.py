"""Whole jobs over RDMA, on the shim. test_rdma.c tests one cable."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from comm.rdma_shim import BROKEN, SOUND, UNPLUGGED, Cabling
from hosts import eventually
from serving import serving
from support import YOKE, tool, yoke, yoke_json

GROUP = tool("comm/tool_group")


def conform(cabling, largest=200_000, *flags, status=0):
    program = [tool("comm/tool_conformance"), "--largest", largest]
    done = yoke("launch", "-p", 0, "--hostfile", cabling.hostfile, *flags, "--", *program, status=status)
    assert status or done.stdout.count(" passed") == len(cabling.hosts)
    return done


def links(done):
    return {(int(a), int(b)): way for a, b, way in re.findall(r"rank (\d) to rank (\d): (.*)", done.stdout)}


@pytest.mark.parametrize("cables", [1, 2])
@pytest.mark.parametrize("ring", [False, True], ids=["jaccl", "jaccl-ring"])
@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
@pytest.mark.full
def test_conformance(tmp_path, ranks, ring, cables):
    cabling = Cabling(tmp_path, ranks, cables, ring=ring)
    ways = links(conform(cabling, 2 << 20))
    direct = 2 * ranks if ring and ranks > 2 else ranks * (ranks - 1)
    assert sum(way.startswith("RDMA") for way in ways.values()) == direct
    meters = cabling.meters().values()
    assert len(meters) == direct * cables and all(meter.bytes and not meter.dropped for meter in meters)


@pytest.mark.parametrize(("ranks", "ring", "cables"), [(2, False, 1), (4, True, 2)])
@pytest.mark.full
def test_conformance_at_256_mb(tmp_path, ranks, ring, cables):
    conform(Cabling(tmp_path, ranks, cables, ring=ring), 256 << 20)


@pytest.mark.parametrize(
    "quirks", ["remote-access,late-receives,mtu-1024,no-events", "source-gid-1,shallow,no-flow-control"]
)
def test_conformance_with_loss_and_damage_on_other_drivers(tmp_path, quirks):
    cabling = Cabling(tmp_path, 4, 2, ring=True, quirks=quirks, loss=0.01, damage=0.01)
    conform(cabling)
    meters = cabling.meters().values()
    assert sum(meter.dropped for meter in meters) > 20 and sum(meter.damaged for meter in meters) > 20


@pytest.mark.parametrize("split", ["pipeline", "tensor"])
@pytest.mark.parametrize("ring", [False, True], ids=["jaccl", "jaccl-ring"])
def test_a_model_generates_the_same_tokens_as_over_tcp(tmp_path, tiny_model, ring, split):
    cabling = Cabling(tmp_path, 4, 2, ring=ring)
    command = ["generate", "--model", tiny_model("llama", text=True), "-p", "Hello " * 30, "-m", 24]
    command += ["--temp", 1, "--seed", 1, "--split", split, "--hostfile", cabling.hostfile]
    expected = yoke_json(*command, "--backend", "ring")["tokens"]
    assert len(set(expected)) > 5 and not cabling.meters()
    assert yoke_json(*command)["tokens"] == expected
    assert len(cabling.meters()) == (16 if ring else 24)


@pytest.mark.parametrize(
    ("ranks", "scene", "words"),
    [
        (3, "exchange", "is local rank 2 of 3"),
        (2, "refusals", "sent no message within 0.01 s"),
    ],
)
def test_threads_and_deadlines(tmp_path, ranks, scene, words):
    hostfile = Cabling(tmp_path, ranks, 2, loss=0.01).hostfile
    assert words in yoke("launch", "-p", 0, "--hostfile", hostfile, "--", GROUP, scene).stdout


def test_a_killed_peer_is_named_under_the_variables_of_mlx_launch(tmp_path, start_rank, free_addresses):
    cabling = Cabling(tmp_path, 2, 2)
    (tmp_path / "devices.json").write_text(json.dumps([host["rdma"] for host in cabling.hosts]))
    env = {"MLX_IBV_DEVICES": str(tmp_path / "devices.json"), "MLX_JACCL_COORDINATOR": free_addresses(1)[0]}
    ranks = [start_rank(rank, None, GROUP, "await", 0, **env, **cabling.env) for rank in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2 and len(cabling.meters()) == 4
    ranks[0].release()
    ranks[1].kill()
    assert "lost rank 1 on 127.0.0.1: it closed the connection" in ranks[0].finish(1)


def test_auto_takes_the_cables_that_work(tmp_path):
    cabling = Cabling(tmp_path, 3, apart=True)
    cabling.hosts[0]["rdma"][2] = cabling.hosts[2]["rdma"][0] = None
    ways = links(conform(cabling, 1000, "--backend", "auto"))
    assert (ways[0, 1], ways[1, 2], ways[0, 2]) == ("RDMA", "RDMA", "TCP, encrypted")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"SHIM_QUIRKS": "down"}, "rdma_0_1_0 is down"),
        ({"SHIM_CABLES": "0"}, "no RDMA device rdma_0_1_0, nor any other"),
        ({"YOKE_VERBS_LIBRARY": "/absent/libibverbs.so"}, "/absent/libibverbs.so"),
    ],
)
def test_auto_says_why_it_falls_back_and_jaccl_does_not_fall_back(tmp_path, change, words):
    cabling = Cabling(tmp_path, 2, apart=True)
    cabling.env |= change
    way = links(conform(cabling, 1000, "--backend", "auto"))[0, 1]
    assert way.startswith("TCP, encrypted; RDMA through rdma_0_1_0 failed") and words in way
    assert words.replace("0_1", "1_0") in conform(cabling, status=1).stderr.replace("0_1", "1_0")


def test_a_broken_cable_changes_no_reply(tmp_path, tiny_model):
    cabling = Cabling(tmp_path, 2)
    command = ["chat", "--model", tiny_model("llama", text=True), "--temp", 1, "--seed", 1, "-m", 24]
    job = [YOKE, *map(str, command), "--hostfile", cabling.hostfile, "--restarts", "0"]
    with (tmp_path / "out").open("w") as out:
        chat = subprocess.Popen(job, stdin=subprocess.PIPE, stdout=out, bufsize=0)
    chat.stdin.write(b"Hello\n")
    eventually(lambda: (tmp_path / "out").read_bytes().strip())
    cabling.spoil("rdma_0_1_0", BROKEN)
    chat.communicate(b"Hello again\n", timeout=60)
    assert chat.returncode == 0
    assert (tmp_path / "out").read_bytes().decode() == yoke(*command, stdin="Hello\nHello again\n").stdout


def test_a_pulled_cable_that_crashes_the_library_changes_no_reply_and_is_used_again(tmp_path, tiny_model):
    cabling, model = Cabling(tmp_path, 2), tiny_model("llama", text=True, max_position_embeddings=4096)
    request = {"prompt": "Hello", "max_tokens": 3000, "temperature": 1, "seed": 1}
    flags = ["--hostfile", cabling.hostfile, "--split", "tensor", "--restarts", 0, "--speculate", "off"]

    def plug(state):
        for device in ("rdma_0_1_0", "rdma_1_0_0"):
            cabling.spoil(device, state)

    def sent():
        return cabling.meters()["rdma_0_1_0"].packets

    with serving(model, *flags) as server, ThreadPoolExecutor(1) as pool:
        start = sent()
        reply = pool.submit(server.json, "/v1/completions", request)
        eventually(lambda: sent() > start + 500)
        plug(UNPLUGGED)
        assert not reply.done()
        text = reply.result()["choices"][0]["text"]
        assert cabling.meters()["rdma_0_1_0"].domains == 1
        plug(SOUND)
        eventually(
            lambda: (
                "RDMA" in str(links := server.json("/status")["ranks"][0]["links"])
                and "down" not in str(links)
            )
        )
        start = sent()
        assert server.json("/v1/completions", request)["choices"][0]["text"] == text
        assert sent() > start + 3000 and cabling.meters()["rdma_0_1_0"].domains == 2
