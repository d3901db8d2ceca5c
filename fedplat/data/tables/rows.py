"""One file's rows, with each column in its role: the label, the client, a number, a category, or ignored."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import InputError, suggest
from fedplat.core.names import folded
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.tables.cells import Cells, Words, category_name
from fedplat.data.tables.read import ReadOptions, Sheet, read_sheet
from fedplat.data.tables.settings import SheetSettings, TableSettings

log = logging.getLogger("fedplat")
#: At the level DEBUG, how each file was read.
details = logging.getLogger("fedplat.reading")
_NOT_A_NUMBER = "Mend it, list it in data.missing, or list the column in data.categorical or data.ignore."
_MOST_NUMBERED_CLASSES = 20


@dataclass
class Rows:
    """Columns are keyed by their folded names. One that is blank throughout has no kind yet."""

    path: Path
    lines: NDArray[np.int64]
    label: Words | NDArray[np.float64] | None = None
    clients: Words | None = None
    numbers: dict[str, NDArray[np.float64]] = field(default_factory=dict)
    words: dict[str, Words] = field(default_factory=dict)
    blank: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)


def listed_categories(table: TableSettings) -> dict[str, list[str]]:
    """Those that the experiment lists, by their columns' folded names."""
    return {folded(name): sorted({category_name(str(word)) for word in own}) for name, own in table.categories.items()}


def read_rows(
    path: Path,
    table: TableSettings,
    task: str,
    known: Preprocessing | None = None,
    labelled: bool = True,
    keeps_clients: bool = False,
) -> Rows:
    """With `known`, the columns and their kinds are the model's."""
    label = str(table.label)
    wanted = [label, *(column.name for column in (known and known.columns) or ())]
    sheet = open_sheet(path, table, wanted, None if labelled else label)
    label_place = find_labels(sheet, label, table) if labelled else None
    cells = Cells(sheet, table.missing)
    kinds = _known_kinds(sheet, table, known) if known else _found_kinds(cells, table)
    numeric = [place for place, is_numeric in kinds.items() if is_numeric]
    numeric += [label_place] if label_place is not None and task == "regression" else []
    cells.choose_decimal(numeric, table.decimal)

    rows = Rows(path, sheet.lines)
    if label_place is not None:
        rows.label = read_labels(cells, label_place, table, task, known)
    has_clients = keeps_clients and table.client_column is not None
    if has_clients and (place := sheet.place(str(table.client_column))) is not None:
        rows.clients = cells.clients(place)
    for place, is_numeric in kinds.items():
        name = folded(sheet.names[place])
        if is_numeric is None:
            rows.blank.append(name)
        elif is_numeric:
            rows.numbers[name] = cells.numbers(place, _NOT_A_NUMBER)
        else:
            rows.words[name] = cells.words(place)
        cells.release(place)
    details.debug("%s: %s rows; %s, decimal mark %r", path, f"{len(rows):,}", sheet.description, cells.decimal)
    return rows


def open_sheet(path: Path, table: SheetSettings, wanted: list[str], optional: str | None) -> Sheet:
    """Its header is told by the `wanted` names. A file with no header may lack the `optional` column."""
    encoding = table.encoding_of(path)
    return read_sheet(
        path, ReadOptions(wanted, table.names, optional, table.sheet, table.separator, encoding, table.decimal)
    )


def find_labels(sheet: Sheet, label: str, table: SheetSettings) -> int:
    """The place of their column. Rows that have none are dropped from the sheet, if the settings say so."""
    place = sheet.find(label, "data.label")
    if table.unlabelled == "drop" and not (kept := Cells(sheet, table.missing).words(place).codes >= 0).all():
        log.warning("%s: %s rows have no label, and are dropped.", sheet.path, f"{int((~kept).sum()):,}")
        sheet.columns, sheet.lines = [column.filter(kept) for column in sheet.columns], sheet.lines[kept]
    return place


