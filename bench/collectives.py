"""Times a 16 KB all-sum over TCP against mlx's ring and Open MPI, and two shaped cables against one.

The programs take turns. The cables need root on Linux and iproute2. Exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measuring import RATIO_COLUMNS, YOKE, ask, compare, print_heading
from network import Pair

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


def time_cables(pair: Pair, cables: list[int]) -> Any:
    return {key: value * 8 for key, value in pair.ask(cables, *yoke_command(LARGE))["sizes"][0].items()}


def compare_cables(rounds: int) -> bool:
    with ExitStack() as stack:
        pair = Pair(stack)
        for cable in range(2):
            pair.lay_cable(cable, SHAPE)
        runs = [[time_cables(pair, cables) for cables in ([0, 1], [0])] for _ in range(rounds)]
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
    met = []
    if options.only != "cables":
        with tempfile.TemporaryDirectory() as folder:
            met.append(compare_latency(Path(folder), options.rounds))
    if options.only != "latency":
        met.append(compare_cables(options.rounds))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
