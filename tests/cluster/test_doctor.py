"""`yoke doctor` on hosts, ssh and TCP. It sends on every interface, so it runs only in network namespaces."""

# ruff: noqa: F811

import json
import shlex
import signal
import time

import numpy as np
import pytest
from hosts import FAR, NEAR, eventually, two_hosts  # noqa: F401
from safetensors.numpy import load_file, save_file
from support import tool, yoke

CONFORMANCE = [tool("comm/tool_conformance"), "--largest", 8, "--type-step", 12]
AWKWARD = "a'$(b);`c`*"  # the name of an interface


def findings(report, severity="fault"):
    return [f"{one['problem']}\n{one['fix']}" for one in report["findings"] if one["severity"] == severity]


def assert_faults(report, *expected):
    """Each fault has all the words of one item, in order."""
    found = findings(report)
    assert len(found) == len(expected) and report["ok"] == (not found), found
    for fault, words in zip(found, expected, strict=True):
        assert all(word in fault for word in words), fault


def links(report, kind, key):
    return sorted(tuple(end[key] for end in link["ends"]) for link in report["links"] if link["kind"] == kind)


def obey(host, commands):
    host.shell("\n".join(['sudo() { "$@"; }', *commands]))


def small_model(parent):
    """A Llama, made without the seconds that importing torch takes."""
    folder = parent / "model"
    folder.mkdir()
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ["gate", "up", "down"]
    ]
    layer = dict.fromkeys(matrices, (64, 64)) | {"input_layernorm": 64, "post_attention_layernorm": 64}
    shapes = {f"model.layers.{k}.{name}": shape for k in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (64, 64), "model.norm": 64, "lm_head": (64, 64)}
    random = np.random.default_rng(1)
    tensors = {
        f"{name}.weight": random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_over_ssh_its_commands_mend_a_new_cable_and_its_hostfile_runs(two_hosts, tmp_path):
    near, far = sides = two_hosts.near, two_hosts.far
    name = shlex.quote(AWKWARD)
    near.join(AWKWARD, far, "new")
    near.shell(f"ip address add fe80::1/64 dev {name} nodad; ip link set {name} up")
    far.shell(
        "ip address add fe80::2/64 dev new nodad; ip link set new up; ip address add 10.251.0.2 dev cable"
    )
    eventually(lambda: all(side.shell("ip link").count("state UP") == 2 for side in sides))
    before = [side.shell("ip -4 address; ip route") for side in sides]
    path = tmp_path / "hosts.json"

    done = two_hosts.yoke("doctor", "--hosts", "localhost,far,nobody@far", "--output", path, status=1)
    assert "far: yoke 0." in done.stdout and "nobody@far: not reached" in done.stdout
    assert "Permission denied" in done.stdout and "`ssh-copy-id nobody@far`" in done.stdout
    assert f"Fault: {AWKWARD} on localhost (no IPv4 address) is cabled to new on far" in done.stdout
    assert "would lack a host" in done.stderr and not list(tmp_path.iterdir())
    assert [side.shell("ip -4 address; ip route") for side in sides] == before
    for side, block in zip(sides, done.stdout.split("# Network commands")[1:], strict=True):
        obey(side, block.split("\n\n")[0].splitlines()[1:])

    done = two_hosts.yoke("doctor", "--hosts", "localhost,far", "--output", path, "--env", "A=b c", "--json")
    report = json.loads(done.stdout)
    assert links(report, "TCP", "ip") == [("10.251.0.5", "10.251.0.6"), (NEAR, FAR)]
    assert all(host["memory_bytes"] > 0 and not host["commands"] for host in report["hosts"])
    assert json.loads(path.read_text()) == report["hostfile"] and report["hostfile"]["envs"] == ["A=b c"]
    assert "TCP over 2 cables" in two_hosts.yoke("launch", "--hostfile", path, "--", *CONFORMANCE).stdout
    two_hosts.assert_idle()


def test_bad_hosts_hide_nothing_and_hold_up_nobody(site):
    hosts = site("ash", "elm", "yew")
    hosts.lan()
    hosts.login("mute", "sleep 600")
    hosts.login("bare", "echo 'sh: yoke: not found' >&2; exit 127")
    hosts.login("old", r"printf '\001yoke agent 0.0.1\n'; sleep 600")
    hosts.login("shut", r"printf 'Connection refused\033[2J\nFault: forged' >&2; exit 255")
    hosts.program("yew", "sw_vers", "kill -STOP $PPID")
    hosts.hosts["elm"].ip("link add spare up type veth peer name unplugged")
    hosts.hosts["elm"].ip("address add 10.79.0.9/24 dev spare metric 9")
    began = time.monotonic()
    flags = ["--hosts", "mute,ash,bare,old,shut,yew,elm", "--timeout", 1, "--ignore-unreachable", "-o", "out"]
    text = hosts.yoke("doctor", *flags, status=1).stdout
    assert time.monotonic() - began < 15
    faults = [line for line in text.splitlines() if line.startswith("Fault")]
    version = yoke("--version").stdout.split()[1]
    assert faults == [
        "Fault: cannot examine mute: it did not answer within 1 s",
        "Fault: cannot examine bare: sh: yoke: not found",
        f"Fault: cannot examine old: it has yoke 0.0.1, and this is {version} (launch protocol 2)",
        "Fault: cannot examine shut: Connection refused [2J Fault: forged",
        "Fault: cannot examine yew: it did not answer within 1 s",
        "Fault: spare on elm is down, and so is its cable to lan on ash: its port has no link",
    ]
    assert all(fix in text for fix in ["Install yoke there", "Install one version", "Start sshd", "Plug its"])
    assert [host["ssh"] for host in json.loads((hosts.folder / "out").read_text())["hosts"]] == ["ash", "elm"]
    eventually(lambda: not any(host.processes() for host in [hosts.desk, *hosts.hosts.values()]))


def test_a_ring_is_put_in_order_and_measured(site):
    hosts = site("ash", "elm", "oak", "yew")
    ring = ["ash", "oak", "elm", "yew"]
    for k, (a, b) in enumerate(zip(ring, ring[1:] + ring[:1], strict=True)):
        hosts.cable(f"{a} next 10.80.{k}.1/30", f"{b} back 10.80.{k}.2/30")
    hosts.hosts["ash"].shell("tc qdisc add dev next root tbf rate 100mbit burst 16kb latency 50ms")
    report = hosts.doctor("--output", "ring.json")
    assert report["hostfile"] == {
        "backend": "ring",
        "envs": [],
        "hosts": [
            {"ssh": name, "ips": [f"10.80.{(k - 1) % 4}.2"], "rdma": []} for k, name in enumerate(ring)
        ],
    }
    [slow] = [link for link in report["links"] if link["ends"][1]["ip"] == "10.80.0.2"]
    assert 0.03 < slow["gbit_s"] < 0.12 and 0 < slow["latency_us"] < 5000
    assert any("the best link from ash to oak" in note for note in findings(report, "note"))
    assert hosts.yoke("launch", "--hostfile", "ring.json", "--", *CONFORMANCE).stdout.count("passed") == 4


def test_swapped_cables_are_traced_and_addressed_anew(site):
    hosts = site("ash", "elm", "oak")
    hosts.cable("elm left 10.80.0.1/30", "ash only 10.80.1.2/30")
    hosts.cable("elm right 10.80.1.1/30", "oak only 10.80.0.2/30")
    for host in hosts.hosts.values():
        # A call down the wrong cable then fails at once.
        hurry = "for file in neigh/*/retrans_time_ms; do echo 10 >$file; done"
        host.shell(f"cd /proc/sys/net/ipv4; echo 1 >conf/all/arp_ignore; {hurry}")
    report = hosts.doctor("--hosts", "elm,ash,oak", "-o", "line.json", status=1)
    assert_faults(
        report,
        ["left on elm (10.80.0.1/30) is cabled to only on ash (10.80.1.2/30)"],
        ["right on elm (10.80.1.1/30) is cabled to only on oak (10.80.0.2/30)"],
        ["cannot form a job: no TCP route joins elm and ash"],
    )
    assert report["hostfile"] is None and not (hosts.folder / "line.json").exists()
    for host in report["hosts"]:
        obey(hosts.hosts[host["ssh"]], host["commands"])
    report = hosts.doctor("--hosts", "elm,ash,oak", "-o", "line.json")
    assert [host["ssh"] for host in report["hostfile"]["hosts"]] == ["ash", "elm", "oak"]
    assert hosts.yoke("launch", "--hostfile", "line.json", "--", *CONFORMANCE).stdout.count("passed") == 3


def test_scarce_memory_a_firewall_and_a_bad_hostfile_are_named(site):
    hosts = site("ash", "elm")
    hosts.cable("ash wire 10.80.0.1/30", "elm wire 10.80.0.2/30")
    (hosts.folder / "meminfo").write_text("MemTotal: 1 kB\nMemAvailable: 1000 kB\n")
    hosts.profile("elm", f"mount --bind {hosts.folder}/meminfo /proc/meminfo")
    # ash may answer from its address, but a new call has none yet.
    hosts.hosts["ash"].shell("ip rule add priority 2 to 10.80.0.2 prohibit")
    hosts.hosts["ash"].shell("ip rule add priority 1 from 10.80.0.1 table main")
    given = [{"ssh": "ash", "ips": ["10.80.0.9"], "rdma": [None, "a"]}, {"ssh": "elm", "rdma": [None, None]}]
    (hosts.folder / "given").write_text(json.dumps(given))
    assert_faults(
        hosts.doctor("--hostfile", "given", status=1),
        ["given: rdma[1] of rank 0 on ash has a one-sided cable", "--output"],
        ["only 0.0 of the", "of elm are available"],
        ["elm can call ash, but takes no calls from it", "firewall"],
        ["gives ash the address 10.80.0.9, which it does not have"],
        ["cannot form a job"],
    )


def test_verify_notices_a_host_with_damaged_weights(site):
    hosts = site("ash", "elm")
    hosts.cable("ash wire 10.80.0.1/30", "elm wire 10.80.0.2/30")
    model = small_model(hosts.folder)
    # The middle of a tensor, which is not among the bytes that ranks compare when they join.
    tensors, weights = load_file(model / "model.safetensors"), hosts.folder / "damaged"
    tensors["model.layers.1.mlp.down_proj.weight"][24:40] = 0
    save_file(tensors, weights)
    hosts.profile("elm", f"mount --bind {weights} {model}/model.safetensors")
    report = hosts.doctor("--verify", model, "-o", "absent/hosts.json", status=1)
    assert_faults(
        report, ["cannot create absent/hosts.json"], ["tensor parallelism differ by", "the same files"]
    )


def test_a_model_that_cannot_run_is_a_fault(site):
    report = site("ash").doctor("--hosts", "ash,ash", "--verify", "/absent", status=1)
    assert_faults(report, ["cannot verify /absent: with --split pipeline: "])
    assert [link["kind"] for link in report["links"]] == ["shared memory"]


def test_ctrl_c_ends_it_on_every_host(site, begin):
    hosts = site("ash")
    hosts.login("mute", "sleep 600")
    job = begin(*hosts.command("doctor", "--hosts", "ash,mute"))
    eventually(lambda: any("--examiner" in line for line in hosts.hosts["ash"].processes().values()))
    job.process.send_signal(signal.SIGINT)
    job.finish(130)
    assert job.stdout == ""
    eventually(lambda: not hosts.hosts["ash"].processes() and not hosts.desk.processes())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hosts", "a", "--hostfile", "b"], "not both"),
        (["--hosts", "a;b"], "not a host name"),
        (["--hosts=-oProxyCommand=x"], "not a host name"),
        (["--verify", "model"], "two hosts or more"),
        (["--backend", "mpi"], "one of auto|ring"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    assert words in yoke("doctor", *flags, env={"PATH": ""}, status=2).stderr


def test_a_hostfile_that_someone_wrote_or_edited_is_not_replaced(site):
    hosts = site("ash", "elm")
    hosts.lan()
    path = hosts.folder / "written.json"
    for _ in range(2):
        hosts.doctor("--output", path)
    path.write_text(edited := json.dumps(json.loads(path.read_text()) | {"envs": ["A=1"]}))
    done = hosts.yoke("doctor", "--hosts", "localhost", "--output", path, status=1)
    assert "a hostfile as the doctor wrote it" in done.stderr and path.read_text() == edited
