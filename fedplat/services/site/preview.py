"""Shows what a job would send, by running one round of it against a stand-in for the hub. Nothing leaves the site."""

from __future__ import annotations

import json
import logging
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from fedplat.config.experiment import Experiment
from fedplat.core.errors import FedplatError, RuleBroken, RunError
from fedplat.core.logs import collected
from fedplat.core.weights import WHOLE
from fedplat.data.federated import zeros_like
from fedplat.data.file_sources import Arrays
from fedplat.data.preprocessing import Preprocessing
from fedplat.data.tables.source import Table
from fedplat.data.tables.summaries import CombinedSummary
from fedplat.deployment.offers import Decision, Offer
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import Body, Content, Error, size_and_hash
from fedplat.flower.server.link import Outgoing
from fedplat.flower.server.status import StatusFile
from fedplat.flower.server.table_statistics import survey
from fedplat.runner.deployed import Deployment, clients_transport
from fedplat.runner.job import offered_job
from fedplat.runner.prepare import prepare
from fedplat.runner.run import run_experiment
from fedplat.runner.server_data import stand_in
from fedplat.services.site.budget import Budget, Charge, epsilon_of
from fedplat.services.site.decisions import decide, refusal, vet
from fedplat.services.site.guards import GuardedHandler, guarded
from fedplat.services.site.jobs import SiteJobs
from fedplat.services.site.offered import Terms
from fedplat.services.site.settings import SiteFile
from fedplat.services.traffic import kind_of
from fedplat.strategies.privacy import Privacy

_NODE = 1
_SECURE = (
    "A secure sum takes other sites, so the trial stops at this site's keys. Shares and a masked vector would follow."
)


def preview_of(offer: Offer, client: int, site: SiteFile) -> dict[str, Any]:
    terms, privacy = vet(offer, site), site.policy.privacy
    decision = decide(offer.id, terms, site, Budget(site.folder), SiteJobs(site.folder).answer_to(offer.id))
    found: dict[str, Any] = {"name": offer.name, "description": "", "epsilon": None, "messages": [], "note": ""}
    if isinstance(terms, Terms):
        charge = Charge.of(terms)
        found |= {
            "description": terms.description,
            "epsilon": privacy and charge and epsilon_of([charge], privacy.delta),
        }
    if decision.verdict != "refused":
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            decision = _try(offer, client, site, Path(scratch), found) or decision
    return found | decision.model_dump()


def _try(offer: Offer, client: int, site: SiteFile, scratch: Path, found: dict[str, Any]) -> Decision | None:
    """Adds the messages to `found`. Gives the refusal that the data leads to, if any."""
    try:
        with guarded(offer, client, site, scratch / "state", is_preview=True) as handler:
            link = _OwnLink(handler, found["messages"])
            try:
                with collected(logging.INFO, alone=True):
                    _play(offer, handler, link, scratch / "run")
            except RuleBroken:
                raise
            except FedplatError as error:
                found["note"] = f"The trial stopped here: {str(error).rstrip('.')}."
            if handler.site.secrecy and not found["note"]:
                found["note"] = _SECURE
            if (terms := handler.site.terms).steps and (charge := Charge.of(terms)):
                found["epsilon"] = epsilon_of([charge], (site.policy.privacy or handler.site.experiment.privacy).delta)
                Budget(site.folder).check(offer.id, terms, site.policy.privacy)
    except RuleBroken as error:
        return refusal(error)
    return None


