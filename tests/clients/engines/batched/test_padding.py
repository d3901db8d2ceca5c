"""The fast path gives a plain loop's result, whatever the module and the loss do with a batch."""

import gc
import itertools
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedplat.clients.engines.batched.mlp_detect import mlp_layers
from fedplat.clients.engines.batched.padding import Padding
from fedplat.models import networks
from tests import zoo
from tests.engines import RAGGED, work_of
from tests.helpers import clients_of, local_training
from tests.plain_loop import assert_as_plain_loop

MIXING = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x + x.flip(0),
    "roll": lambda x: x + x.roll(1, 0),
    "flat roll": lambda x: x.roll(1),
    "last row": lambda x: x + x[-1],
    "last row in place": lambda x: (x := x.clone(), x[-1].mul_(2))[0],
    "gram": lambda x: x @ x.T @ x / 10,
    "scrambled": lambda x: x.reshape(5, -1).T,
    "scrambled pairs": lambda x: torch.stack([x, 2 * x]).reshape(len(x), 2, 5).sum(1),
    "size": lambda x: x / len(x),
    "size as a tensor": lambda x: x / torch.ones(len(x)).sum(),
    "size by expanding": lambda x: x[:, None].expand(-1, len(x), -1).sum(1) / 4,
    "size from numpy": lambda x: x / torch.from_numpy(torch.ones(len(x)).numpy()).sum(),
    "ramp": lambda x: x * torch.linspace(0, 1, len(x))[:, None],
    "branch on size": lambda x: 2 * x if len(x) == 5 else x,
    "pooled across": lambda x: F.avg_pool1d(x.T[None], 3, 1, 1)[0].T,
    "shifted": lambda x: F.pad(x, (0, 0, -1, 1)),
    "raw batch norm": lambda x: torch.batch_norm(x.repeat(2, 1), *[None] * 4, True, 0.1, 0.1, False)[: len(x)],
    "attention across": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
}
APART = {
    "softmax": lambda x: x.softmax(-1),
    "reshaped": lambda x: x.view(len(x), 5, 1).transpose(0, 1).reshape(5 * len(x), 1).tanh().view(5, -1).T,
    "filled": lambda x: torch.zeros(x.shape[0], 5).add_(x),
    "joined": lambda x: torch.cat([torch.ones(1, 2).expand(len(x), -1), x], 1)[:, 1:6],
    "sorted": lambda x: x.sort(1).values.cumsum(1) / 3,
    "picked": lambda x: x[:, [4, 3, 2, 1, 0]] * x.amax(1, keepdim=True),
    "normalised": lambda x: F.layer_norm(x, [5]),
}


def may_pad(module, **data):
    local, _ = local_training(module, clients_of([plan[0] for plan in RAGGED], **data))
    return Padding(local).allows(work_of(RAGGED))


@pytest.mark.parametrize("name", MIXING)
def test_what_mixes_samples_is_not_padded(name):
    assert not may_pad(zoo.around(zoo.Apply(MIXING[name])), **zoo.VECTOR)


@pytest.mark.parametrize("name", APART)
def test_what_keeps_them_apart_is(name):
    assert may_pad(zoo.around(zoo.Apply(APART[name])), **zoo.VECTOR)


