"""The planner of `fedplat`, with overlapping rounds and selection by samples."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedplat
from fedplat.core.context import Context, Traffic
from fedplat.core.work import Training
from fedplat.strategies.optimizers import Yogi
from fedplat.strategies.selectors import BySamples, inclusion
from tests.helpers import assert_same_run, clients_of, whole_and_resumed

#: 60 clients of about 24 samples, whose base work is 6 steps.
MANY = {"strategy": "fedplat", "rounds": 25, "data.clients": 60, "clients_per_round": 6, "train.batch_size": 4}
MANY |= {"evaluate.every": 0}
WIDE = {"model": {"kind": "mlp", "hidden": [64]}}


def two_classes(other, usual=None):
    return {
        "fleet.devices": [{"name": "other", "share": 0.2, **other}, {"name": "usual", "share": 0.8, **(usual or {})}]
    }


def of(run, device, since=10):
    return [task for task in run.tasks() if task["device"] == device and task["round"] > since]


def test_a_slow_devices_work_spans_rounds_and_counts(simulate):
    run = simulate(MANY | two_classes({"step_ms": 300}))
    slow, usual = of(run, "other"), of(run, "usual")
    assert {task["outcome"] for task in slow} == {"aggregated"}
    assert min(task["staleness"] for task in slow) >= 2
    assert np.median([task["staleness"] for task in usual]) == 0
    assert np.diff([line["clock_s"] for line in run.rounds[10:]]).mean() < 0.15


def test_where_all_train_in_every_round_nobody_is_left_behind(simulate):
    run = simulate(MANY | two_classes({"step_ms": 300}) | {"data.clients": 6, "rounds": 8, "train.batch_size": 40})
    assert [line["aggregated"] for line in run.rounds[-3:]] == [6, 6, 6]


def test_a_dropout_stalls_no_round(simulate):
    steady, lossy = (simulate(MANY | {"fleet": {"dropout": share, "detect_s": 1}, "rounds": 60}) for share in (0, 0.2))
    assert lossy.summary["dropped"] > 30
    assert lossy.summary["clock_s"] < 1.2 * steady.summary["clock_s"]
    # A dropout is at work for half of its round, on average.
    assert lossy.summary["idle_share"] - steady.summary["idle_share"] == pytest.approx(0.12, abs=0.07)


def test_a_high_fixed_cost_gets_a_large_batch_at_no_higher_rate(simulate):
    run = simulate(MANY | two_classes({"step_ms": 40, "sample_ms": 0.01}, {"step_ms": 4, "sample_ms": 9}))
    assert np.median([task["batch_size"] for task in of(run, "other")]) >= 20
    assert np.median([task["batch_size"] for task in of(run, "usual")]) <= 5
    assert max(task["lr"] for task in run.tasks()) == pytest.approx(0.1)


def test_a_slow_link_gets_shorter_messages_both_ways(simulate):
    run = simulate(
        MANY | WIDE | two_classes({"down_mbps": 0.1, "up_mbps": 0.05}) | {"strategy.downlink.tolerance": "none"}
    )
    for key in ("down_bytes", "up_bytes"):
        assert min(task[key] for task in of(run, "other")) < 0.8 * min(task[key] for task in of(run, "usual"))


@pytest.mark.parametrize(("cost", "width"), [({"gflops": 2e-5}, 0.25), ({"step_ms": 5000}, 1)])
def test_a_very_slow_device_gets_a_narrow_model_if_that_helps(simulate, cost, width):
    run = simulate(MANY | WIDE | two_classes({"sample_ms": 0, **cost}) | {"rounds": 50})
    assert of(run, "other")[-1]["width"] == width
    assert {task["width"] for task in of(run, "usual")} == {1}


@pytest.mark.parametrize(
    "parts",
    [{"schedule": "buffered", "schedule.size": 4}, {"clustering": "balanced"}, {"clustering": "similar"}],
    ids=str,
)
def test_it_plans_under_other_schedules_and_clusterings_with_a_rounded_model(simulate, parts):
    settings = MANY | WIDE | two_classes({"step_ms": 150}) | {"rounds": 12, "train.epochs": 3, "evaluate.holdout": 0.0}
    run = simulate(settings | {f"strategy.{key}": value for key, value in parts.items()})
    slow, usual = (np.median([task["steps"] for task in of(run, name, 7)]) for name in ("other", "usual"))
    assert slow < usual
    assert max(task["down_bytes"] for task in run.tasks() if task["round"] == 3) < 0.5 * 4 * run.setup["parameters"]


def test_spanning_tasks_resume_exactly_though_their_company_differs(simulate, monkeypatch):
    def dropping(input_shape, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.Dropout(0.3), nn.Linear(24, classes))

    monkeypatch.setattr("tests.helpers.dropping", dropping, raising=False)
    fleet = {"preset": "lognormal", "jitter": 0.2, "dropout": 0.1, "detect_s": 0.3}
    settings = MANY | {"rounds": 10, "fleet": fleet, "model": {"kind": "tests.helpers:dropping"}}
    whole, _, resumed = whole_and_resumed(simulate, settings, 6)
    assert any(task["round"] > 6 >= task["round"] - task["staleness"] for task in whole.tasks())
    assert_same_run(resumed, whole)


def test_spanning_is_refused_where_it_is_asked_for_and_cannot_work(simulate):
    with pytest.raises(fedplat.InputError, match="balanced needs a cohort"):
        simulate(MANY | {"strategy.schedule.spans": True, "strategy.clustering": "balanced"})


@given(st.lists(st.integers(1, 10**4), min_size=1, max_size=30), st.data())
def test_chances_add_up_to_the_cohort_and_follow_the_sizes(sizes, data):
    sizes, count = np.array(sizes, float), data.draw(st.integers(1, len(sizes)))
    chances = inclusion(sizes, count)
    assert (chances.sum(), chances.max() <= 1) == (pytest.approx(count), True)
    rates = (chances / sizes)[chances < 1]
    assert rates == pytest.approx(np.full(len(rates), rates.max(initial=0)))


def test_selection_by_samples_gives_each_client_its_share_of_the_weight():
    class Population:
        def samples(self, clients):
            return sizes[clients].tolist()

    sizes, totals, selector = np.array([1, 5, 10, 20, 40, 400]), np.zeros(6), BySamples()
    for round in range(1, 1500):
        context = Context(round, 0, Training(), Population(), {})
        cohort = selector.select(context, np.arange(6), 3)
        assert len(set(cohort)) == 3
        totals[cohort] += selector.weights(context, cohort)
    assert totals[1:] / totals.sum() == pytest.approx(sizes[1:] / sizes.sum(), rel=0.15)
    assert totals[0] > 0


def test_wide_devices_are_selected_more_often_for_the_same_share_of_the_weight():
    class Population:
        def samples(self, clients):
            return [10] * len(clients)

        def widths(self, clients):
            return [1.0 if client < 2 else 0.5 for client in clients]

    whole, (counts, totals), selector = Traffic(1, len, 1), np.zeros((2, 12)), BySamples()
    for round in range(1, 1000):
        context = Context(round, 0, Training(), Population(), {}, traffic=replace(whole, narrower={0.5: whole}))
        counts[cohort := selector.select(context, np.arange(12), 3)] += 1
        totals[cohort] += selector.weights(context, cohort)
    assert counts[:2].mean() / counts[2:].mean() == pytest.approx(4, rel=0.1)
    assert totals[:2].mean() / totals[2:].mean() == pytest.approx(1, rel=0.1)


def test_selecting_everyone_by_samples_is_fedavg(simulate):
    arguments = {"model": nn.Linear(4, 3), "data": clients_of([5, 40, 300])}
    plain, weighed = (simulate({"strategy.selector": kind}, **arguments) for kind in ("uniform", "by-samples"))
    torch.testing.assert_close(weighed.state_dict(), plain.state_dict())


def test_a_part_that_would_lose_the_weights_gets_a_uniform_cohort(simulate):
    settings = {"strategy": {"selector": "by-samples", "aggregator": "median"}}
    assert simulate(settings).experiment["strategy"]["selector"]["uniform"] is True
    with pytest.raises(fedplat.InputError, match="median weighs clients in its own way"):
        simulate(settings | {"strategy.selector.uniform": False})


def test_staleness_shortens_an_adaptive_step_as_a_discount_on_the_delta_cannot():
    def step(delta, staleness):
        context = Context(1, 0, Training(), None, {}, staleness=staleness)
        return Yogi(tau=1e-12).step(context, torch.zeros(1), torch.tensor([delta])).item()

    assert step(0.5, 0) == pytest.approx(step(1.0, 0)) == pytest.approx(4 * step(1.0, 3))


def test_a_tiny_model_loses_none_of_its_update(simulate):
    inputs = torch.randn(400, 8)
    pairs = list(zip(inputs.split(100), (3 * inputs.sum(1, keepdim=True) + 5).split(100), strict=True))
    arguments = {"model": nn.Linear(8, 1), "data": pairs, "test_data": pairs[0]}
    settings = {"task.kind": "regression", "train.lr": 0.02, "rounds": 12}
    ours, fedavg = (simulate(settings | {"strategy": name}, **arguments) for name in ("fedplat", "fedavg"))
    assert ours.summary["loss"] < 1.5 * fedavg.summary["loss"]


def test_a_dropout_that_is_never_noticed_costs_one_bounded_wait(simulate):
    run = simulate(MANY | {"fleet": {"dropout": 0.05, "detect_s": 1e6}, "rounds": 60})
    lengths = np.diff([line["clock_s"] for line in run.rounds])
    assert run.summary["clock_s"] < 300 * np.median(lengths)


def test_one_large_and_slow_client_neither_stalls_nor_paces_the_others(simulate):
    fleet = {"devices": [{"name": "other", "step_ms": 150, "clients": [0], "share": 1e-9}, {"name": "usual"}]}
    settings = {"strategy": "fedplat", "rounds": 60, "clients_per_round": 6, "train.batch_size": 4, "fleet": fleet}
    run = simulate(settings | {"evaluate.every": 0}, model=nn.Linear(4, 3), data=clients_of([400] + [24] * 59))
    lengths = np.diff([line["clock_s"] for line in run.rounds])
    assert len(of(run, "other", 0)) >= 2
    assert lengths[:35].max() < 1.5 * np.median(lengths[:10])
    assert np.median(lengths[-10:]) < 1.5 * np.median(lengths[:10])


def test_a_slow_client_that_has_left_stops_setting_the_pace(simulate):
    fleet = {"devices": [{"name": "slow", "step_ms": 3000, "clients": [0], "share": 1e-9}, {"name": "fast"}]}
    settings = {"data.clients": 4, "rounds": 14, "fleet": fleet | {"leaves": [{"round": 3, "clients": [0]}]}}
    budgets = {task["round"]: task["budget_s"] for task in simulate({"strategy": "fedplat"} | settings).tasks()}
    assert budgets[14] < budgets[2] / 3
