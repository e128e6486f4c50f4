"""The models of the GPU's targets, each with its format in yoke and in the peers."""

from dataclasses import dataclass, replace

from shapes import LARGE_SHAPES, SHAPES, Config


@dataclass(frozen=True)
class Model:
    title: str
    config: Config
    flags: list[str]
    mlx_mode: str | None  # empty for BF16, and None where mlx-lm needs Metal
    gguf_type: str
    gguf_quantized: str = ""  # as for write_gguf

    def changed(self, **sizes: object) -> "Model":
        return replace(self, config=self.config | sizes)

    def first_layers(self, count: int) -> "Model":
        kinds = {"layer_types": self.config["layer_types"][:count]} if self.config.get("layer_types") else {}
        return self.changed(num_hidden_layers=count, **kinds)


_BF16: Config = {"dtype": "bfloat16"}
_NVFP4 = ["--quantize", "nvfp4"]
_MUSE_NVFP4 = ["--quantize-except", "layers.0.,experts.*_proj=nvfp4"]  # its publisher's, for the first layers

QWEN_BF16 = Model("Qwen 3.8 27B, BF16", LARGE_SHAPES["Qwen3.8-27B"] | _BF16, [], "", "BF16")
QWEN = Model("Qwen 3.8 27B, NVFP4", QWEN_BF16.config, _NVFP4, "nvfp4", "Q4_0")
MISTRAL = Model(
    "Mistral Medium 3.5, 16 layers, FP8", LARGE_SHAPES["Mistral-Medium-3.5"] | _BF16, [], "mxfp8", "Q8_0"
).first_layers(16)
MUSE = Model(
    "Muse, 4 layers, as published",
    LARGE_SHAPES["Muse-Spark-Open"] | _BF16,
    _MUSE_NVFP4,
    None,
    "Q4_0",
    r"blk\.[1-9].*_exps",
).first_layers(4)
QWEN_MOE = Model(
    "Qwen3-30B-A3B, NVFP4", SHAPES["Qwen3-30B-A3B, 12 layers"] | _BF16, _NVFP4, "nvfp4", "Q4_0"
).first_layers(48)
