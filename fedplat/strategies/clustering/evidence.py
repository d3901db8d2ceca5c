"""What `similar` knows of the clients that trained from the anchor, and the clusters that it makes of that.

A client's evidence is its update's output layer, or else a sketch of the whole update. One run has only one kind.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.strategies.clustering import by_labels, dendrogram, output_layer
from fedplat.strategies.clustering.base import ClusterContext
from fedplat.strategies.clustering.prototypes import Space, prototypes

Evidence = NDArray[Any]
#: The updates in which the output layer is looked for. One would do, but for attackers and updates that are zero.
_MOST_LOOKS = 20


def look_for_layer(context: ClusterContext, deltas: NDArray[np.float32]) -> None:
    state = context.state
    for delta in deltas:
        if "layer" in state or state.get("looks", 0) == _MOST_LOOKS:
            return
        state["looks"] = state.get("looks", 0) + 1
        if shape := output_layer.shape_in(delta):
            # The updates that came before this one have no such layer, and so say nothing.
            nothing = output_layer.read(np.zeros_like(delta)[None], shape, context.seed)[0]
            state.update(layer=shape, sketches=dict.fromkeys(state.get("sketches", ()), nothing))


def read(context: ClusterContext, deltas: NDArray[np.float32]) -> Evidence:
    if "layer" in context.state:
        return output_layer.read(deltas, context.state["layer"], context.seed)
    return dendrogram.sketches(deltas, context.seed)


def cluster(
    context: ClusterContext, evidence: Mapping[int, Evidence], count: int | None, most: int, min_gap: float
) -> dict[int, int]:
    """Each client's cluster, numbered from 0. What `nearest` needs stays in the state."""
    state, rows = context.state, np.stack(list(evidence.values()))
    if "layer" in state:
        found, space = by_labels.cluster(rows, count, most, min_gap, context.rng("clusters"))
        state["space"] = tuple(space)
    else:
        found = dendrogram.cluster(rows, count, most, min_gap)
    compared = {"compare": "labels" if "layer" in state else "updates"}
    state.update(centres=found.centres, dendrogram=found.dendrogram and found.dendrogram | compared)
    return dict(zip(evidence, found.owners.tolist(), strict=True))


def nearest(context: ClusterContext, own: Evidence) -> int:
    """The cluster that one more client belongs to, as `cluster` numbered them."""
    state = context.state
    if "layer" in state:
        return int(by_labels.nearest(prototypes(own[None], Space(*state["space"])), state["centres"])[0])
    return dendrogram.nearest(own, state["centres"])
