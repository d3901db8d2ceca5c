"""A file as named columns of cells: CSV and its kin, xlsx or Parquet."""

from __future__ import annotations

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedplat.core.errors import InputError, printable, suggest, unreadable
from fedplat.core.names import folded
from fedplat.data.tables.records import HEAD_ROWS, Record, text_records, workbook_records

log = logging.getLogger("fedplat")
SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".parquet", ".pq", ".xlsx")
MOST_COLUMNS = 50_000
_MOST_BYTES = 2**34
_BLOCK_CELLS = 200_000


@dataclass(frozen=True)
class ReadOptions:
    """What is known of a file before it is read."""

    #: Names by which the header is told from a title.
    wanted: Sequence[str]
    #: For a file that may have no header, its columns' names; empty to number them from 1.
    columns: Sequence[str] | None = None
    #: One of `columns` that the file may lack.
    optional: str | None = None
    sheet: str | None = None
    separator: str | None = None
    #: None for a file that has no such setting, and is UTF-8.
    encoding: str | None = None
    decimal: str | None = None

    def header_in(self, head: list[Record]) -> tuple[tuple[int, int], int]:
        """How like a header the likeliest row is, and its place. A match of 0 means that there is none."""
        wanted = set(map(folded, self.wanted if self.columns is None else self.columns))
        scores = [(len(wanted & set(map(folded, cells))), len(_filled(cells))) for _, cells in head] or [(0, 0)]
        matches, width = max(scores)
        # Where there may be no header, one cell that looks like a name proves little.
        is_found = matches and (self.columns is None or 2 * matches > len(wanted))
        return (matches, width) if is_found else (0, 0), scores.index((matches, width))

    def fit(self, head: list[Record]) -> tuple[int, ...]:
        width, rows = (Counter(len(cells) for _, cells in head).most_common(1) or [(0, 0)])[0]
        is_even = width > 1 and 2 * rows > len(head)
        return *self.header_in(head)[0], is_even and width == len(self.columns or ()), is_even, bool(head)


def _filled(cells: list[str]) -> list[str]:
    """Without the blank ones at its end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]


@dataclass
class Sheet:
    path: Path
    names: list[str]
    #: Text with no outer spaces, or from Parquet also float64. An empty cell may be null.
    columns: list[Any]
    lines: NDArray[np.int64]
    #: None for a file that has real numbers.
    separator: str | None = None
    #: How it was read, for people.
    how: str = ""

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

    def strings(self, column: int) -> list[str]:
        return [text or "" for text in pc.cast(self.columns[column], pa.string()).to_pylist()]


def read_sheet(path: Path, form: ReadOptions) -> Sheet:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is larger than 16 GiB, which is the most. Give each client its own file.")
        if magic in (b"\xd0\xcf\x11\xe0", b"\x1f\x8b\x08\x00", b"\x1f\x8b\x08\x08"):
            raise InputError(f"{path} is compressed, encrypted or an old .xls workbook. Save it as .csv or .xlsx.")
        if magic == b"PAR1":
            return _parquet(path)
        if magic == b"PK\x03\x04":
            with workbook_records(path, form.fit, form.sheet, form.decimal or ".") as records:
                return _sheet(path, records, form, None)
        with text_records(path, form.fit, form.separator, form.encoding) as (records, separator):
            return _sheet(path, records, form, separator)
    except OSError as error:
        raise unreadable(path, error) from error


def _names(path: Path, head: list[Record], form: ReadOptions, is_ragged: bool) -> tuple[list[str], int]:
    """The columns' names, and how many of the first records are not data."""
    (matches, _), place = form.header_in(head)
    if matches:
        names = [cell.replace("\ufeff", "").strip() for cell in _filled(head[place][1])]
        # NumPy and others write the header as a comment.
        if folded(bare := re.sub(r"^[#% ]+(\w+: *)?", "", names[0])) in map(folded, form.columns or form.wanted):
            names[0] = bare
        return names, place + 1
    if not head:
        raise InputError(f"{path} is empty.")
    if form.columns is None:
        line, cells = max(head[:10], key=lambda record: len(_filled(record[1])))
        known = [printable(cell, 40) for cell in _filled(cells)[:30]]
        raise InputError(
            f"{path} has no header with {form.wanted[0]!r} in its first {HEAD_ROWS} rows. Line {line} may be one. "
            f"{suggest(form.wanted[0], known)} If it has no header, list its names in data.columns."
        )
    skipped = _lines_above(head)
    width = max(len(_filled(cells)) for _, cells in head[skipped:])
    names = list(form.columns) or [str(number + 1) for number in range(width)]
    is_short = (width if is_ragged else len(head[-1][1])) == len(names) - 1
    return [name for name in names if not (is_short and folded(name) == folded(form.optional or ""))], skipped


def _lines_above(head: list[Record]) -> int:
    """In a table with no header, how many of the first records are comments or a title."""
    width = Counter(len(cells) for _, cells in head[len(head) // 2 :]).most_common(1)[0][0]
    for place, (_, cells) in enumerate(head):
        text = (cells[0] if len(cells) == width else "|".join(cells)).strip()
        # A row of the table's own width may be data, whose first cell is such as #1 or #N/A.
        is_comment = re.match(r"[#%|]+\s|//" if len(cells) == width else r"[#%|;]|//|--", text)
        is_title = (
            len(_filled(cells)) == 1 < width and (len(cells) == 1 or " " in text) and re.search(r"[^\W\d_]", text)
        )
        is_phrase = len(cells) < width and " " in cells[0].strip() and all(re.search(r"[^\W\d_]", c) for c in cells)
        if not (is_comment or is_title or is_phrase):
            return place
    return 0


def _sheet(path: Path, records: Iterator[Record], form: ReadOptions, separator: str | None) -> Sheet:
    head = list(itertools.islice(records, HEAD_ROWS))
    names, skipped = _names(path, head, form, is_ragged=separator is None)
    if (width := len(names)) > MOST_COLUMNS:
        raise InputError(f"{path} has {width:,} columns, and the most is {MOST_COLUMNS:,}.")

    def fitted(line: int, cells: list[str]) -> list[str]:
        if len(_filled(cells)) > width or (separator and len(cells) < width):
            count = len(_filled(cells)) if len(cells) > width else len(cells)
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
    header = "no header"
    if form.header_in(head)[0][0]:
        header = f"header in {'line' if separator else 'row'} {head[skipped - 1][0]}"
    elif skipped:
        log.warning(
            "%s: the table begins in line %d, and what is above is taken for a comment.", path, head[skipped][0]
        )
    how = f"separator {separator!r}, {header}" if separator else f"workbook, {header}"
    return Sheet(path, names, [pa.chunked_array(c, pa.string()) for c in chunks], np.concatenate(lines), separator, how)


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if (cells := file.metadata.num_rows * file.metadata.num_columns) > _MOST_BYTES // 8:
                raise InputError(f"{path} has {cells:,} cells, and the most is 2^31. Give each client its own file.")
            # pandas keeps a frame's row numbers under such a name.
            table = file.read([name for name in file.schema_arrow.names if not name.startswith("__index_level_")])
    except pa.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {printable(str(error))}") from error
    return Sheet(path, table.column_names, table.columns, np.arange(1, len(table) + 1), how="Parquet")
