import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from fedplat.core.context import Context
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.work import Training, Work
from fedplat.strategies.aggregators import Fair
from fedplat.strategies.amble import Amble
from tests.helpers import clients_of

AMBLES = ["amble", "amble-steps", "amble-batch"]


class Known:
    """Three clients of 200 samples."""

    def __init__(self, max_batch=1000):
        self.most = max_batch

    def samples(self, clients):
        return [200] * len(clients)

    def max_batch(self, clients):
        return [self.most] * len(clients)


def plans(population=None, **settings):
    # Ten base steps take 0.25, 1 and 4 s, and transfers 0.5 s, so the target is 1.5 s and the slacks 4, 1 and 1/4.
    known = {client: (0.04 * s, 0.003 * s, *[1, 0.25, 0.0] * 2) for client, s in enumerate([0.25, 1, 4])}
    state = {"known": known, "recent": list(known.values())}
    context = Context(1, 0, Training(batch_size=20, lr=0.1), population or Known(), state)
    wide = {"max_batch_factor": 4.0, "max_lr_factor": 2.0, "quantile": 0.5, "min_work": 0.1, "max_work": None}
    return Amble(**wide | settings).plan(context, [0, 1, 2])


def triples(planned):
    return [(plan.batch_size, plan.steps, pytest.approx(plan.lr)) for plan in planned]


def test_the_rule_worked_by_hand():
    assert triples(plans()) == [(40, 25, 0.2), (20, 10, 0.1), (10, 3, 0.05)]
    assert [plan.budget_s for plan in plans()] == pytest.approx([1.5] * 3)


def test_each_half_worked_by_hand():
    assert triples(plans(adapt="steps")) == [(20, 40, 0.1), (20, 10, 0.1), (20, 2, 0.1)]
    assert triples(plans(adapt="batch")) == [(80, 10, 0.2), (20, 10, 0.1), (5, 10, 0.025)]


def test_the_limits():
    assert plans(Known(max_batch=25))[0].batch_size == 25
    assert plans(max_epochs_factor=2)[0].steps == 10
    assert plans(max_lr_factor=1.5)[0].lr == pytest.approx(0.15)
    assert plans(lr_scaling="sqrt")[0].lr == pytest.approx(0.1 * 2**0.5)
    assert plans(lr_scaling="none")[2].lr == 0.1
    assert plans(max_work=1.0)[0].lr == pytest.approx(0.1 * 10 / 25)
    assert plans(quantile=1.0)[0].budget_s == pytest.approx(4.5)


@pytest.mark.parametrize("preset", AMBLES)
@pytest.mark.parametrize(
    ("samples", "batch", "epochs"), [(40, 10, 1), (21, 10, 2), (3, 10, 1), (6, 1, 1), (50, 8, 0.5)]
)
def test_identical_clients_reproduce_fedavg(simulate, preset, samples, batch, epochs):
    settings = {"rounds": 6, "clients_per_round": 4, "train": {"batch_size": batch, "epochs": epochs}}
    arguments = {"model": nn.Linear(4, 3), "data": clients_of([samples] * 12)}
    amble, fedavg = (simulate(settings | {"strategy.preset": name}, **arguments) for name in (preset, "fedavg"))
    torch.testing.assert_close(amble.state_dict(), fedavg.state_dict(), rtol=0, atol=0)


def test_a_probe_is_paid_for_once(simulate):
    settings = {"train.batch_size": 20, "fleet": {"down_mbps": 1e12, "up_mbps": 1e12}, "strategy.preset": "amble"}
    run = simulate(settings, model=nn.Linear(4, 3), data=clients_of([40, 40]))
    # Two steps of 30 + 3 x 20 ms, and at first a probe of 30 + 3 x 5 ms.
    assert np.diff([0, *(line["clock_s"] for line in run.rounds)]) == pytest.approx([0.225, 0.18, 0.18])
    assert [task["probe_s"] for task in run.tasks()] == [0.045, 0.045, 0, 0, 0, 0]


@pytest.fixture
def unequal(simulate):
    def run(overrides=None, **fleet):
        settings = {"rounds": 12, "strategy.preset": "amble", "fleet": {"preset": "lognormal", **fleet}}
        return simulate(settings | (overrides or {}), model=nn.Linear(4, 3), data=clients_of([400] * 30))

    return run


