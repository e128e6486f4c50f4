"""Two hosts that are network namespaces, with shaped cables between them. Needs root."""

import json
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measuring import ask


class Pair:
    """It lasts until the stack closes."""

    def __init__(self, stack: ExitStack) -> None:
        self.hosts = [self._make_host(stack), self._make_host(stack)]
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    @staticmethod
    def _make_host(stack: ExitStack) -> int:
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not (holder.stdout and holder.stdout.readline()):
            sys.exit("cannot make a network namespace")
        return holder.pid

    def _on(self, rank: int) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.hosts[rank]}/ns/net"]

    def lay_cable(self, cable: int, shape: str | None = None) -> None:
        """`shape` is a queue as tc takes it."""
        name = f"cable{cable}"
        steps = [(0, f"ip link add {name} type veth peer name {name} netns {self.hosts[1]}")]
        for rank in range(2):
            steps += [(rank, f"ip address add 10.78.{cable}.{rank + 1}/24 dev {name}")]
            steps += [(rank, f"ip link set {name} up")]
            steps += [(rank, f"tc qdisc add dev {name} root {shape}")] if shape else []
        for rank, words in steps:
            subprocess.run(self._on(rank) + words.split(), check=True)

    def ask(self, cables: list[int], *command: object) -> Any:
        """Runs a command on both hosts as a job over these cables, and gives rank 0's JSON."""
        path = self.folder / "ranks.json"
        path.write_text(json.dumps([[f"10.78.{cable}.{rank}:32323" for cable in cables] for rank in (1, 2)]))
        job = ["env", f"MLX_HOSTFILE={path}", "YOKE_BACKEND=ring", f"YOKE_SECRET={secrets.token_hex()}"]
        first, second = ([*self._on(rank), *job, f"MLX_RANK={rank}", *map(str, command)] for rank in range(2))
        with subprocess.Popen(second):
            return ask(*first)
