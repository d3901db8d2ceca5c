"""What one client tells of its training rows, and the preprocessing that follows from everyone's."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, with_config

from fedplat.core.errors import InputError, printable
from fedplat.core.names import natural
from fedplat.data.preprocessing import Column, Preprocessing, Scale
from fedplat.data.tables.cells import Words, warn_of_lookalikes
from fedplat.data.tables.rows import Rows, listed_categories
from fedplat.data.tables.settings import TableSettings

log = logging.getLogger("fedplat")
MOST_CATEGORIES, MOST_FEATURES = 10_000, 100_000
_Count = Annotated[int, Field(ge=0, le=10**12)]
#: A count, a mean, and the sum of squared distances from it.
Moments = tuple[_Count, Annotated[float, Field(ge=-1e100, le=1e100)], Annotated[float, Field(ge=0, le=1e220)]]
NO_VALUES = (0, 0.0, 0.0)


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass
class Summary:
    rows: _Count
    numbers: dict[str, Moments] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)
    blank: list[str] = field(default_factory=list)
    #: Columns that look like identifiers, of which a real site tells nothing.
    withheld: list[str] = field(default_factory=list)
    #: The names of the classes in all of its rows, since a held-out row needs a class too; or the label's moments.
    classes: list[str] = field(default_factory=list)
    label: Moments | None = None

    def columns(self) -> set[str]:
        return {*self.numbers, *self.categories, *self.blank, *self.withheld}


def _moments(values: NDArray[np.float64]) -> Moments:
    values = values[~np.isnan(values)]
    if not len(values):
        return NO_VALUES
    mean = values.mean()
    return len(values), float(mean), float(np.square(values - mean).sum())


def _joined(one: Moments, other: Moments) -> Moments:
    count, gap = one[0] + other[0], other[1] - one[1]
    share = other[0] / count if count else 0.0
    return count, one[1] + gap * share, one[2] + other[2] + gap * gap * one[0] * share


def summarise(rows: Rows, own: NDArray[np.int64], training: NDArray[np.int64]) -> Summary:
    """Of a client that has the rows `own`, and trains on some of them."""
    summary = Summary(len(training), blank=rows.blank)
    summary.numbers = {name: _moments(values[training]) for name, values in rows.numbers.items()}
    # Sorted, so that nothing shows of the rows' order.
    summary.categories = {name: sorted(words.counts(training)) for name, words in rows.words.items()}
    if isinstance(rows.label, Words):
        summary.classes = sorted(rows.label.counts(own))
    elif rows.label is not None:
        summary.label = _moments(rows.label[training])
    return summary


def _check_count(name: str, count: int, where: str) -> None:
    if count > MOST_CATEGORIES:
        raise InputError(
            f"{where}: the column {name!r} has more than {MOST_CATEGORIES:,} different words, as a name, a date or "
            "free text would. List it in data.ignore."
        )


def _scale(moments: Moments) -> Scale:
    count, mean, squares = moments
    deviation = math.sqrt(squares / max(count, 1))
    return Scale(mean=mean, deviation=deviation if deviation > 1e-12 * abs(mean) else 1.0)


class CombinedSummary:
    """Folds clients' summaries, in the order of their numbers."""

    def __init__(self) -> None:
        self.clients_without_rows = 0
        self._rows = 0
        self._label = NO_VALUES
        self._classes: set[str] = set()
        self._numbers: dict[str, Moments] = {}
        self._categories: dict[str, set[str]] = {}
        self._withheld: set[str] = set()
        self._first: tuple[str, set[str]] | None = None
        #: Who first had each column as numbers, and as words.
        self._typed: dict[tuple[str, bool], str] = {}

    def add(self, who: str, summary: Summary) -> None:
        first, columns = self._first = self._first or (who, summary.columns())
        for name in sorted(columns ^ summary.columns()):
            has, lacks = (first, who) if name in columns else (who, first)
            raise InputError(
                f"{has} has the column {printable(name, 60)!r}, and {lacks} does not. "
                "Add it, or list it in data.ignore."
            )
        for is_numeric, names in ((True, summary.numbers), (False, summary.categories)):
            for name in names:
                self._typed.setdefault((name, is_numeric), who)
                if (name, not is_numeric) in self._typed:
                    raise InputError(
                        f"the column {printable(name, 60)!r} has numbers in {self._typed[name, True]}, and words in "
                        f"{self._typed[name, False]}. Spell it alike, or list it in data.categorical."
                    )
        self._rows += summary.rows
        self.clients_without_rows += not summary.rows
        self._classes.update(summary.classes)
        self._withheld.update(summary.withheld)
        self._label = _joined(self._label, summary.label or NO_VALUES)
        for name, moments in summary.numbers.items():
            self._numbers[name] = _joined(self._numbers.get(name, NO_VALUES), moments)
        for name, categories in summary.categories.items():
            self._categories.setdefault(name, set()).update(categories)
            _check_count(name, len(self._categories[name]), f"with {who}")

    def summary(self) -> Summary:
        """Of all the clients' rows together."""
        categories = {name: sorted(own, key=natural) for name, own in self._categories.items()}
        classes, label = sorted(self._classes, key=natural), self._label if self._label[0] else None
        return Summary(self._rows, dict(self._numbers), categories, [], sorted(self._withheld), classes, label)

    def preprocessing(self, is_regression: bool, table: TableSettings, *, warns: bool = True) -> Preprocessing:
        """Columns go by their names, so that no site's order of them matters."""
        if not self._rows:
            raise InputError("data: no client has any rows, or as many as a site's deploy.min_rows.")
        listed, used = listed_categories(table), (self._first[1] if self._first else set()) - self._withheld
        columns = [self._column(name, listed.get(name), warns) for name in sorted(used, key=natural)]
        if warns and self._withheld:
            shown = ", ".join(repr(printable(name, 60)) for name in sorted(self._withheld)[:10])
            log.warning("A site takes %s for identifiers, so no site uses that.", shown)
        if not 0 < (width := sum(column.width for column in columns)) <= MOST_FEATURES:
            raise InputError(f"data: its columns make {width:,} features, and there should be 1 to {MOST_FEATURES:,}.")
        if is_regression:
            return Preprocessing(
                task="regression", input_shape=[width], label_scale=_scale(self._label), columns=columns
            )
        names = list(table.classes or sorted(self._classes, key=natural))
        _check_count("label", len(names), "data.label")
        if len(names) < 2:
            raise InputError(
                f"data.label: only the class {names[:1]} is known, so there is nothing to learn. A real site does not "
                "name a class that few of its rows have: list the classes in data.classes."
            )
        if warns:
            warn_of_lookalikes("the label", names)
        return Preprocessing(input_shape=[width], classes=names, columns=columns)

    def _column(self, name: str, listed: list[str] | None, warns: bool) -> Column:
        moments, found = self._numbers.get(name, NO_VALUES), self._categories.get(name, set())
        categories, title = sorted(listed or found, key=natural), f"the column {printable(name, 60)!r}"
        if warns:
            if not (moments[0] or categories):
                log.warning(
                    "No training row has a value in %s, or too few for a site to tell, so it is not used.", title
                )
            elif unlisted := sorted(found - set(categories)):
                log.warning("data.categories lacks %r in %s, so it counts as missing.", printable(unlisted[0]), title)
            elif len(categories) > max(20, self._rows / 2):
                log.warning("Nearly every row has its own word in %s. If it is a name or a date, ignore it.", title)
            elif moments[0] and not moments[2]:
                log.warning("Every training row has the same number in %s.", title)
            warn_of_lookalikes(title, categories)
        if moments[0] and not listed:
            return Column(name=name, scale=_scale(moments), flags_missing=moments[0] < self._rows)
        return Column(name=name, categories=categories)
