"""From a sheet's cells to numbers and words. What could be read in two ways is refused, with its place."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedplat.core.errors import InputError, printable
from fedplat.core.names import folded, natural
from fedplat.data.tables.read import FileFormat, Sheet

log = logging.getLogger("fedplat")
MISSING = ("", *"? - -- \u2013 \u2014 . na n/a n.a. #n/a <na> nan null none missing \\n".split())  # noqa: SIM905
_LARGEST = 1e100
#: A number with each decimal mark, which may have the other between its thousands.
_NUMBER = {
    mark: rf"^[+-]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
    for mark, other in (".,", ",.")
}
_GAPS = "[ \u00a0\u202f\u2009'\u2019]"
_GAPPED = rf"^[+-]?\d{{1,3}}({_GAPS}\d{{3}})+([.,]\d*)?$"
_WITH_UNIT = r"^[-(]?([$€£¥] ?-?\d[\d.,]*|[+-]?\d[\d.,]*\s?[%$€£¥])\)?$|^(?i:[+-]?inf(inity)?)$"


@dataclass(frozen=True)
class Words:
    #: Each row's place in `names`, or -1 where it is missing.
    codes: NDArray[np.int32]
    names: list[str]

    def counts(self, rows: NDArray[np.int64]) -> dict[str, int]:
        """Each word that these rows hold, and how many hold it."""
        found = Counter[str]()
        for code, count in zip(*np.unique(self.codes[rows], return_counts=True), strict=True):
            if code >= 0:
                found[self.names[code]] += int(count)
        return found

    def ranks(self) -> NDArray[np.int64]:
        """Each row's place among the different names, in their natural order."""
        places = {name: number for number, name in enumerate(sorted(set(self.names), key=natural))}
        return np.array([places[name] for name in self.names], np.int64)[self.codes]


def _matches(column: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.fill_null(pc.match_substring_regex(column, pattern), False))


def category_name(word: str, decimal: str = ".") -> str:
    """One spelling for a category however a file has it: 1.0 is 1, 2,50 is 2.5, and TRUE is true."""
    if word.lower() in ("true", "false"):
        return word.lower()
    if number := re.fullmatch(rf"(-?\d+)[.{decimal}](\d*?)0*", word):
        return f"{number[1]}.{number[2]}".rstrip(".")
    return unicodedata.normalize("NFC", word)


def warn_of_lookalikes(title: str, words: Iterable[str]) -> None:
    """Of two words that differ only in case, in the width of their letters, or by a full stop."""
    seen: dict[str, str] = {}
    for word in words:
        if (twin := seen.setdefault(folded(unicodedata.normalize("NFKC", word)).rstrip("."), word)) != word:
            log.warning("In %s, %r and %r count as different.", title, printable(twin, 40), printable(word, 40))
            return


