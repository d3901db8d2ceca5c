"""Recipes, fleets, device profiles and suites: the shipped ones by name, and a user's own by path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedplat.clients.devices import Device
from fedplat.config.fleet_tables import read_fleet
from fedplat.config.merge import TABLE_SUFFIXES, is_path, overlay, tidy, with_fleet_keys_pushed_down
from fedplat.config.toml_files import Document, Table, dotted, located, validate
from fedplat.core.errors import InputError, suggest
from fedplat.core.settings import NONE
from fedplat.server import strategy
from fedplat.server.strategy import Strategy
from fedplat.simulation.fleet import FLEET_WIDE, Fleet

Place = Callable[[str], str]

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package. A checkout has them at its top, where users edit them.
_ROOT = _PACKAGE / "_presets" if (_PACKAGE / "_presets").is_dir() else _PACKAGE.parent


@dataclass(frozen=True)
class PresetFolder:
    noun: str
    folder: Path

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.toml"))

    def open(self, name: object, key: str = "", place: Place = lambda key: "") -> Document:
        """The preset that `key` names."""
        if isinstance(name, str) and is_path(name):
            read = read_fleet if self is FLEETS and name.lower().endswith(TABLE_SUFFIXES) else Document.read
            document = read(Path(name)) if Path(name).is_file() else None
            if document and document.table:
                return document
            problem = f"{name} holds no settings." if document else f"there is no file {name}."
        elif name in self.names():
            return Document.read(self.folder / f"{name}.toml")
        else:
            problem = (
                f"unknown {self.noun} {name!r}. {suggest(str(name), self.names())} Or give the path of a .toml file."
            )
        raise InputError(located(place(key), key, problem))


RECIPES = PresetFolder("recipe", _ROOT / "strategies")
FLEETS = PresetFolder("fleet", _ROOT / "clients" / "fleets")
SUITES = PresetFolder("suite", _ROOT / "benchmarks" / "suites")
DEVICES = PresetFolder("device", _ROOT / "clients" / "devices")


def _own_table(document: Document, section: str) -> Table:
    if "preset" in document.table:
        raise InputError(
            located(document.place("preset"), "preset", "a preset cannot build on another. Copy its keys.")
        )
    table: Table = tidy(document.table, document.path.parent, section)
    return table


def _is_spent(preset: object, spelt_out: bool) -> bool:
    """Whether there is no preset to read. A stored experiment spells everything out, and outlives its files."""
    gone = isinstance(preset, str) and is_path(preset) and not Path(preset).exists()
    return preset is None or preset == NONE or (spelt_out and gone)


def with_recipe(table: Table, place: Place) -> Table:
    """A [strategy] table laid over its recipe."""
    preset = table.get("preset", "fedavg")
    parts = (table.get(slot.key.removeprefix("strategy.")) for slot in strategy.SLOTS)
    if _is_spent(preset, all(isinstance(part, dict) and "kind" in part for part in parts)):
        return table
    document = RECIPES.open(preset, "strategy.preset", place)
    recipe = _own_table(document, "strategy")
    validate(Strategy, recipe, document.place)
    return overlay(recipe, table, "strategy")


def with_fleet(table: Table, place: Place) -> Table:
    """A [fleet] table laid over its preset, with each device's profile and the fleet-wide keys filled in."""
    preset = table.get("preset", None if "devices" in table else "uniform")
    under: Table = {}
    if not _is_spent(preset, "devices" in table):
        document = FLEETS.open(preset, "fleet.preset", place)
        under = _with_profiles(with_fleet_keys_pushed_down(_own_table(document, "fleet")), document.place, "")
        validate(Fleet, under, document.place)
    return _with_profiles(overlay(under, table | {"preset": preset}, "fleet"), place, "fleet")


def _with_profiles(fleet: Table, place: Place, section: str) -> Table:
    wide = {key: value for key, value in fleet.items() if key in FLEET_WIDE}
    validate(Device, wide, place, section)
    devices = fleet.get("devices", [{}])
    if isinstance(devices, list):
        keys = (dotted(section, f"devices[{number}].profile") for number in range(len(devices)))
        devices = [_with_profile(device, wide, key, place) for device, key in zip(devices, keys, strict=True)]
    return {key: value for key, value in fleet.items() if key not in wide} | {"devices": devices}


def _with_profile(device: Any, wide: Table, key: str, place: Place) -> Any:
    if not isinstance(device, dict):
        return device
    own = {name: value for name, value in device.items() if name != "profile"}
    if "profile" not in device:
        return own | wide
    document = DEVICES.open(device["profile"], key, place)
    validate(Device, document.table, document.place)
    return {"name": document.path.stem} | document.table | own | wide
