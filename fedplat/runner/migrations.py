"""Lets a run that an earlier release began go on as it began, whatever has changed in defaults and recipes since."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.config.load import Layer, resolve
from fedplat.config.toml_files import Document
from fedplat.core import run_format
from fedplat.core.version import __version__
from fedplat.data.file_sources import TextFiles
from fedplat.data.sources import FromPython
from fedplat.reports.run import read_setup

FIRST = "0.1.0"
#: The settings that parts have gained since the first release, at the values that leave them out. They are listed by
#: place and kind, where "" is any kind.
_ADDED: dict[tuple[str, str], dict[str, Any]] = {
    ("planner", "amble"): {"min_work": 0.0, "max_work": "none"},
    ("optimizer", "adam"): {"paced": False, "damping": 0.0},
    ("optimizer", "yogi"): {"paced": False, "damping": 0.0},
    ("codec", "topk"): {"min_entries": 1},
    ("downlink", "topk"): {"min_entries": 1},
    ("clustering", "similar"): {"compare": "updates", "gather": 0},
    ("fleet", ""): {"tie": {"speed": 0.0, "link": 0.0, "availability": 0.0}}
    | {"edges": [], "edge_links": {"reach": "none", "hop_ms": 0.0, "spread": 0.0}},
    ("availability", ""): {"never": 0.0},
    ("devices", ""): {"codec_ns": 0.0, "later_dropout": 0.0},
    ("data", "table"): {"categories": {}, "not_identifiers": []},
    ("data", "text"): {"header": True, "unlabelled": "refuse"}
    | dict.fromkeys(("encoding", "label", "classes", "columns", "missing", "decimal", "separator", "sheet"), "none"),
    ("data", "leaf"): {"encoding": "none"},
    ("data", ""): {"augment": [], "lazy": "auto"},
    ("task", ""): {"per_label": False},
    ("evaluate", ""): {"metric": "accuracy", "target": "none", "lower_is_better": "none"},
    ("privacy", ""): {"keep_records": False, "target_epsilon": "none", "clip_quantile": "none", "unit": "client"},
    ("train", ""): {"clip_norm": "none", "cosine_rounds": "none", "cosine_floor": 0.0, "local": "none"},
    ("strategy", ""): {"local": [], "secure": {"kind": "none"}},
    ("engine", ""): {"ray": "none", "ray_workers": "none", "full_masks": False},
}
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".md", ".json")


def as_first_released(name: str, table: Any) -> Any:
    """A table of settings without the later ones that leave it as it was. A suite's runs so keep their names."""
    if name == "devices":
        return [_without_added(name, device) for device in table]
    return _without_added(name, table)


def _without_added(name: str, table: Any) -> Any:
    kinds = ("", table.get("kind", "")) if isinstance(table, dict) else ()
    added = {key: value for kind in kinds for key, value in _ADDED.get((name, kind), {}).items()}
    return {key: value for key, value in table.items() if key not in added or value != added[key]} if added else table


def identity_then(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored run's identity, with the settings that did not exist then, so that a resume cannot add one."""
    added = {f"{name}.{key}": value for name in ("train", "strategy") for key, value in _ADDED[name, ""].items()}
    added["privacy.unit"] = "client"
    return added | {"privacy.clip_quantile": "none", "data.augment": [], "the list of edges": []} | stored


def first_release(folder: Path) -> str:
    """The release that began the run in `folder`; this one if there is none."""
    if not (folder / run_format.SETUP).is_file():
        return __version__
    setup = read_setup(folder)
    return str(setup.get("first_release") or setup.get("versions", {}).get("fedplat", __version__))


def resumed(layers: Sequence[Layer], folder: Path) -> Experiment:
    """The experiment that `layers` describe, for going on with the run in `folder`."""
    experiment = resolve(layers)
    stored = Document.read(folder / run_format.EXPERIMENT).table
    if isinstance(experiment.data, FromPython) and "lazy" not in experiment.data.model_fields_set:
        # Before this setting, a data set was read once.
        experiment = resolve(layers := [*layers, Layer.of({"data.lazy": stored["data"].get("lazy", False)})])
    if not any(device.get("codec_ns") for device in stored["fleet"]["devices"]):
        # Before this setting, codecs took no time.
        experiment = resolve(layers := [Layer.of({"fleet.codec_ns": 0.0}), *layers])
    if (release := first_release(folder)) == __version__:
        return experiment
    if stored["strategy"]["preset"] == (experiment.strategy.preset or "none"):
        # The stored parts stand in for the recipe, which may have changed.
        parts = {name: part for name, part in stored["strategy"].items() if isinstance(part, dict)}
        strategy = {name: _ADDED.get((name, part["kind"]), {}) | part for name, part in parts.items()}
        experiment = resolve([Layer.of({"strategy": strategy}), *layers])
    if release != FIRST:
        return experiment
    return with_encoding_then(experiment, stored["data"].get("encoding", "none"))


def with_encoding_then(experiment: Experiment, encoding: Any = "none", place: Path | None = None) -> Experiment:
    """For a run of the first release, which stored no encoding unless told one, but took it from each file's bytes.

    The files are those at `place`, or else the experiment's own.
    """
    data = experiment.data
    if not isinstance(data, TextFiles) or data.encoding is not None:
        return experiment
    if encoding == "none":
        places = [place] if place else [Path(path) for path in (data.path, data.test_path) if path]
        files = (file for place in places for file in (place, *place.rglob("*")) if file.is_file())
        found = {file.name: _encoding_then(file) for file in files if file in places or file.suffix in _TEXT_SUFFIXES}
        kinds = set(found.values())
        is_alike = len(kinds) == 1 or kinds == {"cp1252", None}
        others = {name: kind for name, kind in found.items() if kind not in (None, "utf-8")}
        encoding = (next(iter(others.values())) if is_alike else others) if others else None
    return experiment.model_copy(update={"data": data.model_copy(update={"encoding": encoding})})


def _encoding_then(file: Path) -> str | None:
    """As the first release read it. None for ASCII, and for what is not read as text."""
    with file.open("rb") as content:
        head = content.read(4096)
        if head.startswith((b"PAR1", b"PK\x03\x04")):
            return None
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        for name, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[0::2])):
            if 2 * high.count(0) > len(high) > 0:
                return name
        content.seek(0)
        try:
            beyond_ascii = sum(len(line.decode()) for line in content if not line.isascii())
        except UnicodeDecodeError:
            return "cp1252"
        return "utf-8" if beyond_ascii else None
