"""What the commands share: options, exit statuses, and showing a run as it goes."""

import functools
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec

import typer

from fedplat.cli import terminal
from fedplat.core import run_format
from fedplat.core.errors import FedplatError, InputError, describe

if TYPE_CHECKING:
    from fedplat.api.overrides import SetOptions
    from fedplat.config.experiment import Experiment
    from fedplat.config.load import Layer
    from fedplat.core.run_format import RoundRecord

P = ParamSpec("P")
Show = Callable[["RoundRecord"], None]

ExperimentFile = Annotated[Path | None, typer.Argument(help="An experiment file. Every key has a default.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint, or extend a finished run.")]
Json = Annotated[bool, typer.Option("--json", help="Print only summary.json on standard output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]
Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key. A value that is not TOML is a string."),
]
JsonLogs = Annotated[bool, typer.Option("--json-logs", help="Write each line of the log as a JSON object.")]
Health = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="For gRPC health checks. By default the next port, on loopback.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Run selection, planning and the clock, with no training.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write. By default a new one under runs/.")]


def exits(command: Callable[P, None]) -> Callable[P, None]:
    """Exit with 2 on bad input, 1 on a failed run and 130 when interrupted, and never with a traceback."""

    @functools.wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with terminal.notices():
                command(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            terminal.note(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
            raise typer.Exit(130) from None
        except Exception as error:
            if os.environ.get("FEDPLAT_DEBUG"):
                raise
            known = isinstance(error, FedplatError)
            cause = str(error) if known else f"{describe(error)}\nFEDPLAT_DEBUG=1 shows the traceback."
            terminal.note(f"Error: {cause}", "error")
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None

    return guarded


def overrides(sets: list[str] | None) -> "SetOptions":
    from fedplat.api.overrides import SetOptions
    from fedplat.config.merge import parse_assignments

    return SetOptions(parse_assignments(sets or []))


def set_layers(sets: list[str] | None, **options: tuple[str, Any]) -> list["Layer"]:
    """The layers of `--set`, and of options that each stand for a dotted key."""
    from fedplat.config.load import Layer

    given = ((name, key, value) for name, (key, value) in options.items() if value is not None)
    shorthands = [Layer.of({key: value}, f"--{name.replace('_', '-')}") for name, key, value in given]
    return [Layer.of(overrides(sets), "--set"), *shorthands]


@contextmanager
def shown_run(
    source: Path | None, layers: list["Layer"], out: Path | None, resume: bool, as_json: bool, again: str
) -> Iterator[tuple["Experiment", Path, Show]]:
    """Gives the experiment, its folder and a display of its rounds. Once the body has run it, shows the result.

    `again` is the command that goes on with an interrupted run, but for --resume and --out.
    """
    from fedplat.cli.progress import RoundDisplay
    from fedplat.runner import folder as folders

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        experiment, folder = folders.choose(source, layers, out, resume)
        try:
            with folders.discarded_if_unused(folder), RoundDisplay(experiment.rounds) as display:
                yield experiment, folder, display.show
        except KeyboardInterrupt as interrupt:
            if folders.holds_run(folder):
                interrupt.add_note(f"To go on: fedplat {again} --resume --out {shlex.quote(str(folder))}")
            raise
    show_result(folder, as_json)


def show_result(folder: Path, as_json: bool) -> None:
    from fedplat.cli.results import show_run
    from fedplat.reports.run import load_run

    if as_json:
        terminal.say((folder / run_format.SUMMARY).read_text(encoding="utf-8").rstrip())
    else:
        show_run(load_run(folder))
