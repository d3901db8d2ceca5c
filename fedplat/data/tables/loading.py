"""Divides tables among clients, and turns their rows into features."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import InputError, suggest
from fedplat.core.names import folded, natural
from fedplat.data import partitions
from fedplat.data.federated import PartitionedData, Samples
from fedplat.data.folders import client_names, files_in
from fedplat.data.memmap import Array, Store
from fedplat.data.preprocessing import LoadOptions, Preprocessing
from fedplat.data.tables import disclosure
from fedplat.data.tables.cells import Words
from fedplat.data.tables.read import SUFFIXES
from fedplat.data.tables.rows import Rows, read_rows
from fedplat.data.tables.summaries import CombinedSummary, Summary, summarise
from fedplat.data.views import training_rows

if TYPE_CHECKING:
    from fedplat.data.tables.settings import Table

log = logging.getLogger("fedplat")
Ints = NDArray[np.int64]
_BLOCK_VALUES = 4_000_000
#: Larger folders are read twice, so that one file is in memory at a time.
_KEPT_BYTES = 2e8
_FURTHEST = 1e6


def features(rows: Rows, known: Preprocessing, own: Ints) -> Iterator[Array]:
    """Of some rows, a block at a time. A category that training never saw is all zeros, as a missing one is."""
    width, places = known.input_shape[0], {}
    for column in known.columns or ():
        if words := rows.words.get(column.name):
            numbers = {name: number for number, name in enumerate(column.categories)}
            places[column.name] = np.array([*(numbers.get(name, -1) for name in words.names), -1])
    for part in np.array_split(own, 1 + len(own) * width // _BLOCK_VALUES):
        block, first = np.zeros((len(part), width), np.float32), 0
        for column in known.columns or ():
            if column.scale:
                values = rows.numbers[column.name][part] if column.name in rows.numbers else np.full(len(part), np.nan)
                scaled = (values - column.scale.mean) / column.scale.deviation
                block[:, first] = np.nan_to_num(scaled.clip(-_FURTHEST, _FURTHEST))
                block[:, first + 1 : first + column.width] = np.isnan(values)[:, None]
            elif column.name in places:
                found = places[column.name][rows.words[column.name].codes[part]]
                block[np.flatnonzero(found >= 0), first + found[found >= 0]] = 1
            first += column.width
        yield block


def labels(rows: Rows, known: Preprocessing) -> Array:
    if isinstance(rows.label, Words):
        numbers = {name: number for number, name in enumerate(known.classes)}
        for name in set(rows.label.names) - numbers.keys():
            raise InputError(f"{rows.path}: found the class {name!r}. {suggest(name, known.classes[:20])}")
        return np.array([numbers[name] for name in rows.label.names], np.int64)[rows.label.codes]
    if rows.label is None or known.label_scale is None:
        return np.zeros(len(rows), np.int64)
    scaled = (rows.label - known.label_scale.mean) / known.label_scale.deviation
    return scaled.clip(-_FURTHEST, _FURTHEST).astype(np.float32)[:, None]


def _warn_of_unseen(rows: Rows, known: Preprocessing) -> None:
    for column in known.columns or ():
        if (words := rows.words.get(column.name)) and (unseen := sorted(set(words.names) - set(column.categories))):
            log.warning("%s: no training row has %r in %r, so it counts as missing.", rows.path, unseen[0], column.name)


def _files(table: Table, path: Path) -> list[Path]:
    return files_in(path, SUFFIXES, (table.test_path, table.preprocessing)) if path.is_dir() else [path]


def new_samples(table: Table, path: Path, known: Preprocessing, labelled: bool) -> tuple[Samples, list[str]]:
    """The rows of a file or a folder as a trained model takes them, and where each one stands."""
    store, all_labels, places = Store(table.memory_mb), [], []
    for file in files_in(path, SUFFIXES) if path.is_dir() else [path]:
        rows = read_rows(file, table, known.task, known, labelled)
        _warn_of_unseen(rows, known)
        for block in features(rows, known, np.arange(len(rows))):
            store.add(block)
        all_labels.append(labels(rows, known))
        places += [] if labelled else [f"{file.name}:{line}" for line in rows.lines.tolist()]
    if not sum(map(len, all_labels)):
        raise InputError(f"{path} has no rows.")
    return Samples.of(store.finish(), np.concatenate(all_labels)), places


def _divided(table: Table, rows: Rows, seed: int) -> tuple[Ints, list[str]]:
    """The owner of each row of a single file, and the clients' names."""
    if table.client_column is not None:
        if rows.clients is None:
            raise InputError(f"{rows.path} has no column {table.client_column!r}, which data.client_column names.")
        return rows.clients.ranks(), sorted(rows.clients.names, key=natural)

    def numbers(column: str | None) -> Array:
        if not rows.numbers or (column and folded(column) not in rows.numbers):
            raise InputError(f"data.partition.column: it should hold numbers. {suggest(column or '', rows.numbers)}")
        matrix = np.stack([rows.numbers[name] for name in ([folded(column)] if column else sorted(rows.numbers))], 1)
        return np.asarray(np.nan_to_num((matrix - np.nanmean(matrix, 0)) / np.nanstd(matrix, 0).clip(min=1e-300)))

    label = rows.label.ranks() if isinstance(rows.label, Words) else np.asarray(rows.label)
    owners = partitions.divide(table.partition, label, numbers, table.clients, seed, str(rows.path))
    return owners, [str(client) for client in range(table.clients)]


