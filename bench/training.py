"""Trains one LoRA adapter with `yoke lora` and with transformers and PEFT, from the same start.

`speed` alternates the two on the same cores. `curve` compares their losses over 50 steps, and then yoke's on
two ranks. The rows are pieces of this project's manual, all of one length, so that PyTorch needs no padding.
Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from measuring import RATIO_COLUMNS, YOKE, Comparison, ask, print_heading
from safetensors.numpy import load_file

RANK, SCALE, RATE, BATCH = 8, 2, 3e-4, 4
LEAST_SPEED, MOST_MEMORY, MOST_DEPARTURE = 1.5, 0.5, 0.01
DOCS = Path(__file__).resolve().parent.parent / "docs"


def write_rows(folder: Path, length: int) -> None:
    text = "".join(path.read_text() for path in sorted(DOCS.rglob("*.md")))
    size = 6 * length  # letters, which make more tokens than that
    pieces = [text[start : start + size] for start in range(0, len(text) - size, length)]
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces))


def train_with_peft(options: argparse.Namespace) -> dict[str, Any]:
    import peft
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK * SCALE, target_modules="all-linear")
    model, start = peft.get_peft_model(base, config), load_file(options.folder / "start/adapters.safetensors")
    factors = {name: data for name, data in model.named_parameters() if data.requires_grad}
    for name, data in factors.items():
        key = name.removeprefix("base_model.model.").removesuffix(".default.weight").lower()
        data.data = torch.tensor(start.pop(key).T.copy())
    assert not start
    # AutoTokenizer would cut some numbers otherwise: docs/reference/text.md has that.
    tokenizer = Tokenizer.from_file(str(Path(options.model) / "tokenizer.json"))
    optimizer = torch.optim.Adam(factors.values(), RATE)
    lines = (options.folder / "train.jsonl").read_text().splitlines()[: options.steps * BATCH]
    rows = torch.tensor([tokenizer.encode(json.loads(line)["text"]).ids[: options.length] for line in lines])
    losses, seconds = [], []
    for batch in rows.split(BATCH):
        began = time.perf_counter()
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    speed = BATCH * (options.length - 1) / np.mean(seconds[1:])  # its first step is slow
    return {
        "losses": losses,
        "training_tps": speed,
        "peak_memory": resource.getrusage(0).ru_maxrss * 1024 / 1e9,
    }


def theirs(options: argparse.Namespace, dtype: str) -> Any:
    sizes = ["--steps", options.steps, "--length", options.length, "--dtype", dtype]
    return ask(sys.executable, __file__, "peft", options.model, "--folder", options.folder, *sizes)


def lora(options: argparse.Namespace, target: str, *flags: object) -> Any:
    command = [YOKE, "lora", "--model", options.model, "--train", "--data", options.folder, "--json"]
    command += ["--num-layers", -1, "--rank", RANK, "--scale", SCALE, "--batch-size", BATCH, "--no-shuffle"]
    return ask(
        *command, "--max-seq-length", options.length, "--adapter-path", options.folder / target, *flags
    )


def ours(options: argparse.Namespace, *flags: object) -> Any:
    start = ["--resume-adapter-file", options.folder / "start/adapters.safetensors"]
    return lora(options, "trained", "--iters", options.steps, "--learning-rate", RATE, *start, *flags)


def compare_speed(options: argparse.Namespace) -> bool:
    rounds = [
        (ours(options, "--quantize", "nvfp4"), *(theirs(options, dtype) for dtype in options.dtypes))
        for _ in range(options.rounds)
    ]
    print_heading("Figure", "yoke, NVFP4", "PyTorch", *RATIO_COLUMNS)
    met = []
    for place, dtype in enumerate(options.dtypes, start=1):
        for name, key, target in [
            ("Tokens/s", "training_tps", LEAST_SPEED),
            ("GB", "peak_memory", MOST_MEMORY),
        ]:
            own, peer = ([runs[side][key] for runs in rounds] for side in (0, place))
            met.append(
                Comparison(f"{name}, against {dtype}", own, peer, target, at_most=name == "GB").report()
            )
    return all(met)


def compare_curves(options: argparse.Namespace) -> bool:
    """The first run rounds keys and values to F16, and has no target."""
    expected = theirs(options, "float32")["losses"]
    rounded, alone = ours(options), ours(options, "--precise")
    two, limit = ["--precise", "--ranks", 2], ["--memory-limit", int(0.9e9 * alone["peak_memory"])]
    shared, staged = ours(options, *two), ours(options, *two, *limit)
    print(f"PEFT's loss goes from {expected[0]:.4f} to {expected[-1]:.4f}.")
    print_heading("Run", "Against", "Largest difference in a loss", "Peak memory, GB")
    departures = []
    for name, run, other, losses in [
        ("One rank", rounded, "PEFT", expected),
        ("One rank, precise", alone, "PEFT", expected),
        (f"Two, {shared['split']}", shared, "That", alone["losses"]),
        (f"Two, {staged['split']}", staged, "That", alone["losses"]),
    ]:
        departures.append(float(abs(np.array(run["losses"]) - losses).max()))
        print(f"| {name} | {other} | {departures[-1]:.2g} | {run['peak_memory']:.2f} |")
    return max(departures[1:]) < MOST_DEPARTURE and (shared["split"], staged["split"]) == ("data", "pipeline")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["speed", "curve", "peft"], help="the last is one run of the peer")
    parser.add_argument("model", help="a folder")
    parser.add_argument("--length", type=int, help="of a row; 257 for speed, and 65 for the curve")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--dtype")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    options.length = options.length or (257 if options.task == "speed" else 65)
    options.steps = options.steps or (4 if options.task == "speed" else 50)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if options.task == "peft":
        print(json.dumps(train_with_peft(options)))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        write_rows(options.folder, options.length)
        lora(options, "start", "--iters", 1, "--learning-rate", 0)
        return not (compare_speed if options.task == "speed" else compare_curves)(options)


if __name__ == "__main__":
    sys.exit(main())
