"""Modules composed at random train on the batched engine as on the sequential one."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedplat.clients.engines.batched.tuning import Tuning
from tests.engines import NATIVE, OPTIMIZERS, PLANS, PORTABLE, assert_engines_agree
from tests.zoo import Apply

pytestmark = pytest.mark.usefixtures("no_fallback")
TUNINGS = [PORTABLE, NATIVE, Tuning(layout="channels-first", chunk_mb=0.1), Tuning("native", workers=2)]


class Around(nn.Module):
    """A residual link around a block, which may be used again."""

    def __init__(self, block, times):
        super().__init__()
        self.block, self.times = block, times

    def forward(self, x):
        for _ in range(self.times):
            x = x + self.block(x)
        return x


class LastState(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0][:, -1]


def choices(draw, shape):
    """Builders of the layers that fit one sample's `shape`."""
    width, has_bias, out = shape[0], draw(st.booleans()), draw(st.sampled_from([2, 3, 6, 18, 32]))
    anywhere = [nn.ReLU, nn.Tanh, lambda: Apply(torch.relu), lambda: Apply(lambda x: functional.gelu(x) * 0.5)]
    if len(shape) == 1:
        wide = draw(st.sampled_from([5, 17, 70]))
        return [
            *anywhere,
            lambda: nn.Linear(width, wide, has_bias),
            lambda: nn.Sequential(nn.Linear(width, wide, has_bias), nn.ReLU(inplace=True)),
            lambda: Around(nn.Sequential(nn.Linear(width, width), nn.Tanh()), 1 + has_bias),
            lambda: nn.Sequential(nn.Linear(width, 17), nn.LayerNorm(17)),
        ]
    conv, pool = (nn.Conv1d, nn.MaxPool1d) if len(shape) == 2 else (nn.Conv2d, nn.MaxPool2d)
    kernel, stride = draw(st.integers(1, min(3, *shape[1:]))), draw(st.integers(1, 2))
    options = {"padding": draw(st.integers(0, 1)), "bias": has_bias}
    layers = [
        *anywhere,
        lambda: conv(width, out, kernel, stride, **options),
        lambda: nn.Sequential(conv(width, out, 3, padding=1), nn.ReLU(), pool(kernel)),
        lambda: conv(width, 2 * width, kernel, groups=width, **options),
        lambda: Around(nn.Sequential(conv(width, width, 3, padding="same"), nn.Tanh()), 1 + has_bias),
        nn.Flatten,
    ]
    if min(shape[1:]) > 3:
        norm = nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d
        layers += [
            lambda: nn.Sequential(conv(width, 4, 1), nn.Tanh(), norm(4, eps=0.1)),
            lambda: nn.GroupNorm(1, width, 0.1),
            lambda: nn.Sequential(conv(width, 20, 1), norm(20, eps=0.1, affine=has_bias), nn.ReLU(inplace=True)),
            lambda: nn.Sequential(conv(width, 16, 1), Around(nn.GroupNorm(4, 16, 0.1), 1), nn.ReLU()),
        ]
    recurrent = draw(st.sampled_from([nn.LSTM, nn.GRU]))
    if len(shape) == 2:
        return [
            *layers,
            lambda: LastState(recurrent(shape[1], out, batch_first=True, bidirectional=has_bias)),
            lambda: nn.Sequential(
                nn.Linear(shape[1], 6),
                nn.TransformerEncoderLayer(6, 2, out, 0.0, batch_first=True, norm_first=has_bias),
            ),
        ]
    return [*layers, lambda: nn.AvgPool2d(kernel), lambda: nn.Flatten(2)]


@st.composite
def modules(draw):
    torch.manual_seed(draw(st.integers(0, 9)))
    data = draw(
        st.sampled_from([{"shape": (2, 8, 7)}, {"shape": (3, 9)}, {"shape": (40,)}, {"shape": (5,), "tokens": 9}])
    )
    module = nn.Sequential(*[nn.Embedding(9, 6)] * ("tokens" in data))
    sample = torch.zeros(2, *data["shape"], dtype=torch.long if "tokens" in data else None)
    for _ in range(draw(st.integers(2, 6))):
        builders = choices(draw, module.eval()(sample).shape[1:])
        layer = builders[draw(st.integers(0, 99)) % len(builders)]()
        module.append(layer.requires_grad_(draw(st.integers(0, 9)) < 9))
    return module.extend([nn.Flatten(), nn.Linear(module.eval()(sample)[0].numel(), 3)]).train(), data


@settings(max_examples=50, suppress_health_check=[HealthCheck.too_slow])
@given(
    modules(), st.lists(PLANS, min_size=1, max_size=5), st.sampled_from(sorted(OPTIMIZERS)), st.sampled_from(TUNINGS)
)
def test_any_module_and_cohort(built, cohort, rule, tuning):
    assert_engines_agree(built[0], [*cohort, (9, 5, 3, 0.1)], built[1], tunings=[tuning], **OPTIMIZERS[rule])
