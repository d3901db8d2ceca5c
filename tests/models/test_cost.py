import pytest
import torch
from torch import nn

from fedplat.models.cost import FlopCount


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_each_gradient_of_a_convolution_costs_a_forward_pass(kind, groups):
    with FlopCount() as count:
        kind(8, 8, 3, padding=1, groups=groups)(torch.ones(1, 8, 5, 5, requires_grad=True)).sum().backward()
    assert count.flops == 3 * 2 * 25 * 9 * 8 * 8 // groups
