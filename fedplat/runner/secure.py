"""Builds secure aggregation from an experiment's settings."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from fedplat.clients.engines.base import LocalTraining
from fedplat.config.experiment import Experiment
from fedplat.config.noise import with_noise
from fedplat.core.errors import InputError, MessageError
from fedplat.core.weights import as_buffers
from fedplat.deployment.site import SiteConfig
from fedplat.secure.buffers import value_count
from fedplat.secure.identities import simulated_trust, site_trust
from fedplat.secure.mean_code import MeanCode
from fedplat.secure.private_code import PrivateCode
from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.messages import BOX_BYTES, digest_of
from fedplat.secure.protocol.participant import Trust
from fedplat.secure.settings import Masks
from fedplat.secure.side_sums import Rules, score_form
from fedplat.secure.stage import PrivateSum, SecureSum

_LEDGER = "sums.json"


def rules_of(experiment: Experiment) -> Rules:
    """A server that told two clients different settings would find that they refuse each other's keys."""
    secure, privacy = _settings(experiment), with_noise(experiment).privacy
    noise = (privacy.noise, privacy.count_share) if privacy.is_on else None
    # Under privacy a client must know how many are in the sum, and it knows that only of its neighbours.
    tolerance = Tolerance(secure.dropouts, secure.colluders, secure.min_clients, secure.all_neighbours or privacy.is_on)
    return Rules(tolerance, digest_of(secure.model_dump_json().encode(), repr((experiment.seed, noise)).encode()))


def secrecy_of(experiment: Experiment, config: SiteConfig) -> tuple[Rules, Trust] | None:
    if not experiment.strategy.secure.is_on:
        return None
    if not config.is_long_lived:
        raise InputError(
            "strategy.secure: a sum's secrets stay in memory, and a SuperNode starts a process for each message. "
            "Use `fedplat client`."
        )
    identity, roster = experiment.deploy.identity, experiment.deploy.roster
    if identity is None or roster is None:
        raise InputError(
            f"deploy.{'identity' if identity is None else 'roster'}: under secure aggregation a site needs a key of "
            "its own, and a roster of all the sites' keys. `fedplat identity FILE` makes the key, and prints its line "
            "for the roster."
        )
    most = experiment.turns(experiment.rounds) if experiment.privacy.is_on else None
    ledger, rules = SumLedger(config.state / _LEDGER, most), rules_of(experiment)
    return rules, site_trust(Path(identity), Path(roster), ledger, rules.tolerance.min_clients)


def most_bytes(experiment: Experiment, local: LocalTraining) -> int:
    """The longest message of a client's, in a sum of updates or of scores."""
    (scores,) = score_form(local.evaluator.tally_size)
    code = stage_of(experiment, local, False, None).code
    return max(code.most_bytes, scores.packed_bytes, BOX_BYTES * experiment.data.clients)


def stage_of(experiment: Experiment, local: LocalTraining, is_simulated: bool, trust: Trust | None) -> SecureSum:
    """Only a real client has a `trust`."""
    secure, (tolerance, job), layout = _settings(experiment), rules_of(experiment), local.layout

    def own(client: int) -> Trust:
        if trust is None:
            raise MessageError("it asks for a secure sum, and this client has no roster")
        return trust

    trust_of: Callable[[int], Trust] | None = own
    if is_simulated:
        trust_of = simulated_trust(secure.min_clients) if experiment.engine.full_masks else None
    if experiment.privacy.is_on:
        private = PrivateCode(
            with_noise(experiment).privacy, tolerance, layout.size, experiment.seed, experiment.wanted
        )
        return PrivateSum(private, tolerance, job, False, trust_of)
    buffers = {name: local.module.get_buffer(name) for name in layout.buffer_names} | as_buffers(layout.extras)
    code = MeanCode(secure, layout, value_count(buffers), experiment.seed, experiment.strategy.aggregator)
    return SecureSum(code, tolerance, job, bool(secure.planned), trust_of)


def _settings(experiment: Experiment) -> Masks:
    secure = experiment.strategy.secure
    assert isinstance(secure, Masks)
    return secure
