"""Takes clients through the phases of a task, and through those that make each one's own model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fedplat.clients.algorithms.base import Phase
from fedplat.clients.algorithms.fedprox import Proximal
from fedplat.clients.engines.base import Engine, LocalTraining, OwnValues, Starts, no_starts
from fedplat.clients.personal.state import Own
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import Work, steps_for
from fedplat.pipeline.base import State

#: The most that clients' own tensors take together between two phases.
_GROUP_BYTES = 128e6
#: A phase that is not sent draws its random numbers as an inner round does, beyond any that an edge has.
_PHASE_STREAMS = 2**20
#: Gives the state that a client has kept.
Kept = Callable[[int], State]


class PersonalTraining:
    def __init__(self, local: LocalTraining, engine: Engine) -> None:
        self._local, self._engine, layout = local, engine, local.layout
        built = dict[str, Tensor]((*local.module.named_parameters(), *local.module.named_buffers()))
        self._first = {name: built[name].detach().cpu().clone() for name in layout.local}
        size = sum(tensor.nbytes for tensor in self._first.values())
        size += (size + 4 * layout.size) * local.algorithm.has_personal_model
        self._most_clients = max(1, int(_GROUP_BYTES / max(size, 1)))

    def train(
        self, work: Sequence[Work], model: Weights, kept: Kept, starts: Starts = no_starts
    ) -> Iterator[tuple[Updates, list[Own]]]:
        """Each chunk of updates, with what its clients would then have of their own."""
        *earlier, last = self._local.phases
        for group in self._groups(work):
            own = {one.client: Own.of(kept(one.client)) for one in group}
            diverged = self._unsent(earlier, group, model, own)
            for updates in self._phase(last, group, model, own, starts):
                ends = [own.pop(one.client) for one in updates.work]
                # The server then refuses the update, so the client keeps what it had.
                if rows := [row for row, one in enumerate(updates.work) if one.client in diverged]:
                    updates.losses[rows] = math.nan
                yield updates, ends

    def models(self, work: Sequence[Work], model: Weights, kept: Kept) -> Iterator[tuple[int, Mapping[str, Tensor]]]:
        """Each client, with the tensors in which its own model differs from `model`. No state changes.

        `work` is a task of the base length for each. One that has never trained first fits its local layers so.
        """
        fitting = self._local.runnable([Phase("local")])
        for group in self._groups(work):
            own = {one.client: Own.of(kept(one.client)) for one in group}
            able = [one for one in group if one.steps]
            self._unsent(fitting, [one for one in able if not own[one.client].local], model, own)
            self._unsent(self._local.runnable(self._local.algorithm.adaptation()), able, model, own)
            for client, end in own.items():
                yield client, end.personal or end.local or self._first

    def _groups(self, work: Sequence[Work]) -> Iterator[Sequence[Work]]:
        size = -(-len(work) // -(-len(work) // self._most_clients)) if work else 1
        return (work[first : first + size] for first in range(0, len(work), size))

    def _unsent(self, phases: Sequence[Phase], work: Sequence[Work], model: Weights, own: dict[int, Own]) -> set[int]:
        """Gives the clients that diverged."""
        diverged = set[int]()
        for number, phase in enumerate(phases if work else (), 1):
            others = [replace(one, inner=one.inner + number * _PHASE_STREAMS) for one in work]
            for updates in self._phase(phase, others, model, own):
                diverged.update(
                    itertools.compress((one.client for one in updates.work), updates.losses.isnan().tolist())
                )
        return diverged

    def _phase(
        self, phase: Phase, work: Sequence[Work], model: Weights, own: dict[int, Own], starts: Starts = no_starts
    ) -> Iterator[Updates]:
        """It puts what it trains into `own`."""
        layout, is_personal = self._local.layout, phase.trains == "personal"
        shared = layout.views(model.vector) | {name: model.buffers[name] for name in layout.buffer_names}
        values = {one.client: own[one.client].local or self._first for one in work}
        if is_personal:
            values = {client: own[client].personal or shared | local for client, local in values.items()}
        algorithm = None if phase.is_sent else Proximal(mu=phase.pull)
        if (phase.work, phase.lr_factor) != (1, 1):
            work = [
                replace(one, steps=steps_for(phase.work, one.steps, 1), lr=one.lr * phase.lr_factor) for one in work
            ]
        given = OwnValues(values, self._local.frozen_in(phase), algorithm)
        for updates in self._engine.train(work, model, starts, given if layout.local or is_personal else None):
            for one, trained in zip(updates.work, updates.own, strict=False):
                setattr(own[one.client], "personal" if is_personal else "local", trained)
            yield updates
