"""Turns updates of the output layer into prototypes: for each label, what a client's samples of it look like.

Label skew changes the length of a prototype. Only other samples under the same label change its direction.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fedplat.strategies.clustering.output_layer import Floats

_COMPONENTS = 40


class Space(NamedTuple):
    #: The features of an average sample. They tell how common a label is, and nothing of what it means.
    mean: Floats
    #: Projects features on their principal components, and whitens those, so that classes look less alike.
    whitening: Floats


def space_of(layers: Floats) -> Space:
    """`layers` is as `output_layer.read` gives it."""
    weights, biases = layers[..., :-1], layers[..., -1]
    mean = np.tensordot(biases, weights, 2) / max(np.square(biases).sum(), 1e-30)
    rows = unit(weights - biases[..., None] * mean, (1, 2)).reshape(-1, len(mean))
    variances, directions = (part[..., ::-1][..., :_COMPONENTS] for part in np.linalg.eigh(rows.T @ rows))
    # There are about as many strong components as classes. The rest is mostly noise, and is not scaled up as far.
    ridge = max(variances[: layers.shape[1]][-1], 1e-4 * variances[0], 1e-30)
    return Space(mean, directions / np.sqrt(variances.clip(min=0) + ridge))


def prototypes(layers: Floats, space: Space) -> Floats:
    """As (clients, labels, components). Each client's have a norm of 1 together."""
    return unit(layers[..., :-1] @ space.whitening - layers[..., -1:] * (space.mean @ space.whitening), (1, 2))


def held(layers: Floats, own: Floats) -> Floats:
    """The prototypes of labels that a client surely holds, since it raised their bias. The others become zero."""
    return np.where(layers[..., -1:] > 0, own, np.float32(0))


def unit(values: Floats, axis: int | tuple[int, ...] = -1) -> Floats:
    scaled: Floats = values / np.sqrt(np.square(values).sum(axis, keepdims=True)).clip(min=1e-15)
    return scaled
