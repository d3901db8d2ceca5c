"""Data from Python: for each client a pair of arrays or a `Dataset`, or else a partitioner of flwr-datasets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fedplat.core import seeding
from fedplat.core.errors import InputError, describe
from fedplat.data import hugging_face
from fedplat.data.blocks import Block, names_of
from fedplat.data.federated import PartitionedData
from fedplat.data.memmap import Array
from fedplat.data.pools import as_array, pool_blocks
from fedplat.data.preprocessing import LoadOptions
from fedplat.data.python_texts import text_block

ClientData = tuple[Any, Any] | Dataset[Any]
Clients = Iterable[ClientData] | Mapping[Any, ClientData]
_FORMS = "a pair (inputs, labels) or a Dataset of (input, label) items"
#: Items that are asked for at once, of a data set that can give several.
_FETCHED = 256


def _each_client(clients: Clients) -> Iterator[tuple[Any, ClientData]]:
    """Each client's key and data. Clients are numbered in this order."""
    if hugging_face.is_partitioner(clients):
        return enumerate(hugging_face.partitions(clients))
    if isinstance(clients, Dataset | Tensor | np.ndarray | str) or not isinstance(clients, Iterable):
        raise InputError(f"data: found a {type(clients).__name__}. Pass a list with, for each client, {_FORMS}.")
    return iter(clients.items()) if isinstance(clients, Mapping) else enumerate(clients)


def name_clients(clients: Clients) -> dict[Any, ClientData]:
    if not (named := dict(_each_client(clients))):
        raise InputError(f"data: there are no clients. Pass a list with, for each client, {_FORMS}.")
    return named


def gather(
    clients: Clients,
    test: ClientData | None,
    seed: int,
    options: LoadOptions = LoadOptions(),
    classes: Sequence[str] | None = None,
    memory_mb: float | None = None,
) -> PartitionedData:
    """Copy the clients' data into one pool. An iterator of clients is read one at a time."""
    entries = _each_client(clients)
    blocks = (block_of(f"data[{key!r}]", entry, repr(key).strip("'"), options) for key, entry in entries)
    held_out = None if test is None else (block_of("test_data", entry, "", options) for entry in [test])
    first = next(iter(clients.values()), None) if isinstance(clients, Mapping) else clients
    classes = classes or hugging_face.class_names(first)
    # A Dataset may draw random augmentations. They are drawn once, here, from the experiment's seed.
    with seeding.seeded_torch(seed, "data"):
        return pool_blocks(blocks, held_out, options, classes=classes, memory_mb=memory_mb)


def block_of(place: str, entry: Any, owner: str = "", options: LoadOptions = LoadOptions()) -> Block:
    if texts := text_block(place, entry, options.tokenizer, owner):
        return texts
    if hugging_face.is_plain_table(entry):
        return Block(place, *hugging_face.arrays(place, entry), owner)
    if isinstance(entry, TensorDataset) and type(entry) is TensorDataset:
        entry = entry.tensors
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    if not (is_pair or _is_dataset(entry)):
        raise InputError(f"{place}: found a {type(entry).__name__}, but it should be {_FORMS}.")
    try:
        inputs, labels = map(_array, entry) if is_pair else _read_items(place, entry)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{place}: could not read it as {_FORMS}: {describe(error)}") from error
    if not is_pair:
        return Block(place, inputs, labels, owner)
    # A single label's name does not matter.
    label_names = names_of(entry[1]) if labels.shape[1:] > (1,) else None
    return Block(place, inputs, labels, owner, (names_of(entry[0]), label_names))


def _is_dataset(entry: Any) -> bool:
    """A DataLoader takes anything that has a length and items."""
    if isinstance(entry, Dataset) or hugging_face.is_table(entry):
        return True
    if isinstance(entry, list):
        return all(isinstance(item, tuple | Mapping) for item in entry)
    is_other = isinstance(entry, Sequence | Mapping) or hasattr(entry, "shape")
    return hasattr(entry, "__getitem__") and hasattr(entry, "__len__") and not is_other


def _array(value: Any) -> Array:
    """A copy, since a generator may fill the same array for each client."""
    array = as_array(value)
    return array.astype(str) if array.dtype == object and all(isinstance(v, str) for v in array.flat) else array.copy()


def _items(dataset: Any) -> Iterator[Any]:
    """As a DataLoader fetches them."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        return (item for item in dataset)
    if not getattr(dataset, "__getitems__", None):
        return (dataset[row] for row in range(len(dataset)))
    rows = range(len(dataset))
    return (item for first in rows[::_FETCHED] for item in dataset.__getitems__(list(rows[first : first + _FETCHED])))


def _read_items(place: str, dataset: Any) -> tuple[Array, Array]:
    items = (hugging_face.pair(place, item, dataset) if isinstance(item, Mapping) else item for item in _items(dataset))
    pairs = [(_array(x), _array(y)) for x, y in items]
    if not pairs:
        return np.empty(0), np.empty(0)
    return np.stack([x for x, _ in pairs]), np.stack([y for _, y in pairs])
