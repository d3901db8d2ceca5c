"""`fedplat.flower_apps`: an experiment as a ServerApp and a ClientApp, for `flwr run` and stock SuperNodes."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from fedplat.api.join import check_number, emulated_fleet, state_folder
from fedplat.api.simulate import passed_layers
from fedplat.config import compatibility
from fedplat.config.load import Layer, Source, resolve
from fedplat.core import units
from fedplat.core.errors import JobRefused
from fedplat.deployment.site import Site, SiteConfig
from fedplat.flower.apps import ClientApp, Config, Grid, ServerApp, client_app, flower_log, server_app
from fedplat.flower.server.grid import GridLink
from fedplat.flower.server.status import StatusFile
from fedplat.runner import folder as folders
from fedplat.runner.deployed import Deployment
from fedplat.runner.prepare import PassedModel
from fedplat.runner.run import run_experiment
from fedplat.runner.server_data import Asking, without_partitions
from fedplat.runner.site import open_site

log = logging.getLogger("fedplat")


def flower_apps(experiment: Source | None = None, *, model: PassedModel | None = None) -> tuple[ServerApp, ClientApp]:
    """The apps for an experiment.

    The run's config may have `out`, `resume` and `test-data`. A node's config has `partition-id`, which is the
    client's number, and may have `data`, `device`, `emulate` and `state`. They mean what the options do.
    """
    layers, _ = passed_layers(None, model)

    def text(config: Config, key: str) -> str | None:
        return str(config[key]) if config.get(key) else None

    def serve(grid: Grid, config: Config) -> None:
        resume = config.get("resume") is True
        resolved, folder = folders.choose(experiment, layers, text(config, "out"), resume)
        compatibility.check_server(resolved)
        status_file = StatusFile(resolved.rounds, resolved.data.clients)
        link = GridLink(grid)
        resolved, load = without_partitions(resolved, text(config, "test-data"), Asking(link, status_file), folder)
        with flower_log():
            log.info("The run folder is %s.", folder.resolve())
            run_experiment(
                resolved,
                folder,
                resume=resume,
                model=model,
                load_data=load,
                on_round=lambda info: log.info(
                    "Round %d of %d: accuracy %s.", info.round, resolved.rounds, units.percent(info.accuracy)
                ),
                backend=Deployment(link, status_file, has_partitions=load is None),
                starting=status_file.posted,
            )

    @contextmanager
    def site(config: Config) -> Iterator[Site]:
        client, data = config.get("partition-id"), text(config, "data")
        if not isinstance(client, int) or client < 0:
            raise JobRefused("the node needs its client's number, as in --node-config partition-id=0")
        resolved = resolve([*([] if experiment is None else [Layer.of(experiment)]), *layers])
        check_number(resolved, client, own_data=data is not None)
        own = SiteConfig(
            number=client,
            state=state_folder(text(config, "state"), client),
            data=data,
            model=model,
            device=text(config, "device"),
            emulated=emulated_fleet(resolved, text(config, "emulate")),
            is_long_lived=False,
        )
        with open_site(resolved, own) as opened:
            yield opened

    return server_app(serve), client_app(site)
