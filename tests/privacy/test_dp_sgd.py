"""The steps of privacy for each record, and what they cost."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedplat.clients.private.accountant import Accountant
from fedplat.core.secret_draws import SecretDraws
from fedplat.core.work import Training
from fedplat.strategies.accounting import composed_epsilon
from fedplat.strategies.privacy import Privacy

# Opacus reads gradients through hooks, of which PyTorch warns.
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Optimal order is")


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer(4, 5, batch_first=True), nn.Linear(5, 2)

    def forward(self, inputs):
        return self.head(self.layer(inputs.view(-1, 4, 4))[0][:, -1])


def convolutional():
    layers = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 2))


MODULES = {
    "mlp": lambda: nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2)),
    "convolutional": convolutional,
    "recurrent": lambda: Recurrent(nn.LSTM),
}


def records(count):
    inputs = torch.randn(count, 16)
    return inputs, (inputs[:, 0] > 0).long()


def trained(simulate, module, data, privacy, **train):
    """The module's weights after one task at one site."""
    overrides = {"rounds": 1, "privacy": {"unit": "record"} | privacy, "train": train}
    return simulate(overrides, model=copy.deepcopy(module), data=[data], test_data=records(20)).state_dict()


def change(before, after):
    return torch.cat([(after[name] - own).flatten() for name, own in before.items()])


@pytest.mark.parametrize("name", MODULES)
def test_without_noise_the_steps_are_those_of_opacus(simulate, monkeypatch, name):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer
    from opacus.validators import ModuleValidator

    batches, poisson = [], SecretDraws.poisson
    monkeypatch.setattr(SecretDraws, "normal", lambda self, shape: torch.zeros(shape))
    monkeypatch.setattr(SecretDraws, "poisson", lambda *given: batches.append(poisson(*given)) or batches[-1])
    module, (inputs, labels) = MODULES[name](), records(60)
    found = trained(simulate, module, (inputs, labels), {"noise": 1, "clip": 0.7}, lr=0.3, batch_size=20, epochs=2)

    theirs = ModuleValidator.fix(module)
    wrapped = GradSampleModule(theirs)
    steps = torch.optim.SGD(theirs.parameters(), lr=0.3)
    optimizer = DPOptimizer(steps, noise_multiplier=0, max_grad_norm=0.7, expected_batch_size=20)
    for rows in batches[-6:]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    assert change(module.state_dict(), found).norm() > 0.05
    assert change(found, theirs.state_dict()).abs().max() < 1e-5


@pytest.mark.parametrize(("samples", "divisor"), [(16, 16), (5, 5)])
def test_the_noise_has_the_stated_deviation_also_at_a_site_smaller_than_a_batch(simulate, samples, divisor):
    module = nn.Sequential(nn.Linear(16, 1000), nn.Linear(1000, 2))
    found = trained(simulate, module, records(samples), {"noise": 30, "clip": 0.01}, lr=1, batch_size=16, epochs=1)
    assert change(module.state_dict(), found).std() == pytest.approx(30 * 0.01 / divisor, rel=0.04)


@pytest.mark.parametrize("odd", [1e4, 1e30])
def test_one_record_moves_a_step_by_at_most_the_bound(simulate, monkeypatch, odd):
    monkeypatch.setattr(SecretDraws, "normal", lambda self, shape: torch.zeros(shape))
    module, (inputs, labels) = MODULES["mlp"](), records(8)
    other = inputs.index_fill(0, torch.tensor([7]), odd)
    one, two = (
        trained(simulate, module, (own, labels), {"noise": 1, "clip": 0.5}, lr=1, batch_size=8, epochs=1)
        for own in (inputs, other)
    )
    # To replace a record is to remove one and to add one.
    assert 0 < change(one, two).norm() <= 2 * 0.5 / 8 + 1e-6


def test_each_record_joins_a_batch_by_its_own_coin():
    draws = SecretDraws(bytes(32))
    sizes = np.array([len(draws.poisson(np.arange(50), 0.04)) for _ in range(5000)])
    assert sizes.mean() == pytest.approx(2, rel=0.04)
    assert sizes.var() == pytest.approx(50 * 0.04 * 0.96, rel=0.08)
    assert (sizes == 0).mean() == pytest.approx(0.96**50, rel=0.1)


def accountant(rounds=10, batch_size=32, **privacy):
    return Accountant(Privacy(unit="record", **privacy), Training(batch_size=batch_size, epochs=1), rounds)


@pytest.mark.parametrize(("samples", "chance", "steps"), [(640, 0.05, 200), (96, 1 / 3, 30), (32, 1, 10), (7, 1, 10)])
def test_epsilon_is_that_of_opacus(samples, chance, steps):
    from opacus.accountants import RDPAccountant

    theirs = RDPAccountant()
    theirs.history = [(1.5, chance, steps)]
    assert (own := accountant(noise=1.5).of_run(samples)) == (pytest.approx(chance), 1.5, steps)
    assert composed_epsilon([own], 1e-5) == pytest.approx(theirs.get_epsilon(1e-5), rel=0.02)


@given(st.sampled_from([3, 32, 100, 5000]), st.sampled_from([1.0, 8.0]))
def test_a_sites_noise_is_the_least_that_meets_the_target(samples, target):
    chance, noise, steps = accountant(target_epsilon=target).of_run(samples)
    assert steps == 10 * math.ceil(samples / 32)
    assert (
        composed_epsilon([(chance, noise, steps)], 1e-5)
        <= target
        < composed_epsilon([(chance, noise * 0.99, steps)], 1e-5)
    )
