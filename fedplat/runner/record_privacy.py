"""Makes a run private for each record: the rule that its clients train by, and what its folder may not show."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.private.dp_sgd import DpSgd
from fedplat.clients.state.ledger import SimulatedLedger
from fedplat.config.experiment import Experiment
from fedplat.core import extras, seeding
from fedplat.core.errors import InputError
from fedplat.core.run_format import RoundRecord, Status, TaskRecord
from fedplat.data.federated import Samples
from fedplat.models.checks import trial_batch
from fedplat.models.clone import copy_of
from fedplat.runner.folder import DATA_HASH
from fedplat.runner.privacy import PrivateRecords
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.record_filters import Records


def with_step_rule(
    experiment: Experiment, local: LocalTraining, examples: Samples, ends_with_run: bool
) -> LocalTraining:
    """As it is, unless the experiment has privacy for each record."""
    if not experiment.privacy.is_per_record:
        return local
    extras.require("privacy", "privacy", "dp_accounting")
    _check_layers(local, examples)
    return replace(local, step_rule=DpSgd(experiment.privacy, experiment.train, experiment.rounds, ends_with_run))


def check_smallest(local: LocalTraining) -> None:
    """Of the sites whose data is here. The smallest pays the most for a round."""
    if isinstance(local.step_rule, DpSgd) and len(sizes := local.data.sizes[local.data.sizes > 0]):
        local.step_rule.check(int(sizes.min()))


def _check_layers(local: LocalTraining, examples: Samples) -> None:
    """A buffer that training leaves alone says nothing of the records."""
    module, cpu = copy_of(local.module), torch.device("cpu")
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"privacy.unit: the model's layer {name} is a BatchNorm, which mixes the records of a batch and adds "
                "no noise to its statistics. Use GroupNorm or LayerNorm."
            )
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with seeding.seeded_module(0, "trial", 0, 0, cpu), torch.no_grad():
        local.evaluator.criterion.call(module, *trial_batch(examples))
    for name, buffer in module.named_buffers():
        if name in local.layout.buffer_names and not buffer.nan_to_num().equal(before[name].nan_to_num()):
            raise InputError(
                f"privacy.unit: training changes the model's buffer {name}, which would leave a site with no noise. "
                "Use a layer that keeps no statistics."
            )


@dataclass(frozen=True)
class SiteRecords(PrivateRecords):
    """Who trained, and on how many records, is no secret. A site sends 0 in place of its loss."""

    def round(self, record: RoundRecord, tasks: list[TaskRecord]) -> Records:
        return replace(record, train_loss=None), [replace(task, loss=None) for task in tasks]

    def final(self, record: RoundRecord) -> RoundRecord:
        return record

    def conclude(self, checkpoint: Path, status: Status) -> None:
        """The simulator's key goes, so a run that is extended draws a new one. The accounts stay."""
        if status is Status.DIVERGED:
            # Rounds after the checkpoint have been shown, and must not be run again with other noise.
            checkpoint.unlink(missing_ok=True)
        elif checkpoint.exists():
            whole = Checkpoint.load(checkpoint, torch.device("cpu"))
            whole.identity.pop(DATA_HASH, None)
            whole.clients.pop(SimulatedLedger.KEY, None)
            whole.save(checkpoint)
