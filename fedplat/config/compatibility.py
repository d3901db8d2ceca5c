"""What may stand beside differential privacy, and the strategy that a private run really takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedplat.compression.base import Compressor
from fedplat.core import extras
from fedplat.core.errors import InputError
from fedplat.data.tables.settings import Table
from fedplat.server.strategy import Strategy
from fedplat.strategies.aggregators import Mean
from fedplat.strategies.clustering.base import NoClustering
from fedplat.strategies.planners import Fixed
from fedplat.strategies.privacy import Coins, NoisySum
from fedplat.strategies.schedules import Barrier, Deadline
from fedplat.strategies.selectors import Uniform

if TYPE_CHECKING:
    from fedplat.config.experiment import Experiment
    from fedplat.core.weights import Layout


def clashes(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """Each setting that would void the guarantee, and why."""
    strategy, data = experiment.strategy, experiment.data
    schedule, codec = strategy.schedule, strategy.codec
    waits_alike = (
        isinstance(schedule, Barrier)
        and type(schedule) in (Barrier, Deadline)
        and not (schedule.extra or schedule.grace)
    )
    reasons = {
        "selector": type(strategy.selector) is not Uniform
        and "does not give each client its own secret coin. Use uniform",
        "planner": type(strategy.planner) is not Fixed and "lets one client change the others' work. Use fixed",
        "objective": strategy.objective.is_controlled and "sends variates with no noise. Use plain or proximal",
        "aggregator": type(strategy.aggregator) is not Mean and "has no known sensitivity. Use mean",
        "clustering": type(strategy.clustering) is not NoClustering
        and "groups clients, by raw label counts or updates, or in tiers. Use none",
        "schedule": not waits_alike and "selects by speed here. Use barrier or deadline, with no extra and no grace",
        "codec": isinstance(codec, Compressor)
        and (codec.asks_again or codec.keeps_state)
        and "carries one round or client into another. Use dense, or a codec of one exchange with feedback = false",
    }
    for name, reason in reasons.items():
        if reason:
            yield f"strategy.{name}", f"{getattr(strategy, name).kind} {reason}"
    if isinstance(schedule, Deadline) and experiment.fleet.root_mbps:
        yield "fleet.root_mbps", "under a deadline, a shared link lets one client make the others late. Use a barrier"
    if experiment.fleet.availability.varies:
        yield "fleet.availability", "one client moves the clock, and with it who else is online. Leave it out"
    if experiment.evaluate.holdout:
        yield "evaluate.holdout", "clients' own scores have no noise, and name them. Use a test set that is public"
    if isinstance(data, Table) and data.preprocessing is None:
        yield (
            "data.preprocessing",
            "a table's scaling and categories would come from clients' rows with no noise. Make them from public "
            "rows with `fedplat inspect --save`, and name that file here",
        )
    if experiment.baseline != "none":
        yield "baseline", "it trains with no server"


def chance(experiment: Experiment) -> float:
    return experiment.wanted / experiment.data.clients


def check(experiment: Experiment, layout: Layout) -> None:
    privacy = experiment.privacy
    extras.require("privacy", "privacy", "dp_accounting")
    if layout.buffer_names:
        raise InputError(
            f"privacy: the model's buffer {layout.buffer_names[0]} would be averaged with no noise. Use GroupNorm in "
            "place of BatchNorm, or register a constant buffer with persistent=False."
        )
    if privacy.max_epsilon and (spent := privacy.epsilon(chance(experiment), experiment.rounds)) > privacy.max_epsilon:
        raise InputError(
            f"privacy.max_epsilon: {experiment.rounds:,} rounds would spend an epsilon of {spent:.3g}. "
            "Raise privacy.noise, or lower rounds or clients_per_round."
        )


def privatised(strategy: Strategy, experiment: Experiment, layout: Layout) -> Strategy:
    selector = Coins(chance=chance(experiment), clients=experiment.data.clients)
    aggregator = NoisySum(settings=experiment.privacy, expected=experiment.wanted, size=layout.size)
    return strategy.model_copy(update={"selector": selector, "aggregator": aggregator})
