"""The settings of a fleet's edges: their capacities, what befalls them, and the clients' links to them."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from fedplat.core.settings import Settings, bad_key


class Period(Settings):
    """Some rounds of a run."""

    round: int = Field(1, ge=1, description="the first round affected")
    until: int | None = Field(None, ge=1, description="the last round affected; none: it lasts")

    def covers(self, round: int) -> bool:
        return self.round <= round <= (self.until or round)

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.until is not None and self.until < self.round:
            raise bad_key("until", f"found {self.until}, but it begins in round {self.round}.")
        return self


class EdgeSlowdown(Period):
    """For some rounds, an edge's capacity is lower, or some clients' links to it are slower."""

    factor: float = Field(2.0, ge=1e-6, le=1e6, description="the rate is divided by this")
    links: float | None = Field(
        None, ge=0, le=1, description="chance that a client's link to the edge slows down; none: its capacity does"
    )


class Edge(Settings):
    """An edge server. The edges stand on a ring, in the order of their numbers."""

    mbps: float = Field(1000.0, ge=1e-6, description="its capacity each way, which its clients share evenly")
    share: float = Field(1.0, gt=0, le=1e12, description="its weight among the edges, as clients' nearest one")
    slowdowns: list[EdgeSlowdown] = Field([], description="changes of its capacity or its links during the run")
    failures: list[Period] = Field([], description="rounds in which it is down")

    def is_down(self, round: int) -> bool:
        return any(failure.covers(round) for failure in self.failures)


class EdgeLinks(Settings):
    """How a client's link to each of fleet.edges differs from its device's link."""

    reach: int | None = Field(None, ge=1, description="a client reaches this many of its nearest edges; none: all")
    hop_ms: float = Field(
        0.0, ge=0, le=1e9, description="added delay of a message, one way, for the distance between two neighbours"
    )
    spread: float = Field(0.0, ge=0, le=5, description="deviation of ln(link rate), drawn once for each link")
