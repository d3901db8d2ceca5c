"""`fedplat.join`: a client's data, model and credentials, as its own operator names them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedplat.api.keys import credentials_by_edge, credentials_for
from fedplat.config import compatibility, presets
from fedplat.config.edge_clashes import check_emulated
from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source, resolve
from fedplat.config.toml_files import validate
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, locked, user_path
from fedplat.deployment.keys import Credentials
from fedplat.deployment.routes import routes_of
from fedplat.deployment.site import SiteConfig
from fedplat.simulation.fleet import Fleet

if TYPE_CHECKING:
    from fedplat.data.from_python import ClientData
    from fedplat.data.items import Collate
    from fedplat.runner.prepare import PassedModel

#: What --emulate takes for the client's own place in the experiment's fleet.
OWN_PLACE = "fleet"
#: Whom a client dials: its one server, or the edges that it may use, by their numbers.
Servers = Credentials | Mapping[int, Credentials]


def join(
    experiment: Source | None = None,
    *,
    number: int | None = None,
    model: PassedModel | None = None,
    data: ClientData | PathLike | None = None,
    collate: Collate | None = None,
    overrides: Mapping[str, Any] | None = None,
    server: str | None = None,
    bundle: PathLike | None = None,
    edges: Mapping[int, PathLike] | None = None,
    insecure: bool = False,
    device: str | None = None,
    emulate: str | None = None,
    state: PathLike | None = None,
) -> int:
    """Be one client of a server until its run ends. Returns the number of tasks that it finished.

    Args:
        experiment: The server's experiment. Of it, a client uses the seed, data, model and local rule.
        number: Which client this is, from 0. A bundle states it.
        model: As for `simulate`.
        data: Its own samples: files of the experiment's kind, an entry of `simulate`'s `data`, an .npz file or a
            folder of IDX files. Without it, the client takes partition `number` of the experiment's data set.
        collate: As for `simulate`.
        overrides: Settings to lay over the experiment.
        server: The server's address. A bundle states it; otherwise it is the default on loopback.
        bundle: A file that `make_keys` wrote.
        edges: In place of `server` and `bundle`, the edges that it may use: by number, each one's address or the path
            of this client's bundle for it. It starts at the first. By default the experiment's `deploy.routes`.
        insecure: Allow a server beyond loopback with no bundle.
        device: auto, cpu, cuda, cuda:N or mps. By default the experiment's `engine.device`.
        emulate: A device profile's name or path, or "fleet" for this client's place in the experiment's fleet.
        state: The folder for what lasts across restarts. By default `runs/clients/NUMBER`.

    Raises:
        InputError: If the input cannot be used, or the server refuses this client.
        RunError: If the server stays out of reach for `deploy.wait_s`.
    """
    from fedplat.api.simulate import passed_layers
    from fedplat.data.from_python import train_and_test
    from fedplat.data.items import Collated

    layers = [*([] if experiment is None else [Layer.of(experiment)]), *passed_layers(overrides, model)[0]]
    resolved = resolve(layers)
    servers = servers_for(resolved, server, None if bundle is None else user_path(bundle), edges, insecure, number)
    own = Collated.of(train_and_test(data)[0], collate)
    return run_client(resolved, servers, model=model, data=own, device=device, emulate=emulate, state=state)


def servers_for(
    experiment: Experiment,
    server: str | None,
    bundle: Path | None,
    edges: Mapping[int, PathLike] | Iterable[str] | None,
    insecure: bool,
    number: int | None,
) -> Servers:
    """Options come before the experiment file's list of edges."""
    routes = [] if edges is None else routes_of(edges)
    if server is not None or bundle is not None:
        if routes:
            raise InputError(
                "--edge takes the place of --server and --bundle. Write --edge N=BUNDLE.toml for each edge."
            )
    elif routes := routes or experiment.deploy.routes:
        return credentials_by_edge(routes, insecure, number)
    return credentials_for(server, bundle, insecure, number)


def number_of(servers: Servers) -> int:
    return (servers if isinstance(servers, Credentials) else next(iter(servers.values()))).client


def run_client(
    experiment: Experiment,
    servers: Servers,
    *,
    model: PassedModel | None = None,
    data: ClientData | PathLike | None = None,
    device: str | None = None,
    emulate: str | None = None,
    state: PathLike | None = None,
) -> int:
    client, settings = number_of(servers), experiment.deploy
    fleet, folder = emulated_fleet(experiment, emulate), state_folder(state, client)
    check_number(experiment, client, own_data=data is not None)
    with locked(folder, "state"):
        from fedplat.flower.node.client import ClientHandler
        from fedplat.flower.node.loop import run_node
        from fedplat.flower.node.roaming import run_roaming
        from fedplat.runner.site import open_site

        config = SiteConfig(number=client, state=folder, data=data, model=model, device=device, emulated=fleet)
        with open_site(experiment, config) as site:
            handler = ClientHandler(site)
            if isinstance(servers, Credentials):
                run_node(handler, servers, settings.wait_s)
            else:
                run_roaming(handler, servers, settings.wait_s, settings.move_s)
        return handler.tasks


def state_folder(state: PathLike | None, client: int) -> Path:
    return Path("runs", "clients", str(client)) if state is None else user_path(state)


def check_number(experiment: Experiment, client: int, own_data: bool) -> None:
    if not own_data and experiment.knows_its_clients and client >= experiment.data.clients:
        raise InputError(
            f"--number: found {client}, but the experiment's partitions run from 0 to {experiment.data.clients - 1}."
        )


def emulated_fleet(experiment: Experiment, emulate: str | None) -> Fleet | None:
    if emulate is None or emulate == OWN_PLACE:
        if emulate:
            compatibility.check_steady(experiment, "an emulating client")
            check_emulated(experiment)
        return None if emulate is None else experiment.fleet
    presets.DEVICES.open(emulate, "--emulate")
    return validate(Fleet, presets.with_fleet({"devices": [{"profile": emulate}]}, lambda key: ""), lambda key: "")