def _features(sheet: Sheet, table: TableSettings) -> list[int]:
    """The places of the columns that have no other role."""
    others = {folded(str(name)) for name in (table.label, table.client_column, *table.ignore) if name is not None}
    places = []
    for place, name in enumerate(sheet.names):
        sheet.names[place] = name = name or f"column {place + 1}"
        if folded(name) not in others and table.may_use(name):
            places.append(place)
    for name, count in Counter(folded(sheet.names[place]) for place in places).items():
        if count > 1:
            sheet.place(name)
    return places


def _found_kinds(cells: Cells, table: TableSettings) -> dict[int, bool | None]:
    """For each feature's place, whether it is numeric; None if it is blank."""
    sheet, kinds = cells.sheet, dict[int, bool | None]()
    unnamed = {place for place, name in enumerate(sheet.names) if not name}
    places = _features(sheet, table)
    categorical = {sheet.find(str(name), "data.categorical") for name in table.categorical}
    categorical |= {sheet.find(name, "data.categories") for name in table.categories}
    for name in table.ignore:
        if not any(folded(own) == folded(str(name)) for own in sheet.names):
            log.warning("%s has no column %r, which data.ignore names.", sheet.path, name)
    for place in places:
        name = sheet.names[place]
        if place not in unnamed:
            kinds[place] = None if cells.is_blank(place) else place not in categorical and cells.is_numeric(place)
        elif not cells.is_blank(place):
            raise InputError(f"{sheet.path}: {name} has values and no name. Name it, or list {name!r} in data.ignore.")
    return kinds


def _known_kinds(sheet: Sheet, table: TableSettings, known: Preprocessing) -> dict[int, bool | None]:
    named = {folded(sheet.names[place]): place for place in _features(sheet, table)}
    columns = {column.name: column for column in known.columns or ()}
    for name in (name for name, column in columns.items() if column.width and name not in named):
        raise InputError(
            f"{sheet.path} has no column {name!r}, which the model needs. {suggest(name, list(named)[:30])}"
        )
    if unused := [sheet.names[place] for name, place in named.items() if name not in columns]:
        log.warning("%s: the model does not use the columns %s.", sheet.path, ", ".join(map(repr, unused[:10])))
    return {named[name]: column.scale is not None for name, column in columns.items() if column.width}


def read_labels(
    cells: Cells, place: int, table: SheetSettings, task: str, known: Preprocessing | None
) -> Words | NDArray[np.float64]:
    words = None if task == "regression" else cells.words(place)
    numbers = cells.numbers(place, "Under regression a label is a number.") if words is None else words.codes
    if (absent := np.isnan(numbers) if words is None else numbers < 0).any():
        raise InputError(
            f"{cells.found(int(absent.argmax()), place)}, so the row has no label. Mend it, or set data.unlabelled = "
            "'drop'. If that is a class, list the real spellings of a missing value in data.missing."
        )
    if words is None:
        return np.asarray(numbers, np.float64)
    if table.classes:
        classes = {category_name(str(value)): name for name, values in table.classes.items() for value in values}
    else:
        classes = {name: name for name in (known.classes if known else words.names)}
    for number, word in enumerate(words.names):
        if word not in classes:
            row = int((words.codes == number).argmax())
            advice = "" if table.classes else " If it is a rare class, list all the classes in data.classes."
            problem = f"{cells.found(row, place)}, which is in no class."
            raise InputError(f"{problem} {suggest(word, list(classes)[:20])}{advice}")
    is_measured = len(words.names) > _MOST_NUMBERED_CLASSES and any("." in word for word in words.names)
    if task == "auto" and not table.classes and is_measured and cells.is_numeric(place):
        raise InputError(
            f"{cells.sheet.path}: the label has {len(words.names):,} different numbers. Set task.kind to 'regression', "
            "or to 'classification' if they are classes."
        )
    return Words(words.codes, [classes[word] for word in words.names])
