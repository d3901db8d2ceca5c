"""The built-in networks. They are ordinary modules, and get no special treatment from the engines."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from torch import nn


def _fully_connected(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return layers[:-1]


def mlp(input_shape: tuple[int, ...], hidden: Sequence[int], classes: int) -> nn.Module:
    return nn.Sequential(*_fully_connected(math.prod(input_shape), *hidden, classes))


def lenet(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, *sides = input_shape
    features = 16 * math.prod(((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *_fully_connected(features, 120, 84, classes),
    )
