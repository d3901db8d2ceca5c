"""Answers a hub for a site. Every message passes here, in and out, and so through the policy and the audit log."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from fedplat.clients.state.ledger import NoisySteps
from fedplat.core.errors import MessageError, Withdrawn, printable
from fedplat.core.status import JobStatus, SiteStatus
from fedplat.deployment.audit import AuditLog
from fedplat.deployment.keys import Credentials
from fedplat.deployment.offers import Decision, Decisions, Offer, Offers
from fedplat.flower.internals import ErrorCode
from fedplat.flower.node.responder import Responder
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import REFUSED, Body, Content, Error, Message, pack, unpack
from fedplat.services.site.budget import Budget, Charge, epsilon_of
from fedplat.services.site.decisions import APPROVAL, decide, vet_apart
from fedplat.services.site.jobs import SiteJob, SiteJobs
from fedplat.services.site.offered import Terms
from fedplat.services.site.settings import SiteFile
from fedplat.services.site.watched_file import WatchedFile
from fedplat.services.site.work import Crashed, Order, Worker
from fedplat.services.traffic import Traffic, kind_of

events = logging.getLogger("fedplat.events")
_OFFERS = TypeAdapter(list[Offer])
_MOST_CRASHES = 3
_MOST_OFFERS_BYTES = 2**26


class Supervisor(Responder):
    noun = "site"

    def __init__(
        self,
        file: WatchedFile,
        credentials: Credentials,
        on_waiting: Callable[[JobStatus], object],
        stop: threading.Event,
    ) -> None:
        folder = file.site.folder
        super().__init__(credentials.client, folder)
        self._file, self._credentials, self._on_waiting, self._stop = file, credentials, on_waiting, stop
        self.audit, self.traffic = AuditLog(folder), Traffic()
        self._store, self._budget = SiteJobs(folder), Budget(folder)
        self._jobs = {job.offer.id: job for job in self._store.all() if not job.has_ended}
        #: The site's file that the terms and the worker go by.
        self._site: SiteFile | None = None
        #: By job: what it asks for, or a refusal that holds until the site's file changes.
        self._terms: dict[str, Terms | Decision] = {}
        #: By job: the steps that its process last said it may take, under privacy for each record.
        self._steps: dict[str, NoisySteps | None] = {}
        self._crashes, self._changes, self._head = Counter[str](), 0, ""
        self._worker: Worker | None = None

    @property
    def most_bytes(self) -> int:  # type: ignore[override]
        return int(self._file.site.limits.most_bytes)

    @property
    def is_stopping(self) -> bool:
        return self._stop.is_set()

    def news(self) -> str:
        site, answers = self._file.current(), [self._store.answer_to(job) for job in list(self._jobs)]
        state = self._file.version, site and site.limits.are_open(), self._changes, list(filter(None, answers))
        return hashlib.sha256(repr(state).encode()).hexdigest()[:16]

    def status(self, metrics: str | None) -> SiteStatus:
        worker, privacy = self._worker, self._file.site.policy.privacy
        running = worker and worker.is_open and worker.order.offer.id
        return SiteStatus(
            pid=os.getpid(),
            written_at=time.time(),
            site=self._credentials.name or f"client-{self.client}",
            address=str(self._credentials.server),
            is_connected=self.is_connected,
            metrics=metrics,
            epsilon=privacy and self._budget.spent(privacy),
            budget=privacy and privacy.total,
            jobs=[job.status("running" if key == running else None) for key, job in self._jobs.copy().items()],
        )

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def answer(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        """Nothing leaves until the audit log has it."""
        job = self._jobs.get(message.job)
        number = job.offer.number if job else None
        self._head = self.audit.add([self.traffic.entry("received", kind_of(message.kind), message.content, number)])
        try:
            if message.kind == messages.OFFERS:
                body = self._consider(message.content)
            elif job is None:
                raise MessageError("it is of a job that this site has not been offered, or that has ended")
            else:
                body = self._work(job, message, began_s, withdrawn)
        except MessageError as error:
            events.warning("Refused a message from the hub: %s.", error)
            body = Error(REFUSED, str(error))
        return self._sent(message, body)

    def decline(self, message: Message, error: Error) -> Error:
        self._sent(message, error)
        return error

    def _sent(self, message: Message, body: Body) -> Body:
        job, told = self._jobs.get(message.job), dict[str, object]()
        if isinstance(body, Content) and body.header and job:
            told["header"] = json.loads(body.header)
            told |= {"statistics": json.loads(bytes(body.payload.data))} if message.kind == messages.SURVEY else {}
        kind = kind_of(message.kind, body)
        self.audit.add([self.traffic.entry("sent", kind, body, job.offer.number if job else None, **told)])
        return body

    def _consider(self, content: Content) -> Body:
        """The hub lists all of this site's jobs that have yet to end, so any other has ended."""
        header, payload = unpack(content, Offers)
        try:
            offers = _OFFERS.validate_json(bytes(payload[:_MOST_OFFERS_BYTES]))
        except ValidationError as error:
            first = error.errors()[0]
            raise MessageError(printable(f"a job is malformed ({first['loc'][1:]}: {first['msg'].lower()})")) from None
        if len({offer.number for offer in offers}) != len(header.clients) or len(offers) != len(header.clients):
            raise MessageError("its jobs do not each have one number, and one place for this site")
        for key in self._jobs.keys() - {offer.id for offer in offers}:
            self._end(self._jobs[key])
        jobs = [self._job_of(offer, client) for offer, client in zip(offers, header.clients, strict=True)]
        return pack(Decisions(decisions=self._decide(jobs), audit=self._head))

    def _job_of(self, offer: Offer, client: int) -> SiteJob:
        if (job := self._jobs.get(offer.id) or self._store.get(offer.id)) is None:
            self.audit.note("offered", job=offer.number, id=offer.id, client=client, offer=offer.model_dump())
            self._store.save(job := SiteJob(offer=offer, client=client))
        if not job.has_ended:
            self._jobs[offer.id] = job
        return job

    def _end(self, job: SiteJob) -> None:
        key = job.offer.id
        if self._worker and self._worker.order.offer.id == key:
            self.close()
        self.audit.note("ended", job=job.offer.number)
        job.has_ended = True
        self._store.save(job)
        for known in (self._jobs, self._terms, self._steps, self._crashes):
            known.pop(key, None)
        events.info("It has ended.", extra={"job": job.offer.number})

    def _decide(self, jobs: list[SiteJob]) -> list[Decision]:
        if (site := self._file.current()) is not self._site:
            self.close()
            self._site, self._terms, self._crashes = site, {}, Counter()
        if site is None:
            return [self._record(job, Decision.against("waiting", "", "the site's file has an error")) for job in jobs]
        if fresh := [job.offer for job in jobs if job.offer.id not in self._terms and not job.has_ended]:
            self._terms.update(zip((offer.id for offer in fresh), vet_apart(fresh, site), strict=True))
        decisions = []
        for job in jobs:
            if job.has_ended:
                decisions.append(Decision.against("refused", "", "the job has ended at this site"))
                continue
            terms = self._terms_of(key := job.offer.id)
            job.description = terms.description if isinstance(terms, Terms) else job.description
            decisions.append(self._record(job, decide(key, terms, site, self._budget, self._store.answer_to(key))))
        return decisions

    def _terms_of(self, key: str) -> Terms | Decision:
        terms = self._terms[key]
        return replace(terms, steps=self._steps.get(key)) if isinstance(terms, Terms) else terms

    def _record(self, job: SiteJob, decision: Decision) -> Decision:
        number, is_new, is_first = job.offer.number, decision != job.decision, job.decision is None
        if decision.verdict != "accepted" and self._worker and self._worker.order.offer.id == job.offer.id:
            self.close()
        if is_new and not job.has_ended:
            self.audit.note("decided", job=number, **decision.model_dump())
            job.decision = decision
            self._store.save(job)
            level = logging.WARNING if decision.verdict == "refused" else logging.INFO
            what = f"It is {job.description}. " if job.description and is_first else ""
            events.log(level, "%sThe site's decision is %s.", what, decision, extra={"job": number})
        if (decision.verdict, decision.rule) == ("waiting", APPROVAL):
            self._on_waiting(job.status())
        return decision

    def _refuse(self, job: SiteJob, decision: Decision) -> Error:
        self._terms[job.offer.id] = decision
        self._changes += 1
        return self._unavailable(self._record(job, decision))

    def _unavailable(self, decision: Decision) -> Error:
        """The hub then asks for the decisions again."""
        return Error(ErrorCode.NODE_UNAVAILABLE, f"its site's decision is now {decision}")

    def _work(self, job: SiteJob, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        (decision,), key = self._decide([job]), job.offer.id
        if message.kind == messages.FAREWELL:
            self.close()
            refusal = unpack(message.content, messages.Farewell)[0].refusal
            if refusal is not None and decision.verdict == "accepted":
                self._refuse(job, Decision.against("refused", "", f"the hub cannot use it: {printable(refusal, 600)}"))
            return Content()
        if decision.verdict != "accepted":
            return self._unavailable(decision)
        assert self._site is not None
        if not (self._worker and self._worker.is_open and self._worker.order.offer.id == key):
            self.close()
            self._worker = Worker(Order(job.offer, job.client, self._site, self._store.folder_of(key)))
        try:
            done = self._worker.ask(message, began_s, withdrawn)
        except Crashed as how:
            events.error("Its process %s.", how, extra={"job": job.offer.number})
            self._crashes[key] += 1
            if self._crashes[key] >= _MOST_CRASHES:
                return self._refuse(job, Decision.against("refused", "", "the job's process keeps ending"))
            return Error(ErrorCode.NODE_UNAVAILABLE, "the job's process ended at its site")
        if done.refusal:
            return self._refuse(job, done.refusal)
        self._steps[key] = done.steps or self._steps.get(key)
        if done.body is None:
            raise Withdrawn
        if message.kind == messages.TRAIN:
            self._crashes.pop(key, None)
        # The job may have been declined, or the policy tightened, while the answer was being made.
        if (decision := self._decide([job])[0]).verdict == "refused" or self._site is None:
            return self._unavailable(decision)
        if isinstance(done.body, Content):
            self._charge(job)
        return done.body

    def _charge(self, job: SiteJob) -> None:
        """Whether or not the policy asks for privacy now, since it may later."""
        terms, key = self._terms_of(job.offer.id), job.offer.id
        if isinstance(terms, Terms) and (charge := Charge.of(terms)) and key not in self._budget.charges:
            cost = {}
            if privacy := self._file.site.policy.privacy:
                cost = {"epsilon": epsilon_of([charge], privacy.delta), "delta": privacy.delta}
            self.audit.note("charged", job=job.offer.number, id=key, **charge.model_dump(), **cost)
            self._budget.charge(key, charge)
