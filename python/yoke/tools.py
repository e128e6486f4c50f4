"""Converting, planning and training."""

import ctypes
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

from . import _library as library
from ._library import c, checked
from .model import PathLike, model_name

T = TypeVar("T")

TRAIN_EVENTS = ["data", "resumed", "loss", "validation_loss", "test_loss", "saved"]


def run_until_stopped(call: Callable[[], T], stopping: threading.Event) -> T:
    """After Ctrl-C, the call gets the time to clean up or to save. A second one does not wait for that."""
    future = library.start(call)
    try:
        return future.result()
    except KeyboardInterrupt:
        stopping.set()
        wait([future])
        raise


def quantization(mode: str, bits: int | None, group_size: int | None, recipe: str | None) -> dict[str, Any]:
    mixed = re.fullmatch(r"mixed_(\d)_(\d)", recipe) if isinstance(recipe, str) else None
    if recipe and not mixed:
        raise ValueError(
            "quant_predicate must name a recipe such as mixed_4_6; quantize_except takes patterns"
        )
    if mode == "affine":
        name = f"affine{mixed[1] if mixed else bits or 4}g{group_size or 64}"
        return {"quantize": name, "mixed_bits": mixed and int(mixed[2])}
    fixed_bits, fixed_group = 8 if mode == "mxfp8" else 4, 16 if mode == "nvfp4" else 32
    if mixed or (bits or fixed_bits, group_size or fixed_group) != (fixed_bits, fixed_group):
        raise ValueError(f"{mode} has {fixed_bits} bits and groups of {fixed_group}")
    return {"quantize": mode}


def convert(
    hf_path: PathLike,
    mlx_path: PathLike = "mlx_model",
    quantize: bool = False,
    q_group_size: int | None = None,
    q_bits: int | None = None,
    q_mode: str = "affine",
    dtype: str | None = None,
    upload_repo: str | None = None,
    revision: str | None = None,
    dequantize: bool = False,
    quant_predicate: str | None = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> None:
    """Writes a model in MLX's format. `settings` are members of yoke_convert_settings.

    `upload_repo` needs the package huggingface_hub.
    """
    if upload_repo:
        from huggingface_hub import create_repo, upload_folder
    stopping = threading.Event()
    notes: list[str] = []
    made = library.settings(
        library.ConvertSettings,
        model=model_name(hf_path, revision),
        output=mlx_path,
        dtype=dtype,
        dequantize=dequantize,
        on_download=library.show_download,
        on_progress=library.OnProgress(lambda *_: not stopping.is_set()),
        on_warning=library.OnWarning(lambda _, text: notes.append(text.decode(errors="replace"))),
        **quantization(q_mode, q_bits, q_group_size, quant_predicate) if quantize else {},
        **settings,
    )
    run_until_stopped(lambda: checked(c.yoke_convert(ctypes.byref(made))), stopping)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    if upload_repo:
        create_repo(upload_repo, exist_ok=True)
        upload_folder(repo_id=upload_repo, folder_path=str(mlx_path))


def plan(
    path_or_hf_repo: PathLike, machines: str | None = None, link: str | None = None, **settings: Any
) -> dict[str, Any]:
    """What `yoke plan --json` prints: for named `machines`, or else for the ranks that `load` would use."""
    limit = settings.pop("memory_limit", None) if machines else None
    limits = (
        {"memory_limits": ctypes.pointer(ctypes.c_size_t(limit)), "memory_limit_count": 1} if limit else {}
    )
    model = library.settings(library.LoadSettings, model=path_or_hf_repo, **settings)
    own = library.settings(library.PlanSettings, machines=machines, link=link, **limits)
    return dict(
        library.start(lambda: library.take_json(c.yoke_plan(ctypes.byref(model), ctypes.byref(own)))).result()
    )


def train(
    model: PathLike,
    data: PathLike,
    adapter_path: PathLike = "adapters",
    on_event: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a LoRA adapter. `settings` are members of yoke_train_settings, such as `iterations` and `rank`.

    `on_event` gets each loss, among other events. If it raises, or at Ctrl-C, a checkpoint is saved first.
    """
    stopping = threading.Event()
    failures: list[BaseException] = []

    def hear(_: int, pointer: Any) -> None:
        event = {name: getattr(pointer.contents, name) for name, _ in library.TrainEvent._fields_}
        event |= {"kind": TRAIN_EVENTS[event["kind"]], "path": event["path"] and event["path"].decode()}
        try:
            if on_event and not failures:
                on_event(event)
        except BaseException as error:
            failures.append(error)
            stopping.set()

    made = library.settings(
        library.TrainSettings,
        model=model,
        data=data,
        adapter_path=adapter_path,
        on_download=library.show_download,
        on_event=library.OnTrainEvent(hear),
        should_stop=library.ShouldStop(lambda _: stopping.is_set()),
        **settings,
    )

    def run() -> dict[str, Any]:
        group = checked(c.yoke_group_join(None))
        try:
            return dict(library.take_json(c.yoke_train(group, ctypes.byref(made))))
        finally:
            c.yoke_group_leave(group)
            if failures:
                raise failures[0]

    return run_until_stopped(run, stopping)
