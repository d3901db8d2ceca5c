"""What Gaussian noise on Poisson samples costs in privacy, and how much noise a given cost needs."""

from __future__ import annotations

import functools
import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

LEAST_NOISE, MOST_NOISE = 1e-3, 1e6
#: A noise that is worked out has four digits, so that it reads well and is the same on every machine.
_PER_DECADE, _DECADES = 9000, 9
#: Skellam noise has a deviation d of at least so many steps. By Corollary 3.6 of Agarwal, Kairouz and Liu (2021), with
#: the integers' L1 norm bounded by their squared L2 norm, its divergence of a whole order a is then at most
#: 1 + (2 a + 5) / (2 a d^2) times a Gaussian's. So it is accounted as a Gaussian that is this much smaller.
LEAST_SKELLAM_DEVIATION, SKELLAM_WORTH = 64.0, 0.9997
_WHOLE_ORDERS = (*range(2, 65), 96, 128, 256, 512, 1024)


def composed_epsilon(runs: Sequence[tuple[float, float, int]], delta: float, has_skellam: bool = False) -> float:
    """Of several runs together. Each has the chance of being in a sample, its noise and its number of samples."""
    from dp_accounting import rdp

    orders = _WHOLE_ORDERS if has_skellam else None
    each = [(*_divergences(chance, noise, orders), rounds) for chance, noise, rounds in runs if rounds]
    if not each:
        return 0.0
    return float(rdp.compute_epsilon(each[0][0], sum(rounds * one_round for _, one_round, rounds in each), delta)[0])


def least_noise(epsilon_at: Callable[[float], float], target: float) -> float | None:
    """The least noise that spends at most `target`, by bisection. None if even the most spends more."""
    places = range(_PER_DECADE * _DECADES + 1)
    place = bisect_left(places, True, key=lambda place: epsilon_at(_noise_at(place)) <= target)
    return _noise_at(place) if place in places else None


@functools.cache
def least_step_noise(chance: float, steps: int, delta: float, target: float) -> float | None:
    """The same for one run of steps. Each site needs its own, so it tries a few Rényi orders in place of all."""
    return least_noise(lambda noise: _epsilon_at_best_order(chance, noise, steps, delta), target)


def _epsilon_at_best_order(chance: float, noise: float, steps: int, delta: float) -> float:
    """Epsilon falls with the order, and then rises. Any order gives a true bound, so a miss could only add noise."""
    from dp_accounting import rdp

    orders = rdp.rdp_privacy_accountant.DEFAULT_RDP_ORDERS

    @functools.cache
    def at(place: int) -> float:
        order, one_step = _divergences(chance, noise, (orders[place],))
        return float(rdp.compute_epsilon(order, steps * one_step, delta)[0])

    return at(bisect_left(range(len(orders) - 1), True, key=lambda n: at(n) < math.inf and at(n) <= at(n + 1)))


def _noise_at(place: int) -> float:
    decade, digits = divmod(place, _PER_DECADE)
    return float(f"{1000 + digits}e{decade - 6}")


@functools.cache
def _divergences(chance: float, noise: float, orders: tuple[float, ...] | None = None) -> tuple[Any, Any]:
    import dp_accounting

    # It warns of each order that it has to leave out, which only loosens the bound.
    logging.getLogger("absl").setLevel(logging.ERROR)
    accountant = dp_accounting.rdp.RdpAccountant(orders)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(chance, dp_accounting.GaussianDpEvent(noise)))
    return accountant.orders, accountant.rdp
