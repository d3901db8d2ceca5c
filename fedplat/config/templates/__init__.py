"""The files that `fedplat init` writes. None is ever overwritten."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

from fedplat.core.errors import InputError
from fedplat.core.files import file_in
from fedplat.core.run_format import EXPERIMENT

_APP_FILES = ("pyproject.toml", "fedplat_app.py")


def _copy(template: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(resources.files(__name__).joinpath(template).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file.") from error


def write_experiment(path: Path) -> Path:
    _copy(EXPERIMENT, path := file_in(path, EXPERIMENT))
    return path


def write_flower_app(folder: Path) -> list[str]:
    """Returns the names of the new files. An experiment.toml that is there already becomes the app's."""
    if folder.suffix == ".toml":
        raise InputError(f"--flower-app needs a folder, and {folder} is named like a file.")
    for name in _APP_FILES:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists. Name another folder.")
    templates = {name: f"{name}.txt" for name in _APP_FILES}
    if not (folder / EXPERIMENT).exists():
        templates[EXPERIMENT] = EXPERIMENT
    for name, template in templates.items():
        _copy(template, folder / name)
    return list(templates)
