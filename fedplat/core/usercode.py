"""Loads the object that a user names as `file.py:name` or `package.module:name`."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from fedplat.core.errors import InputError, describe, suggest

#: Stands for the module of a function that no import would find.
UNNAMED = "python"
_FILE_PREFIX = "_fedplat_user_"


class PassedFunction(str):
    """The name of a function that was passed from Python, which holds the function itself."""

    target: object

    @classmethod
    def of(cls, target: object) -> PassedFunction:
        name, module = getattr(target, "__name__", type(target).__name__), getattr(target, "__module__", "")
        is_importable = getattr(sys.modules.get(module), name, None) is target
        given = cls(f"{module if is_importable else UNNAMED}:{name.strip('<>')}")
        given.target = target
        return given


def is_reference(text: str) -> bool:
    return ":" in text or text.endswith(".py")


def is_named_file(module: str) -> bool:
    """Whether a module of this name is a file that a reference named. Only such a one is run again after an edit."""
    return module.startswith(_FILE_PREFIX)


def relocate(reference: str, folder: Path) -> str:
    """Make the file in a reference absolute, taking it as relative to `folder`."""
    where, _, name = reference.rpartition(":")
    return f"{(folder / Path(where).expanduser()).resolve()}:{name}" if where.endswith(".py") else reference


def without_folder(reference: str) -> str:
    """What stays the same in a reference when its file moves."""
    where, _, name = reference.rpartition(":")
    return f"{Path(where).name}:{name}" if where.endswith(".py") else reference


def load(reference: str) -> object:
    if isinstance(reference, PassedFunction):
        return reference.target
    where, _, name = reference.rpartition(":")
    if where == UNNAMED:
        raise InputError(f"{name} was passed from Python, and has to be passed again. A file.py:name would not.")
    if not where or not name.isidentifier():
        raise InputError(f"found {reference!r}. Name your own code as 'file.py:name' or 'module:name'.")
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"there is no file {where}.")
    try:
        if where.endswith(".py"):
            module = _run_file(Path(where).resolve(), Path(where).read_bytes())
        else:
            module = importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError(f"could not import {where}: {describe(error)}") from error
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{where} defines no {name!r}. {suggest(name, own)}")
    return getattr(module, name)


@functools.cache
def _run_file(path: Path, source: bytes) -> ModuleType:
    """Import a file once for each version of its text. As under `python file.py`, it can import its neighbours."""
    name = f"{_FILE_PREFIX}{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # The spec's loader would trust its cached bytecode after an edit of the same length within the same second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def call(function: Callable[..., Any], offered: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    """Call it with `arguments`, and with those of `offered` that it has a parameter for."""
    parameters = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in parameters} | dict(arguments))
