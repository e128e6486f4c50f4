"""Two ranks, as if on two hosts, whose one connection passes through a relay on loopback."""

import socket
import threading
from contextlib import suppress

import pytest
from comm.test_group import ALERT, BANNER, connect, take_record
from support import needs_second_loopback, tool

pytestmark = needs_second_loopback

GROUP = tool("comm/tool_group")
TEXT = b"the plain text, "  # what the scene "recite" repeats
TAMPERED = "lost rank 0 on ash: what came from it was changed, repeated or left out on the way"


def pour(source, sink, kept):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            kept += data
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


class Relay:
    """Rank 0 dials it. It passes on what rank 1 says, and a test passes on what rank 0 does."""

    def __init__(self, start_rank, addresses, encryption):
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.settimeout(20)
            # Ranks with the same first address would be on one host.
            dialler = addresses[0].replace("127.0.0.1", "127.0.0.2")
            told = [[dialler, f"127.0.0.1:{server.getsockname()[1]}"], [dialler, addresses[1]]]
            env = {"YOKE_HOSTS": "ash,elm"}
            self.ranks = [
                start_rank(rank, told[rank], GROUP, "recite", YOKE_ENCRYPTION=encryption[rank], **env)
                for rank in range(2)
            ]
            self.dialler = server.accept()[0]
        self.listener = connect(addresses[1])
        self.forth, self.back = bytearray(), bytearray()
        threading.Thread(target=pour, args=(self.listener, self.dialler, self.back), daemon=True).start()

    def pass_all(self):
        pour(self.dialler, self.listener, self.forth)

    def pass_joining(self):
        """Returns the first two records of the recital, which are the first to be long."""
        records = []
        while len(records) < 2:
            record = take_record(self.dialler)
            assert record
            if len(record) > 4000:
                records.append(record)
            else:
                self.listener.sendall(record)
        return records


@pytest.fixture
def relay(start_rank, free_addresses):
    made = []

    def make(encryption=("on", "on")):
        made.append(Relay(start_rank, free_addresses(2), encryption))
        return made[-1]

    yield make
    for one in made:
        one.dialler.close()
        one.listener.close()


@pytest.mark.parametrize(("encryption", "link"), [("on", "TCP, encrypted"), ("off", "TCP")])
def test_the_wire_shows_the_text_only_without_encryption(relay, encryption, link):
    wire = relay([encryption] * 2)
    wire.pass_all()
    assert [rank.finish() for rank in wire.ranks] == [f"{link}\n"] * 2
    for said in wire.forth, wire.back:
        assert len(said) > 200_000 and (TEXT in said) == (encryption == "off")
    assert (wire.forth[100_000:100_016] in wire.back) == (encryption == "off")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda a, b: flip(a, 500) + b,
        lambda a, b: a[:3] + b"\xff" + a[4:],
        lambda a, b: a + flip(b, len(b) - 1),
        lambda a, b: a + a + b,
        lambda a, b: b + a,
        lambda a, b: b,
        lambda a, b: a[:500] + a[501:] + b,
    ],
    ids=["data", "size", "tag", "replayed", "reordered", "record-dropped", "byte-dropped"],
)
def test_tampering_ends_the_connection(relay, spoil):
    wire = relay()
    spoiled = spoil(*wire.pass_joining())
    with suppress(ConnectionError):
        wire.listener.sendall(spoiled)
    assert TAMPERED in wire.ranks[1].finish(1)


def test_a_record_that_is_cut_off_is_named(relay):
    wire = relay()
    wire.listener.sendall(wire.pass_joining()[0][:-1])
    wire.listener.shutdown(socket.SHUT_WR)
    assert "it closed the connection in the middle of an encrypted record" in wire.ranks[1].finish(1)


@pytest.mark.parametrize("place", [20, -1], ids=["random", "binder"])
def test_nobody_in_between_can_change_the_handshake(relay, place):
    wire = relay()
    hello = take_record(wire.dialler)
    wire.listener.sendall(flip(hello, place % len(hello)))
    assert "belongs to another job" in wire.ranks[0].finish(1)
    assert wire.back[len(BANNER)] == ALERT and wire.ranks[1].poll() is None


@pytest.mark.parametrize("encryption", [("on", "off"), ("off", "on")])
def test_ranks_that_disagree_both_say_so(relay, encryption):
    wire = relay(encryption)
    wire.pass_all()
    for rank, host in enumerate(["elm", "ash"]):
        words = f"on {host} has encryption {encryption[1 - rank]}, and this rank has it {encryption[rank]}"
        assert words in wire.ranks[rank].finish(1)
