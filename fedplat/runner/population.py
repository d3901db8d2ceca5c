"""Gathers what a run knows of every client, so that a report can show those that were never heard."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fedplat.core import run_format
from fedplat.core.population_file import UNKNOWN, KnownClients
from fedplat.core.transport import Population
from fedplat.data.federated import has_label_counts, label_counts
from fedplat.data.views import in_round
from fedplat.runner.backend import RunStart
from fedplat.server.state import Server, ServerState
from fedplat.simulation.population import SimulatedPopulation

_MOST_LABELLED, _MOST_CLASSES = 1000, 1000
#: The first three fields of `KnownClients`.
_Facts = tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.float32]]


def write_population(
    start: RunStart, server: Server, state: ServerState, has_partitions: bool, has_ended: bool
) -> None:
    """Labels go with the final model's accuracy on each class, so they are counted only once the run has ended."""
    data, population = start.prepared.local.data, server.transport.population
    labelled, counts = np.zeros(0, np.int64), np.zeros((0, 0), np.int64)
    if isinstance(population, SimulatedPopulation):
        facts = _simulated(population, data.sizes)
        if has_ended and (start.folder / run_format.CLASS_SCORES).exists() and has_label_counts(data, _MOST_CLASSES):
            filled = np.flatnonzero(data.sizes)
            # An even step could fall in with a pattern in the clients' numbers, and so miss a kind of client.
            labelled = np.sort(filled[np.argsort(filled * np.sqrt(2) % 1)[:_MOST_LABELLED]])
            counts = np.array(label_counts(in_round(data, state.round), labelled.tolist()), np.int64)
    else:
        facts = _real(population, start, has_partitions)
    at_work = np.array(sorted(state.in_flight.tasks) if has_ended else [], np.int64)
    KnownClients(*facts, at_work, labelled, counts).save(start.folder / run_format.POPULATION)


def _simulated(population: SimulatedPopulation, sizes: NDArray[np.int64]) -> _Facts:
    is_unable = np.ones(len(sizes), bool)
    is_unable[population.able] = False
    window = population.window(np.arange(len(sizes)), 0.0)
    first_s = np.zeros(len(sizes)) if window is None else window[0].clip(min=0)
    return sizes.astype(np.int64), is_unable, first_s.astype(np.float32)


def _real(population: Population, start: RunStart, has_partitions: bool) -> _Facts:
    """Only what clients say when they join. One that has not come back since a resume keeps what it said before."""
    count, path = start.experiment.data.clients, start.folder / run_format.POPULATION
    samples, is_unable, first_s = np.full(count, UNKNOWN), np.zeros(count, bool), np.full(count, np.inf, np.float32)
    if start.past and path.exists():
        earlier = KnownClients.load(path)
        samples, is_unable, first_s = earlier.samples.copy(), earlier.is_unable.copy(), earlier.first_online_s.copy()
    for client in range(count):
        # The server has no entry for a client that has not joined.
        with suppress(KeyError):
            (samples[client],), (most,) = population.samples([client]), population.max_batch([client])
            is_unable[client], first_s[client] = not (most and samples[client]), 0.0
    has_joined, sizes = first_s == 0, start.prepared.local.data.sizes
    # Where those that came hold the server's own partitions, so would the others.
    if has_partitions and len(sizes) == count and (samples == sizes)[has_joined].all():
        samples = sizes.astype(np.int64)
    return samples, is_unable, first_s
