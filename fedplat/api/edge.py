"""`fedplat.edge`: a process that serves its own clients, and is a client of the root."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedplat.api.keys import credentials_for
from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source, resolve
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, locked, make_private, user_path
from fedplat.deployment.listener import Listening, bind
from fedplat.strategies.clustering.tiers import Tiers

if TYPE_CHECKING:
    from fedplat.runner.prepare import PassedModel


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
    credentials = credentials_for(server, bundle, insecure and not bundle, number)
    compatibility.check_edge(experiment)
    tiers = experiment.strategy.clustering
    assert isinstance(tiers, Tiers)
    if credentials.client >= tiers.clusters:
        raise InputError(f"--number: found {credentials.client}, but the edges run from 0 to {tiers.clusters - 1}.")
    listening = Listening.of(listen, health, keys, insecure and not keys)
    folder = state or Path("runs", "edges", str(credentials.client))
    with locked(folder, "state"), bind(listening.address, "--listen") as bound:
        make_private(folder)

        from fedplat.core.threads import torch_threads
        from fedplat.flower.server.endpoint import endpoint
        from fedplat.runner.edge import serve_edge

        with (
            torch_threads(experiment.engine.threads),
            endpoint(listening, bound, experiment.deploy.silence_s, folder) as opened,
        ):
            return serve_edge(experiment, model, credentials, opened, folder)
