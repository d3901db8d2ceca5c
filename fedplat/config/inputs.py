"""Finds the paths and the code that an experiment names, and the files behind them."""

from __future__ import annotations

import importlib.util
import modulefinder
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedplat.config.tags import keys_with
from fedplat.config.toml_files import dotted
from fedplat.core import hub_names, run_format, usercode
from fedplat.core.errors import InputError
from fedplat.core.settings import NONE, Tag

_LIBRARIES = tuple(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib"))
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
                raise InputError(f"{key}: {text} is in no file, so nothing can tell when it changes. Define it in one.")
            return Path(origin).resolve().parent, [Path(origin).resolve()]
        if origin is None or any((script := Path(origin).resolve()).is_relative_to(lib) for lib in _LIBRARIES):
            return None
        folder = script.parents[where.count(".") + (script.name == "__init__.py")]
    finder = modulefinder.ModuleFinder([str(folder)], excludes=["fedplat"])
    with suppress(ImportError, SyntaxError, OSError, AttributeError):
        finder.run_script(where) if where.endswith(".py") else finder.import_hook(where)
    imported = (getattr(module, "__file__", None) for module in finder.modules.values())
    return folder, sorted({script, *(Path(file) for file in imported if file)})
