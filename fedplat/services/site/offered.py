"""Turns a hub's offer into an experiment of this site's, or says which rule stands against it.

Nothing of the offer is validated, which may import code, until every key, path and name of code in it is checked.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedplat.clients.state.ledger import NoisySteps
from fedplat.config import compatibility
from fedplat.config.experiment import SLOTS, Experiment
from fedplat.config.inputs import rewritten
from fedplat.config.load import Layer, resolve
from fedplat.config.merge import tidy
from fedplat.config.toml_files import Table, dotted
from fedplat.core import hub_names, usercode
from fedplat.core.errors import InputError, RuleBroken, printable
from fedplat.core.names import folded
from fedplat.core.settings import NONE, PASSED
from fedplat.data.readers.text import Text
from fedplat.data.tables.source import Table as TableSource
from fedplat.deployment.offers import INSTALLED, Offer
from fedplat.secure.settings import Masks, Secure
from fedplat.services.installed import hash_of, title_of
from fedplat.services.job_settings import is_offered, leaves
from fedplat.services.site.settings import FILE_KINDS, PUBLIC_KINDS, DataSet, Release, SiteFile

#: The rule that no site's file can change: a job is settings alone.
SETTINGS = "settings"
#: What text a job may pass to the site's code. It cannot be a path that leaves the job's own folder.
_WORD = re.compile(r"(\w[\w-]*(\.[\w-]+)*)?", re.ASCII)


@dataclass(frozen=True)
class Terms:
    """What a job would take from the site."""

    sends: frozenset[Release]
    rounds: int
    #: Under differential privacy: the noise, and a site's chance of being in a round.
    privacy: tuple[float, float] | None
    keeps_records: bool
    #: For the person who is to approve it.
    description: str
    #: What its privacy hides. Each unit has a budget of its own.
    unit: Literal["client", "record"] = "client"
    #: Under privacy for each record: all of its steps. They follow from the data, so only the job's process can tell.
    steps: NoisySteps | None = None
    #: Where the sites add the noise: the most rounds that one site is in.
    turns: int | None = None


def experiment_of(offer: Offer, site: SiteFile) -> Experiment:
    """Raises `RuleBroken`. Its text is for the hub too, so it names nothing that the hub did not."""
    if (data := site.data.get(offer.data)) is None:
        raise RuleBroken("data", f"it has no data set named {printable(offer.data)!r}")
    try:
        table = _checked(offer, site)
        _check_kind(table.get("data", {}), data, offer.data)
        own = {"strategy.preset": NONE, "engine.threads": site.limits.most_threads, "data": _reading(table, data, site)}
        own |= {"deploy.identity": site.identity or NONE, "deploy.roster": site.roster or NONE}
        experiment = resolve([Layer(table, lambda key: ""), Layer.of(own | {"deploy.min_rows": site.policy.min_group})])
        compatibility.check_real(experiment)
        _check_secrecy(experiment.strategy.secure, site)
    except RuleBroken:
        raise
    except (InputError, TypeError, AttributeError, RecursionError) as error:
        # The text may quote the site's own paths, which it is told as the cause.
        raise RuleBroken(SETTINGS, "the job's settings cannot be used here. Its own log has the cause") from error
    for key, value in _arguments(experiment, ""):
        if isinstance(value, str) and not _WORD.fullmatch(value):
            raise RuleBroken(SETTINGS, f"{printable(key, 80)} could be a path. Text for the site's code is one word")
    return _with_columns(experiment, data, offer.data)


def terms_of(offer: Offer, experiment: Experiment) -> Terms:
    data, task, privacy, is_training = experiment.data, experiment.task, experiment.privacy, offer.kind == "training"
    has_scores = offer.kind == "evaluation" or (is_training and experiment.evaluate.holdout > 0)
    needs: dict[Release, object] = {
        "updates": is_training,
        "statistics": offer.kind != "evaluation" and isinstance(data, TableSource) and data.preprocessing is None,
        "scores": has_scores,
        "metrics": has_scores and (task.metrics or task.per_label),
        "label-counts": offer.kind != "statistics" and experiment.strategy.clustering.label_noise is not None,
    }
    sends, chance = [name for name, is_needed in needs.items() if is_needed], min(experiment.wanted / data.clients, 1.0)
    model, label = title_of(experiment.model.kind), getattr(data, "label", None)
    what = {
        "training": f"a run that trains the model {model} for {experiment.rounds:,} rounds on",
        "evaluation": f"an evaluation of the model {model} on",
        "statistics": "a request for statistics of",
    }[offer.kind]
    description = f"{what} {offer.data}" + (f", with the label {label}" if label is not None else "")
    return Terms(
        frozenset(sends),
        experiment.rounds,
        (privacy.noise, chance) if privacy.noise is not None and privacy.is_on and is_training else None,
        privacy.keep_records,
        printable(f"{description}. It sends {', '.join(sends) or 'nothing'}{_hidden(experiment.strategy.secure)}"),
        privacy.unit,
        turns=experiment.turns(experiment.rounds) if experiment.strategy.secure.is_on else None,
    )


def _hidden(secure: Secure) -> str:
    if not isinstance(secure, Masks):
        return ""
    return f", in secure sums of {secure.min_clients} sites or more" + ", which the hub weighs" * bool(secure.planned)


def _check_secrecy(secure: Secure, site: SiteFile) -> None:
    policy = site.policy
    if not isinstance(secure, Masks):
        if policy.secure:
            raise RuleBroken("policy.secure", "it takes only jobs with secure aggregation")
    elif not (site.identity and site.roster):
        raise RuleBroken("roster", "the job has secure aggregation, and the site has no identity and roster for it")
    elif secure.min_clients < policy.min_sites:
        raise RuleBroken("policy.min_sites", f"it is only in secure sums of at least {policy.min_sites} sites")
    elif secure.planned and policy.secure and not policy.planned:
        raise RuleBroken("policy.planned", "it does not let the hub set each site's rate and weight in a secure sum")


def _checked(offer: Offer, site: SiteFile) -> Table:
    """The offer's settings, with the site's own copy in place of each hash."""
    listed, own = {INSTALLED + entry.sha256: entry.name for entry in site.installed}, set[str]()

    def replaced(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replaced(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(replaced, value))
        if not (isinstance(value, str) and value.startswith(INSTALLED)):
            return value
        title = printable(offer.installed.get(digest := value.removeprefix(INSTALLED), "something"), 100)
        if value not in listed:
            raise RuleBroken("installed", f"it does not list {title} with the hash {printable(digest[:12])}")
        _verify(listed[value], digest, title)
        own.update((listed[value], listed[value].removeprefix(hub_names.PREFIX)))
        return listed[value]

    def check(key: str, text: str) -> str:
        if text not in own:
            raise RuleBroken(SETTINGS, f"{key} names code or a path, which a job can do only by a hash")
        return text

    table: Table = tidy(replaced(_without_needless_start(offer.settings, listed)), Path("/"))
    for key, _ in leaves(table):
        if not is_offered(key) and key != "data.preprocessing":
            raise RuleBroken(SETTINGS, f"{printable(key, 80)} is not for a job to set")
    # Only whether there is one is told. The preprocessing itself comes with the greeting.
    given = table.get("data", {}).pop("preprocessing", None)
    rewritten(table, check)
    if hub_names.is_pretrained(kind := table.get("model", {}).get("kind")):
        check("model.kind", kind)
    if given is True:
        table["data"]["preprocessing"] = str(site.folder / "given by the hub")
    return table


def _without_needless_start(settings: Table, listed: dict[str, str]) -> Table:
    """A site needs the first weights only for the layers that no task carries."""
    train, strategy = settings.get("train", {}), settings.get("strategy", {})
    has_own_layers = (
        train.get("only", NONE) != NONE or train.get("local", NONE) not in (NONE, []) or strategy.get("local")
    )
    if train.get("start_from", NONE) in (NONE, *listed) or has_own_layers:
        return settings
    return settings | {"train": train | {"start_from": NONE, "fresh": []}}


def _verify(name: str, digest: str, title: str) -> None:
    try:
        if hub_names.is_pretrained(name) and not hub_names.folder_of(name):
            raise InputError(
                f"installed: {name} is no folder, and a site fetches nothing. Add it with `fedplat allow`."
            )
        if hash_of(name) != digest:
            raise InputError(f"installed: {name} has changed since it was listed. Add it anew with `fedplat allow`.")
    except InputError as error:
        raise RuleBroken("installed", f"its copy of {title} is missing or has changed") from error


def _check_kind(offered: Table, data: DataSet, name: str) -> None:
    kind = offered.get("kind", SLOTS["data"].default)
    takes_any_arrays = kind in (*PUBLIC_KINDS, "own", PASSED)
    if data.loader:
        fits = takes_any_arrays or (kind in FILE_KINDS and kind != "table")
    elif data.columns is not None:
        has_texts = kind == "text" and offered.get("text_column", NONE) != NONE
        # A reader of texts takes such a file whole, and not by its columns.
        fits = kind == "table" or (has_texts and Path(str(data.path)).suffix.lower() != ".txt")
    else:
        fits = kind == data.kind or (takes_any_arrays and data.kind == "npz")
    if not fits:
        raise RuleBroken(f"data.{name}.kind", f"that data set cannot be read as {printable(str(kind), 40)}")
    if (missing := offered.get("missing", NONE)) not in (NONE, data.read.get("missing")):
        raise RuleBroken(
            f"data.{name}.read.missing", f"the job's is {printable(str(missing), 80)}, and the site's is not"
        )


def _reading(table: Table, data: DataSet, site: SiteFile) -> Table:
    """The site's own part of [data]."""
    kind = table.get("data", {}).get("kind", SLOTS["data"].default)
    fields = SLOTS["data"].kinds[kind].model_fields
    own = {key: value for key, value in data.read.items() if key in fields}
    if data.is_public:
        return own | ({"path": data.path} if data.path else {})
    # All of its rows are the site's. A table's column of clients stays named, since it is then no feature.
    return own | ({"client_column": NONE} if kind == "text" else {})


