"""What the checks of a machine share: narrow models of the large families, and ways to run them."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measuring import YOKE
from shapes import LARGE_SHAPES, SHAPES, Config

VOCABULARY, SECONDS = 512, 600
NARROW: Config = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "dtype": "bfloat16",
}
FAMILIES: dict[str, Config] = {
    "Qwen3": SHAPES["Qwen3-0.6B"] | NARROW,
    "Qwen3.5": SHAPES["Qwen3.5-0.8B"] | NARROW | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "Mistral": LARGE_SHAPES["Mistral-Medium-3.5"] | NARROW,
    "Muse": LARGE_SHAPES["Muse-Spark-Open"]
    | NARROW
    | {"num_local_experts": 16, "moe_hidden_size": 256, "sliding_window": 40, "layer_types": None}
    | {"qk_scale_factor": 1},
    "DeepSeek": NARROW
    | {"model_type": "deepseek_v3", "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 256}
    | {
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
    },
}


class CheckError(Exception):
    pass


def require(holds: object, fault: str) -> None:
    if not holds:
        raise CheckError(fault)


def write_model(folder: Path, config: Config) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run(*command: object, **variables: str) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables, timeout=SECONDS)
    require(done.returncode == 0, f"exit {done.returncode}: {' '.join(done.stderr.split())[-600:]}")
    return done.stdout


def benchmark(folder: Path, *flags: object, **variables: str) -> Any:
    return json.loads(
        run(YOKE, "benchmark", "--model", folder, "--random-weights", "--json", *flags, **variables)
    )


@dataclass
class Server:
    address: str
    log: Path

    def ask(self, path: str, body: object = None) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(
            self.address + path, json.dumps(body).encode() if body else None, SECONDS
        ) as response:
            return str(response.read().decode())

    def complete(self, prompt: list[int], **options: object) -> Any:
        """The reply's tokens with their logprobs, which show every bit of their logits."""
        body = {"prompt": prompt, "max_tokens": 6, "temperature": 1, "seed": 1, "logprobs": 2} | options
        return json.loads(self.ask("/v1/completions", body))["choices"][0]["logprobs"]["content"]


@contextlib.contextmanager
def serving(folder: Path, *flags: object, **variables: str) -> Iterator[Server]:
    command = [
        str(word)
        for word in (
            YOKE,
            "server",
            "--model",
            folder,
            "--random-weights",
            "--port",
            0,
            "--no-disk-cache",
            *flags,
        )
    ]
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stderr=file, env=os.environ | variables) as process,
    ):
        try:
            log, deadline = Path(file.name), time.monotonic() + SECONDS
            while not (found := re.search(r"at (http:\S+)\n", log.read_text())):
                require(
                    process.poll() is None and time.monotonic() < deadline,
                    f"no server: {log.read_text()[-600:]}",
                )
                time.sleep(0.05)
            yield Server(found[1], log)
            process.terminate()
            require(process.wait(SECONDS) == 0, f"the server did not end well: {log.read_text()[-600:]}")
        finally:
            process.kill()