def test_a_finish_lies_within_one_step_of_the_target(unequal):
    # With no budget to stop it, only a right estimate brings a client in on time.
    settings = {"clients_per_round": 30, "rounds": 2, "strategy.schedule.grace": "none"}
    target_s = next(task["budget_s"] for task in unequal(settings).tasks() if task["round"] == 2)
    run = unequal(settings | {"strategy.planner.budget": False})
    free = [task for task in run.tasks() if task["round"] == 2 and task["steps"] > 1 and task["epochs"] < 5]
    assert len(free) > 20
    for task in free:
        assert -1e-5 <= target_s - task["busy_s"] <= 1.1 * task["compute_s"] / task["steps"]


def test_an_unknown_device_cannot_hold_up_a_round(unequal):
    amble, fedavg = unequal(), unequal({"strategy.preset": "fedavg"})
    strangers = [task for task in amble.tasks() if task["round"] > 1 and task["probe_s"] and task["steps"] > 1]
    assert len(strangers) > 10
    assert all(task["busy_s"] <= task["budget_s"] * (1 + 1e-6) for task in strangers)
    assert amble.summary["idle_share"] < 0.15 < 0.5 < fedavg.summary["idle_share"]


@pytest.mark.parametrize("budget", [True, False])
def test_it_follows_a_device_that_slows_down(unequal, budget):
    planner = {"budget": budget}
    settings = {"clients_per_round": 30, "rounds": 14, "strategy": {"planner": planner, "schedule.grace": "none"}}
    run = unequal(settings, speed_spread=0, link_spread=0, slowdowns=[{"round": 4, "factor": 4, "clients": [7]}])
    tasks = [task for task in run.tasks() if task["client"] == 7]
    before, surprised, after = tasks[2], tasks[3], tasks[-1]
    # Twenty steps of 90 ms. Then steps take 360 ms, and the budget has room for only five.
    assert (before["compute_s"], surprised["compute_s"]) == pytest.approx((1.8, 1.8 if budget else 7.2))
    assert (before["batch_size"], surprised["batch_size"], after["batch_size"]) == (20, 20, 10)
    assert after["busy_s"] == pytest.approx(before["busy_s"], rel=0.15)


def alike(simulate, samples, overrides):
    torch.manual_seed(0)
    return simulate(
        {"rounds": 8, "strategy.preset": "amble"} | overrides, model=nn.Linear(4, 3), data=clients_of([samples] * 10)
    )


def test_a_device_too_slow_to_be_heard_gets_a_smaller_batch(simulate):
    # The round waits 3 x 0.18 s. After the slowdown a step takes 0.72 s at batch 20, and 0.36 s at batch 5.
    run = alike(simulate, 40, {"fleet.slowdowns": [{"round": 3, "factor": 8, "clients": [0]}]})
    outcomes = [task["outcome"] for task in run.tasks() if task["client"] == 0]
    assert outcomes[2:] == ["late"] + ["aggregated"] * 5


def test_it_recovers_when_the_whole_fleet_slows_down(simulate):
    run = alike(simulate, 40, {"fleet.slowdowns": [{"round": 3, "factor": 30}]})
    assert [line["aggregated"] for line in run.rounds] == [10, 10, 0, 0, 10, 10, 10, 10]


@pytest.mark.parametrize(("up_mbps", "first_heard"), [(32, 1), (0.001, 2)])
def test_plans_keep_within_a_deadline(simulate, up_mbps, first_heard):
    # The base work takes 1.8 s. At the lower rate an upload takes 0.48 s, far more than a download suggests.
    run = alike(simulate, 400, {"strategy.schedule": {"kind": "deadline", "deadline_s": 1}, "fleet.up_mbps": up_mbps})
    assert [line["aggregated"] for line in run.rounds] == [0] * (first_heard - 1) + [10] * (9 - first_heard)


def test_silent_dropouts_cannot_hold_up_a_round(simulate):
    run = alike(simulate, 40, {"fleet": {"dropout": 0.6, "detect_s": 100}})
    assert run.summary["clock_s"] - run.rounds[0]["clock_s"] < 20


def test_identical_clients_reproduce_fedavg_under_a_memory_limit(simulate):
    amble, fedavg = (
        alike(simulate, 60, {"strategy.preset": name, "fleet.memory_mb": 800e-6}) for name in ("amble", "fedavg")
    )
    assert {task["batch_size"] for task in amble.tasks()} == {10}
    torch.testing.assert_close(amble.state_dict(), fedavg.state_dict(), rtol=0, atol=0)


