"""Clients' data as a run has it in some round: with a share held out, and labels that conflict or have drifted.

All of it follows from the seed and a client's number, so a real client works out the same for its own samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.data.attacks import Attackers
from fedplat.data.federated import FederatedData, Samples
from fedplat.data.labels import Labels
from fedplat.data.preprocessing import Preprocessing

Shards = tuple[Samples, list[NDArray[np.int64]]]
#: The deviation of the logarithms of the weights by which a new mix draws from a client's classes.
_MIX_SPREAD = 3.0


@dataclass(frozen=True)
class View:
    whole: FederatedData
    sizes: NDArray[np.int64]
    labels: Labels
    seed: int
    round: int = 0
    attackers: Attackers | None = None

    @property
    def class_names(self) -> Sequence[str]:
        return self.whole.class_names

    @property
    def names(self) -> Sequence[str]:
        return self.whole.names

    @property
    def preprocessing(self) -> Preprocessing:
        return self.whole.preprocessing

    @property
    def test(self) -> Samples | None:
        return self.whole.test

    @property
    def is_lazy(self) -> bool:
        return self.whole.is_lazy

    def fingerprint(self) -> str:
        return self.whole.fingerprint()

    def to(self, device: torch.device) -> View:
        return replace(self, whole=self.whole.to(device))

    def shards(self, clients: Sequence[int]) -> Shards:
        pool, shards = self._part(clients, held_out=False)
        return self.attackers.poisoned(pool, shards, clients, self.round) if self.attackers else (pool, shards)

    def held_out(self, clients: Sequence[int]) -> Shards:
        return self._part(clients, held_out=True)

    def groups(self, clients: Sequence[int]) -> NDArray[np.int64]:
        moves = sum(hit for _, hit in self._changes(clients, "group"))
        groups: NDArray[np.int64] = (np.asarray(clients) % self.labels.groups + moves) % max(self.labels.groups, 2)
        return groups

    def _changes(self, clients: Sequence[int], change: str) -> list[tuple[int, NDArray[np.bool_]]]:
        """The number of each drift so far, and which of the clients it has affected."""
        return [
            (
                number,
                (seeding.uniform(self.seed, "drift", 0, clients, number) < drift.share)
                & (drift.clients is None or np.isin(clients, drift.clients)),
            )
            for number, drift in enumerate(self.labels.drift)
            if drift.change == change and drift.round <= self.round
        ]

    def _part(self, clients: Sequence[int], held_out: bool) -> Shards:
        pool, shards = self.whole.shards(clients)
        for place, (client, rows) in enumerate(zip(clients, shards, strict=True)):
            if (size := self.sizes[client]) < len(rows):
                rows = rows[_order(len(rows), self.seed, client)]
            shards[place] = rows[size:] if held_out else rows[:size]
        if self.labels == Labels():
            return pool, shards
        classes, labels = len(self.class_names), pool.labels.cpu().numpy()
        if (shifts := self.groups(clients) * (classes // max(self.labels.groups, 2))).any():
            rows, renamed = np.concatenate(shards), labels.copy()
            renamed[rows] = (labels[rows] + np.repeat(shifts, list(map(len, shards)))) % classes
            pool = pool.relabelled(torch.from_numpy(renamed).to(pool.labels.device))
        mixes = {int(place): number for number, hit in self._changes(clients, "mix") for place in np.flatnonzero(hit)}
        for place, number in mixes.items():
            if len(rows := shards[place]):
                rng = seeding.generator(self.seed, "mix", number, clients[place])
                weights = np.exp(_MIX_SPREAD * rng.standard_normal(classes))[labels[rows]]
                shards[place] = rng.choice(rows, len(rows), p=weights / weights.sum())
        return pool, shards


def _order(size: int, seed: int, client: int) -> NDArray[np.int64]:
    return seeding.generator(seed, "holdout", client=client).permutation(size)


def _training_sizes(sizes: NDArray[np.int64], holdout: float) -> NDArray[np.int64]:
    """A client with two samples or more holds out at least one, and trains on at least one."""
    held = np.minimum((sizes * holdout).astype(np.int64).clip(min=int(holdout > 0)), (sizes - 1).clip(min=0))
    return np.asarray(sizes - held)


def training_rows(size: int, holdout: float, seed: int, client: int) -> NDArray[np.int64]:
    """Which of its own samples a client trains on."""
    return _order(size, seed, client)[: _training_sizes(np.array([size]), holdout)[0]] if holdout else np.arange(size)


def viewed(
    data: FederatedData, holdout: float, labels: Labels, seed: int, attackers: Attackers | None = None
) -> FederatedData:
    if not holdout and labels == Labels() and attackers is None:
        return data
    if labels != Labels() and not data.preprocessing.has_class_numbers:
        raise InputError(f"labels: conflicts and drift are between classes, and {data.preprocessing.lack}.")
    if labels.groups > max(len(data.class_names), 1):
        raise InputError(f"labels.groups: found {labels.groups:,}, but there are only {len(data.class_names)} classes.")
    return View(data, _training_sizes(data.sizes, holdout), labels, seed, attackers=attackers)


def all_held_out(data: FederatedData, labels: Labels, seed: int) -> View:
    """For scoring a finished model on every sample."""
    whole = data.whole if isinstance(data, View) else data
    return View(whole, np.zeros_like(whole.sizes), labels, seed)


def in_round(data: FederatedData, round: int) -> FederatedData:
    return replace(data, round=round) if isinstance(data, View) else data


@dataclass(frozen=True)
class Merged(View):
    """Client 0 trains on everyone's training samples. Each client keeps its own held-out ones."""

    def shards(self, clients: Sequence[int]) -> Shards:
        pool, shards = super().shards(np.flatnonzero(self.sizes).tolist())
        return pool, [np.concatenate(shards) for _ in clients]
