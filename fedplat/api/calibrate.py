"""`fedplat.calibrate`: a deployed run's timings as a fleet file."""

from __future__ import annotations

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from fedplat.api import line_fit
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, check_new, file_in, user_path, write_new
from fedplat.core.run_format import Mode, Outcome
from fedplat.core.settings import FILE_FORMAT
from fedplat.reports.run import Run, as_run

log = logging.getLogger("fedplat")
Task = dict[str, Any]
#: Where a run had one batch size, the share of a step that is taken to be fixed.
_FIXED_SHARE = 1 / 3
#: Where its messages had one length, the most of a transfer that is taken to be latency and the protocol.
_MOST_LATENCY_S = 0.05
_MOST_MBPS = 1e5


def calibrate(run: Run | PathLike, out: PathLike = "fleet.toml") -> Path:
    """Write a fleet in which each client of a deployed run has the device that its tasks show. Returns its path."""
    opened = as_run(run)
    check_new(path := file_in(user_path(out), "fleet.toml"))
    if opened.summary["mode"] != Mode.DEPLOYMENT:
        raise InputError(f"{opened.path} was not deployed, so its times are those of the fleet that it was given.")
    tasks: dict[int, list[Task]] = defaultdict(list)
    for task in opened.tasks():
        tasks[task["client"]].append(task)
    answered = {client: done for client in sorted(tasks) if (done := [t for t in tasks[client] if t["compute_s"]])}
    if not answered:
        raise InputError(f"{opened.path} records no answered task. A private run keeps none.")
    # A first task also pays for the connection and for cold caches.
    answered = {client: done[len(done) > 2 :] for client, done in answered.items()}
    if narrow := [client for client, done in answered.items() if (_widest(done)[0].get("width") or 1) < 1]:
        log.warning("%s clients trained only a narrow model, and their times are that model's.", f"{len(narrow):,}")
    answered = {client: _widest(done) for client, done in answered.items()}
    devices, guessed = [], set[str]()
    for client, done in answered.items():
        speeds, own = _device(done)
        dropouts = sum(task["outcome"] == Outcome.DROPPED for task in tasks[client]) / len(tasks[client])
        figures = {key: line_fit.rounded(value) for key, value in (speeds | {"dropout": dropouts}).items()}
        devices.append({"name": f"{done[0]['device']} #{client}", "clients": [client], **figures})
        guessed |= own
    for missing in sorted(guessed):
        log.warning("This run does not show %s, so that is a guess.", missing)
    if late := sum(task["outcome"] == Outcome.LATE for own in tasks.values() for task in own):
        log.warning("%s tasks were late and have no times, so the fleet is faster than the real one.", f"{late:,}")
    if silent := opened.setup["clients"] - len(answered):
        log.warning("%s clients never answered, and will each be given another's device.", f"{silent:,}")
    description = f"Calibrated from {len(opened.rounds):,} deployed rounds. Its step times hold for that run's model."
    header = tomli_w.dumps({"format": FILE_FORMAT, "description": description})
    write_new(path, header + "".join(f"\n[[devices]]\n{tomli_w.dumps(device)}" for device in devices))
    return path


def _widest(tasks: list[Task]) -> list[Task]:
    """Those with the widest model, since one line cannot fit several."""
    most = max(task.get("width") or 1 for task in tasks)
    return [task for task in tasks if (task.get("width") or 1) == most]


def _device(tasks: list[Task]) -> tuple[dict[str, float], set[str]]:
    """A client's figures, and what had to be guessed."""

    def column(key: str) -> np.ndarray:
        return np.array([task[key] or 0 for task in tasks], float)

    steps = line_fit.fit(column("steps"), column("epochs") * column("samples"), column("compute_s"), _FIXED_SHARE)
    guessed = set() if steps.is_measured else {"how a step's time depends on its batch size"}
    # A second exchange's bytes are in a task's, and its time is not.
    single = column("second_s") == 0
    links = []
    for size, time in (("down_bytes", "download_s"), ("up_bytes", "upload_s")):
        sizes, times_s = (column(key)[single if single.any() else slice(None)] for key in (size, time))
        share = min(_MOST_LATENCY_S / max(float(np.median(times_s)), 1e-7), 0.9)
        links.append(line_fit.fit(np.ones(len(sizes)), sizes.clip(min=1), times_s, share))
    if not all(link.is_measured for link in links):
        guessed.add("how much of a transfer is latency and how much bandwidth")
    down, up = (min(8e-6 / max(link.unit_s, 1e-30), _MOST_MBPS) for link in links)
    figures = {
        "step_ms": max(1e3 * steps.fixed_s, 1e-6),
        "sample_ms": 1e3 * steps.unit_s,
        "jitter": min(steps.jitter, 5),
    }
    latency_ms = 1e3 * float(np.mean([link.fixed_s for link in links]))
    return figures | {"down_mbps": max(down, 1e-6), "up_mbps": max(up, 1e-6), "latency_ms": latency_ms}, guessed
