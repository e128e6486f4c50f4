"""Two ranks stream numbered messages, which each checks byte for byte, while their cables come and go."""

import json
import re
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from comm.rdma_shim import BROKEN, CUT, DOWN, SOUND, Cabling
from hosts import eventually
from support import tool

GROUP = tool("comm/tool_group")
TIMEOUT = 1
BOTH_TCP, BOTH_RDMA = r"TCP over 2 cables \(.*\), encrypted", r"RDMA over 2 cables \(.*\)"


class Stream:
    def __init__(self, ranks):
        self.ranks, self.links, self.laps = ranks, ["", ""], [0, 0]
        self.readers = [threading.Thread(target=self.follow, args=[rank], daemon=True) for rank in range(2)]
        for reader in self.readers:
            reader.start()

    def follow(self, rank):
        for line in self.ranks[rank].stdout:
            if line == "lap\n":
                self.laps[rank] += 1
            else:
                self.links[rank] = line.strip()

    def wait(self, condition):
        with suppress(AssertionError):
            eventually(lambda: condition() or any(rank.poll() is not None for rank in self.ranks))
        assert condition(), (self.links, [rank.stderr.read() for rank in self.ranks if rank.poll()])

    def flows(self, pattern):
        """Both ranks come to describe their link so, and messages arrive after that."""
        self.wait(lambda: all(re.fullmatch(pattern, link) for link in self.links))
        before = list(self.laps)
        self.wait(lambda: all(now > then + 1 for now, then in zip(self.laps, before, strict=True)))

    def finish(self, status=0):
        for reader in self.readers:
            reader.join(60)
        return [rank.finish(status) for rank in self.ranks]

    def end(self):
        self.ranks[0].release()
        assert self.finish() == ["", ""]


class Rig:
    """Two hosts with TCP cables, and RDMA cables on the shim."""

    def __init__(self, net, start_rank, folder, tcp, rdma):
        self.net, self.start_rank = net, start_rank
        self.addresses = list(zip(*[net.cable(0, 1) for _ in range(tcp)], strict=True))
        self.env = {"YOKE_BACKEND": "auto", "YOKE_TIMEOUT": str(TIMEOUT)}
        if rdma:
            self.cabling = Cabling(folder, 2, rdma)
            (folder / "devices.json").write_text(json.dumps([host["rdma"] for host in self.cabling.hosts]))
            self.env |= self.cabling.env | {"MLX_IBV_DEVICES": str(folder / "devices.json")}

    def start(self, scene="stream", **env):
        return [
            self.start_rank(rank, self.addresses, *host.enter, GROUP, scene, **self.env | env)
            for rank, host in enumerate(self.net.hosts)
        ]

    def tcp(self, cable, fault):
        """DOWN takes an interface down. With CUT, packets vanish without a word to either end."""
        for rank, host in enumerate(self.net.hosts):
            peer = f"10.78.{cable}.{2 - rank} dev cable{cable}"
            if fault == CUT:
                host.ip(f"neighbour replace {peer} lladdr 02:00:00:00:00:99 nud permanent")
            else:
                host.ip(f"neighbour flush to {peer} nud all")
        self.net.hosts[0].ip(f"link set cable{cable} {'down' if fault == DOWN else 'up'}")

    def rdma(self, cable, fault, ends=("0_1", "1_0")):
        for end in ends:
            self.cabling.spoil(f"rdma_{end}_{cable}", fault)

    def carries_tcp(self, cable):
        before = self.net.sent(0, cable)
        eventually(lambda: self.net.sent(0, cable) > before + 200_000)

    def carries_rdma(self, cable):
        def sent():
            return self.cabling.meters()[f"rdma_0_1_{cable}"].bytes

        before = sent()
        eventually(lambda: sent() > before + 1_000_000)


@pytest.fixture
def rig(network, start_rank, tmp_path):
    return lambda tcp, rdma=0: Rig(network(2), start_rank, tmp_path, tcp, rdma)


def tcp_down(cable, cause="(: .*)?"):
    return rf"; TCP (to|at) 10.78.{cable}.2 is down{cause}"


def rdma_down(cable, cause="(: .*)?"):
    return rf"; RDMA through rdma_._._{cable} is down{cause}"


def test_tcp_moves_to_the_other_cable_and_back(rig):
    hosts = rig(tcp=2)
    stream = Stream(hosts.start())
    stream.flows(BOTH_TCP)
    for cable, fault in [(0, CUT), (1, DOWN)]:
        hosts.tcp(cable, fault)
        stream.flows("TCP, encrypted" + tcp_down(cable))
        hosts.tcp(cable, SOUND)
        stream.flows(BOTH_TCP)
        hosts.carries_tcp(cable)
    stream.end()


def test_a_cable_that_was_given_up_is_dialled_again_when_the_last_one_goes(rig):
    hosts = rig(tcp=2)
    stream = Stream(hosts.start(YOKE_TIMEOUT="2.5"))
    stream.flows(BOTH_TCP)
    hosts.tcp(0, CUT)
    stream.flows("TCP, encrypted" + tcp_down(0, ": its host has not answered for 2.5 s"))
    hosts.tcp(1, CUT)
    hosts.tcp(0, SOUND)
    stream.flows("TCP, encrypted" + tcp_down(1))
    stream.end()


