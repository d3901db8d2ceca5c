"""The commands of a real deployment."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedplat
from fedplat.cli.common import AsJson, ExperimentFile, Health, Json, JsonLogs, Out, Resume, Sets, set_layers, shown_run
from fedplat.cli.terminal import counted, log_as_json, say
from fedplat.deployment.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from fedplat.config.experiment import Experiment

Insecure = Annotated[bool, typer.Option("--insecure", help="Allow an address beyond loopback with no TLS or keys.")]
Wait = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="The longest wait for the other side: deploy.wait_s.")
]
Edges = Annotated[
    bool, typer.Option("--edges", help="Clients connect to edges, and those to the server: deploy.edges.")
]
ServerKeys = Annotated[Path | None, typer.Option(metavar="DIR", help="Use TLS and node keys from `fedplat keys`.")]
Server = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help=f"By default the bundle's, or else {DEFAULT_ADDRESS}.")
]
ServersExperiment = Annotated[Path | None, typer.Argument(help="The server's experiment file.")]
Launched = Annotated[bool, typer.Option("--launched", hidden=True)]
KeysFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of the keys.")]


def _command(command: str, **values: object) -> str:
    """A command and its options, as they would be typed again."""
    given = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    options = (flag if value is True else f"{flag} {shlex.quote(str(value))}" for flag, value in given.items())
    return " ".join([command, *options])


def server(
    experiment: ExperimentFile = None,
    sets: Sets = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="The address for clients.")] = DEFAULT_ADDRESS,
    keys: ServerKeys = None,
    insecure: Insecure = False,
    health: Health = None,
    min_clients: Annotated[
        int | None, typer.Option(metavar="N", help="Clients that each round waits for: deploy.min_clients.")
    ] = None,
    wait: Wait = None,
    test_data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A test set in place of [data], if all clients have their own.")
    ] = None,
    edges: Edges = False,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics. A port alone is on loopback.")
    ] = None,
    json_logs: JsonLogs = False,
) -> None:
    """Run an experiment as a server for real clients."""
    log_as_json(json_logs)
    from fedplat.api.serve import run_server
    from fedplat.deployment.listener import Listening

    listening = Listening.of(listen, health, keys, insecure)
    layers = set_layers(
        sets,
        min_clients=("deploy.min_clients", min_clients),
        wait=("deploy.wait_s", wait),
        edges=("deploy.edges", edges or None),
    )
    chosen = None if listen == DEFAULT_ADDRESS else listen
    again = _command(
        "server", listen=chosen, keys=keys, insecure=insecure, health=health, test_data=test_data, metrics=metrics
    )
    with shown_run(experiment, layers, out, resume, as_json, again) as (resolved, folder, show):
        run_server(resolved, folder, listening, resume, show, test_data=test_data, metrics=metrics)


def client(
    experiment: ServersExperiment = None,
    sets: Sets = None,
    number: Annotated[
        int | None, typer.Option(metavar="N", help="Which client this is, from 0. A bundle states it.")
    ] = None,
    server: Server = None,
    bundle: Annotated[Path | None, typer.Option(metavar="FILE", help="This client's file from `fedplat keys`.")] = None,
    edge: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N=PLACE",
            help="An edge that it may use: the edge's number, and its HOST:PORT or this client's bundle for it. "
            "Repeat it for each. By default deploy.routes.",
        ),
    ] = None,
    insecure: Insecure = False,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Its own samples: files of the experiment's kind, .npz or IDX. By default partition N."
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")] = None,
    emulate: Annotated[
        str | None,
        typer.Option(metavar="PROFILE", help="Behave as this device, or with `fleet` as in the experiment's fleet."),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For what lasts across restarts. By default runs/clients/N.")
    ] = None,
    wait: Wait = None,
    json_logs: JsonLogs = False,
    launched: Launched = False,
) -> None:
    """Train for a server until its run ends."""
    log_as_json(json_logs)
    from fedplat.api.join import number_of, run_client, servers_for

    resolved = _node_experiment(experiment, sets, wait, launched)
    servers = servers_for(resolved, server, bundle, edge, insecure, number)
    tasks = run_client(resolved, servers, data=data, device=device, emulate=emulate, state=state)
    say(f"The run is over. Client {number_of(servers)} finished {counted(tasks, 'task')}.")


def edge(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="The address for its own clients.")],
    experiment: ServersExperiment = None,
    sets: Sets = None,
    number: Annotated[
        int | None, typer.Option(metavar="N", help="Which edge this is, from 0. A bundle states it.")
    ] = None,
    server: Server = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="This edge's file from the server's keys.")
    ] = None,
    keys: ServerKeys = None,
    insecure: Insecure = False,
    health: Health = None,
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For what lasts across restarts. By default runs/edges/N.")
    ] = None,
    wait: Wait = None,
    json_logs: JsonLogs = False,
    launched: Launched = False,
) -> None:
    """Serve some clients, and be a client of a server that has --edges."""
    log_as_json(json_logs)
    from fedplat.api.edge import run_edge

    resolved = _node_experiment(experiment, sets, wait, launched)
    rounds = run_edge(resolved, listen, health, number, server, insecure, bundle, keys, state)
    say(f"The run is over. This edge took part in {counted(rounds, 'round')}.")


def _node_experiment(file: Path | None, sets: list[str] | None, wait: float | None, launched: bool) -> "Experiment":
    from fedplat.config.load import Layer, resolve
    from fedplat.deployment.launcher import exit_with_launcher

    if launched:
        exit_with_launcher()
    return resolve([*([] if file is None else [Layer.of(file)]), *set_layers(sets, wait=("deploy.wait_s", wait))])


def launch(
    experiment: ExperimentFile = None,
    sets: Sets = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
    emulate: Annotated[bool, typer.Option("--emulate", help="Each client behaves as its device in the fleet.")] = False,
    edges: Edges = False,
) -> None:
    """Run a server and a process for each client on this machine."""
    from fedplat.api.serve import run_launch

    layers = set_layers(sets, edges=("deploy.edges", edges or None))
    again = _command("launch", emulate=emulate)
    with shown_run(experiment, layers, out, resume, as_json, again) as (resolved, folder, show):
        run_launch(resolved, folder, resume, show, emulate)


def status(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[PLACE]",
            help="A server's run folder, a hub's folder or a site's file. By default the server under runs/.",
        ),
    ] = None,
    job: Annotated[int | None, typer.Option(metavar="N", help="One job of a hub.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Show it again whenever it changes, until it ends.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what a running server, hub or site is doing."""
    from fedplat.api.status import read_status
    from fedplat.cli import watching
    from fedplat.cli.statuses import show_status

    if watch:
        watching.watch(folder, job, as_json)
        return
    found = read_status(folder, job)
    say(found.model_dump_json(indent=2)) if as_json else show_status(found)


