"""The code of a weighted mean: deltas on an adaptive grid, and beside them weights, losses, norms and buffers."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedplat.core import seeding
from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.weights import Layout
from fedplat.core.work import Work
from fedplat.secure import exact
from fedplat.secure.code import Code, Reading, Seat, Update, VoidSum, header_of
from fedplat.secure.grid import Floats, grid_of, norm_of, padded
from fedplat.secure.protocol.ring import Form, Section, Vector
from fedplat.secure.scale import WIDEST, Scale
from fedplat.secure.settings import Masks
from fedplat.secure.sketch import Directions, Sketch
from fedplat.strategies.aggregators import Mean

_HEADER = struct.Struct("<Bdddd")
#: A client whose norm, or largest change of a buffer, is more steps than this sends zeros. The exact sums show it.
_MOST_STEPS, _MOST_BUFFER_STEPS = 2.0**40, 2.0**62
#: Buffers have 64 bits. Their largest change is foreseen to be so many steps, and before the first sum to be this.
_BUFFER_STEPS, _FIRST_BUFFER_CHANGE = 2.0**42, 1e4


class _Terms(NamedTuple):
    bits: int
    step: float
    buffer_step: float
    #: The samples of the whole cohort, and the most that one client counts for.
    samples: float
    most_samples: float
    #: Where the server plans: each client's weight for its delta.
    shares: NDArray[np.float32]
    directions: Directions


class _Totals(NamedTuple):
    """They are summed exactly. All but the first two are weighted."""

    share: float
    samples_share: float
    loss: float
    norm: float
    buffer_change: float


class MeanCode(Code):
    def __init__(self, settings: Masks, layout: Layout, buffer_values: int, seed: int, aggregator: object) -> None:
        self.settings, self.seed, self.aggregator = settings, seed, aggregator
        self.sketch, self._buffer_values = Sketch(layout.shapes.values(), settings.rank), buffer_values
        self.feedback = settings.feedback if self.sketch.loses_anything else 0.0
        self.most_bytes = sum(section.packed_bytes for section in self.form(WIDEST))
        self.parsed = functools.lru_cache(maxsize=1)(self._parsed)

    def form(self, bits: int) -> Form:
        sizes = 1, len(_Totals._fields) * exact.WORDS, self._buffer_values
        return [Section(padded(self.sketch.size), bits), *(Section(size, 64) for size in sizes)]

    def _parsed(self, terms: bytes, clients: int) -> _Terms:
        header, rest = header_of(_HEADER, terms)
        count = clients if self.settings.planned else 0
        shares = np.frombuffer(rest[: 4 * count].ljust(4 * count, b"\xff"), "<f4")
        if header[0] > WIDEST or not ((shares >= 0) & (shares <= 1)).all():
            raise MessageError("the terms of its sum are cut short, or out of range")
        return _Terms._make((*header, shares, self.sketch.directions(rest[4 * count :])))

    def vector(self, update: Update, seat: Seat) -> tuple[Vector, Floats | None]:
        terms, grid = (
            self.parsed(seat.terms, seat.clients),
            grid_of(self.seed, seat.stream, self.sketch.size, seat.clients),
        )
        by_samples = min(seat.samples, terms.most_samples) / terms.samples
        share = float(terms.shares[seat.place]) if self.settings.planned else by_samples
        coded, buffers = self.sketch.of(update.delta, terms.directions), update.buffers * by_samples
        own = _Totals(share, by_samples, update.loss * by_samples, norm_of(coded) * share, abs(buffers).max(initial=0))
        fits = own.norm <= _MOST_STEPS * terms.step and own.buffer_change <= _MOST_BUFFER_STEPS * terms.buffer_step
        values = grid.rounded(grid.rotated(coded, share / terms.step if fits else 0.0), seat.place)
        words = np.rint(buffers * (fits / terms.buffer_step)).astype(np.int64)
        vector = Vector(self.form(terms.bits), [values, grid.checksum(values), exact.to_words(own), words])
        return vector, update.delta - self.sketch.rebuilt(coded, terms.directions) if self.feedback else None

    def reading(self, context: Context, cohort: Sequence[Work]) -> Reading:
        return _MeanReading(self, context, cohort)


class _MeanReading(Reading):
    def __init__(self, code: MeanCode, context: Context, cohort: Sequence[Work]) -> None:
        self._code, self._state, self._stream, self._clients = code, context.state, cohort[0].stream, len(cohort)
        samples, state = [work.samples for work in cohort], context.state
        weights = [_weight(code.aggregator, context, work) for work in cohort] if code.settings.planned else samples
        shares = (np.array(weights) / (sum(weights) or 1)).astype("<f4")
        reaches = [work.lr * math.sqrt(work.steps) for work in cohort]
        self._scale = scale = Scale(state, code.settings.bits, padded(code.sketch.size), shares.tolist(), reaches)
        if "directions" not in state:
            state["directions"] = code.sketch.first_directions(seeding.generator(code.seed, "sketch"))
        buffer_step = state.get("buffer_change", _FIRST_BUFFER_CHANGE) / _BUFFER_STEPS
        header = _HEADER.pack(scale.bits, scale.step, buffer_step, sum(samples), max(samples))
        self.terms = header + (shares.tobytes() if code.settings.planned else b"") + state["directions"]
        self.form = code.form(scale.bits)

    def mean(self, total: Vector, places: Sequence[int]) -> Update:
        code, scale, places = self._code, self._scale, list(places)
        terms, grid = (
            code.parsed(self.terms, self._clients),
            grid_of(code.seed, self._stream, code.sketch.size, self._clients),
        )
        values, checksum, words, buffers = total.signed()
        totals = _Totals(*map(float, exact.from_words(words)))
        if not (0 <= totals.share < 2 and totals.samples_share > 0 and min(totals.norm, totals.buffer_change) >= 0):
            raise VoidSum("a client's vector was damaged")
        # Buffers that stand still for a round are no reason to expect less than this of them.
        self._state["buffer_change"] = max(totals.buffer_change, 1e-3 * terms.buffer_step * _BUFFER_STEPS, 1e-6)
        summed = grid.restored(values, terms.step)
        is_in_range = totals.norm <= _MOST_STEPS * terms.step and grid.checksum(values) == checksum
        is_fine = not scale.is_too_coarse(places, totals.norm, norm := norm_of(summed))
        scale.learn(places, totals.norm, norm if is_in_range and is_fine else None)
        if not (is_in_range and totals.buffer_change <= _MOST_BUFFER_STEPS * terms.buffer_step):
            raise VoidSum("the updates were larger than foreseen and their sum overflowed, or a vector was damaged")
        if not is_fine:
            raise VoidSum("the updates were smaller than foreseen, and rounding would have drowned them")
        coded = summed / np.float32(totals.share or 1)
        if norm and code.sketch.loses_anything:
            self._state["directions"] = code.sketch.next_directions(summed / np.float32(norm), terms.directions)
        changes = buffers.astype(np.float64) * (terms.buffer_step / totals.samples_share)
        return Update(code.sketch.rebuilt(coded, terms.directions), totals.loss / totals.samples_share, changes)

    def measures(self) -> dict[str, Any]:
        return {"bits": self._scale.bits}


def _weight(aggregator: object, context: Context, work: Work) -> float:
    """The factor that the aggregator will give to this client's delta."""
    assert isinstance(aggregator, Mean)
    return aggregator.weight(work) / effort if (effort := aggregator.effort(context, work)) else 0.0
