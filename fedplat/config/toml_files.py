"""Reads the TOML files that users write, and says where in them a problem lies."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedplat.core.errors import InputError, unreadable
from fedplat.core.text import text_lines

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)

_MOST_BYTES = 10_000_000
_MOST_PROBLEMS = 5
_HEADER = re.compile(r"\s*(\[\[?)([^\[\]=]+)\]\]?\s*(#.*)?$")
_ASSIGNMENT = re.compile(r"""\s*([\w.\-"' ]+?)\s*=""")


@dataclass(frozen=True)
class Document:
    path: Path
    text: str
    table: Table

    @classmethod
    def read(cls, path: Path) -> Document:
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise InputError(f"{path} is larger than {_MOST_BYTES // 10**6} MB, which is too much for settings.")
            text = re.sub(r"\r+\n?", "\n", "".join(text_lines(path, longest=_MOST_BYTES)))
        except OSError as error:
            raise unreadable(path, error) from error
        try:
            return cls(path, text, tomllib.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(_syntax_problem(path, text, error)) from None

    def place(self, key: str) -> str:
        """The file, with the line that comes closest to setting the dotted `key`."""
        best, length, header = 0, 0, ""
        repeats: dict[str, int] = {}
        for number, line in enumerate(self.text.split("\n"), 1):
            if match := _HEADER.match(line):
                name = header = _bare(match[2])
                if match[1] == "[[":
                    repeats[name] = repeats.get(name, -1) + 1
                    name = header = f"{name}[{repeats[name]}]"
            elif match := _ASSIGNMENT.match(line):
                name = dotted(header, _bare(match[1]))
            else:
                continue
            if len(name) > length and is_within(key, name):
                best, length = number, len(name)
        return f"{self.path}, line {best}" if best else str(self.path)


def _bare(key: str) -> str:
    return re.sub(r"""["'\s]""", "", key)


def dotted(*keys: str) -> str:
    return ".".join(key for key in keys if key)


def is_within(key: str, outer: str) -> bool:
    return key == outer or key.startswith((f"{outer}.", f"{outer}["))


def _syntax_problem(path: Path, text: str, error: Exception) -> str:
    match = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error))
    if match is None:
        return f"{path} is not valid TOML: {'it is nested too deeply' if isinstance(error, RecursionError) else error}."
    line = text.split("\n")[int(match[2]) - 1].strip()[:120]
    hint = "Write key = value, with text in straight quotes, decimals as 0.5, and true or false in lower case."
    if re.search(r"overwrite|twice|Duplicate", match[1]):
        hint = "Give each key and table once."
    elif re.search(r"[^\S \t]|[\u200b-\u200f\ufeff]", text.split("\n")[int(match[2]) - 1]):
        hint = "The line has a no-break or invisible space, as text copied from a page may. Type it again."
    elif "\\" in line:
        hint = "Put a path with backslashes in single quotes."
    return f"{path}, line {match[2]}: this is not valid TOML ({match[1].lower()}): {line!r}. {hint}"


def validate(settings: type[S], table: Mapping[str, Any], place: Callable[[str], str], section: str = "") -> S:
    """Validate `table`, which lies under `section`. `place` says where a dotted key was set, if it can."""
    try:
        return settings.model_validate(table)
    except ValidationError as error:
        problems = [_problem(details, section) for details in error.errors()[:_MOST_PROBLEMS]]
        raise InputError("\n".join(located(place(key), key, text) for key, text in problems)) from None


def located(place: str, key: str, text: str) -> str:
    return ": ".join(part for part in (place, key, text) if part)


def _problem(details: ErrorDetails, section: str) -> tuple[str, str]:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in details["loc"])
    key = (section + "".join(steps)).lstrip(".")
    if details["type"] == "bad_key":
        return dotted(key, details["ctx"]["key"]), details["ctx"]["message"]
    if details["type"] == "missing":
        return key, "it is missing, and has no default."
    found = repr(details["input"])
    found = found if len(found) <= 80 else f"{found[:77]}..."
    if details["type"] in ("model_type", "dict_type"):
        return key, f"found {found}, but it should be a table of settings."
    if details["type"] == "int_type" and isinstance(details["input"], float):
        return key, f"found {found}, but it should be a whole number. Write it with no point or exponent."
    if details["type"] == "float_type" and isinstance(details["input"], str):
        return key, f"found {found}, but it should be a number. Write it as 0.5 or 5e-1, with no quotes."
    rule = re.sub(r"^(Input|List|String) should", "it should", details["msg"]).replace("a valid ", "a ")
    return (key, f"found {found}, but {rule.replace('a integer', 'a whole number').partition(' after validation')[0]}.")
