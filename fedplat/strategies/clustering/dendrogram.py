"""Agglomerative clustering of updates, which are first reduced to short random projections so that thousands fit."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedplat.core import seeding

#: A prime, so that no layer's rows line up with it.
SKETCH = 509
_LEAVES = 30
#: Updates that are nearer than this are never told apart.
_SAME = 1e-6


def sketches(deltas: NDArray[np.float32], seed: int) -> NDArray[np.float64]:
    """A count sketch of each row: entries get random signs, and are summed by their index modulo SKETCH."""
    size = deltas.shape[1]
    signs = seeding.generator(seed, "sketch").integers(2, size=size, dtype=np.int8) * np.float32(2) - 1
    rows, whole = np.zeros((len(deltas), SKETCH)), size - size % SKETCH
    for row, delta in zip(rows, deltas, strict=True):
        signed = delta * signs
        row += signed[:whole].reshape(-1, SKETCH).sum(0, dtype=np.float64)
        row[: size - whole] += signed[whole:]
    unit: NDArray[np.float64] = rows / np.sqrt(np.square(rows).sum(1, keepdims=True)).clip(min=1e-300)
    return unit


class Found(NamedTuple):
    #: Each row's cluster. They are numbered in the order of their first rows.
    owners: NDArray[np.int64]
    centres: NDArray[np.float64]
    #: The top of the tree as lines to draw, with the size of each leaf and the height of the cut.
    dendrogram: dict[str, Any] | None


def cluster(rows: NDArray[np.float64], count: int | None, most: int, min_gap: float) -> Found:
    """By Ward's method. With no `count`, the number of clusters is taken from the dendrogram."""
    from scipy.cluster import hierarchy

    if len(rows) < 2:
        return Found(np.zeros(len(rows), np.int64), rows, None)
    tree = hierarchy.linkage(rows, "ward")
    heights = np.append(tree[::-1, 2], 0.0)
    count = min(count or count_for(heights[:-1], most, min_gap), 1 + int(np.count_nonzero(heights > _SAME)))
    _, firsts, places = np.unique(hierarchy.fcluster(tree, count, "maxclust"), return_index=True, return_inverse=True)
    owners = np.argsort(np.argsort(firsts))[places]
    drawn = hierarchy.dendrogram(tree, _LEAVES, "lastp", no_plot=True)
    dendrogram = {
        "lines": np.array([drawn["icoord"], drawn["dcoord"]]).transpose(1, 0, 2).tolist(),
        "sizes": [1 if leaf < len(rows) else int(tree[leaf - len(rows), 3]) for leaf in drawn["leaves"]],
        "cut": float(heights[len(firsts) - 2 : len(firsts)].mean()) if len(firsts) > 1 else None,
    }
    return Found(owners, np.stack([rows[owners == own].mean(0) for own in range(len(firsts))]), dendrogram)


def count_for(heights: NDArray[np.float64], most: int, min_gap: float) -> int:
    """Given the merges' heights from the top down, the number of clusters below the widest gap."""
    # Near the leaves, one close pair would make a wide gap.
    top = heights[: min(most, (len(heights) + 1) // 2)] + _SAME
    gaps = top[:-1] / top[1:]
    return int(gaps.argmax()) + 2 if len(gaps) and gaps.max() >= min_gap else 1


def nearest(row: NDArray[np.float64], centres: NDArray[np.float64]) -> int:
    return int(np.square(centres - row).sum(1).argmin())
