"""A site is the process that holds one client's data. What belongs to it is kept apart from what belongs to a job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fedplat.core.errors import MessageError
from fedplat.deployment.job import JobSpec, ModelSignature
from fedplat.simulation.fleet import Fleet

if TYPE_CHECKING:
    from fedplat.clients.real import RealClient
    from fedplat.data.tables.summaries import Summary
    from fedplat.secure.protocol.participant import Trust
    from fedplat.secure.side_sums import Rules


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    """What a site's operator chooses, and no server does."""

    number: int
    #: The folder for what lasts across restarts.
    state: Path
    #: Its own samples, or their path; None for its numbered partition of the experiment's data set.
    data: Any = None
    #: A module or builder from Python, in place of the experiment's.
    model: Any = None
    #: The hardware to train on; None for the experiment's `engine.device`.
    device: str | None = None
    #: The fleet whose device it pretends to be.
    emulated: Fleet | None = None
    #: Whether one process serves every message. A stock SuperNode starts one for each.
    is_long_lived: bool = True
    #: Whether it scores a model on all of its samples, as an evaluation asks, and not on those that it holds out.
    scores_all: bool = False
    #: Whether its job is charged to a budget once and in full, and so may take no more private steps than that.
    is_charged: bool = False


@dataclass(frozen=True)
class OpenJob:
    """A job that a site has accepted, and is ready to train for."""

    #: One for each variant of the model, by its name.
    clients: Mapping[str, RealClient]
    signature: ModelSignature
    #: A hash of its partition's labels; None for a site with data of its own.
    partition: str | None


class MissingPreprocessing(MessageError):
    """The site lacks the preprocessing that a greeting brings."""


class Site(Protocol):
    """Each method first puts the job to the site's policy, which may raise `JobRefused`."""

    config: SiteConfig
    #: Under secure aggregation: what it agrees on with the others, and what it holds for itself.
    secrecy: tuple[Rules, Trust] | None

    def summary(self, job: JobSpec) -> Summary:
        """The statistics of its table."""

    def open(self, job: JobSpec, preprocessing: bytes = b"") -> OpenJob:
        """It is asked for every message, and gives the same while the job is. Only a greeting has `preprocessing`."""
