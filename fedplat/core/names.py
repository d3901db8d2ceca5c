"""Compares and sorts names as people type them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fedplat.core.errors import InputError, suggest


def folded(name: str) -> str:
    """What a name is compared by: without its case, its outer spaces, or the form of its accents."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").casefold().split())


def matching(key: str, patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    """Those of a model's `names` that the setting `key` means. A layer's name stands for all that is in it."""
    names, found = list(names), set[str]()
    for pattern in patterns:
        if not (own := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise InputError(f"{key}: the model has nothing named {pattern!r}. {suggest(pattern, names[-30:])}")
        found |= own
    return found


def natural(name: str | Path) -> tuple[list[tuple[float, str]], str]:
    """A key that sorts site-2 before site-10, and numbers by their values."""
    text = str(name)
    if re.fullmatch(r"-?\d{1,300}(\.\d+)?", text):
        return [(-1.0, ""), (float(text), "")], text
    pieces = enumerate(re.split(r"(\d{1,300})", folded(text)))
    return [(float(piece), "") if place % 2 else (-1.0, piece) for place, piece in pieces], text
