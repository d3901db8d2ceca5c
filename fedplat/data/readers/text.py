"""Text for each client, as windows of UTF-8 bytes. So there is no vocabulary to agree on, and no letter is unknown."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fedplat.core.errors import InputError, unreadable
from fedplat.core.names import folded, natural
from fedplat.core.text import text_lines
from fedplat.data.blocks import Block
from fedplat.data.folders import client_names, files_in
from fedplat.data.preprocessing import PADDING

log = logging.getLogger("fedplat")
#: Each byte's name: its letter, or its value if it is a part of one.
TOKENS = tuple(chr(byte) if byte < 128 else f"<{byte:02X}>" for byte in range(256))
_MOST_BYTES = 2**31
_SPEAKER = re.compile(r"(?:\A\s*|\n[ \t]*\n\s*)([^\n:]{1,80}):[ \t]*(?=\n|\Z)")


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read(path: Path, encoding: str) -> str:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 2 GiB, which is the most. Give each client its own file.")
        return _tidy("".join(text_lines(path, encoding)))
    except OSError as error:
        raise unreadable(path, error) from error


def by_file(path: Path, encoding_of: Callable[[Path], str], but: str | None) -> Iterator[tuple[str, str]]:
    files = files_in(path, (".txt", ".md"), [but]) if path.is_dir() else [path]
    return zip(client_names(files), (read(file, encoding_of(file)) for file in files), strict=True)


def is_play(path: Path, encoding: str) -> bool:
    return _SPEAKER.search(read(path, encoding)) is not None


def by_speaker(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """A speech begins, after a blank line, with a line of its speaker's name and a colon."""
    before, *pieces = _SPEAKER.split(read(path, encoding))
    if not pieces:
        raise InputError(f"{path} has no speech. One begins after a blank line, with a line such as 'ROMEO:'.")
    if before.strip():
        log.warning("%s: the %s letters before the first speaker are not read.", path, f"{len(before):,}")
    speeches: dict[str, tuple[str, list[str]]] = {}
    for name, speech in zip(pieces[::2], pieces[1::2], strict=True):
        speeches.setdefault(folded(name), (name.strip(), []))[1].append(speech.strip())
    return ((name, "\n".join(own).strip()) for name, own in (speeches[key] for key in sorted(speeches, key=natural)))


def each_row(path: Path, encoding: str, text_column: str) -> Iterator[tuple[str, str]]:
    from fedplat.data.tables.read import ReadOptions, read_sheet

    sheet = read_sheet(path, ReadOptions([text_column], encoding=encoding))
    texts = map(_tidy, sheet.strings(sheet.find(text_column, "data.text_column")))
    return zip((f"{path.name}:{line}" for line in sheet.lines.tolist()), texts, strict=True)


def by_row(
    path: Path, encoding: str, text_column: str, client_column: str | None, may_be_one: bool
) -> Iterator[tuple[str, str]]:
    """Each client's rows of a table, as lines of one text."""
    from fedplat.data.tables.cells import Cells
    from fedplat.data.tables.read import ReadOptions, read_sheet

    sheet = read_sheet(path, ReadOptions([text_column, *filter(None, [client_column])], encoding=encoding))
    texts = sheet.strings(sheet.find(text_column, "data.text_column"))
    if may_be_one and client_column and sheet.place(client_column) is None:
        client_column = None
    owners = Cells(sheet, None).clients(sheet.find(client_column, "data.client_column")) if client_column else None
    rows: dict[str, list[str]] = {}
    for row, text in enumerate(texts):
        rows.setdefault(owners.names[owners.codes[row]] if owners else "", []).extend(filter(None, [_tidy(text)]))
    return ((name, "\n".join(rows[name])) for name in sorted(rows, key=natural))


def windows(name: str, text: str, length: int) -> Block:
    """Every byte is a label once. The text follows a line break, and the last window is padded."""
    tokens = np.frombuffer(b"\n" + text.encode(errors="replace"), np.uint8).astype(np.int64)
    padding = (0, -(len(tokens) - 1) % length)
    inputs, labels = np.pad(tokens[:-1], padding), np.pad(tokens[1:], padding, constant_values=PADDING)
    return Block(f"the text of {name!r}", inputs.reshape(-1, length), labels.reshape(-1, length), name)


def ending(name: str, text: str, length: int) -> Block:
    tokens = np.frombuffer(text.encode(errors="replace").rjust(length, b"\n")[-length:], np.uint8)
    return Block(f"the text of {name!r}", tokens[None].astype(np.int64), None, name)
