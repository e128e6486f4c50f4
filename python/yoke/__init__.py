"""Runs language models that are too big for one computer, with mlx-lm's calls."""

from ._library import ContextLengthError, YokeError
from ._library import version as _version
from .generation import BatchResponse, GenerationResponse, batch_generate, generate, stream_generate
from .model import Model, load
from .tokenizer import Tokenizer
from .tools import convert, plan, train

__version__ = _version()
__all__ = [
    "BatchResponse",
    "ContextLengthError",
    "GenerationResponse",
    "Model",
    "Tokenizer",
    "YokeError",
    "batch_generate",
    "convert",
    "generate",
    "load",
    "plan",
    "stream_generate",
    "train",
]
