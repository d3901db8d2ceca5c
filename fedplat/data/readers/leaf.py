"""Reads the JSON files of the LEAF benchmark (Caldas et al., 2018), one at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedplat.core.errors import InputError, printable, unreadable
from fedplat.core.text import text_lines
from fedplat.data.blocks import Block
from fedplat.data.folders import files_in
from fedplat.data.memmap import Array

_MOST_BYTES = 2**31
_FORM = 'It should hold {"users": [NAME, ...], "user_data": {NAME: {"x": [...], "y": [...]}}}.'


def _parsed(path: Path, encoding: str) -> Any:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 2 GiB, which is the most. Divide its users among several files.")
        return json.loads("".join(text_lines(path, encoding)))
    except OSError as error:
        raise unreadable(path, error) from error
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. {_FORM}") from None


def _letters(texts: Sequence[str]) -> Array:
    """Shakespeare's samples are 80 letters, and their label the next."""
    return np.array([list(text.encode("latin-1")) for text in texts], np.int64)


def blocks(path: Path, shape: Sequence[int] | None, encoding_of: Callable[[Path], str]) -> Iterator[Block]:
    for file in files_in(path, (".json",)) if path.is_dir() else [path]:
        content = _parsed(file, encoding_of(file))
        data = content.get("user_data") if isinstance(content, dict) else None
        if not isinstance(data, dict) or not isinstance(users := content.get("users", list(data)), list):
            raise InputError(f"{file} is not in LEAF's format. {_FORM}")
        if sorted(map(str, users)) != sorted(data):
            raise InputError(f"{file}: its users are not those of its user_data, each once.")
        for user in map(str, users):
            place = f"{file}, user {printable(user, 60)!r}"
            try:
                x, y = data[user]["x"], data[user].get("y")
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
            yield Block(place, inputs, labels, user)
