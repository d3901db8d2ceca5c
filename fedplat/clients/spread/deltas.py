"""Deltas that stay with the workers that made them. Each question about them goes to all of those at once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.spread.links import Parcel, WorkerLost
from fedplat.clients.spread.messages import RawTensor
from fedplat.clients.spread.team import Member, Team
from fedplat.core.updates import Measurable


@dataclass(frozen=True)
class Holding:
    """The updates of one job. Its worker may drop them once nothing refers to this."""

    member: Member
    job: int
    #: In the order of the worker's rows.
    clients: list[int]

    def __post_init__(self) -> None:
        weakref.finalize(self, self.member.released.append, self.job)


@dataclass
class RemoteDeltas(Measurable):
    team: Team
    holdings: list[Holding]
    #: Trains these clients once more, from the same model and the same state.
    train_again: Callable[[list[int]], list[Holding]]
    #: Each client's row.
    row_of: dict[int, int]
    are_finite: Tensor
    has_cheap_norms: bool
    #: A delta has the shape, the type and the device of this.
    like: Tensor

    def finite(self) -> Tensor:
        return self.are_finite

    def weighted_sum(self, weights: Tensor) -> Tensor:
        listed, total = weights.tolist(), torch.zeros_like(self.like)
        for _, partial in self._ask("weighted_sum", lambda rows: ([listed[row] for row in rows],)):
            total += partial.view().to(total.device)
        return total

    def dense(self) -> Tensor:
        deltas = self.like.new_empty(len(self.row_of), len(self.like))
        for rows, own in self._ask("deltas", lambda rows: ()):
            deltas[rows] = own.view().to(deltas)
        return deltas

    @property
    def are_norms_cheap(self) -> bool:
        return self.has_cheap_norms

    def norms(self, rows: Sequence[int], factors: Tensor | None) -> Tensor | None:
        wanted, scales = set(rows), None if factors is None else Parcel(RawTensor.of(factors))

        def arguments(held: list[int]) -> tuple[Any, ...] | None:
            places = [place for place, row in enumerate(held) if row in wanted]
            return (places, scales) if places else None

        found: dict[int, float] = {}
        for held, norms in self._ask("norms", arguments):
            if norms is None:
                return None
            found.update(zip((row for row in held if row in wanted), norms, strict=True))
        return self.like.new_tensor([found[row] for row in rows])

    def _ask(
        self, method: str, arguments: Callable[[list[int]], tuple[Any, ...] | None]
    ) -> Iterator[tuple[list[int], Any]]:
        """The rows of each holding, with its worker's answer. `arguments` gives None for rows that are of no use."""
        unasked = list(self.holdings)
        while unasked:
            asked, lost = [], list[Holding]()
            for holding in unasked:
                rows = [self.row_of[client] for client in holding.clients]
                if (given := arguments(rows)) is not None:
                    asked.append((holding, rows, holding.member.link.ask(method, holding.job, *given)))
            for holding, rows, answer in asked:
                try:
                    value = self.team.receive(answer)
                except WorkerLost as cause:
                    self.team.lose(holding.member, cause)
                    lost.append(holding)
                else:
                    yield rows, value
            unasked = self.train_again([client for holding in lost for client in holding.clients]) if lost else []
            self.holdings = [holding for holding in self.holdings if holding not in lost] + unasked
