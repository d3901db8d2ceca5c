"""The batches of some clients' steps as the module gets them: read, put together and augmented.

What is random in a batch follows from the seed, the round, the client and the step, so both engines see the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from fedplat.clients.engines.base import Batches, LocalTraining
from fedplat.core import seeding
from fedplat.core.trees import Batch
from fedplat.core.work import Work
from fedplat.data.federated import Samples


class Feed:
    def __init__(self, local: LocalTraining, work: Sequence[Work], pool: Samples, batches: Batches) -> None:
        self._local, self._work, self._pool, self._batches = local, work, pool, batches
        self._rows, self._augment = torch.from_numpy(batches.rows), local.augmentation

    @cached_property
    def _draws(self) -> NDArray[np.float64]:
        """A number for each place in each batch. Padding has that of the sample that it repeats."""
        counts, slots = self._batches.counts[:, :, None], np.arange(self._rows.shape[2])
        places = np.cumsum(counts, 0) - counts + np.where(slots < counts, slots, 0)
        clients = np.array([one.client for one in self._work])[:, None]
        return seeding.uniform(self._local.seed, "augment", self._work[0].stream, clients, places)

    def one(self, step: int, place: int) -> Batch:
        """Of the client at this place in the work."""
        local, work, count = self._local, self._work[place], self._batches.counts[step, place]
        if not local.runs_data_code:
            return self._moved(self._pool.take(self._rows[step, place, :count]), (step, place, slice(count)))
        with seeding.seeded_module(local.seed, f"data {step}", work.stream, work.client, local.device):
            batch = self._moved(self._pool.take(self._rows[step, place, :count]), (step, place, slice(count)))
            for function in self._augment.functions:
                batch = function(*batch)
        return batch

    def together(self, step: int, clients: int, width: int, take: Callable[[Samples, torch.Tensor], Batch]) -> Batch:
        """Of the first clients, each padded to `width`, in one go. It is for data that runs no code of the user's."""
        now = step, slice(clients), slice(width)
        return self._moved(take(self._pool, self._rows[now].flatten()), now)

    def _moved(self, batch: Batch, where: tuple[int | slice, ...]) -> Batch:
        return self._augment.geometry(*batch, self._draws[where].ravel()) if self._augment.geometry else batch
