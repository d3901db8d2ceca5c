"""The partitioners of flwr-datasets, and the Hugging Face data sets that they give."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from fedplat.core import extras, usercode
from fedplat.core.errors import InputError, describe, suggest
from fedplat.data.memmap import Array

_LABELS, _INPUTS = (
    ("label", "labels", "y", "target", "fine_label"),
    ("image", "img", "inputs", "input", "x", "features", "pixel_values"),
)


def is_partitioner(value: object) -> bool:
    return hasattr(type(value), "load_partition") and hasattr(type(value), "num_partitions")


def is_table(value: object) -> bool:
    return hasattr(type(value), "column_names") and hasattr(type(value), "with_format")


def is_plain_table(value: Any) -> bool:
    """Whether it gives its rows as they are stored, with no transform, so that whole columns can be read at once."""
    form = getattr(value, "format", None) if is_table(value) else None
    return form is not None and form["type"] != "custom" and not form["format_kwargs"]


def partitions(partitioner: Any) -> Iterator[Any]:
    try:
        yield from map(partitioner.load_partition, range(partitioner.num_partitions))
    except Exception as error:
        raise InputError(f"data: the partitioner raised {describe(error)}") from error


def _label_column(columns: Collection[str], table: Any) -> str | None:
    features = getattr(table, "features", None) or {}
    classed = [name for name in columns if hasattr(features.get(name), "names")]
    return next((name for name in _LABELS if name in columns), classed[0] if len(classed) == 1 else None)


def class_names(value: Any) -> list[str] | None:
    """None under a transform, which may number the classes anew."""
    table = value.dataset if is_partitioner(value) and value.is_dataset_assigned() else value
    if not is_plain_table(table):
        return None
    return getattr(table.features.get(_label_column(table.column_names, table)), "names", None)


def _roles(place: str, columns: list[str], table: Any) -> tuple[str, str]:
    """The columns of the inputs and of the labels."""
    label = _label_column(columns, table)
    others = [name for name in columns if name != label]
    column = next((name for name in _INPUTS if name in others), others[0] if len(others) == 1 else None)
    if label is None or column is None:
        raise InputError(
            f"{place}: of its columns {columns[:10]}, one should be named 'label' and one 'inputs' or "
            "'image'. Use rename_column on the data set."
        )
    return column, label


def _stored_columns(dataset: Any) -> list[str] | None:
    """Of the table that a data set reads, perhaps through a Subset or a ConcatDataset."""
    while isinstance(dataset, Subset | ConcatDataset):
        dataset = dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0]
    return getattr(dataset, "column_names", None)


def pair(place: str, item: Mapping[str, Any], dataset: Any) -> tuple[Any, Any]:
    """The input and the label of an item that is a dict. What a transform adds goes before what is stored."""
    stored = _stored_columns(dataset) or list(item)
    added = [name for name in item if name not in stored]
    label = next((name for name in _LABELS if name in added), None) or _label_column(item, dataset)
    made = [name for name in added if name != label]
    usable = [name for name in item if name in _INPUTS and not _is_raw(item[name])]
    rivals = made if len(made) > 1 or (made and made[0] in _INPUTS) else list(dict.fromkeys([*made, *usable]))
    if len(rivals) > 1:
        raise InputError(
            f"{place}: its items have {rivals[:10]}, and a module takes one input. Have its transform return only that "
            "and the label."
        )
    column, label = _roles(place, [*rivals, label] if rivals and label else list(item), dataset)
    if hasattr(item[column], "getbands"):
        raise InputError(f"{place}: its {column!r} is a PIL image. Have the data set's transform make it a tensor.")
    return item[column], item[label]


def _is_raw(value: object) -> bool:
    """Whether it is as a table stores it, and no tensor yet."""
    return isinstance(value, str | list) or hasattr(value, "getbands")


def arrays(place: str, table: Any) -> tuple[Array, Array]:
    column, label = _roles(place, table.format["columns"] or table.column_names, table)
    values = table.select_columns([column, label]).with_format("numpy")[:]
    inputs = np.asarray(values[column])
    if type(table.features[column]).__name__ == "Image" and inputs.dtype != object and len(inputs):
        inputs = (inputs[:, None] if inputs.ndim == 3 else np.moveaxis(inputs, -1, 1)) / np.float32(255)
    return inputs, np.asarray(values[label])


def owners(name: str, arguments: Mapping[str, Any], labels: Array, clients: int, seed: int) -> Array:
    """What the partitioner of that name makes of a column "label". A sample that it leaves out has the owner -1."""
    extras.require("data.partition: flwr-datasets", "datasets", "flwr_datasets")
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    import datasets
    from flwr_datasets import partitioner as kinds

    known = [kind for kind in kinds.__all__ if kind != "Partitioner"]
    if name not in known:
        raise InputError(f"data.partition.partitioner: flwr-datasets has no {name!r}. {suggest(name, known)}")
    offered = {"num_partitions": clients, "partition_by": "label", "seed": seed}
    try:
        partitioner = usercode.call(getattr(kinds, name), offered, arguments)
        # Some partitioners cut the rows in their order.
        rows = np.random.default_rng(seed).permutation(len(labels))
        partitioner.dataset = datasets.Dataset.from_dict({"label": labels[rows], "row": rows})
        count = partitioner.num_partitions
    except Exception as error:
        raise InputError(f"data.partition: {name} raised {describe(error)}") from error
    if count != clients:
        raise InputError(f"data.partition: {name} makes {count:,} partitions, and data.clients is {clients:,}.")
    found = np.full(len(labels), -1)
    for client, partition in enumerate(partitions(partitioner)):
        own = np.array(partition[:]["row"], np.int64)
        if (found[own] >= 0).any():
            raise InputError(f"data.partition: {name} gives one sample to two clients.")
        found[own] = client
    return found
