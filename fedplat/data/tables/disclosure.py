"""What a real site lets out of its table: only what enough rows stand behind, and no column of identifiers."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import InputError, printable
from fedplat.core.names import folded
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.tables import identifiers
from fedplat.data.tables.cells import Words
from fedplat.data.tables.rows import Rows, listed_categories
from fedplat.data.tables.settings import TableSettings
from fedplat.data.tables.summaries import NO_VALUES, CombinedSummary, Moments, Summary

log = logging.getLogger("fedplat")
Ints = NDArray[np.int64]


def _common(words: Words, rows: Ints, min_rows: int) -> list[str]:
    return sorted(name for name, count in words.counts(rows).items() if count >= min_rows)


def _safe_moments(moments: Moments, values: NDArray[np.float64], min_rows: int) -> Moments:
    """Where all but one or two rows are alike, a mean and a deviation would give those away, so they are left out."""
    if len(known := values[~np.isnan(values)]) < min_rows:
        return NO_VALUES
    usual = float(np.median(known))
    return (len(known), usual, 0.0) if min_rows > 2 and (known != usual).sum() <= 2 else moments


def check_header(file: Path, rows: Rows, table: TableSettings) -> None:
    """Columns' names leave a site. A row of data passes for a header if the label's name is one of its values too."""
    labels = rows.label.names if isinstance(rows.label, Words) else ()
    if table.names is not None or folded(str(table.label)) not in map(folded, labels):
        return
    # A word above a column of numbers can only be its name.
    if all(re.fullmatch(r"[-+\d.,]+", name) for name in rows.numbers):
        raise InputError(f"{file}: its header may be a row of data. List the columns' names in data.columns.")


def disclosed(whole: Summary, rows: Rows, own: Ints, training: Ints, table: TableSettings, min_rows: int) -> Summary:
    """What a site sends of its `whole` summary. It has the rows `own`, and trains on some of them."""
    if whole.rows < min_rows:
        return Summary(0, blank=[*rows.numbers, *rows.words, *rows.blank], label=whole.label and NO_VALUES)
    summary = Summary(whole.rows, blank=whole.blank, label=whole.label)
    listed = listed_categories(table)
    not_identifiers = {*listed, *(folded(str(name)) for name in table.not_identifiers)}
    for name, values in rows.numbers.items():
        if name not in not_identifiers and identifiers.are_identifying_numbers(name, values[own]):
            summary.withheld.append(name)
        else:
            summary.numbers[name] = _safe_moments(whole.numbers[name], values[training], min_rows)
    for name, words in rows.words.items():
        if name not in not_identifiers and identifiers.are_identifying_words(name, words.counts(own)):
            summary.withheld.append(name)
        else:
            summary.categories[name] = listed.get(name) or _common(words, training, min_rows)
    if isinstance(rows.label, Words):
        summary.classes = list(table.classes or _common(rows.label, own, min_rows))
    return summary


def _first_few(names: Sequence[str]) -> str:
    shown = ", ".join(repr(printable(name, 40)) for name in names[:3])
    return shown + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def warn_of_withheld(summary: Summary) -> None:
    """In a site's own log."""
    if summary.withheld:
        log.warning(
            "These columns look like identifiers, so nothing of them is sent: %s. If one is not, list it in "
            "data.not_identifiers.",
            _first_few(summary.withheld),
        )


def warn_of_other_features(known: Preprocessing, sent: CombinedSummary, table: TableSettings, min_rows: int) -> None:
    """Say how the preprocessing that real sites would lead to differs from `known`, which a simulation uses."""
    try:
        real = sent.preprocessing(known.task == "regression", table, warns=False)
    except InputError as error:
        log.warning("Real sites would send too little to train on: %s", error)
        return
    columns = {column.name: column for column in real.columns or ()}
    small_clients = sent.clients_without_rows
    found = []
    if withheld := [column.name for column in known.columns or () if column.name not in columns]:
        found.append(
            f"They would leave out {_first_few(withheld)} as identifiers (see data.ignore and data.not_identifiers)."
        )
    for column in (column for column in known.columns or () if column.name in columns):
        theirs = columns[column.name]
        if lost := [name for name in column.categories if name not in theirs.categories]:
            found.append(f"In {column.name!r} they would count {_first_few(lost)} as missing (see data.categories).")
        elif column.scale and not small_clients and (column.scale, column.width) != (theirs.scale, theirs.width):
            found.append(
                f"They would {'rescale' if theirs.scale else 'leave out'} {column.name!r}, for its few values."
            )
    if lost := [name for name in known.classes if name not in real.classes]:
        found.append(f"A site with the class {_first_few(lost)} would be refused (see data.classes).")
    if small_clients:
        found.append(f"{small_clients:,} of the clients have too few rows, and would not train.")
    if found:
        log.warning(
            "Real sites would give other features than this, since they send only what %d rows stand behind. %s",
            min_rows,
            " ".join(found[:8]),
        )
