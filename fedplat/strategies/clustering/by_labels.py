"""Clusters clients by their prototypes, into as many clusters as conflict with each other.

It is spherical k-means with a centre for each cluster and label. It raises the sum of the lengths of the clusters'
summed prototypes. Two clients with no label in common add nothing to that by being apart, so skew does not drive it.
"""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import NDArray

from fedplat.strategies.clustering import dendrogram
from fedplat.strategies.clustering.conflicts import Pooled, conflict
from fedplat.strategies.clustering.output_layer import Floats
from fedplat.strategies.clustering.prototypes import Space, held, prototypes, space_of, unit

Owners = NDArray[np.int64]
#: The most clients among which the clusters are searched for. The others then join them.
_SEARCHED = 1000
#: The principal components that Ward's method sees.
_COMPONENTS = 12
_RANDOM_STARTS, _MOST_SWEEPS, _LAST_SWEEPS = 10, 30, 5
#: The search ends after this many numbers of clusters in a row have failed.
_PATIENCE = 3
#: The share of clients that may move in one sweep. If all did, they could trade places for ever.
_MOVING = 0.7


def cluster(
    layers: Floats, count: int | None, most: int, min_gap: float, rng: np.random.Generator
) -> tuple[dendrogram.Found, Space]:
    """With no `count`, it finds the most clusters of which every two conflict by `min_gap`."""
    space = space_of(layers)
    everyone, searched = prototypes(layers, space), np.sort(rng.permutation(len(layers))[:_SEARCHED])
    own, owners = everyone[searched], np.zeros(len(searched), np.int64)
    tree = dendrogram.ward(_denoised(own)) if len(own) > 1 else None
    if tree is not None and count:
        owners = _best(own, dendrogram.cut(tree, count), rng)
    elif tree is not None:
        sure, failed = held(layers[searched], own), 0
        for tried in range(2, min(most, len(own) // 2) + 1):
            found = _best(own, dendrogram.cut(tree, tried), rng)
            pooled = [Pooled(sure[found == number]) for number in np.unique(found)]
            if all(conflict(*pair) >= min_gap for pair in itertools.combinations(pooled, 2)):
                owners, failed = found, 0
            elif (failed := failed + 1) == _PATIENCE:
                break
    for _ in range(_LAST_SWEEPS):
        owners = dendrogram.in_order(nearest(everyone, unit(_sums(own, owners, owners.max() + 1))))
        own = everyone
    centres = unit(_sums(everyone, owners, owners.max() + 1))
    drawing = None if tree is None else dendrogram.drawing(tree, len(centres))
    return dendrogram.Found(owners, centres, drawing), space


def nearest(own: Floats, centres: Floats) -> Owners:
    owners: Owners = np.tensordot(own, centres, ((1, 2), (1, 2))).argmax(1)
    return owners


def _denoised(own: Floats) -> NDArray[np.float64]:
    """Each client's direction in the leading principal components."""
    from scipy import linalg

    rows = own.reshape(len(own), -1).astype(np.float64)
    rows -= rows.mean(0)
    leading = (max(len(rows) - _COMPONENTS, 0), len(rows) - 1)
    variances, places = linalg.eigh(rows @ rows.T, subset_by_index=leading)
    # What is only rounding must not be scaled up.
    places *= np.sqrt(np.where(variances > 1e-8, variances, 0))
    directions: NDArray[np.float64] = places / np.linalg.norm(places, axis=1, keepdims=True).clip(min=1e-4)
    return directions


def _best(own: Floats, first: Owners, rng: np.random.Generator) -> Owners:
    """The best of the partitions that are reached from `first`, and from random ones with as many clusters."""
    count = int(first.max()) + 1
    starts = [first, *(rng.permutation(len(own)) % count for _ in range(_RANDOM_STARTS * (count > 1)))]
    reached = (_improved(own, start, count, rng) for start in starts)
    return max(reached, key=lambda owners: float(np.linalg.norm(_sums(own, owners, count), axis=2).sum()))


def _improved(own: Floats, owners: Owners, count: int, rng: np.random.Generator) -> Owners:
    """Clients move to the cluster that they add most to. As in Hartigan's method, each is first taken from its own."""
    by_label = np.ascontiguousarray(own.transpose(1, 2, 0))
    squares = np.square(by_label).sum(1, keepdims=True)
    for _ in range(_MOST_SWEEPS):
        sums = _sums(own, owners, count).transpose(1, 0, 2)
        before = np.square(sums).sum(2, keepdims=True)
        signs = np.where(owners == np.arange(count)[:, None], np.float32(-1), np.float32(1))
        after = (before + 2 * signs * (sums @ by_label) + squares).clip(min=0)
        wanted = (signs * (np.sqrt(after) - np.sqrt(before)).sum(0)).argmax(0)
        if np.array_equal(wanted, owners):
            break
        owners = np.where(rng.random(len(own)) < _MOVING, wanted, owners)
    return owners


def _sums(own: Floats, owners: Owners, count: int) -> Floats:
    return np.tensordot((owners == np.arange(count)[:, None]).astype(np.float32), own, 1)
