"""An experiment as the job that a server sends, and as the policy of a site that has that experiment's file."""

from __future__ import annotations

import hashlib
from pathlib import Path

from fedplat.config.experiment import Experiment
from fedplat.config.noise import epsilon_after, with_noise
from fedplat.config.tags import has_tag
from fedplat.core import usercode
from fedplat.core.names import folded
from fedplat.core.settings import NONE, Tag
from fedplat.data.readers.text import Text
from fedplat.data.tables.source import Table
from fedplat.deployment.job import JobSpec, PrivacyOffer
from fedplat.deployment.policy import Policy
from fedplat.runner.folder import identity_of

_LONGEST = 200


def _job_of(experiment: Experiment, for_edges: bool, has_partitions: bool) -> JobSpec:
    """All of it but the privacy, and what follows from the data: the classes and the preprocessing."""
    tags = [Tag.SENT_TO_CLIENTS, *[Tag.SENT_TO_EDGES] * for_edges]
    # [data] matters only where both sides cut the same data set into partitions. A table's names its columns.
    shares_data = has_partitions and not isinstance(experiment.data, Table)
    settings = {
        key: value if len(repr(value)) <= _LONGEST else _short(value)
        for key, value in identity_of(experiment).items()
        if has_tag(key, *tags) and (shares_data or not key.startswith("data."))
    }
    settings["data.augment"] = list(map(usercode.without_folder, experiment.data.augment_names))
    if experiment.privacy.is_per_record:
        # A site goes by its own, and the server would plan for other steps, or report epsilon at another delta.
        settings |= {"train.batch_size": experiment.train.batch_size, "train.epochs": experiment.train.epochs}
        settings["privacy.delta"] = experiment.privacy.delta
    if experiment.strategy.secure.is_on:
        # The clients add any noise, and each goes by its own file.
        privacy = with_noise(experiment).privacy
        settings["privacy.noise"] = privacy.noise if privacy.is_on else NONE
        if privacy.is_on:
            settings["privacy.clip_quantile"] = privacy.clip_quantile or NONE
            settings["rounds for each client"] = experiment.turns(experiment.rounds)
    return JobSpec(settings=settings, labels=_label_settings(experiment))


def offered_job(experiment: Experiment, has_partitions: bool = False, for_edges: bool = False) -> JobSpec:
    """As a server sends it."""
    return _job_of(experiment, for_edges, has_partitions).model_copy(update={"privacy": _privacy_offer(experiment)})


def policy_of(experiment: Experiment, has_partition: bool, is_edge: bool = False) -> Policy:
    own, data = _job_of(experiment, is_edge, has_partition), experiment.data
    is_given = isinstance(data, Table) and data.preprocessing is not None
    # Sites may share the server's experiment file without the file that it names.
    if isinstance(data, Table) and is_given and Path(str(data.preprocessing)).exists():
        given = data.given_preprocessing()
        own = own.model_copy(update={"preprocessing": given.digest() if given else ""})
    clients = data.clients if "clients" in data.model_fields_set else None
    return Policy(own, experiment.privacy, experiment.rounds, experiment.clients_per_round, clients, not is_given)


def _privacy_offer(experiment: Experiment) -> PrivacyOffer | None:
    experiment = with_noise(experiment)
    if (noise := experiment.privacy.noise) is None or not experiment.privacy.is_on:
        return None
    return PrivacyOffer(
        noise=noise,
        delta=experiment.privacy.delta,
        epsilon=min(epsilon_after(experiment, experiment.rounds), 1e300),
        rounds=experiment.rounds,
        keeps_records=experiment.privacy.keep_records,
        clients=experiment.data.clients,
        clients_per_round=experiment.wanted,
    )


def _label_settings(experiment: Experiment) -> dict[str, str]:
    """All that decides what a label means."""
    settings: dict[str, object] = {
        "task.kind": "regression" if experiment.task.kind == "regression" else "classification",
        "labels": experiment.labels.model_dump(),
    }
    if isinstance(table := experiment.data, Table | Text) and table.label is not None:
        from fedplat.data.tables.cells import category_name

        groups = (
            (name, sorted(category_name(str(label)) for label in own)) for name, own in (table.classes or {}).items()
        )
        settings |= {"data.label": folded(str(table.label)), "data.classes": dict(sorted(groups)) or None}
    return {key: _short(value) for key, value in settings.items()}


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST else f"{text[:150]}... ({hashlib.sha256(text.encode()).hexdigest()[:12]})"
