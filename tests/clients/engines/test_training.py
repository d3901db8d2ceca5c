"""Both engines, against training done by hand in plain PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedplat.clients.engines.base import draw_batches
from fedplat.core import seeding
from fedplat.core.work import Work
from tests import zoo
from tests.helpers import clients_of, trained_by_hand


@pytest.fixture(params=["batched", "sequential"])
def one_round(request, simulate):
    def run(module, clients, **settings):
        base = {"rounds": 1, "engine.kind": request.param, "train.batch_size": 100}
        return simulate(base | {key.replace("__", "."): v for key, v in settings.items()}, model=module, data=clients)

    return run


def weighted_mean(states, weights):
    return {name: sum(w * s[name] for w, s in zip(weights, states, strict=True)) / sum(weights) for name in states[0]}


@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9}, {"momentum": 0.5, "weight_decay": 0.1}])
def test_a_round_is_the_mean_of_torchs_sgd_by_samples(one_round, sgd):
    module, clients = zoo.Reused(), clients_of([3, 12, 5], **zoo.VECTOR)
    run = one_round(module, clients, train={"epochs": 3, "lr": 0.05, **sgd})
    states = [trained_by_hand(module, *client, steps=3, lr=0.05, **sgd) for client in clients]
    torch.testing.assert_close(run.state_dict(), weighted_mean(states, [3, 12, 5]))


def test_the_proximal_term_has_a_gradient_and_a_fixed_anchor(one_round):
    module, clients = zoo.around(nn.Tanh()), clients_of([10], **zoo.VECTOR)
    run = one_round(module, clients, train__epochs=6, strategy__objective={"kind": "proximal", "mu": 3})
    torch.testing.assert_close(run.state_dict(), trained_by_hand(module, *clients[0], steps=6, lr=0.1, mu=3))
    # With no gradient, or an anchor that moves along, the result would be plain SGD's.
    plain = trained_by_hand(module, *clients[0], steps=6, lr=0.1)
    assert (run.state_dict()["2.bias"] - plain["2.bias"]).abs().max() > 0.01


def test_batchnorm_statistics_are_averaged_and_counters_stay_whole(one_round):
    module, clients = zoo.around(nn.BatchNorm1d(5)), clients_of([4, 12], **zoo.VECTOR)
    module[1].num_batches_tracked.fill_(2**60 + 1)
    state = one_round(module, clients, train__epochs=2).state_dict()
    expected = weighted_mean([trained_by_hand(module, *client, steps=2, lr=0.1) for client in clients], [4, 12])
    for name in ("1.running_mean", "1.running_var"):
        torch.testing.assert_close(state[name], expected[name])
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.num_batches_tracked"].item() == 2**60 + 3


def test_counters_move_by_the_mean_number_of_steps(one_round):
    run = one_round(zoo.around(nn.BatchNorm1d(5)), clients_of([4, 16], **zoo.VECTOR), train__batch_size=4)
    assert run.state_dict()["1.num_batches_tracked"].item() == round((4 * 1 + 16 * 4) / 20)


def test_buffers_are_not_given_to_the_server_optimiser(one_round):
    module, clients = zoo.around(nn.BatchNorm1d(5)), clients_of([4, 12], **zoo.VECTOR)
    plain, tripled = (one_round(module, clients, strategy__optimizer={"lr": lr}).state_dict() for lr in (1, 3))
    assert torch.equal(plain["1.running_var"], tripled["1.running_var"])
    torch.testing.assert_close(tripled["2.bias"] - module[2].bias, 3 * (plain["2.bias"] - module[2].bias))


def test_constant_buffers_keep_their_exact_values(one_round):
    module = zoo.Attention()
    module.register_buffer("flags", torch.tensor([True, False]))
    module.register_buffer("table", torch.tensor([2**62 + 1, -3]))
    run = one_round(module, clients_of([3, 7, 11], **zoo.TOKENS))
    assert run.summary["aggregated"] == 3
    for name in ("position", "mask", "flags", "table"):
        torch.testing.assert_close(run.state_dict()[name], module.get_buffer(name), rtol=0, atol=0)


def test_frozen_parameters_stay_and_are_not_sent(one_round):
    module = zoo.frozen()
    run = one_round(module, clients_of([6, 9], **zoo.IMAGE), train__weight_decay=0.5)
    changed = {name for name, value in run.state_dict().items() if not torch.equal(value, module.state_dict()[name])}
    assert changed == {name for name, parameter in module.named_parameters() if parameter.requires_grad}
    assert run.summary["up_bytes"] == 2 * (4 + sum(p.nbytes for p in module.parameters() if p.requires_grad))


def test_tied_parameters_step_once_and_load(one_round):
    module, clients = zoo.TiedText(), clients_of([9], **zoo.TOKENS)
    run = one_round(module, clients, train__epochs=2)
    torch.testing.assert_close(run.state_dict(), trained_by_hand(module, *clients[0], steps=2, lr=0.1))
    assert run.summary["up_bytes"] == 4 + 4 * (11 * 6 + 6 * 6 * 3 + 6)
    fresh = zoo.TiedText()
    fresh.load_state_dict(run.state_dict())
    assert torch.equal(fresh.decode.weight, run.state_dict()["embed.weight"])


def test_clients_of_no_one_and_a_batch_plus_one_samples(one_round):
    run = one_round(zoo.around(nn.BatchNorm1d(5)), clients_of([0, 1, 5], **zoo.VECTOR), train__batch_size=4)
    tasks = {task["client"]: (task["steps"], task["epochs"], task["outcome"]) for task in run.tasks()}
    assert tasks == {1: (1, 1.0, "aggregated"), 2: (2, 1.0, "aggregated")}
    assert all(value.isfinite().all() for value in run.state_dict().values())


def test_a_lone_sample_uses_the_running_statistics(one_round):
    module, clients = zoo.around(nn.BatchNorm1d(5)), clients_of([1], **zoo.VECTOR)
    module[1].running_mean.fill_(0.3)
    state = one_round(module, clients).state_dict()
    module[1].train = lambda mode=True: None
    module[1].training = False
    expected = trained_by_hand(module, *clients[0], lr=0.1) | {"1.num_batches_tracked": torch.tensor(1)}
    torch.testing.assert_close(state, expected)


def test_the_lone_last_batch_leaves_the_statistics_of_the_full_one(one_round):
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 3))
    state = one_round(module, [(torch.full((5, 2), 3.0), torch.arange(5) % 3)], train__batch_size=4).state_dict()
    torch.testing.assert_close(state["0.running_mean"], torch.full((2,), 0.3))
    torch.testing.assert_close(state["0.running_var"], torch.full((2,), 0.9))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 15), st.integers(1, 12)), min_size=1, max_size=5))
def test_each_epoch_visits_each_sample_once_whoever_else_trains(plans):
    work = [Work(3, client, *plan, 0.1) for client, plan in enumerate(plans)]
    shards = [100 * w.client + np.arange(w.samples) for w in work]

    def visited(batches, column):
        return [
            row for rows, n in zip(batches.rows[:, column], batches.counts[:, column], strict=True) for row in rows[:n]
        ]

    together = draw_batches(7, work, shards)
    for column, (one, shard) in enumerate(zip(work, shards, strict=True)):
        rows = visited(together, column)
        assert rows == visited(draw_batches(7, [one], [shard]), 0)
        assert len(rows) == one.seen
        assert set(together.rows[:, column].flat) <= set(shard)
        for start in range(0, len(rows), one.samples):
            epoch = rows[start : start + one.samples]
            assert len(set(epoch)) == len(epoch)


def test_the_order_differs_by_epoch_round_client_and_seed():
    def epochs(seed, round, client):
        batches = draw_batches(seed, [Work(round, client, 30, 30, 2, 0.1)], [np.arange(30)])
        return [tuple(rows) for rows in batches.rows[:, 0]]

    assert len({*epochs(0, 1, 0), *epochs(1, 1, 0), *epochs(0, 2, 0), *epochs(0, 1, 1)}) == 8


def test_samples_with_equal_keys_keep_their_order(monkeypatch):
    monkeypatch.setattr(seeding, "uniform_from", lambda starts, draw: draw % 2 / 2)
    batches = draw_batches(0, [Work(1, 0, 300, 300, 1, 0.1)], [np.arange(300)])
    assert batches.rows.ravel().tolist() == [*range(0, 300, 2), *range(1, 300, 2)]