def identity(
    file: Annotated[Path, typer.Argument(help="Where this site keeps its key. One that is there is left as it is.")],
) -> None:
    """Make a site's key for secure aggregation, and print its line for the roster."""
    from fedplat.api.keys import make_identity

    typer.echo(make_identity(file))


def keys(
    folder: KeysFolder,
    server: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The address that clients will dial. Needed the first time.")
    ] = None,
    clients: Annotated[
        int, typer.Option(metavar="N", help="Clients 0 to N-1 get a bundle, if they never had one.")
    ] = 0,
    renew: Annotated[
        list[int] | None, typer.Option(metavar="CLIENT", help="Give this client a new bundle, and revoke its old one.")
    ] = None,
) -> None:
    """Make a server's certificate and a bundle for each client."""
    from fedplat.deployment.keys import Keys

    bundles = fedplat.make_keys(folder, server=server, clients=clients, renew=renew or ())
    if not bundles:
        say("Each of those clients has had a bundle already. --renew replaces one.")
        return
    address = Keys(folder).server
    listen = address if address.is_loopback else f"{'[::]' if ':' in address.host else '0.0.0.0'}:{address.port}"
    say(
        f"Wrote {counted(len(bundles), 'bundle')} in {bundles[0].parent}. Each holds a private key: "
        "move it to its client.\n"
        f"  Server: fedplat server EXPERIMENT.toml --keys {shlex.quote(str(folder))} --listen {listen}\n"
        f"  Client: fedplat client EXPERIMENT.toml --bundle {bundles[0].name}"
    )


def revoke(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of the keys, or a hub's folder.")],
    client: Annotated[str, typer.Argument(help="The client's number, or the site's name.")],
) -> None:
    """Shut a client or a site out, from a running server or hub too."""
    from fedplat.services.hub.folder import HubFolder

    name, place = fedplat.revoke(folder, client), shlex.quote(str(folder))
    if client.isdecimal() and not HubFolder.is_at(folder):
        say(f"Revoked client {client}. To let it back in: fedplat keys {place} --renew {client}")
    else:
        say(f"Revoked {name}. To let it back in: fedplat invite {place} {name}")


COMMANDS: tuple[Callable[..., None], ...] = (server, client, edge, launch, status, keys, revoke, identity)
