"""A real client's samples: a numbered partition, its own arrays, or its own files."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedplat.config.experiment import Experiment
from fedplat.core.errors import InputError
from fedplat.core.files import user_path
from fedplat.data.blocks import Block
from fedplat.data.federated import Samples, example, shard_of, zeros_like
from fedplat.data.file_sources import Files
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.site_data import SiteData, load_site_data
from fedplat.data.tables.source import Table
from fedplat.deployment.signature import partition_hash
from fedplat.runner.prepare import client_view

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Summary


@dataclass(frozen=True)
class Held:
    experiment: Experiment
    #: Its samples under a preprocessing.
    samples: Callable[[Preprocessing], Samples]
    #: What it knows by itself. None if it must wait for the server's.
    known: Preprocessing | None = None
    #: Four samples to try a model on, where it may hold none of its own.
    examples: Samples | None = None
    partition: str | None = None
    summary: Summary | None = None
    #: How many rows its table has.
    rows: int = 0


def held(experiment: Experiment, client: int, data: SiteData | None) -> Held:
    source, seed, reading = experiment.data, experiment.seed, experiment.reading
    path = user_path(data) if isinstance(data, str | os.PathLike) else None
    if reading.tokenizer:
        # A site with files of its own builds its model only once a server has named the classes.
        reading.tokenizer.digest()
    if isinstance(source, Table):
        from fedplat.data.tables.loading import SiteTable

        if data is not None and (path is None or path.is_dir()):
            raise InputError("data: the experiment's data is a table, so a client's own is the path of one file.")
        holding = SiteTable.of(source, path, client, seed, reading)
        # A site with too few rows takes no part, so its rows need not fit the server's classes.
        samples = holding.samples if holding.summary.rows else no_samples
        return Held(experiment, samples, summary=holding.summary, rows=len(holding.own))
    if data is None:
        whole = source.load(seed, reading)
        if client >= len(whole.sizes):
            raise InputError(f"--number: found {client}, but the data's clients run from 0 to {len(whole.sizes) - 1}.")
        own, experiment = shard_of(whole, client), experiment.counted(len(whole.sizes))
        partition = partition_hash(client_view(experiment, whole), client)
        return Held(experiment, lambda known: own, whole.preprocessing, example(whole, 4), partition)
    if isinstance(source, Files) and path is not None:
        if not path.exists():
            raise InputError(f"data: there is no file or folder {path}.")
        return Held(experiment, lambda known: source.new_samples(path, known, True, False, reading)[0])
    taken = load_site_data("data", data, seed, reading, test=False)
    if len(bad := taken.pool.inputs.isfinite().reshape(len(taken.pool), -1).all(1).logical_not().nonzero()):
        raise InputError(
            f"data: sample {int(bad[0])} has a value that is not finite, so every update would be refused."
        )
    known = taken.preprocessing
    return Held(experiment, partial(_in_order, taken.pool, known), known, example(taken, 4) if taken.is_lazy else None)


def no_samples(known: Preprocessing) -> Samples:
    return zeros_like(known).subset(np.arange(0))


def _in_order(pool: Samples, own: Preprocessing, known: Preprocessing) -> Samples:
    """With a frame's columns in the order that the server has them."""
    if (own.input_names, own.label_names) == (known.input_names, known.label_names):
        return pool
    block = Block("data", pool.inputs.numpy(), pool.labels.numpy(), names=(own.input_names, own.label_names))
    block = block.ordered(known.input_names, known.label_names)
    return Samples.of(np.ascontiguousarray(block.inputs), np.ascontiguousarray(block.labels), pool.full_scale)
