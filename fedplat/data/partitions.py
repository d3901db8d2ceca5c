"""Ways to divide a pool among clients. Each names an owner for every sample, so none is lost or shared."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedplat.core.errors import InputError
from fedplat.core.settings import Part, Slot

Ints = NDArray[np.int64]
_MOST_DRAWS = 200


class Partition(Part):
    """Divides samples among clients."""

    @abstractmethod
    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        """For each sample, the client that owns it."""


def _deal(count: int, shares: NDArray[np.float64], rng: np.random.Generator) -> Ints:
    """Owners for `count` samples, in random order. Each client gets its share, rounded up or down without bias."""
    edges = np.cumsum(shares)
    points = (np.arange(count) + rng.random()) * (edges[-1] / max(count, 1))
    return rng.permutation(np.searchsorted(edges[:-1], points, side="right"))


class Iid(Partition):
    """Equal shares, drawn at random."""

    kind: str = "iid"

    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        return rng.permutation(np.arange(len(labels)) % clients)


class Dirichlet(Partition):
    """Each class is divided among the clients by one Dirichlet draw. Clients left empty are never selected.

    NIID-Bench's split is `capped = true` with `min_samples = 10`.
    """

    kind: str = "dirichlet"
    alpha: float = Field(0.5, ge=1e-9, le=1e9, description="smaller gives more skew")
    capped: bool = Field(False, description="a client that has reached the mean size gets none of the later classes")
    min_samples: int = Field(0, ge=0, description="draw again until every client has this many")

    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        for _ in range(_MOST_DRAWS if clients * self.min_samples <= len(labels) else 0):
            owners, held = np.empty(len(labels), np.int64), np.zeros(clients, np.int64)
            for rows in classes:
                takers = np.flatnonzero(held * clients < len(labels)) if self.capped else np.arange(clients)
                owners[rows] = takers[_deal(len(rows), rng.dirichlet(np.full(len(takers), self.alpha)), rng)]
                held += np.bincount(owners[rows], minlength=clients)
            if held.min() >= self.min_samples:
                return owners
        raise InputError(
            f"data.partition.min_samples: no draw gave each of {clients:,} clients {self.min_samples:,} of the "
            f"{len(labels):,} samples. Lower it or data.clients, or raise alpha."
        )


class Labels(Partition):
    """Every client holds the same number of classes. A class is divided equally among its holders."""

    kind: str = "labels"
    per_client: int = Field(2, ge=1, description="classes that each client holds")

    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        classes, counts = np.unique(labels, return_counts=True)
        fewest = -(-len(classes) // clients)
        if not fewest <= self.per_client <= len(classes):
            raise InputError(
                f"data.partition.per_client: found {self.per_client}, but {clients} clients cover "
                f"{len(classes)} classes only with {fewest} to {len(classes)} each."
            )
        holders: list[list[int]] = [[] for _ in classes]
        held = np.zeros(len(classes))
        for client in rng.permutation(clients).tolist():
            # Classes with no holder come first. Then large classes get more holders, with enough chance
            # in the order that the same classes do not always go together.
            need = np.where(held == 0, -1 - rng.random(len(classes)), (held + rng.random(len(classes))) / counts)
            chosen = np.argsort(np.where(held < counts, need, np.inf))[: self.per_client]
            held[chosen] += 1
            for index in chosen:
                holders[index].append(client)
        if (held > counts).any():
            raise InputError(
                f"data.partition.per_client: {len(labels):,} samples cannot give {clients:,} clients "
                f"{self.per_client} classes each. Lower it or data.clients."
            )
        owners = np.empty(len(labels), np.int64)
        for label, count, group in zip(classes, counts, holders, strict=True):
            owners[labels == label] = rng.permutation(np.resize(group, count))
        return owners


class Skewed(Partition):
    """Labels are drawn at random, and sizes are log-normal. Every client has at least one sample."""

    kind: str = "skewed"
    sigma: float = Field(1.0, ge=0, le=20, description="deviation of the logarithm of a client's size")

    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        rest = _deal(len(labels) - clients, rng.lognormal(0, self.sigma, clients), rng)
        return rng.permutation(np.concatenate([np.arange(clients), rest]))


PARTITIONS: Slot[Partition] = Slot("data.partition", Iid, Dirichlet, Labels, Skewed, base=Partition)
