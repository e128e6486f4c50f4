"""Hosts in network namespaces, with a real Avahi and no sshd."""

import json
import random
import time

import pytest
from comm.rdma_shim import Cabling
from hosts import eventually
from nodes import Installed, await_hosts

pytestmark = pytest.mark.full

NAMES = ("ash", "elm", "fir", "oak")
PROMPT = "hello " * 65
REQUEST = {"prompt": PROMPT, "max_tokens": 20, "temperature": 1, "seed": 1}


def renumber(hosts, network):
    """Without IPv6, no address stays."""
    for number, host in enumerate(hosts, 1):
        host.shell(f"ip address flush dev lan; ip address add 10.{network}.0.{10 - number}/24 dev lan")


def text_of(server):
    return server.json("/v1/completions", REQUEST)["choices"][0]["text"]


def test_four_hosts_serve_after_pairing_after_new_addresses_and_after_a_power_cut(computers, tiny_model):
    """New addresses cost no rank its weights or its KV cache."""
    model = tiny_model("llama", text=True, max_position_embeddings=4096)
    ash, *others = hosts = computers(*NAMES)
    for host in hosts:
        host.start_avahi()
        host.yoke("node", "--install")
    for host in others:
        host.yoke("join", ash.yoke("invite").stdout.strip())
    assert others[0].nodes()["oak"]["links"] == [
        {"interface": "lan", "addresses": ["10.81.0.4"], "rdma": None}
    ]
    with ash.network.entered():
        server = Installed(ash, model, "--hosts", "all", "--timeout", 2, port=8080)
        first = await_hosts(server, *NAMES)["ranks"]
        expected = text_of(server)

        renumber(hosts, 82)
        eventually(lambda: server.metric("restarts_total"), 60)
        again = await_hosts(server, *NAMES)["ranks"]
        assert text_of(server) == expected and server.metric("prompt_tokens_total") < 1.2 * len(PROMPT)
        assert [rank["pid"] for rank in again] == [rank["pid"] for rank in first]

        for host in hosts:
            host.kill()
        renumber(hosts, 83)
        for host in random.Random(5).sample(hosts, len(hosts)):
            host.boot()
            time.sleep(0.7)
        await_hosts(server, *NAMES)
        assert text_of(server) == expected
    ash.yoke("server", "--uninstall")
    for host in hosts:
        host.yoke("node", "--uninstall")
        assert host.shell("ls /etc/systemd/system") == ""
    eventually(lambda: not any(host.processes() for host in hosts))


def test_without_discovery_known_addresses_serve_and_a_machine_tells_its_new_one(computers):
    ash, elm = hosts = computers("ash", "elm")
    for host in hosts:
        host.yoke("node", "--install", *["--no-discovery"] * (host is ash))
    elm.pair(ash)
    elm.shell("ip address flush dev lan; ip address add 10.81.0.7/24 dev lan")
    eventually(lambda: ash.nodes()["elm"]["address"] == "10.81.0.7:32320")
    eventually(lambda: "DNS-SD is not at hand" in (elm.folder / "journal").read_text())
    assert "DNS-SD" not in (ash.folder / "journal").read_text()


def test_bonjours_api_finds_a_machine_too(computers, tmp_path):
    """Avahi has a copy of that API. A hosts file stands in for the resolver of .local names."""
    ash, elm = hosts = computers("ash", "elm")
    (tmp_path / "hosts").write_text("10.82.0.8 elm.local elm.local.\n")
    (tmp_path / "nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
    for host in hosts:
        host.shell(f"cd {tmp_path}; mount --bind hosts /etc/hosts; mount --bind nsswitch /etc/nsswitch.conf")
        host.variables |= {"YOKE_DNS_SD_LIBRARY": "libdns_sd.so.1", "AVAHI_COMPAT_NOWARN": "1"}
        host.start_avahi()
        host.start()
    elm.pair(ash)
    ash.stop()  # or elm might tell it the new address
    renumber(hosts, 82)
    eventually(lambda: ash.nodes()["elm"]["address"] == "10.82.0.8:32320", 40)


def test_cables_are_found_without_a_hostfile(computers, tiny_model, tmp_path):
    """They are RDMA cables of the stand-in for Apple's verbs."""
    ash, *others = hosts = computers("ash", "elm", "oak")
    cabling = Cabling(tmp_path, len(hosts), 1)
    for number, host in enumerate(hosts):
        host.variables |= {key: str(value) for key, value in (cabling.env | {"SHIM_HOST": number}).items()}
        host.start()
    for host in others:
        host.pair(ash)
    model = tiny_model("llama", text=True)
    with ash.network.entered():
        server = Installed(ash, model, "--hosts", "ash,oak,elm", "--timeout", 1, port=8080)
        assert all(
            "RDMA" in link for link in await_hosts(server, "ash", "oak", "elm")["ranks"][0]["links"][1:]
        )
        others[1].kill()
        assert "RDMA" in await_hosts(server, "ash", "elm")["ranks"][0]["links"][1]
    ash.yoke("server", "--uninstall")
    result = json.loads(
        others[0].yoke("generate", model, "--hosts", "all", "-p", "a", "-m", 2, "--json").stdout
    )
    assert "RDMA" in result["ranks"][0]["links"][1]
