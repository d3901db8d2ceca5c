"""The partitioners of flwr-datasets, and the Hugging Face data sets that they give."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedplat.core import extras
from fedplat.core.errors import InputError, describe, suggest
from fedplat.data.stores import Array

_LABELS, _INPUTS = (
    ("label", "labels", "y", "target", "fine_label"),
    ("image", "img", "inputs", "input", "x", "features"),
)


def is_partitioner(value: object) -> bool:
    return hasattr(type(value), "load_partition") and hasattr(type(value), "num_partitions")


def is_table(value: object) -> bool:
    return hasattr(type(value), "column_names") and hasattr(type(value), "with_format")


def partitions(partitioner: Any) -> Iterator[Any]:
    try:
        yield from map(partitioner.load_partition, range(partitioner.num_partitions))
    except Exception as error:
        raise InputError(f"data: the partitioner raised {describe(error)}") from error


def _label_column(table: Any) -> str | None:
    classed = [name for name, feature in table.features.items() if hasattr(feature, "names")]
    return next((name for name in _LABELS if name in table.column_names), classed[0] if len(classed) == 1 else None)


def class_names(value: Any) -> list[str] | None:
    table = value.dataset if is_partitioner(value) and value.is_dataset_assigned() else value
    return getattr(table.features.get(_label_column(table)), "names", None) if is_table(table) else None


def arrays(place: str, table: Any) -> tuple[Array, Array]:
    label = _label_column(table)
    others = [name for name in table.column_names if name != label]
    column = next((name for name in _INPUTS if name in others), others[0] if len(others) == 1 else None)
    if label is None or column is None:
        raise InputError(
            f"{place}: of its columns {table.column_names[:10]}, one should be named 'label' and one 'inputs' or "
            "'image'. Use rename_column on the data set."
        )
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
    wanted = inspect.signature(kind := getattr(kinds, name)).parameters
    try:
        partitioner = kind(**{key: value for key, value in offered.items() if key in wanted} | dict(arguments))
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
