"""A hub's main loop. It follows the queue, asks sites for their decisions, and starts each job once it can."""

from __future__ import annotations

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.status import JobStatus, SiteLine
from fedplat.deployment.keys import ALLOWED, Keys
from fedplat.deployment.offers import MOST_OFFERS, Offer
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol.content import Error
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.server.pending import PendingMessages
from fedplat.services.channel import Closed
from fedplat.services.hub import relay
from fedplat.services.hub.folder import HubFolder, JobState, State
from fedplat.services.hub.live_job import LiveJob
from fedplat.services.hub.post import Answered, Post
from fedplat.services.hub.readiness import Next, named, readiness
from fedplat.services.hub.sessions import Session, Sessions
from fedplat.services.processes import JobProcess

events = logging.getLogger("fedplat.events")
#: The queue and the sites are looked over this often, unless that would take more than this share of the time.
_REVIEW_S, _REVIEW_SHARE = 0.05, 0.1
_MEMBERS_S = 1.0
#: A job fails once its process has ended without a word this often in a row, with no round between.
_MOST_CRASHES = 3
#: How long a cancelled job has for saving its model.
_CANCEL_S = 120.0


class Scheduler:
    """All but `statuses` and `sites` is for one thread."""

    def __init__(self, folder: HubFolder, keys: Keys, link: PendingMessages) -> None:
        self._folder, self._keys, self._link = folder, keys, link
        self.post = Post(link, folder.audit)
        self._sessions = Sessions(self.post.note)
        self._jobs: dict[int, LiveJob] = {}
        self._seen: set[int] = set()
        self.ended = Counter[str]()
        #: What the jobs' processes have said, from their channels' threads.
        self._heard: deque[tuple[LiveJob, object]] = deque()
        self._members, self._enrolled = dict[str, int](), set[int]()
        self._review_s = self._members_s = 0.0

    def step(self) -> None:
        self._link.wait(max(self._review_s - time.monotonic(), 0.0))
        while self._heard:
            self._hear_job(*self._heard.popleft())
        answers = self.post.collect()
        for answer in answers:
            session, _, job = answer.asked
            if job is None:
                self._hear_decisions(session, answer)
            elif answer.is_unavailable:
                session.doubt(job.id)
        # A job must know that a site has left it before it hears what became of that site's task.
        if time.monotonic() >= self._review_s or any(answer.is_unavailable for answer in answers):
            began_s = time.thread_time()
            self._review()
            self._review_s = time.monotonic() + max(_REVIEW_S, (time.thread_time() - began_s) / _REVIEW_SHARE)
        for job in {answer.asked.job for answer in answers}:
            if job and job.process:
                job.process.channel.send(relay.Answers([(own.id, own.body) for own in answers if own.asked.job is job]))
        self.post.flush()

    def close(self) -> None:
        """The jobs that run go on from their last round when the hub is next started."""
        for job in self._jobs.values():
            if job.process:
                job.process.end()

    def restart(self) -> None:
        for job in [job for job in self._jobs.values() if job.process]:
            job.ended = relay.Ended("queued")
            self._after_process(job)
        self._heard.clear()
        for node in self._link.connected.all():
            self._link.connected.remove(node)

    @property
    def is_training(self) -> bool:
        return any(job.process for job in self._jobs.values())

    def statuses(self) -> list[JobStatus]:
        connected = set(self._sessions.by_name)
        return [job.status(connected) for job in list(self._jobs.values())]

    def sites(self) -> list[SiteLine]:
        sessions = self._sessions.by_name.copy()
        working = {node: job.number for job in list(self._jobs.values()) for node in job.nodes}
        lines = []
        for name, client in self._members.items():
            job = working.get(sessions[name].node.id) if name in sessions else None
            absent = "away" if client in self._enrolled else "invited"
            lines.append(
                SiteLine(site=name, state="working" if job else "idle" if name in sessions else absent, job=job)
            )
        return lines

    def _review(self) -> None:
        has_new_jobs = self._read_queue()
        if has_new_jobs or time.monotonic() > self._members_s:
            self._read_members()
        self._sessions.follow(self._link.connected.all(), self._keys.names())
        self._ask_sites()
        running = [job for job in self._jobs.values() if job.process and not job.is_ending]
        busy = {name: job.number for job in running for name in job.job.sites if job.takes(name)}
        for job in running:
            self._update_nodes(job, busy)
        for job in [job for job in self._jobs.values() if not job.process]:
            standing = job.standing(self._sessions.by_name, self._members)
            found = readiness(standing, busy, job.job.min_clients, job.has_waited, job.state.has_started)
            job.note = found.note
            if found.next is Next.FAIL:
                self._end_early(job, relay.Ended("failed", found.note))
            elif found.next is not Next.WAIT:
                busy |= {name: job.number for name in job.job.sites if name not in standing.refused}
                if found.next is Next.START:
                    self._start(job, busy, [*standing.refused, *standing.waiting, *standing.away])

    def _read_members(self) -> None:
        began_s = time.thread_time()
        self._members = {name: client for client, name in sorted(self._keys.members().items())}
        self._enrolled = self._keys.clients(ALLOWED)
        self._members_s = time.monotonic() + max(_MEMBERS_S, 100 * (time.thread_time() - began_s))

    def _read_queue(self) -> bool:
        """Returns whether there are new jobs."""
        numbers = self._folder.numbers()
        fresh, self._seen = sorted(numbers - self._seen - self._jobs.keys()), numbers
        for number in fresh:
            if (state := self._folder.state(number)).has_ended:
                continue
            try:
                self._jobs[number] = LiveJob(self._folder.job(number), state.model_copy(update={"state": "queued"}))
            except InputError as error:
                self._record_end(number, JobState(state="failed", cause=str(error)))
        for job in [job for job in self._jobs.values() if self._folder.is_cancelled(job.number)]:
            if job.process is None:
                self._end_early(job, relay.Ended("cancelled"))
            elif job.cancelled_s is None:
                job.cancelled_s = time.monotonic()
                self.post.withdraw_all(job)
                job.process.channel.send(relay.Cancel())
            elif time.monotonic() > job.cancelled_s + _CANCEL_S:
                job.ended = relay.Ended("cancelled")
                self._after_process(job)
        return bool(fresh)

    def _ask_sites(self) -> None:
        listings: dict[str, list[tuple[Offer, int]]] = {name: [] for name in self._sessions.by_name}
        for job in self._jobs.values():
            for client, name in enumerate(job.job.sites):
                if name in listings and len(listings[name]) < MOST_OFFERS:
                    listings[name].append((job.job.offer, client))
        payloads: dict[tuple[str, ...], Payload] = {}
        asked = ((own, own.question(listings[name], payloads)) for name, own in self._sessions.by_name.items())
        self.post.send([(session, question) for session, question in asked if question], None)

    def _hear_decisions(self, session: Session, answer: Answered) -> None:
        if answer.is_unavailable or (head := session.hear(answer.body)) is None:
            return
        self.post.note("anchored", site=session.name, head=head)
        for job in self._jobs.values():
            decision = session.decisions.get(job.id)
            if decision and decision != job.state.decisions.get(session.name):
                job.state.decisions[session.name] = decision
                self.post.note("decided", job=job.number, site=session.name, **decision.model_dump())
                if decision.verdict != "accepted":
                    level = logging.WARNING if decision.verdict == "refused" else logging.INFO
                    events.log(level, "Site %s: %s.", session.name, decision, extra={"job": job.number})

    def _nodes_of(self, job: LiveJob, busy: dict[str, int]) -> dict[int, int]:
        nodes = {}
        for client, name in enumerate(job.job.sites):
            session = self._sessions.by_name.get(name)
            decision = session and session.decisions.get(job.id)
            if session and decision and decision.verdict == "accepted" and busy.get(name) == job.number:
                session.node.silence_s, nodes[session.node.id] = job.job.silence_s, client
        return nodes

    def _update_nodes(self, job: LiveJob, busy: dict[str, int]) -> None:
        if job.process and (nodes := self._nodes_of(job, busy)) != job.nodes:
            job.nodes = nodes
            job.process.channel.send(relay.Nodes(nodes))

    def _start(self, job: LiveJob, busy: dict[str, int], without: Sequence[str]) -> None:
        number, nodes = job.number, self._nodes_of(job, busy)
        self.post.note("resumed" if job.state.has_started else "began", job=number, without=list(without))
        self.post.flush()
        state = job.state.model_copy(update={"state": "running", "has_started": True})
        self._folder.save_state(number, state)
        self._start_process(job, nodes, None)
        job.state = state
        sites = named([f"{job.job.sites[client]} (client {client})" for client in nodes.values()])
        events.info("Running on %s%s.", sites, f", without {named(without)}" * bool(without), extra={"job": number})

    def _start_process(self, job: LiveJob, nodes: dict[int, int], ending: relay.Ended | None) -> None:
        own, run = self._folder.job_folder(job.number).absolute(), self._folder.run_folder(job.number).absolute()
        order, deliver = relay.Order(job.job, own, run, nodes, ending), partial(self._deliver, job)
        job.process = JobProcess("fedplat.services.hub.running:main", order, own, deliver, job.number)
        job.nodes, job.ended, job.is_ending = nodes, ending, ending is not None
        job.note = "saving its model" * job.is_ending

    def _end_early(self, job: LiveJob, ending: relay.Ended) -> None:
        """Of a job that has no process. One that has done some rounds keeps their model."""
        has_rounds = (self._folder.run_folder(job.number) / run_format.CHECKPOINT).exists()
        if has_rounds and self._folder.job_folder(job.number).exists():
            self._start_process(job, {}, ending)
        else:
            self._end(job, *ending)

    def _deliver(self, job: LiveJob, said: object) -> None:
        self._heard.append((job, said))
        self._link.changed.set()

    def _hear_job(self, job: LiveJob, said: object) -> None:
        if job.process is None:
            return
        if isinstance(said, relay.Send):
            sessions = {node: self._sessions.by_node.get(node) for node in {sent.node for sent in said.messages}}
            able = {node: own for node, own in sessions.items() if own and node in job.nodes and not job.cancelled_s}
            self.post.send([(able[sent.node], sent) for sent in said.messages if sent.node in able], job)
            if lost := [sent.id for sent in said.messages if sent.node not in able]:
                job.process.channel.send(relay.Answers([(key, Error(ErrorCode.NODE_UNAVAILABLE)) for key in lost]))
        elif isinstance(said, relay.Withdraw):
            self.post.withdraw(said.id)
        elif isinstance(said, relay.Progress):
            job.progress, job.crashes = said, 0
            self.post.note("round", job=job.number, round=said.round)
        elif isinstance(said, relay.Ended):
            job.ended = said
        elif isinstance(said, Closed):
            self._after_process(job)

    def _after_process(self, job: LiveJob) -> None:
        assert job.process is not None
        how, nodes = job.process.end(), job.nodes
        job.process, job.nodes, job.ready_s, job.state.state, self._review_s = None, {}, None, "queued", 0.0
        self.post.withdraw_all(job)
        for session in filter(None, map(self._sessions.by_node.get, nodes)):
            session.node.silence_s = self._link.silence_s
        job.crashes += job.ended is None
        if job.ended and job.ended.state != "queued":
            self._end(job, job.ended.state, job.ended.cause)
        elif job.crashes >= _MOST_CRASHES:
            self._end(job, "failed", f"its process {how}, {_MOST_CRASHES} times in a row. It may be out of memory.")
        elif not job.cancelled_s:
            why = "It has too few sites" if job.ended else f"Its process {how}"
            events.warning("%s. It will go on from its last round.", why, extra={"job": job.number})

    def _end(self, job: LiveJob, state: State, cause: str = "") -> None:
        self._record_end(job.number, job.state.model_copy(update={"state": state, "cause": cause}))
        del self._jobs[job.number]

    def _record_end(self, number: int, state: JobState) -> None:
        self.post.note("ended", job=number, state=state.state, cause=state.cause)
        self.post.flush()
        with suppress(FileNotFoundError):
            self._folder.save_state(number, state)
        self.ended[state.state] += 1
        if state.state == "failed":
            events.error("It failed: %s", state.cause, extra={"job": number})
        else:
            events.info("It is %s.", state.state, extra={"job": number})
