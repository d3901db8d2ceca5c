"""Measures how far the labels of two clusters conflict. It looks only at labels that both hold, so skew is no conflict.

Each measure is a ratio, which is near 1 or below it for two parts of one group.
"""

from __future__ import annotations

import math

import numpy as np

from fedplat.strategies.clustering.output_layer import Floats
from fedplat.strategies.clustering.prototypes import unit

#: Any two parts of one group agree less with each other than within themselves, by up to about this factor.
_BY_CHANCE = 2.0
#: About the standard deviation of the cosine of two unrelated prototypes.
_NOISE = 0.2
_TINY = 1e-9


class Pooled:
    """A cluster's prototypes, added up for each label. A client counts by the length of its own."""

    def __init__(self, held: Floats) -> None:
        lengths = np.linalg.norm(held, axis=2).astype(np.float64)
        self.sums: Floats = held.sum(0)
        self.lengths, self.squares = lengths.sum(0), np.square(lengths).sum(0)
        #: The weighted sum of cosines over the pairs of different members, and the sum of those weights.
        self.agreement = float(np.square(self.sums).sum() - self.squares.sum())
        self.pairs = float((np.square(self.lengths) - self.squares).sum())
        #: Whether a label rests on at least two members' worth of evidence.
        self.is_known = np.square(self.lengths) >= 2 * self.squares + _TINY


def conflict(one: Pooled, other: Pooled) -> float:
    return max(_disagreement(one, other), _exchange(one, other))


def _disagreement(one: Pooled, other: Pooled) -> float:
    """Over all labels, how much better two clients agree within the clusters than between them."""
    pairs = float(one.lengths @ other.lengths)
    if min(pairs, one.pairs + other.pairs) < 1e-4:
        return 0.0
    within = (one.agreement + other.agreement) / (one.pairs + other.pairs)
    between = float((one.sums * other.sums).sum()) / pairs
    error = _NOISE * math.sqrt(one.squares @ other.squares) / pairs
    return within / (_BY_CHANCE * (max(between, 0.0) + error))


def _exchange(one: Pooled, other: Pooled) -> float:
    """How much nearer some label of one cluster is to a different label of the other than either is to its namesake.

    This shows a conflict in a few labels, which the rest would hide in a mean.
    """
    known = one.is_known & other.is_known
    distances = np.sqrt((1 - unit(one.sums[known]) @ unit(other.sums[known]).T).clip(min=1e-4))
    return float((np.minimum.outer(distances.diagonal(), distances.diagonal()) / distances).max(initial=0.0))
