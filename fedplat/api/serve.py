"""`fedplat.serve` and `fedplat.launch`. Whatever can be refused at once is, before torch and Flower are loaded."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedplat.api.keys import make_identity
from fedplat.config import compatibility
from fedplat.config.edge_clashes import check_emulated
from fedplat.config.experiment import Experiment
from fedplat.config.load import Source
from fedplat.config.tags import has_tag
from fedplat.core import provenance, run_format
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, user_path, write_atomically
from fedplat.core.settings import PASSED, Part, Tag
from fedplat.core.usercode import UNNAMED
from fedplat.data.file_sources import Files
from fedplat.data.tables.source import Table
from fedplat.deployment import launcher
from fedplat.deployment.address import DEFAULT_ADDRESS, Address
from fedplat.deployment.listener import Listening, bind
from fedplat.runner import folder as folders
from fedplat.server.strategy import Strategy
from fedplat.strategies.clustering.tiers import Tiers

if TYPE_CHECKING:
    from fedplat.data.from_python import ClientData
    from fedplat.data.items import Collate
    from fedplat.flower.server.endpoint import Endpoint
    from fedplat.reports.run import Run
    from fedplat.runner.backend import RunStart
    from fedplat.runner.deployed import Check, StartClients
    from fedplat.runner.prepare import LoadData, PassedModel
    from fedplat.server.run import Round

events = logging.getLogger("fedplat.events")
OnRound = Callable[["Round"], object]
# A client holds the model as built, as trained, as received, its gradient, the delta, and those two as bytes.
_MODEL_COPIES = 8


def serve(
    experiment: Source | None = None,
    *,
    model: PassedModel | None = None,
    data: Iterable[ClientData] | Mapping[Any, ClientData] | None = None,
    test_data: ClientData | PathLike | None = None,
    collate: Collate | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    on_round: OnRound | None = None,
    listen: str = DEFAULT_ADDRESS,
    health: str | None = None,
    keys: PathLike | None = None,
    insecure: bool = False,
    metrics: str | None = None,
) -> Run:
    """Run an experiment as a server for real clients. The arguments that `simulate` has mean the same here.

    Args:
        test_data: Without `data`, every client brings its own, and this is all that the server needs. It may then
            also be the path of an .npz file or of a folder of IDX files.
        listen: The address for clients.
        health: The address for gRPC health checks. By default the next port, on loopback.
        keys: A folder that `make_keys` wrote. It turns on TLS and node keys.
        insecure: Allow an address beyond loopback with no keys.
        metrics: The address for Prometheus metrics, or a port on loopback. By default there are none.

    Raises:
        InputError: Before any training, if the input cannot be used.
        RunError: If the run diverges, cannot write its folder, or waits too long for clients.
    """
    from fedplat.api.simulate import passed_layers
    from fedplat.data.items import Collated

    listening = Listening.of(listen, health, None if keys is None else user_path(keys), insecure)
    if data is not None and isinstance(test_data, str | os.PathLike):
        raise InputError("test_data: beside data=..., pass it in the same form and not as a path.")
    layers, load = passed_layers(
        overrides, model, data, None if isinstance(test_data, str | os.PathLike) else test_data, on_round, collate
    )
    resolved, folder = folders.choose(experiment, layers, out, resume)
    own_test = Collated.of(test_data, collate) if data is None else None
    with folders.discarded_if_unused(folder):
        return run_server(
            resolved,
            folder,
            listening,
            resume,
            on_round,
            model=model,
            load_data=load,
            test_data=own_test,
            metrics=metrics,
        )


def launch(
    experiment: Source | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    on_round: OnRound | None = None,
    emulate: bool = False,
) -> Run:
    """Run an experiment with a server in this process, and a process for each client on this machine.

    The model and data are those that the experiment names, since an object cannot be handed to another process.
    With `emulate`, each client behaves as its device in the experiment's fleet.
    """
    from fedplat.api.simulate import passed_layers

    resolved, folder = folders.choose(experiment, passed_layers(overrides, None, on_round=on_round)[0], out, resume)
    with folders.discarded_if_unused(folder):
        return run_launch(resolved, folder, resume, on_round, emulate)


def run_server(
    experiment: Experiment,
    folder: Path,
    listening: Listening,
    resume: bool,
    on_round: OnRound | None,
    *,
    model: PassedModel | None = None,
    load_data: LoadData | None = None,
    test_data: ClientData | PathLike | None = None,
    start_clients: StartClients | None = None,
    metrics: str | None = None,
) -> Run:
    metered = None if metrics is None else Address.parse(metrics, "--metrics")
    compatibility.check_server(experiment)
    with bind(listening.address, "--listen") as bound:
        from fedplat.flower.server.endpoint import endpoint
        from fedplat.flower.server.status import StatusFile
        from fedplat.runner.deployed import Deployment
        from fedplat.runner.run import run_experiment
        from fedplat.runner.server_data import Asking, without_partitions
        from fedplat.services.metrics import of_server, serving_metrics

        status_file = StatusFile(experiment.rounds, experiment.data.clients)
        with (
            endpoint(listening, bound, experiment.deploy.silence_s, folder) as opened,
            serving_metrics(metered, "--metrics", lambda: of_server(status_file.status())),
        ):
            status_file.address, status_file.health = str(opened.address), str(opened.health.address)
            # Launched clients start only once the model is built, and those behind edges are out of reach.
            asked = None if start_clients or experiment.deploy.edges else Asking(opened.link, status_file)
            if asked and isinstance(experiment.data, Table):
                events.info("Listening on %s.", opened.address)
            served, own_data = without_partitions(experiment, test_data, asked, folder)
            return run_experiment(
                served,
                folder,
                resume=resume,
                model=model,
                load_data=own_data or load_data,
                on_round=on_round,
                backend=Deployment(opened.link, status_file, opened, own_data is None, start_clients),
                starting=status_file.posted,
            )


def run_launch(experiment: Experiment, folder: Path, resume: bool, on_round: OnRound | None, emulate: bool) -> Run:
    data = experiment.data
    if experiment.knows_its_clients:
        launcher.check_room(data.clients)
    if emulate:
        compatibility.check_steady(experiment, "an emulating client")
        check_emulated(experiment)
    if data.kind == "own":
        data.load(experiment.seed)
    if isinstance(data, Files):
        data.folder_or_file()
    parts = (
        data,
        getattr(data, "partition", data),
        experiment.model,
        *(part for _, part in for_clients(experiment).strategy if isinstance(part, Part)),
    )
    named = (
        *(part.kind for part in parts),
        experiment.task.loss or "",
        *experiment.task.metrics,
        *data.augmentations(),
    )
    if any(name == PASSED or name.startswith(("__main__:", f"{UNNAMED}:")) for name in named):
        raise InputError(
            "launch starts other processes, which cannot be handed objects from Python. Name the model and any part "
            "as 'file.py:name', or use serve and join."
        )
    listening = Listening.of("127.0.0.1:0", None, None, False)
    return run_server(experiment, folder, listening, resume, on_round, start_clients=partial(_clients, emulate))


def for_clients(experiment: Experiment) -> Experiment:
    """Without the server's own parts, which may be objects that no other process can import."""
    tags = [Tag.SENT_TO_CLIENTS, Tag.KIND_SENT_TO_CLIENTS, *[Tag.SENT_TO_EDGES] * experiment.deploy.edges]
    shared = {name: setting for name, setting in experiment.strategy if has_tag(f"strategy.{name}", *tags)}
    # The server reads the same files, so there is nothing to keep from it.
    deploy = experiment.deploy.model_copy(update={"min_rows": 1, "routes": []})
    return experiment.model_copy(update={"strategy": Strategy(preset=None).model_copy(update=shared), "deploy": deploy})


