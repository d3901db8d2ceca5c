"""Where a run's clients are. The simulator is one backend, and a deployment another."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.config.experiment import Experiment
from fedplat.core.run_format import Mode, RoundRecord
from fedplat.runner.prepare import Prepared
from fedplat.runner.variants import Variant, variant_in
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.record_filters import RecordFilter
from fedplat.server.state import Server, ServerState


@dataclass(frozen=True)
class RunStart:
    """A run that is about to begin or go on."""

    prepared: Prepared
    checkpoint: Checkpoint | None
    past: list[RoundRecord]
    folder: Path

    @property
    def experiment(self) -> Experiment:
        return self.prepared.experiment

    @property
    def variant(self) -> Variant:
        return variant_in(self.prepared.variants, len(self.past))

    @property
    def clock_s(self) -> float:
        return self.past[-1].clock_s if self.past else 0.0

    @property
    def saved(self) -> dict[str, Any]:
        """What the transport had the checkpoint keep."""
        return self.checkpoint.clients if self.checkpoint else {}


@dataclass(frozen=True)
class Connected:
    """Clients that are ready for rounds."""

    #: Gives the server that leads to them, for a variant of the model.
    server: Callable[[LocalTraining, ServerState], Server]
    choice: Choice
    #: What setup.json says of them.
    facts: dict[str, Any]
    filters: Sequence[RecordFilter] = ()
    #: Whether the prepared data is the clients' own, so that the run's files can show their labels.
    has_labels: bool = True
    #: The rest are as in `RoundRunner`.
    gather: Callable[[threading.Event], None] | None = None
    on_round: Callable[[RoundRecord], None] = lambda record: None
    check_replies: Callable[[bool], None] = lambda is_ending: None
    recall: Callable[[], None] = lambda: None
    hand_over: Callable[[ServerState], None] | None = None


class Backend(Protocol):
    @property
    def mode(self) -> Mode: ...

    def open(self, start: RunStart) -> AbstractContextManager[Connected]: ...
