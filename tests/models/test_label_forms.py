"""A user's loss and metrics get their labels in the form that they were written for."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedplat
from tests.helpers import clients_of
from tests.plain_loop import assert_as_plain_loop

REGRESSION = {"task.kind": "regression"}


def measured(sizes=(9, 13, 5)):
    return [(inputs, inputs.sum(1) / 2) for inputs, _ in clients_of(sizes)]


def pinball(outputs, labels):
    errors, levels = labels[:, None] - outputs, torch.tensor([0.5, 0.1, 0.9])
    return torch.max(levels * errors, (levels - 1) * errors).mean()


def partial_likelihood(outputs, labels):
    risks = outputs.squeeze(-1)[labels.argsort(descending=True)]
    return (risks.logcumsumexp(0) - risks).mean()


def ranking(outputs, labels):
    scores = outputs.squeeze(1)
    return F.mse_loss(scores, labels) + F.relu((scores - scores[:, None]) * (labels[:, None] - labels[None])).mean()


@pytest.mark.parametrize(
    ("width", "loss"),
    [(1, lambda o, y: F.mse_loss(o, y.unsqueeze(1))), (3, pinball), (1, partial_likelihood), (1, ranking)],
)
def test_a_loss_for_flat_labels(simulate, width, loss):
    assert_as_plain_loop(simulate, nn.Linear(4, width), measured(), lambda own: loss, REGRESSION, lr=0.02)


@pytest.mark.parametrize("loss", [F.mse_loss, lambda o, y: (o[..., 0] - y[..., 0]).square()])
def test_a_loss_for_a_column(simulate, loss):
    clients = [(inputs, labels[:, None]) for inputs, labels in measured()]
    assert_as_plain_loop(simulate, nn.Linear(4, 1), clients, lambda own: loss, REGRESSION, lr=0.02)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_binary_cross_entropy_gets_floats(simulate, shape):
    module = nn.Sequential(nn.Linear(4, 1), *[nn.Flatten(0)] * (len(shape) == 1))
    clients = [(inputs, labels.float().view(shape)) for inputs, labels in clients_of([9, 13], classes=2)]
    assert_as_plain_loop(simulate, module, clients, lambda own: nn.BCEWithLogitsLoss())


def test_each_metric_has_its_own_form(simulate):
    def flat(outputs, labels):
        return abs(outputs.numpy()[:, 0] - labels.numpy()).mean()

    def column(outputs, labels):
        return abs(outputs.numpy() - labels.numpy()).mean()

    *clients, test = measured()
    run = simulate(REGRESSION | {"task.metrics": [flat, column]}, model=nn.Linear(4, 1), data=clients, test_data=test)
    found = run.summary["metrics"]
    assert (found["flat"], found["column"]) == pytest.approx((found["mae"],) * 2)


def test_a_loss_that_means_something_in_both_shapes_is_refused(simulate):
    def loss(outputs, labels):
        return (outputs.flatten() - labels.softmax(-1).flatten() - labels.flatten()).square()

    with pytest.raises(fedplat.InputError, match=r"labels = labels\.reshape\(-1\)"):
        simulate(REGRESSION | {"task.loss": loss}, model=nn.Linear(4, 1), data=measured())
