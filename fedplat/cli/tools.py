"""The commands that look at data, apply a trained model, and measure devices."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import fedplat
from fedplat.cli.common import AsJson, ExperimentFile, Sets, overrides
from fedplat.cli.terminal import say
from fedplat.core.files import check_new, write_new
from fedplat.core.text import as_cell

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A finished run's folder.")]
NewData = Annotated[Path, typer.Argument(metavar="DATA", help="A file or a folder, of the kind that the run had.")]
Cluster = Annotated[int | None, typer.Option(metavar="N", help="Where each cluster has a model, which one.")]
Client = Annotated[int | None, typer.Option(metavar="N", help="Where each client has a model, whose.")]
OwnData = Annotated[Path | None, typer.Option(metavar="PATH", help="One site's own file, in place of data.path.")]


def inspect(
    experiment: Annotated[Path | None, typer.Argument(help="An experiment file, or a table.")] = None,
    sets: Sets = None,
    data: OwnData = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the preprocessing there.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how the data is read and split, with warnings. Trains nothing."""
    from fedplat.cli.results import show_inspection

    with redirect_stdout(sys.stderr):
        found = fedplat.inspect(experiment, data=data, overrides=overrides(sets), save=save)
    say(json.dumps(found, indent=2)) if as_json else show_inspection(found)


def evaluate(
    run: RunFolder,
    data: NewData,
    sets: Sets = None,
    cluster: Cluster = None,
    client: Client = None,
    as_json: AsJson = False,
) -> None:
    """Score a finished run's model on new, labelled data."""
    from fedplat.cli.results import show_scores

    with redirect_stdout(sys.stderr):
        found = fedplat.evaluate(run, data, cluster=cluster, client=client, overrides=overrides(sets))
    say(json.dumps(found, indent=2)) if as_json else show_scores(found)


def predict(
    run: RunFolder,
    data: NewData,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new CSV file. By default standard output.")
    ] = None,
    sets: Sets = None,
    cluster: Cluster = None,
    client: Client = None,
) -> None:
    """Write a finished run's predictions for new data, as CSV."""
    if out is not None:
        check_new(out)
    with redirect_stdout(sys.stderr):
        frame = fedplat.predict(run, data, cluster=cluster, client=client, overrides=overrides(sets))
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = frame[name].map(lambda own: own if isinstance(own, str) else json.dumps(own.tolist()))
        frame[name] = frame[name].map(lambda text: text if re.fullmatch(r"[+-]?[\d.]+", text) else as_cell(text))
    text = frame.to_csv(index=False, float_format="%.7g", lineterminator="\n")
    if out is None:
        say(text.removesuffix("\n"))
    else:
        write_new(out, text)
        say(f"Wrote {len(frame):,} predictions to {out}.")


def export(
    run: RunFolder,
    out: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="By default model.onnx, or the folder model, in the run's folder."),
    ] = None,
    cluster: Cluster = None,
    client: Client = None,
) -> None:
    """Write a finished run's model as ONNX, or a pretrained one in Hugging Face's format, and check it."""
    from fedplat.api.export import export_checked

    path, gap = export_checked(run, out, None, cluster, client)
    say(f"Wrote {path}. Its outputs are PyTorch's to within {gap:.1g}.")


def profile(
    experiment: ExperimentFile = None,
    sets: Sets = None,
    data: OwnData = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new profile.")] = Path("device.toml"),
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time for.")] = 5.0,
) -> None:
    """Time this machine on the experiment's model, and write a device profile."""
    path = fedplat.profile(experiment, out, data=data, overrides=overrides(sets), seconds=seconds)
    say(f"{path.read_text(encoding='utf-8')}Wrote {path}. Name it as the profile of one of a fleet's devices.")


def calibrate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A deployed run's folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new fleet file.")] = Path("fleet.toml"),
) -> None:
    """Turn a deployed run's timings into a fleet file."""
    path = fedplat.calibrate(run, out)
    say(f"Wrote {path}. Try: fedplat simulate EXPERIMENT.toml --dry-run --set {shlex.quote(f'fleet={path}')}")


COMMANDS: tuple[Callable[..., None], ...] = (inspect, evaluate, predict, export, profile, calibrate)
