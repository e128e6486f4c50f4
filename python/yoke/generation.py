"""mlx-lm's calls for generating text."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from ._completion import Completion, Options
from .model import Model
from .models.cache import PromptCache
from .tokenizer import Tokenizer, token_ids

# Each request has two file descriptors, and macOS starts programs with 256.
MOST_SUBMITTED = 96


@dataclass
class GenerationResponse:
    """`logprobs[token]` is the token's logprob. `peak_memory` is rank 0's, in GB."""

    text: str
    token: int
    logprobs: Any
    prompt_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float
    peak_memory: float
    finish_reason: str | None = None


@dataclass
class BatchStats:
    """Prefill and decoding overlap, so both rates are over the whole time."""

    prompt_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float
    wall_time: float
    peak_memory: float


@dataclass
class BatchResponse:
    texts: list[str]
    stats: BatchStats
    caches: list[PromptCache] | None
    token_ids: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None


def peak_memory(model: Model) -> float:
    return float(model.status()["ranks"][0]["peak_memory"])


def submit(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str | ArrayLike,
    cache: PromptCache | None,
    max_tokens: int,
    options: Options,
    streams: bool,
) -> Completion:
    if max_tokens == 0:
        raise ValueError("max_tokens cannot be 0; -1 is unlimited")
    if isinstance(prompt, str):
        prompt = tokenizer.encode(
            prompt, not tokenizer.bos_token or not prompt.startswith(tokenizer.bos_token)
        )
    stops = {"ignore_eos": True, "stop_token_ids": sorted(tokenizer.eos_token_ids)}
    body = {"max_tokens": max_tokens, "stream": streams} | stops
    return Completion(model._engine, token_ids(prompt).tolist(), cache, body, options)


def stream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str | ArrayLike,
    max_tokens: int = 256,
    prompt_cache: PromptCache | None = None,
    **options: Any,
) -> Iterator[GenerationResponse]:
    """Gives a response for each token. Closing the generator, as a `break` does, cancels the request.

    `options` are `sampler`, `logits_processors`, `seed`, `num_draft_tokens` and `prompt_progress_callback`.
    """
    start, first, peak, began = time.perf_counter(), 0.0, peak_memory(model), False
    with submit(model, tokenizer, prompt, prompt_cache, max_tokens, Options(**options), True) as completion:
        for count, step in enumerate(completion.steps(), 1):
            now = time.perf_counter()
            first = first or now
            text = step.text if began else step.text.removeprefix(" ")
            began = began or bool(step.text)
            yield GenerationResponse(
                text,
                step.token,
                step.logprobs,
                completion.prompt_tokens,
                completion.prompt_tokens / (first - start),
                count,
                (count - 1) / (now - first) if now > first else 0.0,
                peak_memory(model) if step.finish_reason else peak,
                step.finish_reason,
            )


def print_figures(figures: GenerationResponse | BatchStats, prefix: str = "") -> None:
    print(f"{prefix}Prompt: {figures.prompt_tokens} tokens, {figures.prompt_tps:.3f} tokens-per-sec")
    print(
        f"{prefix}Generation: {figures.generation_tokens} tokens, {figures.generation_tps:.3f} tokens-per-sec"
    )
    print(f"{prefix}Peak memory: {figures.peak_memory:.3f} GB")


def generate(
    model: Model, tokenizer: Tokenizer, prompt: str | ArrayLike, verbose: bool = False, **options: Any
) -> str:
    """The whole reply. It takes the keywords of `stream_generate`."""
    pieces = []
    if verbose:
        print("=" * 10)
    for response in stream_generate(model, tokenizer, prompt, **options):
        pieces.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose:
        print("\n" + "=" * 10)
        print_figures(response)
    return "".join(pieces)


def batch_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[str | ArrayLike],
    prompt_caches: Sequence[PromptCache] | None = None,
    max_tokens: int | Sequence[int] = 128,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    **options: Any,
) -> BatchResponse:
    """Replies to many prompts by continuous batching. The given caches stay as they are."""
    start, settled = time.perf_counter(), Options(**options)
    limits = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else max_tokens
    caches = [PromptCache(list(cache.tokens)) for cache in prompt_caches or [PromptCache()] * len(prompts)]
    waiting = deque(zip(prompts, caches, limits, strict=True))
    submitted: deque[Completion] = deque()
    ids, logprobs, prompt_tokens = [], [], 0
    with ExitStack() as stack:
        while waiting or submitted:
            while waiting and len(submitted) < MOST_SUBMITTED:
                submitted.append(
                    stack.enter_context(submit(model, tokenizer, *waiting.popleft(), settled, False))
                )
            with submitted.popleft() as completion:
                scored = [
                    (step.token, float(step.logprobs[step.token]))
                    for step in completion.steps()
                    if step.finish_reason != "stop" and len(step.logprobs)
                ]
            ids.append([token for token, _ in scored])
            logprobs.append([logprob for _, logprob in scored])
            prompt_tokens += completion.prompt_tokens
    seconds, generated = time.perf_counter() - start, sum(map(len, ids))
    stats = BatchStats(
        prompt_tokens, prompt_tokens / seconds, generated, generated / seconds, seconds, peak_memory(model)
    )
    if verbose:
        print_figures(stats, "[batch_generate] ")
    return BatchResponse(
        [tokenizer.decode(reply) for reply in ids],
        stats,
        caches if return_prompt_caches else None,
        ids if return_token_ids else None,
        logprobs if return_logprobs else None,
    )
