from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fedplat.core.context import Context
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.work import Training, Work
from fedplat.strategies.aggregators import Mean, Normalised
from fedplat.strategies.optimizers import Sgd
from fedplat.strategies.selectors import Uniform
from tests.helpers import clients_of


def context(round=1):
    return Context(round, 0, Training(), None, {})


def chunk(samples, steps, lr, delta):
    return Updates([Work(1, 0, samples, 1, steps, lr)], torch.zeros(1), {}, DenseDeltas(torch.tensor([delta])))


def test_aggregators_worked_by_hand():
    chunks = [chunk(1, 2, 0.5, [4.0, 0.0]), chunk(3, 8, 0.5, [8.0, -4.0])]
    assert Mean().combine(context(), chunks).tolist() == [7, -3]
    assert Mean(weighting="equal").combine(context(), chunks).tolist() == [6, -2]
    assert Mean(weighting="processed").combine(context(), chunks).tolist() == pytest.approx([7.2, -3.2])
    # h is 1 and 4, its mean 3.25, and the mean of delta / h is (2.5, -0.75).
    assert Normalised().combine(context(), chunks).tolist() == pytest.approx([8.125, -2.4375])


def test_normalised_is_the_mean_when_efforts_are_equal():
    chunks = [chunk(1, 2, 0.3, [4.0, 0.0]), chunk(3, 6, 0.1, [8.0, -4.0])]
    assert Normalised().combine(context(), chunks).tolist() == pytest.approx([7, -3])


def test_server_momentum_worked_by_hand():
    optimizer, shared, vector = Sgd(lr=2, momentum=0.5), context(), torch.zeros(1)
    seen = [(vector := optimizer.step(shared, vector, torch.tensor([delta]))).item() for delta in (1.0, 1.0, 0.0)]
    assert seen == [2, 5, 6.5]


def test_uniform_selection_favours_nobody():
    available = np.arange(0, 100, 2)
    cohorts = [Uniform().select(context(round), available, 10) for round in range(1, 2001)]
    assert all(len(set(cohort)) == 10 for cohort in cohorts)
    for picks in ([client for cohort in cohorts for client in cohort], [cohort[0] for cohort in cohorts]):
        counts = Counter(picks)
        assert sorted(counts) == available.tolist()
        assert stats.chisquare(list(counts.values())).pvalue > 0.01


def test_ties_under_overselect_favour_nobody(simulate):
    settings = {"rounds": 150, "clients_per_round": 3, "strategy.preset": "overselect"}
    run = simulate(settings, model=nn.Linear(4, 3), data=clients_of([2] * 4))
    late = Counter(task["client"] for task in run.tasks() if task["outcome"] == "late")
    assert len(late) == 4
    assert stats.chisquare(list(late.values())).pvalue > 0.01


@pytest.mark.parametrize(
    "neutral",
    [
        {"preset": "fedprox", "objective.mu": 0},
        {"preset": "overselect", "schedule.extra": 0},
        {"schedule": {"kind": "deadline", "deadline_s": 1e9}},
    ],
)
def test_a_method_at_its_neutral_setting_is_fedavg(simulate, neutral):
    fleet = {"fleet.preset": "lognormal"}
    found, expected = simulate(fleet | {"strategy": neutral}), simulate(fleet)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert found.summary["clock_s"] == expected.summary["clock_s"]


def test_normalised_survives_a_rate_that_decays_to_nothing(simulate):
    run = simulate({"strategy.aggregator": "normalised", "train.lr_decay": 1e-40, "rounds": 10})
    assert run.rounds[-1]["loss"] == run.rounds[0]["loss"]
