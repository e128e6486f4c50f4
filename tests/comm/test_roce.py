"""Whole jobs over real verbs: soft-RoCE in one boot of a guest."""

import json
import re
import shlex

import pytest
from comm.rdma_shim import LIBRARY
from comm.roce_guest import CABLES, HOSTS, hostfile, plug, run_in_guest
from support import YOKE, tool, yoke, yoke_json

pytestmark = pytest.mark.full

# name: (percentage of packets lost, ranks, backend, largest message)
CONFORMANCE = {
    "2-jaccl": (0, 2, "jaccl", 1 << 20),
    "3-jaccl": (0, 3, "jaccl", 2000),
    "4-jaccl-ring": (0, 4, "jaccl-ring", 2000),
    "5-jaccl": (0, 5, "jaccl", 2000),
    "2-jaccl-lossy": (1, 2, "jaccl", 300_000),
}
# A cable knows nothing of types, and the other tests combine them all. This takes F16, F64, I32 and U16.
CONFORM = [tool("comm/tool_conformance"), "--type-step", 3]
DOCTOR = [YOKE, "doctor", "--hosts", ",".join(HOSTS), "--json"]

# Small messages take one of the cables, and it pulls that one. It tells how much of the reply had come.
PULL = f"""
lead() {{
read first </sys/class/net/card1_0/statistics/tx_packets
read second </sys/class/net/card1_1/statistics/tx_packets
lead=$((second - first))
}}
"$@" >/dev/shm/reply &
until [ -s /dev/shm/reply ]; do sleep 0.1; done
lead; before=$lead
until [ $(((lead - before) / 8)) != 0 ] || ! kill -0 $!; do sleep 0.01; lead; done
ip link set card1_$((lead > before)) down
echo "$(wc -c </dev/shm/reply) bytes" >&2
wait $!
status=$?
cat /dev/shm/reply
{plug(1, 0)}
{plug(1, 1)}
exit $status
"""
LONGER = ["-m", 64]

# Each step waits for what a rank says of its link, and then for messages to arrive.
DETOUR = f"""
await() {{ while read -r line; do echo "$line"; case $line in $1) return; esac; done; exit 1; }}
flows() {{ await "$1"; await lap; }}
mkfifo /dev/shm/input
exec 3<>/dev/shm/input
{{ "$@" <&3; echo "status $?"; }} | {{
await "RDMA over 2 cables*"
ip link set card1_0 down
ip link set card0_1 down
flows "TCP*"
{plug(1, 0)}
{plug(0, 1)}
flows "RDMA over 2 cables*"
echo >&3
cat
}}
"""


def generate(tiny_model):
    """The model is wide enough for a prompt's sums to be striped, whatever the cables measure. It is
    small otherwise, since emulated arithmetic is slow."""
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8, "intermediate_size": 16}
    model = tiny_model("llama", text=True, hidden_size=600, **small)
    flags = ["--temp", 1, "--seed", 1, "--split", "tensor", "--threads", 1]
    return ["generate", "--model", model, "-p", "Hello " * 25, "-m", 24, *flags]


@pytest.fixture(scope="module")
def guest(tmp_path_factory, tiny_model):
    if not LIBRARY.exists():
        pytest.skip("needs a build with infiniband/verbs.h")
    folder = tmp_path_factory.mktemp("guest")
    # The jobs of two ranks run on the hostfile that the doctor writes, which is told only the hosts' names.
    # Five ranks have one cable a pair, since measuring twenty is slow here.
    hostfiles = {ranks: hostfile(folder, ranks, ranks < 5) for ranks in (3, 4, 5)} | {
        2: folder / "found.json"
    }
    commands = {"doctor": (0, [*DOCTOR, "--output", hostfiles[2]])}
    for name, (loss, ranks, backend, largest) in CONFORMANCE.items():
        launch = [YOKE, "launch", "-p", 0, "--hostfile", hostfiles[ranks], "--backend", backend]
        commands[name] = (loss, [*launch, "--", *CONFORM, "--largest", largest])
    job = [YOKE, *generate(tiny_model), "--hostfile", hostfiles[2], "--restarts", 0]
    commands["sound"] = (0, [*job, "--json"])
    commands["lossy"] = (1, [*job, "--json"])
    commands["pulled"] = (0, ["sh", "-c", PULL, "sh", *job, *LONGER])
    stream = [YOKE, "launch", "-p", 0, "--hostfile", hostfiles[2], "--", tool("comm/tool_group"), "stream"]
    commands["detour"] = (0, ["sh", "-c", DETOUR, "sh", *stream])
    doctor = shlex.join(map(str, [*DOCTOR, "--output", "rest.json"]))
    commands["downed"] = (0, ["sh", "-c", f"ip link set card1_1 down && exec {doctor}"])
    rest = [YOKE, "launch", "-p", 0, "--hostfile", "rest.json"]
    commands["rest"] = (0, [*rest, "--", *CONFORM, "--largest", 8])
    return run_in_guest(folder, commands)


