"""From what a user gives to a validated experiment. Nothing here imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedplat.config import compatibility, presets
from fedplat.config.experiment import Experiment, spelt_out
from fedplat.config.merge import flattened, overlay, tidy, with_fleet_keys_pushed_down
from fedplat.config.toml_files import Document, Table, is_within, validate
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike
from fedplat.server.strategy import Strategy
from fedplat.simulation.fleet import FLEET_WIDE

#: The path of a TOML file, or the same settings as a mapping.
Source = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    """Some settings, and a way to say where one of them was written."""

    table: Table
    place: Callable[[str], str]
    #: Whether its tables take the place of those below, where otherwise they merge.
    whole: bool = False
    #: The keys that such a table keeps of the one below.
    keeps: tuple[str, ...] = ()

    @classmethod
    def replacing(cls, section: str, table: Table, keeps: tuple[str, ...] = ()) -> Layer:
        return cls({section: table}, lambda key: "", whole=True, keeps=keeps)

    @classmethod
    def of(cls, source: Source, origin: str = "", folder: Path = Path()) -> Layer:
        """A file's paths are relative to the file, and a mapping's to `folder`."""
        if isinstance(source, Mapping):
            return cls(tidy(source, folder), lambda key: origin)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"found a {type(source).__name__}, but settings are the path of a file, or a dict.")
        document = Document.read(Path(source))
        return cls(tidy(document.table, document.path.parent), document.place)


def resolve(layers: Sequence[Layer]) -> Experiment:
    """Lay `layers` over each other, the last on top, and those over their presets."""

    def place(key: str) -> str:
        for layer in reversed(layers):
            if any(is_within(name, key) or is_within(key, name) for name in flattened(layer.table)):
                return layer.place(key)
        return ""

    table: Table = {}
    for layer in layers:
        own, under = dict(layer.table), table.get("fleet")
        if isinstance(fleet := own.get("fleet"), dict) and "devices" in fleet:
            # What lower layers say of every device gives way to what this one says of each.
            wide = {key: under.pop(key) for key in FLEET_WIDE if key in under} if isinstance(under, dict) else {}
            own["fleet"] = with_fleet_keys_pushed_down(wide | fleet)
        elif isinstance(fleet, dict):
            own["fleet"] = dict(fleet)
        for name in own if layer.keeps else ():
            below = table[name] if isinstance(table.get(name), dict) else {}
            own[name] = {key: below[key] for key in layer.keeps if key in below} | own[name]
        table = table | own if layer.whole else overlay(_without_former_presets(table, own), own)
    for section, expand in (("strategy", presets.with_recipe), ("fleet", presets.with_fleet)):
        if isinstance(given := table.get(section, {}), dict):
            table[section] = expand(given, place)
    compatibility.check(experiment := validate(Experiment, table, place), place)
    return experiment.with_defaults()


def _without_former_presets(base: Table, layer: Table) -> Table:
    """Drop what only restates a preset that `layer` replaces. A stored experiment restates all of it."""

    def replaced(section: str) -> bool:
        old, new = base.get(section), layer.get(section)
        return (
            isinstance(old, dict)
            and isinstance(new, dict)
            and new.get("preset", old.get("preset")) != old.get("preset")
        )

    base = dict(base)
    if replaced("fleet"):
        base["fleet"] = {key: value for key, value in base["fleet"].items() if key not in ("devices", "description")}
    if replaced("strategy") and "preset" in base["strategy"]:
        former: Table = {}
        with suppress(InputError):
            recipe = presets.with_recipe({"preset": base["strategy"]["preset"]}, lambda key: "")
            former = _as_stored(validate(Strategy, recipe, lambda key: ""), base["strategy"])
        base["strategy"] = {key: value for key, value in base["strategy"].items() if former.get(key) != value}
    return base


def _as_stored(strategy: Strategy, stored: Table) -> Table:
    """A strategy's table, with the values of `stored` for the settings that a run fills in."""
    table: Table = spelt_out(strategy.model_dump(mode="json"))
    for name, part in strategy.for_run(1).parts.items():
        filled = [key for key, value in part if value != getattr(strategy.parts[name], key)]
        if isinstance(own := stored.get(name), dict):
            table[name] |= {key: own.get(key) for key in filled}
    return table
