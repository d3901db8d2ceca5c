"""Finds a classifier's output layer in an update, and reads it.

A softmax's errors sum to zero over the classes. So under SGD, the change of the layer's biases sums to zero, and so
does each column of the change of its weights. That gives the layer's shape, and shows that each row is a sum of the
features of the client's samples, each times its error on that row's label.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from fedplat.core import seeding

Floats = NDArray[np.float32]
#: The two rows of a binary classifier are one vector and its negative, which cannot tell skew from a conflict.
_FEWEST_CLASSES = 3
_MOST_CLASSES, _MOST_FEATURES = 128, 4096
#: How many weights are kept of one update.
_MOST_KEPT = 4096
#: How far from zero a sum may be, as a share of its terms' norm. It leaves room for weight decay.
_TOLERANCE = 0.02


def shape_in(delta: Floats) -> tuple[int, int] | None:
    """The classes and features of the softmax layer, with biases, that the update ends in; None if there is none."""
    shapes = []
    for classes in range(_FEWEST_CLASSES, min(_MOST_CLASSES, len(delta) // 3) + 1):
        if _cancels(delta[-classes:]):
            weights = delta[:-classes][::-1]
            widths = np.arange(2, min(_MOST_FEATURES, len(weights) // classes) + 1)
            # One column rules out most widths.
            column = weights[np.arange(classes)[:, None] * widths]
            for width in widths[np.abs(column.sum(0)) <= 10 * _TOLERANCE * np.linalg.norm(column, axis=0)].tolist():
                if _cancels(weights[: classes * width].reshape(classes, width)):
                    shapes.append((classes, width))
    return max(shapes, key=lambda shape: shape[0] * shape[1], default=None)


def _cancels(terms: Floats) -> bool:
    return bool(np.linalg.norm(terms.sum(0)) < _TOLERANCE * np.linalg.norm(terms))


def read(deltas: Floats, shape: tuple[int, int], seed: int) -> Floats:
    """For each update, a row for each label: its weights, and then its bias. A wide layer is count-sketched."""
    (classes, features), count = shape, len(deltas)
    weights = deltas[:, -classes * (features + 1) : -classes].reshape(count, classes, features).astype(np.float64)
    if features > (width := _MOST_KEPT // classes):
        weights *= seeding.generator(seed, "sketch").integers(2, size=features) * 2 - 1
        weights = np.pad(weights, ((0, 0), (0, 0), (0, -features % width))).reshape(count, classes, -1, width).sum(2)
    layers = np.concatenate([weights, deltas[:, -classes:, None]], 2)
    scaled: Floats = (layers / np.linalg.norm(layers, axis=(1, 2), keepdims=True).clip(min=1e-300)).astype(np.float32)
    return scaled
