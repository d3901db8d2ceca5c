"""Fits a run's data and its augmentation to the module, once that is built."""

from __future__ import annotations

import torch
from torch import nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.config.experiment import Experiment
from fedplat.core import seeding, trees
from fedplat.core.errors import InputError, RunError, describe
from fedplat.data.augment import Augmentation
from fedplat.data.federated import PartitionedData, Samples
from fedplat.data.from_python import narrowed
from fedplat.data.lazy import LazySamples
from fedplat.models.checks import trial_batch
from fedplat.models.clone import copy_of
from fedplat.models.fitting import settled
from fedplat.models.losses import Criterion


def as_the_module_takes(
    data: PartitionedData, experiment: Experiment, module: nn.Module, examples: Samples, criterion: Criterion
) -> PartitionedData:
    """With only the entries that it takes, and with the task and the classes that its outputs show."""
    known, call, reading = data.preprocessing, criterion.call, experiment.reading
    # Sites hash their labels, which for any other task are known only once they are arrays.
    may_narrow = known.has_class_numbers or reading.lazy is False
    if isinstance(examples, LazySamples) and (dropped := [key for key in examples.made_keys() if not call.takes(key)]):
        raise InputError(
            f"data: its transform makes {dropped[0]!r}, which the module would not be given. Name a parameter of "
            "forward so, or have the transform return only the module's input and the label."
        )
    if may_narrow and call.only is not None:
        data = narrowed(data, call.only, experiment.seed, reading)
    is_sampled = isinstance(data.pool, LazySamples) and data.pool.is_sampled
    return data.under(settled(data.preprocessing, module, examples, criterion, reading.task == "auto", is_sampled))


def augmentation_of(experiment: Experiment, local: LocalTraining, examples: Samples) -> Augmentation:
    """It is tried on a batch, and the module and the loss on what comes of that."""
    batch, criterion = trial_batch(examples), local.evaluator.criterion
    augmentation = Augmentation.of(experiment.data.augmentations(), *batch)
    if not augmentation.functions:
        return augmentation
    with seeding.seeded_module(0, "trial", 0, 0, cpu := torch.device("cpu")), torch.no_grad():
        try:
            for function in augmentation.functions:
                batch = function(*batch)
            bound = local.evaluator.bound_to(module := copy_of(local.module), cpu).criterion
            bound.loss(criterion.call(module, *batch), batch[1])
        except RunError as error:
            raise InputError(str(error)) from error
        except Exception as error:
            raise InputError(
                f"data.augment: it makes a batch of {trees.described(batch)}, on which the module or the loss raised "
                f"{describe(error)}. Have it keep the shapes and types that it is given."
            ) from error
    return augmentation
