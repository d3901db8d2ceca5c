"""A task's time follows the sizes of its real batches."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedplat.clients.engines.base import draw_batches
from fedplat.core.work import Work
from tests.threads import deploy
from tests.workloads import Items, padded_pairs

DEVICE = {"name": "slow", "step_ms": 1e-6, "gflops": 1e-3}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.keys, self.head = nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, ids):
        values = self.embedding(ids)
        return self.head(((self.keys(values) @ values.mT).softmax(2) @ values).mean(1))


class Unpadded(Attending):
    def forward(self, texts):
        return torch.cat([Attending.forward(self, ids[None]) for ids in texts])


def apart(items):
    return [ids for ids, _ in items], torch.tensor([label for _, label in items])


def texts(shortest, longest):
    return [(torch.randint(1, 11, (int(n),)), int(n) % 2) for n in torch.randint(shortest, longest, (10,))]


@pytest.mark.parametrize(("kind", "collate"), [(Attending, padded_pairs), (Unpadded, apart)])
def test_the_clock_charges_for_the_flops_that_pytorch_counts(simulate, kind, collate):
    module, clients = kind(), [texts(2, 8), texts(5, 40), texts(50, 60)]
    settings = {"rounds": 1, "train.batch_size": 4, "fleet.devices": [DEVICE]}
    run = simulate(settings, model=module, data=list(map(Items, clients)), collate=collate)
    for task in run.tasks():
        batches = draw_batches(0, [Work(1, task["client"], 10, 4, 3, 0.0)], [np.arange(10)])
        with FlopCounterMode(display=False) as counter:
            for rows, count in zip(batches.rows[:, 0], batches.counts[:, 0], strict=True):
                module(collate([clients[task["client"]][row] for row in rows[:count]])[0]).sum().backward()
        updates = 3 * 2 * run.setup["parameters"]
        assert task["compute_s"] == pytest.approx((counter.get_total_flops() + updates) / 1e6, rel=1e-4)


def test_the_cost_is_fitted_to_items_that_were_read(simulate):
    clients = [Items([item for _ in range(20) for item in texts(2, 60)])]
    runs = [
        simulate({"rounds": 1, "data.memory_mb": own}, model=Attending(), data=clients, dry_run=True)
        for own in (9, 0.01)
    ]
    assert runs[1].setup["sample_flops"] == pytest.approx(runs[0].setup["sample_flops"], rel=0.15)


def test_an_emulating_client_takes_as_long(simulate):
    module, clients = Attending(), [Items([*texts(2, 8), (torch.ones(60).long(), 0)])]
    settings = {"rounds": 1, "train.batch_size": 1, "fleet.devices": [DEVICE]}
    (simulated,) = simulate(settings, model=module, data=clients).tasks()
    settings |= {"data.clients": 1, "deploy.min_rows": 1}
    (real,) = deploy(settings, own=clients, emulate="fleet", model=module, test_data=clients[0]).tasks()
    # At the cost of the longest text, it would be nine times as long.
    assert simulated["compute_s"] <= real["compute_s"] * 1.01 < 6 * simulated["compute_s"]
