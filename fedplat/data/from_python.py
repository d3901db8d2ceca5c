"""Data from Python. It is copied into arrays where that changes nothing, and else read each time that it is used."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.data import hugging_face, scan
from fedplat.data.blocks import Block, names_of
from fedplat.data.federated import PartitionedData, Samples
from fedplat.data.items import FORMS, Collate, Collated, Items, is_nested, is_pair
from fedplat.data.lazy import LazySamples
from fedplat.data.memmap import Array
from fedplat.data.pools import as_array, pool_blocks, prepare_samples
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.python_texts import text_block

log = logging.getLogger("fedplat")
ClientData = tuple[Any, Any] | Dataset[Any] | DataLoader[Any]
Clients = Iterable[ClientData] | Mapping[Any, ClientData]


class Entry(NamedTuple):
    #: What errors call it by.
    place: str
    given: Any
    owner: str = ""

    def items(self) -> Items:
        return self.given if isinstance(self.given, Items) else Items.of(self.place, self.given)


class NotArrays(Exception):
    """The samples are random, differ in size, have several parts, or are too many."""


def _each_client(clients: Clients) -> Iterator[tuple[Any, ClientData]]:
    """Each client's key and data. Clients are numbered in this order."""
    if hugging_face.is_partitioner(clients):
        return enumerate(hugging_face.partitions(clients))
    if isinstance(clients, Dataset | DataLoader | Tensor | np.ndarray | str) or not isinstance(clients, Iterable):
        raise InputError(f"data: found a {type(clients).__name__}. Pass a list with, for each client, {FORMS}.")
    return iter(clients.items()) if isinstance(clients, Mapping) else enumerate(clients)


def name_clients(clients: Clients) -> dict[Any, ClientData]:
    if not (named := dict(_each_client(clients))):
        raise InputError(f"data: there are no clients. Pass a list with, for each client, {FORMS}.")
    return named


def train_and_test(given: Any) -> tuple[Any, Any]:
    """A pair of data sets or loaders is a client's training samples and its share of the test set."""
    is_both = is_pair(given) and all(isinstance(o, Dataset | DataLoader) or hugging_face.is_table(o) for o in given)
    return (given[0], given[1]) if is_both else (given, None)


def gather(
    clients: Clients,
    test: ClientData | None,
    seed: int,
    options: LoadOptions = LoadOptions(),
    classes: Sequence[str] | None = None,
    collate: Collate | None = None,
) -> PartitionedData:
    """An iterator of clients' arrays is read one client at a time."""
    tests = [] if test is None else [Entry("test_data", Collated.of(test, collate))]

    def entry(key: Any, given: Any) -> Entry:
        own, held_out = train_and_test(given)
        if held_out is not None and test is None:
            tests.append(Entry(f"data[{key!r}][1]", Collated.of(held_out, collate)))
        return Entry(f"data[{key!r}]", Collated.of(own, collate), repr(key).strip("'"))

    entries = itertools.starmap(entry, _each_client(clients))
    first = list(itertools.islice(entries, 1))
    named = first[0].given if first and isinstance(clients, Mapping) else clients
    classes = classes or hugging_face.class_names(named)
    if isinstance(clients, Iterator) and first and _is_arrays(first[0].given) and options.lazy is not True:
        try:
            return _as_arrays(itertools.chain(first, entries), tests, seed, options, classes)
        except NotArrays as error:
            raise InputError(f"{error}: it is not plain arrays, as the first client's data is. Pass a list.") from None
    return pooled([*first, *entries], tests, seed, options, classes)


def pooled(
    entries: Sequence[Entry], tests: Sequence[Entry], seed: int, options: LoadOptions, classes: Sequence[str] | None
) -> PartitionedData:
    try:
        _check_size([*entries, *tests], options)
        data = _as_arrays(entries, tests, seed, options, classes)
    except NotArrays:
        data = None
    data = data or _as_lazy(entries, tests, seed, options, classes)
    entry = entries[int(np.flatnonzero(data.sizes)[0])]
    if _is_arrays(entry.given) or options.tokenizer:
        return data
    with seeding.seeded_module(seed, "probe", 0, 0, torch.device("cpu")), (items := entry.items()).reading():
        return data.under(data.preprocessing.model_copy(update={"input_key": items.lone_key()}))


def _as_lazy(
    entries: Sequence[Entry], tests: Sequence[Entry], seed: int, options: LoadOptions, classes: Sequence[str] | None
) -> PartitionedData:
    sources = _readable([*entries, *tests], seed, options)
    sources, held_out = sources[: len(entries)], [own for own in sources[len(entries) :] if len(own)]
    if not any(map(len, sources)):
        raise InputError("data: no client has any samples.")
    if tests and not held_out:
        raise InputError("test_data: it should hold at least one sample, and only finite values.")
    pool, lazy_test, known = scan.pooled_lazily(sources, held_out, seed, options, classes)
    test: Samples | None = lazy_test
    if lazy_test is not None and known.is_plain and not lazy_test.is_sampled:
        # A test set is seldom random, and is read whole in every evaluation.
        with suppress(NotArrays, InputError), seeding.seeded_torch(seed, "data"):
            test = prepare_samples([block_of(Entry(own.place, own), options) for own in held_out], known, True)
    owners = np.repeat(np.arange(len(sources)), list(map(len, sources)))
    return PartitionedData.from_owners(pool, owners, len(sources), known, test, [entry.owner for entry in entries])


def _readable(entries: Sequence[Entry], seed: int, options: LoadOptions) -> list[Items]:
    """What cannot be read by number is read now."""
    with seeding.seeded_torch(seed, "data"):
        sources = (entry.items() for entry in entries)
        return [own.held() if own.is_stream or options.lazy is False else own for own in sources]


