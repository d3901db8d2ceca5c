"""Loads the object that a user names as `file.py:name` or `package.module:name`."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from fedplat.core.errors import InputError, describe, suggest

#: Stands for the module of a function that no import would find.
UNNAMED = "python"
#: The modules that users' files have imported from beside them, and each one's file as it was then.
_NEIGHBOURS: dict[str, tuple[Path, object]] = {}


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
            _forget_if_edited()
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
    module = ModuleType(f"_fedplat_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    before = set(sys.modules)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    for name in sys.modules.keys() - before:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if file.is_relative_to(path.parent / name.partition(".")[0]) or file == path.with_name(f"{name}.py"):
            _NEIGHBOURS[name] = file, _stamp(file)
    return module


def _stamp(file: Path) -> object:
    return (status.st_mtime_ns, status.st_size) if file.exists() and (status := file.stat()) else None


def _forget_if_edited() -> None:
    """Python would go on with the old text of a neighbour, in a session that outlasts an edit."""
    if any(_stamp(file) != stamp for file, stamp in _NEIGHBOURS.values()):
        for name, (file, _) in _NEIGHBOURS.items():
            sys.modules.pop(name, None)
            # Its bytecode would pass for current after an edit of the same length, within the same second.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(file)).unlink()
        _NEIGHBOURS.clear()
        _run_file.cache_clear()
        importlib.invalidate_caches()
