"""Two hosts on one computer: network namespaces joined by a veth pair, with a real sshd in the second.

Import the fixture into a test file. It needs root on Linux, iproute2 and OpenSSH, and skips without them.

    from hosts import two_hosts  # noqa: F401

    def test_over_ssh(two_hosts):  # noqa: F811
        two_hosts.yoke("logits", "--hosts", two_hosts.both, ...)
        two_hosts.assert_idle()

Commands run on the first host, NEAR. From there `ssh` logs in to the second without a prompt, as FAR or by
the names "far", "elm" and "far-link-local"; nothing has the address NOWHERE. Both see this computer's files,
but a remote command gets none of the test's environment, and neither host reaches any other network.
Nothing outside the two namespaces is changed, and they vanish with their last process.
"""

import ctypes
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from support import YOKE, run

NEAR, FAR, NOWHERE = "10.77.0.1", "10.77.0.2", "10.77.0.9"
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
PROGRAMS = ["unshare", "nsenter", "ip", "ssh", "ssh-keygen", "sshd"]
INDEXES = itertools.count(1000)


def eventually(condition, seconds=20):
    """Returns the first true result of `condition`, and fails if none comes."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Namespace:
    def __init__(self):
        # cat holds the namespace open until its stdin closes, as it does if the tests are killed.
        self.holder = subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.holder.stdin.write(b"x")
        assert self.holder.stdout.read(1) == b"x"
        self.identity = os.readlink(f"/proc/{self.holder.pid}/ns/net")
        assert self.identity != os.readlink("/proc/self/ns/net")
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def ip(self, words):
        run(*self.enter, "ip", *words.split(), env={"PATH": PATH})

    def join(self, ours, other, theirs, settings=""):
        """Adds a veth pair. The kernel may take a second to see a link whose ends have the same index."""
        ends = [f"name {shlex.quote(name)} index {next(INDEXES)}" for name in (ours, theirs)]
        self.shell(f"ip link add {ends[0]} {settings} type veth peer {ends[1]} netns {other.holder.pid}")

    def shell(self, script):
        return run(*self.enter, "sh", "-ec", script, env={"PATH": PATH}).stdout

    def start_sshd(self, folder):
        """With the folder of TwoHosts.write_settings. It insists on /run/sshd, so it gets its own /run."""
        script = 'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && exec "$0" -D -e -f "$1"'
        program, log = shutil.which("sshd", path=PATH), folder / f"sshd-{self.holder.pid}.log"
        with log.open("w") as errors:
            sshd = subprocess.Popen(
                [*self.enter, "unshare", "--mount", "sh", "-c", script, program, folder / "sshd_config"],
                stderr=errors,
            )
        eventually(lambda: log.read_text().count("listening") == 2 or sshd.poll() is not None)
        assert sshd.poll() is None, log.read_text()
        return sshd

    @contextmanager
    def entered(self):
        """Moves the calling thread in here, and with it the threads and programs that it starts."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.holder.pid}/ns/net") as inside:
            assert setns(inside.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0

    def processes(self):
        """The command lines of the live processes in here, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(folder / "ns/net") == self.identity:
                    found[int(folder.name)] = (folder / "cmdline").read_text(errors="replace")
        del found[self.holder.pid]
        found.pop(os.getpid(), None)
        return found

    def close(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.holder.communicate()


class TwoHosts:
    both = f"localhost,{FAR}"  # for --hosts

    def __init__(self, folder, near, far):
        self.near, self.far = near, far
        near.join("cable", far, "cable")
        for side, number in [(near, 1), (far, 2)]:
            side.ip(f"address add 10.77.0.{number}/24 dev cable")
            side.ip(f"address add fe80::{number}/64 dev cable nodad")
            side.ip("link set lo up")
            side.ip("link set cable up")
        self.write_settings(folder)
        self.path = f"{folder}/bin:{PATH}"
        self.sshd = far.start_sshd(folder)

    @staticmethod
    def write_settings(folder):
        for name in ["host_key", "user_key"]:
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name)
        (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
            "PermitRootLogin prohibit-password\nPasswordAuthentication no\nStrictModes no\n"
            f"KexAlgorithms curve25519-sha256\nSetEnv HOME={folder}\n"
        )
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/user_key\nIdentityAgent none\nUserKnownHostsFile {folder}/known_hosts\n"
            f"UpdateHostKeys no\nHost far elm\nHostName {FAR}\n"
            "Host far-link-local\nHostName fe80::2%%cable\n"
        )
        wrapper = folder / "bin" / "ssh"
        wrapper.parent.mkdir()
        real = shlex.join([shutil.which("ssh", path=PATH), "-F", f"{folder}/ssh_config"])
        wrapper.write_text(f'#!/bin/sh\nexec {real} "$@"\n')
        wrapper.chmod(0o755)

    def command(self, *words):
        """The words that run a command on the first host, for subprocess.Popen."""
        return [*self.near.enter, "env", f"PATH={self.path}", *map(str, words)]

    def run(self, *words, **options):
        """As support.run, on the first host."""
        return run(*self.command(*words), **options)

    def yoke(self, *arguments, **options):
        return self.run(YOKE, *arguments, **options)

    def cable(self, up):
        """Plugs the cable in, or has every packet vanish without a word to either end."""
        for side, other in [(self.near, FAR), (self.far, NEAR)]:
            nobody = "lladdr 02:00:00:00:00:99 nud permanent"
            side.ip(
                f"neighbour del {other} dev cable" if up else f"neighbour replace {other} dev cable {nobody}"
            )

    def processes(self):
        """The command lines of what runs on either host, by id, without the listening sshd."""
        found = self.near.processes() | self.far.processes()
        del found[self.sshd.pid]
        return found

    def assert_idle(self):
        with suppress(AssertionError):
            eventually(lambda: not self.processes())
        assert self.processes() == {}


def require_namespaces(programs):
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("needs root on Linux, for network namespaces")
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if run("unshare", "--net", "--mount", "true", status=None).returncode != 0:
        pytest.skip("needs the right to make namespaces")


def launch_hiding(folder, ranks):
    """The words that start yoke on ranks of which only the first sees the folder."""
    require_namespaces(["unshare"])
    hiding = '[ "$MLX_RANK" = 0 ] || mount -t tmpfs none "$0" && exec "$@"'
    return ["launch", "-p", 0, "-n", ranks, "--", "unshare", "--mount", "sh", "-c", hiding, folder, YOKE]


@pytest.fixture
def two_hosts(tmp_path_factory):
    require_namespaces(PROGRAMS)
    with closing(Namespace()) as near, closing(Namespace()) as far:
        hosts = TwoHosts(tmp_path_factory.mktemp("hosts"), near, far)
        yield hosts
        hosts.sshd.terminate()
        hosts.sshd.wait()
