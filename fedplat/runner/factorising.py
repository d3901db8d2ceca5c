"""Prepares the low-rank form that Pufferfish gives a model, so that what is wrong with it shows before the run."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.weights import Layout
from fedplat.models.checks import check_fit
from fedplat.models.clone import copy_of
from fedplat.models.cost import ModelCost, measure
from fedplat.models.transforms import low_rank
from fedplat.models.transforms.pufferfish import Pufferfish


@dataclass(frozen=True)
class LowRank:
    """The training that follows the warm-up. The factors in its module mean nothing until the switch."""

    warmup: int
    ranks: dict[str, int]
    local: LocalTraining
    cost: ModelCost


def low_rank_of(transform: object, local: LocalTraining, inputs: Tensor) -> LowRank | None:
    if not isinstance(transform, Pufferfish):
        return None
    if local.evaluator.original is not None:
        raise InputError(
            "strategy.transform: pufferfish replaces layers that task.loss or task.metrics reads. Write the penalty "
            "as a fedplat.parts.Objective, which is given the parameters by name."
        )
    with seeding.seeded_torch(local.seed, "factors"), torch.enable_grad():
        ranks = low_rank.choose_ranks(copy_of(local.module), inputs, transform.rank_ratio, transform.keep_first)
        if not ranks:
            raise InputError(
                "strategy.transform: pufferfish finds no layer that it can shrink. It takes trainable linear and "
                "convolutional layers other than the classifier. Lower rank_ratio or keep_first, or use a deeper model."
            )
        low_rank.factorise(module := copy_of(local.module), ranks)
        try:
            check_fit(module, inputs[:3], local.evaluator.criterion)
        except InputError as error:
            cause = str(error).removeprefix("model: ")
            raise InputError(f"strategy.transform: with {', '.join(ranks)} factorised, {cause}") from error
        cost = measure(module, inputs)
    return LowRank(
        transform.warmup or 0,
        ranks,
        replace(local, module=module, layout=Layout.of(module, local.layout.is_controlled)),
        cost,
    )
