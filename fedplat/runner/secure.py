"""Builds the stage of secure aggregation from an experiment's settings."""

from __future__ import annotations

from collections.abc import Callable

from fedplat.clients.engines.base import LocalTraining
from fedplat.config.experiment import Experiment
from fedplat.core.errors import MessageError
from fedplat.core.weights import as_buffers
from fedplat.secure.buffers import value_count
from fedplat.secure.identities import simulated_trust
from fedplat.secure.mean_code import MeanCode
from fedplat.secure.private_code import PrivateCode
from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.messages import digest_of
from fedplat.secure.protocol.participant import Trust
from fedplat.secure.settings import Masks
from fedplat.secure.stage import PrivateSum, SecureSum


def tolerance_of(experiment: Experiment) -> Tolerance:
    """Under privacy a client must know how many are in the sum, and it knows that only of its neighbours."""
    secure = _settings(experiment)
    all_neighbours = secure.all_neighbours or experiment.privacy.is_on
    return Tolerance(secure.dropouts, secure.colluders, secure.min_clients, all_neighbours)


def job_of(experiment: Experiment) -> bytes:
    """A server that told two clients different settings would find that they refuse each other's keys."""
    privacy = experiment.privacy
    noise = (privacy.noise, privacy.count_share) if privacy.is_on else None
    return digest_of(_settings(experiment).model_dump_json().encode(), repr((experiment.seed, noise)).encode())


def stage_of(experiment: Experiment, local: LocalTraining, is_simulated: bool, trust: Trust | None) -> SecureSum:
    """Only a real client has a `trust`."""
    secure, tolerance, job, layout = _settings(experiment), tolerance_of(experiment), job_of(experiment), local.layout

    def own(client: int) -> Trust:
        if trust is None:
            raise MessageError("it asks for a secure sum, and this client has no roster")
        return trust

    trust_of: Callable[[int], Trust] | None = own
    if is_simulated:
        trust_of = simulated_trust(secure.min_clients) if experiment.engine.full_masks else None
    if experiment.privacy.is_on:
        private = PrivateCode(experiment.privacy, tolerance, layout.size, experiment.seed, experiment.wanted)
        return PrivateSum(private, tolerance, job, False, trust_of)
    buffers = {name: local.module.get_buffer(name) for name in layout.buffer_names} | as_buffers(layout.extras)
    code = MeanCode(secure, layout, value_count(buffers), experiment.seed, experiment.strategy.aggregator)
    return SecureSum(code, tolerance, job, bool(secure.planned), trust_of)


def _settings(experiment: Experiment) -> Masks:
    secure = experiment.strategy.secure
    assert isinstance(secure, Masks)
    return secure
