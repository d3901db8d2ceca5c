"""Data passed from Python: for each client, a pair of tensors or a `Dataset` of (input, label) items."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fedplat.core import seeding
from fedplat.core.errors import InputError, describe
from fedplat.data.federated import PartitionedData, Samples

ClientData = tuple[Any, Any] | Dataset[Any]
_FORMS = "a pair (inputs, labels) or a Dataset of (input, label) items"
_MOST_CLASSES = 10**6


def name_clients(clients: Iterable[ClientData] | Mapping[Any, ClientData]) -> dict[str, ClientData]:
    """Each client's data under the name that errors call it by. Clients are numbered in this order."""
    if isinstance(clients, Dataset | Tensor | np.ndarray | str) or not isinstance(clients, Iterable):
        raise InputError(f"data: found a {type(clients).__name__}. Pass a list with, for each client, {_FORMS}.")
    entries = clients.items() if isinstance(clients, Mapping) else enumerate(clients)
    named = {f"data[{key!r}]": entry for key, entry in entries}
    if not named:
        raise InputError(f"data: there are no clients. Pass a list with, for each client, {_FORMS}.")
    return named


def gather(clients: dict[str, ClientData], test: ClientData | None, seed: int) -> PartitionedData:
    """Copy the clients' data into one pool."""
    # A Dataset may draw random augmentations. They are drawn once, here, from the experiment's seed.
    with seeding.seeded_torch(seed, "data"):
        shards = {name: read_samples(name, entry) for name, entry in clients.items()}
        held_out = None if test is None else read_samples("test_data", test)
    filled = {name: shard for name, shard in shards.items() if len(shard)}
    if not filled:
        raise InputError("data: no client has any samples.")
    if held_out is not None and not (len(held_out) and held_out.inputs.isfinite().all()):
        raise InputError("test_data: it should hold at least one sample, and only finite values.")
    everything = filled | ({"test_data": held_out} if held_out else {})
    _check_alike(everything)
    pool = Samples(torch.cat([s.inputs for s in filled.values()]), torch.cat([s.labels for s in filled.values()]))
    owners = np.repeat(np.arange(len(shards)), [len(shard) for shard in shards.values()])
    classes = 1 + max(int(samples.labels.max()) for samples in everything.values())
    return PartitionedData.from_owners(pool, owners, len(shards), [str(c) for c in range(classes)], held_out)


def _check_alike(named: dict[str, Samples]) -> None:
    forms = {name: f"{s.inputs.dtype} of shape {tuple(s.inputs.shape[1:])}" for name, s in named.items()}
    first = next(iter(forms))
    for name, form in forms.items():
        if form != forms[first]:
            raise InputError(f"{name}: its inputs are {form}, but those of {first} are {forms[first]}.")


def read_samples(name: str, entry: Any) -> Samples:
    if isinstance(entry, TensorDataset) and type(entry) is TensorDataset:
        entry = entry.tensors
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    if not (is_pair or isinstance(entry, Dataset)):
        raise InputError(f"{name}: found a {type(entry).__name__}, but it should be {_FORMS}.")
    try:
        inputs, labels = map(_tensor, entry) if is_pair else _read_items(entry)
    except Exception as error:
        raise InputError(f"{name}: could not read it as {_FORMS}: {describe(error)}") from error
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if inputs.ndim == 0 or labels.ndim != 1 or len(inputs) != len(labels):
        raise InputError(
            f"{name}: found inputs of shape {tuple(inputs.shape)} and labels of shape {tuple(labels.shape)}, "
            "but there should be one class number for each input."
        )
    wrong = labels[(labels != labels.long()) | (labels.long() < 0) | (labels.long() >= _MOST_CLASSES)]
    if len(wrong):
        raise InputError(f"{name}: found the label {wrong[0].item()}, but labels are class numbers: 0, 1, 2, ...")
    return Samples(inputs.float() if inputs.is_floating_point() else inputs, labels.long())


def _read_items(dataset: Any) -> tuple[Tensor, Tensor]:
    items = dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
    pairs = [(_tensor(x), _tensor(y)) for x, y in items]
    if not pairs:
        return torch.empty(0), torch.empty(0)
    return torch.stack([x for x, _ in pairs]), torch.stack([y for _, y in pairs])


def _tensor(value: Any) -> Tensor:
    return value.detach().cpu() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
