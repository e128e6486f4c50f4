"""`yoke doctor` on RDMA: namespaces with the stand-in for Apple's verbs, and for the programs of macOS.
tests/comm/test_roce.py has it on real verbs."""

import json

import pytest
from cluster.test_doctor import CONFORMANCE, assert_faults, findings, links, small_model
from comm.rdma_shim import BROKEN, Cabling


def add_devices(hosts, cables=1):
    """Each host's devices, from rdma_en2 up, lead to the other hosts in order."""
    hosts.lan("en0")
    cabling = Cabling(hosts.folder, len(hosts.hosts), cables)
    for number, name in enumerate(hosts.hosts):
        variables = cabling.env | {"SHIM_HOST": number}
        hosts.profile(name, " ".join(["export", *(f"{key}={value}" for key, value in variables.items())]))
    return cabling


def make_macs(hosts, pairs):
    """Thunderbolt joins these pairs. As under the bridge, no datagram crosses it."""
    names = list(hosts.hosts)

    def interface(ours, theirs):
        return f"en{[name for name in names if name != ours].index(theirs) + 2}"

    for name, host in hosts.hosts.items():
        host.shell("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6")
        ports, buses = "Hardware Port: Thunderbolt Bridge\nDevice: bridge0\n\n", []
        for number, peer in enumerate([other for other in names if other != name], 1):
            ports += f"Hardware Port: Thunderbolt {number}\nDevice: {interface(name, peer)}\n\n"
            bus = {
                "domain_uuid_key": f"{name}-{peer}",
                "receptacle_1_tag": {"receptacle_id_key": str(number)},
            }
            cabled = (name, peer) in pairs or (peer, name) in pairs
            buses.append(
                bus | {"_items": [{"_name": "Dock"}, {"domain_uuid_key": f"{peer}-{name}"}][: 1 + cabled]}
            )
        hosts.program(name, "sw_vers", "echo 26.2")
        hosts.program(name, "networksetup", f"echo '{ports}'")
        hosts.program(name, "system_profiler", f"echo '{json.dumps({'SPThunderboltDataType': buses})}'")
    for a, b in pairs:
        hosts.cable(f"{a} {interface(a, b)}", f"{b} {interface(b, a)}")


def test_a_cable_is_found_with_no_clue_and_a_wrong_hostfile_is_put_right(site):
    hosts = site("ash", "elm")
    cabling = add_devices(hosts, cables=2)
    for device in ["rdma_0_1_0", "rdma_1_0_0"]:
        (cabling.folder / device).touch()
        cabling.spoil(device, BROKEN)
    rows = [[None, ["rdma_en2", "rdma_en9"]], [["rdma_en3", "rdma_en2"], None]]
    given = [{"ssh": name, "rdma": row} for name, row in zip(hosts.hosts, rows, strict=True)]
    (hosts.folder / "given").write_text(json.dumps(given))
    report = hosts.doctor(
        "--hostfile", "given", "-o", "right", "--verify", small_model(hosts.folder), status=1
    )
    assert_faults(
        report,
        ["RDMA from rdma_en2 on ash to rdma_en3 on elm fails: a send on rdma_en2 failed", "Check where"],
        ["names the device rdma_en9, which ash does not have", "--output"],
    )
    assert json.loads((hosts.folder / "right").read_text()) == {
        "backend": "jaccl",
        "envs": [],
        "hosts": [
            {"ssh": "ash", "ips": ["10.79.0.1"], "rdma": [None, "rdma_en3"]},
            {"ssh": "elm", "ips": ["10.79.0.2"], "rdma": ["rdma_en2", None]},
        ],
    }
    figures = report["verification"]
    assert 0 < figures["largest_difference"] < 1e-3 <= figures["tolerance"]
    assert figures["same_top_tokens"] == figures["tokens"] == 32 and figures["ranks"] == 2


def test_new_macs_get_the_commands_of_mlx_and_a_ring_in_order(site):
    hosts = site("ash", "elm", "oak", "yew")
    add_devices(hosts)
    make_macs(hosts, [("ash", "oak"), ("oak", "elm"), ("elm", "yew"), ("yew", "ash")])
    for name, spare in [("ash", 1), ("elm", 0), ("oak", 3), ("yew", 2)]:
        hosts.profile(name, f"export SHIM_UNPLUGGED={spare}")
    report = hosts.doctor("--output", "ring.json")
    assert report["hosts"][0]["commands"] == [
        "sudo ifconfig bridge0 down",
        "sudo ifconfig en3 inet 10.251.0.1 netmask 255.255.255.252",
        "sudo route change 10.251.0.2 -interface en3",
        "sudo ifconfig en4 inet 10.251.0.5 netmask 255.255.255.252",
        "sudo route change 10.251.0.6 -interface en4",
    ]
    assert "sudo ifconfig en2 inet 10.251.0.2 netmask 255.255.255.252" in report["hosts"][2]["commands"]
    assert len(findings(report, "note")) >= 4 and len(links(report, "RDMA", "device")) == 4
    hostfile = report["hostfile"]
    assert hostfile["backend"] == "jaccl-ring"
    assert [host["ssh"] for host in hostfile["hosts"]] == ["ash", "oak", "elm", "yew"]
    assert hosts.yoke("launch", "--hostfile", "ring.json", "--", *CONFORMANCE).stdout.count("passed") == 4
    common = pytest.importorskip("mlx._distributed_utils.common")
    path = hosts.folder / "ring.json"
    assert json.loads(path.read_text()) == common.Hostfile.from_file(path).to_json()


def test_each_trouble_of_a_device_has_its_fix(site):
    hosts = site("ash", "elm", "oak", "yew")
    add_devices(hosts)
    hosts.profile("ash", "export SHIM_QUIRKS=busy")
    hosts.profile("elm", "export YOKE_VERBS_LIBRARY=/absent")
    hosts.profile("oak", "export YOKE_VERBS_LIBRARY=/absent")
    hosts.program("oak", "sw_vers", "echo 15.7.1")
    hosts.profile("yew", 'ulimit -l 4096; exec setpriv --bounding-set -ipc_lock sh -c "$0"')
    assert_faults(
        hosts.doctor("--backend", "jaccl", status=1),
        *[[f"on ash, rdma_en{k} has no queue pair left", "End the other programs"] for k in (2, 3, 4)],
        ["elm has no RDMA: /absent", "Install rdma-core"],
        ["oak has no RDMA", "macOS 26.2"],
        ["yew may lock 4096 KiB of memory, but 3 RDMA cables need", "memlock unlimited"],
        ["do not suit the backend jaccl: no RDMA cable joins ash and elm", "--backend auto"],
    )
