"""Narrow and rounded models, and overlapping rounds, on real clients."""

import pytest
import torch
from torch import nn

from tests.helpers import weight_gap
from tests.threads import deploy

QUICK = {"step_ms": 0.001, "down_mbps": 1e5, "up_mbps": 1e5}
DEVICES = [{"name": "large", "clients": [0]}, {"name": "small", "memory_mb": 0.05, "clients": [1]}]
SETTINGS = {"model": {"kind": "mlp", "hidden": [64]}, "fleet": QUICK | {"devices": DEVICES}, "train.epochs": 0.2}


@pytest.mark.parametrize(
    "strategy",
    [
        {"preset": "fedrolex", "codec": {"kind": "topk", "density": 0.1}, "downlink": "rounded"},
        {"preset": "heterofl", "codec": {"kind": "deft", "density": 0.1}, "downlink": "topk"},
    ],
    ids=["fedrolex", "heterofl"],
)
def test_a_deployment_gives_the_simulators_weights_and_bytes(simulate, strategy):
    settings = SETTINGS | {"strategy": strategy}
    deployed = deploy(settings, emulate="fleet")
    simulated = simulate(settings | {"data.clients": 2, "engine.kind": "sequential"})
    assert {task["client"]: task["width"] for task in deployed.tasks()} == {0: 1, 1: 0.5}
    assert weight_gap(deployed, simulated) == 0
    assert [deployed.summary[key] - simulated.summary[key] for key in ("up_bytes", "down_bytes")] == [0, 0]


class Greedy(nn.Linear):
    def forward(self, inputs):
        if Greedy.is_short and self.training and self.out_features > 8:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(inputs)


def test_a_client_finds_the_width_that_fits_its_memory(monkeypatch):
    def short_of_memory(sites):
        (client,) = sites[1]._site._open[10, ""].clients.values()
        monkeypatch.setattr(Greedy, "is_short", True)
        client.warm_up()
        monkeypatch.setattr(Greedy, "is_short", False)

    monkeypatch.setattr(Greedy, "is_short", False, raising=False)
    model = nn.Sequential(nn.Flatten(), Greedy(64, 32), nn.ReLU(), nn.Linear(32, 10))
    run = deploy({"strategy": "heterofl", "rounds": 1}, model=model, alter=short_of_memory)
    assert {task["client"]: (task["width"], task["outcome"]) for task in run.tasks()} == {
        0: (1, "aggregated"),
        1: (0.25, "aggregated"),
    }


def test_a_real_clients_task_spans_rounds():
    devices = [{"name": "fast", "step_ms": 5, "clients": [0, 1, 2]}, {"name": "slow", "step_ms": 400, "clients": [3]}]
    settings = {"strategy": "fedplat", "rounds": 12, "data.clients": 4, "clients_per_round": 2, "train.batch_size": 180}
    run = deploy(settings | {"fleet.devices": devices, "evaluate": {"holdout": 0.2, "every": 0}}, emulate="fleet")
    slow = [task for task in run.tasks() if task["client"] == 3]
    assert {task["outcome"] for task in slow} == {"aggregated"}
    assert max(task["staleness"] for task in slow) >= 1
    assert [score["client"] for score in run.client_scores()] == [0, 1, 2, 3]
