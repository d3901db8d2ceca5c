"""Reads a file as named columns of cells: CSV with any separator, xlsx or Parquet."""

from __future__ import annotations

import csv
import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedplat.core.errors import InputError, describe, printable, suggest, unreadable
from fedplat.core.names import folded
from fedplat.core.text import text_lines
from fedplat.data.tables.header import COMMENT, HEAD_ROWS, ExpectedHeader, Fit, Record, filled

log = logging.getLogger("fedplat")
SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".parquet", ".pq", ".xlsx")
#: Of two that fit alike, the earlier is the less likely to be there by chance.
_SEPARATORS = ("\t", ";", "|", ",")
_MOST_COLUMNS = 50_000
_MOST_LINE = 2**24
_MOST_BYTES = 2**34
_MOST_WORKBOOK_BYTES = 2**32
_BLOCK_CELLS = 200_000


class FileFormat(Enum):
    TEXT = auto()
    WORKBOOK = auto()
    PARQUET = auto()


@dataclass(frozen=True)
class ReadOptions(ExpectedHeader):
    """What is known of a file before it is read."""

    sheet: str | None = None
    separator: str | None = None
    #: None for a file that has no such setting, and is UTF-8.
    encoding: str | None = None
    decimal: str | None = None


@dataclass
class Sheet:
    path: Path
    names: list[str]
    #: Text with no outer spaces, or from Parquet any type. An empty cell may be null.
    columns: list[Any]
    lines: NDArray[np.int64]
    format: FileFormat
    #: How it was read, for people.
    description: str
    separator: str | None = None

    def where(self, row: int, column: int) -> str:
        unit = "line" if self.separator else "row"
        return f"{self.path}, {unit} {self.lines[row]}, column {printable(self.names[column], 60)!r}"

    def place(self, name: str) -> int | None:
        places = [place for place, own in enumerate(self.names) if folded(own) == folded(name)]
        if len(places) > 1:
            raise InputError(f"{self.path}: columns {places[0] + 1} and {places[1] + 1} are both named {name!r}.")
        return places[0] if places else None

    def find(self, name: str, key: str) -> int:
        if (place := self.place(name)) is None:
            known = [printable(own, 40) for own in self.names[:30]]
            raise InputError(f"{self.path} has no column {name!r}, which {key} names. {suggest(name, known)}")
        return place

    def refuse_sums(self, column: int) -> None:
        """For a table with a row for each device, whose `column` names it. Spreadsheets often end in a row of sums."""
        if len(self.lines) > 1 and pa.types.is_string(self.columns[column].type):
            for name in pc.unique(self.columns[column][1:]).drop_null().to_pylist():
                if folded(name).rstrip(":") in ("total", "totals", "grand total", "sum"):
                    raise InputError(
                        f"{self.path}, line {self.lines[self.strings(column).index(name, 1)]}: {name!r} looks like the "
                        "sum of the rows above. Delete it, or rename it if it is a device."
                    )

    def strings(self, column: int) -> list[str]:
        return [text or "" for text in pc.cast(self.columns[column], pa.string()).to_pylist()]


