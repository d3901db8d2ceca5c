"""Checks on what parts return, so that a mistake in a user's part is named where it is made."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from fedplat.core.errors import RunError
from fedplat.core.free_clients import FreeClients
from fedplat.core.messages import Plan
from fedplat.core.weights import Weights

_WHOLE = int, np.integer


def cohort(selected: Iterable[int], available: FreeClients) -> list[int]:
    clients = [operator.index(client) for client in selected]
    if clients and not len(available):
        raise RunError(f"strategy.selector chose client {clients[0]}, but none is available.")
    if len(set(clients)) < len(clients):
        raise RunError("strategy.selector chose a client twice in one round.")
    # A number that fits in no array is no client's.
    for client in itertools.compress(clients, ~available.holds([c if 0 <= c < 2**62 else -1 for c in clients])):
        raise RunError(f"strategy.selector chose client {client}, which is not available.")
    return clients


def plans(planned: Iterable[Plan], clients: Sequence[int]) -> dict[int, Plan]:
    checked = list(planned)
    if len(checked) != len(clients):
        raise RunError(f"strategy.planner made {len(checked)} plans for {len(clients)} clients.")
    for plan in checked:
        whole = isinstance(plan.batch_size, _WHOLE) and isinstance(plan.steps, _WHOLE)
        if not (whole and plan.batch_size >= 1 and plan.steps >= 1 and 0 <= plan.lr <= math.inf):
            raise RunError(
                f"strategy.planner made {plan}. Batch size and steps are whole numbers from 1, and lr is not negative."
            )
        if not (plan.budget_bytes is None or (isinstance(plan.budget_bytes, _WHOLE) and plan.budget_bytes > 0)):
            raise RunError(f"strategy.planner made {plan}. A byte budget is a whole number from 1, or None.")
        if not (0 < plan.width <= 1 and (plan.down_bits is None or isinstance(plan.down_bits, _WHOLE))):
            raise RunError(f"strategy.planner made {plan}. A width is above 0 and at most 1, and bits are whole.")
    return dict(zip(clients, checked, strict=True))


def vector(value: object, weights: Weights, part: str) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != weights.vector.shape:
        found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise RunError(f"strategy.{part} returned {found}, but the model is a tensor of {len(weights.vector)} values.")
    return value.detach().to(weights.vector)
