"""An experiment is layers of tables: presets, then the file, then overrides. This lays one over another."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedplat.config.experiment import SLOTS
from fedplat.config.tags import keys_with
from fedplat.config.toml_files import Table, dotted
from fedplat.core import hub_names, usercode
from fedplat.core.errors import InputError
from fedplat.core.settings import NONE, Tag
from fedplat.simulation.fleet import FLEET_WIDE

PRESET_SECTIONS = ("strategy", "fleet")
_PRESET_KEYS = ("strategy.preset", "fleet.preset", "fleet.devices.profile")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_DEEPEST = 32


def parse_assignments(assignments: Iterable[str]) -> Table:
    """The table that `--set KEY=VALUE` options make. A value that is not TOML is a string."""
    table: Table = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not all(key.split(".")):
            raise InputError(f"--set: found {assignment!r}. Write KEY=VALUE, as in --set train.lr=0.05.")
        if "[" in key:
            raise InputError(f"--set: found {key!r}, but an item of a list cannot be set. Set the whole list.")
        try:
            (value,) = tomllib.loads(f"value = {text}").values()
        except (ValueError, RecursionError):
            value = text
        table = overlay(table, tidy({key: value}, Path()))
    return table


def is_path(preset: str) -> bool:
    return preset.lower().endswith((".toml", *TABLE_SUFFIXES)) or "/" in preset or os.sep in preset


def tidy(value: Any, folder: Path, key: str = "", depth: int = 0) -> Any:
    """Bring a layer into one form: dotted keys nested, bare names as tables, paths absolute from `folder`."""
    if depth > _DEEPEST:
        raise InputError(f"{key[:60]}: it is nested more than {_DEEPEST} deep.")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) and key == "strategy.secure":
        value = "masks" if value else "none"
    if isinstance(value, str) and (key in SLOTS or key in PRESET_SECTIONS):
        value = {"kind" if key in SLOTS else "preset": value}
    if isinstance(value, Mapping) and key in keys_with(Tag.USERS_KEYS):
        return {str(name): tidy(item, folder, dotted(key, "each"), depth + 1) for name, item in value.items()}
    if isinstance(value, Mapping):
        table: Table = {}
        for name, item in value.items():
            head, _, rest = str(name).partition(".")
            entry = tidy({rest: item} if rest else item, folder, dotted(key, head), depth + 1)
            table = overlay(table, {head: entry}, key)
        return table
    if isinstance(value, list | tuple):
        return [tidy(item, folder, key, depth + 1) for item in value]
    if isinstance(value, str) and not isinstance(value, usercode.PassedFunction):
        return _anchored(value, folder, key)
    return value


def _anchored(text: str, folder: Path, key: str) -> str:
    try:
        if key == "model.kind" and hub_names.is_pretrained(text):
            return hub_names.relocate(text, folder)
        if key in keys_with(Tag.CODE):
            return usercode.relocate(text, folder)
        if (key in keys_with(Tag.INPUT_PATH) and text != NONE) or (key in _PRESET_KEYS and is_path(text)):
            return str((folder / Path(text).expanduser()).resolve())
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{key}: found {text!r}, which is not a usable path ({error}).") from error
    return text


def overlay(base: Table, layer: Table, key: str = "") -> Table:
    """`base` with `layer` over it. Tables merge, but a part of another kind keeps only what the kinds share."""
    if key in SLOTS and "kind" in base and layer.get("kind", base["kind"]) != base["kind"]:
        base = _kept_across_kinds(base, key, layer["kind"])
    merged = dict(base)
    for name, value in layer.items():
        under = merged.get(name)
        both = (
            isinstance(under, dict) and isinstance(value, dict) and dotted(key, name) not in keys_with(Tag.USERS_KEYS)
        )
        merged[name] = overlay(merged[name], value, dotted(key, name)) if both else value
    return merged


def _kept_across_kinds(base: Table, key: str, kind: object) -> Table:
    """The settings that both kinds inherit from one class, such as `clients`. A path is of one data set only."""
    if hub_names.is_pretrained(base["kind"]) and hub_names.is_pretrained(kind):
        return {name: value for name, value in base.items() if name != "revision"}
    old, new = (SLOTS[key].kinds.get(str(name), object) for name in (base["kind"], kind))
    shared = getattr(next(parent for parent in old.__mro__ if issubclass(new, parent)), "model_fields", ())
    kept = (set(shared) & set(getattr(new, "model_fields", ()))) - {"kind", "path", "test_path"}
    return {name: value for name, value in base.items() if name in kept}


def with_fleet_keys_pushed_down(fleet: Any) -> Any:
    """Where one table has both devices and fleet-wide keys, a device's own value wins."""
    devices = fleet.get("devices") if isinstance(fleet, dict) else None
    if not (isinstance(devices, list) and all(isinstance(device, dict) for device in devices)):
        return fleet
    wide = {key: value for key, value in fleet.items() if key in FLEET_WIDE}
    rest = {key: value for key, value in fleet.items() if key not in wide}
    return {"description": ""} | rest | {"devices": [wide | device for device in devices]}


def flattened(table: Mapping[str, Any], key: str = "", *, lists: bool = True) -> Table:
    """Each value of a nested table under its dotted key. With `lists`, tables in lists are numbered and opened too."""
    flat: Table = {}
    for name, value in table.items():
        if lists and isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            for place, item in enumerate(value):
                flat |= flattened(item, f"{dotted(key, name)}[{place}]")
        elif isinstance(value, dict):
            flat |= flattened(value, dotted(key, name), lists=lists)
        else:
            flat[dotted(key, name)] = value
    return flat
