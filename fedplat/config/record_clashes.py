"""The refusals of settings that do not go with privacy for each record."""

from __future__ import annotations

from collections.abc import Iterator

from fedplat.config.experiment import Experiment
from fedplat.data.tables.source import Table


def with_record_privacy(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """The key of each setting, and what is wrong with it. Whatever only works on the noisy updates is allowed."""
    privacy = experiment.privacy
    if privacy.noise is None and privacy.target_epsilon is None:
        yield "privacy.unit", "record needs privacy.target_epsilon or privacy.noise. Set one."
    for key, reason in _unfit(experiment):
        yield key, f"it does not go with privacy for each record: {reason}."


def _unfit(experiment: Experiment) -> Iterator[tuple[str, str]]:
    strategy, (key, layers) = experiment.strategy.for_run(experiment.rounds), experiment.local_layers
    objective, one_task = strategy.objective, "and a site's noise is for one task of [train] in each round"
    if experiment.privacy.clip_quantile is not None:
        yield "privacy.clip_quantile", "it adapts the bound on clients' updates. Leave it out, and set privacy.clip"
    if objective.defines("train"):
        yield "strategy.objective", f"{objective.kind} takes its own steps, with no noise. Use one that does not"
    if experiment.is_personal:
        yield (
            key if layers else "strategy.objective",
            "a site's own model would be trained and scored outside its accountant. Train one model privately, and "
            "then adapt it in another run, with train.start_from",
        )
    if strategy.selector.needs_training:
        yield "strategy.selector", f"{strategy.selector.kind} goes by sites' losses, which stay there. Use uniform"
    if not strategy.planner.dp_safe:
        yield "strategy.planner", f"{strategy.planner.kind} may change a site's batch and steps, {one_task}. Use fixed"
    if strategy.schedule.is_asynchronous:
        yield (
            "strategy.schedule",
            f"under {strategy.schedule.kind} tasks outlast their round, {one_task}. Use barrier or deadline",
        )
    if not strategy.clustering.dp_safe:
        yield (
            "strategy.clustering",
            f"{strategy.clustering.kind} may ask for label counts, losses or inner rounds, {one_task}. Use none",
        )
    if experiment.evaluate.holdout:
        yield "evaluate.holdout", "sites' own scores have no noise. Use a test set that is public"
    if isinstance(experiment.data, Table) and experiment.data.preprocessing is None:
        yield (
            "data.preprocessing",
            "a table's scaling and categories would come from sites' rows with no noise. Make them from public rows "
            "with `fedplat inspect --save`, and name that file here",
        )
    if any(drift.change == "mix" for drift in experiment.labels.drift):
        yield "labels.drift", "a new mix draws some records many times, so each would count for many. Leave it out"
    if experiment.baseline != "none":
        yield "baseline", "it has no sites to keep accounts. Run it without [privacy]"
    if experiment.engine.ray:
        yield "engine.ray", "a worker would train without the sites' accounts. Set it to none"