class Cells:
    def __init__(self, sheet: Sheet, missing: Sequence[str] | None) -> None:
        self.sheet = sheet
        self.decimal = "."
        self._missing = pa.array([word.lower() for word in (MISSING if missing is None else ["", *missing])])
        self._missing_numbers = [float(word) for word in missing or () if re.fullmatch(r"-?\d+(\.\d*)?", word)]
        self._plain: dict[int, NDArray[np.float64] | None] = {}

    def _text(self, place: int, missing: Any = None) -> Any:
        """With null for a missing value."""
        try:
            column = pc.cast(self.sheet.columns[place], pa.string())
        except pa.ArrowException:
            kind = self.sheet.columns[place].type
            raise InputError(f"{self._name(place)} has the type {kind}. List it in data.ignore.") from None
        column = pc.utf8_trim_whitespace(column) if self.sheet.format is FileFormat.PARQUET else column
        is_missing = pc.is_in(pc.ascii_lower(column), self._missing if missing is None else missing)
        return pc.if_else(is_missing, None, column) if pc.any(is_missing).as_py() else column

    def _name(self, place: int) -> str:
        return f"{self.sheet.path}, column {self.sheet.names[place]!r}"

    def found(self, row: int, place: int) -> str:
        return f"{self.sheet.where(row, place)}: found {printable(str(self.sheet.columns[place][row].as_py()), 40)!r}"

    def _is_typed(self, place: int) -> bool:
        kind = self.sheet.columns[place].type
        return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))

    def _as_plain(self, place: int) -> NDArray[np.float64] | None:
        """The column, if a program could have written it: every cell is a number with a decimal point."""
        if place not in self._plain:
            column = self.sheet.columns[place]
            try:
                floats = pc.cast(column if self._is_typed(place) else self._text(place), pa.float64(), safe=False)
                self._plain[place] = floats.to_numpy()
            except pa.ArrowInvalid:
                self._plain[place] = None
        return self._plain[place]

    def _numerals(self, place: int) -> Any:
        column = pc.replace_substring(self._text(place), "\u2212", "-")
        is_gapped = pc.match_substring_regex(column, _GAPPED)
        return pc.if_else(is_gapped, pc.replace_substring_regex(column, _GAPS, ""), column)

    def is_blank(self, place: int) -> bool:
        return (plain := self._as_plain(place)) is not None and bool(np.isnan(plain).all())

    def is_numeric(self, place: int) -> bool:
        """Whether at least half of its values are numbers. Warns of a column that is not, and has some."""
        if self._as_plain(place) is not None:
            return True
        counts = pc.value_counts(pc.drop_null(self._numerals(place)))
        values, rows = counts.field("values"), counts.field("counts").to_numpy()
        numbers = rows[_matches(values, _NUMBER["."]) | _matches(values, _NUMBER[","]) | _matches(values, _WITH_UNIT)]
        if 0 < 2 * numbers.sum() < rows.sum():
            log.warning("%s is mostly words, so its numbers are read as categories too.", self._name(place))
        return bool(2 * numbers.sum() >= rows.sum())

    def choose_decimal(self, places: Collection[int], stated: str | None) -> None:
        """One mark holds for a whole file. 1,234 alone shows neither, and then another cell must."""
        separator = self.sheet.separator
        if stated or (separator != ";" and all(self._as_plain(place) is not None for place in places)):
            self.decimal = stated or "."
            return
        seen: dict[str, tuple[int, int]] = {}
        for place in (place for place in places if not self._is_typed(place)):
            column = self._numerals(place)
            point, comma = (_matches(column, _NUMBER[mark]) for mark in ".,")
            signs = {".": point & ~comma, ",": comma & ~point}
            signs |= {f"{mark}?": point & comma & _matches(column, f"[{mark}]") for mark in ".,"}
            for sign, rows in signs.items():
                if rows.any():
                    seen.setdefault(sign, (int(rows.argmax()), place))
        # A workbook's own numbers come with a point, whatever its texts have.
        if self.sheet.format is FileFormat.WORKBOOK and ".?" in seen:
            seen.setdefault(".", seen[".?"])
        fix = "Set data.decimal to '.' or ','."
        if "." in seen and "," in seen:
            later, earlier = sorted((seen["."], seen[","]), reverse=True)
            raise InputError(f"{self.found(*later)}, with another decimal mark than {self.found(*earlier)}. Use one.")
        self.decimal = "," if "," in seen else "."
        if "." not in seen and "," not in seen and (unsure := seen.get(",?") or (separator == ";" and seen.get(".?"))):
            raise InputError(f"{self.found(*unsure)}, whose mark may be decimal or between thousands. {fix}")
        if grouped := seen.get(".?" if self.decimal == "," else ",?"):
            log.warning("%s, and took its mark to lie between thousands, as other cells suggest.", self.found(*grouped))

    def numbers(self, place: int, advice: str) -> NDArray[np.float64]:
        """With NaN for a missing value."""
        values = self._as_plain(place) if self.decimal == "." or self._is_typed(place) else None
        if values is None:
            column = self._numerals(place)
            if (wrong := ~_matches(column, _NUMBER[self.decimal]) & np.asarray(column.is_valid())).any():
                raise InputError(f"{self.found(int(wrong.argmax()), place)} in a column of numbers. {advice}")
            column = pc.replace_substring(column, "," if self.decimal == "." else ".", "")
            values = pc.cast(pc.replace_substring(column, ",", "."), pa.float64()).to_numpy()
        if self._missing_numbers:
            values = np.where(np.isin(values, self._missing_numbers), np.nan, values)
        if (wrong := np.abs(values) > _LARGEST).any():
            raise InputError(f"{self.found(int(wrong.argmax()), place)}, which is too large. {advice}")
        return values

    def words(self, place: int, *, verbatim: bool = False) -> Words:
        """With `verbatim`, as for a name, only an empty cell is missing, and 1.10 is not 1.1."""
        column = self._text(place, pa.array([""]) if verbatim else None)
        values = pc.drop_null(pc.unique(column))
        spellings = [
            unicodedata.normalize("NFC", word) if verbatim else category_name(word, self.decimal)
            for word in values.to_pylist()
        ]
        firsts: dict[str, str] = {}
        for word, spelling in zip(values.to_pylist(), spellings, strict=True):
            if (first := firsts.setdefault(spelling, word)) != word and spelling[-1].isdigit():
                log.warning("%s: %r and %r count as one.", self._name(place), first, word)
                break
        places = {name: number for number, name in enumerate(dict.fromkeys(spellings))}
        numbers = np.array([*(places[name] for name in spellings), -1], np.int32)
        return Words(numbers[pc.fill_null(pc.index_in(column, values), -1).to_numpy()], list(places))

    def clients(self, place: int) -> Words:
        """Whose each row is."""
        owners = self.words(place, verbatim=True)
        if (absent := owners.codes < 0).any():
            raise InputError(f"{self.sheet.where(int(absent.argmax()), place)}: it is empty, so the row has no client.")
        warn_of_lookalikes(self._name(place), owners.names)
        return owners

    def release(self, place: int) -> None:
        """Free a column that has been read."""
        self.sheet.columns[place] = None
        self._plain.pop(place, None)
