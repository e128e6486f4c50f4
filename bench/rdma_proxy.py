"""Times a round trip between a rank and its RDMA proxy process.

Without --device it runs on the stand-in for Apple's verbs. Exits with 1 if the median takes 3 us or more.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from measuring import YOKE, ask, print_heading

TARGET_US = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as rdma_en2")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    tools = Path(YOKE).parent / "tests" / "comm"
    os.environ |= {"YOKE_RDMA_PROXY": "1", "YOKE_PROGRAM": str(YOKE)}
    with tempfile.TemporaryDirectory() as folder:
        if not options.device:
            os.environ |= {"SHIM_FOLDER": folder, "SHIM_RANKS": "2", "SHIM_CABLES": "1"}
            os.environ["YOKE_VERBS_LIBRARY"] = str(tools / "libverbs_shim.so")
        runs = [
            ask(tools / "tool_proxy_latency", options.device or "rdma_0_1_0") for _ in range(options.rounds)
        ]
    print_heading("Round", "Median, us", "99th percentile, us", "Target")
    for number, run in enumerate(runs, 1):
        print(f"| {number} | {run['median_us']:.2f} | {run['p99_us']:.2f} | {TARGET_US} |")
    return any(run["median_us"] >= TARGET_US for run in runs)


if __name__ == "__main__":
    sys.exit(main())
