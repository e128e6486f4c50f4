"""Prints how far each format moves a trained model's predictions, beside mlx-lm's own conversions.

Exits with 1 if our NVFP4 is worse than mlx-lm's, or the fast path adds 0.5% to the perplexity.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from measuring import YOKE, ask
from mlx_lm.convert import convert

FORMATS = ["affine8", "mxfp8", "affine6", "affine5", "affine4", "nvfp4", "mxfp4", "affine3", "affine2"]
MOST_ADDED = 0.005


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder of float weights")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens")
    options = parser.parse_args()
    results: dict[str, Any] = {}
    added = []

    def measure(name: str, model: Path, *flags: str) -> None:
        command = [YOKE, "perplexity", "--model", model, "--data-path", options.text, "--json", *flags]
        fast = results[name] = ask(*command, "--num-samples", options.windows, "--against", options.model)
        precise = ask(*command, "--num-samples", options.windows, "--precise")
        added.append(fast["perplexity"] / precise["perplexity"] - 1)
        print(
            f"| {name} | {fast['ranks'][0]['weights_bytes'] / 1e6:.0f} | {fast['perplexity']:.2f} "
            f"| {fast['kl_divergence']:.4f} | {fast['top1_agreement']:.1%} | {added[-1]:+.2%} |",
            flush=True,
        )

    print("| Format | MB | Perplexity | KL | Same top token | Over `--precise` |\n|---|---|---|---|---|---|")
    measure("as stored", options.model)
    for name in FORMATS:
        measure(name, options.model, "--quantize", name)
    for bits in ["8", "4"]:
        measure(f"as stored, `--kv-bits {bits}`", options.model, "--kv-bits", bits)
    for name, mode in [("nvfp4", "nvfp4"), ("affine4", "affine")]:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder) / "ours", Path(folder) / "theirs"
            ask(
                YOKE,
                "convert",
                "--hf-path",
                options.model,
                "--mlx-path",
                ours,
                "-q",
                "--q-mode",
                mode,
                "--json",
            )
            with redirect_stdout(sys.stderr):
                convert(str(options.model), str(theirs), quantize=True, q_mode=mode)
            if name == "nvfp4":  # only this one differs from what --quantize gives
                measure("nvfp4 by `yoke convert`", ours)
            measure(f"{name} by mlx-lm", theirs)
    worse = any(
        results[name][key] > results["nvfp4 by mlx-lm"][key]
        for name in ["nvfp4", "nvfp4 by `yoke convert`"]
        for key in ["perplexity", "kl_divergence"]
    )
    return worse or max(added) >= MOST_ADDED


if __name__ == "__main__":
    sys.exit(main())
