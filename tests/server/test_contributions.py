"""Each update's weight and norm, from the forms of deltas to tasks.csv."""

import pytest
import torch
from torch import nn

from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.core.messages import Plan
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.server.contributions import Contributions
from fedplat.server.task_records import blank_record
from fedplat.server.validation import Validated
from tests.engines import NATIVE, PORTABLE, RAGGED, RULES, work_of
from tests.helpers import clients_of, local_training


def trained(plans, tuning, **settings):
    module = nn.Sequential(nn.Linear(60, 50), nn.ReLU(), nn.Linear(50, 3))
    local, cost = local_training(module, clients_of([plan[0] for plan in plans], shape=(60,)), **settings)
    return list(BatchedEngine(local, cost, tuning).train(work_of(plans), local.layout.read(module)))


@pytest.mark.parametrize(
    ("tuning", "rule"),
    [(NATIVE, "plain"), (PORTABLE, "plain"), (PORTABLE, "momentum"), (Tuning(workers=2), "all")],
)
def test_norms_are_those_of_the_deltas_that_were_never_formed(tuning, rule):
    (chunk,) = trained(RAGGED, tuning, **RULES[rule])
    assert not chunk.are_norms_cheap
    size = chunk.deltas().shape[1]
    widened = chunk.widened(2 * torch.arange(size), torch.rand(size), 2 * size, {})
    for own in (chunk, chunk.scaled([1, -2, 3, 4, 5, 6]), widened):
        for rows in ([0, 1, 2, 3, 4, 5], [1, 5], [4]):
            torch.testing.assert_close(own.norms(rows), own.deltas()[rows].norm(dim=1), rtol=1e-4, atol=0)


def test_costly_norms_are_sampled_and_cheap_ones_then_get_no_better_chance():
    (costly,) = trained([(2, 2, 1, 0.1)] * 100, NATIVE)
    work = [Work(1, client, 9, 9, 1, 0.1) for client in range(100, 200)]
    cheap, contributions = Updates(work, torch.zeros(100), {}, DenseDeltas(torch.ones(100, 4))), Contributions()
    contributions.watch(cheap).weighted_sum([3.0] * 100)
    assert contributions.norms() == dict.fromkeys(range(100, 200), 2.0)
    contributions.watch(costly).scaled([0.5] * 100).weighted_sum([2.0] * 100)
    kept = [sum(client // 100 == hundred for client in contributions.norms()) for hundred in (0, 1)]
    assert kept == pytest.approx([5, 5], abs=1)
    assert [contributions.weights()[client] for client in (0, 100)] == pytest.approx([1 / 400, 3 / 400])


@pytest.mark.parametrize("strategy", [{}, {"codec": "topk"}, {"preset": "fedasync"}])
def test_a_lone_updates_norm_is_the_length_of_the_models_step(simulate, strategy):
    models = []
    run = simulate(
        {"clients_per_round": 3 if "preset" in strategy else 1, "strategy": strategy},
        on_round=lambda info: models.append(torch.cat([own.flatten() for own in info.state_dict().values()])),
    )
    steps = [float(step) for step in torch.stack(models).diff(dim=0).norm(dim=1)]
    assert [task["weight"] * task["norm"] for task in run.tasks()][1:] == pytest.approx(steps, rel=1e-4)


def test_weights_are_the_aggregators_own_and_multiply_through_edges(simulate):
    def tasks(overrides):
        return list(simulate({"rounds": 1, "data.partition": "dirichlet"} | overrides).tasks())

    flat = tasks({"strategy.aggregator": "normalised"})
    shares = [task["samples"] / task["steps"] for task in flat]
    assert [task["weight"] for task in flat] == pytest.approx([share / sum(shares) for share in shares])
    tiered = tasks({"strategy.clustering": {"kind": "edges", "rounds": 2}})
    samples = sum(task["samples"] for task in tiered) / 2
    assert [task["weight"] for task in tiered] == pytest.approx([task["samples"] / samples for task in tiered])
    assert {(task["weight"], task["norm"] > 0) for task in tasks({"strategy.aggregator": "median"})} == {(None, True)}


def test_a_record_has_its_plans_width_and_bits():
    plan = Plan(batch_size=2, steps=1, lr=0.1, width=0.5, down_bits=4)
    record = blank_record(1, 0, 4, "phone", plan, plan)
    assert (record.width, record.down_bits) == (0.5, 4)


def test_a_chunk_that_lacks_a_buffer_has_no_part_in_its_mean():
    def chunk(client, **buffers):
        delta = Weights(torch.ones(2), {name: torch.tensor(value) for name, value in buffers.items()})
        return Updates.of_one(Work(1, client, 10, 10, 1, 0.1), 0.0, delta)

    model = Weights(torch.zeros(2), {"mean": torch.tensor(1.0), "unheld": torch.tensor(7.0)})
    updates = Validated([chunk(0, mean=2.0), chunk(1), chunk(2, mean=4.0)], model, lambda chunk: None)
    assert len(list(updates)) == 3
    assert updates.mean_buffers() == {"mean": 3.0, "unheld": 7.0}
