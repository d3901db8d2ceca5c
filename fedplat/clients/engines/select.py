"""Decides which engine trains a model, and how."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from fedplat.clients.engines import autotune
from fedplat.clients.engines.allocator import keep_freed_memory
from fedplat.clients.engines.base import Engine, LocalTraining
from fedplat.clients.engines.batched import native, self_check
from fedplat.clients.engines.batched.chunks import Chunker, has_convolutions
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.batched.mlp_detect import mlp_layers
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.forked import ForkedEngine, is_worth_forking, may_fork
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.engines.settings import Choice, EngineSettings
from fedplat.core.errors import InputError
from fedplat.core.work import Work, steps_for
from fedplat.models.cost import ModelCost

log = logging.getLogger("fedplat")
#: A round with fewer is over too soon for a measurement, or a second core, to pay.
_LARGE_ROUND_FLOPS = 2e9
#: With a larger step than this, the self-check and the measurements alone would take minutes.
_LARGE_STEP_FLOPS = 6e10
_CPU_MEMORY_MB = 1000.0
#: Each step of a chunk costs time in Python, so chunks are larger than those of the MLP kernel, which has none.
_CHUNK_MB = 144.0


def choose(
    settings: EngineSettings, local: LocalTraining, cost: ModelCost, clients: int, earlier: Choice | None = None
) -> Choice:
    """For rounds of so many `clients`. A resumed run keeps its `earlier` choice, but for what the settings name."""
    choice = _engine(settings, local := local.all_shared(), cost, clients, earlier)
    if choice is earlier and settings.workers and "workers" in choice.tuning:
        return replace(choice, tuning={"workers": min(settings.workers, choice.tuning["workers"])})
    if choice.engine == "batched" or choice is earlier:
        return choice
    # Each process holds a model, its gradient and moments, an update on its way, and a step's activations.
    process_mb = (
        4 * cost.trainable * (5 + local.settings.moments) + local.settings.batch_size * cost.sample_bytes
    ) / 1e6
    fitting = int((settings.memory_mb or _CPU_MEMORY_MB) / max(process_mb, 1e-6))
    # With too few of them, PyTorch's own threads put more cores to work.
    threads = min(torch.get_num_threads(), clients)
    workers = settings.workers or (min(threads, fitting) if 2 * min(fitting, clients) > torch.get_num_threads() else 1)
    if workers > 1 and is_worth_forking(cost, _typical_cohort(local, clients)) and may_fork(local):
        return replace(choice, tuning={"workers": workers})
    return choice


def _engine(
    settings: EngineSettings, local: LocalTraining, cost: ModelCost, clients: int, earlier: Choice | None
) -> Choice:
    named = {
        key: value for key in Tuning.__dataclass_fields__ if (value := getattr(settings, key)) not in (None, "auto")
    }
    if earlier is not None and settings.kind in ("auto", earlier.engine):
        if earlier.engine == "sequential":
            return earlier
        before = Tuning(**earlier.tuning)
        tuning = _possible(replace(before, **named), local, is_insisted=True)
        if _path(tuning) == _path(before):
            return replace(earlier, tuning=asdict(replace(tuning, workers=min(tuning.workers, before.workers))))
    if settings.kind == "sequential":
        return Choice("sequential")
    if local.algorithm.defines("train"):
        return _sequential(settings, "the client algorithm takes its own steps")
    if local.step_rule:
        return _sequential(settings, "each record's gradient is clipped alone")

    is_cpu, cohort = local.device.type == "cpu", _typical_cohort(local, clients)
    step_flops = cost.sample_flops * np.median([one.batch_size for one in cohort])
    if settings.kind == "auto" and is_cpu and step_flops >= _LARGE_STEP_FLOPS and settings.precision == "float32":
        return Choice("sequential", "its steps are so large that batching would save nothing")
    is_large = cost.sample_flops * sum(one.seen for one in cohort) >= _LARGE_ROUND_FLOPS
    memory_mb = settings.memory_mb or (_CPU_MEMORY_MB if is_cpu else torch.cuda.mem_get_info(local.device)[1] / 4e6)
    chunk_mb = memory_mb if not is_cpu else Tuning.chunk_mb if mlp_layers(local) else _CHUNK_MB
    first = Tuning("native", chunk_mb=min(chunk_mb, memory_mb), memory_mb=memory_mb)
    first = replace(first, workers=torch.get_num_threads() if is_large else 1)
    first = _possible(replace(first, **named), local, is_insisted="kernels" in named)
    reason, needs_one_worker = self_check.compare_engines(local, first, settings.kind == "batched")
    if reason is not None:
        choice = _sequential(settings, reason)
        log.warning("Using the sequential engine, since %s.", reason)
        return choice
    tuning = replace(first, workers=1) if needs_one_worker else first
    client_mb = Chunker(local.module, cost, local.settings.step_copies, tuning).client_bytes(cohort[0]) / 1e6
    if settings.kind == "auto" and 2 * client_mb * tuning.workers > memory_mb:
        return Choice("sequential", "two of its clients would not fit in engine.memory_mb on each thread")
    if not (settings.tune and is_large):
        return Choice("batched", tuning=asdict(tuning))
    options = {key: values for key, values in _options(tuning, local, client_mb).items() if key not in named}
    if settings.kind == "auto" or any(options.values()):
        tuning, is_sequential = autotune.tuned(local, cost, cohort, tuning, options)
        if is_sequential and settings.kind == "auto":
            return Choice("sequential", "it was measured to be the quicker for this model", is_measured=True)
        if _path(tuning) != _path(first) and self_check.compare_engines(local, tuning)[0] is not None:
            tuning = replace(tuning, kernels=first.kernels, layout=first.layout)
    return Choice("batched", tuning=asdict(tuning))


def _sequential(settings: EngineSettings, reason: str) -> Choice:
    if settings.kind == "batched":
        raise InputError(f"engine.kind: found 'batched', but {reason}. Use auto or sequential.")
    return Choice("sequential", reason)


def _path(tuning: Tuning) -> tuple[str, str]:
    """What the self-check vouches for. On another path, tensors lie otherwise in memory."""
    return tuning.kernels, tuning.layout


def _typical_cohort(local: LocalTraining, clients: int) -> list[Work]:
    sizes, train = local.data.sizes, local.settings
    filled = np.flatnonzero(sizes)
    chosen = np.random.default_rng(0).choice(filled, min(clients, len(filled)), replace=False)
    plans = ((int(client), int(sizes[client]), min(train.batch_size, int(sizes[client]))) for client in chosen)
    return [Work(1, client, size, batch, steps_for(train.epochs, size, batch), 0.0) for client, size, batch in plans]


def _options(first: Tuning, local: LocalTraining, client_mb: float) -> dict[str, Sequence[Any]]:
    has_images = has_convolutions(local.module)
    sizes_mb = (max(first.chunk_mb, 2 * client_mb) * factor for factor in (1 / 3, 3))
    return {
        "kernels": ["portable"]
        * (first.kernels == "native" and (has_images or first.workers < torch.get_num_threads())),
        "layout": ["channels-first"] * has_images,
        "chunk_mb": [float(f"{size:.2g}") for size in sizes_mb if client_mb <= size <= first.memory_mb / first.workers],
        "workers": [1] * (first.workers > 1),
    }


def _possible(tuning: Tuning, local: LocalTraining, is_insisted: bool) -> Tuning:
    if local.runs_data_code:
        # Threads would share the generators that the user's code draws from.
        tuning = replace(tuning, workers=1)
    if local.device.type != "cpu":
        return replace(tuning, kernels="portable", workers=1)
    try:
        if tuning.kernels == "native":
            native.kernels()
    except native.Unavailable as error:
        if is_insisted:
            raise InputError(
                f"engine.kernels: this run takes the native kernels, but {error}. Install gcc or clang, or set it to "
                "portable."
            ) from None
        log.info("The engine takes its slower, portable path, since %s.", error)
        return replace(tuning, kernels="portable")
    return tuning


def build(choice: Choice, local: LocalTraining, cost: ModelCost) -> Engine:
    keep_freed_memory(choice.tuning.get("chunk_mb", 0) if local.device.type == "cpu" else 0)
    if choice.engine == "batched":
        return BatchedEngine(local, cost, Tuning(**choice.tuning))
    workers = choice.tuning.get("workers", 1)
    return ForkedEngine(local, cost, workers) if workers > 1 else SequentialEngine(local)
