"""The user's files that an experiment reads: to notice an edit to them, and to carry them to another machine."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import modulefinder
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.config.tags import keys_with
from fedplat.config.toml_files import Table, dotted
from fedplat.core import hub_names, run_format, usercode
from fedplat.core.errors import InputError
from fedplat.core.settings import NONE, Tag
from fedplat.runner.migrations import as_first_released

_LIBRARIES = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
#: The content of each of a user's modules, as this process has seen it.
_CODE_DIGESTS: dict[Path, bytes] = {}
#: Given a dotted key and the path or reference there, what to put in its place.
Rewrite = Callable[[str, str], str]


def rewritten(value: Any, rewrite: Rewrite, key: str = "") -> Any:
    """An experiment's table with each path, and each reference to code, rewritten."""
    if isinstance(value, dict):
        return {name: rewritten(item, rewrite, dotted(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [rewritten(item, rewrite, key) for item in value]
    if key == "model.kind" and hub_names.is_pretrained(value):
        folder = hub_names.folder_of(value)
        return value if folder is None else hub_names.PREFIX + rewrite(key, str(folder))
    is_named = isinstance(value, str) and value != NONE
    return rewrite(key, value) if is_named and (key in keys_with(Tag.INPUT_PATH) or is_code(key, value)) else value


def is_code(key: str, text: str) -> bool:
    return key in keys_with(Tag.CODE) and usercode.is_reference(text)


def code_references(table: Table) -> list[str]:
    found = []

    def note(key: str, text: str) -> str:
        if is_code(key, text):
            found.append(text)
        return text

    rewritten(table, note)
    return found


def is_importable(reference: str) -> bool:
    """Whether another process would find the same code. A part passed from Python may be a script's or a function's."""
    where = reference.rpartition(":")[0]
    with suppress(InputError, ImportError, ValueError):
        if where.endswith(".py") or (where != "__main__" and importlib.util.find_spec(where)):
            return usercode.load(reference) is not None
    return False


def files_of(key: str, text: str) -> tuple[Path, list[Path]] | None:
    """A folder, and the files under it that `text` stands for. None for code that is installed."""
    if not is_code(key, text):
        path = Path(text)
        if key == "train.start_from" and path.is_dir():
            return path.parent, [path / run_format.MODEL]
        return path.parent, sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]
    where = text.rpartition(":")[0]
    script, folder = Path(where), Path(where).parent
    if not where.endswith(".py"):
        origin = getattr(sys.modules.get(where), "__file__", None)
        with suppress(ImportError, ValueError):
            origin = origin or getattr(importlib.util.find_spec(where), "origin", None)
        if where == "__main__":
            if origin is None:
                raise InputError(f"{key}: a suite cannot tell when {text} changes. Define it in a file.")
            return Path(origin).resolve().parent, [Path(origin).resolve()]
        if origin is None or any((script := Path(origin).resolve()).is_relative_to(lib) for lib in _LIBRARIES):
            return None
        folder = script.parents[where.count(".") + (script.name == "__init__.py")]
    finder = modulefinder.ModuleFinder([str(folder)], excludes=["fedplat"])
    with suppress(ImportError, SyntaxError, OSError, AttributeError):
        finder.run_script(where) if where.endswith(".py") else finder.import_hook(where)
    imported = (getattr(module, "__file__", None) for module in finder.modules.values())
    return folder, sorted({script, *(Path(file) for file in imported if file)})


def _check_current(file: Path, digest: bytes) -> None:
    """Python imports a module once. After an edit, runs of the old code would be stored under the new code's name."""
    modules = (module for name, module in list(sys.modules.items()) if not usercode.is_named_file(name))
    is_imported = any(vars(module).get("__file__") == str(file) for module in modules if isinstance(module, ModuleType))
    if is_imported and _CODE_DIGESTS.get(file, digest) != digest:
        raise InputError(f"{file} has changed since this process imported it. Restart Python, and run the suite again.")
    _CODE_DIGESTS[file] = digest


class RunNamer:
    """Names a run by all that decides its numbers. Files count by their content, wherever they lie."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    def name(self, experiment: Experiment, is_dry: bool) -> str:
        digest = self._private_digest if experiment.privacy.is_on else self._digest
        table = dict(_without(_with_idle_settings_off(rewritten(experiment.table(), digest), experiment), ""))
        return hashlib.sha256(json.dumps([table, is_dry], sort_keys=True).encode()).hexdigest()[:16]

    def _private_digest(self, key: str, text: str) -> str:
        """A private run's name must not tell whether a guess at its data is right, so that counts by its date."""
        if key != "data.path" or not Path(text).exists():
            return self._digest(key, text)
        _, files = files_of(key, text) or (Path(), [])
        return repr([(file.name, file.stat().st_mtime_ns) for file in files])

    def _digest(self, key: str, text: str) -> str:
        if text not in self._digests:
            digest = hashlib.sha256(usercode.without_folder(text).encode() if is_code(key, text) else b"")
            folder, files = files_of(key, text) or (Path(), [])
            for file in files:
                try:
                    with file.open("rb") as content:
                        name = file.relative_to(folder).parts[1:]
                        digest.update(repr(name).encode() + (own := hashlib.file_digest(content, "sha256").digest()))
                    if is_code(key, text):
                        _check_current(file, own)
                except OSError as error:
                    raise InputError(f"{key}: cannot read {file}: {error.strerror}.") from error
            self._digests[text] = digest.hexdigest()
        return self._digests[text]


def _with_idle_settings_off(table: Table, experiment: Experiment) -> Table:
    """Settings that cannot change this run must not change its name."""
    strategy = experiment.strategy
    if strategy.codec.is_plain and strategy.downlink.is_plain:
        table["fleet"]["devices"] = [device | {"codec_ns": 0.0} for device in table["fleet"]["devices"]]
    if not strategy.schedule.is_asynchronous and "damping" in table["strategy"]["optimizer"]:
        table["strategy"]["optimizer"]["damping"] = 0.0
    return table


def _without(table: Table, key: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if dotted(key, name) not in keys_with(Tag.NO_EFFECT):
            own = dict(_without(value, name)) if isinstance(value, dict) and not key else value
            yield name, as_first_released(name, own)