def _play(offer: Offer, handler: GuardedHandler, link: _OwnLink, folder: Path) -> None:
    experiment = handler.site.experiment
    is_secure = experiment.strategy.secure.is_on
    if "statistics" in handler.site.terms.sends:
        survey(link, offered_job(experiment), experiment.data.clients, 1, 1.0, StatusFile(1, 1))
    if offer.kind == "statistics":
        return
    known = _known(handler, experiment)
    load = None if known is None else lambda seed, reading: stand_in(known, zeros_like(known))
    experiment = experiment.counted(experiment.data.clients)
    if offer.kind == "evaluation":
        prepared = prepare(experiment, None, load)
        transport, local = clients_transport(link, prepared, load is None), prepared.local
        transport.restore({}, 0.0)
        transport.gather(1, threading.Event(), lambda: None)
        transport.evaluate([(local.layout.first(local.module, local.device), [handler.client])], 1)
        return
    # One round, in which this site is sure to be selected. Noise is the hub's to add, so it changes no message.
    trial = {"rounds": 1, "output": experiment.output.model_copy(update={"report": False})}
    link.job_fields = {"privacy": offered_job(experiment).model_dump()["privacy"]}
    if is_secure:
        link.job_fields["settings"] = offered_job(experiment, load is None).settings
        trial["clients_per_round"] = experiment.data.clients
    elif experiment.privacy.is_on:
        trial["privacy"] = Privacy()
    served = experiment.model_copy(update=trial)
    backend = Deployment(link, StatusFile(1, 1), has_partitions=load is None, names=[""])
    run_experiment(served, folder, load_data=load, backend=backend)
    if is_secure:
        return
    shapes = handler.site.opened.clients[WHOLE].local.layout
    for message in (message for message in link.sent if message["kind"] == kind_of(messages.TRAIN, Content())):
        message["tensors"] = {name: list(shape) for name, shape in shapes.shapes.items()}
        message["buffers"] = [*shapes.buffer_names, *shapes.extras]


def _known(handler: GuardedHandler, experiment: Experiment) -> Preprocessing | None:
    """What a hub would make of this site's data alone; None for a public data set, which a hub has itself."""
    held, source = handler.site.held, experiment.data
    if held.partition is not None:
        return None
    if held.summary is not None and isinstance(source, Table):
        (tally := CombinedSummary()).add("this site", held.summary)
        return tally.preprocessing(experiment.task.kind == "regression", source)
    if held.known is None and isinstance(source, Arrays):
        return source.without_clients(Path(str(handler.site.config.data)), experiment.reading)[0]
    return held.known


class _OwnLink:
    """Has the site's handler answer each message at once, and keeps what it answered."""

    silence_s, spool = 1.0, None

    def __init__(self, handler: GuardedHandler, sent: list[dict[str, Any]]) -> None:
        self._handler, self.sent, self._nodes = handler, sent, {_NODE: handler.client}
        #: What the real hub's requests say of the job, and the stand-in's would not.
        self.job_fields: dict[str, Any] = {}
        self._answers: list[tuple[str, Body]] = []

    def nodes(self) -> Mapping[int, int]:
        return self._nodes

    def awaited(self, clients: int) -> int:
        return 1

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        for key, _, message, *_ in outgoing:
            header = json.loads(message.content.header)
            if message.kind == messages.FAREWELL:
                if header["refusal"]:
                    raise RunError(f"a hub would turn this site away, since {header['refusal']}")
                self._answers.append((key, Content()))
                continue
            header.get("job", header).update(self.job_fields)
            message.content = Content(json.dumps(header), message.content.payload)
            body = self._handler.answer(message, time.monotonic(), threading.Event())
            if self._handler.broken:
                raise self._handler.broken
            self._answers.append((key, body))
            self.sent.append(_shown(message.kind, body))

    def withdraw(self, message_id: str) -> None:
        pass

    def collect(self) -> list[tuple[str, Body]]:
        answers, self._answers = self._answers, []
        return answers

    def wait(self, most_s: float) -> None:
        pass


def _shown(asked: str, body: Body) -> dict[str, Any]:
    shown: dict[str, Any] = {"kind": kind_of(asked, body), "bytes": size_and_hash(body)[0]}
    if isinstance(body, Error):
        return shown | {"reason": body.reason}
    shown |= {"header": json.loads(body.header), "payload_bytes": len(body.payload)}
    return shown | ({"statistics": json.loads(bytes(body.payload.data))} if asked == messages.SURVEY else {})
