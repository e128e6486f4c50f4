"""Programs that a test talks to while they run."""

import re
import signal
import subprocess

from hosts import eventually
from support import run


def heed_signals():
    """Under nohup, or in a script's background, the tests inherit these as ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Running:
    """A program in a session of its own, whose stdout and stderr go to files."""

    def __init__(self, command, folder, stdin=subprocess.PIPE, **options):
        self.paths = [folder / "stdout", folder / "stderr"]
        with self.paths[0].open("w") as stdout, self.paths[1].open("w") as stderr:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,
                **({"preexec_fn": heed_signals} | options),
            )

    stdout = property(lambda self: self.paths[0].read_text())
    stderr = property(lambda self: self.paths[1].read_text())

    def pids(self, count):
        """Waits for lines with "rank R ... pid P", and returns the ids by rank."""

        def found():
            pairs = dict(re.findall(r"rank (\d+).* pid (\d+).*\n", self.stdout + self.stderr))
            return len(pairs) == count and [int(pairs[str(rank)]) for rank in range(count)]

        return eventually(found)

    def ask(self, line):
        """Sends a line, and returns the next line of stdout."""
        before = len(self.stdout)
        self.process.stdin.write(line.encode() + b"\n")
        return eventually(lambda: (new := self.stdout[before:]).endswith("\n") and new).strip()

    def finish(self, status):
        assert self.process.wait(timeout=60) == status, self.stderr

    @staticmethod
    def assert_gone(pids):
        def alive(pid):
            state = run("ps", "-o", "stat=", "-p", pid, status=None).stdout.strip()
            return state and not state.startswith("Z")

        eventually(lambda: not any(map(alive, pids)))
