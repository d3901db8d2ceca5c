"""Plays many sites in one process, to try a hub under load. Each has its own key and connection, and really trains.

They hold partitions of a data set that needs no download, and share one copy of it.
"""

from __future__ import annotations

import logging
import math
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import TypeAdapter

from fedplat.core.errors import FedplatError, InputError, JobRefused, RuleBroken
from fedplat.core.threads import torch_threads
from fedplat.data.tables.summaries import Summary
from fedplat.deployment.certificates import new_key
from fedplat.deployment.invitations import Token
from fedplat.deployment.job import JobSpec
from fedplat.deployment.keys import Credentials
from fedplat.deployment.listener import allow_many_files
from fedplat.deployment.offers import Decision, Decisions, Offer, Offers
from fedplat.deployment.signature import partition_hash, signature_of
from fedplat.deployment.site import OpenJob, SiteConfig
from fedplat.flower.node import enrolment
from fedplat.flower.node.client import ClientHandler
from fedplat.flower.node.loop import run_node
from fedplat.flower.node.responder import Responder
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import REFUSED, Body, Content, Error, Message, pack, unpack
from fedplat.runner.prepare import Prepared, prepare
from fedplat.runner.real_clients import ClientMaker
from fedplat.secure.protocol.participant import Trust
from fedplat.secure.side_sums import Rules
from fedplat.services.site.decisions import refusal
from fedplat.services.site.offered import experiment_of
from fedplat.services.site.settings import DataSet, SiteFile

log, events = logging.getLogger("fedplat"), logging.getLogger("fedplat.events")
_SITE = SiteFile(data={kind: DataSet(kind=kind) for kind in ("synthetic", "digits")})
_OFFERS = TypeAdapter(list[Offer])
_ENROLLING_AT_ONCE, _SWITCH_S = 4, 0.25


class _Jobs:
    """Each job is prepared once for all the sites."""

    def __init__(self) -> None:
        self._found: dict[str, Prepared | Decision] = {}
        self._lock = threading.Lock()

    def of(self, offer: Offer) -> Prepared | Decision:
        with self._lock:
            if offer.id not in self._found:
                self._found = dict(list(self._found.items())[-32:]) | {offer.id: self._prepared(offer)}
            return self._found[offer.id]

    def _prepared(self, offer: Offer) -> Prepared | Decision:
        try:
            if offer.kind != "training":
                raise RuleBroken("", "a played site only trains")
            return prepare(experiment_of(offer, _SITE))
        except InputError as error:
            return refusal(error) if isinstance(error, RuleBroken) else Decision.against("refused", "", str(error))


class _Partition:
    """A `Site` with one job."""

    secrecy: tuple[Rules, Trust] | None = None

    def __init__(self, prepared: Prepared, config: SiteConfig) -> None:
        self.config, local = config, prepared.local
        signature = signature_of(local)
        clients = ClientMaker(prepared.experiment, config, False, 1, None).clients(prepared.variants, signature)
        self._opened = OpenJob(clients, signature, partition_hash(local.data, config.number))

    def summary(self, job: JobSpec) -> Summary:
        raise JobRefused("it has no table")

    def open(self, job: JobSpec, preprocessing: bytes = b"") -> OpenJob:
        return self._opened


class _PlayedSite(Responder):
    def __init__(self, number: int, folder: Path, jobs: _Jobs, stop: threading.Event) -> None:
        super().__init__(number, folder)
        self._jobs, self._stop, self.tasks = jobs, stop, 0
        self._offered: dict[str, tuple[Prepared | Decision, int]] = {}
        self._handlers: dict[str, ClientHandler] = {}

    @property
    def is_stopping(self) -> bool:
        return self._stop.is_set()

    def news(self) -> str:
        return "played"

    def answer(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        if message.kind == messages.OFFERS:
            return self._consider(message.content)
        prepared, client = self._offered.get(message.job, (None, 0))
        if not isinstance(prepared, Prepared):
            return Error(REFUSED, "it has not accepted that job")
        if message.job not in self._handlers:
            config = SiteConfig(number=client, state=self.spool / f"{self.client}-{message.job}")
            config.state.mkdir(exist_ok=True)
            self._handlers[message.job] = ClientHandler(_Partition(prepared, config))
        body = self._handlers[message.job].answer(message, began_s, withdrawn)
        self.tasks += message.kind == messages.TRAIN and isinstance(body, Content)
        return body

    def _consider(self, content: Content) -> Content:
        header, payload = unpack(content, Offers)
        offers = zip(_OFFERS.validate_json(bytes(payload)), header.clients, strict=True)
        self._offered = {offer.id: (self._jobs.of(offer), client) for offer, client in offers}
        self._handlers = {job: handler for job, handler in self._handlers.items() if job in self._offered}
        found = [
            own if isinstance(own, Decision) else Decision(verdict="accepted") for own, _ in self._offered.values()
        ]
        return pack(Decisions(decisions=found, audit="0" * 64))


def play_sites(tokens: Sequence[Token], stop: threading.Event) -> int:
    """Until `stop`. Gives the tasks that they finished. Their keys are kept nowhere."""
    allow_many_files()
    with ThreadPoolExecutor(_ENROLLING_AT_ONCE) as pool:
        enrolled = list(pool.map(lambda token: enrolment.enrol(token, new_key()), tokens))
    log.info("Playing %s sites of the hub at %s.", f"{len(enrolled):,}", tokens[0].server)

    def attend(site: _PlayedSite, credentials: Credentials) -> None:
        try:
            run_node(site, credentials, math.inf)
        except FedplatError as error:
            events.error("%s", error)

    def is_serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or not (record.threadName or "").startswith(("played", "poller"))

    with tempfile.TemporaryDirectory(prefix="fedplat-load-") as folder, torch_threads(1):
        jobs = _Jobs()
        sites = [_PlayedSite(own.client, Path(folder), jobs, stop) for own in enrolled]
        threads = [
            threading.Thread(target=attend, args=own, name="played", daemon=True)
            for own in zip(sites, enrolled, strict=True)
        ]
        events.addFilter(is_serious)
        switch_s = sys.getswitchinterval()
        try:
            # Each thread that waits for Python's lock wakes this often, and a thousand would do nothing else.
            sys.setswitchinterval(_SWITCH_S)
            for site, thread in zip(sites, threads, strict=True):
                thread.start()
                while thread.is_alive() and not site.is_connected:
                    time.sleep(0.002)
            for thread in threads:
                thread.join()
        finally:
            stop.set()
            sys.setswitchinterval(switch_s)
            events.removeFilter(is_serious)
    return sum(site.tasks for site in sites)