def narrowed(data: PartitionedData, key: str, seed: int, options: LoadOptions) -> PartitionedData:
    """As arrays if it can be, for a module that takes only this entry of each item."""
    pool, known = data.pool, data.preprocessing
    if not isinstance(pool, LazySamples) or pool.is_sampled or len(pool) != sum(map(len, pool.reader.sources)):
        return data
    readers = [own.reader.sources if isinstance(own, LazySamples) else [] for own in (pool, data.test)]
    entries, tests = ([Entry(own.place, replace(own, key=key)) for own in sources] for sources in readers)
    try:
        arrays = _as_arrays(entries, tests, seed, replace(options, task=known.task), known.classes or None)
    except NotArrays:
        return data
    return replace(data, pool=arrays.pool, test=arrays.test, preprocessing=arrays.preprocessing)


def samples_of(entry: Entry, seed: int, known: Preprocessing, labelled: bool, options: LoadOptions) -> Samples:
    """New samples, as a model with this preprocessing takes them."""
    if known.is_plain:
        with suppress(NotArrays), seeding.seeded_torch(seed, "data"):
            _check_size([entry], options)
            return prepare_samples([block_of(entry, options)], known, labelled)
    if not len(source := _readable([entry], seed, options)[0]):
        raise InputError("data: it holds no samples.")
    found = scan.Scan.of([source], seed, replace(options, needs_classes=False))
    if labelled and found.largest[1] is None and known.task != "other":
        raise InputError(f"{entry.place} has no labels.")
    return found.samples(known, labelled)


def _check_size(entries: Sequence[Entry], options: LoadOptions) -> None:
    if options.lazy == "auto":
        sources = (entry.items() for entry in entries if isinstance(entry.given, Dataset | DataLoader))
        sized = [own for own in sources if not (own.is_stream or own.is_stacked) and len(own)]
        if sized and scan.estimated_bytes(sized) > options.cache_bytes:
            raise NotArrays


def _as_arrays(
    entries: Iterable[Entry], tests: Sequence[Entry], seed: int, options: LoadOptions, classes: Sequence[str] | None
) -> PartitionedData:
    blocks, held_out = ((block_of(entry, options) for entry in own) for own in (entries, tests))
    with seeding.seeded_torch(seed, "data"):
        first: dict[str, object] = {}
        train, test = _like_the_first(blocks, first), _like_the_first(held_out, first)
        return pool_blocks(train, test if tests else None, options, classes=classes, memory_mb=options.memory_mb)


def _like_the_first(blocks: Iterable[Block], first: dict[str, object]) -> Iterator[Block]:
    """Sequences or images may have another size at each client. Rows of a table may not."""
    for block in blocks:
        is_table = block.inputs.ndim < 3 and block.inputs.dtype.kind not in "iu"
        shape = block.inputs.shape[1:]
        if len(block.inputs) and first.setdefault("shape", shape) != shape and not is_table:
            raise NotArrays(block.place)
        yield block


def _is_arrays(given: Any) -> bool:
    if type(given) is TensorDataset:
        return len(given.tensors) == 2
    return is_pair(given) and not (is_nested(*given) or is_nested(*reversed(given)))


def block_of(entry: Entry, options: LoadOptions = LoadOptions()) -> Block:
    """Raises NotArrays if one array of inputs and one of labels would not be the same as the entry."""
    place, given, owner = entry
    if texts := text_block(place, given, options.tokenizer, owner):
        return texts
    is_table = hugging_face.is_plain_table(given) and options.lazy is not True
    if is_table and (columns := hugging_face.arrays(given)) is not None:
        return Block(place, *columns, owner)
    if not _is_arrays(given):
        return Block(place, *_read(entry.items(), options), owner)
    pair = given.tensors if isinstance(given, TensorDataset) else given
    try:
        inputs, labels = map(_array, pair)
    except (ValueError, TypeError, RuntimeError):
        raise NotArrays(place) from None
    if options.lazy is True or (inputs.dtype == object and inputs.ndim == 1 and np.ndim(next(inputs.flat, 0))):
        raise NotArrays(place)
    # A single label's name does not matter.
    label_names = names_of(pair[1]) if labels.shape[1:] > (1,) else None
    return Block(place, inputs, labels, owner, (names_of(pair[0]), label_names))


def _array(value: Any) -> Array:
    """A copy, since a generator may fill the same array for each client."""
    array = as_array(value)
    return array.astype(str) if array.dtype == object and all(isinstance(v, str) for v in array.flat) else array.copy()


def _read(items: Items, options: LoadOptions) -> tuple[Array, Array]:
    may_be_lazy = options.lazy == "auto" and not items.is_stream
    if options.lazy is True or items.collate or (may_be_lazy and not scan.repeats(items, (0, 1))):
        raise NotArrays(items.place)
    pairs, before = list[tuple[Array, Array]](), seeding.states()
    with items.reading():
        is_alike = all(_added(pairs, *items.sample(item)) for item in items.each())
    if not is_alike or ((is_random := seeding.states() != before) and may_be_lazy):
        raise NotArrays(items.place)
    if is_random and items.is_stream:
        log.warning("%s can only be read in order, so what is random in it is drawn once.", items.place)
    if not pairs:
        return np.empty(0), np.empty(0)
    return np.stack([x for x, _ in pairs]), np.stack([y for _, y in pairs])


def _added(pairs: list[tuple[Array, Array]], inputs: Any, labels: Any) -> bool:
    """Whether the sample is two arrays of the first one's shapes."""
    if not (isinstance(inputs, Tensor) and isinstance(labels, Tensor | str | bytes)):
        return False
    pairs.append((_array(inputs), _array(labels)))
    return [part.shape for part in pairs[-1]] == [part.shape for part in pairs[0]]
