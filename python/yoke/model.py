"""Loading a model, on this machine or across several."""

import os
import warnings
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _library as library
from ._engine import Engine
from .tokenizer import Tokenizer, token_ids

PathLike = str | os.PathLike[str]


class Model:
    """Any number of threads may use it, and their requests are batched."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.config: dict[str, Any] = engine.description["config"]

    def __call__(self, tokens: ArrayLike) -> NDArray[np.float32]:
        """The logits that follow each token: [..., length, vocabulary] for ids of [..., length]."""
        ids = np.asarray(tokens)
        logits = np.empty((*ids.shape, self._engine.description["vocab_size"]), np.float32)
        for index in np.ndindex(ids.shape[:-1]):
            body = {"prompt": token_ids(ids[index]).tolist(), "echo": True, "max_tokens": 0}
            rows = iter(logits[index])
            with self._engine.request(library.LOGITS, body) as request:
                while (polled := self._engine.poll(request))[0] != library.EVENT_FINISH:
                    if polled[0] == library.EVENT_LOGITS:
                        next(rows)[:] = np.frombuffer(polled[1], np.float32)
        return logits

    def status(self) -> dict[str, Any]:
        """Its health, context, ranks and counters, as a server's /status has them."""
        return dict(self._engine.status())

    def close(self) -> None:
        """Frees its memory and ends its other ranks. Requests under way fail."""
        self._engine.handle.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def model_name(path_or_hf_repo: PathLike, revision: str | None) -> PathLike:
    return (
        f"{path_or_hf_repo}@{revision}"
        if revision and not os.path.exists(path_or_hf_repo)
        else path_or_hf_repo
    )


@overload
def load(
    path_or_hf_repo: PathLike, *arguments: Any, return_config: Literal[False] = False, **settings: Any
) -> tuple[Model, Tokenizer]: ...
@overload
def load(
    path_or_hf_repo: PathLike, *arguments: Any, return_config: Literal[True], **settings: Any
) -> tuple[Model, Tokenizer, dict[str, Any]]: ...
def load(  # type: ignore[misc]
    path_or_hf_repo: PathLike,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: PathLike | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> tuple[Model, Tokenizer] | tuple[Model, Tokenizer, dict[str, Any]]:
    """Loads a folder, a GGUF file or a Hugging Face id.

    `settings` are the members of yoke_load_settings and yoke_engine_settings, such as `ranks=2`,
    `hosts=["localhost", "other"]`, `quantize="nvfp4"` and `draft_model`. `lazy` and `trust_remote_code`
    change nothing, since yoke streams the weights and never runs a model's code.
    """
    options = {key: value for key, value in (tokenizer_config or {}).items() if key != "trust_remote_code"}
    eos_token = options.pop("eos_token", None)
    settings.setdefault("chat_template", options.pop("chat_template", None))
    if options or model_config:
        raise TypeError(
            f"{', '.join([*options, *(model_config or [])])} cannot be overridden; edit the model's files"
        )
    for_engine = {name: settings.pop(name) for name, _ in library.EngineSettings._fields_ if name in settings}
    load_settings = library.settings(
        library.LoadSettings,
        model=model_name(path_or_hf_repo, revision),
        adapter_path=adapter_path,
        on_download=library.show_download,
        **{"text_only": True} | settings,
    )
    engine_settings = library.settings(library.EngineSettings, **{"max_queue": 1 << 30} | for_engine)
    engine = library.start(lambda: Engine(load_settings, engine_settings)).result()
    if engine.description["warning"]:
        warnings.warn(engine.description["warning"], stacklevel=2)
    model, tokenizer = Model(engine), Tokenizer(engine)
    if eos_token:
        tokenizer.add_eos_token(eos_token)
    return (model, tokenizer, model.config) if return_config else (model, tokenizer)
