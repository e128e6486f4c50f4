"""A yoke_engine and its requests, which stay safe to use while another thread closes them."""

import ctypes
import json
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _library as library
from ._library import YokeError, c, checked

# How soon Ctrl-C is seen.
POLL_SECONDS = 0.1


class Handle:
    """Within `with`, the engine and its requests exist."""

    def __init__(self, pointer: int, settings: object) -> None:
        self.pointer = pointer
        self.settings = settings
        self.requests: set[int] = set()
        self.users: list[int] = []
        self.closed = False
        self.changed = threading.Condition()

    def __enter__(self) -> int:
        with self.changed:
            if self.closed:
                raise YokeError("the model is closed")
            self.users.append(threading.get_ident())
        return self.pointer

    def __exit__(self, *_: object) -> None:
        with self.changed:
            self.users.remove(threading.get_ident())
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            if self.closed:
                return
            self.closed = True
            c.yoke_engine_abort(self.pointer)
            self.changed.wait_for(lambda: set(self.users) <= {threading.get_ident()})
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
            with handle.changed:
                if not handle.closed:
                    handle.requests.remove(request)
                    c.yoke_request_free(request)

    def poll(self, request: int, seconds: float = POLL_SECONDS) -> tuple[Any, bytes]:
        """A copy of the next event, and its text or the bytes of its logits. A logprob is its `logprob`."""
        with self.handle:
            event = library.Event.from_buffer_copy(c.yoke_poll(request, seconds).contents)
            data = ctypes.string_at(event.text, event.text_size)
            if event.kind == library.EVENT_ERROR:
                raise library.error_of(event.code, data)
            if event.kind == library.EVENT_LOGITS:
                data = ctypes.string_at(event.values, event.value_count * ctypes.sizeof(ctypes.c_float))
            event.logprob = event.logprobs[0].value if event.logprob_count else None
        return event, data
