"""The refusals of settings that would void differential privacy."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fedplat.config.experiment import Experiment
from fedplat.config.record_clashes import with_record_privacy
from fedplat.data.tables.source import Table
from fedplat.strategies.privacy import Privacy

_NOT_PRIVATE = {
    "planner": "may let one client change the others' work. Use fixed",
    "objective": "may keep or send more than the update, with no noise. Use plain or proximal",
    "codec": "may carry one round or client into another. Use dense, or a codec of one exchange with feedback = false",
    "clustering": "groups clients, by raw label counts or updates, or in tiers. Use none",
    "schedule": "may select by speed. Use barrier or deadline, with no extra and no grace",
}
#: A private run puts parts of its own in these places, so they must hold what those stand in for.
_REPLACED = {
    "selector": ("uniform", "does not give each client its own secret coin"),
    "aggregator": ("mean", "has no known sensitivity"),
}


def with_privacy(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """The key of each setting, and what is wrong with it."""
    if (privacy := experiment.privacy).is_on:
        for key, reason in _voiding(experiment):
            yield key, f"it would void the privacy guarantee: {reason}."
    elif privacy.is_per_record:
        yield from with_record_privacy(experiment)
    elif privacy != Privacy(keep_records=privacy.keep_records):
        yield "privacy.noise", "it is not set, nor is privacy.target_epsilon, so the run would not be private."


def _voiding(experiment: Experiment) -> Iterator[tuple[str, str]]:
    for name, part in experiment.strategy.parts.items():
        key = f"strategy.{name}"
        if name in _REPLACED:
            kind, reason = _REPLACED[name]
            if part.kind != kind:
                yield key, f"{part.kind} {reason}. Use {kind}"
        elif name != "downlink" and (not part.dp_safe or part.keeps_state):
            yield key, f"{part.kind} {_NOT_PRIVATE.get(name, 'does not declare that it is dp_safe')}"
    if experiment.strategy.schedule.longest_s < math.inf and experiment.fleet.root_mbps:
        yield "fleet.root_mbps", "under a deadline, a shared link lets one client make the others late. Use a barrier"
    if experiment.fleet.availability.varies:
        yield "fleet.availability", "one client moves the clock, and with it who else is online. Leave it out"
    if experiment.evaluate.holdout:
        yield "evaluate.holdout", "clients' own scores have no noise, and name them. Use a test set that is public"
    if isinstance(experiment.data, Table) and experiment.data.preprocessing is None:
        yield (
            "data.preprocessing",
            "a table's scaling and categories would come from clients' rows with no noise. Make them from public "
            "rows with `fedplat inspect --save`, and name that file here",
        )
    if experiment.baseline != "none":
        yield "baseline", "it trains with no server"
