"""The backend of real clients, behind any link."""

from __future__ import annotations

import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.settings import Choice
from fedplat.compression.base import Codec
from fedplat.compression.wire_codec import Dense
from fedplat.core import run_format
from fedplat.core.errors import DivergedError, InputError, RunError
from fedplat.core.run_format import Mode, RoundRecord
from fedplat.data.file_sources import Files
from fedplat.deployment.signature import partition_hash, signature_of
from fedplat.flower.protocol.edges import MOST_TASKS
from fedplat.flower.server.edges import TreeTransport
from fedplat.flower.server.link import Link
from fedplat.flower.server.messenger import Messenger
from fedplat.flower.server.roster import Expectation, Roster
from fedplat.flower.server.side_sums import SideSums
from fedplat.flower.server.status import StatusFile
from fedplat.flower.server.transport import FlowerTransport
from fedplat.flower.server.watch import listed
from fedplat.reports.run import load_run
from fedplat.runner import folder as folders
from fedplat.runner import secure
from fedplat.runner.backend import Connected, RunStart
from fedplat.runner.job import offered_job
from fedplat.runner.narrow import untrained_channels
from fedplat.runner.prepare import Prepared
from fedplat.runner.strategy import pipeline_of, server_of, with_edges
from fedplat.server.edges import as_root
from fedplat.server.state import Server, ServerState
from fedplat.strategies.clustering.tiers import Tiers

if TYPE_CHECKING:
    from fedplat.flower.server.endpoint import Endpoint

events = logging.getLogger("fedplat.events")
#: An upload that is only a little too long is read, so that its refusal can say what is wrong with it.
_SPARE_BYTES = 2**16

#: Raises if that many clients can no longer come.
Check = Callable[[int], None]
#: Starts clients on this machine, for as long as it is open.
StartClients = Callable[[RunStart, "Endpoint"], AbstractContextManager[Check]]


@dataclass(frozen=True)
class Deployment:
    link: Link
    status_file: StatusFile
    #: None where another process has the port, as under `flwr run`.
    endpoint: Endpoint | None = None
    #: Whether the server has the data set that numbered partitions come from.
    has_partitions: bool = True
    start_clients: StartClients | None = None
    #: For a hub's job, the names of its sites.
    names: Sequence[str] = ()
    mode: Mode = Mode.DEPLOYMENT

    @contextmanager
    def open(self, start: RunStart) -> Iterator[Connected]:
        experiment, endpoint, status_file, done = start.experiment, self.endpoint, self.status_file, len(start.past)
        settings = experiment.deploy
        build = _tree_transport if settings.edges else clients_transport
        transport = build(self.link, start.prepared, self.has_partitions)
        transport.restore(start.saved, start.clock_s)
        transport.switch(start.variant.name)
        roster = status_file.roster = transport.roster
        status_file.clients, status_file.round, status_file.summed_up = roster.expected.clients, done, {}
        due = done < experiment.rounds
        starting = self.start_clients(start, endpoint) if self.start_clients and endpoint and due else None

        def set_waiting(waiting: bool) -> None:
            status_file.waiting = waiting
            if endpoint:
                endpoint.health.set_training(not waiting)

        def gather(count: int, stop: threading.Event) -> None:
            if not transport.has(self.link.awaited(count)):
                set_waiting(True)
                transport.gather(count, stop, lambda: check(count))
            set_waiting(False)

        def gather_first() -> None:
            try:
                gather(settings.min_clients or experiment.data.clients, threading.Event())
            except RunError:
                # A run that lost a client went on without it, and so must its resume. A hub's job always does.
                if not ((done or self.names) and transport.has(settings.min_clients or 1)):
                    raise
                events.warning("Going on with %s alone.", listed(transport.present))

        def each_round(stop: threading.Event) -> None:
            transport.watch.check_working(len(transport.available()))
            gather(settings.min_clients or 1, stop)

        def server(local: LocalTraining, state: ServerState) -> Server:
            flat = server_of(experiment, local, transport, start.variant)
            if isinstance(transport, TreeTransport):
                return as_root(replace(flat, network=transport))
            return with_edges(flat, state)

        def hand_over(state: ServerState) -> None:
            if due:
                transport.hand_over(state.by_model(transport.present), state.round)
                if absent := sorted(set(range(experiment.data.clients)) - set(transport.present)):
                    events.warning("No own model was made for %s, for want of a connection.", listed(absent))

        def on_round(record: RoundRecord) -> None:
            status_file.round = record.round
            status_file.accuracy = status_file.accuracy if record.accuracy is None else record.accuracy

        with _marked(start), starting or nullcontext(lambda count: None) as check:
            if endpoint:
                events.info("Listening on %s, with health checks on %s.", endpoint.address, endpoint.health.address)
            if due:
                gather_first()
                # A larger device may yet join.
                if problem := untrained_channels(experiment, start.variant, transport.population, transport.present):
                    events.warning("So far, %s", problem)
            try:
                yield Connected(
                    server,
                    Choice("sequential"),
                    _facts(start, transport, self.has_partitions)
                    | ({"client_names": self.names} if self.names else {}),
                    has_labels=self.has_partitions,
                    gather=each_round,
                    on_round=on_round,
                    check_replies=transport.watch.check_heard,
                    hand_over=hand_over,
                    recall=transport.withdraw_all,
                )
            except DivergedError:
                transport.withdraw_all()
                roster.dismiss()
                raise
            except RunError as error:
                if self.names:
                    raise
                raise RunError(f"{error} The rounds so far are saved: add --resume to go on.") from error
            # After any other end the clients stay, for the run to be resumed.
            transport.withdraw_all()
            roster.dismiss()


