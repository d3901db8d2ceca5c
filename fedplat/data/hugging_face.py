"""The partitioners of flwr-datasets, and the Hugging Face data sets that they give."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedplat.core import extras, usercode
from fedplat.core.errors import InputError, describe, suggest
from fedplat.data.collation import INPUTS, label_key
from fedplat.data.memmap import Array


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


def class_names(value: Any) -> list[str] | None:
    """None under a transform, which may number the classes anew."""
    table = value.dataset if is_partitioner(value) and value.is_dataset_assigned() else value
    if not is_plain_table(table):
        return None
    return getattr(table.features.get(label_key(table.column_names, table.features)), "names", None)


def arrays(table: Any) -> tuple[Array, Array] | None:
    """Its inputs and labels, if it has one column for each, and samples of one size."""
    columns = table.format["columns"] or table.column_names
    label = label_key(columns, table.features)
    others = [name for name in columns if name != label]
    # Beside the inputs, a column of single values is such as a sample's name or its owner.
    wide = [name for name in others if type(table.features[name]).__name__ not in ("Value", "ClassLabel")]
    named = [name for name in INPUTS if name in others]
    if len(wide) > 1 or not (found := named or wide or others * (len(others) == 1)) or label is None:
        return None
    values = table.select_columns([column := found[0], label]).with_format("numpy")[:]
    inputs, labels = np.asarray(values[column]), np.asarray(values[label])
    if inputs.dtype == object or labels.dtype == object:
        return None
    if type(table.features[column]).__name__ == "Image" and len(inputs):
        inputs = (inputs[:, None] if inputs.ndim == 3 else np.moveaxis(inputs, -1, 1)) / np.float32(255)
    return inputs, labels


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
