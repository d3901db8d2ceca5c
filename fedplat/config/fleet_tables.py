"""A fleet from a table of measured devices: a row for each, with a device profile's keys as its columns."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedplat.config.toml_files import Document
from fedplat.core.errors import InputError, suggest
from fedplat.core.names import folded
from fedplat.simulation.fleet import DeviceClass

_TEXT_KEYS = ("name", "profile", "description", "source")
_INTEGER_KEYS = ("threads", "client")
_KEYS = (*(key for key in DeviceClass.model_fields if key not in ("format", "clients")), "profile", "client")
_MOST_ROWS = 100_000


@dataclass(frozen=True)
class _Rows(Document):
    lines: list[int]

    def place(self, key: str) -> str:
        row = re.search(r"devices\[(\d+)\]", key)
        return f"{self.path}, line {self.lines[int(row[1])]}" if row else str(self.path)


def read_fleet(path: Path) -> Document:
    from fedplat.data.tables.cells import Cells
    from fedplat.data.tables.read import ReadOptions, read_sheet

    sheet = read_sheet(path, ReadOptions(["step_ms", *_KEYS]))
    cells = Cells(sheet, None)
    places = {}
    for place, name in enumerate(sheet.names):
        if (key := folded(name).replace(" ", "_")) in _KEYS:
            places[key] = sheet.find(name, key)
        elif name or not cells.is_blank(place):
            raise InputError(f"{path}: the column {name!r} is no key of a device. {suggest(key, _KEYS)}")
    if not 0 < len(sheet.lines) <= _MOST_ROWS:
        raise InputError(f"{path} has {len(sheet.lines):,} rows, and a fleet has 1 to {_MOST_ROWS:,}.")
    cells.choose_decimal([place for key, place in places.items() if key not in _TEXT_KEYS], None)
    devices: list[dict[str, Any]] = [{} for _ in sheet.lines]
    for key, place in places.items():
        values = sheet.strings(place) if key in _TEXT_KEYS else cells.numbers(place, "Write it with no unit.").tolist()
        for device, value in zip(devices, values, strict=True):
            if value != "" and not (isinstance(value, float) and math.isnan(value)):
                device[key] = int(value) if key in _INTEGER_KEYS and float(value).is_integer() else value
    if "name" in places:
        sheet.refuse_sums(places["name"])
    taken: set[str] = set()
    for row, device in enumerate(devices):
        if "client" in device:
            device["clients"] = [device.pop("client")]
        # Several measured units may be of one model.
        name = device.get("name") or Path(device.get("profile", "device")).stem
        device["name"] = f"{name} {row + 1}" if name in taken else name
        taken.add(device["name"])
    return _Rows(path, "", {"devices": devices}, sheet.lines.tolist())
