"""What an experiment spends in privacy, and the noise that follows from its target."""

from __future__ import annotations

from fedplat.config.experiment import Experiment
from fedplat.core import extras
from fedplat.core.errors import InputError
from fedplat.strategies.accounting import SKELLAM_WORTH, composed_epsilon, least_noise


def epsilon_at(experiment: Experiment, noise: float, rounds: int) -> float:
    """By Rényi accounting of the Poisson-sampled Gaussian, for adding or removing one client."""
    if experiment.strategy.secure.is_on:
        # The server knows who takes part, so sampling hides nothing from it.
        return composed_epsilon(
            [(1.0, noise * SKELLAM_WORTH, experiment.turns(rounds))], experiment.privacy.delta, True
        )
    return composed_epsilon([(experiment.wanted / experiment.data.clients, noise, rounds)], experiment.privacy.delta)


def epsilon_after(experiment: Experiment, rounds: int) -> float:
    noise = with_noise(experiment).privacy.noise
    assert noise is not None
    return epsilon_at(experiment, noise, rounds)


def with_noise(experiment: Experiment) -> Experiment:
    """With the least noise that meets its target, unless it has a noise. Its number of clients must be known."""
    if (privacy := experiment.privacy).noise is not None or not privacy.is_on or not (target := privacy.target_epsilon):
        return experiment
    extras.require("privacy", "privacy", "dp_accounting")
    if (noise := least_noise(lambda noise: epsilon_at(experiment, noise, experiment.rounds), target)) is None:
        raise InputError(
            f"privacy.target_epsilon: no noise keeps {experiment.rounds:,} rounds within {target:g}. "
            "Raise it or privacy.delta, or lower rounds."
        )
    return at_noise(experiment, noise)


def at_noise(experiment: Experiment, noise: float) -> Experiment:
    return experiment.model_copy(update={"privacy": experiment.privacy.model_copy(update={"noise": noise})})


def check_budget(experiment: Experiment) -> None:
    privacy, rounds = experiment.privacy, experiment.rounds
    if (most := privacy.most_epsilon) is None or (spent := epsilon_after(experiment, rounds)) <= most:
        return
    problem = f"{rounds:,} rounds would spend an epsilon of {spent:.4g}"
    if most == privacy.max_epsilon:
        raise InputError(f"privacy.max_epsilon: {problem}. Raise privacy.noise, or lower rounds or clients_per_round.")
    raise InputError(
        f"privacy.target_epsilon: {problem} at the noise {privacy.noise:g}, and a run keeps the noise that it began "
        "with. Raise the target, lower rounds, or begin a new run without privacy.noise."
    )
