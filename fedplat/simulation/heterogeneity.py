"""How unequal a run's clients are, measured on them and not read off the settings."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fedplat.data.federated import FederatedData, label_counts
from fedplat.simulation.population import SimulatedPopulation

_MOST_CLIENTS = 1000


def label_distance(counts: ArrayLike) -> float:
    """The total variation between a client's labels and everyone's, as a mean weighted by samples. From 0 to 1."""
    table = np.asarray(counts, float)
    expected = table.sum(1, keepdims=True) * table.sum(0) / table.sum()
    return float(np.abs(table - expected).sum() / (2 * table.sum()))


def spread(values: ArrayLike) -> float:
    """The 95th percentile over the 5th."""
    low, high = np.percentile(np.asarray(values, float), [5, 95])
    return float(high / low)


def measure(data: FederatedData, population: SimulatedPopulation, batch_size: int) -> dict[str, float | None]:
    """Of up to 1,000 clients that can train, with their devices as they are in round 1."""
    able = population.able
    clients = np.random.default_rng(0).choice(able, min(len(able), _MOST_CLIENTS), replace=False).tolist()
    devices, counts = population.conditions(clients, 1), label_counts(data, clients)
    return {
        "label_distance": label_distance(counts) if any(map(any, counts)) else None,
        "size_spread": spread(population.samples(clients)),
        "speed_spread": spread([device.cost.step_s(batch_size) for device in devices]),
        "link_spread": spread([device.up_byte_s for device in devices]),
    }
