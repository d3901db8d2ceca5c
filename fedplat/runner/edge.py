"""Wires up an edge process: a server to its own clients, and a node of the root."""

from __future__ import annotations

import logging
from pathlib import Path

from fedplat.clients.state.site_file import StateFile
from fedplat.config.experiment import Experiment
from fedplat.deployment.keys import Credentials
from fedplat.flower.node.edge import EdgeHandler, EdgeVariant
from fedplat.flower.node.loop import run_node
from fedplat.flower.server.edge_clients import EdgeClients
from fedplat.flower.server.endpoint import Endpoint
from fedplat.flower.server.status import StatusFile
from fedplat.runner.deployed import clients_transport
from fedplat.runner.job import policy_of
from fedplat.runner.prepare import PassedModel, prepare
from fedplat.runner.server_data import without_partitions
from fedplat.runner.strategy import server_of

events = logging.getLogger("fedplat.events")


def serve_edge(
    experiment: Experiment, model: PassedModel | None, credentials: Credentials, endpoint: Endpoint, folder: Path
) -> int:
    """Until the root's run ends. Returns the number of rounds that it took part in."""
    experiment, stand_in = without_partitions(experiment, None)
    prepared = prepare(experiment, model, stand_in)
    experiment, transport = (
        prepared.experiment,
        clients_transport(endpoint.link, prepared, stand_in is None, EdgeClients),
    )
    assert isinstance(transport, EdgeClients)
    variants = {}
    for name, variant in prepared.variants.items():
        local = variant.local
        variants[name] = EdgeVariant(
            server_of(experiment, local, transport), local.layout.first(local.module, local.device)
        )
    file = StateFile(folder, transport.roster.expected.signature.structure, prepared.local.device)
    status_file = StatusFile(experiment.rounds, experiment.data.clients, transport.roster)
    status_file.address, status_file.health = str(endpoint.address), str(endpoint.health.address)
    policy = policy_of(experiment, has_partition=stand_in is None, is_edge=True)
    handler = EdgeHandler(credentials.client, transport, policy, variants, file, status_file)
    with status_file.posted(folder):
        events.info("Listening on %s, with health checks on %s.", endpoint.address, endpoint.health.address)
        endpoint.health.set_training(True)
        run_node(handler, credentials, experiment.deploy.wait_s)
        # After any other end the clients stay, for the edge to be started again.
        transport.roster.dismiss()
    return handler.tasks
