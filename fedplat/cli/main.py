"""The `fedplat` command. Each subcommand imports what it needs, so that help and errors come at once."""

import functools
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import resources
from pathlib import Path
from typing import Annotated, ParamSpec

import typer

from fedplat.cli import terminal
from fedplat.core import records
from fedplat.core.errors import FedplatError, InputError, describe
from fedplat.core.files import file_in
from fedplat.core.version import __version__

P = ParamSpec("P")

app = typer.Typer(
    help="Federated learning for fleets of unequal clients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Sets = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key. A value that is not TOML is a string."),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write. By default a new one under runs/.")]


def _exits(command: Callable[P, None]) -> Callable[P, None]:
    """Exit with 2 on bad input, 1 on a failed run and 130 when interrupted, and never with a traceback."""

    @functools.wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with terminal.notices():
                command(*args, **kwargs)
        except KeyboardInterrupt as interrupt:
            terminal.complain(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
            raise typer.Exit(130) from None
        except Exception as error:
            if os.environ.get("FEDPLAT_DEBUG"):
                raise
            known = isinstance(error, FedplatError)
            terminal.complain(
                f"Error: {error}" if known else f"Error: {describe(error)}\nFEDPLAT_DEBUG=1 shows the traceback."
            )
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None

    return guarded


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedplat {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    # As under `python -m fedplat`, a `module:name` may lie in the current folder.
    sys.path.append(str(Path.cwd()))


@app.command()
@_exits
def simulate(
    experiment: Annotated[Path | None, typer.Argument(help="An experiment file. Every key has a default.")] = None,
    sets: Sets = None,
    out: Out = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint, or extend a finished run.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only summary.json on standard output.")] = False,
) -> None:
    """Run an experiment in the simulator."""
    from fedplat.cli.progress import RoundDisplay
    from fedplat.experiments import folder as folders
    from fedplat.experiments.layers import parse_assignments
    from fedplat.experiments.loading import Layer

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        resolved, folder = folders.choose(experiment, [Layer.of(parse_assignments(sets or []), "--set")], out, resume)
        try:
            from fedplat.experiments.running import run_experiment

            with RoundDisplay(resolved.rounds) as display:
                run = run_experiment(resolved, folder, resume=resume, on_round=display.show)
        except KeyboardInterrupt as interrupt:
            if folders.holds_run(folder):
                interrupt.add_note(f"To go on: fedplat simulate --resume --out {shlex.quote(str(folder))}")
            raise
    if as_json:
        terminal.say((folder / records.SUMMARY).read_text(encoding="utf-8").rstrip())
    else:
        terminal.show_run(run)


@app.command()
@_exits
def bench(
    suite: Annotated[Path, typer.Argument(help="A suite file.")],
    sets: Sets = None,
    out: Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Keep the finished runs, and finish the others.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the table, as JSON, on standard output.")] = False,
) -> None:
    """Run a suite of variants, and compare them in one table."""
    from fedplat.cli.progress import show_trial
    from fedplat.experiments.benchmarking import run_suite
    from fedplat.experiments.layers import parse_assignments
    from fedplat.experiments.loading import Layer
    from fedplat.reports.comparison import as_text

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        try:
            comparison = run_suite(suite, [Layer.of(parse_assignments(sets or []), "--set")], out, resume, show_trial)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("To go on, add --resume to the same command.")
            raise
    if as_json:
        terminal.say(json.dumps(comparison.rows, indent=2))
    else:
        terminal.show_table(as_text(comparison))
        terminal.say(f"Report: {comparison.path / records.REPORT}")


@app.command()
@_exits
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default report.html, in a single run's folder or else here.")
    ] = None,
    round: Annotated[int | None, typer.Option(metavar="N", help="The round whose timeline is shown.")] = None,
) -> None:
    """Write one offline page for one run or several."""
    from fedplat.reports import page

    terminal.say(f"Report: {page.report(folders, out, round=round)}")


@app.command(name="list")
@_exits
def list_(
    topic: Annotated[
        str | None, typer.Argument(help="One heading, such as planner, recipes, devices or train.")
    ] = None,
) -> None:
    """Show every setting, part and preset."""
    from fedplat.cli.catalogue import catalogue

    terminal.say(catalogue(topic))


@app.command()
@_exits
def init(path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("experiment.toml")) -> None:
    """Write a commented experiment file."""
    path = file_in(path, "experiment.toml")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(resources.files("fedplat.experiments").joinpath("template.toml").read_bytes())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file.") from error
    terminal.say(f"Wrote {path}. Run it with: fedplat simulate {shlex.quote(str(path))}")


def main() -> None:
    # A scheduler's request to stop saves the round, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="fedplat")
