"""`fedplat.profile`: this machine's speed on an experiment's model, as a device profile."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import tomli_w

from fedplat.api import line_fit
from fedplat.api.overrides import as_layer, own_data_layers
from fedplat.config.load import Source, resolve
from fedplat.core import provenance
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, check_new, file_in, user_path, write_new
from fedplat.core.settings import FILE_FORMAT
from fedplat.core.work import Work

if TYPE_CHECKING:
    from fedplat.runner.prepare import PassedModel, Prepared

_LEAST_PASSES, _LEAST_TRIAL_S = 3, 0.02


def profile(
    experiment: Source | None = None,
    out: PathLike = "device.toml",
    *,
    model: PassedModel | None = None,
    data: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    seconds: float = 5.0,
) -> Path:
    """Time training as a client does it, at several batch sizes, and write a device profile. Returns its path.

    `data` is a site's own file, as for `inspect`. The profile has no link, which is not measured.
    """
    if not (isinstance(seconds, int | float) and 0 < seconds <= 3600):
        raise InputError(f"--seconds: found {seconds!r}, but it should be above 0 and at most 3,600.")
    layers = [as_layer(overrides)]
    if model is not None:
        from fedplat.api.simulate import passed_layers

        layers = passed_layers(overrides, model)[0]
    resolved = resolve(own_data_layers(experiment, layers, data))
    check_new(path := file_in(user_path(out), "device.toml"))

    import torch

    from fedplat.core.threads import torch_threads
    from fedplat.runner.prepare import prepare
    from fedplat.runner.server_data import without_partitions

    with torch_threads(resolved.engine.threads):
        load_data = without_partitions(resolved, None)[1] if resolved.data.kind == "own" else None
        prepared = prepare(resolved, model, load_data)
        line, threads = _timed(prepared, seconds), torch.get_num_threads()
    device, cost = prepared.local.device, prepared.cost
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else provenance.processor()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    speeds = {"step_ms": 1e3 * line.fixed_s, "sample_ms": 1e3 * line.unit_s}
    if cost.sample_flops and (flop_s := min(line.unit_s / cost.sample_flops, line.fixed_s / 2 / cost.trainable)) > 0:
        # As a rate, so that it carries over to a model of another size.
        speeds["step_ms"] -= 2e3 * cost.trainable * flop_s
        speeds |= {"sample_ms": max(1e3 * (line.unit_s - cost.sample_flops * flop_s), 0.0), "gflops": 1e-9 / flop_s}
    speeds |= {"step_ms": max(speeds["step_ms"], 1e-6), "jitter": min(line.jitter, 5), "memory_mb": free / 1e6}
    speeds["codec_ns"] = _codec_ns(prepared)
    table = {
        "format": FILE_FORMAT,
        "description": name,
        "source": f"Timed on {date.today()} with a model of {cost.trainable:,} parameters. The link was not measured.",
        "threads": threads,
    } | {key: line_fit.rounded(round(value, 9)) for key, value in speeds.items()}
    write_new(path, tomli_w.dumps(table) + "# Add this device's down_mbps, up_mbps and latency_ms.\n")
    return path


def _codec_ns(prepared: Prepared) -> float:
    """With the experiment's codec, or the recommended recipe's if that is dense or needs a server's instructions."""
    import numpy as np

    from fedplat.compression.quantisers import Place
    from fedplat.pipeline.error_feedback import ErrorFeedback

    codec, layout, times_s = prepared.experiment.strategy.codec, prepared.local.layout, []
    if codec.is_plain or codec.asks_again:
        codec = resolve([as_layer({"strategy": "fedplat"})]).strategy.codec
    update = np.random.default_rng(0).standard_normal(layout.size, np.float32)
    for _ in range(_LEAST_PASSES if layout.size else 0):
        began_s = time.perf_counter()
        ErrorFeedback(codec, layout.sizes).compress(update, {}, Place(0, 0, 0))
        times_s.append(time.perf_counter() - began_s)
    return 1e9 * min(times_s, default=0.0) / max(layout.size, 1)


def _timed(prepared: Prepared, seconds: float) -> line_fit.Line:
    from fedplat.clients.engines.sequential import SequentialEngine
    from fedplat.clients.timer import Pace
    from fedplat.data.federated import example, largest, single_client_data

    local, base = prepared.local, min(prepared.experiment.train.batch_size, int(prepared.local.data.sizes.sum()))
    batches = sorted({max(2, base // 2), max(base, 4), max(2 * base, 8)})
    data = single_client_data(largest(example(local.data, batches[-1])), 0, local.data.preprocessing)
    engine = SequentialEngine(replace(local, data=data))
    weights = local.layout.first(engine.module, local.device)

    def trial(batch: int, steps: int) -> tuple[int, int, float]:
        pace = engine.pace = Pace(local.device, threading.Event(), None)
        engine.train_one(work := Work(1, 0, batches[-1], batch, steps, 0.0), weights)
        return steps, work.seen, pace.elapsed_s

    # A size's first steps are slow, and are left out.
    steps = {batch: 2 + int(_LEAST_TRIAL_S / [trial(batch, 1) for _ in range(2)][-1][2]) for batch in batches}
    trials, until_s = list[tuple[int, int, float]](), time.monotonic() + seconds
    while len(trials) < _LEAST_PASSES * len(batches) or time.monotonic() < until_s:
        trials += [trial(batch, steps[batch]) for batch in batches]
    counts, seen, times_s = zip(*trials, strict=True)
    return line_fit.fit(counts, seen, times_s, 0.5)
