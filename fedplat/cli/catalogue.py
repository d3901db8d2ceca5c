"""The text of `fedplat list`, drawn from the settings classes and the preset files themselves."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from fedplat.config import presets
from fedplat.config.experiment import SLOTS, Experiment
from fedplat.config.merge import flattened
from fedplat.core.errors import InputError, suggest
from fedplat.core.settings import NONE, Part, Settings, Slot


def _tables(key: str, table: type[Settings]) -> Iterator[tuple[str, type[Settings]]]:
    """A table of settings and those within it, but for parts, which are listed by kind."""
    yield key, table
    for name, field in table.model_fields.items():
        for inner in (field.annotation, *get_args(field.annotation)):
            if (
                (own := f"{key}.{name}".lstrip(".")) not in SLOTS
                and isinstance(inner, type)
                and issubclass(inner, Settings)
            ):
                yield from _tables(own, inner)


def catalogue(topic: str | None) -> str:
    sections = {key or "experiment": _settings(table) for key, table in _tables("", Experiment)}
    sections |= {key: _kinds(slot) for key, slot in SLOTS.items()}
    sections |= {
        "recipes": _presets(presets.RECIPES),
        "fleets": _presets(presets.FLEETS),
        "devices": _presets(presets.DEVICES),
        "suites": (f"{name}: {presets.SUITES.open(name).table['description']}" for name in presets.SUITES.names()),
    }
    if topic is not None:
        topics = {key.removeprefix("strategy.").removeprefix("data."): key for key in sections}
        key = topics.get(topic, topic)
        if key not in sections:
            raise InputError(f"there is no topic {topic!r}. {suggest(topic, topics)}")
        sections = {key: sections[key]}
    return "\n\n".join("\n".join([key, *(f"  {line}" for line in lines)]) for key, lines in sections.items())


def _value(value: Any) -> str:
    return NONE if value is None else json.dumps(value, ensure_ascii=False)


def _summary(settings: type[Settings]) -> str:
    return " ".join(inspect.cleandoc(settings.__doc__ or "").split("\n\n")[0].split())


def _fields(settings: type[Settings]) -> Iterator[str]:
    for name, field in settings.model_fields.items():
        if field.description or (issubclass(settings, Part) and name != "kind"):
            default = "[...]" if name == "devices" else _value(getattr(field.default, "kind", field.default))
            choices = f" ({', '.join(get_args(field.annotation))})" if get_origin(field.annotation) is Literal else ""
            yield f"{f'{name} = {default}':<27} {field.description or ''}{choices}".rstrip()


def _settings(settings: type[Settings]) -> Iterator[str]:
    yield _summary(settings)
    yield from (f"  {line}" for line in _fields(settings))


def _kinds(slot: Slot[Any]) -> Iterator[str]:
    for kind, part in slot.offered.items():
        yield f"{kind}{' (default)' if kind == slot.default else ''}: {_summary(part)}"
        yield from (f"  {line}" for line in _fields(part))
    if slot.own_kind:
        yield slot.own_kind


def _presets(folder: presets.PresetFolder) -> Iterator[str]:
    for name in folder.names():
        table = dict(folder.open(name).table)
        yield f"{name}: {table.pop('description', '')}"
        lines = [_pairs(device) for device in table.pop("devices", [])]
        source = table.pop("source", "")
        table.pop("format", None)
        yield from (f"  {line}" for line in (*lines, _pairs(table), source) if line)


def _pairs(table: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {_value(value)}" for key, value in flattened(table).items())
