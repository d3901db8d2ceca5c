"""The methods to compare against, each by hand, and against Flower's own where it has one."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from torch import nn

import fedplat
from fedplat.core.context import Context
from fedplat.core.work import Training, effective_steps
from fedplat.strategies.oort import Oort
from fedplat.strategies.optimizers import Adam, Yogi
from fedplat.strategies.selectors import PowerOfChoice
from tests.helpers import clients_of, trained_by_hand, weight_gap

FULL_BATCH = {"train.batch_size": 1000}


def context(round=1, state=None, samples=None):
    class Population:
        def samples(self, clients):
            return [(samples or {}).get(client, 10) for client in clients]

    return Context(round, 0, Training(), Population(), {} if state is None else state)


def flat(state):
    return torch.cat([state[name].flatten() for name in ("weight", "bias")])


@pytest.mark.parametrize(
    ("optimizer", "v"), [(Adam, [2.0, 0.5 * 2 + 0.5 * 1]), (Yogi, [2.0, 2 - 0.5 * 1])], ids=["adam", "yogi"]
)
def test_adaptive_optimisers_worked_by_hand(optimizer, v):
    part, view = optimizer(lr=0.1, beta_1=0.75, beta_2=0.5, tau=1.0), context()
    first = part.step(view, torch.zeros(1), torch.tensor([2.0]))
    second = part.step(view, first, torch.tensor([-1.0]))
    third = part.step(view, second, torch.tensor([0.0]))
    assert first.item() == pytest.approx(0.1 * 0.5 / (math.sqrt(v[0]) + 1))
    assert (second - first).item() == pytest.approx(0.1 * 0.125 / (math.sqrt(v[1]) + 1))
    last_v = v[1] if optimizer is Yogi else v[1] / 2
    assert (third - second).item() == pytest.approx(0.1 * 0.09375 / (math.sqrt(last_v) + 1))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"preset": "fedavgm"}, lambda **shared: flower.FedAvgM(server_momentum=0.6, **shared)),
        ({"preset": "fedadam", "optimizer.bias_correction": True}, lambda **shared: flower.FedAdam(eta=0.01, **shared)),
        ({"preset": "fedyogi"}, flower.FedYogi),
    ],
)
def test_it_equals_flowers_own_strategy(simulate, ours, theirs):
    module, clients, app = nn.Linear(4, 3), clients_of([6, 9, 20]), ClientApp()

    @app.train()
    def train(message, context):
        own, (inputs, labels) = copy.deepcopy(module), clients[context.node_config["partition-id"]]
        own.load_state_dict(message.content["arrays"].to_torch_state_dict())
        arrays = ArrayRecord(trained_by_hand(own, inputs, labels, steps=2, lr=0.1))
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": len(labels)})}
        return Message(RecordDict(content), reply_to=message)

    with fedplat.flower_grid(app, {"data.clients": 3, "output.report": False}) as grid:
        result = theirs(fraction_evaluate=0.0).start(grid, ArrayRecord(module.state_dict()), num_rounds=5)
    run = simulate(FULL_BATCH | {"rounds": 5, "train.epochs": 2, "strategy": ours}, model=module, data=clients)
    torch.testing.assert_close(run.state_dict(), result.arrays.to_torch_state_dict(), check_dtype=False)


def test_fednova_worked_by_hand(simulate):
    assert [effective_steps(steps, 0.5) for steps in (1, 2, 3)] == pytest.approx([1, 2.5, 4.25])
    module, (one,) = nn.Linear(4, 3), clients_of([1])
    # Each client's samples are all alike, so batches of one are full batches.
    clients = [one, (one[0].repeat(3, 1), one[1].repeat(3))]
    settings = {"rounds": 1, "strategy": "fednova", "train": {"batch_size": 1, "momentum": 0.5}}
    start = flat(module.state_dict())
    short, long = (flat(trained_by_hand(module, *one, steps, lr=0.1, momentum=0.5)) - start for steps in (1, 3))
    expected = start + (0.25 * 1 + 0.75 * 4.25) * (0.25 * short / 1 + 0.75 * long / 4.25)
    torch.testing.assert_close(flat(simulate(settings, model=module, data=clients).state_dict()), expected)


@pytest.mark.parametrize("engine", ["batched", "sequential"])
def test_scaffold_worked_by_hand(simulate, engine):
    module, sizes = nn.Linear(4, 3), [6, 9, 15]
    clients = clients_of(sizes)
    settings = {"rounds": 5, "clients_per_round": 2, "train.epochs": 3, "strategy": "scaffold", "engine.kind": engine}
    run = simulate(FULL_BATCH | settings, model=module, data=clients)

    def gradient(vector, inputs, labels):
        loss = lambda w: nn.functional.cross_entropy(inputs @ w[:12].view(3, 4).T + w[12:], labels)  # noqa: E731
        return torch.func.grad(loss)(vector)

    x, own = flat(module.state_dict()), torch.zeros(3, 15)
    for round in range(1, 6):
        cohort, c = [task["client"] for task in run.tasks() if task["round"] == round], torch.tensor(sizes) / 30 @ own
        ends = {}
        for client in cohort:
            y = x
            for _ in range(3):
                y = y - 0.1 * (gradient(y, *clients[client]) - own[client] + c)
            own[client], ends[client] = own[client] - c + (x - y) / (3 * 0.1), y
        x = sum(sizes[client] * y for client, y in ends.items()) / sum(sizes[client] for client in cohort)
    torch.testing.assert_close(flat(run.state_dict()), x)
    assert run.summary["up_bytes"] == run.summary["down_bytes"] == 5 * 2 * (3 + 2 * 60)


def test_scaffold_with_one_client_is_fedavg(simulate):
    one, other = (
        simulate({"data.clients": 1, "strategy": name, "train.epochs": 0.1}) for name in ("scaffold", "fedavg")
    )
    assert weight_gap(one, other) < 1e-5


def test_power_of_choice_takes_the_untried_and_then_the_highest_losses():
    part, view = PowerOfChoice(), context()
    part.observe_losses(view, {0: 0.5, 1: 3.0, 3: 1.0})
    assert part.select(view, np.arange(4), 2) == [2, 1]
    large = Counter(
        PowerOfChoice(candidates=1).select(context(r, samples={0: 90}), np.arange(2), 1)[0] for r in range(500)
    )
    assert large[0] == pytest.approx(450, abs=25)


def test_oorts_scores_worked_by_hand():
    # Worth, seconds and last round. The worths are cut at 10 + 0.9 x 20, and T is 2 s.
    state = {"tried": {0: [0.0, 1.0, 9], 1: [10.0, 2.0, 4], 2: [30.0, 4.0, 1]}}
    bonus = math.sqrt(0.1 * math.log(10))
    expected = [bonus / 3, 10 / 28 + bonus / 2, (1 + bonus) * (2 / 4) ** 2]
    part = Oort(quantile=0.5, exploration=0.0, min_exploration=0.0)
    assert part.scores(context(10), np.array(list(state["tried"].values())).T) == pytest.approx(expected)
    assert part.select(context(10, state), np.arange(5), 1) == [1]
    assert sorted(Oort(min_exploration=0.5, exploration=0.0).select(context(10, state), np.arange(5), 4)) == [
        1,
        2,
        3,
        4,
    ]


def test_oorts_pacer_allows_longer_tasks_once_the_worth_falls():
    part, state = Oort(pacer_rounds=2), {"tried": {0: [0.0, 1.0, 1]}}
    for round, loss in enumerate([1, 1, 2, 2, 1, 1], 1):
        part.observe_losses(context(round, state), {0: loss})
        assert state.get("quantile", 0.3) == pytest.approx(0.35 if round == 6 else 0.3)


def test_oort_learns_to_avoid_slow_clients(simulate):
    settings = {"rounds": 20, "data.clients": 40, "clients_per_round": 5, "fleet": "lognormal", "evaluate.every": 0}
    oort, overselect = (simulate(settings | {"strategy": name}).rounds for name in ("oort", "overselect"))
    assert oort[-1]["clock_s"] - oort[9]["clock_s"] < 0.8 * (overselect[-1]["clock_s"] - overselect[9]["clock_s"])


@pytest.mark.parametrize("selector", ["oort", "power-of-choice"])
def test_clients_that_always_fail_are_not_favoured(simulate, selector):
    devices = [{"name": "steady", "share": 4}, {"name": "gone", "dropout": 1.0}]
    settings = {"rounds": 20, "data.clients": 40, "fleet.devices": devices, "evaluate.every": 0}
    assert sum(line["dropped"] for line in simulate(settings | {"strategy.selector": selector}).rounds[10:]) < 25
