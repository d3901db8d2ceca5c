"""Divides tables among clients, and turns their rows into features."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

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
from fedplat.data.tables.settings import TableSettings
from fedplat.data.tables.summaries import CombinedSummary, Summary, summarise
from fedplat.data.views import training_rows

log = logging.getLogger("fedplat")
Ints = NDArray[np.int64]
_BLOCK_VALUES = 4_000_000
#: Larger folders are read twice, so that one file is in memory at a time.
_KEPT_BYTES = 2e8
_MOST_DEVIATIONS = 1e6


def _features(rows: Rows, known: Preprocessing, own: Ints) -> Iterator[Array]:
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
                block[:, first] = np.nan_to_num(scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS))
                block[:, first + 1 : first + column.width] = np.isnan(values)[:, None]
            elif column.name in places:
                found = places[column.name][rows.words[column.name].codes[part]]
                block[np.flatnonzero(found >= 0), first + found[found >= 0]] = 1
            first += column.width
        yield block


def _labels(rows: Rows, known: Preprocessing) -> Array:
    if isinstance(rows.label, Words):
        numbers = {name: number for number, name in enumerate(known.classes)}
        for name in set(rows.label.names) - numbers.keys():
            raise InputError(f"{rows.path}: found the class {name!r}. {suggest(name, known.classes[:20])}")
        return np.array([numbers[name] for name in rows.label.names], np.int64)[rows.label.codes]
    if rows.label is None or known.label_scale is None:
        return np.zeros(len(rows), np.int64)
    scaled = (rows.label - known.label_scale.mean) / known.label_scale.deviation
    return scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).astype(np.float32)[:, None]


def _samples(table: TableSettings, known: Preprocessing, files: Iterable[Rows], own: Ints | None = None) -> Samples:
    """Of all the rows of some files, or of the rows `own` of one."""
    store, labels = Store(table.memory_mb), []
    for rows in files:
        chosen = np.arange(len(rows)) if own is None else own
        for block in _features(rows, known, chosen):
            store.add(block)
        labels.append(_labels(rows, known)[chosen])
    return Samples.of(store.finish(), np.concatenate(labels))


def _warn_of_unseen(rows: Rows, known: Preprocessing) -> None:
    for column in known.columns or ():
        if (words := rows.words.get(column.name)) and (unseen := sorted(set(words.names) - set(column.categories))):
            log.warning("%s: no training row has %r in %r, so it counts as missing.", rows.path, unseen[0], column.name)


def _files(table: TableSettings, path: Path) -> list[Path]:
    return files_in(path, SUFFIXES, but=(table.test_path, table.preprocessing))


def new_samples(table: TableSettings, path: Path, known: Preprocessing, labelled: bool) -> tuple[Samples, list[str]]:
    """The rows of a file or a folder as a trained model takes them, and where each one stands."""
    places: list[str] = []

    def read(file: Path) -> Rows:
        rows = read_rows(file, table, known.task, known, labelled)
        _warn_of_unseen(rows, known)
        places.extend([] if labelled else (f"{file.name}:{line}" for line in rows.lines.tolist()))
        return rows

    if not (samples := _samples(table, known, map(read, files_in(path, SUFFIXES)))):
        raise InputError(f"{path} has no rows.")
    return samples, places


def _row_owners(table: TableSettings, rows: Rows, seed: int) -> tuple[Ints, list[str]]:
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


def _summaries(
    table: TableSettings, rows: Rows, own: Ints, client: int, seed: int, options: LoadOptions
) -> tuple[Summary, Summary]:
    """Of a client that has the rows `own`: the whole summary, and what a real site would send of it."""
    training = own[training_rows(len(own), options.holdout, seed, client)]
    whole = summarise(rows, own, training)
    return whole, disclosure.disclosed(whole, rows, own, training, table, options.min_rows)


def _rows_by_client(owners: Ints) -> Iterator[tuple[int, Ints]]:
    order = np.argsort(owners, kind="stable")
    clients, starts = np.unique(owners[order], return_index=True)
    groups = zip(clients.tolist(), np.split(order, starts[1:]), strict=False)
    return ((client, own) for client, own in groups if client >= 0)


def load(table: TableSettings, seed: int, options: LoadOptions) -> PartitionedData:
    path, test_path = table.parts()
    known = table.given_preprocessing()
    files = _files(table, path)
    names = client_names(files)
    is_small = not path.is_dir() or sum(file.stat().st_size for file in files if file.is_file()) < _KEPT_BYTES
    all_whole, all_sent = CombinedSummary(), CombinedSummary()
    kept, all_owners = {}, []
    for number, file in enumerate(files):
        rows = read_rows(file, table, known.task if known else options.task, known, keeps_clients=True)
        if not path.is_dir():
            owners, names = _row_owners(table, rows, seed)
        elif rows.clients and len(rows.clients.names) > 1:
            raise InputError(f"{file} has the rows of several clients, but in a folder each file is one client.")
        else:
            owners = np.full(len(rows), number)
        all_owners.append(owners)
        if not len(rows):
            log.warning("%s has no rows.", file)
        if known:
            _warn_of_unseen(rows, known)
        else:
            for client, own in _rows_by_client(owners):
                whole, sent = _summaries(table, rows, own, client, seed, options)
                all_whole.add(str(file), whole)
                all_sent.add(str(file), sent)
        if is_small:
            kept[file] = rows
    if known is None:
        known = all_whole.preprocessing(options.task == "regression", table)
        disclosure.warn_of_other_features(known, all_sent, table, options.min_rows)
    again = (kept.pop(file) if is_small else read_rows(file, table, known.task, known) for file in files)
    pool = _samples(table, known, again)
    test = new_samples(table, test_path, known, True)[0] if test_path else None
    return PartitionedData.from_owners(pool, np.concatenate(all_owners), len(names), known, test, names)


@dataclass(frozen=True)
class SiteTable:
    """A real client's rows: its own file, or else its share of the experiment's."""

    table: TableSettings
    file: Path
    own: Ints
    summary: Summary

    @classmethod
    def of(cls, table: TableSettings, file: Path | None, client: int, seed: int, options: LoadOptions) -> SiteTable:
        is_shared = file is None and not table.parts()[0].is_dir()
        if file is None:
            files = _files(table, table.parts()[0])
            if not is_shared and client >= len(files):
                raise InputError(f"--number: found {client}, but {table.path} has only {len(files)} files.")
            file = files[0 if is_shared else client]
        rows = read_rows(file, table, options.task, keeps_clients=is_shared)
        own = np.flatnonzero(_row_owners(table, rows, seed)[0] == client) if is_shared else np.arange(len(rows))
        if not len(own) and not is_shared:
            log.warning("%s has no rows.", file)
        disclosure.check_header(file, rows, table)
        _, sent = _summaries(table, rows, own, client, seed, options)
        return cls(table, file, own, sent)

    def samples(self, known: Preprocessing) -> Samples:
        rows = read_rows(self.file, self.table, known.task, known)
        if self.table.preprocessing:
            _warn_of_unseen(rows, known)
        return _samples(self.table, known, [rows], self.own)


def count_clients(table: TableSettings, task: str) -> int:
    """Without reading a row, where the files' names tell."""
    if (path := table.parts()[0]).is_dir():
        return len(_files(table, path))
    clients = read_rows(path, table, task, keeps_clients=True).clients if table.client_column is not None else None
    return len(clients.names) if clients else table.clients
