"""The transport of a deployment: tasks go out over a `Grid`, and the clock is real.

The clock runs while a task is out. Like the simulator's, it leaves out the server's own work between rounds.
"""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import numpy as np
from flwr.app import Error
from numpy.typing import NDArray

from fedplat.compression import dense
from fedplat.core import units
from fedplat.core.errors import MessageError, OutOfRange, RunError, Withdrawn
from fedplat.core.messages import EdgeTask, Event, Failure, Reply, Score, Task
from fedplat.core.transport import Population
from fedplat.core.updates import Updates
from fedplat.core.weights import WHOLE, Weights
from fedplat.core.work import Training
from fedplat.deployment.settings import Deploy
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    REFUSED,
    STALE,
    STRANGER,
    Body,
    error_text,
    pack,
)
from fedplat.flower.protocol.messages import EvaluateRequest, FollowUpRequest, Request, TrainRequest
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.protocol.validation import Sent, read_follow_up, read_reply, read_scores, take_dense
from fedplat.flower.server.messenger import Envelope, Messenger
from fedplat.flower.server.roster import Member, Roster
from fedplat.flower.server.side_sums import SideSums
from fedplat.flower.server.watch import ReplyWatch, listed

events = logging.getLogger("fedplat.events")
_RAISED = (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)


