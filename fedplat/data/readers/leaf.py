"""The data kind `leaf`: the JSON files of the LEAF benchmark (Caldas et al., 2018), read one at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from fedplat.core.errors import InputError, printable
from fedplat.core.text import read_text
from fedplat.data.blocks import Block
from fedplat.data.file_sources import Arrays, TextFiles
from fedplat.data.folders import files_in
from fedplat.data.memmap import Array
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.sources import Sizes
from fedplat.data.tokenizers import BYTES

_FORM = 'It should hold {"users": [NAME, ...], "user_data": {NAME: {"x": [...], "y": [...]}}}.'


class Leaf(Arrays, TextFiles):
    """The JSON of the LEAF benchmark: a file, a folder of them, or one with the folders train and test."""

    kind: str = "leaf"
    shape: Sizes | None = Field(None, max_length=4, description="the shape of one input, such as [1, 28, 28]")

    def blocks(self, path: Path, options: LoadOptions, *, is_test: bool = False) -> Iterator[Block]:
        for file in files_in(path, (".json",)):
            for user, samples in _users(file, self.encoding_of(file)):
                yield _block(f"{file}, user {printable(user, 60)!r}", user, samples, self.shape)


def _users(path: Path, encoding: str) -> list[tuple[str, Any]]:
    try:
        content = json.loads(read_text(path, encoding, "Divide its users among several files."))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. {_FORM}") from None
    data = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(data, dict) or not isinstance(users := content.get("users", list(data)), list):
        raise InputError(f"{path} is not in LEAF's format. {_FORM}")
    if sorted(map(str, users)) != sorted(data):
        raise InputError(f"{path}: its users are not those of its user_data, each once.")
    return [(user, data[user]) for user in map(str, users)]


def _letters(texts: Sequence[str]) -> Array:
    """Shakespeare's samples are 80 letters, and their label the next."""
    return np.array([list(text.encode("latin-1")) for text in texts], np.int64)


def _block(place: str, user: str, samples: Any, shape: Sequence[int] | None) -> Block:
    try:
        x, y = samples["x"], samples.get("y")
        is_text = bool(x) and isinstance(x[0], str) and (y is None or len(y[0]) == 1)
        inputs = _letters(x) if is_text else np.array(x, np.float32)
        labels = None if y is None else _letters(y) if is_text else np.array(y)
        if shape and len(inputs):
            inputs = inputs.reshape(len(inputs), *shape)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(
            f"{place}: x should be rows of numbers or texts of one length, and y their labels "
            f"({printable(str(error), 100)}). For other forms, write a loader of your own."
        ) from None
    if not np.isfinite(inputs).all():
        raise InputError(f"{place}: it has a value that is missing or not finite.")
    return Block(place, inputs, labels, user, classes=BYTES.names if is_text else None)
