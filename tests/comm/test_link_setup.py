"""Which link each pair of ranks gets."""

import json
import re
from itertools import combinations
from pathlib import Path

import pytest
from support import needs_second_loopback, run, tool

CONFORMANCE, GROUP = tool("comm/tool_conformance"), tool("comm/tool_group")
BRIEFLY = CONFORMANCE, "--largest", 1000


def links_of(ranks):
    """What each rank says of its links, by (rank, peer), once all have passed."""
    lines = re.findall(r"rank (\d) to rank (\d): (.*)", "".join(rank.finish() for rank in ranks))
    return {(int(rank), int(peer)): link for rank, peer, link in lines}


@pytest.fixture
def start_on(start_rank):
    def start(net, addresses, *command, **env):
        env = {"YOKE_BACKEND": "auto"} | env
        return [start_rank(r, addresses, *host.enter, *command, **env) for r, host in enumerate(net.hosts)]

    return start


@pytest.fixture
def cables(tmp_path):
    """A file of RDMA devices that no host has, between the pairs given."""

    def write(count, pairs):
        matrix = [
            ["rdma_none" if {a, b} in map(set, pairs) else None for b in range(count)] for a in range(count)
        ]
        (tmp_path / "cables").write_text(json.dumps(matrix))
        return str(tmp_path / "cables")

    return write


