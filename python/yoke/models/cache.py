"""Prompt caches. One holds only tokens: the prefix cache has their KV cache, in memory and on disk."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

FORMAT = {"format": "yoke-python-prompt-cache", "version": 1}


@dataclass
class PromptCache:
    tokens: list[int] = field(default_factory=list)


def make_prompt_cache(model: object, max_kv_size: int | None = None) -> PromptCache:
    if max_kv_size is not None:
        raise ValueError("yoke never drops tokens from the KV cache; shrink it with load(kv_bits=...)")
    return PromptCache()


def can_trim_prompt_cache(cache: PromptCache) -> bool:
    return True


def trim_prompt_cache(cache: PromptCache, num_tokens: int) -> int:
    """Drops its last tokens, and gives their count."""
    count = max(min(num_tokens, len(cache.tokens)), 0)
    del cache.tokens[len(cache.tokens) - count :]
    return count


def read(path: Path) -> tuple[PromptCache, dict[str, str]]:
    try:
        saved = json.loads(path.read_bytes())
        if saved.items() >= FORMAT.items():
            return PromptCache(saved["tokens"]), saved["metadata"]
    except (ValueError, KeyError, AttributeError):
        pass
    raise ValueError(f"{path} is not a prompt cache that this version's save_prompt_cache wrote")


def save_prompt_cache(
    file_name: str | os.PathLike[str], cache: PromptCache, metadata: dict[str, str] | None = None
) -> None:
    """It replaces only a file of its own kind, whole or not at all."""
    path = Path(file_name)
    if path.exists():
        read(path)
    text = json.dumps(FORMAT | {"tokens": cache.tokens, "metadata": metadata or {}})
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def load_prompt_cache(
    file_name: str | os.PathLike[str], return_metadata: bool = False
) -> PromptCache | tuple[PromptCache, dict[str, str]]:
    cache, metadata = read(Path(file_name))
    return (cache, metadata) if return_metadata else cache
