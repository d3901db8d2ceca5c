"""A change in place reaches the tensors that it does in a plain loop, whether or not the self-check has met it."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import zoo
from tests.engines import RAGGED, assert_engines_agree


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.conv, self.change = nn.Conv2d(2, 16, 5), change
        self.register_buffer("total", torch.ones(2, 3))

    def forward(self, x):
        return self.change(self, self.conv(x))[:, :3].mean((2, 3))


def clamped_weights(module, y):
    z = y * 1
    module.conv.weight.data.view(-1).clamp_(-0.05, 0.05)
    return z


DOUBTFUL = {
    "view": lambda m, y: (y.view(len(y), -1).relu_(), y)[1],
    "flatten": lambda m, y: (functional.leaky_relu(torch.flatten(y, 1), inplace=True), y)[1],
    "assigned": lambda m, y: (operator.setitem(y.flatten(1), (slice(None), 0), 9), y)[1],
    "contiguous": lambda m, y: (y.contiguous().mul_(2), y)[1],
    "through slices": lambda m, y: (y[:, :2].flatten(1)[:, 1:].mul_(3), y)[1],
    "the original": lambda m, y: (v := y.view(len(y), -1), y.mul_(2), v.view_as(y))[2],
    "an earlier view": lambda m, y: (v := y.transpose(2, 3), y.flatten(1).mul_(2), v)[2],
    "a plain copy": lambda m, y: (y.permute(0, 2, 3, 1).reshape(len(y), -1).mul_(2), y)[1],
    "weights": clamped_weights,
}
HARMLESS = {
    "never read again": lambda m, y: y.flatten(1).mul_(2).view_as(y).relu_(),
    "read before": lambda m, y: y.add_(y.flatten(1).mean(1).detach().view(-1, 1, 1, 1)),
    "a true view": lambda m, y: (y.view(len(y), 4, 4, *y.shape[2:]).mul_(2), y)[1],
    "buffer": lambda m, y: y * (m.total.flatten().mul_(1.1), m.total.mean())[1],
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_change_that_a_copy_could_miss_is_right(name):
    assert_engines_agree(Changing(DOUBTFUL[name]), RAGGED[3:5], zoo.IMAGE)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", HARMLESS)
def test_any_other_change_stays_batched(name):
    assert_engines_agree(Changing(HARMLESS[name]), RAGGED[3:5], zoo.IMAGE)
