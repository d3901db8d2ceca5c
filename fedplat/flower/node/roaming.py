"""A client that lists several edges. It moves to one of them when it is told to, and to the next when its own fails.

It dials only the addresses that its own operator listed. Its process, and so its state, stays the same throughout.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from flwr.app import Error

from fedplat.core import units
from fedplat.core.errors import InputError, RunError
from fedplat.deployment.job import JobSpec
from fedplat.deployment.keys import Credentials
from fedplat.flower.node.handler import Handler
from fedplat.flower.node.http import Connection, Unreachable
from fedplat.flower.node.loop import run_node
from fedplat.flower.node.poller import GaveUp
from fedplat.flower.protocol.content import (
    REFUSED,
    Body,
    Content,
    Message,
    unpack,
)
from fedplat.flower.protocol.edges import MOVE, Move
from fedplat.flower.protocol.messages import Introduction

events = logging.getLogger("fedplat.events")
#: The share of `deploy.move_s` that an edge has for answering a ping.
_PING_SHARE = 0.25


def run_roaming(site: Handler, edges: Mapping[int, Credentials], wait_s: float, move_s: float) -> None:
    """Serve tasks until an edge says that the run is over. `edges` is in the order of the client's preference."""
    usable, lost_at_s = _Edges(dict(edges), _PING_SHARE * move_s), time.monotonic()
    edge = next(iter(edges))
    while True:
        visit = _Visit(site, edge, usable)
        try:
            run_node(visit, edges[edge], min(move_s, wait_s))
        except GaveUp as error:
            lost_at_s = time.monotonic() - error.away_s if error.was_connected else lost_at_s
            if (away_s := time.monotonic() - lost_at_s) > wait_s:
                raise RunError(
                    f"gave up on its edges after {units.duration(away_s)}. Edge {edge}: {error.cause}. "
                    "--wait sets that time."
                ) from None
            failed, edge = edge, usable.after(edge)
            events.warning("Cannot reach edge %d: %s. Trying edge %d.", failed, error.cause, edge)
        except InputError as error:
            if len(usable.credentials) == 1:
                raise
            events.warning("No longer using edge %d: %s", edge, error)
            del usable.credentials[edge]
            edge, lost_at_s = usable.after(edge), time.monotonic()
        else:
            if visit.target is None:
                return
            events.info("Moving from edge %d to edge %d.", edge, visit.target)
            edge, lost_at_s = visit.target, time.monotonic()


class _Edges:
    """Those of the listed edges that have not refused this client."""

    def __init__(self, credentials: dict[int, Credentials], ping_s: float) -> None:
        self.credentials, self._ping_s, self._order = credentials, ping_s, list(credentials)

    def round_trip_s(self, edge: int) -> float | None:
        try:
            with closing(Connection(self.credentials[edge])) as connection:
                return connection.round_trip_s(self._ping_s)
        except (Unreachable, InputError):
            return None

    def round_trips(self) -> dict[int, float | None]:
        with ThreadPoolExecutor(len(self.credentials)) as pool:
            return dict(zip(self.credentials, pool.map(self.round_trip_s, self.credentials), strict=True))

    def after(self, failed: int) -> int:
        """The next edge in the list that answers, or if none does, simply the next."""
        trips, place = self.round_trips(), self._order.index(failed) + 1
        following = [edge for edge in (*self._order[place:], *self._order[:place]) if edge in trips]
        return min(following, key=lambda edge: math.inf if trips[edge] is None else 0)


class _Visit(Handler):
    """The client's own handler while it is at one edge. It also ends when the client is told to move."""

    def __init__(self, site: Handler, edge: int, edges: _Edges) -> None:
        super().__init__(site.client, site.spool)
        self._site, self._edge, self._edges = site, edge, edges
        self.target: int | None = None

    def _introduce(self, job: JobSpec, preprocessing: bytes) -> Introduction:
        introduction = self._site._introduce(job, preprocessing)
        return introduction.model_copy(update={"edge": self._edge, "edges": list(self._edges.round_trips().items())})

    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        if message.kind != MOVE:
            return self._site._work(message, began_s, withdrawn)
        target = unpack(message.content, Move)[0].edge
        if target not in self._edges.credentials:
            events.warning("Staying at edge %d: told to move to edge %d, which is not listed.", self._edge, target)
            return Error(REFUSED, f"it does not list edge {target}")
        if self._edges.round_trip_s(target) is None:
            events.warning("Staying at edge %d: told to move to edge %d, which does not answer.", self._edge, target)
            return Error(REFUSED, f"it cannot reach edge {target}")
        self.target, self.ending = target, True
        return Content()
