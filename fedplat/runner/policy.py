"""What a server tells a site before asking anything of it, and whether the site's own file accepts that."""

from __future__ import annotations

import hashlib
from pathlib import Path

from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.core.errors import Disagreement, printable
from fedplat.core.names import folded
from fedplat.data.tables.settings import Table
from fedplat.flower.protocol.messages import Offer, PrivacyOffer

_LONGEST = 200


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST else f"{text[:150]}... ({hashlib.sha256(text.encode()).hexdigest()[:12]})"


def _label_settings(experiment: Experiment) -> dict[str, str]:
    """All that decides what a label means."""
    settings: dict[str, object] = {
        "task.kind": "regression" if experiment.task.kind == "regression" else "classification",
        "labels": experiment.labels.model_dump(),
    }
    if isinstance(table := experiment.data, Table):
        from fedplat.data.tables.cells import category_name

        groups = (
            (name, sorted(category_name(str(label)) for label in own)) for name, own in (table.classes or {}).items()
        )
        settings |= {"data.label": folded(str(table.label)), "data.classes": dict(sorted(groups)) or None}
    return {key: _short(value) for key, value in settings.items()}


def offer_of(experiment: Experiment) -> Offer:
    privacy, promised = experiment.privacy, None
    if privacy.noise is not None:
        chance, rounds = compatibility.chance(experiment), experiment.rounds
        promised = PrivacyOffer(
            noise=privacy.noise,
            delta=privacy.delta,
            epsilon=min(privacy.epsilon(chance, rounds), 1e300),
            rounds=rounds,
            keeps_records=privacy.keep_records,
            clients=experiment.data.clients,
            clients_per_round=experiment.wanted,
        )
    return Offer(privacy=promised, labels=_label_settings(experiment))


def check_offer(experiment: Experiment, offer: Offer, preprocessing: str | None) -> None:
    """`preprocessing` is a hash of the server's; None if the server asks for statistics to make one."""
    if experiment.privacy.noise is not None and (shortfall := _shortfall(experiment, offer.privacy)):
        raise Disagreement(f"the server offers less privacy than this site's [privacy] asks for: {shortfall}")
    for key, own in _label_settings(experiment).items():
        if (theirs := offer.labels.get(key, own)) != own:
            raise Disagreement(
                f"the server reads labels in another way: its {key} is {printable(theirs)}, and this site's is {own}. "
                "Give both the same experiment file"
            )
    if isinstance(table := experiment.data, Table) and table.preprocessing is not None:
        if preprocessing is None:
            raise Disagreement("the server asks for statistics, and this site's data.preprocessing says to send none")
        # Sites may share the server's experiment file without the file that it names.
        given = table.given_preprocessing() if Path(table.preprocessing).exists() else None
        if given is not None and given.digest() != preprocessing:
            raise Disagreement("the server prepares the data otherwise than this site's data.preprocessing says")


def _shortfall(experiment: Experiment, offered: PrivacyOffer | None) -> str | None:
    asked = experiment.privacy
    if offered is None:
        return "it adds no noise"
    if offered.keeps_records and not asked.keep_records:
        return "it keeps records that have no noise, by privacy.keep_records"
    limits = [("privacy.delta", offered.delta, asked.delta)]
    if asked.max_epsilon is not None:
        limits.append(("epsilon", offered.epsilon, asked.max_epsilon))
    else:
        # A site's file need not say how many sites there are.
        clients = experiment.data.clients if "clients" in experiment.data.model_fields_set else offered.clients
        chance = min(experiment.clients_per_round / clients, 1.0)
        limits += [
            ("number of rounds", offered.rounds, experiment.rounds),
            ("share of clients in a round", offered.clients_per_round / offered.clients, chance),
        ]
    if offered.noise < (asked.noise or 0):
        return f"its privacy.noise is {offered.noise:g}, and this site's least is {asked.noise:g}"
    exceeded = (
        f"its {name} is {found:g}, and this site's most is {most:g}" for name, found, most in limits if found > most
    )
    return next(exceeded, None)
