"""Prints two limits of a GPU as JSON: a BF16 GEMM's multiply-adds and an upload's bytes, each a second."""

import argparse
import json
import time
from collections.abc import Callable

import torch

REPEATS = 20


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    seconds = 0.0
    for _ in ("warm-up", "timed"):
        start = time.perf_counter()
        for _repeat in range(REPEATS):
            work()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - start
    return seconds / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device)
    parser.add_argument("size", type=int, help="of the square matrices")
    options = parser.parse_args()
    host = torch.randn(
        options.size, options.size, dtype=torch.bfloat16, pin_memory=options.device.type == "cuda"
    )
    a, b = host.to(options.device, copy=True), torch.randn_like(host, device=options.device)
    gemm = seconds_of(lambda: a @ b, options.device)
    upload = seconds_of(lambda: a.copy_(host, non_blocking=True), options.device)
    print(json.dumps({"gemm": options.size**3 / gemm, "upload": host.nbytes / upload}))


if __name__ == "__main__":
    main()
