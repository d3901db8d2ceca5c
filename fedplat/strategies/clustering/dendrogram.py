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
    centres: NDArray[Any]
    #: The top of the tree as lines to draw, with the size of each leaf and the height of the cut.
    dendrogram: dict[str, Any] | None


def cluster(rows: NDArray[np.float64], count: int | None, most: int, min_gap: float) -> Found:
    """By Ward's method. With no `count`, the number of clusters is taken from the dendrogram."""
    if len(rows) < 2:
        return Found(np.zeros(len(rows), np.int64), rows, None)
    tree = ward(rows)
    owners = cut(tree, count or count_for(tree[::-1, 2], most, min_gap))
    centres = np.stack([rows[owners == own].mean(0) for own in range(owners.max() + 1)])
    return Found(owners, centres, drawing(tree, len(centres)))


def ward(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    from scipy.cluster import hierarchy
    from scipy.spatial import distance

    tree: NDArray[np.float64] = hierarchy.linkage(distance.pdist(rows), "ward")
    return tree


def cut(tree: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    """Each row's cluster, of at most `count`."""
    from scipy.cluster import hierarchy

    return in_order(hierarchy.fcluster(tree, min(count, 1 + int(np.count_nonzero(tree[:, 2] > _SAME))), "maxclust"))


def in_order(owners: NDArray[np.int64]) -> NDArray[np.int64]:
    """The same clusters, numbered from 0 in the order of their first rows."""
    _, firsts, places = np.unique(owners, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[places]


def drawing(tree: NDArray[np.float64], count: int) -> dict[str, Any]:
    from scipy.cluster import hierarchy

    drawn, rows = hierarchy.dendrogram(tree, _LEAVES, "lastp", no_plot=True), len(tree) + 1
    return {
        "lines": np.array([drawn["icoord"], drawn["dcoord"]]).transpose(1, 0, 2).tolist(),
        "sizes": [1 if leaf < rows else int(tree[leaf - rows, 3]) for leaf in drawn["leaves"]],
        "cut": float(np.append(tree[::-1, 2], 0.0)[count - 2 : count].mean()) if count > 1 else None,
    }


def count_for(heights: NDArray[np.float64], most: int, min_gap: float) -> int:
    """Given the merges' heights from the top down, the number of clusters below the widest gap."""
    # Near the leaves, one close pair would make a wide gap.
    top = heights[: min(most, (len(heights) + 1) // 2)] + _SAME
    gaps = top[:-1] / top[1:]
    return int(gaps.argmax()) + 2 if len(gaps) and gaps.max() >= min_gap else 1


def nearest(row: NDArray[np.float64], centres: NDArray[np.float64]) -> int:
    return int(np.square(centres - row).sum(1).argmin())