@contextmanager
def _clients(emulate: bool, start: RunStart, endpoint: Endpoint) -> Iterator[Check]:
    experiment, prepared, home = start.experiment, start.prepared, start.folder / run_format.CLIENTS
    count, cost = experiment.data.clients, prepared.cost
    pool, _ = prepared.local.data.shards([0])
    # Each client reads the whole data set before it keeps its share.
    data_bytes, batch_bytes = 2 * pool.inputs.nbytes, cost.sample_bytes * experiment.train.batch_size
    server_bytes = 3 * cost.stored_bytes * min(experiment.strategy.schedule.cohort_size(experiment.wanted), count)
    model_bytes = _MODEL_COPIES * cost.stored_bytes + cost.shared_bytes
    launcher.check_room(count, data_bytes + batch_bytes + model_bytes + server_bytes / count)
    home.mkdir(exist_ok=True)
    folders.store_experiment(home, for_clients(experiment))
    file, tiers = str(home / run_format.EXPERIMENT), experiment.strategy.clustering
    threads = experiment.engine.threads or max(1, provenance.cores() // count)
    # The clients must find what this process imported, fedplat included.
    environment = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    with _discreet(start), launcher.launched(home) as clients:
        servers = [["--server", str(endpoint.address)]] * count
        if experiment.deploy.edges and isinstance(tiers, Tiers):
            edges = range(tiers.clusters if tiers.moves_clients else min(tiers.clusters, count))
            for edge in edges:
                clients.start(
                    "edge", edge, [file, "--server", str(endpoint.address), "--listen", "127.0.0.1:0"], environment
                )
            addresses = [clients.address_of(edge, experiment.deploy.wait_s) for edge in edges]
            servers, clients.fail_over = _edge_options(experiment, tiers, addresses), tiers.moves_clients
        secrecy = _secrecy_options(home, count) if experiment.strategy.secure.is_on else [[]] * count
        for client, (server, own) in enumerate(zip(servers, secrecy, strict=True)):
            clients.start("client", client, [file, *server, *own, *["--emulate", "fleet"] * emulate], environment)
        yield clients.check


def _secrecy_options(home: Path, count: int) -> list[list[str]]:
    """Launched clients are all this user's, so their identities and their roster are made for them."""
    identities, roster = [(home / str(client) / "identity").absolute() for client in range(count)], home / "roster"
    write_atomically(roster, "".join(f"{make_identity(path)}\n" for path in identities))
    return [["--set", f"deploy.identity={path}", "--set", f"deploy.roster={roster.absolute()}"] for path in identities]


def _edge_options(experiment: Experiment, tiers: Tiers, addresses: Sequence[str]) -> list[list[str]]:
    """For each client. One that can be moved lists the edges that it reaches in the fleet, or else all of them."""
    count = experiment.data.clients
    firsts = [tiers.edge_of(client, count) for client in range(count)]
    if not tiers.moves_clients:
        return [["--server", addresses[first]] for first in firsts]
    listed: Sequence[Iterable[int]] = [[*range(first, len(addresses)), *range(first)] for first in firsts]
    if experiment.fleet.edges:
        from fedplat.simulation.edges import SimulatedEdges

        listed = SimulatedEdges(experiment.fleet, experiment.seed).round_trips(range(count))
    return [[f"--edge={edge}={addresses[edge]}" for edge in edges] for edges in listed]


@contextmanager
def _discreet(start: RunStart) -> Iterator[None]:
    """Clients' logs say who trained in which round, which a private run's folder must not."""
    try:
        yield
    finally:
        if start.experiment.privacy.is_on:
            shutil.rmtree(start.folder / run_format.CLIENTS, ignore_errors=True)
