"""The venue of real clients, behind any of Flower's grids."""

from __future__ import annotations

import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from fedplat.clients.engines.settings import Choice
from fedplat.compression.base import Dense
from fedplat.config.experiment import Experiment
from fedplat.core import run_format
from fedplat.core.errors import DivergedError, InputError, RunError
from fedplat.core.run_format import Mode, RoundRecord
from fedplat.data.file_sources import Files
from fedplat.flower.apps import Grid
from fedplat.flower.protocol import terms
from fedplat.flower.protocol.edges import MOST_TASKS
from fedplat.flower.protocol.messages import Terms
from fedplat.flower.server.edges import TreeTransport
from fedplat.flower.server.messenger import Messenger
from fedplat.flower.server.roster import Expectation, Roster
from fedplat.flower.server.status import StatusFile
from fedplat.flower.server.superlink import SuperLink
from fedplat.flower.server.transport import FlowerTransport, listed
from fedplat.reports.run import load_run
from fedplat.runner import folder as folders
from fedplat.runner import policy
from fedplat.runner.factorising import LowRank
from fedplat.runner.prepare import Prepared
from fedplat.runner.simulated import Opening, Stage
from fedplat.strategies.clustering.base import Tiers

events = logging.getLogger("fedplat.events")

#: Raises if that many clients can no longer come.
Check = Callable[[int], None]
#: Starts clients on this machine, for as long as it is open.
StartClients = Callable[[Opening, SuperLink], AbstractContextManager[Check]]


@dataclass(frozen=True)
class Deployment:
    grid: Grid
    status_file: StatusFile
    #: Our own SuperLink; None under `flwr run`.
    link: SuperLink | None = None
    #: Whether the server has the data set that numbered partitions come from.
    has_partitions: bool = True
    start_clients: StartClients | None = None
    mode: Mode = Mode.DEPLOYMENT

    @contextmanager
    def open(self, opening: Opening) -> Iterator[Stage]:
        experiment, link, status_file, done = opening.experiment, self.link, self.status_file, len(opening.past)
        settings = experiment.deploy
        _check(experiment)
        build = _tree_transport if settings.edges else clients_transport
        transport = build(
            self.grid, experiment, opening.prepared, self.has_partitions, opening.clock_s, opening.clients
        )
        roster, edges = transport.roster, transport if isinstance(transport, TreeTransport) else None
        status_file.roster, status_file.clients, status_file.round, status_file.summed_up = (
            roster,
            roster.expected.clients,
            done,
            {},
        )
        due = done < experiment.rounds
        starting = self.start_clients(opening, link) if self.start_clients and link and due else None

        def set_waiting(waiting: bool) -> None:
            status_file.waiting = waiting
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
                events.warning("Going on with %s alone.", listed(transport.present))

        def each_round(stop: threading.Event) -> None:
            transport.check_working()
            gather(settings.min_clients or 1, stop)

        def factorise(low_rank: LowRank) -> FlowerTransport:
            transport.factorised = True
            return transport

        def on_round(record: RoundRecord) -> None:
            status_file.round = record.round
            status_file.accuracy = status_file.accuracy if record.accuracy is None else record.accuracy

        with _marked(opening), starting or nullcontext(lambda count: None) as check:
            if link:
                events.info("Listening on %s, with health checks on %s.", link.address, link.health.address)
            if due:
                gather_first()
            output = experiment.output.model_copy(update={"checkpoint_every": experiment.output.checkpoint_every or 1})
            try:
                facts = _facts(opening, transport, self.has_partitions)
                yield Stage(
                    transport,
                    factorise,
                    Choice("sequential"),
                    output,
                    facts,
                    each_round,
                    on_round,
                    edges,
                    self.has_partitions,
                    check_replies=transport.check_heard,
                )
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