def _one_client(rows: Rows) -> Rows:
    if rows.clients and len(rows.clients.names) > 1:
        raise InputError(f"{rows.path} has the rows of several clients, but in a folder each file is one client.")
    return rows


def _training(own: Ints, client: int, seed: int, options: LoadOptions) -> Ints:
    return own[training_rows(len(own), options.holdout, seed, client)]


def load(table: Table, seed: int, options: LoadOptions) -> PartitionedData:
    path, known, tally = table.parts()[0], table.given_preprocessing(), CombinedSummary()
    # What real sites would send of the same rows.
    sent, small_clients = CombinedSummary(), 0
    files, kept, owners = _files(table, path), {}, []
    is_small = not path.is_dir() or sum(file.stat().st_size for file in files if file.is_file()) < _KEPT_BYTES
    names = client_names(files)
    for number, file in enumerate(files):
        rows = read_rows(file, table, known.task if known else options.task, known, keeps_clients=True)
        if path.is_dir():
            owners.append(np.full(len(_one_client(rows)), number))
        else:
            found, names = _divided(table, rows, seed)
            owners.append(found)
        order = np.argsort(owners[-1], kind="stable")
        clients, starts = np.unique(owners[-1][order], return_index=True)
        for client, own in zip(clients.tolist(), np.split(order, starts[1:]), strict=False) if not known else ():
            if client >= 0:
                training = _training(own, client, seed, options)
                tally.add(str(file), summarise(rows, own, training))
                sent.add(str(file), disclosure.disclosed(rows, own, training, table, options.min_rows))
                small_clients += len(training) < options.min_rows
        if not len(rows):
            log.warning("%s has no rows.", file)
        if known:
            _warn_of_unseen(rows, known)
        kept[file] = rows if is_small else None
    if known is None:
        known = tally.preprocessing(options.task == "regression", table)
        disclosure.warn_of_other_features(known, sent, small_clients, table, options.min_rows)

    store, all_labels = Store(table.memory_mb), []
    for file in files:
        if (rows_again := kept.pop(file)) is None:
            rows_again = read_rows(file, table, known.task, known)
        for block in features(rows_again, known, np.arange(len(rows_again))):
            store.add(block)
        all_labels.append(labels(rows_again, known))
    pool = Samples.of(store.finish(), np.concatenate(all_labels))
    test = new_samples(table, test_path, known, True)[0] if (test_path := table.parts()[1]) else None
    return PartitionedData.from_owners(pool, np.concatenate(owners), len(names), known.classes, test, names, known)


@dataclass(frozen=True)
class SiteTable:
    """A real client's rows: its own file, or else its share of the experiment's."""

    table: Table
    file: Path
    own: Ints
    summary: Summary

    @classmethod
    def of(cls, table: Table, file: Path | None, client: int, seed: int, options: LoadOptions) -> SiteTable:
        is_shared = file is None and not table.parts()[0].is_dir()
        files = [file] if file else _files(table, table.parts()[0])
        if file is None and not is_shared and client >= len(files):
            raise InputError(f"--number: found {client}, but {table.path} has only {len(files)} files.")
        rows = read_rows(
            file := files[0 if file or is_shared else client], table, options.task, keeps_clients=is_shared
        )
        own = np.flatnonzero(_divided(table, rows, seed)[0] == client) if is_shared else np.arange(len(rows))
        if not len(own) and not is_shared:
            log.warning("%s has no rows.", file)
        disclosure.check_header(file, rows, table)
        summary = disclosure.disclosed(rows, own, _training(own, client, seed, options), table, options.min_rows)
        return cls(table, file, own, summary)

    def samples(self, known: Preprocessing) -> Samples:
        rows, store = read_rows(self.file, self.table, known.task, known), Store(self.table.memory_mb)
        if self.table.preprocessing:
            _warn_of_unseen(rows, known)
        for block in features(rows, known, self.own):
            store.add(block)
        return Samples.of(store.finish(), labels(rows, known)[self.own])


def count_clients(table: Table, task: str) -> int:
    """Without reading a row, where the files' names tell."""
    if (path := table.parts()[0]).is_dir():
        return len(_files(table, path))
    clients = read_rows(path, table, task, keeps_clients=True).clients if table.client_column is not None else None
    return len(clients.names) if clients else table.clients
