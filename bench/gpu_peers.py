"""The engines that gpu_targets.py compares with. Each keeps only one model's files at a time.

With `on_gpu`, a peer that was built without CUDA fails, where it would otherwise take the CPU.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpu_models import Model
from llama_bench import Work, run_llama_bench
from measuring import CommandError, ask


@dataclass
class MlxLm:
    python: Path
    scratch: Path
    on_gpu: bool
    name = "mlx-lm"

    def call(self, function: str, *arguments: object) -> Any:
        script, device = Path(__file__).with_name("mlx_runs.py"), "gpu" if self.on_gpu else "cpu"
        return ask(self.python, script, device, function, json.dumps(arguments))

    def speed(self, model: Model, work: Work) -> float:
        if model.mlx_mode is None:
            raise CommandError("it computes this family only on Metal")
        return float(self.call("speed", model.config, model.mlx_mode, asdict(work)))

    def checkpoint(self, model: Model) -> Path:
        self.call("save", model.config, model.mlx_mode, str(self.scratch / "mlx"))
        return self.scratch / "mlx"

    def start(self, checkpoint: Path) -> None:
        self.call("start", str(checkpoint))


@dataclass
class LlamaCpp:
    programs: Path
    scratch: Path
    on_gpu: bool
    written: Model | None = None
    name = "llama.cpp"

    @property
    def flags(self) -> tuple[object, ...]:
        return "-ngl", 999, "-fa", "on", "-dev", "CUDA0" if self.on_gpu else "none"

    def speed(self, model: Model, work: Work) -> float:
        return run_llama_bench(self.programs, work, self.checkpoint(model), self.flags)

    def checkpoint(self, model: Model) -> Path:
        from random_gguf import write_gguf  # only this peer needs NumPy and gguf

        path = self.scratch / "model.gguf"
        if model != self.written:
            self.written = None
            path.unlink(missing_ok=True)
            write_gguf(model.config, model.gguf_type, path, model.gguf_quantized)
            self.written = model
        return path

    def start(self, checkpoint: Path) -> None:
        run_llama_bench(self.programs, Work("start", generated=1), checkpoint, (*self.flags, "--no-warmup"))


Peer = MlxLm | LlamaCpp
