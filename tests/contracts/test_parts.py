"""Every recipe and every part trains, on both engines alike, and resumes."""

import textwrap
from collections import Counter
from pathlib import Path

import pytest
import torch

import fedplat
from fedplat import parts
from fedplat.config import presets
from fedplat.config.experiment import SLOTS
from tests.helpers import assert_same_run, fitting, whole_and_resumed

USERS_PARTS = """
    import math, torch
    from fedplat import parts

    class Longest(parts.Selector):
        def select(self, context, available, count):
            return sorted(available, key=lambda client: context.state.get(client, 0))[:count]
        def observe(self, context, replies):
            context.state.update({reply.work.client: context.round for reply in replies})

    class Steps(parts.Planner):
        steps: int = 5
        def plan(self, context, cohort):
            return [parts.Plan(batch_size=8, steps=self.steps, lr=context.lr) for _ in cohort]

    class Ridge(parts.Objective):
        def penalty(self, weights, start):
            return 0.01 * sum(weight.square().sum() for weight in weights.values())

    class Median(parts.Aggregator):
        def combine(self, context, chunks):
            return torch.cat([chunk.deltas() for chunk in chunks]).median(0).values

    class Smoothed(parts.Optimizer):
        def step(self, context, vector, delta):
            context.state["mean"] = (context.state.get("mean", delta) + delta) / 2
            return vector + context.state["mean"]

    class Half(parts.Schedule):
        def closes_at(self, exchange):
            return None if 2 * len(exchange.replies) >= len(exchange.tasks) else math.inf

    class Stripes(parts.Partition):
        def owners(self, labels, clients, rng):
            return [row % clients for row in range(len(labels))]
"""
OWN = {
    "strategy.selector": "Longest",
    "strategy.planner": "Steps",
    "strategy.objective": "Ridge",
    "strategy.aggregator": "Median",
    "strategy.optimizer": "Smoothed",
    "strategy.schedule": "Half",
    "data.partition": "Stripes",
}
#: A part that has a recipe of its name is tested as that, but for the downlink.
NAMED = set(presets.RECIPES.names())
CASES = [
    *(("strategy", name) for name in presets.RECIPES.names()),
    *(("fleet", name) for name in presets.FLEETS.names()),
    *(
        (key, kind)
        for key, slot in SLOTS.items()
        if "." in key
        for kind in slot.kinds
        if (kind not in NAMED or key == "strategy.downlink") and kind != "flwr-datasets"
    ),
    *((key, f"mine.py:{name}") for key, name in OWN.items()),
]


@pytest.mark.parametrize(("key", "kind"), CASES)
def test_it_trains_on_both_engines_and_resumes(simulate, key, kind):
    Path("mine.py").write_text(textwrap.dedent(USERS_PARTS))
    settings = {"rounds": 6, "fleet": "lognormal", "train.batch_size": 40, key: kind} | fitting(kind)
    whole, _, resumed = whole_and_resumed(simulate, settings, 3)
    assert whole.summary["engine"] == "batched"
    assert whole.rounds[-1]["loss"] < whole.rounds[0]["loss"]
    assert_same_run(resumed, whole)
    # A last bit can tip a value onto the next step of a secure sum's grid.
    slack = {"rtol": 0, "atol": 2e-3} if whole.rounds[0].get("bits") else {}
    sequential = simulate(settings | {"engine.kind": "sequential"})
    torch.testing.assert_close(sequential.state_dict(), whole.state_dict(), **slack)


def test_a_users_part_has_validated_settings(simulate):
    Path("mine.py").write_text(textwrap.dedent(USERS_PARTS))
    run = simulate({"strategy.planner": {"kind": "mine.py:Steps", "steps": 2}})
    assert {task["steps"] for task in run.tasks()} == {2}
    with pytest.raises(fedplat.InputError, match="Did you mean 'steps'"):
        simulate({"strategy.planner": {"kind": "mine.py:Steps", "step": 2}})


def returning(base, method, result):
    return type("Mine", (base,), {method: lambda self, context, *_: result(context), "__module__": __name__})()


@pytest.mark.parametrize(
    ("key", "part", "message"),
    [
        ("selector", returning(parts.Selector, "select", lambda _: [1, 1]), "selector chose a client twice"),
        ("selector", returning(parts.Selector, "select", lambda _: [1, 12]), "client 12, which is not available"),
        ("planner", returning(parts.Planner, "plan", lambda _: []), "0 plans for 10 clients"),
        (
            "planner",
            returning(parts.Planner, "plan", lambda _: [parts.Plan(batch_size=0, steps=1, lr=1)] * 10),
            "batch_size=0",
        ),
        (
            "aggregator",
            returning(parts.Aggregator, "combine", lambda _: torch.zeros(1)),
            r"aggregator returned the shape \(1,\)",
        ),
        ("selector", returning(parts.Selector, "select", lambda c: c.state.update(x={1}) or [1]), "holds a set"),
        ("selector", returning(parts.Selector, "select", lambda c: c.state.update(x=Counter()) or [1]), "a Counter"),
    ],
)
def test_a_parts_mistake_is_named(simulate, key, part, message):
    with pytest.raises(fedplat.RunError, match=message):
        simulate({f"strategy.{key}": part})


@pytest.mark.parametrize("recipe", ["fedavg", "amble"])
def test_a_selector_may_choose_nobody(simulate, recipe):
    run = simulate({"strategy": {"preset": recipe, "selector": returning(parts.Selector, "select", lambda _: [])}})
    assert (run.summary["rounds"], run.summary["selected"], run.summary["clock_s"]) == (3, 0, 0)
