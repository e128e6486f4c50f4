"""A model's tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _library as library
from ._engine import Engine

Conversation = Sequence[Mapping[str, Any]]


def token_ids(tokens: ArrayLike) -> NDArray[np.int32]:
    given = np.atleast_1d(tokens)
    ids = np.ascontiguousarray(given, np.int32) if given.dtype.kind in "iu" or not given.size else None
    if ids is None or ids.ndim != 1 or not np.array_equal(ids, given):
        raise ValueError("token ids must be a flat sequence of whole numbers")
    return ids


class Tokenizer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        described = engine.description
        self.vocab_size: int = described["vocab_size"]
        self.chat_template: str | None = described["chat_template"]
        self.has_chat_template = self.chat_template is not None
        self.bos_token: str | None = described["special_tokens"].get("bos_token")
        self.eos_token: str | None = described["special_tokens"].get("eos_token")
        self.eos_token_ids: set[int] = set(described["stop_token_ids"])
        self.all_special_ids: list[int] = described["special_token_ids"]

    @property
    def bos_token_id(self) -> int | None:
        return self._id_of(self.bos_token) if self.bos_token else None

    @property
    def eos_token_id(self) -> int | None:
        return self._id_of(self.eos_token) if self.eos_token else None

    def _id_of(self, token: str) -> int:
        ids = self.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise ValueError(f"'{token}' is not a token of this tokenizer")
        return ids[0]

    def add_eos_token(self, token: str | int) -> None:
        """Makes it end a reply too."""
        self.eos_token_ids.add(token if isinstance(token, int) else self._id_of(token))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._engine.tokenize(
            library.COMPLETION, {"prompt": text, "add_special_tokens": add_special_tokens}
        )

    def decode(self, tokens: ArrayLike, skip_special_tokens: bool = False) -> str:
        ids = token_ids(tokens)
        return self._engine.detokenize(
            ids[~np.isin(ids, self.all_special_ids)] if skip_special_tokens else ids
        )

    @overload
    def apply_chat_template(
        self, conversation: Conversation, *, tokenize: Literal[True] = True, **options: Any
    ) -> list[int]: ...
    @overload
    def apply_chat_template(
        self, conversation: Conversation, *, tokenize: Literal[False], **options: Any
    ) -> str: ...
    def apply_chat_template(
        self,
        conversation: Conversation,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tools: Conversation | None = None,
        documents: Conversation | None = None,
        return_dict: bool = False,
        **variables: Any,
    ) -> list[int] | str:
        """Other keywords go to the template. With `tokenize`, control tokens in a user's text stay text."""
        if return_dict or variables.keys() & {"chat_template", "return_tensors", "truncation", "padding"}:
            raise TypeError("apply_chat_template gives a list or a string, from the template that `load` got")
        if not self.has_chat_template:
            raise ValueError("this model has no chat template; give `load` one as chat_template")
        body = {
            "messages": list(conversation),
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "documents": documents,
            "chat_template_kwargs": variables,
        }
        return self._engine.tokenize(library.CHAT, body) if tokenize else self._engine.render(body)
