"""The secure sums beside those of updates: of clients' scores, and of the statistics of their tables."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedplat.core.errors import MessageError
from fedplat.core.messages import Score
from fedplat.secure import exact, set_union
from fedplat.secure.code import VoidSum
from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.messages import Subject, digest_of
from fedplat.secure.protocol.ring import Form, Section, Vector

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Moments, Summary

Topic = Literal["scores", "moments", "words"]
#: Given the server's terms, a client's vector.
Contribution = Callable[[bytes], Vector]
#: A table of words then has 15 MB.
MOST_PIECES = 58_000
_COLUMNS = TypeAdapter(list[str])


class Rules(NamedTuple):
    """What the server and the clients of a job agree on."""

    tolerance: Tolerance
    job: bytes

    def subject(self, topic: Topic, round: int = 0, model: bytes = b"") -> Subject:
        return Subject(digest_of(self.job, topic.encode()), round, model)


def exact_form(numbers: int) -> Form:
    return [Section(numbers * exact.WORDS, 64)]


def _exact_vector(numbers: Sequence[exact.Number]) -> Vector:
    return Vector(exact_form(len(numbers)), [exact.to_words(numbers)])


def score_form(tally_size: int) -> Form:
    return exact_form(3 + tally_size)


def score_vector(score: Score, tally_size: int) -> Vector:
    tallies = [0.0] * tally_size if score.tallies is None else score.tallies.tolist()
    return _exact_vector([*map(float, score[:3]), *tallies])


def score_in(total: Vector) -> Score:
    samples, correct, loss_sum, *tallies = map(float, exact.from_words(*total.signed()))
    if not (1 <= samples <= 1e12 and 0 <= correct <= samples):
        raise VoidSum("a client's vector was damaged")
    return Score(round(samples), correct, loss_sum, np.array(tallies) if tallies else None)


def outline(summary: Summary) -> Summary:
    """All that a site tells in the open: its columns' names, and which of them have numbers, words or nothing."""
    from fedplat.data.tables.summaries import NO_VALUES, Summary

    numbers = {name: NO_VALUES for name, moments in summary.numbers.items() if moments[0]}
    categories: dict[str, list[str]] = {name: [] for name, words in summary.categories.items() if words}
    blank = sorted(summary.columns() - {*numbers, *categories, *summary.withheld})
    return Summary(0, numbers, categories, blank, summary.withheld, [], None if summary.label is None else NO_VALUES)


def _columns_in(terms: bytes) -> list[str]:
    try:
        return _COLUMNS.validate_json(terms)
    except ValidationError:
        raise MessageError("the terms of its sum are not a list of columns") from None


def _words_of(summary: Summary, columns: Iterable[str]) -> list[str]:
    """Each with its column, or with None if it is a class."""
    own = [*((name, summary.categories.get(name, [])) for name in columns), (None, summary.classes)]
    return [json.dumps([name, word]) for name, words in own for word in words]


def moments_terms(columns: Sequence[str]) -> tuple[bytes, Form]:
    return _COLUMNS.dump_json(list(columns)), exact_form(2 + 3 * (1 + len(columns)))


def moments_vector(summary: Summary, terms: bytes) -> Vector:
    """Its rows and its pieces of words. Then for the label and each column: a count, a sum and a sum of squares."""
    columns = _columns_in(terms)
    numbers: list[exact.Number] = [summary.rows, sum(1 for _ in set_union.pieces_of(_words_of(summary, columns)))]
    for moments in (summary.label, *map(summary.numbers.get, columns)):
        count, mean, squares = map(Fraction, moments or (0, 0, 0))
        numbers += [count, count * mean, squares + count * mean**2]
    return _exact_vector(numbers)


def moments_in(total: Vector) -> tuple[int, int, list[Moments]]:
    """The rows, the pieces of words, and the moments of the label and then of each column."""
    rows, pieces, *numbers = exact.from_words(*total.signed())
    counts = (rows, pieces, *numbers[::3])
    if not all(count.denominator == 1 and 0 <= count <= 10**12 for count in counts):
        raise VoidSum("a client's vector was damaged")
    moments = [
        (int(count), float(first / count), max(float(second - first**2 / count), 0.0)) if count else (0, 0.0, 0.0)
        for count, first, second in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
    ]
    return int(rows), int(pieces), moments


def words_terms(pieces: int, columns: Sequence[str]) -> tuple[bytes, Form]:
    pieces = min(pieces, MOST_PIECES)
    form = [Section(set_union.cells_for(pieces) * set_union.WORDS, 64)]
    return pieces.to_bytes(4) + _COLUMNS.dump_json(list(columns)), form


def words_vector(summary: Summary, terms: bytes) -> Vector:
    _, form = words_terms(int.from_bytes(terms[:4]), columns := _columns_in(terms[4:]))
    return Vector(form, [set_union.table_of(_words_of(summary, columns), form[0].size // set_union.WORDS)])


def words_in(total: Vector) -> dict[str | None, list[str]]:
    if (union := set_union.union_in(*total.signed())) is None:
        raise VoidSum("the sites have too many different words, or a client's vector was damaged")
    found, pair = dict[str | None, list[str]](), TypeAdapter(tuple[str | None, str])
    try:
        for name, word in map(pair.validate_json, sorted(union)):
            found.setdefault(name, []).append(word)
    except ValidationError:
        raise VoidSum("a client's vector was damaged") from None
    return found