def read_sheet(path: Path, options: ReadOptions) -> Sheet:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 16 GiB, which is the most. Give each client its own file.")
        if magic in (b"\xd0\xcf\x11\xe0", b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08"):
            raise InputError(f"{path} is compressed, encrypted or an old .xls workbook. Save it as .csv or .xlsx.")
        if magic == b"PAR1":
            return _read_parquet(path)
        return _read_workbook(path, options) if magic == b"PK\x03\x04" else _read_text(path, options)
    except OSError as error:
        raise unreadable(path, error) from error


def _fit(records: Iterator[Record], options: ReadOptions) -> Fit:
    """Of as many of the first records as can be read."""
    head: list[Record] = []
    with suppress(InputError):
        head.extend(itertools.islice(records, HEAD_ROWS))
    return options.fit(head)


def _read_text(path: Path, options: ReadOptions) -> Sheet:
    """The separator is the one that shows the header. csv.Sniffer fails under a title, and splits decimal commas."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_LINE))
    with closing(text_lines(path, options.encoding, _MOST_LINE)) as lines:
        first = list(itertools.islice(lines, 5 * HEAD_ROWS))
        separators = [options.separator] if options.separator else list(_SEPARATORS)
        if first and (stated := re.fullmatch(r'\ufeff?"?sep=([^"\r\n])"?[;,\t ]*[\r\n]*', first[0], re.I)):
            first[0] = "\n"
            separators = [options.separator or stated[1]]
        _blank_comments(path, first, separators, options)
        best = max(separators, key=lambda separator: _fit(_split(path, first, separator), options))
        return _to_columns(path, _split(path, itertools.chain(first, lines), best), options, best)


def _blank_comments(path: Path, lines: list[str], separators: list[str], options: ReadOptions) -> None:
    """Those at the top, so that their quotes are not parsed. A comment may be the header, and a bar a separator."""
    is_text = (line.strip() and (not COMMENT.match(line) or line.lstrip().startswith("|")) for line in lines)
    for place in range(next((place for place, found in enumerate(is_text) if found), 0)):
        if not any(_fit(_split(path, [lines[place]], own), options).names_found for own in separators):
            lines[place] = "\n"


def _split(path: Path, lines: Iterable[str], separator: str) -> Iterator[Record]:
    # Strict reading notices a quote that is never closed, but would also refuse a space after one that is.
    spaced = re.compile(rf'" +(?={re.escape(separator)}|\r?$)')
    tidied = (spaced.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip().strip("\x1a"):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: its quotes do not pair up ({error}).") from None


def _read_workbook(path: Path, options: ReadOptions) -> Sheet:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_WORKBOOK_BYTES:
                raise InputError(f"{path} unpacks to more than 4 GiB, which is the most. Save it as CSV.")
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as one,
            path.open("rb") as other,
            closing(openpyxl.load_workbook(one, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(other, read_only=True)) as formulas,
        ):

            def records(title: str) -> Iterator[Record]:
                return _worksheet_records(path, values[title], formulas[title], options.decimal or ".")

            fits = {page.title: _fit(records(page.title), options) for page in values.worksheets}
            return _to_columns(path, records(_choose_sheet(path, fits, options.sheet)), options, None)
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as an .xlsx workbook: {describe(error)}") from error


def _worksheet_records(path: Path, values: Any, formulas: Any, decimal: str) -> Iterator[Record]:
    """Numbers are written with the `decimal` mark that the workbook's texts have."""
    # Some programs state a wrong size, past which rows would be lost.
    values.reset_dimensions()
    formulas.reset_dimensions()
    for line, rows in enumerate(zip(values.iter_rows(min_row=1), formulas.iter_rows(min_row=1), strict=True), 1):
        texts = []
        for cell, formula in zip(*rows, strict=True):
            if cell.value is None and formula.data_type == "f" and cell.data_type != "str":
                raise InputError(
                    f"{path}, cell {formula.coordinate}: its formula has no value. Save it from a spreadsheet."
                )
            text = "" if cell.value is None else str(cell.value)
            texts.append(text.removesuffix(".0").replace(".", decimal) if isinstance(cell.value, float) else text)
        if "".join(texts).strip():
            yield line, texts


def _choose_sheet(path: Path, fits: dict[str, Fit], name: str | None) -> str:
    most = max(fits.values()).names_found
    chosen = [
        title for title, fit in fits.items() if (title == name if name else fit.names_found == most and fit.has_rows)
    ]
    if len(chosen) == 1 or (not name and not chosen):
        return (chosen or list(fits))[0]
    problem = f"has no sheet {name!r}" if name else "has several sheets that could be the table"
    raise InputError(f"{path} {problem}. Set data.sheet to one of: {', '.join(chosen or fits)}.")


def _to_columns(path: Path, records: Iterator[Record], options: ReadOptions, separator: str | None) -> Sheet:
    """With no `separator` the records are a workbook's, which end at their last value."""
    head = list(itertools.islice(records, HEAD_ROWS))
    names, skipped, has_header = options.find(path, head, is_ragged=separator is None)
    if (width := len(names)) > _MOST_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the most is {_MOST_COLUMNS:,}.")

    def fitted(line: int, cells: list[str]) -> list[str]:
        if len(filled(cells)) > width or (separator and len(cells) < width):
            count = len(filled(cells)) if len(cells) > width else len(cells)
            cells_text = "1 cell" if count == 1 else f"{count} cells"
            hint = " Quote a cell that holds the separator." if separator and count > width else ""
            raise InputError(f"{path}, line {line}: it has {cells_text}, and the table {width} columns.{hint}")
        return cells[:width] + [""] * (width - len(cells))

    chunks: list[list[Any]] = [[] for _ in names]
    lines, rows = [np.empty(0, np.int64)], itertools.chain(head[skipped:], records)
    while block := list(itertools.islice(rows, max(1, _BLOCK_CELLS // width))):
        cells = (own if len(own) == width else fitted(line, own) for line, own in block)
        for chunk, column in zip(chunks, zip(*cells, strict=True), strict=True):
            chunk.append(pc.utf8_trim_whitespace(pa.array(column, pa.string())))
        lines.append(np.fromiter((line for line, _ in block), np.int64, len(block)))
    if skipped and not has_header:
        log.warning(
            "%s: the table begins in line %d, and what is above is taken for a comment.", path, head[skipped][0]
        )
    header = f"header in {'line' if separator else 'row'} {head[skipped - 1][0]}" if has_header else "no header"
    kind, title = (FileFormat.TEXT, f"separator {separator!r}") if separator else (FileFormat.WORKBOOK, "workbook")
    columns = [pa.chunked_array(chunk, pa.string()) for chunk in chunks]
    return Sheet(path, names, columns, np.concatenate(lines), kind, f"{title}, {header}", separator)


def _read_parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if (cells := file.metadata.num_rows * file.metadata.num_columns) > _MOST_BYTES // 8:
                raise InputError(f"{path} has {cells:,} cells, and the most is 2^31. Give each client its own file.")
            # pandas keeps a frame's row numbers under such a name.
            table = file.read([name for name in file.schema_arrow.names if not name.startswith("__index_level_")])
    except pa.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {printable(str(error))}") from error
    return Sheet(path, table.column_names, table.columns, np.arange(1, len(table) + 1), FileFormat.PARQUET, "Parquet")
