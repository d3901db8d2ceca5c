"""Chooses a sum's step and bits, from what earlier sums showed.

The step is set before any client is heard, so the norm of the sum has to be foreseen. The server knows the clients'
weights, rates and steps. The rest follows from the last sum: how far clients moved, and how well they agreed.
"""

from __future__ import annotations

import math
from typing import Any

#: The first sum, and one after a miss, has so many bits. So has every sum of so few values that its norm jumps about.
WIDEST, _FEW_VALUES = 32, 256
#: The range, in deviations of an entry of the sum. About 6 are needed, and the rest is room for updates to grow.
_ROOM, _TIGHT_ROOM, _WIDE_ROOM = 32.0, 16.0, 2.0**16
#: Before the first sum: an entry of an update, over the rate and the root of the steps.
_FIRST_GUESS = 0.01
#: The foreseen size falls by at most this factor in a round.
_DECAY = 0.8
#: The most noise that rounding may add, as a share of the sum's norm.
_MOST_NOISE = 0.5
_LEAST_STEP = 1e-36


class Scale:
    """`state` lasts from sum to sum. `shares` add up to 1. A client's reach is its rate x the root of its steps."""

    def __init__(
        self, state: dict[str, Any], bits: int, length: int, shares: list[float], reaches: list[float]
    ) -> None:
        self._state, self._length, self._shares, self._reaches = state, length, shares, reaches
        is_wide = state.get("is_unsure", True) or length <= _FEW_VALUES
        # The sum of n roundings is the root of n times as noisy as one.
        self.bits = WIDEST if is_wide else min(bits + math.ceil(math.log2(len(shares)) / 2), WIDEST)
        room = _WIDE_ROOM if is_wide else _ROOM if bits >= 10 else _TIGHT_ROOM
        reach = sum(share * own for share, own in zip(shares, reaches, strict=True))
        agreement = max(state.get("agreement", 1.0), math.hypot(*shares))
        deviation = state.get("moved", _FIRST_GUESS) * reach * agreement
        self.step = max(deviation * room / 2 ** (self.bits - 1), _LEAST_STEP)

    def is_too_coarse(self, places: list[int], norms: float, norm: float) -> bool:
        """`norms` is the sum of the clients' norms, and `norm` that of their sum.

        Where updates cancel, the noise is compared with what chance alone would leave of them.
        """
        noise = self.step * math.sqrt(len(places) * self._length / 6)
        return norms > 0 and noise > _MOST_NOISE * max(norm, norms / math.sqrt(len(places)))

    def learn(self, places: list[int], norms: float, norm: float | None) -> None:
        """`norm` is None after a miss. `norms` is exact even then."""
        state, reach = self._state, sum(self._shares[place] * self._reaches[place] for place in places)
        if not (norms > 0 and reach > 0):
            state["is_unsure"] = True
            return
        moved = norms / reach / math.sqrt(self._length)
        state["moved"] = moved if norm is None else max(moved, _DECAY * state.get("moved", 0.0))
        state["agreement"], state["is_unsure"] = 1.0 if norm is None else min(norm / norms, 1.0), norm is None
