"""Runs the first layers of a large model at their full width, with random weights over two ranks.

Flags that this script does not know go to `yoke benchmark`.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from measuring import YOKE, ask, report_memory


def write_layers(config: dict[str, Any], layers: int | None, folder: str) -> None:
    text = config.get("text_config", config) | ({"num_hidden_layers": layers} if layers else {})
    (Path(folder) / "config.json").write_text(
        json.dumps(config | {"text_config": text} if "text_config" in config else text)
    )


def layers_within(config: dict[str, Any], limit: float, folder: str, flags: list[str]) -> int:
    def weights(layers: int) -> float:
        write_layers(config, layers, folder)
        return float(
            ask(YOKE, "plan", "--model", folder, "--machines", "m3-ultra", "--json", *flags)["weights_bytes"]
        )

    most, layers = config.get("text_config", config)["num_hidden_layers"], 1
    while layers < most and weights(layers + 1) <= limit:
        layers += 1
    return layers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument(
        "--fit", type=float, metavar="GB", help="as many layers as have at most these weights"
    )
    options, flags = parser.parse_known_args()
    config = json.loads(options.config.read_text(encoding="utf-8-sig"))
    with tempfile.TemporaryDirectory() as folder:
        layers = layers_within(config, options.fit * 1e9, folder, flags) if options.fit else options.layers
        write_layers(config, layers, folder)
        start, sizes = time.monotonic(), ["-p", 64, "-g", 8, "-n", 3]
        result = ask(
            YOKE, "benchmark", "--model", folder, "--random-weights", "--ranks", 2, *sizes, "--json", *flags
        )
    print(
        f"{layers or 'All'} layers: prompt {result['prompt_tps']:.1f} tokens/s,",
        f"decode {result['generation_tps']:.2f} tokens/s",
        end="; ",
    )
    print(f"{time.monotonic() - start:.0f} s in all")
    return not report_memory([result])


if __name__ == "__main__":
    sys.exit(main())
