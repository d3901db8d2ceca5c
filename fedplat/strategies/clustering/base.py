"""Clusterings decide the tiers and groups that clients train in."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, field_validator

from fedplat.core.settings import Part, Slot, bad_key


class Clustering(Part):
    @property
    def label_noise(self) -> float | None:
        """The noise on the label counts that clients report; None if they report none."""
        return None


class NoClustering(Clustering):
    """Every client talks to the one server, and there is one model."""

    kind: str = "none"


class Tiers(Clustering):
    """Each cluster trains from the global model on its own, and the root averages the clusters' models by samples."""

    clusters: int = Field(4, ge=1, le=10**6, description="clusters; a smaller cohort has one for each client")
    rounds: int = Field(3, ge=1, le=10**4, description="inner rounds of a cluster in one round")
    in_sequence: bool = Field(False, description="members train one after another, each from the last one's model")


class Balanced(Tiers):
    """After CCFed: each round's cohort is split so that every cluster's labels resemble the cohort's."""

    kind: str = "balanced"
    noise: float = Field(
        0.0, ge=0, le=1e9, description="scale of the Laplace noise that clients add to each label count"
    )

    @property
    def label_noise(self) -> float:
        return self.noise


class Random(Tiers):
    """The control for balanced: each round's cohort is split at random."""

    kind: str = "random"


class Edges(Tiers):
    """A fixed tree: the clients, in order of their numbers, are divided evenly among the edges."""

    kind: str = "edges"
    clusters: int = Field(2, ge=1, le=10**6, description="edges")

    def edge_of(self, client: int, clients: int) -> int:
        return client * min(self.clusters, clients) // clients


class Similar(Clustering):
    """After FL+HC: after some joint rounds, clients with similar updates get a model of their own."""

    kind: str = "similar"
    warmup: int = Field(5, ge=0, description="joint rounds before the one whose updates are clustered")
    census: int = Field(5000, ge=1, le=20_000, description="most clients that train in that round")
    clusters: int | None = Field(None, ge=1, le=1000, description="none: cut the dendrogram at its widest gap")
    max_clusters: int = Field(12, ge=1, le=1000, description="the most that such a cut makes")
    min_gap: float = Field(
        1.5, ge=1, description="with no merge this many times as high as the next, there is one cluster"
    )
    drift_factor: float | None = Field(1.5, gt=1, description="a client whose loss rises this much is assigned anew")
    known: list[Annotated[list[int], Field(min_length=1)]] | None = Field(
        None, min_length=1, description="each cluster's clients, if you know them; any others join the first"
    )

    @field_validator("known")
    @classmethod
    def _once_each(cls, known: list[list[int]] | None) -> list[list[int]] | None:
        clients = [client for members in known or () for client in members]
        if len(set(clients)) < len(clients):
            raise bad_key("", "it names a client twice.")
        return known


CLUSTERINGS: Slot[Clustering] = Slot("strategy.clustering", NoClustering, Balanced, Random, Edges, Similar)
