"""Times attention and the indexer for a decoded token at two depths, in one sparse layer of each kind.

Attention and indexer have their published sizes, and the rest is cut so that the prefill is short. Flags that
this script does not know go to `yoke benchmark`. Exits with 1 if attention grows by half or more.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measuring import YOKE, ask, print_heading
from shapes import Config

DEPTHS, TOKENS, MOST_GROWTH = (4096, 32768), 128, 1.5
CUT: Config = {"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 256, "vocab_size": 4096}
CUT |= {"max_position_embeddings": 65536, "dtype": "bfloat16"}
LAYERS: dict[str, Config] = {
    "GLM-5": {"model_type": "glm_moe_dsa", "q_lora_rank": 256},
    "DeepSeek V4": {
        "model_type": "deepseek_v4",
        "compress_ratios": [4],
        "q_lora_rank": 256,
        "o_lora_rank": 64,
    }
    | {"n_routed_experts": 8, "moe_intermediate_size": 256},
    "MiniMax M3": {"model_type": "minimax_m3_vl_text", "layer_types": ["indexed_attention"]}
    | {"mlp_layer_types": ["dense"], "dense_intermediate_size": 256, "partial_rotary_factor": 0.5},
}


def microseconds(result: Config, operation: str) -> float:
    profile = result["profile"]["generation"]
    return float(1e6 * profile["ranks"][0][operation]["seconds"] / profile["tokens"])


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__).parse_known_args()[1]
    flags += ["--depth", ",".join(map(str, DEPTHS)), "-p", "0", "-g", str(TOKENS), "-n", "5", "--profile"]
    print_heading(
        "Layer", "Attention at 4,096, µs", "At 32,768", "Ratio", "Indexer at 4,096, µs", "At 32,768"
    )
    met = True
    for name, config in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(CUT | config))
            model = [
                "--model",
                folder,
                "--random-weights",
                "--quantize",
                "nvfp4",
                "--trace",
                f"{folder}/trace.json",
            ]
            results = ask(YOKE, "benchmark", *model, "--json", *flags)["depths"]
        near, far = (microseconds(result, "attention") for result in results)
        indexer = " | ".join(f"{microseconds(result, 'indexer'):.0f}" for result in results)
        print(f"| {name} | {near:.0f} | {far:.0f} | {far / near:.2f} | {indexer} |", flush=True)
        met &= far < MOST_GROWTH * near
    return not met


if __name__ == "__main__":
    sys.exit(main())
