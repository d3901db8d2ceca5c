"""Every refusal of settings that are each valid, but do not go together. They follow from the parts' traits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from fedplat.clients.algorithms.base import Phase
from fedplat.config.edge_clashes import with_fleets_edges
from fedplat.config.experiment import Experiment
from fedplat.config.privacy_clashes import with_privacy
from fedplat.config.secure_clashes import with_secure
from fedplat.config.toml_files import located
from fedplat.core.errors import InputError, describe
from fedplat.core.traits import StrategyPart

#: The key of a setting, and what is wrong with it.
Clashes = Iterator[tuple[str, str]]


def check(experiment: Experiment, place: Callable[[str], str]) -> None:
    """For any run. `place` says where a key was set."""
    checks = (_of_phases, _among_parts, _with_own_models, _with_required_narrowing, _with_settings, with_fleets_edges)
    for key, problem in (clash for clashes in checks for clash in clashes(experiment)):
        raise InputError(located(place(key), key, problem))


def check_dry(experiment: Experiment) -> None:
    if experiment.baseline != "none":
        raise InputError("baseline: it has no selection, planning or links for a dry run to size.")
    for key, part in _parts(experiment, lambda part: part.needs_training, downlink=True):
        raise InputError(
            f"{key}: {part.kind} depends on what training gives, and a dry run trains nothing. "
            "Choose another, or run it in full."
        )


def check_real(experiment: Experiment) -> None:
    """Refuse what only the simulator can do."""
    if experiment.baseline != "none":
        raise InputError(f"baseline: {experiment.baseline!r} has no server and no clients. Use `fedplat simulate`.")
    if experiment.attack.is_on:
        raise InputError("attack: attacks are simulated, and real clients make none. Use `fedplat simulate`.")


def check_server(experiment: Experiment) -> None:
    check_real(experiment)
    if experiment.clients_keep_state and (every := experiment.output.checkpoint_every or 1) > 1:
        raise InputError(
            f"output.checkpoint_every: found {every}, but real clients keep this strategy's state for one round "
            "back only, so each round must be saved. Use 1."
        )


def check_edge(experiment: Experiment) -> None:
    check_real(experiment)
    if not (clustering := experiment.strategy.clustering).suits_real_edges:
        raise InputError(
            f"strategy.clustering: found {clustering.kind!r}, but an edge's cluster is its own clients. "
            "Use edges or measured."
        )


def check_steady(experiment: Experiment, who: str) -> None:
    """Refuse clients that come and go or are tied to their data, where the simulator does not choose the cohorts."""
    if not experiment.fleet.is_steady:
        raise InputError(f"fleet: its clients come and go, which {who} cannot follow. Use `fedplat simulate`.")
    if experiment.fleet.tie.is_on:
        raise InputError(f"fleet.tie: it needs every client's labels, which {who} lacks. Use `fedplat simulate`.")


def check_flower_app(experiment: Experiment) -> None:
    check_steady(experiment, "a Flower app")
    if experiment.engine.ray:
        raise InputError("engine.ray: a Flower app trains by itself, in this process. Set it to none.")
    if experiment.strategy.secure.is_on:
        raise InputError("strategy.secure: a Flower app's clients send their updates as they are. Set it to none.")
    if experiment.privacy.is_asked_for or experiment.attack.is_on or experiment.baseline != "none":
        raise InputError(
            "a Flower app trains and aggregates by itself, so [privacy], [attack] and a baseline do not apply."
        )


def _parts(
    experiment: Experiment, has_trait: Callable[[StrategyPart], bool], downlink: bool = False
) -> Iterable[tuple[str, StrategyPart]]:
    """The parts with a trait. A codec's traits are of the uplink, so `downlink` says if one with steps has it."""
    strategy = experiment.strategy
    for name, part in strategy.parts.items():
        if (downlink and strategy.downlink.sends_steps) if name == "downlink" else has_trait(part):
            yield f"strategy.{name}", part


def _of_phases(experiment: Experiment) -> Clashes:
    algorithm = experiment.strategy.objective
    try:
        phases, adaptation = list(algorithm.phases()), list(algorithm.adaptation())
    except Exception as error:
        yield "strategy.objective", f"its phases or its adaptation raised {describe(error)}"
        return
    for phase in (*phases, *adaptation):
        if not (isinstance(phase, Phase) and phase.is_sound):
            yield (
                "strategy.objective",
                f"found {phase!r:.90}, but a fedplat.parts.Phase trains all, shared, local or personal, has work and "
                "lr_factor above 0, and has a pull only if it is personal.",
            )
    if not phases or phases[-1] not in (Phase("all"), Phase("shared")) or any(phase.is_sent for phase in phases[:-1]):
        yield (
            "strategy.objective",
            'its phases should end in Phase("all") or Phase("shared"), which makes the update as it was planned. Any '
            "other should train the local layers or the personal model.",
        )
    if any(phase.is_sent for phase in adaptation):
        yield "strategy.objective", "its adaptation should train the local layers or the personal model."


