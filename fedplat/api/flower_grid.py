"""`fedplat.flower_grid`: a user's own Flower app on an experiment's fleet and the virtual clock."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source
from fedplat.config.merge import flattened
from fedplat.config.toml_files import Document
from fedplat.core import provenance, run_format, seeding, usercode
from fedplat.core.errors import FedplatError, InputError, RunError, describe
from fedplat.core.files import PathLike, write_json
from fedplat.core.run_format import Mode, RoundRecord, Status, Tally, TaskRecord
from fedplat.flower.apps import ClientApp, ServerApp
from fedplat.flower.hosting.client_apps import HostedClients
from fedplat.flower.hosting.grid import VirtualGrid, no_endless_wait
from fedplat.reports.run import Run, load_run
from fedplat.runner import folder as folders
from fedplat.runner.run import disk_errors, open_run
from fedplat.server.writer import RecordWriter


@contextmanager
def flower_grid(
    client_app: ClientApp,
    experiment: Source | None = None,
    *,
    run_config: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
) -> Iterator[VirtualGrid]:
    """A Flower `Grid` whose nodes run `client_app` in this process, for a stock strategy's `start` or a ServerApp.

    Of the experiment it uses `seed`, `data.clients`, [fleet] and `evaluate.target_accuracy`. The grid's `clock_s` is
    the simulated time so far, and its `context` is what a ServerApp takes. When the block ends, `out` is a run folder.
    """
    if not isinstance(client_app, ClientApp):
        raise InputError(f"client_app: found a {type(client_app).__name__}, but it should be Flower's ClientApp.")
    resolved, folder = folders.choose(experiment, [Layer.of(overrides or {}, "overrides")], out, resume=False)
    with _grid(client_app, resolved, folder, dict(run_config or {})) as grid:
        yield grid


def run_project(project: Path, experiment: Experiment, folder: Path) -> Run:
    """Run the Flower app in the folder `project`, as its pyproject.toml describes it."""
    with folders.discarded_if_unused(folder):
        document = Document.read(project / "pyproject.toml")
        settings = flattened(document.table)
        sys.path.insert(0, str(project.resolve()))
        server_app, client_app = (_component(document, settings, kind) for kind in (ServerApp, ClientApp))
    prefix = "tool.flwr.app.config."
    config = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    with _grid(client_app, experiment, folder, config) as grid:
        try:
            server_app(grid, grid.context)
        except FedplatError:
            raise
        except Exception as error:
            raise RunError(f"the ServerApp raised {describe(error)}") from error
    return load_run(folder)


def _component(document: Document, settings: Mapping[str, Any], kind: type) -> Any:
    key = f"tool.flwr.app.components.{kind.__name__.lower()}"
    if not isinstance(reference := settings.get(key), str):
        raise InputError(f"{document.path} has no {key}, so it is not a Flower app.")
    if not isinstance(app := usercode.load(reference), kind):
        raise InputError(f"{document.place(key)}: {reference} is a {type(app).__name__}, and not a {kind.__name__}.")
    return app


@contextmanager
def _grid(
    client_app: ClientApp, experiment: Experiment, folder: Path, run_config: dict[str, Any]
) -> Iterator[VirtualGrid]:
    compatibility.check_flower_app(experiment)
    count, seed = experiment.data.clients, experiment.seed
    tally = Tally(experiment.evaluate.goal)
    clients = HostedClients(client_app, count, experiment.fleet, experiment.train, seed, run_config)
    with folders.claimed(folder, resume=False), disk_errors(folder):
        folders.store_experiment(folder, experiment)
        write_json(folder / run_format.SETUP, _description(experiment))
        with (
            closing(RecordWriter(folder, 0, experiment.output.tensorboard)) as writer,
            _seeded(seed),
            no_endless_wait(count),
        ):
            writer.rewrite([])

            def on_round(record: RoundRecord, tasks: list[TaskRecord]) -> None:
                writer.append(record, tasks)
                tally.add(record)

            grid = VirtualGrid(clients, on_round)
            yield grid
            grid.close_round()
        write_json(folder / run_format.SUMMARY, tally.summary(Status.FINISHED, Mode.FLOWER_APP, "sequential", None))
        open_run(folder, experiment)


def _description(experiment: Experiment) -> dict[str, Any]:
    """The app's data and model are its own, so setup.json has little to say of them."""
    count = experiment.data.clients
    return {
        "format": run_format.RUN_FORMAT,
        **provenance.provenance(),
        "mode": Mode.FLOWER_APP,
        "engine": "sequential",
        "fallback": None,
        "clients": count,
        "selectable_clients": count,
        "samples": None,
        "class_names": [],
        "label_counts": {},
        "identity": folders.identity_of(experiment) | {"mode": Mode.FLOWER_APP},
    }


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Flower's strategies sample nodes with Python's global generator."""
    before = random.getstate()
    random.seed(seed)
    try:
        # The app may call its grid from threads of its own, so the turn is not kept.
        with seeding.TURN:
            outer = torch.get_rng_state()
            with seeding.seeded_torch(seed, "model"):
                seeded = torch.get_rng_state()
            torch.set_rng_state(seeded)
        try:
            yield
        finally:
            with seeding.TURN:
                torch.set_rng_state(outer)
    finally:
        random.setstate(before)