def _arguments(settings: BaseModel, key: str) -> Iterator[tuple[str, Any]]:
    """Each value that is passed to code which is not fedplat's."""
    is_theirs = usercode.is_reference(kind := getattr(settings, "kind", "")) and not hub_names.is_pretrained(kind)
    for name, value in settings:
        if name != "kind" and (
            name in (settings.model_extra or {}) or (is_theirs and name in settings.model_fields_set)
        ):
            yield from _values(dotted(key, name), value)
        elif isinstance(value, BaseModel):
            yield from _arguments(value, dotted(key, name))


def _values(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | BaseModel):
        value = [part for pair in dict(value).items() for part in pair]
    if isinstance(value, list | tuple | set):
        for item in value:
            yield from _values(key, item)
    else:
        yield key, str(value) if isinstance(value, Path) else value


def _with_columns(experiment: Experiment, data: DataSet, name: str) -> Experiment:
    if not isinstance(data.columns, list):
        return experiment
    source, allowed = experiment.data, [str(column) for column in data.columns]
    if isinstance(source, TableSource):
        named = [source.label, *source.categorical, *source.categories]
        experiment = experiment.model_copy(update={"data": source.limited_to(allowed)})
    else:
        assert isinstance(source, Text)
        named = [column for column in (source.text_column, source.label) if column is not None]
    check_columns(list(map(str, named)), data, name)
    return experiment


def check_columns(columns: list[str], data: DataSet, name: str) -> None:
    allowed = {folded(str(column)) for column in data.columns} if isinstance(data.columns, list) else None
    for column in (column for column in columns if allowed is not None and folded(column) not in allowed):
        raise RuleBroken(f"data.{name}.columns", f"the job uses the column {printable(column, 60)!r}")
