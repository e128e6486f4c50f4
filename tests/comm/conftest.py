"""Ranks that are started without a launcher, and hosts for them that are cabled in any way."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest
from hosts import PATH, Namespace, require_namespaces
from support import run

SECRET = "a secret of the tests"


class Rank(subprocess.Popen):
    def finish(self, status=0):
        """Waits for the exit status, and returns all output."""
        assert self.wait(timeout=120) == status, self.stderr.read()
        return self.stdout.read() + self.stderr.read()

    def release(self):
        self.stdin.write("\n")
        self.stdin.flush()


@pytest.fixture
def start_rank(tmp_path):
    """`addresses` has a list, or one address, for each rank. Without it, `env` must say who is in the job."""
    started = []

    def start(rank, addresses, *command, **env):
        env = {"MLX_RANK": str(rank), "YOKE_SECRET": SECRET} | env
        if addresses:
            path = tmp_path / f"{len(started)}.json"
            path.write_text(json.dumps([[own] if isinstance(own, str) else own for own in addresses]))
            env["MLX_HOSTFILE"] = str(path)
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        started.append(Rank(list(map(str, command)), env=os.environ | env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def free_addresses():
    def choose(count):
        with ExitStack() as stack:
            servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
            return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]

    return choose


class Network:
    """Network namespaces that reach nothing but each other. Cable k is the subnet 10.78.k.0/24."""

    def __init__(self, stack, count):
        self.hosts = [stack.enter_context(closing(Namespace())) for _ in range(count)]
        self.cables = 0
        for host in self.hosts:
            host.ip("link set lo up")

    def cable(self, a, b, rate=None):
        """Joins two hosts, and returns the address of each end."""
        name, ips = f"cable{self.cables}", [f"10.78.{self.cables}.{end + 1}" for end in (a, b)]
        self.cables += 1
        self.hosts[a].ip(f"link add {name} type veth peer name {name} netns {self.hosts[b].holder.pid}")
        for host, ip in zip((self.hosts[a], self.hosts[b]), ips, strict=True):
            host.ip(f"address add {ip}/24 dev {name}")
            host.ip(f"link set {name} up")
            if rate:
                shape = f"tc qdisc add dev {name} root tbf rate {rate} burst 32kb latency 50ms"
                run(*host.enter, *shape.split(), env={"PATH": PATH})
        return [f"{ip}:7000" for ip in ips]

    def sent(self, host, cable):
        """Bytes that a host has sent into a cable."""
        shown = run(
            *self.hosts[host].enter, "ip", "-j", "-s", "link", "show", f"cable{cable}", env={"PATH": PATH}
        )
        return json.loads(shown.stdout)[0]["stats64"]["tx"]["bytes"]


@pytest.fixture
def network():
    """Gives a Network of so many hosts."""
    require_namespaces(["unshare", "nsenter", "ip", "tc"])
    with ExitStack() as stack:
        yield lambda count: Network(stack, count)