class FlowerTransport:
    def __init__(
        self, messenger: Messenger, roster: Roster, settings: Deploy, train: Training, max_loss: float, is_dense: bool
    ) -> None:
        """With `is_dense`, no stage of the pipeline decodes the uploads, so the transport does."""
        self.roster, self.watch = roster, ReplyWatch()
        #: Set when whoever asked for the round in hand no longer wants it.
        self.withdrawn = threading.Event()
        #: Under secure aggregation, what sums the clients' scores.
        self.sums: SideSums | None = None
        self._messenger, self._settings, self._max_loss, self._is_dense = messenger, settings, max_loss, is_dense
        self._clients, self._score_s = roster.expected.clients, settings.score_s
        self._variant, self._fitting = WHOLE, train.model_dump(include={"batch_size", "epochs", "lr"})
        self._clock_s = self._running_since_s = 0.0
        #: The last round, and inner round, in which each client's update was used.
        self._used_rounds: dict[int, tuple[int, int]] = {}
        self._out: dict[int, tuple[Sent, str]] = {}
        self._events: deque[Event] = deque()
        self._updates: dict[int, Updates] = {}

    def restore(self, saved: Mapping[str, Any], clock_s: float) -> None:
        """Go on from what `checkpointing` gave, or with nothing, begin a new job."""
        self.roster.job = self.roster.job.model_copy(update={"id": saved.get("run") or secrets.token_hex(8)})
        self._used_rounds, self._clock_s = saved.get("used_rounds", {}), clock_s

    def switch(self, variant: str) -> None:
        self._variant = variant

    @property
    def population(self) -> Population:
        return self.roster

    @property
    def present(self) -> list[int]:
        return self.roster.present

    def now(self) -> float:
        return self._clock_s + (time.monotonic() - self._running_since_s if self._out else 0.0)

    def begin(self, round: int, may_wait: bool) -> None:
        """The server has waited for clients before this."""

    def enrolled(self) -> NDArray[np.int64]:
        return self.available()

    def available(self) -> NDArray[np.int64]:
        return self.roster.able()

    def has(self, count: int) -> bool:
        """Whether `count` clients are here, and one of them can train."""
        self._listen()
        return len(self.roster.present) >= count and len(self.roster.able()) > 0

    def gather(self, count: int, stop: threading.Event, check: Callable[[], None]) -> None:
        """Wait for `count` clients, or for `stop`. `check` may end the wait by raising."""
        roster, wait_s = self.roster, self._settings.wait_s
        until_s = time.monotonic() + wait_s
        link = self._messenger.link
        events.info("Waiting up to %s for %d client%s.", units.duration(wait_s), count, "s" * (count > 1))
        while not (self.has(link.awaited(count)) or stop.is_set()):
            check()
            if len(self.present) >= link.awaited(self._clients):
                raise RunError(
                    "no client can train: each has no samples, fewer than its deploy.min_rows, or too little memory "
                    "for the model."
                )
            if time.monotonic() > until_s:
                missing = sorted(set(range(self._clients)) - set(self.present))
                problem = (
                    f"only {len(self.present)} of {count} clients are here"
                    if len(self.present) < count
                    else "none of the clients here can train"
                )
                advice = "Start them, lower --min-clients, or raise --wait."
                raise RunError(
                    " ".join(
                        [
                            f"after {units.duration(wait_s)}, {problem}. Missing: {listed(missing)}.",
                            *roster.refusals,
                            advice,
                        ]
                    )
                )
            self._messenger.link.wait(until_s - time.monotonic())

    def submit(self, tasks: Sequence[Task], weights: Weights) -> None:
        if not tasks:
            return
        began_s, at_s = time.monotonic(), self.now()
        if not self._out:
            self._running_since_s = began_s
        for task in tasks:
            # A task that was in flight when the server stopped starts anew, and its client may not be back.
            task.sent_s, member = at_s, self.roster.members.get(task.client)
            if member is None:
                self._events.append(Failure(task, at_s, at_s, "it has not come back since the server restarted"))
                continue
            member.task, member.busy = None if isinstance(task, EdgeTask) else task, True
            self._out[task.client] = Sent(task, weights, at_s, member.introduction.samples, member.samples), ""
        self._send([task for task in tasks if task.client in self._out], weights)

    def _send(self, tasks: Sequence[Task], weights: Weights) -> None:
        # Clients that are sent the same bytes share one payload.
        spool = self._messenger.link.spool
        payload = cache(lambda data: Payload(dense.encode(weights, spool) if data is None else data))
        envelopes = [self._envelope(task, payload(task.brief if task.exchange else task.catch_up)) for task in tasks]
        ids = self._messenger.send(envelopes, max(map(self._limit_s, tasks), default=0.0))
        for task, message_id in zip(tasks, ids, strict=True):
            if task.client in self._out:
                self._out[task.client] = self._out[task.client][0], message_id

    def _request(self, member: Member, round: int, inner: int = 0) -> dict[str, Any]:
        """The fields that every `Request` has."""
        seal = member.introduction.seal()
        return {"job": self.roster.job, "round": round, "inner": inner, "seal": seal, "variant": self._variant}

    def _header(self, task: Task, common: dict[str, Any]) -> tuple[str, Request]:
        """The kind of a task's message, and its header."""
        if task.exchange:
            return messages.FOLLOW_UP, FollowUpRequest(
                **common, exchange=task.exchange, stage=task.stage, width=task.plan.width
            )
        own = {
            "version": task.version,
            "model": task.model,
            "is_lossless": task.is_lossless,
            "used": self._used_rounds.get(task.client, (0, 0)),
            "max_loss": self._max_loss,
            "brief": task.brief.hex(),
        }
        return messages.TRAIN, TrainRequest.model_validate(common | asdict(task.plan) | own, strict=False)

    def _envelope(self, task: Task, payload: Payload) -> Envelope:
        member = self.roster.members[task.client]
        (kind, header), node = self._header(task, self._request(member, task.round, task.inner)), member.node or 0
        return Envelope(node, kind, pack(header, payload), partial(self._hear, task, node))

    def _limit_s(self, task: Task) -> float:
        return self._settings.task_s

    def next_event(self, until_s: float) -> Event | None:
        while not self._events:
            if self.withdrawn.is_set():
                raise Withdrawn
            self._listen()
            if self._events or not self._out or self.now() >= until_s:
                break
            self._messenger.link.wait(until_s - self.now())
        return self._events.popleft() if self._events and self._events[0].at_s <= until_s else None

    def cancel(self, tasks: Sequence[Task]) -> None:
        late = {task.client for task in tasks}
        for client in late:
            self._updates.pop(client, None)
            if client in self._out:
                self.roster.members[client].trouble = "it was late"
                self.watch.note_unheard(tasks[0].round, [client], "it was late")
                self._close(client)
        self._events = deque(event for event in self._events if event.task.client not in late)
        if tasks:
            events.info("Round %d closed before %s replied.", tasks[0].round, listed(sorted(late)))

    def withdraw_all(self) -> None:
        for client in list(self._out):
            self._close(client)
        self._events.clear()
        self._updates.clear()

    def updates(self, replies: Sequence[Reply], weights: Weights) -> Iterator[Updates]:
        for reply in replies:
            yield self._updates.pop(reply.task.client)

    def edge_of(self, client: int) -> int | None:
        return None

    def label_counts(self, clients: Sequence[int], round: int) -> list[list[float]]:
        members = (self.roster.members[client] for client in clients)
        return [
            (member.label_counts if round else None) or member.introduction.label_counts or [] for member in members
        ]

    def evaluate(self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int) -> dict[int, Score]:
        return self._ask_about(groups, round, is_final=False)

    def hand_over(self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int) -> None:
        """Send each group the final model, from which every site makes and stores its own."""
        self.withdraw_all()
        self._ask_about(groups, round, is_final=True)

    def _ask_about(
        self, groups: Sequence[tuple[Weights, Sequence[int]]], round: int, is_final: bool
    ) -> dict[int, Score]:
        scores: dict[int, Score] = {}
        for weights, clients in groups:
            payload, asked, contents = Payload(dense.encode(weights, self._messenger.link.spool)), {}, {}
            for number, own in self._by_member(clients).items():
                # One that is at work would keep the server waiting, and with it every other.
                if (member := self.roster.members[number]).node is not None and not member.busy:
                    fields, used = self._request(member, round) | self._fitting, self._used_rounds.get(number, (0, 0))
                    request = EvaluateRequest(**fields, clients=own, used=used, is_final=is_final)
                    asked[member.node], contents[member.node] = own, pack(request, payload)
            answers = self._messenger.ask(messages.EVALUATE, contents, self._score_s)
            if self.sums and not is_final:
                nodes = {own[0]: node for node, own in asked.items() if node in answers}
                scores |= self.sums.score(nodes, round, weights, self.roster.expected.tally_size)
                continue
            for node, own in asked.items():
                try:
                    scores |= read_scores(answers.get(node), own, self._max_loss, self.roster.expected.tally_size)
                except MessageError as error:
                    what = "no own model was confirmed by" if is_final else "no score from"
                    events.warning("Round %d: %s %s: %s.", round, what, listed(own), str(error).rstrip("."))
                if node not in answers:
                    self.roster.greet_again(node)
        return scores

    def _by_member(self, clients: Sequence[int]) -> dict[int, list[int]]:
        """The clients that each member of the roster answers for."""
        return {client: [client] for client in clients}

    def commit(self, round: int, tasks: Sequence[Task], used: Collection[int], refused: Mapping[int, str]) -> None:
        for task in tasks:
            self._updates.pop(task.client, None)
            if task.client in used:
                self._used_rounds[task.client] = task.round, task.inner
        for client, cause in refused.items():
            self._tell(round, client, cause, refused=True)

    def checkpointing(self) -> AbstractContextManager[dict[str, Any]]:
        return nullcontext({"run": self.roster.job.id, "used_rounds": self._used_rounds})

    def _listen(self) -> None:
        self._messenger.deliver()
        self.roster.refresh()
        for sent, _ in [
            entry for entry in self._out.values() if self.now() > entry[0].at_s + self._limit_s(entry[0].task)
        ]:
            self._fail(
                sent.task, f"it did not reply within {units.duration(self._limit_s(sent.task))}, by deploy.task_s"
            )
            # It may be stuck for good. It is selected again once it has answered a greeting.
            self.roster.greet_again(self.roster.members[sent.task.client].node or 0)

    def _close(self, client: int) -> None:
        if len(self._out) == 1:
            self._clock_s = self.now()
        self._messenger.withdraw(self._out.pop(client)[1])
        self.roster.members[client].busy = False

    def _hear(self, task: Task, node: int, answer: Body) -> None:
        sent = self._out[task.client][0]
        if isinstance(answer, Error):
            if answer.code == STALE and task.catch_up is not None:
                events.info(
                    "Round %d: client %d has lost its copy of the model, so it is sent again.", task.round, task.client
                )
                task.catch_up = None
                task.down_bytes += dense.length(sent.weights) + len(task.brief)
                self._send([task], sent.weights)
                return
            if answer.code == STRANGER:
                self.roster.greet_again(node)
            has_raised = answer.code in _RAISED
            self._fail(task, error_text(answer), refused=answer.code == REFUSED, has_raised=has_raised)
            return
        try:
            self._events.append(self._read(answer, sent))
        except MessageError as error:
            self.watch.note_answer()
            self._fail(task, str(error), refused=True)
            if isinstance(error, OutOfRange):
                self.watch.note_heard(task.round)
        else:
            self._close(task.client)

    def _read(self, answer: Body, sent: Sent) -> Reply:
        member = self.roster.members[sent.task.client]
        if sent.task.exchange and member.reply:
            reply = read_follow_up(answer, sent, self.now(), member.reply.work)
        else:
            reply, result = read_reply(answer, sent, self.now(), self._max_loss)
            if len(result.label_counts or ()) != len(member.introduction.label_counts or ()):
                raise MessageError("it has label counts for other classes than it joined with")
            if self._is_dense:
                self._updates[sent.task.client] = take_dense(reply, sent.weights)
            member.reply, member.max_batch, member.trouble = replace(reply, upload=None), result.max_batch, ""
            member.label_counts = result.label_counts
        self.watch.note_answer()
        self.watch.note_heard(sent.task.round)
        return reply

    def _fail(self, task: Task, cause: str, refused: bool = False, has_raised: bool = False) -> None:
        self.watch.note_unheard(
            task.round, task.plans if isinstance(task, EdgeTask) else [task.client], cause, has_raised
        )
        self._tell(task.round, task.client, cause, refused)
        self._events.append(Failure(task, now_s := self.now(), now_s, cause, refused))
        self._close(task.client)

    def _tell(self, round: int, client: int, cause: str, refused: bool) -> None:
        self.roster.members[client].trouble = cause
        what = "Round %d: refused the reply of client %d: %s." if refused else "Round %d: client %d dropped out: %s."
        events.warning(what, round, client, cause.rstrip("."))
