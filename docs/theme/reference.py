"""A MkDocs hook that fills in the reference pages from the code.

It replaces each line `::: generated TOPIC (a remark)` by the Markdown for that topic.
"""

import html
import importlib
import inspect
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

import click
import tomli_w
import typer.main
import typer.utils
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedplat.cli.main import app
from fedplat.config import presets
from fedplat.config.experiment import SLOTS, Experiment, spelt_out
from fedplat.core.settings import Part, Slot
from fedplat.services.site.settings import SiteFile


def on_page_markdown(markdown: str, **_: Any) -> str:
    topics = {"commands": commands, "settings": settings, "site": site_file, "presets": shipped_presets, "api": api}

    def generated(line: re.Match[str]) -> str:
        topic, *arguments = line[1].split()
        return "\n\n".join(topics[topic](*arguments))

    return re.sub(r"(?m)^::: generated ([\w. ]+) \(.*\)$", generated, markdown)


def commands() -> Iterator[str]:
    group = typer.main.get_group(app)
    for name, command in group.commands.items():
        context = click.Context(command, info_name=name)
        yield f"## fedplat {name}"
        yield prose(command.help)
        yield f"```text\nfedplat {name} {' '.join(command.collect_usage_pieces(context))}\n```"
        helps = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        yield table(["Argument or option", "Meaning"], [(f"`{usage}`", prose(text)) for usage, text in helps])


def settings() -> Iterator[str]:
    yield "## Top level"
    yield keys(Experiment)
    yield from tables_within(Experiment, "", SLOTS)


def site_file() -> Iterator[str]:
    yield "## Top level"
    yield keys(SiteFile)
    yield from tables_within(SiteFile, "", {})


def tables_within(model: type[BaseModel], prefix: str, slots: Mapping[str, Slot[Any]]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        key = prefix + name
        if key in slots:
            yield from kinds(slots[key])
            for inner_key, slot in slots.items():
                if inner_key.startswith(f"{key}."):
                    yield from kinds(slot)
        elif inner := settings_class(field.annotation):
            is_list = get_origin(field.annotation) is list
            yield f"## {key}" + ".NAME" * (get_origin(field.annotation) is dict)
            yield summary(inner) + (f" This is a list of tables, written `[[{key}]]`." if is_list else "")
            yield keys(inner)
            yield from tables_within(inner, f"{key}.", slots)


def kinds(slot: Slot[Any]) -> Iterator[str]:
    yield f"## {slot.key}"
    yield f"The default kind is `{slot.default}`."
    if slot.own_kind:
        yield "The kind can also name your own code. " + prose(
            re.sub(r"(file\.py|module):\w+", r"`\g<0>`", slot.own_kind)
        )
    for kind, part in slot.offered.items():
        yield f"### {kind} {{#{slot.key.replace('.', '-')}-{kind}}}"
        yield summary(part)
        yield keys(part)


def keys(model: type[BaseModel]) -> str:
    described = {
        name: field
        for name, field in model.model_fields.items()
        if field.description or (issubclass(model, Part) and name != "kind")
    }
    rows = [(f"`{name}`", default(field), meaning(field)) for name, field in described.items()]
    return table(["Key", "Default", "Meaning"], rows)


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, list) and value and isinstance(value[0], BaseModel):
        return "see below"
    return f"`{json.dumps(spelt_out(getattr(value, 'kind', value)))}`"


def meaning(field: FieldInfo) -> str:
    text = prose(field.description or "")
    if get_origin(field.annotation) is Literal:
        text += "<br>One of " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    return text


def settings_class(annotation: Any) -> type[BaseModel] | None:
    """The class of the table that a field holds, alone or in a list."""
    for candidate in (annotation, *get_args(annotation)):
        if inspect.isclass(candidate) and issubclass(candidate, BaseModel):
            return candidate
    return None


def shipped_presets() -> Iterator[str]:
    for folder in (presets.RECIPES, presets.FLEETS, presets.DEVICES):
        yield f"## {folder.noun.capitalize()}s"
        for name in folder.names():
            content = dict(folder.open(name).table)
            content.pop("format", None)
            yield f"### {name}"
            yield prose(content.pop("description", ""))
            if source := content.pop("source", ""):
                yield f"Source: {prose(source)}"
            yield f"```toml\n{tomli_w.dumps(content)}```" if content else ""
    yield "## Suites"
    rows = [(f"`{name}`", prose(presets.SUITES.open(name).table["description"])) for name in presets.SUITES.names()]
    yield table(["Suite", "Description"], rows)


def api(module: str) -> Iterator[str]:
    """An instruction to mkdocstrings for each public name, with the functions before the classes."""
    names = [name for name in importlib.import_module(module).__all__ if not name.startswith("_")]
    for name in sorted(names, key=str.swapcase):
        yield f"::: {module}.{name}"


def summary(model: type[BaseModel]) -> str:
    return prose(inspect.cleandoc(model.__doc__ or "").split("\n\n")[0])


def prose(text: str | None) -> str:
    """Plain text, which may have `code` in it, as one line of Markdown."""
    pieces = " ".join((text or "").split()).split("`")
    pieces[::2] = [re.sub(r"([*|\[\]])", r"\\\1", html.escape(piece, quote=False)) for piece in pieces[::2]]
    return "`".join(pieces)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""
