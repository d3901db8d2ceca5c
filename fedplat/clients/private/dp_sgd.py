"""DP-SGD (Abadi et al., 2016), as a `StepRule`.

Each record joins a step's batch by its own secret coin. The step's gradient is

    (sum of the records' gradients, each scaled down to a norm of at most clip  +  N(0, (noise * clip)^2)) / B,

where B is the batch's expected size. An empty batch is a step like any other, of noise alone.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedplat.clients.engines.base import LocalTraining, Pacing
from fedplat.clients.private.accountant import Accountant
from fedplat.clients.private.gradients import ClippedGradients
from fedplat.core import seeding
from fedplat.core.secret_draws import SecretDraws
from fedplat.core.trees import Batch
from fedplat.core.work import Work
from fedplat.data.federated import Samples
from fedplat.models.losses import Criterion

#: The most values of records' gradients that are held at once.
_MOST_VALUES = 2**25


@dataclass(frozen=True)
class DpSgd(Accountant):
    def gradients(
        self,
        local: LocalTraining,
        work: Work,
        module: nn.Module,
        parameters: Mapping[str, Tensor],
        criterion: Criterion,
        pace: Pacing,
    ) -> Iterator[dict[str, Tensor]]:
        pool, (rows,) = local.shards([work])
        # Only a trial comes without a secret.
        draws, (chance, noise, _) = SecretDraws(work.secret or secrets.token_bytes(32)), self.of_task(work.samples)
        clipped = ClippedGradients(module, parameters, criterion, self.privacy.clip, local.smallest_batch)
        expected, deviation = min(self.train.batch_size, work.samples), noise * self.privacy.clip
        # The task's batch is what fits in memory. A Poisson batch is often a little larger than expected.
        fitting = work.batch_size if work.batch_size < expected else 2 * expected
        most = max(min(fitting, _MOST_VALUES // local.layout.size), 1)
        for _ in pace([expected] * work.steps):
            # With dropout masks from the public seed, one more record would knowably shift those of all the others.
            with seeding.seeded_module(draws.seed(), "step", 0, 0, local.device):
                total = clipped.sum(_pieces(local, pool, draws.poisson(rows, chance), most, draws))
            yield {
                name: (own + (draws.normal(own.shape) * deviation).to(own)) / expected for name, own in total.items()
            }


def _pieces(
    local: LocalTraining, pool: Samples, rows: NDArray[np.int64], most: int, draws: SecretDraws
) -> Iterator[tuple[Batch, int]]:
    """The user's code gets one record at a time, since it may pad a record to fit the others, or mix them."""
    most, augment = 1 if local.runs_data_code else most, local.augmentation
    for start in range(0, len(rows), most):
        batch = pool.take(torch.from_numpy(own := rows[start : start + most]))
        if augment.geometry:
            batch = augment.geometry(*batch, draws.uniform(len(own)))
        for function in augment.functions:
            batch = function(*batch)
        yield batch, len(own)
