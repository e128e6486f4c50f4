"""The scripts in bench/ that count and measure our GPU kernels."""

import os
import sys

import pytest
from support import BUILD, ROOT, run

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's tools need Linux")


@pytest.fixture(autouse=True)
def bench_modules(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.setenv("YOKE_BUILD", str(BUILD))
    monkeypatch.setenv("YOKE_CACHE", str(BUILD / "cache"))


@needs_linux
@pytest.mark.full
def test_decoding_nvfp4_fits_its_budget_and_keeps_its_loads_in_flight(tmp_path):
    from gpu_instructions import count_format

    narrow, wide, _ = count_format("NVFP4", tmp_path)
    # Four chunks of two panels, each with 32 weights for a lane and 512 bytes of codes.
    assert narrow.items == 4 * 2 * 32 and narrow.loop.weight_bytes_in_flight() == [4 * 2 * 512]
    assert 2 < narrow.cycles < wide.cycles < wide.budget
    assert min(wide.loop.weight_bytes_in_flight()) >= 2048


@pytest.mark.full
def test_the_emulator_counts_what_a_token_moves(tmp_path):
    from checking import FAMILIES
    from gpu_models import Model
    from gpu_traffic import decode_launches

    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64, "num_hidden_layers": 3}
    model = Model("", FAMILIES["Qwen3"] | sizes, [], "", "")
    whole, multiplied = (decode_launches(model, period, tmp_path / str(period)) for period in (3, 1))
    assert len(whole) == len(multiplied)
    matmuls = [launch.bytes_moved for launch in whole if launch.is_matmul]
    assert matmuls == [launch.bytes_moved for launch in multiplied if launch.is_matmul]
    layer = [(12 * 64, 128), (128, 8 * 64), (2 * 192, 128), (128, 192)]
    assert matmuls == [
        2 * rows * columns + 2 * columns + 4 * rows for rows, columns in [*layer * 3, (512, 128)]
    ]


@pytest.mark.full
def test_a_layer_of_experts_decodes_in_13_launches(tmp_path):
    from gpu_models import QWEN_MOE
    from gpu_traffic import decode_launches

    small = QWEN_MOE.changed(hidden_size=128, moe_intermediate_size=64, num_experts=16, vocab_size=512)
    two, three = (len(decode_launches(small.first_layers(n), n, tmp_path / str(n))) for n in (2, 3))
    assert three - two == 13


@needs_linux
@pytest.mark.full
def test_a_rehearsal_of_the_targets_prints_figures_misses_and_profiles(tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text(
        '#!/bin/sh\ncase "$*" in *loop*) printf "600\\n1500\\n"; exec sleep 600;; *) echo 500;; esac\n'
    )
    smi.chmod(0o755)
    flags = ["--rehearsal", "--device", "emulator", "--rounds", 1, "--only", "27B, NVFP4: decode$|start|wire"]
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    report = run(
        sys.executable, "-B", ROOT / "bench/gpu_targets.py", *flags, env=path, status=1, timeout=600
    ).stdout
    start, decode, collective = (line for line in report.splitlines()[2:] if line.startswith("|"))
    assert "not measured" not in report and "failed" not in report and "did not run" not in report, report
    assert "mlx-lm" in start and "mlx-lm" in decode and "us (at most 10.0 us" in collective
    assert "(at least 65%, missed)" in decode and "| 1.0 (at most 1.5) |" in decode
    assert "matmul_split_k" in report and "a BF16 GEMM" in report
