"""Which folder a run may write to, and whether what is there belongs to the same experiment."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, Source, resolve
from fedplat.config.merge import flattened
from fedplat.config.tags import has_tag, keys_with
from fedplat.core import hub_names, run_format, usercode
from fedplat.core.errors import InputError
from fedplat.core.files import LOCK, PathLike, is_vacant, locked, numbered_folder, user_path, write_atomically
from fedplat.core.settings import Tag
from fedplat.reports.run import load_run
from fedplat.runner import migrations

#: The entry of a run's identity that stands for its data.
DATA_HASH = "the data"
_HEADING = "# Written by fedplat: every setting of this run."


def choose(
    source: Source | None, overrides: list[Layer], out: PathLike | None, resume: bool
) -> tuple[Experiment, Path]:
    """The experiment to run and its folder. A resume that names no experiment takes the stored one."""
    name = Path(source).stem if isinstance(source, str | os.PathLike) else "experiment"
    folder = user_path(out) if out is not None else numbered_folder(name, resume=True) if resume else None
    if resume and folder is not None and not is_vacant(folder) and holds_run(folder):
        layers = [Layer.of(folder / run_format.EXPERIMENT if source is None else source), *overrides]
        return migrations.resumed(layers, folder), folder
    experiment = resolve([*([] if source is None else [Layer.of(source)]), *overrides])
    return experiment, folder or numbered_folder(name, resume=False)


def holds_run(folder: Path) -> bool:
    stored = folder / run_format.EXPERIMENT
    signed = stored.is_file() and stored.read_bytes().startswith(_HEADING.encode())
    return signed or all((folder / name).is_file() for name in (run_format.SETUP, run_format.ROUNDS, run_format.TASKS))


@contextmanager
def claimed(folder: Path, resume: bool, is_ours: Callable[[Path], bool] = holds_run) -> Iterator[None]:
    """Be the only writer of `folder`. One that was made for nothing is removed again."""

    def check() -> None:
        if is_vacant(folder):
            return
        if not is_ours(folder):
            raise InputError(f"{folder} is not empty, and its files are not fedplat's. Choose another folder.")
        if not resume:
            raise InputError(f"{folder} already holds a run. Add --resume to go on with it, or choose another folder.")

    check()
    users_own = folder.exists() and not (folder / LOCK).exists()
    with locked(folder):
        check()
        try:
            yield
        finally:
            with suppress(OSError):
                if is_vacant(folder):
                    (folder / LOCK).unlink(missing_ok=True)
                    if not users_own:
                        folder.rmdir()


@contextmanager
def discarded_if_unused(folder: Path) -> Iterator[None]:
    """Give back a numbered folder that `choose` made, if the input is refused before the folder is claimed."""
    try:
        yield
    except InputError:
        if (folder / LOCK).exists():
            with suppress(InputError), claimed(folder, resume=False):
                pass
        raise


def store_experiment(folder: Path, experiment: Experiment) -> None:
    write_atomically(folder / run_format.EXPERIMENT, f"{_HEADING}\n{tomli_w.dumps(experiment.table())}")


def identity_of(experiment: Experiment) -> dict[str, Any]:
    """The settings that decide a run's weights and records, by dotted key. The data's hash stands in for its path."""
    settings = {
        key: _wherever(value) if key in keys_with(Tag.CODE) or key in keys_with(Tag.INPUT_PATH) else value
        for key, value in flattened(experiment.table()).items()
        if not has_tag(key, Tag.FREE_ON_RESUME, Tag.NO_EFFECT)
    }
    # What adds keys, rather than changing one, must show too.
    fleet, arguments = experiment.fleet, experiment.model.model_extra or {}
    return settings | {
        "labels.drift, in its length,": len(experiment.labels.drift),
        "the fleet": [len(fleet.devices), list(fleet.changes)],
        "the list of edges": [[len(edge.slowdowns), len(edge.failures)] for edge in fleet.edges],
        "the list of the model's arguments": sorted(flattened(arguments)),
    }


def _wherever(value: Any) -> Any:
    """What stays the same of a file's path, or of references to code, when they move."""
    if isinstance(value, list):
        return list(map(_wherever, value))
    if not isinstance(value, str):
        return value
    if hub_names.is_pretrained(value):
        return hub_names.without_folder(value)
    return usercode.without_folder(value) if ".py:" in value else Path(value).name


def check_same(stored: dict[str, Any], wanted: dict[str, Any], path: Path) -> None:
    """Refuse to go on from another experiment. A key that only one side has is a newer setting, or follows a kind."""
    differing = [key for key in stored if key in wanted and stored[key] != wanted[key]]
    if not differing:
        return
    # A changed setting also changes the hashes, and is the better explanation.
    settings = [f"{key} was {stored[key]!r} and is now {wanted[key]!r}" for key in differing if " " not in key]
    reasons = settings[:3] or [f"{key} differs" for key in differing]
    raise InputError(f"{path} is from another experiment: {'; '.join(reasons)}. Undo that, or choose another folder.")


def check_start_over(folder: Path, wanted: dict[str, Any], rounds: int) -> None:
    """With no checkpoint a resume starts over, which must only lose what it will make again."""
    if (folder / run_format.ROUNDS).is_file() and (past := load_run(folder)).rounds:
        check_same(past.setup["identity"], wanted, folder)
        check_not_shorter(folder, len(past.rounds), rounds)


def check_not_shorter(folder: Path, done: int, rounds: int) -> None:
    if rounds < done:
        raise InputError(f"rounds: found {rounds}, but {folder} has already run {done}. Use at least that.")