@pytest.mark.parametrize(("fault", "ends"), [(CUT, ["0_1"]), (BROKEN, ["1_0"]), (DOWN, ["0_1", "1_0"])])
def test_rdma_moves_to_the_other_cable_then_to_tcp_and_back(rig, fault, ends):
    hosts = rig(tcp=1, rdma=2)
    stream = Stream(hosts.start(YOKE_BACKEND="jaccl"))
    stream.flows(BOTH_RDMA)
    hosts.rdma(0, fault, ends)
    stream.flows("RDMA" + rdma_down(0))
    hosts.rdma(1, fault, ends)
    stream.flows("TCP, encrypted" + rdma_down(0) + rdma_down(1))
    for cable in range(2):
        hosts.rdma(cable, SOUND)
    stream.flows(BOTH_RDMA)
    for cable in range(2):
        hosts.carries_rdma(cable)
    stream.end()


@pytest.mark.races
def test_rdma_needs_no_tcp_to_go_on_or_to_be_set_up_again(rig):
    hosts = rig(tcp=1, rdma=2)
    stream = Stream(hosts.start())
    stream.flows(BOTH_RDMA)
    hosts.tcp(0, CUT)
    hosts.rdma(0, DOWN)
    stream.flows("RDMA" + rdma_down(0) + tcp_down(0, ": .*"))
    hosts.rdma(0, SOUND)
    stream.flows(BOTH_RDMA + tcp_down(0))
    hosts.tcp(0, SOUND)
    stream.flows(BOTH_RDMA)
    stream.end()


def test_a_cable_that_was_down_at_the_start_is_taken_later(rig):
    hosts = rig(tcp=1, rdma=1)
    hosts.rdma(0, DOWN)
    stream = Stream(hosts.start())
    stream.flows(r"TCP, encrypted; RDMA through rdma_._._0 failed: rdma_._._0 is down.*")
    hosts.rdma(0, SOUND)
    stream.flows("RDMA")
    hosts.carries_rdma(0)
    stream.end()


def test_the_peer_is_lost_when_no_way_is_left(rig):
    hosts = rig(tcp=1, rdma=1)
    stream = Stream(hosts.start())
    stream.flows("RDMA")
    hosts.tcp(0, CUT)
    hosts.rdma(0, CUT)
    error = stream.finish(1)[0]
    assert f"rank 1 on 10.78.0.2: no cable has led to it for {TIMEOUT} s (RDMA through rdma_0_1_0: " in error
    assert f"TCP to 10.78.0.2: its host has not answered for {TIMEOUT} s)" in error


def test_a_rank_that_stood_still_for_longer_than_the_timeout_goes_on(rig):
    hosts = rig(tcp=2, rdma=1)
    stream = Stream(hosts.start(YOKE_TIMEOUT="0.5"))
    stream.flows("RDMA")
    stream.ranks[1].send_signal(signal.SIGSTOP)
    stream.wait(lambda: "nothing has come through rdma_0_1_0 for 0.5 s" in stream.links[0])
    stream.ranks[1].send_signal(signal.SIGCONT)
    stream.flows("RDMA")
    stream.end()


@pytest.mark.parametrize("rdma", [0, 1])
def test_a_killed_peer_is_named_while_a_cable_is_down(rig, rdma):
    hosts = rig(tcp=2, rdma=rdma)
    stream = Stream(hosts.start(YOKE_TIMEOUT="1000"))
    stream.flows(".*")
    hosts.tcp(0, CUT)
    stream.ranks[1].kill()
    assert "rank 1 on 10.78.0.2: it closed the connection" in stream.ranks[0].finish(1)


def test_an_abandoned_job_is_left_though_the_peer_is_frozen_and_out_of_reach(rig):
    hosts = rig(tcp=2, rdma=2)
    first, second = hosts.start("abandon", YOKE_TIMEOUT="1000")
    assert [rank.stdout.readline() for rank in (first, second)] == ["joined\n"] * 2
    second.send_signal(signal.SIGSTOP)
    hosts.tcp(0, CUT)
    hosts.rdma(0, CUT)
    assert len(list(hosts.cabling.folder.glob("wire-0-*"))) == 4
    first.release()
    first.finish()
    assert not list(hosts.cabling.folder.glob("wire-0-*"))  # the queue pairs


def listening_ports(process):
    """Of the IPv4 sockets that it holds."""
    folder = Path(f"/proc/{process.pid}")
    held = set()
    for descriptor in (folder / "fd").iterdir():
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    rows = [row.split() for row in (folder / "net/tcp").read_text().splitlines()[1:]]
    return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]


STRANGERS = """
import random, socket, sys
rng, held = random.Random(1), []
for size in [0] * 100 + [1, 69, 70, 5000] * 5:
    held.append(socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=20))
    held[-1].sendall(rng.randbytes(size))
print(held[-1].recv(4).decode(), flush=True)
sys.stdin.read()
"""


def test_strangers_disturb_neither_the_messages_nor_a_cable_that_returns(rig, start_rank):
    hosts = rig(tcp=1, rdma=1)
    stream = Stream(hosts.start())
    stream.flows("RDMA")
    assert listening_ports(stream.ranks[0]) == []
    [port] = listening_ports(stream.ranks[1])
    strangers = start_rank(
        0, None, *hosts.net.hosts[0].enter, sys.executable, "-c", STRANGERS, "10.78.0.2", port
    )
    assert strangers.stdout.readline() == "yoke\n"
    stream.flows("RDMA")
    hosts.tcp(0, CUT)
    stream.flows("RDMA" + tcp_down(0, ": .*"))
    hosts.tcp(0, SOUND)
    stream.flows("RDMA")
    hosts.rdma(0, CUT)
    stream.flows("TCP, encrypted" + rdma_down(0))
    stream.end()