def _check(experiment: Experiment) -> None:
    strategy = experiment.strategy
    if strategy.clients_keep_state and (every := experiment.output.checkpoint_every or 1) > 1:
        raise InputError(
            f"output.checkpoint_every: found {every}, but real clients keep this strategy's state for one round "
            "back only, so each round must be saved. Use 1."
        )
    if experiment.deploy.edges and isinstance(tiers := strategy.clustering, Tiers):
        share = min(strategy.schedule.cohort_size(experiment.wanted), -(-experiment.data.clients // tiers.clusters))
        if share * tiers.rounds > MOST_TASKS:
            raise InputError(
                f"deploy.edges: an edge could have {share * tiers.rounds:,} tasks in a round, and can report "
                f"{MOST_TASKS}. Use more edges, fewer inner rounds or a smaller cohort."
            )


def terms_for(experiment: Experiment, prepared: Prepared, edge: bool = False) -> Terms:
    return terms.terms_of(prepared.local, folders.identity_of(experiment), prepared.input_shape, edge)


def _expectation(experiment: Experiment, prepared: Prepared, has_partitions: bool) -> Expectation:
    data = prepared.local.data
    is_sent = isinstance(experiment.data, Files) or data.preprocessing.has_frames

    def partition(client: int) -> tuple[int, str] | None:
        return (int(data.sizes[client]), terms.partition_hash(data, client)) if has_partitions else None

    return Expectation(
        clients=experiment.data.clients,
        classes=data.preprocessing.outputs,
        tally_size=prepared.local.evaluator.tally_size,
        preprocessing=data.preprocessing if is_sent else None,
        offer=policy.offer_of(experiment),
        terms=terms_for(experiment, prepared),
        partition=partition,
        max_samples=experiment.deploy.max_samples,
        wants_labels=experiment.strategy.clustering.label_noise is not None,
    )


def clients_transport(
    grid: Grid,
    experiment: Experiment,
    prepared: Prepared,
    has_partitions: bool,
    clock_s: float,
    saved: Mapping[str, Any],
) -> FlowerTransport:
    messenger, codec, layout = (
        Messenger(grid, experiment.deploy.silence_s),
        experiment.strategy.uplink,
        prepared.local.layout,
    )
    messenger.allow_payloads(
        max(codec.most_bytes(layout.size) + layout.buffer_bytes, 8 * prepared.local.evaluator.tally_size)
    )
    roster, max_loss = (
        Roster(messenger, _expectation(experiment, prepared, has_partitions)),
        experiment.evaluate.max_loss,
    )
    return FlowerTransport(messenger, roster, experiment.deploy, max_loss, isinstance(codec, Dense), clock_s, saved)


def _tree_transport(
    grid: Grid,
    experiment: Experiment,
    prepared: Prepared,
    has_partitions: bool,
    clock_s: float,
    saved: Mapping[str, Any],
) -> FlowerTransport:
    messenger, layout, tiers = (
        Messenger(grid, experiment.deploy.silence_s),
        prepared.local.layout,
        experiment.strategy.clustering,
    )
    assert isinstance(tiers, Tiers)
    messenger.allow_payloads(
        max(Dense().most_bytes(layout.size) + layout.buffer_bytes, 8 * prepared.local.evaluator.tally_size)
    )
    leaves = _expectation(experiment, prepared, has_partitions)
    edges = replace(leaves, clients=tiers.clusters, terms=terms_for(experiment, prepared, edge=True), wants_edges=True)
    settings = experiment.deploy, experiment.evaluate.max_loss, True, clock_s, saved
    return TreeTransport(leaves, messenger, Roster(messenger, edges), *settings)


@contextmanager
def _marked(opening: Opening) -> Iterator[None]:
    """Mark a new folder as a run's while clients gather, and leave it as it was if they never do."""
    folder = opening.folder
    if not (folder / run_format.EXPERIMENT).exists():
        folders.store_experiment(folder, opening.experiment)
    try:
        yield
    finally:
        if not (folder / run_format.SETUP).exists():
            shutil.rmtree(folder / run_format.CLIENTS, ignore_errors=True)
            (folder / run_format.EXPERIMENT).unlink(missing_ok=True)


def _facts(opening: Opening, transport: FlowerTransport, has_partitions: bool) -> dict[str, Any]:
    """The server knows the labels of numbered partitions only."""
    joined, members, able = transport.present, transport.roster.members, transport.available().tolist()
    if opening.experiment.privacy.noise is not None:
        return dict.fromkeys(("clients", "selectable_clients"), opening.experiment.data.clients)
    if not joined and opening.past:
        earlier = load_run(opening.folder).setup
        return {key: earlier[key] for key in ("clients", "selectable_clients", "samples", "label_counts")}
    own = {
        c for c, member in members.items() if member.introduction.partition is None and not member.introduction.is_edge
    }
    shown = set(map(str, set(joined) - own)) if has_partitions else set()
    counts = opening.prepared.description()["label_counts"]
    return {
        "clients": len(joined),
        "selectable_clients": len(able),
        "samples": sum(transport.population.samples(joined)),
        "label_counts": {client: own_counts for client, own_counts in counts.items() if client in shown},
    }
