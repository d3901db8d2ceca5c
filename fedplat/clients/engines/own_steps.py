"""Tries an algorithm's own steps before the run, and counts their arithmetic so that the clock charges for it."""

from __future__ import annotations

from dataclasses import replace

import torch

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.core.errors import InputError, RunError, describe
from fedplat.core.work import Work
from fedplat.data.federated import Samples, largest, single_client_data
from fedplat.models.cost import FlopCount, ModelCost, unfused


def with_own_steps(cost: ModelCost, local: LocalTraining, examples: Samples) -> ModelCost:
    """As `cost.measure`, it counts at two batch sizes, on the CPU. The client is one that has kept nothing yet."""
    if not local.algorithm.defines("train"):
        return cost
    cpu = torch.device("cpu")
    data = single_client_data(largest(examples.to(cpu)), 0, local.data.preprocessing)
    engine = SequentialEngine(replace(local, data=data, device=cpu))
    weights = local.layout.first(engine.module, cpu)

    def flops(batch_size: int) -> int:
        with unfused(), FlopCount() as count:
            engine.train_one(Work(1, 0, len(examples), batch_size, 1, local.settings.lr), weights)
        return int(count.flops)

    try:
        return replace(cost, sample_flops=max(flops(4) - flops(2), 0) / 2)
    except RunError as error:
        raise InputError(str(error)) from error
    except Exception as error:
        raise InputError(f"strategy.objective: on a trial batch, its train raised {describe(error)}") from error
