"""The data kind `text`: texts to classify, or windows of text in which to predict each next token."""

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
from fedplat.data.federated import PartitionedData, Samples
from fedplat.data.file_sources import Arrays
from fedplat.data.folders import client_names, files_in
from fedplat.data.memmap import Array
from fedplat.data.pools import prepare_samples
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.tables.settings import Name, SheetSettings
from fedplat.data.tokenizers import BYTES, ModelTokenizer

if TYPE_CHECKING:
    from fedplat.data.tables.read import Sheet

log = logging.getLogger("fedplat")
#: At the level DEBUG, how each file was read.
details = logging.getLogger("fedplat.reading")
#: Pairs of a name, and the texts that go by it.
Texts = Iterator[tuple[str, list[str]]]
_SPEAKER = re.compile(r"(?:\A\s*|\n[ \t]*\n\s*)([^\n:]{1,80}):[ \t]*(?=\n|\Z)")


class Text(Arrays, SheetSettings):
    """Texts to classify, or text in which to predict each next token: a table, a file for each client, or a play."""

    kind: str = "text"
    length: int = Field(80, ge=2, le=10**5, description="tokens in a sample: bytes, or those of a pretrained model")
    speakers: bool = Field(False, description="the file is a play, and each speaker is a client")
    text_column: Name | None = Field(None, description="the file is a table, with the text in this column")
    label: Name | None = Field(None, description="that table's column to predict; none: predict each next token")
    client_column: Name | None = Field(None, description="that table's column that names each row's client")

    @model_validator(mode="after")
    def _one_form(self) -> Text:
        has_columns = self.client_column or self.label is not None
        if (has_columns and not self.text_column) or (self.speakers and self.text_column):
            raise bad_key("text_column", "a table needs it, and a play with speakers does not take it.")
        if self.label is None and self.classes:
            raise bad_key("label", "data.classes needs it. Name the column that holds each text's class.")
        others = [folded(str(name)) for name in (self.text_column, self.client_column) if name]
        if self.label is not None and folded(str(self.label)) in others:
            raise bad_key("label", f"{self.label!r} also holds the texts or the clients. Give each column one role.")
        return self

    def load(self, seed: int, options: LoadOptions = LoadOptions()) -> PartitionedData:
        data = super().load(seed, options)
        _check_classes(data.preprocessing)
        return data

    def blocks(self, path: Path, options: LoadOptions, *, is_test: bool = False) -> Iterator[Block]:
        if options.tokenizer and options.tokenizer.length not in (None, self.length):
            raise InputError("model.length: it is for texts that are passed from Python. For files, set data.length.")
        if self.label is not None:
            return self._labelled(path, options, is_test)
        if options.task not in ("auto", "next-token"):
            raise InputError(f"data.label: the task is {options.task}, so name the column of the table to predict.")
        tokenizer = options.tokenizer or BYTES
        return (
            Block(f"the text of {name!r}", *tokenizer.windows(texts, self.length), name, classes=tokenizer.names)
            for name, texts in self._by_client(path, is_test)
        )

    def new_samples(
        self, path: Path, known: Preprocessing, labelled: bool, is_test: bool, options: LoadOptions = LoadOptions()
    ) -> tuple[Samples, list[str]]:
        """With no labels, a sample is a text to classify, or else the end of one for the model to go on from."""
        if labelled:
            return super().new_samples(path, known, labelled, is_test, options)
        found = list(self._by_row(path) if self._is_table(path) else self._by_file(path, None))
        texts, tokenizer = [text for _, (text,) in found], options.tokenizer or BYTES
        if self.label is None:
            inputs = np.array([tokenizer.ending(text, self.length) for text in texts], np.int64)
        else:
            inputs = _of_model(options).rows(str(path), texts, self.length)
        return prepare_samples([Block(str(path), inputs, None)], known, False), [name for name, _ in found]

    def without_clients(self, test: Path | None, options: LoadOptions) -> tuple[Preprocessing, Samples | None]:
        form = Preprocessing(input_shape=[self.length], input_type="int64")
        if self.label is None:
            stated = {"task": "next-token", "classes": list((options.tokenizer or BYTES).names)}
        elif options.task == "regression":
            stated = {"task": "regression"}
        elif self.classes:
            stated = {"classes": list(self.classes)}
        elif test is None:
            raise InputError(
                f"data.classes: the server cannot read {self.path or 'any data'}, so it does not know the classes. "
                "List them here, or give it --test-data with some texts of every class."
            )
        else:
            known, samples = super().without_clients(test, options)
            _check_classes(known)
            return known, samples
        known = form.model_copy(update=stated)
        return known, self.new_samples(test, known, True, True, options)[0] if test else None

    def _is_table(self, path: Path) -> bool:
        return bool(self.text_column) and path.suffix.lower() != ".txt" and path.is_file()

    def _read(self, path: Path) -> str:
        return _tidy(read_text(path, self.encoding_of(path), "Give each client its own file."))

    def _by_client(self, path: Path, is_test: bool) -> Texts:
        if self._is_table(path):
            return self._by_client_column(path, is_test)
        if self.speakers and path.is_file():
            play = self._read(path)
            if str(path) == self.path or _SPEAKER.search(play):
                return _by_speaker(path, play)
        return ((name * path.is_dir(), text) for name, text in self._by_file(path, None if is_test else self.test_path))

    def _by_file(self, path: Path, but: str | None) -> Texts:
        files = files_in(path, (".txt", ".md"), [but])
        return zip(client_names(files), ([self._read(file)] for file in files), strict=True)

    def _sheet(self, path: Path, labelled: bool) -> Sheet:
        from fedplat.data.tables.rows import open_sheet

        wanted = [str(name) for name in (self.text_column, self.label, self.client_column) if name is not None]
        sheet = open_sheet(path, self, wanted, None if labelled or self.label is None else str(self.label))
        details.debug("%s: %s rows; %s", path, f"{len(sheet.lines):,}", sheet.description)
        return sheet

    def _texts(self, sheet: Sheet) -> list[str]:
        return list(map(_tidy, sheet.strings(sheet.find(str(self.text_column), "data.text_column"))))

    def _owners(self, sheet: Sheet, is_test: bool) -> Array | None:
        """Each row's client. Only the experiment's own file must name them."""
        from fedplat.data.tables.cells import Cells

        is_optional = is_test or str(sheet.path) != self.path
        if not self.client_column or (is_optional and sheet.place(str(self.client_column)) is None):
            return None
        owners = Cells(sheet, None).clients(sheet.find(str(self.client_column), "data.client_column"))
        return np.array(owners.names, str)[owners.codes]

    def _by_row(self, path: Path) -> Texts:
        sheet = self._sheet(path, labelled=False)
        return ((f"{path.name}:{line}", [text]) for line, text in zip(sheet.lines, self._texts(sheet), strict=True))

    def _by_client_column(self, path: Path, is_test: bool) -> Texts:
        sheet, rows = self._sheet(path, labelled=False), dict[str, list[str]]()
        texts, owners = self._texts(sheet), self._owners(sheet, is_test)
        for row, text in enumerate(texts):
            rows.setdefault("" if owners is None else str(owners[row]), []).append(text)
        return ((name, rows[name]) for name in sorted(rows, key=natural))

    def _labelled(self, path: Path, options: LoadOptions, is_test: bool) -> Iterator[Block]:
        """One table, or a folder with a table for each client."""
        from fedplat.data.tables.cells import Cells, Words, warn_of_lookalikes
        from fedplat.data.tables.read import SUFFIXES
        from fedplat.data.tables.rows import find_labels, read_labels

        tokenizer, files = _of_model(options), files_in(path, SUFFIXES, () if is_test else [self.test_path])
        for file, name in zip(files, client_names(files), strict=True):
            place = find_labels(sheet := self._sheet(file, labelled=True), str(self.label), self)
            (cells := Cells(sheet, self.missing)).choose_decimal([place] * (options.task == "regression"), self.decimal)
            if isinstance(labels := read_labels(cells, place, self, options.task, None), Words):
                warn_of_lookalikes(f"the labels of {file}", labels.names)
                labels = np.array(labels.names, str)[labels.codes]
            texts, owners = self._texts(sheet), None if is_test else self._owners(sheet, is_test)
            if path.is_dir() and owners is not None and len(set(owners)) > 1:
                raise InputError(f"{file} has the rows of several clients, but in a folder each file is one client.")
            if "" in texts:
                where = f"{file}, line {sheet.lines[texts.index('')]}"
                log.warning("%s: the text is empty. Rows like that: %s.", where, f"{texts.count(''):,}")
            owner = name if path.is_dir() else "" if owners is None else owners
            inputs = tokenizer.rows(str(file), texts, self.length)
            yield Block(str(file), inputs, labels, owner, classes=list(self.classes or ()) or None)


def _of_model(options: LoadOptions) -> ModelTokenizer:
    if options.tokenizer is None:
        raise InputError(
            "model.kind: texts with a data.label need a pretrained model, whose tokenizer reads them. Name one, such "
            "as 'hf:sentence-transformers/all-MiniLM-L6-v2'."
        )
    if options.task == "next-token":
        raise InputError("data.label: the task is next-token, in which a text is its own label. Leave it out.")
    return options.tokenizer


def _check_classes(known: Preprocessing) -> None:
    if known.task == "classification" and len(known.classes) < 2:
        raise InputError(
            f"data.label: only the class {known.classes[0]!r} is known, so there is nothing to learn. If there are "
            "others, list them all in data.classes."
        )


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
    return ((name, ["\n".join(own).strip()]) for name, own in (speeches[key] for key in sorted(speeches, key=natural)))
