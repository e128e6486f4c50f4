"""A yoke_engine and its requests, which stay safe to use while another thread closes them."""

import ctypes
import json
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import _library as library
from ._library import YokeError, c, checked

# How soon Ctrl-C is seen.
POLL_SECONDS = 0.1


class Handle:
    """Within `with`, the engine and its requests exist. That is entered for every token, so it takes no lock.
    A user is listed before it looks at `closed`, which is set before the list is looked at."""

    def __init__(self, pointer: int, settings: object) -> None:
        self.pointer = pointer
        self.settings = settings
        self.requests: set[int] = set()
        self.users: list[int] = []
        self.closed = False
        self.closing = threading.Lock()

    def __enter__(self) -> int:
        self.users.append(threading.get_ident())
        if self.closed:
            self.__exit__()
            raise YokeError("the model is closed")
        return self.pointer

    def __exit__(self, *_: object) -> None:
        self.users.remove(threading.get_ident())

    def close(self) -> None:
        if not self.closing.acquire(blocking=False):
            return
        self.closed = True
        c.yoke_engine_abort(self.pointer)
        while set(self.users) - {threading.get_ident()}:
            time.sleep(0.001)
        while self.requests:
            c.yoke_request_free(self.requests.pop())
        c.yoke_engine_close(self.pointer)


class Engine:
    """It closes when a model and its tokenizer are both gone, or Python exits."""

    def __init__(self, load_settings: Any, engine_settings: Any) -> None:
        pointer = checked(c.yoke_engine_open(ctypes.byref(load_settings), ctypes.byref(engine_settings)))
        self.handle = Handle(pointer, (load_settings, engine_settings))
        weakref.finalize(self, self.handle.close)
        if c.yoke_engine_rank(pointer) > 0:
            checked(c.yoke_engine_follow(pointer))
            raise SystemExit
        self.description = library.take_json(c.yoke_engine_describe(pointer))

    def status(self) -> Any:
        with self.handle as engine:
            return library.take_json(c.yoke_engine_status(engine))

    def tokenize(self, kind: int, body: dict[str, Any]) -> list[int]:
        text, count = json.dumps(body).encode(), ctypes.c_size_t()
        with self.handle as engine:
            ids = checked(c.yoke_engine_tokenize(engine, kind, text, len(text), count))
        try:
            return list(ids[: count.value])
        finally:
            c.yoke_free(ids)

    def render(self, body: dict[str, Any]) -> str:
        text, size = json.dumps(body).encode(), ctypes.c_size_t()
        with self.handle as engine:
            return library.take_text(c.yoke_engine_render(engine, text, len(text), size), size.value)

    def detokenize(self, ids: Any) -> str:
        """Takes an array of int32."""
        size = ctypes.c_size_t()
        with self.handle as engine:
            return library.take_text(c.yoke_engine_detokenize(engine, ids.ctypes, len(ids), size), size.value)

    @contextmanager
    def request(self, kind: int, body: dict[str, Any]) -> Iterator[int]:
        """Leaving cancels it."""
        text, handle = json.dumps(body).encode(), self.handle
        with handle as engine:
            request = checked(c.yoke_submit(engine, kind, text, len(text)))
            handle.requests.add(request)
        try:
            yield request
        finally:
            with suppress(YokeError), handle:
                handle.requests.remove(request)
                c.yoke_request_free(request)

    def poll(self, request: int, seconds: float = POLL_SECONDS) -> tuple[int, Any]:
        """The next event's kind, and what it holds: text, a token with any logprob, the bytes of logits, or
        the last token with the finish reason, the count of tokens and the seconds of decoding."""
        with self.handle:
            event = c.yoke_poll(request, seconds)[0]
            kind = event.kind
            if kind == library.EVENT_TOKEN:
                return kind, (event.token, event.logprobs[0].value if event.logprob_count else None)
            if kind == library.EVENT_TEXT:
                return kind, event.text[: event.text_size].decode()
            if kind == library.EVENT_LOGITS:
                return kind, ctypes.string_at(event.values, event.value_count * ctypes.sizeof(ctypes.c_float))
            if kind == library.EVENT_FINISH:
                return kind, (
                    event.token,
                    event.finish_reason.decode(),
                    event.completion_tokens,
                    event.decode_seconds,
                )
            if kind == library.EVENT_ERROR:
                raise library.error_of(event.code, event.text[: event.text_size])
            return kind, None
