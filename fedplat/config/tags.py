"""Which settings have which `Tag`, by their dotted keys."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel

from fedplat.config.experiment import SLOTS, Experiment
from fedplat.core.settings import Tag


def has_tag(key: str, *tags: Tag) -> bool:
    """Whether the setting, or a table that it lies in, has any of `tags`."""
    names = re.sub(r"\[\d+\]", "", key).split(".")
    return any(".".join(names[:depth]) in keys_with(tag) for tag in tags for depth in range(1, len(names) + 1))


@functools.cache
def keys_with(tag: Tag) -> frozenset[str]:
    keys = {key for key, tags in _tags_under("", Experiment) if tag in tags}
    if tag is Tag.CODE:
        keys |= {f"{key}.kind" for key in SLOTS}
    if tag is Tag.SENT_TO_CLIENTS:
        keys |= {f"{key}.kind" for key in keys_with(Tag.KIND_SENT_TO_CLIENTS)}
    return frozenset(keys)


def _tags_under(prefix: str, table: type[BaseModel]) -> Iterator[tuple[str, list[object]]]:
    """A part's place has the settings of all of its built-in kinds."""
    for name, field in table.model_fields.items():
        yield (key := prefix + name), field.metadata
        inner = SLOTS[key].kinds.values() if key in SLOTS else (field.annotation, *get_args(field.annotation))
        for kind in inner:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _tags_under(f"{key}.", kind)
