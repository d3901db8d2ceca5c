"""Data sets that are read each time that they are used."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import fedplat
from tests.helpers import assert_same_run, clients_of, weight_gap
from tests.threads import deploy
from tests.workloads import BATCHES, Items, Masked

DRAWS = {"torch": lambda: float(torch.rand(())), "numpy": np.random.rand, "python": random.random}


class Noisy(Dataset):
    """It notes each read."""

    def __init__(self, inputs, labels, draw=DRAWS["torch"], rows=None):
        self.inputs, self.labels, self.draw, self.rows, self.reads = inputs, labels, draw, rows, []

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        self.reads.append((row, noise := self.draw() if self.rows is None or row in self.rows else 0.0))
        return self.inputs[row] + noise, int(self.labels[row])


def noisy(sizes=(6, 9), **options):
    return [Noisy(*client, **options) for client in clients_of(sizes)]


@pytest.mark.parametrize("rows", [None, [5]], ids=["every item", "only a late one"])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_transform_is_drawn_afresh_in_each_epoch(simulate, draw, rows):
    clients, marks = noisy(draw=DRAWS[draw], rows=rows), []
    simulate({"train.epochs": 2}, data=clients, on_round=lambda _: marks.append(len(clients[0].reads)))
    seen = [[noise for row, noise in own.reads[-24:] if row == 5] for own in clients]
    assert np.diff(marks).tolist() == [12, 12]
    assert len(seen[0]) == 4
    assert len({*seen[0], *seen[1]}) == len(seen[0]) + len(seen[1])


@pytest.mark.parametrize("draw", DRAWS)
def test_the_draws_follow_from_the_seed_wherever_a_client_trains(simulate, draw):
    settings, test = {"train.batch_size": 4, "deploy.min_rows": 1}, clients_of([20])[0]
    arguments = {"data": noisy(draw=DRAWS[draw]), "test_data": test}
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    whole = simulate(settings, **arguments)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    simulate(settings | {"rounds": 1}, **arguments, out="parts")
    assert_same_run(simulate(settings, **arguments, out="parts", resume=True), whole)
    assert whole.summary["engine"] == "batched"
    assert weight_gap(simulate(settings | {"engine.kind": "sequential"}, **arguments), whole) < 1e-6
    assert weight_gap(deploy(settings, own=arguments["data"], test_data=test), whole) < 1e-6
    assert weight_gap(simulate(settings | {"data.lazy": False}, **arguments), whole) > 1e-3


def test_a_data_set_that_a_copy_would_do_for_is_read_only_before_the_run(simulate):
    clients, marks = noisy(rows=[]), []
    simulate(data=clients, on_round=lambda _: marks.append(len(clients[0].reads)))
    assert len(set(marks)) == 1


def test_of_a_data_set_beyond_the_memory_limit_little_is_read_beforehand(simulate):
    clients, settings = noisy([400] * 5, rows=[]), {"rounds": 1, "clients_per_round": 1, "data.memory_mb": 0.002}
    run = simulate(settings, data=clients, model=nn.Linear(4, 5))
    assert sorted(len(own.reads) for own in clients)[3] < 100
    # A class that was not among those read is still one.
    assert len(run.setup["class_names"]) == 5


def test_a_class_that_was_not_read_beforehand_is_named(simulate):
    (client,) = noisy([400], rows=[])
    client.labels[201] = 7
    with pytest.raises(fedplat.RunError, match=r"data\[0\]: found the label 7"):
        simulate({"data.memory_mb": 0}, data=[client])


@pytest.mark.parametrize(
    "settings",
    [
        {"evaluate.holdout": 0.3, "baseline": "pooled"},
        {"labels": {"groups": 3, "drift": [{"round": 2, "change": "mix"}]}, "evaluate.holdout": 0.3},
        {"attack": {"kind": "backdoor", "clients": [1]}},
        {"attack": {"kind": "label-flip", "clients": [0]}},
        {"strategy.clustering": "balanced"},
    ],
    ids=str,
)
def test_reading_lazily_changes_no_result(simulate, settings):
    *clients, test = clients_of([9, 14, 7, 20])
    lazy, copied = (simulate(settings | {"data.lazy": own}, data=clients, test_data=test) for own in (True, False))
    assert weight_gap(lazy, copied) < 1e-6
    assert lazy.summary["metrics"] == pytest.approx(copied.summary["metrics"])
    assert lazy.setup["label_counts"] == copied.setup["label_counts"]


def test_a_loader_gives_its_subset_and_a_second_loader_the_test_set(simulate):
    (inputs, labels), test = clients_of([20, 12])
    whole, halves = TensorDataset(inputs, labels), [range(8), range(8, 20)]
    tests = [DataLoader(TensorDataset(*(own[half] for own in test))) for half in (slice(5), slice(5, None))]
    loaders = [(DataLoader(whole, 3, sampler=SubsetRandomSampler(r)), t) for r, t in zip(halves, tests, strict=True)]
    expected = simulate(data=[(inputs[rows], labels[rows]) for rows in halves], test_data=test)
    assert_same_run(simulate(data=loaders), expected)


def test_collate_is_an_argument_and_a_loaders_key(simulate, tmp_path):
    workload = BATCHES["bags with offsets"]()
    data, common = list(map(Items, workload.items[:3])), {"model": workload.module}
    run = simulate(workload.settings, data=data, collate=workload.collate, **common)
    torch.testing.assert_close(run.state_dict(), workload.expected())
    assert fedplat.evaluate(run, data[0], collate=workload.collate, **common)["samples"] == 9
    (tmp_path / "mine.py").write_text(
        "from tests.workloads import *\n"
        "def load(): return {'clients': [Items([(tokens(), 2)] * 3)], 'collate': with_offsets}"
    )
    assert simulate({"data": "mine.py:load"}, **common).summary["aggregated"] == 3


class Broken(Noisy):
    def __getitem__(self, row):
        if len(self.reads) > self.rows[0]:
            raise OSError("the disk is gone")
        return super().__getitem__(self.rows[1])


def test_a_read_that_fails_ends_the_run_with_its_cause(simulate):
    client = Broken(*clients_of([6])[0], rows=[10**9, 0])

    def break_it(_):
        client.rows[0] = 0

    with pytest.raises(fedplat.RunError, match=r"data\[0\]: could not read it: OSError: the disk is gone"):
        simulate(data=[client], model=nn.Linear(4, 3), on_round=break_it, out="run")
    assert len(fedplat.load_run("run").rounds) == 1


ROW, IDS = torch.zeros(4), torch.ones(3).long()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": [DataLoader(Items([(ROW, 0)]), sampler=WeightedRandomSampler([1], 5))]}, "WeightedRandomSampler"),
        ({"data": [[(ROW, 0), (ROW[None], 1), (ROW, 1)]]}, r"shape \(1, 1, 4\).*shape \(1, 4\)"),
        ({"data": [[{"x": ROW, "category": 1}] * 3], "model": nn.Linear(4, 2)}, "no default.*under 'label'"),
        (
            {"data": [[{"ids": IDS, "real": IDS, "label": 1}] * 3], "model": Masked()},
            r"'ids': int64 of shape \(3, 3\).*takes \(input_ids, attention_mask\)",
        ),
        ({"data": [[(ROW, 0), (ROW[:3], 1), (ROW, 1)]]}, r"does not fit the data. On a batch of shape \(3, 3\)"),
        ({"data": [Items([(ROW, 0)])], "collate": 3}, "collate: found a int"),
        ({"data": [Items([(ROW, 0)])], "collate": lambda items: 1 / 0}, r"data\[0\].*ZeroDivisionError"),
        ({"collate": list}, "collate goes with data"),
        ({"data": [({"a": ROW, "b": IDS}, ROW)]}, r"\[3, 4\] rows"),
    ],
)
def test_what_cannot_be_batched_is_refused_before_the_run(simulate, tmp_path, arguments, message):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(**arguments, out="out")
    assert not (tmp_path / "out").exists()
