"""Invitations, the list of machines, and callers that must get nowhere."""

import base64
import hashlib
import json
import random
import socket
import ssl
import stat
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest
from hosts import eventually
from nodes import Node
from support import YOKE


def refusal(node, *words, **options):
    return node.yoke(*words, status=1, **options).stderr


def rewritten(invitation, change):
    """With a right checksum, as one who meant to alter it would make."""
    body = change(base64.urlsafe_b64decode(invitation.removeprefix("yoke1-") + "==")[:-4])
    checksum = hashlib.blake2b(body, digest_size=32).digest()[:4]
    return "yoke1-" + base64.urlsafe_b64encode(body + checksum).decode().rstrip("=")


def test_pairing_with_one_member_pairs_with_all(machines):
    ash, elm, oak = machines("ash", "elm", "oak")
    assert [node.members() for node in (ash, elm, oak)] == [["ash", "elm", "oak"]] * 3
    listed = oak.nodes()
    assert list(listed) == ["oak", "ash", "elm"]
    assert [node["this_machine"] for node in listed.values()] == [True, False, False]
    first, version = listed["ash"], ash.yoke("--version").stdout.split()[1]
    assert first["up"] and first["memory_bytes"] > 1e8 and first["device"].startswith("cpu")
    assert (first["version"], first["address"]) == (version, f"127.0.0.1:{ash.port}")
    assert stat.S_IMODE(ash.home.stat().st_mode) == 0o700
    assert stat.S_IMODE((ash.home / "cluster.json").stat().st_mode) == 0o600
    elm.stop()
    assert f"elm: its node cannot be reached: 127.0.0.1:{elm.port}" in ash.yoke("nodes").stdout


def test_an_invitation_may_come_on_stdin_as_mail_has_wrapped_it(machines):
    ash, elm = machines("ash", "elm", paired=False)
    word = ash.yoke("invite").stdout.strip()
    joined = elm.yoke("join", "-", stdin=f"\ufeff {word[:60]}\r\n{word[60:]}\r\n")
    assert joined.stdout == "This machine, elm, is paired with ash.\n"


def test_a_used_expired_or_altered_invitation_gets_nowhere(machines):
    ash, elm, oak = machines("ash", "elm", "oak", paired=False)
    brief, word = ash.invite("--expires", 1), ash.invite()
    chance = random.Random(1)
    for place in [*chance.sample(range(6, len(word)), 8), len(word) - 1]:
        other = chance.choice([letter for letter in "ABQgw" if letter != word[place]])
        assert "cut off or altered" in refusal(elm, "join", word[:place] + other + word[place + 1 :])
    assert "cut off or altered" in refusal(elm, "join", word[:-9])
    assert "no invitation" in refusal(elm, "join", "hello")
    for change, words in [
        (lambda body: bytes([body[0] ^ 1]) + body[1:], "another machine answered"),
        (lambda body: body[:40] + bytes([body[40] ^ 1]) + body[41:], "is not this machine's"),
        (lambda body: body + b" 127.0.0.1:1", "is not this machine's"),
    ]:
        assert words in refusal(elm, "join", rewritten(word, change))
    assert "own invitation" in refusal(ash, "join", word)
    time.sleep(1)
    assert "has expired" in refusal(elm, "join", brief)
    assert ash.members() == ["ash"]
    elm.yoke("join", word)
    assert "has been used" in refusal(oak, "join", word) and "has been used" in refusal(elm, "join", word)
    assert (ash.members(), oak.members()) == (["ash", "elm"], ["oak"])