@pytest.mark.parametrize("groups", [2, None])
def test_a_residual_network_is_padded(groups):
    assert may_pad(networks.resnet18((3, 16, 16), 3, 4, groups), shape=(3, 16, 16))


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_is_padded_unless_it_attends_across_the_batch(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    assert may_pad(nn.Sequential(layer, nn.Flatten(), nn.Linear(40, 3)), shape=(5, 8)) == batch_first


class Later(nn.Module):
    """Applies a function from its fourth step on, which it counts in a buffer or in Python."""

    def __init__(self, function, in_buffer):
        super().__init__()
        self.function = function
        if in_buffer:
            self.register_buffer("steps", torch.zeros(()), persistent=False)
        else:
            self.steps = 0

    def forward(self, x):
        self.steps += 1
        return self.function(x) if self.steps > 3 else x


class Faded(nn.Module):
    """Mixes by a weight that starts at zero, so that a self-check's outputs show nothing."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, nn.Parameter(torch.zeros(()))
        self.register_buffer("steps", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.steps += 1
        return x + (self.gate + (self.steps > 3)) * (self.steps > 3) * self.function(x)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(5)

    def forward(self, x):
        x, self.last = x + self.last, x.detach()[0]
        return x


def balanced(outputs, labels):
    weight = len(labels) / (len(labels.unique()) * torch.bincount(labels, minlength=3).clamp(min=1))
    return F.cross_entropy(outputs, labels, weight=weight.float(), reduction="none")


def each(outputs, labels):
    return F.cross_entropy(outputs, labels, reduction="none")


#: Given a module, a loss for it.
LOSSES = {
    "default": None,
    "each": lambda module: each,
    "focal": lambda module: lambda o, y: (1 - o.softmax(1).gather(1, y[:, None])[:, 0]) ** 2 * each(o, y),
    "weighted": lambda module: nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 2.0])),
    "summed": lambda module: nn.CrossEntropyLoss(reduction="sum"),
    "balanced": lambda module: balanced,
    "hardest": lambda module: lambda o, y: each(o, y) * (each(o, y) >= each(o, y).mean() - 1e-4),
    "by label": lambda module: lambda o, y: each(o, y) / (y[:, None] == y[None]).sum(1),
    "penalised": lambda module: lambda o, y: each(o, y) + 0.02 * sum(p.abs().sum() for p in module.parameters()),
    "penalised mean": lambda module: lambda o, y: F.cross_entropy(o, y) + 0.1 * module[0].weight.norm(),
}
FUNCTIONS = st.sampled_from([*MIXING.values(), *APART.values()])
LAYERS = st.one_of(
    st.builds(zoo.Apply, FUNCTIONS),
    st.builds(Later, FUNCTIONS, st.booleans()),
    st.builds(Faded, FUNCTIONS),
    st.builds(Remembering),
    st.builds(nn.Tanh),
)


def sorted_by_label(sizes):
    """The first clients hold one class each, so the first rows show no mix of labels."""
    ((inputs, labels),) = clients_of([sum(sizes)], **zoo.VECTOR)
    return list(zip(inputs[labels.argsort()].split(sizes), labels.sort().values.split(sizes), strict=True))


@settings(max_examples=35, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    st.lists(LAYERS, max_size=2), st.sampled_from(sorted(LOSSES)), st.lists(st.integers(1, 23), min_size=2, max_size=4)
)
def test_any_module_loss_and_label_sorted_data(simulate, layers, loss, sizes):
    torch.manual_seed(0)
    module = zoo.around(nn.Tanh(), *layers, nn.Tanh())
    assert_as_plain_loop(simulate, module, sorted_by_label([19, 19, *sizes]), LOSSES[loss], lr=0.05)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_batched(simulate, loss):
    run = assert_as_plain_loop(simulate, zoo.around(nn.Tanh()), sorted_by_label([9, 9, 14, 1, 7]), LOSSES[loss])
    assert run.summary["engine"] == "batched"


def test_mixing_that_a_callback_turns_on_is_noticed(simulate):
    mixes = []
    module = zoo.around(zoo.Apply(lambda x: x - x.mean(0) if mixes else x))
    runs = []
    for kind in ("sequential", "batched"):
        mixes.clear()
        data = clients_of([9, 14, 7], **zoo.VECTOR)
        runs.append(
            simulate({"engine.kind": kind, "train.batch_size": 4}, model=module, data=data, on_round=mixes.append)
        )
    torch.testing.assert_close(runs[1].state_dict(), runs[0].state_dict())


COUNTER, SEEN = itertools.count(), []


@pytest.mark.parametrize(
    ("effect", "is_mlp"),
    [
        (lambda self: None, True),
        (lambda self: next(COUNTER), False),
        (lambda self: SEEN.append(1), False),
        (lambda self: setattr(self, "calls", 1), False),
        (lambda self: SEEN and print(), False),
    ],
)
def test_the_whole_task_kernel_skips_no_side_effect(effect, is_mlp):
    class Net(nn.Linear):
        def forward(self, x):
            effect(self)
            return super().forward(x)

    assert bool(mlp_layers(local_training(Net(4, 3), clients_of([5]))[0])) == is_mlp


def test_what_the_garbage_collector_runs_is_no_side_effect_of_the_module(request):
    local, _ = local_training(nn.Linear(4, 3), clients_of([5]))
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    request.addfinalizer(gc.callbacks.pop)
    gc.callbacks.append(lambda phase, info: next(COUNTER))
    gc.set_threshold(1, 10**6, 10**6)
    assert mlp_layers(local) == [("weight", "bias")]
    assert gc.isenabled()
