"""A tight lower bound on the length of a round under any assignment to edges, by branch and bound on their loads."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

Ints = NDArray[np.int64]


def shortest_s(times_s: NDArray[np.float64], known_s: float, step: float = 0.01) -> float:
    """A length that no assignment beats, and that the best one is at most `step` above.

    `times_s[client, edge, n]` is a task's time if the edge has n + 1 clients, and is infinite out of reach. Some
    assignment takes `known_s`. Only a proof that nothing fits is slow, so the search comes from above and needs one.
    """

    def fits(length_s: float) -> bool:
        bearable = (times_s <= length_s).sum(2)
        return _fits(bearable, np.zeros(bearable.shape[1], np.int64), bearable.max(0))

    # The slowest client's own time is often the answer.
    if fits(slowest_s := float(times_s[:, :, 0].min(1).max())):
        return slowest_s
    while fits(known_s := known_s / (1 + step)):
        pass
    return max(known_s, slowest_s)


def _fits(bearable: Ints, least: Ints, most: Ints) -> bool:
    """Whether every client can have an edge whose load it can bear, given bounds on each edge's load.

    An edge has a numbered seat for each client, and a client may take any seat up to the load that it can bear. If not
    everyone finds a seat there is no assignment. If all do, and an edge is too full for one, its load is branched on.
    """
    count = len(bearable)
    # An edge has n clients only if n can bear that, and it has all whom the other edges have no room for.
    most = np.minimum(most, (-np.sort(-bearable, axis=0) > np.arange(count)[:, None]).sum(0))
    least = np.maximum(least, count - (most.sum() - most))
    most = np.minimum(most, count - (least.sum() - least))
    if (least > most).any():
        return False
    edge_of = np.repeat(np.arange(len(most)), most)
    seats = np.arange(len(edge_of)) - (np.cumsum(most) - most)[edge_of] + 1
    allowed = bearable[:, edge_of] >= np.maximum(seats, least[edge_of])
    if ((taken := maximum_bipartite_matching(csr_array(allowed), "column")) < 0).any():
        return False
    edges = edge_of[taken]
    loads, borne = np.bincount(edges, minlength=len(most))[edges], bearable[np.arange(count), edges]
    if (loads <= borne).all():
        return True
    client = np.where(loads > borne, most[edges] - least[edges], -1).argmax()
    is_split, load = np.arange(len(most)) == edges[client], (borne[client] + loads[client] - 1) // 2
    return _fits(bearable, np.where(is_split, load + 1, least), most) or _fits(
        bearable, least, np.where(is_split, load, most)
    )
