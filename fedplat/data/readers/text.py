"""The data kind `text`: windows of UTF-8 bytes, so there is no vocabulary to agree on, and no letter is unknown."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field, model_validator

from fedplat.core.errors import InputError
from fedplat.core.names import folded, natural
from fedplat.core.settings import bad_key
from fedplat.core.text import read_text
from fedplat.data.blocks import Block
from fedplat.data.federated import Samples
from fedplat.data.file_sources import Arrays, TextFiles
from fedplat.data.folders import client_names, files_in
from fedplat.data.pools import prepare_samples
from fedplat.data.preprocessing import PADDING, LoadOptions, Preprocessing

if TYPE_CHECKING:
    from fedplat.data.tables.read import Sheet

log = logging.getLogger("fedplat")
#: Pairs of a name and a text.
Texts = Iterator[tuple[str, str]]
#: Each byte's name: its letter, or its value if it is a part of one.
TOKENS = tuple(chr(byte) if byte < 128 else f"<{byte:02X}>" for byte in range(256))
_SPEAKER = re.compile(r"(?:\A\s*|\n[ \t]*\n\s*)([^\n:]{1,80}):[ \t]*(?=\n|\Z)")


class Text(Arrays, TextFiles):
    """Text, to predict each next character: a folder with a file for each client, a table, or a play."""

    kind: str = "text"
    length: int = Field(80, ge=2, le=10**5, description="characters in a sample")
    speakers: bool = Field(False, description="the file is a play, and each speaker is a client")
    text_column: str | None = Field(None, description="the file is a table, with the text in this column")
    client_column: str | None = Field(None, description="that table's column that names each row's client")

    @model_validator(mode="after")
    def _one_form(self) -> Text:
        if (self.client_column and not self.text_column) or (self.speakers and self.text_column):
            raise bad_key("text_column", "a table needs it, and a play with speakers does not take it.")
        return self

    def blocks(self, path: Path, *, is_test: bool = False) -> Iterator[Block]:
        return (_windows(name, text, self.length) for name, text in self._by_client(path, is_test))

    def new_samples(self, path: Path, known: Preprocessing, labelled: bool, is_test: bool) -> tuple[Samples, list[str]]:
        """With no labels, a sample is the end of a text, for the model to go on from."""
        if labelled:
            return super().new_samples(path, known, labelled, is_test)
        prompts = self._by_row(path) if self._is_table(path) else self._by_file(path, None)
        ends = [_ending(name, prompt, self.length) for name, prompt in prompts]
        return prepare_samples(ends, known, False), [str(block.owner) for block in ends]

    def without_clients(self, test: Path | None, options: LoadOptions) -> tuple[Preprocessing, Samples | None]:
        known = Preprocessing(task="next-token", input_shape=[self.length], input_type="int64", classes=list(TOKENS))
        return known, self.new_samples(test, known, True, True)[0] if test else None

    def _is_table(self, path: Path) -> bool:
        return bool(self.text_column) and path.suffix.lower() != ".txt" and path.is_file()

    def _read(self, path: Path) -> str:
        return _tidy(read_text(path, self.encoding_of(path), "Give each client its own file."))

    def _by_client(self, path: Path, is_test: bool) -> Texts:
        if self._is_table(path):
            return self._by_client_column(path, is_optional=is_test or str(path) != self.path)
        if self.speakers and path.is_file():
            play = self._read(path)
            if str(path) == self.path or _SPEAKER.search(play):
                return _by_speaker(path, play)
        return ((name * path.is_dir(), text) for name, text in self._by_file(path, None if is_test else self.test_path))

    def _by_file(self, path: Path, but: str | None) -> Texts:
        files = files_in(path, (".txt", ".md"), [but])
        return zip(client_names(files), map(self._read, files), strict=True)

    def _read_table(self, path: Path, *other_columns: str) -> tuple[Sheet, list[str]]:
        from fedplat.data.tables.read import ReadOptions, read_sheet

        column = str(self.text_column)
        sheet = read_sheet(path, ReadOptions([column, *other_columns], encoding=self.encoding_of(path)))
        return sheet, list(map(_tidy, sheet.strings(sheet.find(column, "data.text_column"))))

    def _by_row(self, path: Path) -> Texts:
        sheet, texts = self._read_table(path)
        return zip((f"{path.name}:{line}" for line in sheet.lines.tolist()), texts, strict=True)

    def _by_client_column(self, path: Path, is_optional: bool) -> Texts:
        """Each client's rows of a table, as lines of one text."""
        from fedplat.data.tables.cells import Cells

        sheet, texts = self._read_table(path, *filter(None, [self.client_column]))
        owners = None
        if self.client_column and not (is_optional and sheet.place(self.client_column) is None):
            owners = Cells(sheet, None).clients(sheet.find(self.client_column, "data.client_column"))
        rows: dict[str, list[str]] = {}
        for row, text in enumerate(texts):
            rows.setdefault(owners.names[owners.codes[row]] if owners else "", []).append(text)
        return ((name, "\n".join(filter(None, rows[name]))) for name in sorted(rows, key=natural))


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _by_speaker(path: Path, play: str) -> Texts:
    """A speech begins, after a blank line, with a line of its speaker's name and a colon."""
    before, *pieces = _SPEAKER.split(play)
    if not pieces:
        raise InputError(f"{path} has no speech. One begins after a blank line, with a line such as 'ROMEO:'.")
    if before.strip():
        log.warning("%s: the %s letters before the first speaker are not read.", path, f"{len(before):,}")
    speeches: dict[str, tuple[str, list[str]]] = {}
    for name, speech in zip(pieces[::2], pieces[1::2], strict=True):
        speeches.setdefault(folded(name), (name.strip(), []))[1].append(speech.strip())
    return ((name, "\n".join(own).strip()) for name, own in (speeches[key] for key in sorted(speeches, key=natural)))


def _windows(name: str, text: str, length: int) -> Block:
    """Every byte is a label once. The text follows a line break, and the last window is padded."""
    tokens = np.frombuffer(b"\n" + text.encode(errors="replace"), np.uint8).astype(np.int64)
    padding = (0, -(len(tokens) - 1) % length)
    inputs, labels = np.pad(tokens[:-1], padding), np.pad(tokens[1:], padding, constant_values=PADDING)
    return Block(f"the text of {name!r}", inputs.reshape(-1, length), labels.reshape(-1, length), name, classes=TOKENS)


def _ending(name: str, text: str, length: int) -> Block:
    tokens = np.frombuffer(text.encode(errors="replace").rjust(length, b"\n")[-length:], np.uint8)
    return Block(f"the text of {name!r}", tokens[None].astype(np.int64), None, name)
