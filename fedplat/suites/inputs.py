"""The user's files that an experiment reads: to notice an edit to them, and to carry them to another machine."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.config.inputs import files_of, is_code, rewritten
from fedplat.config.tags import keys_with
from fedplat.config.toml_files import Table, dotted
from fedplat.core import usercode
from fedplat.core.errors import InputError
from fedplat.core.settings import Tag
from fedplat.runner.migrations import as_first_released

#: The content of each of a user's modules, as this process has seen it.
_CODE_DIGESTS: dict[Path, bytes] = {}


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
        digest = self._private_digest if experiment.privacy.is_asked_for else self._digest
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