def test_the_fair_aggregator_worked_by_hand():
    def chunk(steps, delta):
        return Updates([Work(1, 0, 80, 10, steps, 0.1)], torch.zeros(1), {}, DenseDeltas(torch.tensor([[delta]])))

    def combined(*chunks):
        context = Context(1, 0, Training(batch_size=10, lr=0.1), Known(), state, rounds_per_pass=10)
        return Fair(power=0.5).combine(context, chunks).item()

    # The base work is 8 steps. Efforts are 1/2 and 1, so the deltas count as 4 and 8, and the mean effort is 3/4.
    state = {}
    assert combined(chunk(2, 2.0), chunk(8, 8.0)) == pytest.approx(4.5)
    # 3/8 of the base work was cut.
    assert combined(chunk(2, 2.0), chunk(8, 8.0)) == pytest.approx(4.5 * 11 / 8)
    assert combined(chunk(8, 2.0), chunk(8, 8.0)) == 5
    assert combined(chunk(1, 1.0)) == pytest.approx(1 + 0.6 * 5)


def test_the_slowest_client_has_time_for_its_least_work():
    # Half of its 4 s, and 0.5 s of transfers.
    planned = plans(min_work=0.5, adapt="steps", budget=True)
    assert 1.5 < planned[0].budget_s <= 2.5
    assert planned[2].steps > plans(adapt="steps")[2].steps


def test_where_all_train_in_every_round_nobody_goes_further_than_the_base_work(unequal):
    tasks = [task for task in unequal({"clients_per_round": 30}).tasks() if not task["probe_s"]]
    assert max(task["steps"] for task in tasks) > 40
    assert max(task["steps"] * task["lr"] for task in tasks) == pytest.approx(20 * 0.1)


@pytest.mark.parametrize("preset", ["amble", "fedplat"])
@pytest.mark.parametrize("factor", [8, 300])
def test_what_only_slow_devices_hold_is_learnt(simulate, preset, factor):
    images, labels = load_digits(return_X_y=True)
    images, labels, is_slow = torch.tensor(images).float() / 16, torch.tensor(labels), np.isin(labels, (0, 4, 7))
    test, slow = np.split(np.flatnonzero(is_slow), [120])
    data = [
        (images[own], labels[own]) for own in np.array_split(slow, 6) + np.array_split(np.flatnonzero(~is_slow), 14)
    ]
    devices = [{"name": "slow", "step_ms": 30 * factor, "clients": list(range(6))}, {"name": "fast"}]
    settings = {"rounds": 40, "clients_per_round": 10, "train.batch_size": 5, "fleet.devices": devices}
    arguments = {"model": nn.Linear(64, 10), "data": data, "test_data": (images[test], labels[test])}
    ours, fedavg, biased = (
        simulate(settings | {"strategy": strategy}, **arguments)
        for strategy in (preset, "fedavg", {"preset": preset, "aggregator": "mean", "planner.min_work": 0})
    )
    ours_at, fedavg_at, biased_at = (
        np.mean([r["accuracy"] for r in run.rounds[-10:]]) for run in (ours, fedavg, biased)
    )
    assert ours_at > fedavg_at - 0.05 > biased_at
    assert ours.summary["clock_s"] < fedavg.summary["clock_s"] / 2


@pytest.mark.parametrize("preset", ["amble", "fedplat"])
def test_a_few_small_sites_are_not_overtrained(simulate, preset):
    def noisy(count):
        inputs = torch.randn(count, 16)
        return inputs, (inputs[:, 0] + torch.randn(count) > 0).long()

    arguments = {"data": [noisy(count) for count in (150, 120, 60, 90)], "test_data": noisy(1000)}
    settings = {"rounds": 30, "model": {"kind": "mlp", "hidden": [100, 100]}, "fleet": "mixed"}
    ours, fedavg = (simulate(settings | {"strategy": name}, **arguments) for name in (preset, "fedavg"))
    assert ours.summary["loss"] < 1.15 * fedavg.summary["loss"]


def test_the_planner_alone_brings_its_aggregator(simulate):
    assert simulate({"strategy.planner": "amble"}).experiment["strategy"]["aggregator"]["kind"] == "fair"
