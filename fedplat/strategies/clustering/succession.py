"""When clusters are formed again, decides which old cluster each new one goes on from."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fedplat.strategies.clustering.base import Clusters


def succeed(clusters: Clusters, found: Mapping[int, int]) -> list[int]:
    """Move the clients to the clusters `found`, and return the number that each of those now has.

    A cluster keeps the number, and so the model and the optimiser's state, of the old one that it shares most members
    with. Where an old one has split, its smaller parts get new numbers and copies of its model.
    """
    from scipy.optimize import linear_sum_assignment

    shared = np.zeros((max(found.values()) + 1, max(clusters.models) + 1))
    np.add.at(shared, (list(found.values()), [clusters.owners[client] for client in found]), 1)
    heirs = dict(zip(*linear_sum_assignment(shared, maximize=True), strict=True))
    numbers = []
    for new, members in enumerate(shared):
        is_heir = new in heirs and members[heirs[new]] == members.max()
        numbers.append(int(heirs[new]) if is_heir else max(clusters.models) + 1)
        clusters.models.setdefault(numbers[-1], clusters.models[int(members.argmax())])
    clusters.owners.update({client: numbers[new] for client, new in found.items()})
    return numbers
