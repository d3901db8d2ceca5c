"""What both engines share: the description of local training, and the order of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedplat.clients.algorithms.base import Algorithm, Start
from fedplat.core import seeding
from fedplat.core.updates import Updates
from fedplat.core.weights import Layout, Weights
from fedplat.core.work import Training, Work, steps_per_epoch
from fedplat.data.federated import FederatedData, Samples
from fedplat.data.views import in_round
from fedplat.models.evaluation import Evaluator


@dataclass(frozen=True)
class LocalTraining:
    """Everything about clients' training that stays the same for a whole run."""

    module: nn.Module
    layout: Layout
    data: FederatedData
    settings: Training
    algorithm: Algorithm
    seed: int
    device: torch.device
    #: 2 if a lone sample must be given to the module twice.
    smallest_batch: int = 1
    evaluator: Evaluator = field(default_factory=Evaluator)

    def shards(self, work: Sequence[Work]) -> tuple[Samples, list[NDArray[np.int64]]]:
        return in_round(self.data, work[0].round).shards([one.client for one in work])


#: Gives what a client begins its task with; None if the algorithm has no use for it.
Starts = Callable[[int], Start | None]


def no_starts(client: int) -> None:
    return None


class Engine(Protocol):
    def train(self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts) -> Iterator[Updates]:
        """Train one round's clients from `weights`. The chunks may come in any order."""


@dataclass(frozen=True)
class Batches:
    """The pool rows of every step. Past `counts[step, client]`, a batch is padded with its first sample."""

    rows: NDArray[np.int64]  # (steps, clients, widest batch or 2)
    counts: NDArray[np.int64]  # (steps, clients); 0 once a client has finished


def draw_batches(seed: int, work: Sequence[Work], shards: Sequence[NDArray[np.int64]]) -> Batches:
    """Shuffle each client's samples afresh for each epoch. A client's order does not depend on the others.

    All of `work` is of one round.
    """
    clients, sizes, batch, steps = np.array([(w.client, w.samples, w.batch_size, w.steps) for w in work]).T
    per_epoch = np.array([steps_per_epoch(w.samples, w.batch_size) for w in work])
    # Lay every epoch of every client end to end, and sort each by random keys.
    epochs = -(-steps // per_epoch)
    lengths = epochs * sizes
    starts = np.cumsum(lengths) - lengths
    owner = np.repeat(np.arange(len(work)), lengths)
    draw = np.arange(len(owner)) - starts[owner]
    epoch, sample = np.divmod(draw, sizes[owner])
    keys = seeding.uniform(seed, "shuffle", work[0].stream, clients[owner], draw)
    run = (np.cumsum(epochs) - epochs)[owner] + epoch
    order = np.argsort((run << 36) + (keys * 2**36).astype(np.int64), kind="stable")
    shuffled = np.concatenate(shards)[((np.cumsum(sizes) - sizes)[owner] + sample)[order]]

    step = np.arange(steps.max())[:, None]
    epoch, first = np.divmod(np.minimum(step, steps - 1), per_epoch)
    first *= batch
    counts = np.where(step < steps, np.minimum(batch, sizes - first), 0)
    slot = np.arange(max(counts.max(), 2))
    places = (starts + epoch * sizes + first)[:, :, None] + np.where(slot < counts[:, :, None], slot, 0)
    return Batches(shuffled[places], counts)
