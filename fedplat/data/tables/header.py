"""Finds where a table begins: at its header, or with no header below any title or comments."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedplat.core.errors import InputError, printable, suggest
from fedplat.core.names import folded

#: A row of a file: its line's number, and the text of its cells.
Record = tuple[int, list[str]]
#: The header is looked for among this many first records, which are called the head.
HEAD_ROWS = 100
#: Unlike a cell such as #1 or #N/A.
COMMENT = re.compile(r"\s*(#+(\s|$|\w+[=:])|[%|]+\s|//)")
_LETTER = re.compile(r"[^\W\d_]")


class Fit(NamedTuple):
    """How like a table a head is, when it is read with some separator or from some sheet. The largest wins."""

    names_found: int
    header_width: int
    has_listed_width: bool
    has_even_width: bool
    has_rows: bool


@dataclass(frozen=True)
class ExpectedHeader:
    #: Names by which the header is told from a title.
    wanted: Sequence[str]
    #: For a file that may have no header, its columns' names; empty to number them from 1.
    columns: Sequence[str] | None = None
    #: One of `columns` that the file may lack.
    optional: str | None = None

    def _best_row(self, head: list[Record]) -> tuple[int, int, int | None]:
        """How many of the names the header has, its width and its place. The place is None if there is no header."""
        wanted = set(map(folded, self.wanted if self.columns is None else self.columns))
        scores = [(len(wanted & set(map(folded, cells))), len(filled(cells))) for _, cells in head]
        found, width = max(scores, default=(0, 0))
        # Where there may be no header, one cell that looks like a name proves little.
        if found and (self.columns is None or 2 * found > len(wanted)):
            return found, width, scores.index((found, width))
        return 0, 0, None

    def fit(self, head: list[Record]) -> Fit:
        found, header_width, _ = self._best_row(head)
        width, rows = _usual_width(head)
        is_even = width > 1 and 2 * rows > len(head)
        return Fit(found, header_width, is_even and width == len(self.columns or ()), is_even, bool(head))

    def find(self, path: Path, head: list[Record], is_ragged: bool) -> tuple[list[str], int, bool]:
        """The columns' names, how many of the first records are not data, and whether the last of those is a header."""
        if (place := self._best_row(head)[2]) is not None:
            names = [cell.replace("\ufeff", "").strip() for cell in filled(head[place][1])]
            # NumPy and others write the header as a comment.
            bare = re.sub(r"^[#% ]+(\w+: *)?", "", names[0])
            if folded(bare) in map(folded, self.columns or self.wanted):
                names[0] = bare
            return names, place + 1, True
        if not head:
            raise InputError(f"{path} is empty.")
        if self.columns is None:
            line, cells = max(head[:10], key=lambda record: len(filled(record[1])))
            known = [printable(cell, 40) for cell in filled(cells)[:30]]
            raise InputError(
                f"{path} has no header with {self.wanted[0]!r} in its first {HEAD_ROWS} rows. Line {line} may be one. "
                f"{suggest(self.wanted[0], known)} If it has no header, list its names in data.columns."
            )
        usual, _ = _usual_width(head[len(head) // 2 :])
        skipped = next((place for place, (_, cells) in enumerate(head) if not _is_title(cells, usual)), 0)
        width = max(len(filled(cells)) for _, cells in head[skipped:])
        names = list(self.columns) or [str(number + 1) for number in range(width)]
        if (width if is_ragged else len(head[-1][1])) == len(names) - 1:
            names = [name for name in names if folded(name) != folded(self.optional or "")]
        return names, skipped, False


def filled(cells: list[str]) -> list[str]:
    """Without the blank ones at its end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """The most common number of cells, and how many records have it."""
    return Counter(len(cells) for _, cells in records).most_common(1)[0] if records else (0, 0)


def _is_title(cells: list[str], width: int) -> bool:
    """Whether a record above a table with no header is a title or a comment, and not its first row."""
    text = (cells[0] if len(cells) == width else "|".join(cells)).strip()
    # A row of the table's own width may be data, so a mark alone proves nothing there.
    is_comment = COMMENT.match(f"{text},") if len(cells) == width else re.match(r"[#%|;]|//|--", text)
    is_heading = len(filled(cells)) == 1 < width and (len(cells) == 1 or " " in text) and _LETTER.search(text)
    is_phrase = len(cells) < width and " " in cells[0].strip() and all(map(_LETTER.search, cells))
    return bool(is_comment or is_heading or is_phrase)
