"""Machines that run `yoke node`: here on loopback, each with its own YOKE_HOME, or in network namespaces."""

import json
import os
import re
import socket
import ssl
import struct
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException

import psutil
import pytest
from hosts import PATH, Namespace, eventually, require_namespaces
from running import Running
from serving import Server
from support import YOKE, run


class Node:
    def __init__(self, folder, name, enter=(), flags=("--listen", "127.0.0.1:0"), program=YOKE):
        self.name, self.folder, self.enter, self.program = name, folder / name, list(enter), program
        self.folder.mkdir()
        self.home, self.flags, self.running = self.folder / "home", ["--name", name, *flags], None
        self.variables = {"YOKE_HOME": str(self.home), "YOKE_CACHE": str(self.folder / "cache")}

    @property
    def options(self):
        return {"env": os.environ | self.variables}

    def start(self):
        """It keeps its first port."""
        command = [*self.enter, self.program, "node", *self.flags]
        self.running = Running(command, self.folder, stdin=subprocess.DEVNULL, **self.options)
        self.port = int(eventually(lambda: re.search(r"listens on .*:(\d+)\n", self.running.stderr))[1])
        self.flags = [word.replace("127.0.0.1:0", f"127.0.0.1:{self.port}") for word in self.flags]
        return self

    def stop(self):
        self.running.process.terminate()
        self.running.finish(0)

    def processes(self):
        """All that runs with its YOKE_HOME."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("YOKE_HOME") == str(self.home):
                    found.append(process)
        return found

    def ranks(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error, IndexError):
                if "MLX_RANK" in process.environ() and process.cmdline()[1] not in ("launch", "doctor"):
                    found.append(process)
        return found

    def kill(self):
        """As a power cut does."""
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        if self.running:
            self.running.process.wait()

    def yoke(self, *words, **options):
        return run(*self.enter, self.program, *words, env=self.variables, **options)

    def invite(self, *flags):
        return json.loads(self.yoke("invite", "--json", *flags).stdout)["invitation"]

    def pair(self, inviter):
        self.yoke("join", inviter.invite())
        return self

    def nodes(self):
        return {node["name"]: node for node in json.loads(self.yoke("nodes", "--json").stdout)["nodes"]}

    def roster(self):
        return json.loads((self.home / "cluster.json").read_text())

    def members(self):
        return sorted(each["name"] for each in self.roster()["members"].values() if each["state"] == "member")

    def certificate(self):
        """A file with its key, and a certificate that OpenSSL's own program made for that."""
        key, path = self.folder / "key.der", self.folder / "key.pem"
        key.write_bytes(bytes.fromhex("302e020100300506032b657004220420" + self.roster()["private_key"]))
        private = run("openssl", "pkey", "-inform", "DER", "-in", key).stdout
        path.write_text(private)
        path.write_text(private + run("openssl", "req", "-x509", "-key", path, "-subj", "/CN=test").stdout)
        return path

    def call(self, other, request):
        """Speaks as this machine with Python's TLS. Gives the connection and the answer."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.load_cert_chain(self.certificate())
        connection = context.wrap_socket(socket.create_connection(("127.0.0.1", other.port), 20))
        assert connection.version() == "TLSv1.3"
        text = json.dumps({"protocol": 1} | request).encode()
        connection.sendall(struct.pack("<I", len(text)) + text)
        return connection, json.loads(receive(connection, struct.unpack("<I", receive(connection, 4))[0]))


def receive(connection, size):
    data = b""
    while len(data) < size and (more := connection.recv(size - len(data))):
        data += more
    return data


@pytest.fixture
def machines(tmp_path):
    """Starts nodes by name, and unless told otherwise pairs each with the one before."""
    made = []

    def machines(*names, paired=True, **options):
        first = len(made)
        for name in names:
            made.append(Node(tmp_path, name, **options))
            made[-1].start()
            if paired and len(made) > 1:
                made[-1].pair(made[-2])
        return made[first:]

    yield machines
    for node in made:
        node.kill()


def weights_read(pid):
    """Bytes that a process has read from files. Linux counts none that came by recv."""
    return psutil.Process(pid).io_counters().read_chars


# Does what systemd would with the unit: `restart` and `boot` start it, with nothing but its own variables.
SYSTEMCTL = """
import os, shlex, signal, subprocess, sys
from pathlib import Path

verb, unit, state = sys.argv[2], Path("/etc/systemd/system/yoke-node.service"), Path(sys.argv[0]).parent
if verb in ("enable", "disable"):
    (state / "enabled").write_text(verb)