def _expectation(prepared: Prepared, has_partitions: bool, for_edges: bool = False) -> Expectation:
    experiment, data = prepared.experiment, prepared.local.data
    known = data.preprocessing
    is_sent = isinstance(experiment.data, Files) or known.has_frames
    from_data = {"classes": known.outputs, "preprocessing": known.digest() if is_sent else ""}

    def partition(client: int) -> tuple[int, str] | None:
        return (int(data.sizes[client]), partition_hash(data, client)) if has_partitions else None

    return Expectation(
        clients=experiment.data.clients,
        job=offered_job(experiment, has_partitions, for_edges).model_copy(update=from_data),
        signature=signature_of(prepared.local),
        tally_size=prepared.local.evaluator.tally_size,
        preprocessing=known if is_sent else None,
        partition=partition,
        max_samples=experiment.deploy.max_samples,
        wants_labels=experiment.strategy.clustering.label_noise is not None,
    )


def _messenger(link: Link, prepared: Prepared, codec: Codec) -> Messenger:
    local = prepared.local
    upload_bytes = codec.most_bytes(local.layout.size) + local.layout.buffer_bytes
    if prepared.experiment.strategy.secure.is_on:
        upload_bytes = max(upload_bytes, secure.most_bytes(prepared.experiment, local))
    return Messenger(link, max(upload_bytes, 8 * local.evaluator.tally_size) + _SPARE_BYTES)


def clients_transport(
    link: Link, prepared: Prepared, has_partitions: bool, kind: type[FlowerTransport] = FlowerTransport
) -> FlowerTransport:
    experiment = prepared.experiment
    messenger = _messenger(link, prepared, experiment.strategy.codec)
    roster = Roster(messenger, _expectation(prepared, has_partitions))
    is_dense = not pipeline_of(experiment, prepared.local).encodes
    transport = kind(messenger, roster, experiment.deploy, experiment.train, experiment.evaluate.max_loss, is_dense)
    if experiment.strategy.secure.is_on:
        transport.sums = SideSums(messenger, secure.rules_of(experiment), experiment.deploy.score_s)
    return transport


def _tree_transport(link: Link, prepared: Prepared, has_partitions: bool) -> FlowerTransport:
    experiment, tiers = prepared.experiment, prepared.experiment.strategy.clustering
    assert isinstance(tiers, Tiers)
    cohort, clients = experiment.strategy.schedule.cohort_size(experiment.wanted), experiment.data.clients
    if (tasks := min(cohort, -(-clients // tiers.clusters)) * tiers.rounds) > MOST_TASKS:
        raise InputError(
            f"deploy.edges: an edge could have {tasks:,} tasks in a round, and can report {MOST_TASKS}. "
            "Use more edges, fewer inner rounds or a smaller cohort."
        )
    messenger, expected = _messenger(link, prepared, Dense()), _expectation(prepared, has_partitions, for_edges=True)
    roster = Roster(messenger, replace(expected, clients=tiers.clusters, wants_edges=True))
    return TreeTransport(
        messenger, roster, experiment.deploy, experiment.train, experiment.evaluate.max_loss, clients, tiers
    )


@contextmanager
def _marked(start: RunStart) -> Iterator[None]:
    """Mark a new folder as a run's while clients gather, and leave it as it was if they never do."""
    folder = start.folder
    if not (folder / run_format.EXPERIMENT).exists():
        folders.store_experiment(folder, start.experiment)
    try:
        yield
    finally:
        if not (folder / run_format.SETUP).exists():
            shutil.rmtree(folder / run_format.CLIENTS, ignore_errors=True)
            (folder / run_format.EXPERIMENT).unlink(missing_ok=True)


def _facts(start: RunStart, transport: FlowerTransport, has_partitions: bool) -> dict[str, Any]:
    """The server knows the labels of numbered partitions only."""
    joined, members, able = transport.present, transport.roster.members, transport.available().tolist()
    if not joined and start.past:
        earlier = load_run(start.folder).setup
        return {key: earlier[key] for key in ("clients", "selectable_clients", "samples", "label_counts")}
    own = {
        c for c, member in members.items() if member.introduction.partition is None and not member.introduction.is_edge
    }
    shown = set(map(str, set(joined) - own)) if has_partitions else set()
    counts = start.prepared.description()["label_counts"]
    return {
        "clients": len(joined),
        "selectable_clients": len(able),
        "samples": sum(transport.population.samples(joined)),
        "label_counts": {client: own_counts for client, own_counts in counts.items() if client in shown},
    }
