import json
import random
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
from hosts import FAR, NEAR, eventually, two_hosts  # noqa: F401
from support import run, tool, yoke

GROUP = tool("comm/tool_group")
BANNER = b"yoke 4\r\n"
HEADER, ALERT, HANDSHAKE = 5, 21, 22  # a TLS record's first bytes, and two of its types


@pytest.fixture(params=["shm", "ring"])
def launch(request):
    return lambda count, *scene: yoke(
        "launch", "--backend", request.param, "-p", 0, "-n", count, "--", GROUP, *scene
    ).stdout.splitlines()


def connect(address):
    def attempt():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", int(address.split(":")[1])), timeout=20)

    return eventually(attempt)


def take(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


def take_record(connection):
    header = take(connection, HEADER)
    return header + take(connection, int.from_bytes(header[3:], "big"))


@pytest.fixture
def start(start_rank):
    return lambda rank, addresses, *scene, prefix=(), **env: start_rank(
        rank, addresses, *prefix, GROUP, *scene, **env
    )


def test_without_a_launcher_the_group_is_one_rank():
    assert run(GROUP, "exchange").stdout == "rank 0 of 1 on localhost is local rank 0 of 1\n"


@pytest.mark.parametrize("count", [1, 2, 5])
def test_messages_from_many_threads_arrive_whole_and_in_order(launch, count):
    expected = [f"rank {r} of {count} on 127.0.0.1 is local rank {r} of {count}" for r in range(count)]
    assert sorted(launch(count, "exchange")) == expected


def test_leaving_delivers_what_is_queued(launch):
    assert launch(2, "farewell") == [
        "lost rank 0 on 127.0.0.1: it closed the connection",
        "cannot send to rank 0 on 127.0.0.1: it closed the connection",
    ]


@pytest.mark.parametrize(("count", "scene"), [(40, "join"), (3, "ignore")])
def test_ranks_leave_cleanly_when_many_or_with_messages_unread(launch, count, scene):
    assert launch(count, scene) == []


def test_refusals_leave_the_link_usable_and_leaving_keeps_the_error(launch):
    assert launch(2, "refusals") == [
        "rank 1 on 127.0.0.1 sent no message within 0.01 s",
        "cannot send to rank 1 on 127.0.0.1: 1073741825 bytes are more than a message's limit of 1073741824",
        "rank 0 of 2 has no link to rank 2",
    ]


def test_a_killed_peer_is_named(start, free_addresses):
    addresses = free_addresses(2)
    ranks = [start(rank, addresses, "await", "0") for rank in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2
    ranks[0].release()
    ranks[1].kill()
    assert "lost rank 1 on 127.0.0.1: it closed the connection" in ranks[0].finish(1)


def test_unauthenticated_peers_do_not_disturb_joining(start, free_addresses):
    addresses = free_addresses(2)
    listener = start(1, addresses, "exchange")
    rng = random.Random(1)
    with ExitStack() as stack:
        for size in [0] * 100 + [1, HEADER, 70, 5000]:
            stack.enter_context(connect(addresses[1])).sendall(rng.randbytes(size))
        connect(addresses[1]).close()
        assert "belongs to another job" in start(
            0, addresses, "join", YOKE_SECRET="the secret of another job"
        ).finish(1)
        assert "belongs to another job" in start(0, [*addresses, *free_addresses(1)], "join").finish(1)
        assert "rank 0 of 2" in start(0, addresses, "exchange").finish()
        assert "rank 1 of 2" in listener.finish()


def test_a_recorded_handshake_is_good_for_nothing(start, free_addresses):
    addresses = free_addresses(2)
    listener = start(1, addresses, "join")
    with socket.create_server(("127.0.0.1", 0)) as relay, connect(addresses[1]) as original:
        relay.settimeout(20)
        second = start(0, [addresses[0], f"127.0.0.1:{relay.getsockname()[1]}"], "join")
        with relay.accept()[0] as dialler, connect(addresses[1]) as replay:
            dialler.sendall(take(original, len(BANNER)))
            hello = take_record(dialler)
            original.sendall(hello)
            # The listener's hello, extensions and proof; then the dialler's proof and rank.
            dialler.sendall(b"".join(take_record(original) for _ in range(3)))
            recording = take_record(dialler) + take_record(dialler)
            assert take(replay, len(BANNER)) == BANNER
            replay.sendall(hello)
            assert [take_record(replay)[0] for _ in range(3)][0] == HANDSHAKE
            replay.sendall(recording)
            with suppress(ConnectionResetError):
                take_record(replay)  # an alert
                assert replay.recv(1) == b""
            assert listener.poll() is None
            # The listener must prove itself too, and the dialler's own records will not do.
            dialler.sendall(recording)
            assert "belongs to another job" in second.finish(1)


def test_a_tls_server_with_a_certificate_is_no_rank(start, free_addresses, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=yoke"]
    run("openssl", *request, "-keyout", key, "-out", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        rank = start(0, [*free_addresses(1), f"127.0.0.1:{server.getsockname()[1]}"], "join")
        with server.accept()[0] as connection, pytest.raises(OSError):
            connection.sendall(BANNER)
            context.wrap_socket(connection, server_side=True)
        assert "belongs to another job" in rank.finish(1)


def test_another_program_on_the_port_is_named(start, free_addresses):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(20)
        rank = start(0, [*free_addresses(1), f"127.0.0.1:{server.getsockname()[1]}"], "join")
        with server.accept()[0] as connection:
            connection.sendall(b"220 this is a mail server, and it is ready for you\r\n")
            assert "another program or another version of yoke answers there" in rank.finish(1)


@pytest.mark.parametrize(
    ("text", "env", "words"),
    [
        ('[["127.0.0.1:1"], ["127.0.0.1:2"]]', {"YOKE_SECRET": "short"}, "needs the same YOKE_SECRET"),
        ('[["127.0.0.1:1"], ["127.0.0.1:2"]]', {"MLX_RANK": "2"}, "the job has ranks 0 to 1"),
        ("", {"MLX_RANK": "first"}, "MLX_RANK is 'first'"),
        ('[["127.0.0.1:1"], []]', {}, "rank 1 needs a list of addresses"),
        ('[["127.0.0.1"]]', {}, "IP:PORT"),
        (json.dumps([["127.0.0.1:1"]] * 129), {}, "from 1 to 128 ranks"),
        ("[[", {}, "cut off"),
    ],
    ids=range(7),
)
def test_a_bad_environment_is_explained(tmp_path, text, env, words):
    (tmp_path / "ranks").write_text(text)
    env = {"MLX_RANK": "0", "MLX_HOSTFILE": str(tmp_path / "ranks")} | env
    assert words in run(GROUP, "join", env=env, status=1).stderr


def test_a_vanished_host_is_noticed_and_a_busy_rank_is_not_mistaken_for_one(start, two_hosts):  # noqa: F811
    def pair(addresses, sides, length):
        ranks = [
            start(r, addresses, "await", str(length), prefix=sides[r].enter, YOKE_TIMEOUT="1")
            for r in range(2)
        ]
        assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2
        return ranks

    near, far = two_hosts.near, two_hosts.far
    busy = pair(["127.0.0.1:7000", "127.0.0.1:7001"], [near, near], 24 << 20)
    busy[0].release()
    idle = pair([f"{NEAR}:7002", f"{FAR}:7003"], [near, far], 0)
    sending = pair([f"{NEAR}:7004", f"{FAR}:7005"], [near, far], 100)
    two_hosts.cable(up=False)
    for ranks in idle, sending:
        ranks[0].release()
    for ranks in idle, sending:
        assert f"lost rank 1 on {FAR}: its host has not answered for 1 s" in ranks[0].finish(1)
    busy[1].release()
    assert [rank.finish() for rank in busy] == [f"{24 << 20} bytes came\n"] * 2
