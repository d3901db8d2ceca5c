"""`fedplat.edge`: a process that serves its own clients, and is a client of the root."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedplat.api.keys import credentials_for
from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source, resolve
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, locked, make_private, user_path
from fedplat.deployment.listener import Listening, bind
from fedplat.strategies.clustering.base import Edges

if TYPE_CHECKING:
    from fedplat.deployment.keys import Credentials
    from fedplat.flower.server.superlink import SuperLink
    from fedplat.runner.prepare import PassedModel

events = logging.getLogger("fedplat.events")


def edge(
    experiment: Source | None = None,
    *,
    listen: str,
    number: int | None = None,
    server: str | None = None,
    bundle: PathLike | None = None,
    keys: PathLike | None = None,
    insecure: bool = False,
    health: str | None = None,
    model: PassedModel | None = None,
    overrides: Mapping[str, Any] | None = None,
    state: PathLike | None = None,
) -> int:
    """Be an edge of a server that has `deploy.edges`, until its run ends. Returns the rounds that it took part in.

    `listen`, `keys` and `health` are as for `serve`, and face its own clients. `number`, `server`, `bundle` and
    `state` are as for `join`, and face the root. `insecure` holds for whichever side has no keys.
    """
    from fedplat.api.simulate import passed_layers

    layers = [*([] if experiment is None else [Layer.of(experiment)]), *passed_layers(overrides, model)[0]]
    bundle, keys, state = (None if path is None else user_path(path) for path in (bundle, keys, state))
    return run_edge(resolve(layers), listen, health, number, server, insecure, bundle, keys, state, model=model)


def run_edge(
    experiment: Experiment,
    listen: str,
    health: str | None,
    number: int | None,
    server: str | None,
    insecure: bool,
    bundle: Path | None,
    keys: Path | None,
    state: Path | None,
    *,
    model: PassedModel | None = None,
) -> int:
    tiers, credentials = (
        experiment.strategy.clustering,
        credentials_for(server, bundle, insecure and not bundle, number),
    )
    experiment.check_real()
    if not isinstance(tiers, Edges):
        raise InputError(
            f"strategy.clustering: found {tiers.kind!r}, but an edge's cluster is its own clients. Use edges."
        )
    if credentials.client >= tiers.clusters:
        raise InputError(f"--number: found {credentials.client}, but the edges run from 0 to {tiers.clusters - 1}.")
    listening = Listening.of(listen, health, keys, insecure and not keys)
    folder = state or Path("runs", "edges", str(credentials.client))
    with locked(folder, "state"), bind(listening.address, "--listen") as bound:
        make_private(folder)

        from fedplat.core.threads import torch_threads
        from fedplat.flower.server.superlink import super_link

        with (
            torch_threads(experiment.engine.threads),
            super_link(listening, bound, experiment.deploy.silence_s) as link,
        ):
            return _serve(experiment, tiers, model, credentials, link, folder)


def _serve(
    experiment: Experiment,
    tiers: Edges,
    model: PassedModel | None,
    credentials: Credentials,
    link: SuperLink,
    folder: Path,
) -> int:
    from fedplat.clients.engines.base import LocalTraining
    from fedplat.clients.state.site_file import ClientMemory
    from fedplat.flower.node.edge import Edge, Form
    from fedplat.flower.node.loop import run_node
    from fedplat.flower.server.status import StatusFile
    from fedplat.runner.deployed import clients_transport, terms_for
    from fedplat.runner.prepare import prepare
    from fedplat.runner.server_data import without_partitions
    from fedplat.server.lanes import Server

    experiment, stand_in = without_partitions(experiment, None)
    experiment = (prepared := prepare(experiment, model, stand_in)).experiment
    transport = clients_transport(link.grid, experiment, prepared, stand_in is None, 0.0, {})

    def form(local: LocalTraining) -> Form:
        settings = experiment.train, experiment.wanted, experiment.seed, experiment.data.clients
        return Form(
            Server(experiment.strategy, transport, local.layout, *settings),
            local.layout.first(local.module, local.device),
        )

    terms, low_rank = (
        terms_for(experiment, prepared, edge=True),
        form(prepared.low_rank.local) if prepared.low_rank else None,
    )
    memory = ClientMemory(folder, terms.structure, prepared.local.device)
    status_file = StatusFile(experiment.rounds, experiment.data.clients, transport.roster)
    status_file.address, status_file.health = str(link.address), str(link.health.address)
    own = Edge(credentials.client, transport, terms, tiers, form(prepared.local), low_rank, memory, status_file)
    with status_file.posted(folder):
        events.info("Listening on %s, with health checks on %s.", link.address, link.health.address)
        link.health.set_training(True)
        run_node(own, credentials, experiment.deploy.wait_s)
        # After any other end the clients stay, for the edge to be started again.
        transport.roster.dismiss()
    return own.tasks
