"""The built-in networks. They are ordinary modules, and get no special treatment from the engines."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, nn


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


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), norm(outputs)
        shortcut = (nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs)) if stride > 1 else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, images: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(images)).relu()))
        result: Tensor = (inner + self.downsample(images)).relu()
        return result


def resnet18(input_shape: tuple[int, ...], classes: int, width: int, groups: int | None) -> nn.Module:
    """After He et al. (2016). Its layers have the names that published weights use. With no `groups`, BatchNorm."""

    def norm(channels: int) -> nn.Module:
        return nn.BatchNorm2d(channels) if groups is None else nn.GroupNorm(math.gcd(groups, channels), channels)

    is_small = max(input_shape[1:]) <= 64
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(input_shape[0], width, *((3, 1, 1) if is_small else (7, 2, 3)), bias=False),
        "bn1": norm(width),
        "relu": nn.ReLU(),
        "maxpool": nn.Identity() if is_small else nn.MaxPool2d(3, 2, 1),
    }
    for stage, (inputs, outputs) in enumerate(itertools.pairwise(width * factor for factor in (1, 1, 2, 4, 8)), 1):
        first = _Residual(inputs, outputs, outputs // inputs, norm)
        layers[f"layer{stage}"] = nn.Sequential(first, _Residual(outputs, outputs, 1, norm))
    layers |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(8 * width, classes)}
    return nn.Sequential(OrderedDict(layers))


class TokenLstm(nn.Module):
    """Scores the token that follows each one, or with `last_only` the token that follows them all."""

    def __init__(self, tokens: int, embedding: int, hidden: int, layers: int, last_only: bool) -> None:
        super().__init__()
        self.embedding, self.last_only = nn.Embedding(tokens, embedding), last_only
        self.lstm, self.head = nn.LSTM(embedding, hidden, layers, batch_first=True), nn.Linear(hidden, tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.lstm(self.embedding(tokens))[0]
        scores: Tensor = self.head(states[:, -1] if self.last_only else states)
        return scores
