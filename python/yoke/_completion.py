"""One completion: its request's fields, and its tokens as they come."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _library as library
from ._engine import Engine
from ._library import c, checked
from .models.cache import PromptCache
from .sample_utils import LogitsProcessor, Sampler, make_logits_processors, make_sampler

OwnSampler = Callable[[NDArray[np.float32]], ArrayLike]
OwnProcessor = Callable[[NDArray[np.int32], NDArray[np.float32]], ArrayLike]


@dataclass
class Options:
    """mlx-lm's keywords for generating, and `seed`. The size of a step is set by `load`."""

    sampler: Sampler | OwnSampler | None = None
    logits_processors: Sequence[LogitsProcessor | OwnProcessor] | None = None
    seed: int | None = None
    num_draft_tokens: int | None = None
    prompt_progress_callback: Callable[[int, int], None] | None = None
    prefill_step_size: int | None = None
    draft_model: None = None
    kv_bits: None = None
    max_kv_size: None = None

    def __post_init__(self) -> None:
        for name, setting in (
            ("draft_model", "draft_model"),
            ("kv_bits", "kv_bits"),
            ("max_kv_size", "context_tokens"),
        ):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} cannot be set for one call; give `load` its {setting}")

    def fields(self) -> dict[str, Any]:
        """As in mlx-lm, the model's generation_config.json does not count."""
        built_in = [one for one in self.logits_processors or [] if isinstance(one, LogitsProcessor)]
        if len(built_in) > 1:
            raise ValueError("give all biases and penalties to one call of make_logits_processors")
        sampler = self.sampler if isinstance(self.sampler, Sampler) else make_sampler()
        rest = {"seed": self.seed, "num_draft_tokens": self.num_draft_tokens}
        return sampler.fields | (built_in or make_logits_processors())[0].fields | rest

    def has_callables(self) -> bool:
        return any(map(callable, [self.sampler, *(self.logits_processors or [])]))


@dataclass
class Step:
    """`logprobs` has the token's own, or with a callable among the options, every token's."""

    token: int
    logprobs: Any
    text: str = ""
    finish_reason: str | None = None


class Completion(ExitStack):
    """It is submitted when it is made, and cancelled when it is closed."""

    def __init__(
        self,
        engine: Engine,
        prompt: list[int],
        cache: PromptCache | None,
        body: dict[str, Any],
        options: Options,
    ) -> None:
        super().__init__()
        self.engine, self.options, self.max_tokens = engine, options, body["max_tokens"]
        self.cache = cache or PromptCache()
        self.first = len(self.cache.tokens)
        self.tokens = self.cache.tokens + prompt
        self.prompt_tokens, self.count = len(prompt), 0
        kind = library.LOGITS if options.has_callables() else library.COMPLETION
        body = body | options.fields() | {"prompt": self.tokens, "logprobs": kind == library.COMPLETION}
        self.request = self.enter_context(engine.request(kind, body))

    def sample(self, data: bytes) -> Any:
        """Runs the options in their order, answers the engine, and gives the logprobs."""
        logits, history = np.frombuffer(data, np.float32)[None].copy(), np.array(self.tokens, np.int32)
        shape, token = logits.shape, ctypes.c_int32()
        for processor in self.options.logits_processors or []:
            if callable(processor):
                logits = np.array(processor(history, logits), np.float32).reshape(shape)
                continue
            with self.engine.handle:
                checked(c.yoke_process_logits(self.request, logits.ctypes, history.ctypes, len(history)))
        shifted = logits - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        chosen = np.asarray(self.options.sampler(logprobs)).item() if callable(self.options.sampler) else None
        with self.engine.handle:
            if chosen is None:
                checked(c.yoke_sample(self.request, logits.ctypes, history.ctypes, len(history), token))
            checked(c.yoke_resume(self.request, token if chosen is None else min(max(chosen, -1), 2**31 - 1)))
        return logprobs[0]

    def report_progress(self) -> None:
        if self.options.prompt_progress_callback and not self.count:
            with self.engine.handle:
                done = c.yoke_request_progress(self.request)
            self.options.prompt_progress_callback(max(done - self.first, 0), self.prompt_tokens)

    def add(self, token: int, logprob: float | None, logprobs: Any) -> Step:
        if not self.count:
            self.cache.tokens = self.tokens
            if self.options.prompt_progress_callback:
                self.options.prompt_progress_callback(self.prompt_tokens, self.prompt_tokens)
        self.count += 1
        self.tokens.append(token)
        return Step(token, logprobs if logprob is None else {token: logprob})

    def steps(self) -> Iterator[Step]:
        """One for each token, the stop token included. Each waits for its text, and the last for the end."""
        logprobs: Any = {}
        step, text = None, ""
        while True:
            kind, content = self.engine.poll(self.request)
            if kind == library.EVENT_TEXT:
                text += content
            stopped = kind == library.EVENT_FINISH and content[2] > self.count
            if step and self.count != self.max_tokens and (stopped or kind != library.EVENT_FINISH):
                step.text, text = text, ""
                yield step
                step = None
            if kind == library.EVENT_TOKEN:
                step = self.add(content[0], content[1], logprobs)
            elif kind == library.EVENT_LOGITS:
                logprobs = self.sample(content)
            elif kind == library.EVENT_NONE:
                self.report_progress()
            elif kind == library.EVENT_FINISH:
                step = self.add(content[0], None, logprobs) if stopped else step
                yield Step(content[0], step.logprobs if step else {}, text, content[1])
                return
