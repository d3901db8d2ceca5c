"""The commands of a hub's operator."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import fedplat
from fedplat.cli import terminal
from fedplat.cli.common import AsJson, ExperimentFile, Health, JsonLogs, Sets, overrides
from fedplat.cli.terminal import counted, say

Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="The hub's folder.")]
DataName = Annotated[str | None, typer.Option(metavar="NAME", help="The sites' name for the data set: deploy.data.")]
Statistics = Annotated[bool, typer.Option("--statistics", help="Gather the statistics of tables, and train nothing.")]


def _show_tokens(tokens: dict[str, str]) -> None:
    width = max(map(len, tokens), default=0)
    say("\n".join(f"{name:<{width}}  {token}" for name, token in tokens.items()))
    terminal.note("Each token works once. Give it to its site alone, which runs: fedplat enrol TOKEN")


def hub(
    folder: Folder,
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The address that sites dial. The first start fixes it.")
    ] = None,
    invite: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Print a token for each of these sites that is new.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="By default the address's port, on every interface.")
    ] = None,
    health: Health = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For Prometheus. By default two ports on, on loopback.")
    ] = None,
    json_logs: JsonLogs = False,
) -> None:
    """Stay up, and run a queue of jobs on sites."""
    terminal.log_as_json(json_logs)
    ports = {"address": address, "listen": listen, "health": health, "metrics": metrics}
    fedplat.hub(folder, invite=invite or (), on_tokens=_show_tokens, stop=None, **ports)


def invite(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A hub's folder, or a server's folder of keys.")],
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="The sites.")],
    days: Annotated[float, typer.Option(metavar="N", help="How long a token lasts.")] = 7,
) -> None:
    """Print a one-time token for each site, with which it enrols a key of its own."""
    _show_tokens(fedplat.invite(folder, names, days=days))


def submit(
    hub: Annotated[Path, typer.Option(metavar="FOLDER", help="The hub's folder.")],
    experiment: ExperimentFile = None,
    sets: Sets = None,
    sites: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="The sites to run on: deploy.sites. By default all.")
    ] = None,
    data: DataName = None,
    test_data: Annotated[Path | None, typer.Option(metavar="PATH", help="A test set for the hub.")] = None,
    evaluate: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Have the sites score this finished run's model.")
    ] = None,
    statistics: Statistics = False,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the job, and show its result.")] = False,
) -> None:
    """Add a job to a hub's queue."""
    from fedplat.api.hub import wait_for
    from fedplat.cli.statuses import job_line, show_outcome
    from fedplat.services.hub.folder import HubFolder

    number = fedplat.submit(
        experiment,
        hub=hub,
        sites=sites,
        data=data,
        test_data=test_data,
        overrides=overrides(sets),
        evaluate=evaluate,
        statistics=statistics,
    )
    follow = f"fedplat status {shlex.quote(str(hub))} --job {number} --watch"
    say(f"Submitted job {number}." + ("" if wait else f" To follow it: {follow}"))
    if wait:
        try:
            wait_for(folder := HubFolder(hub), number, lambda job: terminal.note(job_line(job)))
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"The job goes on. To follow it: {follow}")
            raise
        show_outcome(folder.run_folder(number))


def jobs(
    place: Annotated[Path, typer.Argument(metavar="PLACE", help="A hub's folder, or a site's file.")],
    job: Annotated[int | None, typer.Argument(help="One job, to see its sites' decisions and its result.")] = None,
    as_json: AsJson = False,
) -> None:
    """List a hub's or a site's jobs."""
    from fedplat.api.hub import job_statuses
    from fedplat.cli.statuses import show_job, show_jobs, show_outcome

    found = job_statuses(place, job)
    if as_json:
        say(json.dumps([own.model_dump() for own in found], indent=2))
    elif job is None or place.is_file():
        show_jobs(found)
    else:
        show_job(found[0])
        show_outcome(place / "runs" / str(job))


def cancel(folder: Folder, job: Annotated[int, typer.Argument(help="The job's number.")]) -> None:
    """Take a job out of the queue, or stop it."""
    fedplat.cancel(folder, job)
    say(f"Cancelled job {job}.")


def audit(
    place: Annotated[Path, typer.Argument(metavar="PLACE", help="A hub's folder, a site's file, or an audit log.")],
    head: Annotated[
        str | None, typer.Option(metavar="HASH", help="A last hash from before, which the log must still hold.")
    ] = None,
    hub: Annotated[
        Path | None, typer.Option(metavar="PLACE", help="The hub's log, to check a site's log against.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check an audit log, and sum it up."""
    from fedplat.cli.statuses import show_audit

    found = fedplat.audit(place, head=head, hub=hub)
    say(json.dumps(found, indent=2)) if as_json else show_audit(found)


def load_test(tokens: Annotated[Path, typer.Argument(help="A file of what `fedplat invite` printed.")]) -> None:
    """Play many sites in one process, to try a hub under load."""
    from fedplat.core.text import read_text

    lines = read_text(tokens, "utf-8", "Name a file of tokens.").splitlines()
    tasks = fedplat.load_test([word for line in lines for word in line.split() if "/" in word])
    say(f"The hub has shut out every site. They finished {counted(tasks, 'task')}.")


COMMANDS: tuple[Callable[..., None], ...] = (hub, invite, submit, jobs, cancel, audit, load_test)