if verb in ("restart", "stop") and (pid := state / "pid").exists():
    os.kill(int(pid.read_text()), signal.SIGTERM)
if verb == "restart" or (verb == "boot" and (state / "enabled").read_text() == "enable"):
    lines = [line.partition("=") for line in unit.read_text().splitlines()]
    variables = dict(shlex.split(value)[0].split("=", 1) for key, _, value in lines if key == "Environment")
    (command,) = [shlex.split(value) for key, _, value in lines if key == "ExecStart"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": (log := (state / "journal").open("a")), "stderr": log}
    process = subprocess.Popen(command, env=variables, cwd="/", start_new_session=True, **streams)
    (state / "pid").write_text(str(process.pid))
"""


class Computer(Node):
    """A network namespace with its own host name, /run and system services, and a stand-in for systemctl."""

    def __init__(self, folder, name, network):
        script = f"hostname {name}; for at in /run /etc/systemd/system; do mount -t tmpfs none $at; done; cat"
        self.network, self.daemons = network, []
        self.holder = subprocess.Popen(
            [*network.enter, "unshare", "--mount", "--uts", "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.holder.stdin.write(b"x")
        assert self.holder.stdout.read(1) == b"x"
        super().__init__(folder, name, ["nsenter", "-t", str(self.holder.pid), "-n", "-m", "-u"], ())
        (self.folder / "systemctl").write_text(f"#!{sys.executable} -S{SYSTEMCTL}")
        (self.folder / "systemctl").chmod(0o755)
        self.variables |= {"PATH": f"{self.folder}:{PATH}", "SUDO_USER": ""}
        network.ip("link set lo up")

    def shell(self, script):
        return run(*self.enter, "sh", "-ec", script, env=self.variables).stdout

    def start_avahi(self):
        self.shell("rm -rf /run/*; mkdir /run/dbus")
        for command, ready in [
            ("dbus-daemon --system --nofork --nopidfile --nosyslog --print-address", "unix:"),
            ("avahi-daemon --no-chroot --no-drop-root --no-rlimits", "Joining|enumeration completed"),
        ]:
            with (log := self.folder / "daemon.log").open("w") as output:
                words, variables = [*self.enter, *command.split()], {"PATH": PATH}
                self.daemons.append(subprocess.Popen(words, stdout=output, stderr=output, env=variables))
            eventually(lambda log=log, ready=ready: re.search(ready, log.read_text()))

    def kill(self):
        super().kill()
        (self.folder / "pid").unlink(missing_ok=True)
        while self.daemons:
            self.daemons[-1].kill()
            self.daemons.pop().wait()

    def boot(self):
        self.shell("systemctl --system boot")
        self.start_avahi()

    def close(self):
        self.kill()
        self.holder.communicate()


@pytest.fixture
def computers(tmp_path):
    """Gives Computers on one switch, from 10.81.0.1 up."""
    require_namespaces(
        ["unshare", "nsenter", "ip", "bridge", "dbus-daemon", "avahi-daemon", "systemd-analyze"]
    )
    with ExitStack() as stack:

        def computers(*names):
            switch, *networks = [stack.enter_context(closing(Namespace())) for _ in range(len(names) + 1)]
            switch.ip("link add switch up type bridge mcast_snooping 0")
            for number, (name, network) in enumerate(zip(names, networks, strict=True), 1):
                switch.join(name, network, "lan", "up master switch")
                network.shell(f"ip address add 10.81.0.{number}/24 dev lan; ip link set lan up")
            eventually(lambda: switch.shell("bridge link").count("forwarding") == len(names))
            pairs = zip(names, networks, strict=True)
            return [stack.enter_context(closing(Computer(tmp_path, *pair))) for pair in pairs]

        yield computers


class Installed(Server):
    """The client's half of a server that a node runs."""

    def __init__(self, node, model, *flags, port=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = port or probe.getsockname()[1]
        node.yoke("server", "--model", model, "--port", self.port, *flags, "--install")
        self.paths = [None, node.home / "server.log"]


def await_hosts(server, *names):
    def serving_them():
        with suppress(OSError, HTTPException):
            now = server.json("/status")
            return now["status"] == "ok" and tuple(rank["host"] for rank in now["ranks"]) == names and now

    try:
        return eventually(serving_them, 60)
    except AssertionError:
        pytest.fail(f"{names} never served:\n{server.stderr}")
