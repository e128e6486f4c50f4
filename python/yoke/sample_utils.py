"""mlx-lm's samplers and logits processors. Here they are settings, which the model's device carries out."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sampler:
    fields: dict[str, Any]


@dataclass(frozen=True)
class LogitsProcessor:
    fields: dict[str, Any]


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: list[int] | None = None,
) -> Sampler:
    """XTC always spares the stop tokens and the newline, whatever `xtc_special_tokens` has."""
    if min_tokens_to_keep != 1:
        raise ValueError("min-p always keeps just the likeliest token; lower min_p to keep more")
    fields = {"temperature": temp, "top_p": top_p or 1.0, "min_p": min_p, "top_k": top_k}
    return Sampler(fields | {"xtc_probability": xtc_probability, "xtc_threshold": xtc_threshold})


def make_logits_processors(
    logit_bias: dict[int, float] | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int = 20,
    presence_penalty: float | None = None,
    presence_context_size: int = 20,
    frequency_penalty: float | None = None,
    frequency_context_size: int = 20,
) -> list[LogitsProcessor]:
    fields = {
        "logit_bias": {int(token): float(bias) for token, bias in (logit_bias or {}).items()},
        "repetition_penalty": repetition_penalty or 1.0,
        "repetition_context_size": repetition_context_size,
        "presence_penalty": presence_penalty or 0.0,
        "presence_context_size": presence_context_size,
        "frequency_penalty": frequency_penalty or 0.0,
        "frequency_context_size": frequency_context_size,
    }
    return [LogitsProcessor(fields)]
