"""Runs mlx-lm on random weights for gpu_peers.py, and prints the result as JSON."""

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
from llama_bench import Work
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.generate import BatchGenerator, generate_step
from shapes import Config

# What mlx-lm has no defaults for. None of it changes the speed.
DEFAULTS: Config = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "decoder_sparse_step": 1, "mlp_only_layers": []}
MISTRAL_ROPE: Config = {
    "rope_theta": 1e6,
    "llama_4_scaling_beta": 0,
    "original_max_position_embeddings": 4096,
}
WARM_UP_TOKENS = 512


def make_model(config: Config, mode: str) -> tuple[Any, Config]:
    config = DEFAULTS | {key: value for key, value in config.items() if key != "quantization_config"}
    if config["model_type"] == "ministral3":
        config["rope_parameters"] = MISTRAL_ROPE
    if config["model_type"] == "qwen3_5_text":
        config = {"model_type": "qwen3_5", "text_config": config}
    model_class, arguments_class = utils._get_classes(config)
    model = model_class(arguments_class.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if mode:
        model, config = utils.quantize_model(model, config, None, None, mode)
    for _, parameter in tree_flatten(model.parameters()):  # one at a time, since each starts in F32
        mx.eval(parameter)
    model.eval()
    return model, config


def time_one(model: Any, prompt: Any, generated: int) -> float:
    """The speed of decoding, or of prefill if nothing is generated."""
    start = time.perf_counter()
    times = [time.perf_counter() for _ in generate_step(prompt, model, max_tokens=generated + 1)]
    return generated / (times[-1] - times[0]) if generated else len(prompt) / (times[0] - start)


def time_batch(model: Any, prompts: Any, generated: int) -> float:
    generator = BatchGenerator(model, completion_batch_size=len(prompts), prefill_batch_size=len(prompts))
    generator.insert(prompts.tolist(), [generated] * len(prompts))
    with generator.stats() as stats:
        while generator.next_generated():
            pass
    generator.close()
    return float(stats.generation_tps)


def speed(config: Config, mode: str, sizes: dict[str, Any]) -> float:
    work, (model, _) = Work(**sizes), make_model(config, mode)
    prompts = mx.random.randint(0, config["vocab_size"], (work.sequences, max(work.prompt + work.depth, 1)))
    for some in (prompts[:, :WARM_UP_TOKENS], prompts):
        found = (
            time_batch(model, some, work.generated)
            if len(some) > 1
            else time_one(model, some[0], work.generated)
        )
    return found


def save(config: Config, mode: str, folder: str) -> None:
    model, config = make_model(config, mode)
    utils.save_model(folder, model)
    utils.save_config(config, Path(folder) / "config.json")


def start(folder: str) -> None:
    model, _ = utils.load_model(Path(folder))
    mx.eval(model(mx.array([[1]])))


def main() -> None:
    device, name, arguments = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    mx.set_default_device(getattr(mx, device))
    with contextlib.redirect_stdout(sys.stderr):
        result = globals()[name](*arguments)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
