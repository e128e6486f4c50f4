"""Times a 16 KB all-sum over TCP against mlx's ring and Open MPI, and two shaped cables against one.

The programs take turns. The cables need root on Linux and iproute2. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measuring import RATIO_COLUMNS, YOKE, ask, compare, print_heading

SIZE, LARGE = 16 << 10, 16 << 20
OVER_MLX, OVER_MPI, OVER_ONE_CABLE = 3.0, 1.0, 1.9
SHAPE = "tbf rate 1gbit burst 256kb latency 20ms"
MPIRUN = (
    "mpirun -n 2 --allow-run-as-root --mca pml ob1 --mca btl tcp,self"
    " --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)


def yoke_command(size: int) -> list[Any]:
    return [YOKE, "benchmark", "--comm", "--json", "--smallest", str(size), "--largest", str(size)]


def mlx_rank() -> None:
    """A batch is one graph, so that Python and mx.eval are not what gets timed."""
    import mlx.core as mx

    group, repeats, times = mx.distributed.init(strict=True, backend="ring"), 500, []
    for _ in range(8):
        value = mx.zeros(SIZE // 4)
        for _ in range(repeats):
            value = mx.distributed.all_sum(value)
        start = time.perf_counter()
        mx.eval(value)
        times.append((time.perf_counter() - start) / repeats * 1e6)
    if group.rank() == 0:
        print(json.dumps(times[1:]))


def compare_latency(folder: Path, rounds: int) -> bool:
    program = folder / "all_sum_mpi"
    subprocess.run(["mpicc", "-O2", Path(__file__).with_name("all_sum_mpi.c"), "-o", program], check=True)
    launch = [YOKE, "launch", "--backend", "ring", "-p", 0, "-n", 2, "--"]
    ours, mlx, mpi = [], [], []
    for _ in range(rounds):
        ours.append({"us": ask(*launch, *yoke_command(SIZE))["sizes"][0]["all_sum_us"]})
        mlx.append({"us": statistics.median(ask(*launch, sys.executable, __file__, "--mlx-rank"))})
        mpi.append({"us": statistics.median(ask(*MPIRUN.split(), program))})
    print_heading("Against", "Theirs, us", "yoke, us", *RATIO_COLUMNS)
    return all(
        [compare("mlx's ring", "us", mlx, ours, OVER_MLX), compare("Open MPI", "us", mpi, ours, OVER_MPI)]
    )


def make_host(stack: ExitStack) -> int:
    """The id of a process that holds a new network namespace until the stack closes."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if not (holder.stdout and holder.stdout.readline()):
        sys.exit("cannot make a network namespace")
    return holder.pid


def on(host: int) -> list[str]:
    return ["nsenter", f"--net=/proc/{host}/ns/net"]


def lay_cable(hosts: list[int], cable: int) -> None:
    name = f"cable{cable}"
    steps = [(hosts[0], f"ip link add {name} type veth peer name {name} netns {hosts[1]}")]
    for rank, host in enumerate(hosts):
        steps += [(host, f"ip address add 10.78.{cable}.{rank + 1}/24 dev {name}")]
        steps += [(host, f"ip link set {name} up"), (host, f"tc qdisc add dev {name} root {SHAPE}")]
    for host, words in steps:
        subprocess.run(on(host) + words.split(), check=True)


def time_cables(folder: Path, hosts: list[int], cables: int) -> Any:
    path = folder / "ranks.json"
    path.write_text(json.dumps([[f"10.78.{c}.{rank}:32323" for c in range(cables)] for rank in (1, 2)]))
    job = ["env", f"MLX_HOSTFILE={path}", "YOKE_BACKEND=ring"]
    first, second = ([*on(hosts[r]), *job, f"MLX_RANK={r}", *yoke_command(LARGE)] for r in range(2))
    with subprocess.Popen(second):
        return {key: value * 8 for key, value in ask(*first)["sizes"][0].items()}


def compare_cables(folder: Path, rounds: int) -> bool:
    os.environ["YOKE_SECRET"] = secrets.token_hex()
    with ExitStack() as stack:
        hosts = [make_host(stack), make_host(stack)]
        for cable in range(2):
            lay_cable(hosts, cable)
        runs = [[time_cables(folder, hosts, cables) for cables in (2, 1)] for _ in range(rounds)]
    two, one = [run[0] for run in runs], [run[1] for run in runs]
    print()
    print_heading("16 MiB", "Two cables, Gbit/s", "One, Gbit/s", *RATIO_COLUMNS)
    works = {"Message": "message_gb_s", "All-sum": "all_sum_gb_s"}
    return all([compare(work, key, two, one, OVER_ONE_CABLE) for work, key in works.items()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["latency", "cables"])
    parser.add_argument("--mlx-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mlx_rank:
        mlx_rank()
        return 0
    parts = {"latency": compare_latency, "cables": compare_cables}
    with tempfile.TemporaryDirectory() as folder:
        met = [
            part(Path(folder), options.rounds) for name, part in parts.items() if options.only in (None, name)
        ]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
