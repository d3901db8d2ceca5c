"""The `fedplat` command. Each subcommand imports what it needs, so that help and errors come at once."""

import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, cast

import typer
import typer.core
import typer.utils

import fedplat
from fedplat.cli import deploy, hub, site, suites, terminal, tools
from fedplat.cli.common import (
    DryRun,
    ExperimentFile,
    Json,
    Out,
    Resume,
    Sets,
    exits,
    set_layers,
    show_result,
    shown_run,
)
from fedplat.config import compatibility
from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.version import __version__

# With Rich installed, Typer 0.20 puts a backslash before each [default] even in plain help.
typer.core.HAS_RICH = False


class _Commands(typer.core.TyperGroup):
    """Under Click 8.5, Typer 0.20 loses the help of positional arguments. This puts it back."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for command in self.commands.values():
            # Click would list them a second time.
            vars(command)["format_arguments"] = lambda context, formatter: None
            declared = typer.utils.get_params_from_function(cast(Callable[..., Any], command.callback))
            for argument in command.params:
                if isinstance(argument, typer.core.TyperArgument):
                    argument.help = declared[str(argument.name)].default.help


app = typer.Typer(
    cls=_Commands,
    help="Federated learning for fleets of unequal clients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
@exits
def simulate(
    experiment: ExperimentFile = None,
    sets: Sets = None,
    out: Out = None,
    resume: Resume = False,
    as_json: Json = False,
    dry_run: DryRun = False,
    flower_app: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run this Flower app, unmodified, on the experiment's fleet.")
    ] = None,
) -> None:
    """Run an experiment in the simulator."""
    if flower_app is not None:
        if dry_run:
            raise InputError("--dry-run: a Flower app does its own training, so fedplat cannot leave that out.")
        _simulate_flower_app(flower_app, experiment, sets, out, resume, as_json)
        return
    again = "simulate --dry-run" if dry_run else "simulate"
    with shown_run(experiment, set_layers(sets), out, resume, as_json, again) as (resolved, folder, show):
        if dry_run:
            compatibility.check_dry(resolved)

        from fedplat.runner import run, simulated

        backend = simulated.DryRun() if dry_run else None
        run.run_experiment(resolved, folder, resume=resume, on_round=show, backend=backend)


def _simulate_flower_app(
    project: Path, experiment: Path | None, sets: list[str] | None, out: Path | None, resume: bool, as_json: bool
) -> None:
    from fedplat.runner.folder import choose

    if resume:
        raise InputError("--resume: a Flower app holds its own state, so fedplat cannot resume it.")
    resolved, folder = choose(experiment, set_layers(sets), out, resume)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        from fedplat.api.flower_grid import run_project

        run_project(project, resolved, folder)
    show_result(folder, as_json)


for command in (*deploy.COMMANDS, *hub.COMMANDS, *site.COMMANDS, suites.bench, *tools.COMMANDS):
    app.command()(exits(command))


@app.command()
@exits
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or one suite's folder.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default report.html, in a single run's folder or else here.")
    ] = None,
    round: Annotated[int | None, typer.Option(metavar="N", help="The round whose timeline is shown.")] = None,
) -> None:
    """Write one offline page for one run or several."""
    terminal.say(f"Report: {fedplat.report(folders, out, round=round)}")


@app.command(name="list")
@exits
def list_(
    topic: Annotated[
        str | None, typer.Argument(help="One heading, such as planner, recipes, devices or train.")
    ] = None,
) -> None:
    """Show every setting, part and preset."""
    from fedplat.cli.catalogue import catalogue

    terminal.say(catalogue(topic))


@app.command()
@exits
def init(
    path: Annotated[Path | None, typer.Argument(help="The file to write. By default experiment.toml.")] = None,
    flower_app: Annotated[
        bool,
        typer.Option("--flower-app", help="Make the folder PATH an app for `flwr run`, around its experiment.toml."),
    ] = False,
) -> None:
    """Write a commented experiment file, or a Flower app."""
    from fedplat.config import templates

    if flower_app:
        folder = path or Path("fedplat-app")
        written = ", ".join(templates.write_flower_app(folder))
        terminal.say(
            f"Wrote {written} in {folder}. Run it with: flwr run {shlex.quote(str(folder))} YOUR_SUPERLINK --stream"
        )
    else:
        path = templates.write_experiment(path or Path(run_format.EXPERIMENT))
        terminal.say(f"Wrote {path}. Run it with: fedplat simulate {shlex.quote(str(path))}")


def main() -> None:
    # A scheduler's request to stop saves the round, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="fedplat")
