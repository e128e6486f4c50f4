"""Our kernels on a real Mac's GPU."""

import sys

import pytest
from device.comparing import probe
from support import NEEDS_HARDWARE, run, tool

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "darwin", reason=NEEDS_HARDWARE + "a Mac")]


@pytest.fixture
def report(tiny_model):
    (rank,) = probe(tiny_model("llama"), "--device", "auto")
    if "they need the GPU of an M1" in rank.get("remark", ""):
        pytest.skip(NEEDS_HARDWARE + rank["remark"])
    return rank


def test_nothing_falls_back(report):
    assert report["device"].startswith("metal") and "remark" not in report


@pytest.mark.usefixtures("report")
@pytest.mark.parametrize("suite", ["weights", "caches", "rowwise", "sampling", "splits", "indexer"])
def test_the_conformance_suite(suite):
    run(tool(f"device/test_gpu_{suite}"), env={"YOKE_TEST_DEVICE": "gpu"}, timeout=900)
