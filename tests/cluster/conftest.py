import json
import shlex
from contextlib import ExitStack, closing

import pytest
from hosts import PATH, Namespace, eventually, require_namespaces
from running import Running
from support import YOKE, run


@pytest.fixture
def begin(tmp_path):
    """Starts a program that the test will talk to."""
    started = []

    def begin(*command, **options):
        started.append(Running(command, tmp_path, **options))
        return started[-1]

    yield begin
    for running in started:
        running.process.kill()
        running.process.wait()


class Site:
    """Named hosts, each a network namespace that reaches only the others. Commands run in one more, which has
    no network, and whose `ssh` enters a host and runs that host's `profile` first."""

    def __init__(self, stack, folder, names):
        self.folder = folder
        self.desk, *spaces = [stack.enter_context(closing(Namespace())) for _ in range(len(names) + 1)]
        self.hosts = dict(zip(names, spaces, strict=True))
        self.program("desk", "ssh", f'while [ "$1" != -- ]; do shift; done; line=$3; . {folder}/"$2"/login')
        for name, host in self.hosts.items():
            host.shell("ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad")
            inside = f'PATH={folder}/{name}:$PATH; . {folder}/{name}/profile; eval "$0"'
            self.login(name, f'exec {shlex.join([*host.enter, "unshare", "-m", "sh", "-c", inside])} "$line"')
            self.profile(name, "")

    def program(self, host, name, script):
        path = self.folder / host / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def login(self, host, script):
        """What ssh does for that name, which need not be a namespace's. $line is the remote command."""
        self.program(host, "login", script)

    def profile(self, host, script):
        with (self.folder / host / "profile").open("a") as profile:
            profile.write(script + "\n")

    def cable(self, *ends):
        """Each of the two ends is "HOST INTERFACE", or "HOST INTERFACE ADDRESS"."""
        (a, ours, *_), (b, theirs, *_) = ends = [end.split() for end in ends]
        self.hosts[a].join(ours, self.hosts[b], theirs)
        for host, name, *addresses in ends:
            self.plug(self.hosts[host], name, *addresses)
        eventually(lambda: "state UP" in self.hosts[a].shell(f"ip link show {ours}"))

    @staticmethod
    def plug(host, interface, address=None):
        addressing = f"address add {address} dev {interface}" if address else ""
        host.shell(f"ip -batch - <<END\n{addressing}\nlink set {interface} up\nEND")

    def lan(self, interface="lan"):
        """Puts every host on one switch, from 10.79.0.1 up."""
        self.desk.ip("link add switch up type bridge mcast_snooping 0")
        for number, (name, host) in enumerate(self.hosts.items(), 1):
            self.desk.join(name, host, interface, "up master switch")
            self.plug(host, interface, f"10.79.0.{number}/24")
        eventually(lambda: self.desk.shell("bridge link").count("forwarding") == len(self.hosts))

    def command(self, *words):
        return [*self.desk.enter, "env", f"PATH={self.folder}/desk:{PATH}", *map(str, [YOKE, *words])]

    def yoke(self, *words, **options):
        return run(*self.command(*words), cwd=self.folder, **options)

    def doctor(self, *flags, **options):
        """The report, for all hosts unless the flags name some."""
        named = [] if {"--hosts", "--hostfile"} & set(flags) else ["--hosts", ",".join(self.hosts)]
        return json.loads(self.yoke("doctor", "--json", *named, *flags, **options).stdout)


@pytest.fixture
def site(tmp_path):
    """Gives a Site with these hosts."""
    require_namespaces(["unshare", "nsenter", "ip", "bridge", "tc", "setpriv"])
    with ExitStack() as stack:
        yield lambda *names: Site(stack, tmp_path, names)