def test_auto_shares_memory_within_a_host_and_leaves_none_behind(start_rank, free_addresses):
    addresses = free_addresses(2)
    ranks = [start_rank(rank, addresses, GROUP, "await", 0, YOKE_BACKEND="auto") for rank in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2
    maps = Path(f"/proc/{ranks[0].pid}/maps")
    if not maps.exists():
        pytest.skip("needs /proc")
    assert re.findall(r"/dev/shm/yoke-\w+(.*)", maps.read_text()) == [" (deleted)"]


def test_without_room_for_shared_memory_auto_takes_tcp_and_shm_fails(start_rank, free_addresses, network):
    cramped = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "sh"
    cause = "cannot make 4096 KiB of shared memory: No space left on device"

    def start(backend):
        addresses = free_addresses(2)
        return [start_rank(rank, addresses, *cramped, *BRIEFLY, "--backend", backend) for rank in range(2)]

    assert links_of(start("auto")) == {
        (0, 1): f"TCP; shared memory failed: {cause}",
        (1, 0): f"TCP; shared memory failed: at the other end, {cause}",
    }
    assert all(cause in rank.finish(1) for rank in start("shm"))


@pytest.mark.parametrize("prefix", ["MLX_", ""])
def test_ranks_meet_through_a_coordinator_and_say_why_rdma_failed(start_rank, network, cables, prefix):
    net = network(2)
    coordinator = net.cable(0, 1)[0]
    env = {f"{prefix or 'JACCL_'}IBV_DEVICES": cables(3, [(0, 1)]), f"{prefix}JACCL_COORDINATOR": coordinator}
    ranks = []
    for rank, host in enumerate([*net.hosts, net.hosts[1]]):
        override = {} if prefix else {"JACCL_RANK": str(rank), "MLX_RANK": "9"}
        ranks.append(start_rank(rank, None, *host.enter, *BRIEFLY, "--backend", "auto", **env, **override))
    links = links_of(ranks)
    assert links[0, 1].startswith("TCP, encrypted; RDMA through rdma_none failed: ")
    assert links[0, 2] == "TCP, encrypted"
    assert links[2, 1] == "shared memory"


@pytest.mark.parametrize("pairs", [[(0, 1), (1, 2), (2, 3), (3, 0)], list(combinations(range(4), 2))])
def test_mlx_launchs_variables_ask_for_rdma(start_rank, free_addresses, cables, pairs):
    env = {"MLX_IBV_DEVICES": cables(4, pairs), "MLX_JACCL_COORDINATOR": free_addresses(1)[0]}
    errors = [rank.finish(1) for rank in [start_rank(rank, None, *BRIEFLY, **env) for rank in range(4)]]
    assert "cannot join rank 1 on 127.0.0.1: RDMA through rdma_none failed: " in errors[0]


@pytest.mark.parametrize(
    ("backend", "env", "words"),
    [
        ("nccl", {}, "there is no backend 'nccl'"),
        ("shm", {}, "needs all ranks on one host, but rank 1 is on 127.0.0.2"),
        ("jaccl", {}, "the backend jaccl needs MLX_IBV_DEVICES"),
        ("jaccl-ring", {"MLX_IBV_DEVICES": []}, "lists no cable to 127.0.0.2"),
        ("mpi", {}, "mpirun"),
    ],
)
@needs_second_loopback
def test_a_backend_that_cannot_be_had_is_explained(start_rank, cables, backend, env, words):
    env = {name: cables(2, pairs) for name, pairs in env.items()}
    assert words in start_rank(
        0, ["127.0.0.1:1", "127.0.0.2:1"], *BRIEFLY, "--backend", backend, **env
    ).finish(1)


def test_ranks_must_ask_for_the_same_backend(start_rank, free_addresses):
    addresses = free_addresses(2)
    ranks = [start_rank(r, addresses, *BRIEFLY, YOKE_BACKEND=name) for r, name in enumerate(["shm", "ring"])]
    assert "it asks for the backend ring, and this rank for shm" in ranks[0].finish(1)
    assert "it asks for the backend shm, and this rank for ring" in ranks[1].finish(1)


def test_a_coordinator_is_required(cables):
    env = {"MLX_RANK": "1", "MLX_IBV_DEVICES": cables(2, [(0, 1)])}
    assert "MLX_JACCL_COORDINATOR is not" in run(*BRIEFLY, env=env, status=1).stderr


def test_a_ring_as_mlx_lists_it_with_two_cables_between_neighbours(network, start_on):
    net = network(4)
    addresses = [[net.cable((rank - 1) % 4, rank)[1] for _ in range(2)] for rank in range(4)]
    # What rank 0 sends to other subnets vanishes, as at a router that knows nothing of the cables.
    net.hosts[0].ip("route add default via 10.78.0.99")
    net.hosts[0].ip("neighbour add 10.78.0.99 dev cable0 lladdr 02:00:00:00:00:99 nud permanent")
    links = links_of(start_on(net, addresses, CONFORMANCE, "--type-step", 6))
    assert len(links) == 12
    for (rank, peer), link in links.items():
        assert link.startswith("forwarded by" if abs(rank - peer) == 2 else "TCP over 2 cables"), link


def test_a_mesh_uses_each_cable_once(network, start_on):
    net, counts = network(3), {(0, 1): 2, (0, 2): 1, (1, 2): 3}
    addresses = [[], [], []]
    for pair, count in counts.items():
        for _ in range(count):
            for rank, address in zip(pair, net.cable(*pair), strict=True):
                addresses[rank].append(address)
    # Now rank 0 reaches all of rank 2's addresses, but through one cable.
    net.hosts[0].ip("route add default via 10.78.2.3")
    links = links_of(start_on(net, addresses, CONFORMANCE, "--largest", 32 << 20, "--type-step", 6))
    assert {pair: links[pair].split(" (")[0] for pair in counts} == {
        (0, 1): "TCP over 2 cables",
        (0, 2): "TCP, encrypted",
        (1, 2): "TCP over 3 cables",
    }
    assert all(net.sent(1, cable) > 1 << 20 for cable in (0, 1, 3, 4, 5))


def test_the_faster_cable_carries_more(network, start_on):
    net = network(2)
    addresses = list(zip(net.cable(0, 1, "100mbit"), net.cable(0, 1, "400mbit"), strict=True))
    links_of(start_on(net, addresses, CONFORMANCE, "--largest", 100 << 10))
    # Rank 1 sends nothing for measuring.
    assert net.sent(1, 1) > net.sent(1, 0) > 100 << 10
