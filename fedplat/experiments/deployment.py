"""The venue of real clients, behind any of Flower's grids."""

from __future__ import annotations

import logging
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from fedplat.clients.engines import Choice
from fedplat.compression.base import Dense
from fedplat.core import records
from fedplat.core.errors import DivergedError, InputError, RunError
from fedplat.core.records import Mode, RoundRecord
from fedplat.experiments import folder as folders
from fedplat.experiments.factorising import LowRank
from fedplat.experiments.venues import Opening, Stage
from fedplat.flower import terms
from fedplat.flower.apps import Grid
from fedplat.flower.board import Board
from fedplat.flower.link import Link
from fedplat.flower.post import Post
from fedplat.flower.roster import Expectation, Roster
from fedplat.flower.transport import FlowerTransport, listed
from fedplat.reports.run import load_run

events = logging.getLogger("fedplat.events")

#: Raises if that many clients can no longer come.
Check = Callable[[int], None]
#: Starts clients on this machine, for as long as it is open.
StartClients = Callable[[Opening, Link], AbstractContextManager[Check]]


@dataclass(frozen=True)
class Deployment:
    grid: Grid
    #: Our own SuperLink; None under `flwr run`.
    link: Link | None = None
    #: Whether the server has the data set that numbered partitions come from.
    has_partitions: bool = True
    start_clients: StartClients | None = None
    mode: Mode = Mode.DEPLOYMENT

    @contextmanager
    def open(self, opening: Opening) -> Iterator[Stage]:
        experiment, link, done = opening.experiment, self.link, len(opening.past)
        settings, post = experiment.deploy, Post(self.grid, experiment.deploy.silence_s)
        codec, layout = experiment.strategy.uplink, opening.prepared.local.layout
        if experiment.strategy.clients_keep_state and (every := experiment.output.checkpoint_every or 1) > 1:
            raise InputError(
                f"output.checkpoint_every: found {every}, but real clients keep this strategy's state for one round "
                "back only, so each round must be saved. Use 1."
            )
        post.allow_payloads(codec.most_bytes(layout.size) + layout.buffer_bytes)
        roster = Roster(post, self._expectation(opening))
        max_loss, is_dense = experiment.evaluate.max_loss, isinstance(codec, Dense)
        transport = FlowerTransport(post, roster, settings, max_loss, is_dense, opening.clock_s, opening.clients)
        board = Board(roster, experiment.rounds, done)
        if link:
            board.address, board.health = str(link.address), str(link.health.address)
        due = done < experiment.rounds
        starting = self.start_clients(opening, link) if self.start_clients and link and due else None

        def set_waiting(waiting: bool) -> None:
            board.waiting = waiting
            if link:
                link.health.set_training(not waiting)

        def gather(count: int, stop: threading.Event) -> None:
            if not transport.has(count):
                set_waiting(True)
                transport.gather(count, stop, lambda: check(count))
            set_waiting(False)

        def gather_first() -> None:
            try:
                gather(settings.min_clients or experiment.data.clients, threading.Event())
            except RunError:
                # A run that lost a client went on without it, and so must its resume.
                if not (done and transport.has(settings.min_clients or 1)):
                    raise
                events.warning("Going on with %s alone.", listed(roster.present))

        def each_round(stop: threading.Event) -> None:
            transport.check_working()
            gather(settings.min_clients or 1, stop)

        def factorise(low_rank: LowRank) -> FlowerTransport:
            transport.factorised = True
            return transport

        def on_round(record: RoundRecord) -> None:
            board.round = record.round
            board.accuracy = board.accuracy if record.accuracy is None else record.accuracy

        with _marked(opening), board.posted(opening.folder), starting or nullcontext(lambda count: None) as check:
            if link:
                events.info("Listening on %s, with health checks on %s.", link.address, link.health.address)
            if due:
                gather_first()
            output = experiment.output.model_copy(update={"checkpoint_every": experiment.output.checkpoint_every or 1})
            try:
                facts = _facts(opening, roster)
                yield Stage(transport, factorise, Choice("sequential"), output, facts, each_round, on_round)
            except DivergedError:
                transport.withdraw_all()
                roster.dismiss()
                raise
            except RunError as error:
                if "--resume" in str(error):
                    raise
                raise RunError(f"{error} The rounds so far are saved: add --resume to go on.") from error
            # After any other end the clients stay, for the run to be resumed.
            transport.withdraw_all()
            roster.dismiss()

    def _expectation(self, opening: Opening) -> Expectation:
        experiment, prepared = opening.experiment, opening.prepared
        data = prepared.local.data

        def partition(client: int) -> tuple[int, str] | None:
            return (int(data.sizes[client]), terms.partition_hash(data, client)) if self.has_partitions else None

        return Expectation(
            clients=experiment.data.clients,
            classes=len(data.class_names),
            terms=terms.terms_of(prepared.local, folders.identity_of(experiment), prepared.input_shape),
            partition=partition,
            max_samples=experiment.deploy.max_samples,
        )


@contextmanager
def _marked(opening: Opening) -> Iterator[None]:
    """Mark a new folder as a run's while clients gather, and leave it as it was if they never do."""
    folder = opening.folder
    if not (folder / records.EXPERIMENT).exists():
        folders.store_experiment(folder, opening.experiment)
    try:
        yield
    finally:
        if not (folder / records.SETUP).exists():
            shutil.rmtree(folder / records.CLIENTS, ignore_errors=True)
            (folder / records.EXPERIMENT).unlink(missing_ok=True)


def _facts(opening: Opening, roster: Roster) -> dict[str, Any]:
    """The server knows the labels of numbered partitions only."""
    described = opening.prepared.description()
    joined = {str(client): member.introduction for client, member in roster.members.items()}
    earlier = load_run(opening.folder).setup if not joined and opening.past else None
    if earlier:
        return {key: earlier[key] for key in ("clients", "selectable_clients", "samples", "label_counts")}
    idle = sum(not (introduction.samples and introduction.max_batch) for introduction in joined.values())
    return {
        "clients": len(joined),
        "selectable_clients": len(joined) - idle,
        "samples": sum(introduction.samples for introduction in joined.values()),
        "label_counts": {
            client: counts
            for client, counts in described["label_counts"].items()
            if client in joined and joined[client].partition is not None
        },
    }
