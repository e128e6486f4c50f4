"""The declarations of include/yoke, for ctypes, which releases the GIL during each call."""

import ctypes
import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int32, c_uint64, c_void_p
from ctypes import c_size_t as c_size
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# yoke_code, yoke_request_kind and yoke_event_kind
INVALID, CONTEXT_LENGTH, EXISTS = 2, 3, 8
CHAT, COMPLETION, LOGITS = 0, 1, 4
EVENT_TEXT, EVENT_TOKEN, EVENT_FINISH, EVENT_NONE, EVENT_DONE, EVENT_ERROR, EVENT_LOGITS = (
    1,
    5,
    6,
    7,
    8,
    9,
    10,
)

OnDownload = CFUNCTYPE(None, c_void_p, c_char_p, c_uint64, c_uint64)
OnProgress = CFUNCTYPE(c_bool, c_void_p, c_uint64, c_uint64)
OnWarning = CFUNCTYPE(None, c_void_p, c_char_p)
ShouldStop = CFUNCTYPE(c_bool, c_void_p)


def struct(name: str, *members: tuple[Any, str]) -> Any:
    """Each member is a type, and the names that have it in a row."""
    fields = [(field, kind) for kind, names in members for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


LoadSettings = struct(
    "yoke_load_settings",
    (c_size, "size"),
    (c_char_p, "model quantize quantize_except"),
    (c_bool, "precise random_weights"),
    (c_size, "threads memory_limit step_tokens"),
    (OnDownload, "on_download"),
    (c_void_p, "context"),
    (c_char_p, "split"),
    (c_size, "stages"),
    (c_char_p, "shares experts"),
    (c_size, "kv_bits context_tokens"),
    (c_char_p, "device speculate draft_model"),
    (c_size, "draft_tokens"),
    (c_char_p, "adapter_path"),
    (c_bool, "text_only"),
    (c_size, "max_image_tokens ranks"),
    (c_char_p, "hosts hostfile"),
)
EngineSettings = struct(
    "yoke_engine_settings",
    (c_size, "size max_sequences max_prefills max_queue cached_prompts prefix_cache_bytes"),
    (c_char_p, "chat_template template_variables"),
    (c_void_p, "defaults"),
    (c_bool, "fetch_image_urls"),
    (c_char_p, "image_folder"),
    (c_size, "disk_cache_bytes"),
)
Logprob = struct("yoke_logprob", (c_int32, "token"), (c_float, "value"))
Event = struct(
    "yoke_event",
    (c_int, "kind"),
    (c_size, "choice"),
    (POINTER(ctypes.c_char), "text"),
    (c_size, "text_size"),
    (c_char_p, "name"),
    (c_int32, "token"),
    (POINTER(Logprob), "logprobs"),
    (c_size, "logprob_count"),
    (c_char_p, "finish_reason"),
    (c_size, "completion_tokens reasoning_tokens cached_tokens"),
    (c_double, "first_token_seconds decode_seconds"),
    (c_int, "code"),
    (POINTER(c_float), "values"),
    (c_size, "value_count"),
)
ConvertSettings = struct(
    "yoke_convert_settings",
    (c_size, "size"),
    (c_char_p, "model output adapter_path quantize quantize_except"),
    (c_size, "mixed_bits"),
    (c_bool, "modelopt dequantize"),
    (c_char_p, "dtype"),
    (OnDownload, "on_download"),
    (OnProgress, "on_progress"),
    (OnWarning, "on_warning"),
    (c_void_p, "context"),
)
PlanSettings = struct(
    "yoke_plan_settings",
    (c_size, "size"),
    (c_char_p, "machines link"),
    (POINTER(c_size), "memory_limits"),
    (c_size, "memory_limit_count"),
)
TrainEvent = struct(
    "yoke_train_event",
    (c_int, "kind"),
    (c_size, "iteration"),
    (c_char_p, "path"),
    (c_double, "loss seconds learning_rate"),
    (c_size, "tokens rows truncated dropped"),
)
OnTrainEvent = CFUNCTYPE(None, c_void_p, POINTER(TrainEvent))
TrainSettings = struct(
    "yoke_train_settings",
    (c_size, "size"),
    (c_char_p, "model quantize quantize_except"),
    (c_bool, "precise"),
    (c_size, "threads memory_limit"),
    (c_char_p, "split"),
    (c_bool, "train test"),
    (c_char_p, "data adapter_path resume_adapter_file"),
    (c_char_p, "prompt_feature completion_feature chat_feature text_feature"),
    (c_bool, "mask_prompt"),
    (c_size, "max_seq_length"),
    (c_bool, "in_order"),
    (c_uint64, "seed"),
    (c_bool, "full"),
    (c_size, "num_layers rank"),
    (c_double, "scale"),
    (c_char_p, "keys"),
    (c_size, "iterations batch_size grad_accumulation_steps"),
    (c_bool, "grad_checkpoint"),
    (c_char_p, "optimizer lr_schedule"),
    (c_double, "learning_rate first_learning_rate last_learning_rate"),
    (c_size, "warmup decay_steps"),
    (c_double, "weight_decay max_grad_norm"),
    (c_bool, "no_bias_correction"),
    (c_size, "steps_per_eval save_every val_batches test_batches"),
    (OnDownload, "on_download"),
    (OnTrainEvent, "on_event"),
    (ShouldStop, "should_stop"),
    (c_void_p, "context"),
)

# A function's result, and then its parameters.
PROTOTYPES: dict[str, list[Any]] = {
    "version": [c_char_p],
    "error": [c_char_p],
    "error_code": [c_int],
    "free": [None, c_void_p],
    **{
        f"{kind}_defaults": [None, c_void_p, c_size]
        for kind in ("load", "engine", "convert", "plan", "train")
    },
    "engine_open": [c_void_p, c_void_p, c_void_p],
    "engine_rank": [c_int, c_void_p],
    "engine_follow": [c_bool, c_void_p],
    "engine_abort": [None, c_void_p],
    "engine_close": [None, c_void_p],
    "engine_status": [c_void_p, c_void_p],
    "engine_describe": [c_void_p, c_void_p],
    "engine_tokenize": [POINTER(c_int32), c_void_p, c_int, c_char_p, c_size, POINTER(c_size)],
    "engine_render": [c_void_p, c_void_p, c_char_p, c_size, POINTER(c_size)],
    "engine_detokenize": [c_void_p, c_void_p, c_void_p, c_size, POINTER(c_size)],
    "submit": [c_void_p, c_void_p, c_int, c_char_p, c_size],
    "poll": [POINTER(Event), c_void_p, c_double],
    "request_progress": [c_size, c_void_p],
    "process_logits": [c_bool, c_void_p, c_void_p, c_void_p, c_size],
    "sample": [c_bool, c_void_p, c_void_p, c_void_p, c_size, POINTER(c_int32)],
    "resume": [c_bool, c_void_p, c_int32],
    "request_free": [None, c_void_p],
    "convert": [c_bool, c_void_p],
    "plan": [c_void_p, c_void_p, c_void_p],
    "group_join": [c_void_p, c_char_p],
    "group_leave": [None, c_void_p],
    "train": [c_void_p, c_void_p, c_void_p],
}


def open_library() -> Any:
    name = "libyoke.dylib" if sys.platform == "darwin" else "libyoke.so"
    library = ctypes.CDLL(
        os.path.abspath(os.environ.get("YOKE_LIBRARY") or Path(__file__).parent / "lib" / name)
    )
    for name, (result, *parameters) in PROTOTYPES.items():
        function = getattr(library, f"yoke_{name}")
        function.restype, function.argtypes = result, parameters
    return library


c = open_library()


class YokeError(RuntimeError):
    """A failure in the library, with its cause as the message."""


class InvalidError(YokeError, ValueError):
    """An argument is wrong."""


class ContextLengthError(InvalidError):
    """The prompt leaves no room in the context."""


class ExistsError(YokeError, ValueError):
    """Something is where the output should go."""


def error_of(code: int, message: bytes) -> YokeError:
    kind = {INVALID: InvalidError, CONTEXT_LENGTH: ContextLengthError, EXISTS: ExistsError}.get(
        code, YokeError
    )
    return kind(message.decode(errors="replace"))


def checked(result: T) -> T:
    if not result:
        raise error_of(c.yoke_error_code(), c.yoke_error())
    return result


def version() -> str:
    return str(c.yoke_version().decode())


def take_text(address: int | None, size: int = -1) -> str:
    """Releases it."""
    try:
        return ctypes.string_at(checked(address) or 0, size).decode(errors="replace")
    finally:
        c.yoke_free(address)


def take_json(address: int | None) -> Any:
    return json.loads(take_text(address))


def c_text(name: str, value: object) -> bytes:
    """A list's items go between commas."""
    items = value if isinstance(value, list | tuple) else [value]
    text = b",".join(os.fsencode(item if isinstance(item, os.PathLike) else str(item)) for item in items)
    if b"\0" in text:
        raise ValueError(f"{name} has a NUL")
    return text


def settings(kind: Any, **values: Any) -> Any:
    """The library's defaults, with the values that are not None. The struct keeps its strings alive."""
    made, types = kind(), dict(kind._fields_)
    getattr(c, kind.__name__.replace("settings", "defaults"))(ctypes.byref(made), ctypes.sizeof(made))
    for name, value in values.items():
        if name not in types or name in ("size", "context", "defaults"):
            raise TypeError(f"unexpected keyword argument '{name}'")
        if value is not None and types[name] is c_size and not -1 <= value < 2**64:
            raise ValueError(f"{name} cannot be {value}")
        if value is not None:
            setattr(made, name, c_text(name, value) if types[name] is c_char_p else value)
    return made


def print_download(_: int, file: bytes, done: int, total: int) -> None:
    line = f"\rFetching {file.decode(errors='replace')}: {done / 1e6:.0f} of {total / 1e6:.0f} MB"
    if done == total or sys.stderr.isatty():
        print(line, end="\n" if done == total else "", file=sys.stderr, flush=True)


show_download = OnDownload(print_download)


def start(call: Callable[[], T]) -> Future[T]:
    """On another thread, since Python sees Ctrl-C only between calls, and the library may pin its caller."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
