import sys

import pytest
import torch
from torch import nn

import fedplat
from fedplat.data.federated import Samples
from fedplat.models.cost import measure
from fedplat.models.registry import LeNet, Linear, Mlp
from tests import zoo


def zeros(*shape):
    return Samples(torch.zeros(4, *shape), torch.zeros(4))


@pytest.mark.parametrize(("kind", "parameters"), [(Linear, 7850), (Mlp, 199_210), (LeNet, 44_426)])
def test_the_reference_models(kind, parameters):
    module = kind().build((1, 28, 28), 10)
    assert sum(p.numel() for p in module.parameters()) == parameters
    assert module(torch.zeros(2, 1, 28, 28)).shape == (2, 10)


def test_flops_worked_by_hand():
    # Two FLOPs a weight in each of three products. The first layer's input needs no gradient.
    cost = measure(Mlp().build((784,), 10), zeros(784))
    assert cost.sample_flops == 4 * 784 * 200 + 6 * (200 * 200 + 200 * 10)
    assert cost.sample_bytes == 2 * 4 * (784 + 200 + 200)
    convolution = nn.Sequential(nn.Conv2d(2, 3, 5), nn.Flatten())
    assert measure(convolution, zeros(2, 8, 8)).sample_flops == 4 * (2 * 25) * (3 * 16)


def test_recurrent_layers_are_counted():
    assert measure(zoo.Recurrent(torch.nn.LSTM(2, 4)), zeros(6)).sample_flops >= 4 * 3 * (16 * (2 + 4))


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 10)
        self.encode = lambda x: self.layer(x.flatten(1))

    def forward(self, x):
        return self.encode(x)


class Teacher(Closure):
    def forward(self, x):
        self.layer.bias.add_(1)
        return self.layer(x.flatten(1))


def teacher():
    module = Teacher()
    module.layer.bias.requires_grad_(False)
    return module


def with_gradient_hook():
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    module[1].bias.register_hook(torch.zeros_like)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (Closure, "lambda that refers to self"),
        (teacher, r"changes the frozen layer\.bias"),
        (with_gradient_hook, r"1\.bias has a gradient hook"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), r"does not fit.*\(3, 1, 8, 8\).*784"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 5)), r"\(3, 5\), but 10 classes"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10), zoo.Apply(lambda x: x.tolist())), "returned a list"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).double(), "float32"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).requires_grad_(False), "no trainable"),
        (
            lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10), zoo.Apply(torch.Tensor.detach)),
            "does not require grad",
        ),
        (lambda: sys.exit(0), "SystemExit"),
        (lambda: 3, "returned a int"),
        (lambda: 1 / 0, r"ZeroDivisionError.*test_models\.py, line"),
    ],
)
def test_a_model_that_cannot_be_trained(simulate, build, message):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(model=build)


def test_lazy_layers_and_builders_are_seeded(simulate):
    def build(classes):
        return nn.Sequential(nn.Flatten(), nn.LazyBatchNorm1d(), nn.LazyLinear(classes))

    first, second = simulate(model=build), simulate(model=build(10))
    assert first.summary["engine"] == "batched"
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_a_model_file_with_arguments_and_a_neighbour(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "my_neighbour.py").write_text("from math import prod\n")
    (project / "net.py").write_text(
        "from torch import nn\nfrom my_neighbour import prod\n"
        "def build(input_shape, classes, width):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(prod(input_shape), width), nn.Linear(width, classes))\n"
    )
    (project / "e.toml").write_text('rounds = 1\noutput.report = false\n[model]\nkind = "net.py:build"\nwidth = 7\n')
    assert fedplat.simulate(project / "e.toml").state_dict()["1.weight"].shape == (7, 64)
    with pytest.raises(fedplat.InputError, match="Did you mean 'build'"):
        fedplat.simulate(project / "e.toml", overrides={"model.kind": "project/net.py:biuld"})
    with pytest.raises(fedplat.InputError, match="unexpected keyword argument 'depth'"):
        fedplat.simulate(project / "e.toml", overrides={"model.depth": 2})
