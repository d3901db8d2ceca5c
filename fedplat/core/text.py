"""Reads text files, and guards the text that a spreadsheet will open."""

from __future__ import annotations

import re
from collections.abc import Generator
from functools import partial
from pathlib import Path

from fedplat.core.errors import InputError, unreadable

_MOST_BYTES = 2**31
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
#: A NUL, or a byte that could not be decoded.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def text_lines(path: Path, encoding: str | None = None, longest: int = -1) -> Generator[str]:
    """The file's lines, with their endings as they are. `encoding` is None for a file that can only be UTF-8."""
    codec = "utf-8-sig" if encoding in (None, "utf-8") else encoding
    number = 0
    with path.open(encoding=codec, errors="surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(iter(partial(file.readline, longest), ""), 1):
                if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                    raise _not_text(path, number, encoding)
                if len(line) == longest:
                    raise InputError(f"{path}, line {number}: it is longer than {longest // 10**6} million letters.")
                yield line
        except UnicodeError as error:
            # The file is decoded a block ahead of its lines.
            sound = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise _not_text(path, number + 1 + sound.count(b"\n"), encoding) from None


def read_text(path: Path, encoding: str, advice: str) -> str:
    """A whole file. `advice` says what to do with one that is too large."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 2 GiB, which is the most. {advice}")
        return "".join(text_lines(path, encoding))
    except OSError as error:
        raise unreadable(path, error) from error


def _not_text(path: Path, line: int, encoding: str | None) -> InputError:
    problem = f"{path}, line {line}: this is not text in {(encoding or 'utf-8').upper()}. Save the file as UTF-8"
    if encoding is None:
        return InputError(f"{problem}.")
    return InputError(
        f'{problem}, or add its encoding, as in data.encoding = "cp1252" for Western European Windows, "cp1251" for '
        f'Cyrillic, or "utf-16" ("utf-16-le" with no byte-order mark). '
        f'For this file alone, write data.encoding = {{ "{path.name}" = "utf-16" }}.'
    )


def as_cell(text: str) -> str:
    """Guard text with a leading apostrophe where a spreadsheet would run it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def from_cell(cell: str) -> str:
    return cell.removeprefix("'")