def check(outcome, loss, ranks):
    assert outcome.status == 0, outcome.stderr
    # Setting up sends about 70 kB from rank 1 of 2 over each cable. More ranks have only small messages.
    least = 200_000 if ranks == 2 else 1
    assert all(outcome.sent[rank, cable] >= least for rank in range(ranks) for cable in range(CABLES))
    assert (outcome.lost > 0) == (loss > 0)


@pytest.mark.parametrize("name", CONFORMANCE)
def test_conformance(guest, name):
    loss, ranks, _, _ = CONFORMANCE[name]
    check(guest[name], loss, ranks)
    assert guest[name].stdout.count(" passed") == ranks
    assert (": RDMA over 2 cables" if ranks < 5 else ": RDMA\n") in guest[name].stdout


@pytest.mark.parametrize(("name", "loss"), [("sound", 0), ("lossy", 1)])
def test_a_model_generates_the_same_tokens_as_over_tcp(guest, tiny_model, name, loss):
    check(guest[name], loss, 2)
    expected = yoke_json(*generate(tiny_model), "--ranks", 2, "--backend", "ring")["tokens"]
    assert json.loads(guest[name].stdout)["tokens"] == expected and len(set(expected)) > 5


def test_a_cable_that_is_pulled_in_mid_reply_changes_nothing_of_it(guest, tiny_model):
    pulled = guest["pulled"]
    assert pulled.status == 0, pulled.stderr
    assert all(pulled.sent[1, cable] > 200_000 for cable in range(CABLES))
    assert re.search(r"to rank 1: RDMA; RDMA through rxe0_. is down", pulled.stderr)
    expected = yoke(*generate(tiny_model), *LONGER, "--ranks", 2, "--backend", "ring").stdout
    assert pulled.stdout.split() == expected.split()
    assert 0 < int(re.search(r"(\d+) bytes", pulled.stderr)[1]) < len(expected.encode()) * 3 // 4


def test_messages_move_to_tcp_and_back(guest):
    detour = guest["detour"]
    assert detour.status == 0 and detour.stdout.endswith("status 0\n"), detour.stdout + detour.stderr
    assert re.search(r"TCP.*; RDMA through rxe._0 is down.*; RDMA through rxe._1 is down", detour.stdout)


def cables_in(report):
    cables = [link for link in report["links"] if link["kind"] == "RDMA"]
    assert all(link["latency_us"] > 0 and link["gbit_s"] > 0 for link in cables)
    return sorted([(end["host"], end["device"]) for end in link["ends"]] for link in cables)


def test_the_doctor_finds_both_cables(guest):
    assert guest["doctor"].status == 0, guest["doctor"].stdout
    report = json.loads(guest["doctor"].stdout)
    assert cables_in(report) == [[("ash", f"rxe0_{c}"), ("elm", f"rxe1_{c}")] for c in range(CABLES)]
    devices = [outlet for outlet in report["hosts"][1]["outlets"] if "device" in outlet]
    assert sorted((one["device"], one["interface"], one["gid"], one["active"]) for one in devices) == [
        (f"rxe1_{c}", f"card1_{c}", f"10.88.{c}.2", True) for c in range(CABLES)
    ]
    assert report["hostfile"]["backend"] == "jaccl"


def test_the_doctor_names_a_downed_cable_and_the_other_still_runs(guest):
    assert guest["downed"].status == 1, guest["downed"].stderr
    report = json.loads(guest["downed"].stdout)
    [fault] = [finding for finding in report["findings"] if finding["severity"] == "fault"]
    assert fault["problem"].startswith("rxe1_1 on elm is down, and so is its cable to rxe0_1 on ash")
    assert [host["commands"] for host in report["hosts"]] == [[], ["sudo ip link set dev card1_1 up"]]
    assert cables_in(report) == [[("ash", "rxe0_0"), ("elm", "rxe1_0")]]
    assert guest["rest"].status == 0, guest["rest"].stderr
    assert guest["rest"].stdout.count(" passed") == 2 and "rank 0 to rank 1: RDMA\n" in guest["rest"].stdout