def _with_own_models(experiment: Experiment) -> Clashes:
    strategy, evaluate, (key, layers) = experiment.strategy_at_work, experiment.evaluate, experiment.local_layers
    if strategy.objective.needs_local_layers and not layers and experiment.train.local is None:
        yield "strategy.objective", f"{strategy.objective.kind} trains local layers. Name some in train.local."
    if not experiment.is_personal:
        return
    cause = key if layers else strategy.objective.kind
    if strategy.transform.needs_one_model:
        yield (
            "strategy.transform",
            f"{strategy.transform.kind} works on one model, and under {cause} each client has its own.",
        )
    if experiment.privacy.is_on:
        yield (
            key if layers else "strategy.objective",
            f"it would void the privacy guarantee: under {cause} each client has a model of its own, with no noise. "
            "Train one model privately, and then adapt it in another run, with train.start_from.",
        )
    is_unscored = layers and "holdout" in evaluate.model_fields_set and not evaluate.holdout
    if is_unscored and evaluate.has_goal:
        yield (
            "evaluate.holdout",
            f"under {key} only clients can score a model, as a target or a plateau needs. Set it above 0.",
        )


def _among_parts(experiment: Experiment) -> Clashes:
    strategy = experiment.strategy.for_run(experiment.rounds)
    schedule, clustering = strategy.schedule, strategy.clustering
    if strategy.selector.gives_weights:
        for key, part in _parts(experiment, lambda part: part.weighs_clients):
            yield (
                key,
                f"{part.kind} weighs clients in its own way, and would lose the weights of {strategy.selector.kind}.",
            )
    if schedule.is_asynchronous:
        why = f"and under the schedule {schedule.kind!r} tasks outlast their round. Choose another, or use a barrier."
        for key, part in _parts(experiment, lambda part: part.needs_cohort):
            yield key, f"{part.kind} needs a cohort that trains together, {why}"
    if clustering.has_own_models:
        why = f"and under the clustering {clustering.kind!r} each cluster trains its own."
        for key, part in _parts(experiment, lambda part: part.needs_one_model, downlink=True):
            yield key, f"{part.kind} works on one model, {why}"
    if clustering.has_edges:
        why = f"and under the clustering {clustering.kind!r} each cluster trains on an edge of its own."
        for key, part in _parts(experiment, lambda part: part.needs_one_server, downlink=True):
            yield key, f"{part.kind} needs every client to talk to the one server, {why}"
        if (algorithm := experiment.strategy.objective).defines("extras"):
            yield "strategy.objective", f"{algorithm.kind} has extras that one server must merge, {why}"
        if algorithm.defines("correct"):
            yield "strategy.objective", f"{algorithm.kind} corrects the step of one server, {why}"


def with_narrow_models(experiment: Experiment) -> Clashes:
    """What keeps a run from having narrow models."""
    strategy, (key, layers) = experiment.strategy, experiment.local_layers
    why = "and under the transform narrow some clients train only a part of it."
    for name, part in _parts(experiment, lambda part: part.needs_whole_model):
        yield name, f"{part.kind} needs updates of the whole model, {why}"
    if experiment.is_personal:
        cause = (key, "a local layer") if layers else ("strategy.objective", strategy.objective.kind)
        yield cause[0], f"{cause[1]} keeps a client's own values for the whole model, {why}"


def _with_required_narrowing(experiment: Experiment) -> Clashes:
    if (narrowing := experiment.strategy_at_work.transform.narrowing) and narrowing.required:
        yield from with_narrow_models(experiment)


def _with_settings(experiment: Experiment) -> Clashes:
    clustering = experiment.strategy.clustering
    if experiment.deploy.edges and not clustering.suits_real_edges:
        yield (
            "deploy.edges",
            f"an edge's cluster is the clients that are connected to it, and the clustering {clustering.kind!r} "
            "does not keep to that. Set strategy.clustering to edges or measured, or run with no edges.",
        )
    if (optimizer := experiment.train.optimizer) != "sgd":
        for _, part in _parts(experiment, lambda part: part.needs_sgd):
            yield "train.optimizer", f"{part.kind} relies on SGD's steps, which {optimizer}'s are not."
    if (
        isinstance(end := experiment.train.cosine_rounds, int)
        and end < experiment.rounds
        and not experiment.train.cosine_floor
    ):
        yield (
            "rounds",
            f"found {experiment.rounds:,}, but the rate is 0 after round {end:,}, where train.cosine_rounds ends. "
            "Use at most that many rounds, or begin a run with a longer cosine or a train.cosine_floor.",
        )
    if experiment.baseline != "none" and experiment.attack.is_on:
        yield "baseline", "a baseline has no server to attack. Set attack.kind to none."
    if experiment.baseline != "none" and experiment.engine.ray:
        yield "baseline", "a baseline trains in one process, and not on Ray's workers. Set engine.ray to none."
    yield from with_secure(experiment)
    yield from with_privacy(experiment)
