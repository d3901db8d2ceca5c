"""What both engines share: the description of local training, and the order of samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedplat.clients.algorithms.base import Algorithm, Phase, Start
from fedplat.clients.state.ledger import Ledger
from fedplat.core import seeding
from fedplat.core.updates import Updates
from fedplat.core.weights import Layout, Weights
from fedplat.core.work import Training, Work
from fedplat.data.augment import Augmentation
from fedplat.data.federated import FederatedData, Samples
from fedplat.data.views import in_round
from fedplat.models.cost import LengthCost
from fedplat.models.evaluation import Evaluator
from fedplat.models.losses import Criterion

#: It is given each step's batch size, and passes on those of the steps to take.
Pacing = Callable[[list[int]], Iterator[int]]


class StepRule(Protocol):
    """Takes the place of shuffled batches and their gradients, and has a say in how many steps a client may take.

    The algorithm and the optimiser get its gradients as they would any others. No loss is reported.
    """

    def gradients(
        self,
        local: LocalTraining,
        work: Work,
        module: nn.Module,
        parameters: Mapping[str, Tensor],
        criterion: Criterion,
        pace: Pacing,
    ) -> Iterator[dict[str, Tensor]]:
        """For each step, by parameter."""

    def objection(self, work: Work, ledger: Ledger) -> str | None:
        """Why the client declines the work; None if it does not."""

    def admitted(self, work: Work, ledger: Ledger) -> Work:
        """As the engine is to get it. It raises any objection."""

    def charge(self, work: Work, ledger: Ledger) -> float:
        """Enter work that was done, and give the client's epsilon."""


@dataclass(frozen=True, eq=False)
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
    #: For each of `phases`, what a step costs against one that trains every layer.
    phase_costs: tuple[float, ...] = (1.0,)
    augmentation: Augmentation = field(default_factory=Augmentation)
    #: None unless a sample's FLOPs depend on its size.
    length_cost: LengthCost | None = None
    #: None for ordinary steps.
    step_rule: StepRule | None = None

    @cached_property
    def runs_data_code(self) -> bool:
        """Whether a batch comes through the user's code, which may draw from the global generators."""
        return bool(self.augmentation.functions) or self.data.is_lazy

    @property
    def is_personal(self) -> bool:
        """Whether clients have models of their own."""
        return bool(self.layout.local) or self.algorithm.has_personal_model

    @property
    def keeps_own(self) -> bool:
        """Whether a task trains anything that is a client's own."""
        return bool(self.layout.local) or len(self.phases) > 1

    @property
    def phases(self) -> list[Phase]:
        *earlier, last = self.algorithm.phases()
        return [*self.runnable(earlier), last]

    @property
    def effort(self) -> float:
        """What all the phases cost for each planned step, in steps that train every layer."""
        return sum(phase.work * cost for phase, cost in zip(self.phases, self.phase_costs, strict=False))

    def runnable(self, phases: Sequence[Phase]) -> list[Phase]:
        """Without those that have nothing to train."""
        return [phase for phase in phases if phase.trains != "local" or self.layout.local]

    def frozen_in(self, phase: Phase) -> frozenset[str]:
        """The trainable parameters that it leaves as they are."""
        if phase.trains == "shared":
            return frozenset(name for name, _ in self.module.named_parameters() if name in self.layout.local)
        return frozenset(self.layout.shapes if phase.trains == "local" else ())

    def all_shared(self) -> LocalTraining:
        """With no local layers, for a trial that must see what becomes of every layer."""
        return replace(self, layout=Layout.of(self.module)) if self.layout.local else self

    def shards(self, work: Sequence[Work]) -> tuple[Samples, list[NDArray[np.int64]]]:
        return in_round(self.data, work[0].round).shards([one.client for one in work])

    def flop_shares(self, work: Sequence[Work]) -> list[float]:
        """For each task, the FLOPs of its real batches over those of as many of the largest samples."""
        # A rule's batches are secret, and must not show on the clock.
        pool, shards = self.shards(work) if self.length_cost and not self.step_rule else (None, [])
        if self.length_cost is None or pool is None or pool.lengths is None:
            return [1.0] * len(work)
        batches = draw_batches(self.seed, work, shards)
        shares: list[float] = self.length_cost.mean(pool.lengths[batches.rows], batches.counts).tolist()
        return shares


#: Gives what a client begins its task with; None if the algorithm has no use for it.
Starts = Callable[[int], Start | None]


def no_starts(client: int) -> None:
    return None


@dataclass(frozen=True)
class OwnValues:
    """What sets a phase apart where clients have tensors of their own. They come back, trained, as `Updates.own`.

    A client whose own parameters are then not finite has a loss of NaN.
    """

    #: For each client, the parameters and buffers that it starts from in place of the model's. All have the same names.
    of: Mapping[int, Mapping[str, Tensor]]
    #: The parameters that do not train.
    frozen: frozenset[str] = frozenset()
    #: For a phase that makes no update, what takes the place of the run's algorithm. Its deltas are then empty.
    algorithm: Algorithm | None = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(next(iter(self.of.values()), ()))


class Engine(Protocol):
    def train(
        self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts, own: OwnValues | None = None
    ) -> Iterator[Updates]:
        """Train one round's clients from `weights`. The chunks may come in any order."""


@dataclass(frozen=True)
class Batches:
    """The pool rows of every step. Past `counts[step, client]`, a batch is padded with its first sample."""

    rows: NDArray[np.int64]  # (steps, clients, widest batch or 2)
    counts: NDArray[np.int64]  # (steps, clients); 0 once a client has finished


def _stable_order(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The sort that may swap equal keys is several times as fast, and such keys are rare."""
    ordered = keys[order := keys.argsort()]
    return keys.argsort(kind="stable") if (ordered[1:] == ordered[:-1]).any() else order


def draw_batches(seed: int, work: Sequence[Work], shards: Sequence[NDArray[np.int64]]) -> Batches:
    """Shuffle each client's samples afresh for each epoch. A client's order does not depend on the others.

    All of `work` is of one round.
    """
    clients, sizes, batch, steps = np.array([(w.client, w.samples, w.batch_size, w.steps) for w in work]).T
    per_epoch = -(-sizes // batch)
    # Lay every epoch of every client end to end, and sort each by random keys.
    epochs = -(-steps // per_epoch)
    lengths = epochs * sizes
    starts = np.cumsum(lengths) - lengths
    streams = seeding.keys(seed, "shuffle", work[0].stream, clients).repeat(lengths)
    keys = seeding.uniform_from(streams, np.arange(len(streams)) - starts.repeat(lengths))
    runs = (np.arange(epochs.sum()) << 36).repeat(sizes.repeat(epochs))
    in_order = np.concatenate(
        [shard for shard, count in zip(shards, epochs.tolist(), strict=True) for _ in range(count)]
    )
    shuffled = in_order[_stable_order(runs + (keys * 2**36).astype(np.int64))]

    step = np.arange(steps.max())[:, None]
    epoch, first = np.divmod(np.minimum(step, steps - 1), per_epoch)
    first *= batch
    counts = np.where(step < steps, np.minimum(batch, sizes - first), 0)
    slot = np.arange(max(counts.max(), 2))
    places = (starts + epoch * sizes + first)[:, :, None] + np.where(slot < counts[:, :, None], slot, 0)
    return Batches(shuffled[places], counts)
