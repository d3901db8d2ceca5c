"""The rows of a text table or a workbook, each with its line's number, as the text that its cells hold."""

from __future__ import annotations

import csv
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedplat.core.errors import InputError, describe
from fedplat.core.text import text_lines

Record = tuple[int, list[str]]
#: Given a way of reading's first records, how well it fits. Higher is better.
Fit = Callable[[list[Record]], tuple[int, ...]]
#: The header is looked for among this many rows.
HEAD_ROWS = 100
#: Of two that fit alike, the earlier is the less likely to be there by chance.
_SEPARATORS = ("\t", ";", "|", ",")
#: Unlike a cell such as #1 or #N/A.
_COMMENT = re.compile(r"\s*(#+(\s|$|\w+[=:])|%+\s|//)")
_MOST_LINE = 2**24
_MOST_WORKBOOK_BYTES = 2**32


def _lines(path: Path, encoding: str | None) -> Generator[str]:
    for number, line in enumerate(text_lines(path, encoding, _MOST_LINE), 1):
        if len(line) == _MOST_LINE:
            raise InputError(f"{path}, line {number}: it is longer than 16 million letters.")
        yield line


def _split(path: Path, lines: Iterable[str], separator: str, skipped: int) -> Iterator[Record]:
    # Strict reading notices a quote that is never closed, but would also refuse a space after one that is.
    spaced = re.compile(rf'" +(?={re.escape(separator)}|\r?$)')
    tidied = (spaced.sub('"', line) if '" ' in line else line for line in lines)
    reader, line = csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if "".join(cells).strip().strip("\x1a"):
                yield line + skipped, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line + skipped}: its quotes do not pair up ({error}).") from None


def _head(records: Iterator[Record]) -> list[Record]:
    """As many of the first records as can be read."""
    head: list[Record] = []
    with suppress(InputError):
        head.extend(itertools.islice(records, HEAD_ROWS))
    return head


def _without_comments(path: Path, lines: list[str], fit: Fit, separators: Iterable[str]) -> list[str]:
    """With the comments at the top blanked, so that their quotes and commas are not parsed. A header may be one."""
    top = list(itertools.takewhile(lambda line: _COMMENT.match(line) or not line.strip(), lines))
    if len(top) == len(lines):
        return lines
    kept = (line if any(fit(_head(_split(path, [line], own, 0)))[0] for own in separators) else "\n" for line in top)
    return [*kept, *lines[len(top) :]]


@contextmanager
def text_records(
    path: Path, fit: Fit, separator: str | None, encoding: str | None
) -> Iterator[tuple[Iterator[Record], str]]:
    """The records, and the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_LINE))
    with closing(_lines(path, encoding)) as lines:
        first = list(itertools.islice(lines, 5 * HEAD_ROWS))
        stated = re.fullmatch(r'\ufeff?"?sep=([^"\r\n])"?[;,\t ]*[\r\n]*', first[0], re.I) if first else None
        first = first[bool(stated) :]
        options = [separator] if separator else [stated[1]] if stated else _SEPARATORS
        first = _without_comments(path, first, fit, options)
        best = max(options, key=lambda option: fit(_head(_split(path, first, option, 0))))
        yield _split(path, itertools.chain(first, lines), best, int(bool(stated))), best


def _text(value: object, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return "" if value is None else str(value)


@contextmanager
def workbook_records(path: Path, fit: Fit, name: str | None, decimal: str) -> Iterator[Iterator[Record]]:
    """Its numbers are written with the `decimal` mark that its texts have."""
    import openpyxl

    def records(title: str) -> Iterator[Record]:
        pages = [book[title] for book in books]
        for page in pages:
            # Some programs state a wrong size, past which rows would be lost.
            page.reset_dimensions()
        for line, (values, cells) in enumerate(zip(*(p.iter_rows(min_row=1) for p in pages), strict=True), 1):
            for value, cell in zip(values, cells, strict=True):
                if value.value is None and cell.data_type == "f" and value.data_type != "str":
                    raise InputError(
                        f"{path}, cell {cell.coordinate}: its formula has no value. Save it from a spreadsheet."
                    )
            if "".join(texts := [_text(value.value, decimal) for value in values]).strip():
                yield line, texts

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_WORKBOOK_BYTES:
                raise InputError(f"{path} unpacks to more than 4 GiB, which is the most. Save it as CSV.")
        load = partial(openpyxl.load_workbook, read_only=True)
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as one,
            path.open("rb") as other,
            closing(load(one, data_only=True)) as valued,
            closing(load(other)) as written,
        ):
            books: list[Any] = [valued, written]
            yield records(_sheet(path, {p.title: fit(_head(records(p.title))) for p in valued.worksheets}, name))
    except (InputError, OSError):
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as an .xlsx workbook: {describe(error)}") from error


def _sheet(path: Path, fits: dict[str, tuple[int, ...]], name: str | None) -> str:
    best = max(fits.values())
    chosen = [title for title, own in fits.items() if (title == name if name else own[0] == best[0] and any(own))]
    if len(chosen) == 1 or (not name and not chosen):
        return (chosen or list(fits))[0]
    problem = f"has no sheet {name!r}" if name else "has several sheets that could be the table"
    raise InputError(f"{path} {problem}. Set data.sheet to one of: {', '.join(chosen or fits)}.")
