"""The sequential engine in several processes."""

import inspect
import io
import itertools
import os
import random
import sys
import types
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedplat import parts
from fedplat.clients.engines import forked
from fedplat.clients.engines.sequential import SequentialEngine
from tests import zoo
from tests.engines import RAGGED, work_of
from tests.helpers import assert_same_run, by_client, clients_of, local_training, weight_gap, whole_and_resumed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
CALLS, COUNTER, OWN_GENERATOR = [], itertools.count(), random.Random(0)
SETTINGS, LOG, TURNS = types.ModuleType("settings"), io.StringIO(), itertools.cycle([1, 2])
ARRAY, TABLE, NUMBERS = np.zeros(5000), dict.fromkeys(range(300), 0), (n for n in itertools.count())


@pytest.fixture(autouse=True)
def _always_worth_it(monkeypatch):
    monkeypatch.setattr(forked, "_LEAST_FLOPS", 0)


def trained_both_ways(layer, workers=2):
    local, cost = local_training(module := zoo.around(layer), clients_of([plan[0] for plan in RAGGED], **zoo.VECTOR))
    arguments = work_of(RAGGED), local.layout.read(module)
    return forked.ForkedEngine(local, cost, workers).train(*arguments), SequentialEngine(local).train(*arguments)


def test_other_processes_give_the_same_bits_and_are_gone_afterwards():
    before = psutil.Process().children()
    found, expected = trained_both_ways(nn.Sequential(nn.BatchNorm1d(5), nn.Dropout()), 3)
    first = next(found)
    assert len(psutil.Process().children()) == len(before) + 3
    torch.testing.assert_close(by_client([first, *found]), by_client(expected), rtol=0, atol=0)
    assert psutil.Process().children() == before


def test_a_process_that_dies_costs_no_update():
    parent = os.getpid()
    found, expected = trained_both_ways(
        zoo.Apply(lambda x: os._exit(1) if len(x) == 5 and os.getpid() != parent else x)
    )
    torch.testing.assert_close(by_client(found), by_client(expected), rtol=0, atol=0)


def test_a_run_that_is_resumed_on_another_system_stays_in_one_process(monkeypatch):
    monkeypatch.setattr(forked, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.delattr(os, "fork")
    torch.testing.assert_close(*map(by_client, trained_both_ways(nn.Tanh())), rtol=0, atol=0)


def test_the_modules_own_fault_is_raised():
    with pytest.raises(ZeroDivisionError):
        list(trained_both_ways(zoo.Apply(lambda x: x * (1 / (len(x) - 7))))[0])


class Tally(nn.Module):
    calls = 0

    def forward(self, x):
        Tally.calls += 1
        return x


class Collecting(nn.Module):
    def forward(self, x):
        self.last, outputs = x.detach(), []
        outputs.extend(functional.dropout(x) for _ in range(2))
        return sum(outputs)


class Listing(nn.Module):
    seen: ClassVar = []

    def forward(self, x):
        self.seen.append(1)
        return x


class Inheriting(Listing):
    pass


def annealing(x):
    SETTINGS.steps = getattr(SETTINGS, "steps", 0) + 1
    return x


def with_default(x, seen=[]):  # noqa: B006
    return seen.append(1) or x


def counting_in(table):
    def count(x):
        table[150] += 1
        return x

    return zoo.Apply(count)


@contextmanager
def described(function):
    yield inspect.signature(function)


def as_transformers_does(x):
    with described(described):
        return x


def closing_over(seen):
    return zoo.Apply(lambda x: seen.append(1) or x)


@pytest.mark.parametrize(
    ("layer", "may"),
    [
        (Collecting(), True),
        (Tally(), False),
        (zoo.Apply(lambda x: CALLS.append(1) or x), False),
        (zoo.Apply(lambda x: x + next(COUNTER)), False),
        (zoo.Apply(lambda x: x + OWN_GENERATOR.random()), False),
        (closing_over([]), False),
        (Inheriting(), False),
        (zoo.Apply(annealing), False),
        (zoo.Apply(with_default), False),
        (counting_in(ARRAY), False),
        (counting_in(TABLE), False),
        (zoo.Apply(lambda x: x * LOG.write("x")), False),
        (zoo.Apply(lambda x: x * next(TURNS)), False),
        (zoo.Apply(lambda x: x * next(NUMBERS)), False),
        (zoo.Apply(as_transformers_does), True),
    ],
)
def test_code_that_remembers_across_tasks_stays_in_one_process(layer, may):
    assert forked.may_fork(local_training(zoo.around(layer), clients_of([9], **zoo.VECTOR))[0]) == may


class Drifting(parts.Algorithm):
    def offset(self, start):
        return start.vector * next(COUNTER)


def test_an_offset_that_remembers_stays_in_one_process():
    assert not forked.may_fork(local_training(zoo.around(), clients_of([9], **zoo.VECTOR), Drifting())[0])


class Slowing(parts.Algorithm):
    """Each of a client's tasks takes shorter steps than its last."""

    keeps_state = True

    def train(self, task):
        task.start.kept["tasks"] = task.start.kept.get("tasks", torch.zeros(())) + 1
        for inputs, labels in task.batches():
            task.step((loss := task.loss(task.forward(inputs), labels)) / task.start.kept["tasks"])
            yield loss


@pytest.mark.parametrize("strategy", [{"objective": Slowing()}, "ditto"], ids=["own steps", "ditto"])
def test_a_run_keeps_each_clients_state_and_resumes(simulate, strategy):
    settings = {"rounds": 3, "engine.kind": "sequential", "strategy": strategy, "evaluate.holdout": 0.2}
    whole, _, resumed = whole_and_resumed(simulate, settings | {"engine.workers": 2}, 2)
    assert resumed.setup["tuning"] == {"workers": 2}
    assert_same_run(resumed, whole)
    assert weight_gap(whole, simulate(settings)) < 1e-6


def test_a_resume_can_lower_the_workers(simulate):
    settings = {"rounds": 1, "engine.kind": "sequential", "engine.workers": 2}
    first = simulate(settings)
    resumed = simulate(settings | {"rounds": 2, "engine.workers": 1}, out=first.path, resume=True)
    assert (first.setup["tuning"], resumed.setup["tuning"]) == ({"workers": 2}, {"workers": 1})
