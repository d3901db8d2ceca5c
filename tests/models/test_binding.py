"""A loss finds the client's parameters and hooks however it names the user's, and shares no state among clients."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedplat
from tests.helpers import clients_of
from tests.plain_loop import assert_as_plain_loop


class Keeper:
    def __call__(self, layer, inputs, outputs):
        self.outputs = outputs


def penalised(model, strength):
    return lambda o, y: F.cross_entropy(o, y) + sum(strength(p) * p.abs().sum() for p in model.parameters())


def by_set(model):
    chosen = {model[0].weight}
    return penalised(model, lambda parameter: 0.1 * (parameter in chosen))


def by_key(model):
    strengths = {model[0].weight: 0.1, model[2].bias: 0.2}
    return penalised(model, lambda parameter: strengths.get(parameter, 0))


def by_id(model):
    skipped = [id(model[0].bias)]
    return penalised(model, lambda parameter: 0.1 * (id(parameter) not in skipped))


def by_hook(model):
    (keeper,) = model[0]._forward_hooks.values()
    return lambda o, y: F.cross_entropy(o, y) + keeper.outputs.square().mean()


@pytest.mark.parametrize("loss_of", [by_set, by_key, by_id, by_hook])
def test_a_loss_finds_the_clients_own(simulate, loss_of):
    module = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    module[0].register_forward_hook(Keeper())
    with torch.no_grad():
        module(torch.ones(2, 4))
    assert_as_plain_loop(simulate, module, clients_of([9, 13, 5]), loss_of)


class Counting(nn.Module):
    def __init__(self, smoothing):
        super().__init__()
        self.calls, self.smoothing = 0, smoothing

    def forward(self, outputs, labels):
        self.calls += 1
        return F.cross_entropy(outputs, labels, label_smoothing=self.smoothing * (self.calls > 500))


def test_a_counter_is_refused_only_if_it_would_change_the_loss(simulate):
    assert simulate({"task.loss": Counting(0.0)}).summary["status"] == "finished"
    with pytest.raises(fedplat.InputError, match="keeps state"):
        simulate({"task.loss": Counting(0.5)})


class Ramp:
    calls = 0

    def __call__(self):
        self.calls += 1
        return min(self.calls / 6, 1)


class Drifting(nn.Linear):
    def __init__(self, has_ramp):
        super().__init__(4, 3)
        self.ramp, self.shift = Ramp() if has_ramp else None, torch.zeros(4)

    def forward(self, x):
        if self.ramp:
            return super().forward(x) * self.ramp()
        self.shift.data.add_(0.1)
        return super().forward(x + self.shift)


@pytest.mark.parametrize("has_ramp", [True, False])
def test_hidden_state_starts_each_task_as_built(simulate, has_ramp):
    assert_as_plain_loop(simulate, Drifting(has_ramp), clients_of([9, 13, 5]))
