"""Which of an experiment's settings are part of a job. A hub offers no others, and a site takes no others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fedplat.config.tags import has_tag, keys_with
from fedplat.config.toml_files import Table, dotted
from fedplat.core.settings import Tag

#: Beside what clients act on, a site needs these to work out what a job costs in privacy, and how long it may run.
_ALSO = (
    "rounds",
    "clients_per_round",
    "train",
    *(f"privacy.{key}" for key in ("noise", "clip", "delta", "keep_records", "target_epsilon", "max_epsilon")),
    "privacy.clip_quantile",
)


def is_offered(key: str) -> bool:
    if has_tag(key, Tag.SITES_OWN):
        return False
    return key in _ALSO or key.startswith("train.") or has_tag(key, Tag.SENT_TO_CLIENTS, Tag.KIND_SENT_TO_CLIENTS)


def leaves(table: Table, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting by its dotted key. A list, or a table whose keys are the user's, counts as one."""
    for name, value in table.items():
        if isinstance(value, dict) and value and dotted(key, name) not in keys_with(Tag.USERS_KEYS):
            yield from leaves(value, dotted(key, name))
        else:
            yield dotted(key, name), value


def offered_part(table: Table, key: str = "") -> Table:
    part: Table = {}
    for name, value in table.items():
        if isinstance(value, dict) and value and dotted(key, name) not in keys_with(Tag.USERS_KEYS):
            part |= {name: inner} if (inner := offered_part(value, dotted(key, name))) else {}
        elif is_offered(dotted(key, name)):
            part[name] = value
    return part
