"""Passes messages between a hub's jobs and its sites. Each is in the audit log before it goes on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fedplat.deployment.audit import AuditLog, Entry
from fedplat.flower.internals import ErrorCode
from fedplat.flower.protocol.content import Body, Error
from fedplat.flower.server.link import Outgoing
from fedplat.flower.server.pending import PendingMessages
from fedplat.services.hub.live_job import LiveJob
from fedplat.services.hub.sessions import Session
from fedplat.services.traffic import Traffic, kind_of


class Asked(NamedTuple):
    session: Session
    kind: str
    #: None for the hub's own offers.
    job: LiveJob | None


class Answered(NamedTuple):
    id: str
    asked: Asked
    body: Body

    @property
    def is_unavailable(self) -> bool:
        return isinstance(self.body, Error) and self.body.code == ErrorCode.NODE_UNAVAILABLE


class Post:
    def __init__(self, link: PendingMessages, audit: AuditLog) -> None:
        self._link, self._audit, self.traffic = link, audit, Traffic()
        self._out: dict[str, Asked] = {}
        self._entries: list[Entry] = []

    def note(self, event: str, **facts: object) -> None:
        """It is written with the next `flush`, so that many entries share one wait for the disk."""
        self._entries.append({"event": event, **facts})

    def flush(self) -> None:
        if self._entries:
            self._audit.add(self._entries)
            self._entries = []

    def send(self, messages: Sequence[tuple[Session, Outgoing]], job: LiveJob | None) -> None:
        for session, sent in messages:
            kind, content = sent.message.kind, sent.message.content
            self._entries.append(
                self.traffic.entry("sent", kind_of(kind), content, job.number if job else None, site=session.name)
            )
            self._out[sent.id] = Asked(session, kind, job)
        self.flush()
        self._link.send(
            [sent._replace(message=replace(sent.message, job=job.id if job else "")) for _, sent in messages]
        )

    def withdraw(self, message_id: str) -> None:
        if self._out.pop(message_id, None):
            self._link.withdraw(message_id)

    def withdraw_all(self, job: LiveJob) -> None:
        for message_id in [message_id for message_id, asked in self._out.items() if asked.job is job]:
            self.withdraw(message_id)

    def collect(self) -> list[Answered]:
        answers = [Answered(key, self._out.pop(key), body) for key, body in self._link.collect() if key in self._out]
        for _, (session, kind, job), body in answers:
            # The gateway's own word that a node has gone is no message of the site's.
            if not (isinstance(body, Error) and not body.reason):
                entry = self.traffic.entry(
                    "received", kind_of(kind, body), body, job.number if job else None, site=session.name
                )
                self._entries.append(entry)
        self.flush()
        return answers
