"""A run's speed groups: each one's share of the data, its share of the model's change, and its accuracy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core.population_file import UNKNOWN, KnownClients
from fedplat.core.run_format import Outcome
from fedplat.reports import speeds

Row = Mapping[str, Any]
LATE, DROPPED, AT_WORK = "always late", "always dropped", "still at work"
UNSELECTED, OFFLINE, UNABLE, UNTIMED = "never selected", "never online", "cannot train", "not timed"
#: In the order in which they are shown.
NAMES = (*reversed(speeds.NAMES[3]), *speeds.NAMES[1], UNTIMED, LATE, DROPPED, AT_WORK, UNSELECTED, OFFLINE, UNABLE)
#: The columns of tasks.csv that are read.
COLUMNS = (
    *("round", "client", "outcome", "samples", "steps", "epochs", "width", "weight", "norm"),
    *("download_s", "compute_s", "upload_s", "down_bytes", "up_bytes"),
)
#: The typical task has the medians of the replies in the first block of so many tasks that has any.
_FIRST_TASKS = 1000


class Stranger(Exception):
    """A task is of a client that the run does not have."""


@dataclass(slots=True)
class _Totals:
    """Of one client's tasks."""

    samples: int = 0
    late: int = 0
    replies: int = 0
    timed: int = 0
    log_s: float = 0.0
    used: int = 0
    weight: float = 0.0
    #: Of the used tasks that have a norm: their number, their weights, and their weights times their norms.
    measured: int = 0
    measured_weight: float = 0.0
    measured_change: float = 0.0


def _totals_of(tasks: Iterator[Row]) -> dict[int, _Totals]:
    totals: dict[int, _Totals] = {}
    typical: speeds.TypicalTask | None = None
    while block := list(itertools.islice(tasks, _FIRST_TASKS)):
        if typical is None and (timed := list(filter(speeds.is_timed, block))):
            typical = speeds.TypicalTask.of(timed)
        for task in block:
            own = totals.get(task["client"]) or totals.setdefault(task["client"], _Totals())
            own.samples = task["samples"] or own.samples
            own.late += task["outcome"] == Outcome.LATE
            own.replies += task["compute_s"] is not None
            own.used += task["outcome"] == Outcome.AGGREGATED
            if typical and speeds.is_timed(task):
                own.timed += 1
                own.log_s += math.log(typical.seconds(task))
            own.weight += task["weight"] or 0.0
            if task["weight"] and task["norm"] is not None:
                own.measured += 1
                own.measured_weight += task["weight"]
                own.measured_change += task["weight"] * task["norm"]
    return totals


def _clients(
    totals: Mapping[int, _Totals], seconds: Mapping[int, float], known: KnownClients | None, count: int, clock_s: float
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each client, its group's place in `NAMES` and its samples. One with no task and no samples has place -1."""
    places, samples = np.full(count, NAMES.index(UNSELECTED)), np.full(count, UNKNOWN)
    if known is not None:
        samples = known.samples.copy()
        places[known.first_online_s > clock_s] = NAMES.index(OFFLINE)
        places[known.is_unable] = NAMES.index(UNABLE)
        places[known.at_work] = NAMES.index(AT_WORK)
        places[samples == 0] = -1
    names = dict(zip(seconds, speeds.speed_names(np.array(list(seconds.values()))), strict=True))
    for client, own in totals.items():
        places[client] = NAMES.index(names.get(client) or (UNTIMED if own.replies else LATE if own.late else DROPPED))
        samples[client] = own.samples
    return places, samples


def _changes(groups: Sequence[Sequence[_Totals]]) -> list[float] | None:
    """Each group's sum of weight x norm. A task with no norm counts with its group's mean, or else with everyone's."""

    def mean_norm(members: Sequence[_Totals]) -> float | None:
        weight = sum(own.measured_weight for own in members)
        return sum(own.measured_change for own in members) / weight if weight else None

    if not (overall := mean_norm([own for members in groups for own in members])):
        return None
    norms = (overall if (norm := mean_norm(members)) is None else norm for members in groups)
    return [norm * sum(own.weight for own in members) for members, norm in zip(groups, norms, strict=True)]


def _label_shares(counts: Iterable[Sequence[int]]) -> list[float] | None:
    pooled = np.array(list(counts), float).sum(0)
    return (pooled / pooled.sum()).tolist() if pooled.sum() else None


def _accuracy(scores: Sequence[Row], label_shares: Sequence[float] | None, classes: Sequence[Row]) -> dict[str, Any]:
    """From held-out samples, or else from the classes that the test set has."""
    pairs, source = [(score["accuracy"], score["samples"]) for score in scores], "held-out samples"
    if not pairs:
        pairs, source = list(zip((row["accuracy"] for row in classes), label_shares or (), strict=False)), "classes"
    pairs = [pair for pair in pairs if pair[0] is not None]
    if not (total := sum(weight for _, weight in pairs)):
        return {"accuracy": None, "accuracy_from": None}
    return {"accuracy": sum(accuracy * weight for accuracy, weight in pairs) / total, "accuracy_from": source}


def speed_groups(
    tasks: Iterator[Row],
    known: KnownClients | None,
    setup: Row,
    clients: int,
    clock_s: float,
    scores: Sequence[Row],
    classes: Sequence[Row],
) -> list[dict[str, Any]]:
    """As `Run.speed_groups` gives them. `known` is None for a Flower app, or a folder from an earlier release."""
    if not (totals := _totals_of(tasks)):
        return []
    count = clients if known is None else len(known.samples)
    for client in (client for client in totals if client not in range(count)):
        raise Stranger(f"it names client {client}, but the clients run from 0 to {count - 1}")
    seconds = {client: math.exp(own.log_s / own.timed) for client, own in totals.items() if own.timed}
    places, samples = _clients(totals, seconds, known, count, clock_s)
    members = {NAMES[place]: np.flatnonzero(places == place) for place in np.unique(places[places >= 0])}
    held = {name: int(samples[own].sum()) if (samples[own] >= 0).all() else None for name, own in members.items()}
    if known is None and UNSELECTED in held and setup["samples"] is not None and setup["clients"] == count:
        held[UNSELECTED] = max(setup["samples"] - sum(filter(None, held.values())), 0)
    labels = {int(client): counts for client, counts in setup["label_counts"].items()}
    if known is not None and len(known.labelled):
        labels = dict(zip(known.labelled.tolist(), known.label_counts, strict=True))

    def within(name: str, clients: Iterable[int]) -> list[int]:
        return [client for client in clients if 0 <= client < count and places[client] == NAMES.index(name)]

    heard = [[totals[client] for client in within(name, totals)] for name in members]
    changes, score_of = _changes(heard), {score["client"]: score for score in scores}
    all_samples, all_used = sum(filter(None, held.values())), sum(own.used for own in totals.values())
    groups = []
    for number, (name, own) in enumerate(members.items()):
        times, used = [seconds[client] for client in within(name, seconds)], sum(one.used for one in heard[number])
        label_shares, own_samples = _label_shares(labels[client] for client in within(name, labels)), held[name]
        groups.append(
            {
                "group": name,
                "clients": own.tolist(),
                "task_s": float(np.median(times)) if times else None,
                "samples": own_samples,
                "data_share": own_samples / all_samples if own_samples is not None and all_samples else None,
                "updates": used,
                "update_share": used / all_used if all_used else None,
                "measured": sum(one.measured for one in heard[number]),
                "change_share": changes and changes[number] / sum(changes),
                **_accuracy([score_of[client] for client in within(name, score_of)], label_shares, classes),
                "label_shares": label_shares,
            }
        )
    return groups
