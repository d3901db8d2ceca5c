"""Chooses an engine and its tuning from a short measurement, which is kept for the next run like it on this machine."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from fedplat.clients.engines.base import Engine, LocalTraining
from fedplat.clients.engines.batched.chunks import GPU_CORES
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.mlp_detect import mlp_layers
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.core import provenance
from fedplat.core.files import cache_folder, write_atomically
from fedplat.core.work import Work
from fedplat.models.clone import structure
from fedplat.models.cost import ModelCost

#: The work that each candidate is timed on, on a CPU core.
_TRIAL_FLOPS = 6e9
#: A candidate must be this much quicker than the best so far in each of so many turns, or noise would choose.
_MARGIN, _TURNS = 0.96, 3
_SEQUENTIAL_CLIENTS = 3
#: No further candidate is tried after this.
_LONGEST_S = 10.0
#: A tuning, and whether the sequential engine is quicker still.
Found = tuple[Tuning, bool]
#: Trains once, and gives the seconds for each sample.
Timer = Callable[[], float]
_FOUND = TypeAdapter(Found)


def tuned(
    local: LocalTraining, cost: ModelCost, cohort: Sequence[Work], first: Tuning, options: Mapping[str, Sequence[Any]]
) -> Found:
    """`options` has the other values to try for some of the fields of `first`."""
    sizes = sorted((one.batch_size, one.steps) for one in cohort)
    # Rounded, so that another seed's cohort finds the same entry.
    shape = [
        round(2 * math.log2(value)) for value in (len(cohort), sizes[len(sizes) // 2][0], sum(w.seen for w in cohort))
    ]
    rule = (
        local.settings.moments,
        local.algorithm.defines("offset") or bool(local.settings.clip_norm),
        bool(mlp_layers(local)),
    )
    setting = structure(local.module), cost.sample_flops, shape, rule
    gpu = torch.cuda.get_device_name(local.device) if local.device.type == "cuda" else None
    place = provenance.provenance(gpu), torch.get_num_threads()
    key = hashlib.sha256(repr((setting, place, first, sorted(options.items()))).encode()).hexdigest()[:24]
    path = cache_folder() / "tuning" / f"{key}.json"
    with ExitStack() as stack:
        with suppress(OSError):
            # Runs that start together must agree, and would spoil each other's timings.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.parent / ".lock"))
        with suppress(OSError, ValidationError):
            return _FOUND.validate_json(path.read_bytes())
        best, is_sequential = _search(local, cost, cohort, first, options)
        with suppress(OSError):
            write_atomically(path, json.dumps([asdict(best), is_sequential]))
        return best, is_sequential


def _search(
    local: LocalTraining, cost: ModelCost, cohort: Sequence[Work], best: Tuning, options: Mapping[str, Sequence[Any]]
) -> Found:
    """One field at a time."""
    cores = torch.get_num_threads() if local.device.type == "cpu" else GPU_CORES
    budget = _TRIAL_FLOPS * cores / max(cost.sample_flops, 1)
    samples = sum(one.seen for one in cohort)
    work = list(cohort[: max(4, int(len(cohort) * budget / samples))])
    share = budget / sum(one.seen for one in work)
    work = [replace(one, steps=min(one.steps, max(2, int(one.steps * share)))) for one in work]
    weights = local.layout.first(local.module, local.device)

    def timer(engine: Engine, some: Sequence[Work] = work) -> Timer:
        def once() -> float:
            began = time.perf_counter()
            for chunk in engine.train(some, weights):
                float(chunk.weighted_sum([1.0] * len(chunk.work))[0])
            return (time.perf_counter() - began) / sum(one.seen for one in some)

        return once

    until_s, holder = time.perf_counter() + _LONGEST_S, timer(engine := BatchedEngine(local, cost, best))
    # A first call pays for memory and set-up, and would let any candidate win.
    holder()
    for field, values in options.items():
        for candidate in (replace(best, **{field: value}) for value in values if time.perf_counter() < until_s):
            if _wins(challenger := timer(BatchedEngine(local, cost, candidate)), holder):
                best, holder = candidate, challenger
    # A timing must not decide which random numbers a run gets.
    return best, not engine.is_random and _wins(timer(SequentialEngine(local), work[:_SEQUENTIAL_CLIENTS]), holder)


def _wins(challenger: Timer, holder: Timer) -> bool:
    """They take turns, so that a change in the machine's load meets both. The first turn may include set-up."""
    if challenger() > 2 * holder():
        return False
    return all(challenger() < _MARGIN * holder() for _ in range(_TURNS))
