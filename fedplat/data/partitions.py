"""Ways to divide a pool among clients. Each names one owner for a sample, so none is shared."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.core.settings import Part, Slot

Ints = NDArray[np.int64]
#: Gives one named column of the samples, or all their values.
Features = Callable[[str | None], NDArray[Any]]
_MOST_DRAWS = 200
_ROWS_AT_ONCE = 1000
log = logging.getLogger("fedplat")


class Partition(Part):
    """Divides samples among clients."""

    @abstractmethod
    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        """For each sample, the client that owns it."""

    def _owners_given(self, labels: Ints, features: Features, clients: int, rng: np.random.Generator) -> Ints:
        return self.owners(labels, clients, rng)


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


class FeatureShift(Partition):
    """Even labels, and inputs that differ: each class is sorted by a feature, and cut in equal parts."""

    kind: str = "features"
    column: str | None = Field(None, description="a table's column; none: the inputs' first principal component")
    strength: float = Field(1.0, ge=0, le=1, description="share of the samples that are sorted; the rest are random")

    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        raise InputError("data.partition: features needs the inputs as well as the labels.")

    def _owners_given(self, labels: Ints, features: Features, clients: int, rng: np.random.Generator) -> Ints:
        scores, owners = _leading_component(features(self.column), rng), np.empty(len(labels), np.int64)
        for label in np.unique(labels):
            rows = rng.permutation(np.flatnonzero(labels == label))
            rows = rows[np.argsort(scores[rows], kind="stable")]
            owners[rows] = (np.arange(len(rows)) + rng.random()) * clients // len(rows)
            mixed = rows[rng.random(len(rows)) >= self.strength]
            owners[mixed] = rng.permutation(owners[mixed])
        return owners


def _leading_component(values: NDArray[Any], rng: np.random.Generator) -> NDArray[np.float64]:
    """Each sample's place along it, found by power iteration on some of them.

    An exact PCA would give samples to other clients, and a stored run resumes only on the partition that it began with.
    """
    values = values.reshape(len(values), -1)
    some = values[np.sort(rng.permutation(len(values))[:_ROWS_AT_ONCE])].astype(float)
    some, direction = np.nan_to_num(some - some.mean(0)), np.ones(values.shape[1])
    for _ in range(30 * (len(direction) > 1)):
        direction = some.T @ (some @ direction) + 1e-9 * rng.random(len(direction))
        direction /= np.linalg.norm(direction)
    blocks = (values[first : first + _ROWS_AT_ONCE] for first in range(0, len(values), _ROWS_AT_ONCE))
    # Rounded, so that another machine's last bits do not give a sample to another client.
    return np.concatenate([(block @ direction).astype(np.float32) for block in blocks]).astype(float)


class FlwrDatasets(Partition):
    """A partitioner of flwr-datasets. The other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    kind: str = "flwr-datasets"
    partitioner: str = Field("IidPartitioner", description="the name of its class")

    def owners(self, labels: Ints, clients: int, rng: np.random.Generator) -> Ints:
        from fedplat.data import hugging_face

        return hugging_face.owners(self.partitioner, self.model_extra or {}, labels, clients, int(rng.integers(2**31)))


PARTITIONS: Slot[Partition] = Slot(
    "data.partition", Iid, Dirichlet, Labels, Skewed, FeatureShift, FlwrDatasets, base=Partition
)


def divide(partition: Partition, labels: NDArray[Any], features: Features, clients: int, seed: int, name: str) -> Ints:
    """Each sample's owner, or -1. A label that is a number counts as its decile, and rows of tokens as one class."""
    if clients > len(labels):
        raise InputError(
            f"data.clients: found {clients:,}, but {name} has only {len(labels):,} training "
            f"samples. Use at most {len(labels):,} clients, or data.kind = 'synthetic'."
        )
    if labels.dtype.kind == "f":
        first = labels.reshape(len(labels), -1)[:, 0]
        labels = np.searchsorted(np.quantile(first, np.arange(1, 10) / 10), first)
    classes = labels if labels.ndim == 1 else np.zeros(len(labels), np.int64)
    owners = np.asarray(partition._owners_given(classes, features, clients, seeding.generator(seed, "partition")))
    if (
        owners.shape != classes.shape
        or not np.isin(owners, np.arange(-isinstance(partition, FlwrDatasets), clients)).all()
    ):
        raise InputError(
            f"data.partition: {partition.kind} should give each of the {len(labels):,} samples "
            f"an owner from 0 to {clients - 1}."
        )
    if unowned := int((owners < 0).sum()):
        log.warning("The partitioner gives %s samples to nobody.", f"{unowned:,}")
    return owners.astype(np.int64)
