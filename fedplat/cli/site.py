"""The commands of a site's operator."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

import fedplat
from fedplat.cli import terminal
from fedplat.cli.common import AsJson, JsonLogs, Sets, overrides
from fedplat.cli.hub import DataName, Statistics
from fedplat.cli.terminal import say
from fedplat.core.errors import InputError

_DEFAULT = Path("site.toml")
File = Annotated[Path, typer.Argument(metavar="SITE.toml", help="The site's file.")]
OptionalFile = Annotated[Path, typer.Argument(metavar="[SITE.toml]", help="The site's file.")]
Job = Annotated[int, typer.Argument(help="The job's number.")]


def enrol(
    token: Annotated[str, typer.Argument(help="The one-time token from the hub.")],
    file: OptionalFile = _DEFAULT,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="A table or an .npz file, and the name that jobs use for it."),
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="NAMES", help="A table's columns that jobs may use, with commas; or all.")
    ] = None,
    auto_approve: Annotated[
        bool, typer.Option("--auto-approve", help="Take any job that the policy allows, without asking.")
    ] = False,
) -> None:
    """Make a site's key and file, and have the hub allow the key."""
    pairs = [[part.strip() for part in entry.partition("=")] for entry in data or ()]
    for name, equals, path in pairs:
        if not name or (equals and not path) or (not equals and Path(name).exists()):
            raise InputError(f"--data: found {name + equals + path!r}. Write NAME=PATH, as in patients=clinic.csv.")
    listed = None if columns is None else [name.strip() for name in columns.split(",") if name.strip()]
    own = {name: path or None for name, _, path in pairs}
    name = fedplat.enrol(
        token, file, data=own, columns="all" if listed == ["all"] else listed, auto_approve=auto_approve
    )
    say(f"Enrolled as {name}. Read {file}, and then start the site: fedplat site {shlex.quote(str(file))}")


def site(file: OptionalFile = _DEFAULT, json_logs: JsonLogs = False) -> None:
    """Stay up, and run those of a hub's jobs that the site's file allows."""
    from fedplat.cli.approvals import Approvals

    terminal.log_as_json(json_logs)
    fedplat.site(file, on_waiting=Approvals(file, asks=not json_logs).add)


def approve(file: File, job: Job) -> None:
    """Let a site take a job that waits for approval."""
    fedplat.approve(file, job)
    say(f"Approved job {job}.")


def decline(file: File, job: Job) -> None:
    """Have a site refuse a job, or leave it."""
    fedplat.decline(file, job)
    say(f"Declined job {job}.")


def preview(
    file: File,
    job: Annotated[str, typer.Argument(help="The number of a job that has been offered, or an experiment file.")],
    sets: Sets = None,
    data: DataName = None,
    statistics: Statistics = False,
    as_json: AsJson = False,
) -> None:
    """Show what a job would send, with nothing sent."""
    from fedplat.cli.statuses import show_preview

    own = int(job) if job.isascii() and job.isdecimal() else job
    found = fedplat.preview(file, own, data=data, overrides=overrides(sets), statistics=statistics)
    say(json.dumps(found, indent=2)) if as_json else show_preview(found)


def allow(
    file: File, name: Annotated[str, typer.Argument(help="file.py:name, module:name, hf:NAME, or a file of weights.")]
) -> None:
    """List code or a pretrained model that jobs may name."""
    say(f"{file} lists {name}, with the hash {fedplat.allow(file, name)[:12]}.")


def renew(file: OptionalFile = _DEFAULT) -> None:
    """Replace a site's key, while it runs too."""
    fedplat.renew(file)
    say("The site has a new key, and the hub has retired the old one.")


COMMANDS: tuple[Callable[..., None], ...] = (enrol, site, approve, decline, preview, allow, renew)
