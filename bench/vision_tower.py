"""Times Qwen 3.8's vision tower at full size against PyTorch, and measures how its memory grows.

The weights are random, and the language model is one narrow layer, which both programs run too. It needs the
environment of `make test-all`. Flags that this script does not know go to `yoke generate`. Exits with 1 if
yoke is slower, or if memory grows faster than the patches.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from measuring import RATIO_COLUMNS, YOKE, Comparison, ask, print_heading
from PIL import Image
from tokenizers import Tokenizer, models

SIDE, PATCH = 1024, 16
MEMORY_SIZES = [(512, 512), (1024, 512), (1024, 1024), (2048, 1024)]
VOCABULARY = ["<start>", "<image>", "<end>", "<other>"]
TEXT = {"hidden_size": 5120, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": len(VOCABULARY)}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1}
PIXELS = {"shortest_edge": 65536, "longest_edge": 16777216}


def write_model(folder: Path) -> None:
    """The tower's defaults in transformers are the published sizes."""
    config = transformers.Qwen3_5Config(
        text_config=TEXT | {"layer_types": ["full_attention"]},
        vision_config={"out_hidden_size": TEXT["hidden_size"]},
        vision_start_token_id=0,
        image_token_id=1,
        vision_end_token_id=2,
    )
    transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.Qwen2VLImageProcessor(patch_size=PATCH, size=PIXELS).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_special_tokens(VOCABULARY)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("<start><image><end>")


def write_image(folder: Path, width: int, height: int) -> Path:
    path = folder / "image.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return path


def run_yoke(folder: Path, image: Path, flags: list[str]) -> Any:
    words = ["--model", folder, "--image", image, "--prompt", "", "--max-tokens", 1, "--json", *flags]
    return ask(YOKE, "generate", *words)


def time_pytorch(model: Any, folder: Path, image: Path) -> float:
    processor = transformers.Qwen2VLImageProcessor.from_pretrained(folder)
    inputs = processor([Image.open(image)], return_tensors="pt")
    tokens = torch.tensor([[0, *[1] * (len(inputs["pixel_values"]) // 4), 2]])
    start = time.perf_counter()
    with torch.inference_mode():
        model(input_ids=tokens, mm_token_type_ids=(tokens == 1).int(), logits_to_keep=1, **inputs)
    return time.perf_counter() - start


def compare_speed(folder: Path, options: argparse.Namespace, flags: list[str]) -> bool:
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=options.dtype)
    time_pytorch(model, folder, write_image(folder, 256, 256))
    image, ours, theirs = write_image(folder, SIDE, SIDE), [], []
    for _ in range(options.rounds):
        ours.append(run_yoke(folder, image, flags)["ttft_s"])
        theirs.append(time_pytorch(model, folder, image))
    print_heading("Work", "yoke, s", f"PyTorch in {options.dtype}, s", *RATIO_COLUMNS)
    return Comparison(f"{SIDE:,} x {SIDE:,} pixels", ours, theirs, 1, at_most=True).report()


def check_memory(folder: Path, flags: list[str]) -> bool:
    print_heading("Patches", "Seconds", "Peak beyond weights and KV cache, MB", "kB for a patch")
    each = []
    for width, height in MEMORY_SIZES:
        result, patches = (
            run_yoke(folder, write_image(folder, width, height), flags),
            width * height // PATCH**2,
        )
        [rank] = result["ranks"]
        more = rank["peak_memory"] * 1e9 - rank["weights_bytes"] - rank["cache_bytes"]
        each.append(more / patches)
        print(
            f"| {patches:,} | {result['ttft_s']:.1f} | {more / 1e6:.0f} | {each[-1] / 1e3:.0f} |", flush=True
        )
    return bool(each[-1] <= 1.05 * min(each[:-1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="PyTorch's; bfloat16 is faster with AVX-512 BF16")
    parser.add_argument("--only", choices=["speed", "memory"])
    options, flags = parser.parse_known_args()
    torch.set_num_threads(os.cpu_count() or 1)
    flags += ["--threads", str(torch.get_num_threads())]
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name))
        fast = options.only == "memory" or compare_speed(Path(name), options, flags)
        print()
        linear = options.only == "speed" or check_memory(Path(name), flags)
    return not (fast and linear)


if __name__ == "__main__":
    sys.exit(main())
