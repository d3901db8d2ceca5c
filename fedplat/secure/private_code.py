"""Distributed differential privacy: each client clips its delta, and adds its share of the noise inside the sum.

The noise is Skellam's, the difference of two Poisson draws (Agarwal, Kairouz and Liu, 2021). It is whole, and a sum
of such noises is one again. A client works out its share by itself, from the cohort that its neighbours confirm.
"""

from __future__ import annotations

import math
import secrets
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fedplat.core.context import Context
from fedplat.core.errors import MessageError
from fedplat.core.secret_draws import LEAST_MEAN, SecretDraws
from fedplat.core.work import Work
from fedplat.secure.code import Code, Reading, Seat, Update, VoidSum, header_of
from fedplat.secure.grid import Floats, Grid, Integers, grid_of, norm_of, padded
from fedplat.secure.protocol.graph import Tolerance, degree_and_threshold
from fedplat.secure.protocol.ring import Form, Section, Vector
from fedplat.strategies.accounting import LEAST_SKELLAM_DEVIATION
from fedplat.strategies.privacy import CLIP, Privacy

_HEADER = struct.Struct("<d")
#: The bound in steps, over the root of the length. Rounding then lengthens a vector by about 0.3%.
_FINENESS = 5.0
#: The range holds so many deviations of an entry, even if all clients send the same delta.
_ROOM = 8.0


class Sizes(NamedTuple):
    #: The largest norm of a client's integers before their noise.
    bound: float
    #: Of one client's noise.
    variance: float
    bits: int


class PrivateCode(Code):
    """Nothing but the deltas is summed, and with them the count that adapts the bound."""

    hides_failures = True

    def __init__(self, privacy: Privacy, tolerance: Tolerance, size: int, seed: int, expected: int) -> None:
        assert privacy.noise is not None
        self.privacy, self.seed, self.expected, self.size = privacy, seed, expected, size + 1
        self._noise, self._tolerance = privacy.noise, tolerance
        self.most_bytes = 8 * (padded(self.size) + 1)

    def sizes(self, clients: int) -> Sizes:
        """The noise is full even in the smallest sum that can be unmasked, and without that of its colluders."""
        if (found := degree_and_threshold(clients, self._tolerance)) is None:
            raise MessageError(f"a cohort of {clients} is too small to hide an update")
        honest, length = found[1] - self._tolerance.colluders_among(clients), padded(self.size)
        deviation = max(LEAST_SKELLAM_DEVIATION, math.sqrt(2 * LEAST_MEAN * honest) + 1)
        bound = max(_FINENESS * math.sqrt(length), 100.0, deviation / self._noise)
        variance = (self._noise * bound) ** 2 / honest
        largest = _ROOM * math.sqrt(clients * (variance + 1 / 4) + (clients * bound) ** 2 / length)
        return Sizes(bound, variance, min(math.ceil(math.log2(largest)) + 1, 62))

    def form(self, clients: int) -> Form:
        return [Section(padded(self.size), self.sizes(clients).bits), Section(1, 64)]

    def steps_in_clip(self, clients: int) -> float:
        """A vector of this norm is nearly always within the bound once it is rounded."""
        return math.sqrt(self.sizes(clients).bound ** 2 - padded(self.size) / 6) - 2

    def vector(self, update: Update, seat: Seat) -> tuple[Vector, Floats | None]:
        ((clip,), _), share = header_of(_HEADER, seat.terms), self.privacy.count_share
        sizes, grid = self.sizes(seat.clients), grid_of(self.seed, seat.stream, self.size, seat.clients)
        norm = norm_of(update.delta)
        clipped = update.delta * np.float64(math.sqrt(1 - share) / max(norm, clip))
        whole = np.append(clipped, math.copysign(math.sqrt(share), clip - norm)).astype(np.float32)
        values = _within(sizes.bound, grid.rotated(whole, self.steps_in_clip(seat.clients)), grid, seat.place)
        values += SecretDraws(secrets.token_bytes(32)).skellam(len(values), sizes.variance)
        return Vector(self.form(seat.clients), [values, grid.checksum(values)]), None

    def reading(self, context: Context, cohort: Sequence[Work]) -> Reading:
        return _PrivateReading(self, context.state, cohort)


def _within(bound: float, rotated: Floats, grid: Grid, place: int) -> Integers:
    """The guarantee rests on this check of the very integers, and not on the clipping before it."""
    while np.linalg.norm((values := grid.rounded(rotated, place)).astype(np.float64)) > bound:
        rotated = rotated * np.float32(0.99)
    return values


class _PrivateReading(Reading):
    def __init__(self, code: PrivateCode, state: dict[str, Any], cohort: Sequence[Work]) -> None:
        self._code, self._state, self._stream, self._clients = code, state, cohort[0].stream, len(cohort)
        self._clip: float = state.get(CLIP, code.privacy.clip)
        self.terms, self.form = _HEADER.pack(self._clip), code.form(len(cohort))

    def mean(self, total: Vector, places: Sequence[int]) -> Update:
        code, (values, checksum), share = self._code, total.signed(), self._code.privacy.count_share
        grid = grid_of(code.seed, self._stream, code.size, self._clients)
        if grid.checksum(values) != checksum:
            raise VoidSum("the sum overflowed, or a client's vector was damaged")
        summed = grid.restored(values, 1 / code.steps_in_clip(self._clients))
        if share:
            lead = float(summed[-1]) / math.sqrt(share)
            self._state[CLIP] = code.privacy.next_clip(self._clip, 0.5 + lead / (2 * code.expected))
        return Update(summed[:-1] * np.float32(self._clip / math.sqrt(1 - share) / len(places)), 0.0, np.zeros(0))

    def measures(self) -> dict[str, Any]:
        return {"bits": self.form[0].bits, "clip": self._clip}
