"""The settings that the tools lay over an experiment."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fedplat.config.load import Layer, Source, resolve
from fedplat.config.merge import TABLE_SUFFIXES
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike


class SetOptions(dict[str, Any]):
    """Overrides from the command line. An error about one of them names `--set`."""


def as_layer(overrides: Mapping[str, Any] | None) -> Layer:
    return Layer.of(overrides or {}, "--set" if isinstance(overrides, SetOptions) else "overrides")


def own_data_layers(source: Source | None, layers: Sequence[Layer], data: PathLike | None) -> list[Layer]:
    """With `data`, an experiment of that one site."""
    if isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(TABLE_SUFFIXES):
        source = {"data": {"kind": "table", "path": source}}
    layers = [*([] if source is None else [Layer.of(source)]), *layers]
    if data is None:
        return layers
    if not (kind := resolve(layers).data).counts_itself or "path" not in (fields := type(kind).model_fields):
        raise InputError(
            f"--data: it takes the place of data.path for a user's own files, and the kind is {kind.kind!r}."
        )
    alone = {"path": data, "clients": 1, "partition": "iid", "test_path": None, "speakers": False, "client_array": None}
    ignored = {"ignore": [*getattr(kind, "ignore", []), *filter(None, [getattr(kind, "client_column", None)])]}
    own = {key: value for key, value in (alone | ignored | {"client_column": None}).items() if key in fields}
    return [*layers, Layer.of({"data": own}, "--data")]