def test_of_several_that_use_one_invitation_at_once_only_one_joins(machines):
    ash, *others = machines("ash", "elm", "oak", "fir", paired=False)
    word = ash.invite()
    threads = [
        threading.Thread(target=node.yoke, args=("join", word), kwargs={"status": None}) for node in others
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(ash.members()) == 2 and sorted(len(node.members()) for node in others) == [1, 1, 2]


def test_a_removal_reaches_a_machine_that_was_off_and_the_removed_one_can_be_invited_again(machines):
    ash, elm, oak, fir = machines("ash", "elm", "oak", "fir")
    fir.stop()
    assert json.loads(ash.yoke("nodes", "--remove", "oak", "--json").stdout)["unreached"] == ["fir"]
    assert ash.members() == elm.members() == ["ash", "elm", "fir"]
    fir.start()
    eventually(lambda: fir.members() == ["ash", "elm", "fir"])
    assert all("was removed" in node["error"] for name, node in oak.nodes().items() if name != "oak")
    old = oak.roster()["private_key"]
    oak.pair(fir)
    assert oak.roster()["private_key"] != old and all(node["up"] for node in ash.nodes().values())
    assert "no machine called yew" in refusal(ash, "nodes", "--remove", "yew")


def test_a_machine_must_leave_one_cluster_to_join_another(machines):
    ash, elm, oak = machines("ash", "elm", "oak")
    (fir,) = machines("fir", paired=False)
    word = fir.invite()
    assert "`yoke nodes --remove elm`" in refusal(elm, "join", word)
    elm.yoke("nodes", "--remove", "elm")
    elm.yoke("join", word)
    assert (ash.members(), oak.members(), fir.members()) == (["ash", "oak"], ["ash", "oak"], ["elm", "fir"])


def test_names_are_unique(machines, tmp_path):
    ash, twin, other = machines("ash", "twin", "other", paired=False)
    for node, flags in [(twin, ["--name", "ash"]), (other, [])]:
        node.stop()
        node.flags[:2] = flags
        (node.home / "cluster.json").unlink()
        node.start()
    word = ash.invite()
    assert "called ash is paired already" in refusal(twin, "join", word)
    (host,) = other.members()
    ash.stop()
    ash.flags[1] = host
    ash.start()
    assert f"This machine, {host}-2, is paired with {host}." in other.yoke("join", word).stdout
    assert "--name" in Node(tmp_path, "bad").yoke("node", "--name", "a,b", status=2).stderr


@pytest.mark.parametrize("what", ["describe", "sync", "agent", "join", "other"])
def test_an_unpaired_or_removed_machine_learns_nothing(machines, what):
    ash, elm = machines("ash", "elm")
    (oak,) = machines("oak", paired=False)
    ash.yoke("nodes", "--remove", "elm")
    before = ash.roster()
    for caller in (elm, oak):
        connection, answer = caller.call(ash, {"do": what, "members": caller.roster()["members"]})
        with closing(connection):
            assert list(answer) == ["error"] and "ash" not in answer["error"]
    assert ash.roster() == before and not (ash.home / "agents").exists()


def test_a_new_address_counts_within_the_second_of_pairing(machines):
    ash, elm = machines("ash", "elm")
    elm.stop()
    members = ash.roster()["members"]
    [key] = [key for key, record in members.items() if record["name"] == "elm"]
    members[key]["addresses"] = ["127.0.0.1:9"]
    elm.call(ash, {"do": "sync", "members": members})[0].close()
    assert ash.roster()["members"][key]["addresses"] == ["127.0.0.1:9"]


def test_a_machine_in_the_middle_gets_nothing(machines):
    ash, elm, middle = machines("ash", "elm", "middle", paired=False)
    word, seen = ash.invite(), []
    ash.stop()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(middle.certificate())

    def intercept(listener):
        with (
            listener.accept()[0] as plain,
            suppress(OSError),
            context.wrap_socket(plain, server_side=True) as tls,
        ):
            seen.append(tls.recv(4096))

    with socket.create_server(("127.0.0.1", ash.port)) as listener:
        thread = threading.Thread(target=intercept, args=[listener])
        thread.start()
        assert "another machine answered" in refusal(elm, "join", word)
        thread.join()
    assert seen == []
    ash.start()
    elm.yoke("join", word)


@pytest.mark.parametrize("flips", [None, 300, 700])
def test_a_relay_can_neither_read_nor_change_what_passes(machines, flips):
    ash, elm = machines("ash", "elm")
    passed = bytearray()

    def pump(source, target, changes):
        with suppress(OSError):
            while piece := bytearray(source.recv(4096)):
                if changes and flips and 0 <= flips - len(passed) < len(piece):
                    piece[flips - len(passed)] ^= 1
                passed.extend(piece * changes)
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    def relay(listener):
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", ash.port)) as far:
            back = threading.Thread(target=pump, args=(near, far, False))
            back.start()
            pump(far, near, True)
            back.join()

    elm.stop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        path = elm.home / "cluster.json"
        path.write_text(path.read_text().replace(f":{ash.port}", f":{listener.getsockname()[1]}"))
        thread = threading.Thread(target=relay, args=[listener])
        thread.start()
        assert elm.nodes()["ash"]["up"] == (flips is None)
        thread.join()
    assert passed and b"memory" not in passed


def test_garbage_and_idle_connections_disturb_nothing(machines):
    ash, elm = machines("ash", "elm")
    chance = random.Random(2)
    with ExitStack() as stack:
        for number in range(160):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", ash.port)))
            starts = [b"", b"\x16", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01" + chance.randbytes(500)]
            with suppress(OSError):
                connection.sendall(starts[number % 4])
        assert elm.nodes()["ash"]["up"]
        assert len(ash.processes()) < 40
    eventually(lambda: len(ash.processes()) == 1)
    assert len(ash.running.stderr.splitlines()) == 1


def test_commands_say_when_no_node_runs_or_its_state_is_not_theirs(machines):
    (ash,) = machines("ash")
    assert "another process holds" in refusal(ash, "node", "--listen", "127.0.0.1:0")
    ash.stop()
    path = ash.home / "cluster.json"
    later = json.dumps(ash.roster() | {"version": 2})
    for text, words in [(later, "a later yoke"), ('{"version": 1}', "is damaged")]:
        path.write_text(text)
        assert words in refusal(ash, "node", *ash.flags) and path.read_text() == text
    path.unlink()
    assert "`yoke node --install`" in refusal(ash, "nodes")


def test_versions_that_differ_are_named_with_the_fix(machines, tiny_model, tmp_path):
    (ash,) = machines("ash")
    version, older = ash.yoke("--version").stdout.split()[1], tmp_path / "older"
    older.write_bytes(YOKE.read_bytes().replace(version.encode(), b"0.0.9"))
    older.chmod(0o755)
    (elm,) = machines("elm", paired=False, program=older)
    assert "install one version everywhere" in elm.yoke("join", ash.invite()).stderr
    assert "yoke 0.0.9" in (listed := ash.yoke("nodes").stdout) and "Install one version everywhere" in listed
    error = refusal(ash, "generate", tiny_model("llama", text=True), "--hosts", "ash,elm", "-p", "a")
    assert "on elm: it has yoke 0.0.9" in error and "Install one version" in error
