"""Keeps a node connected, and listens for messages while it trains."""

from __future__ import annotations

import logging
import queue
import random
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fedplat.core import units
from fedplat.core.errors import RunError
from fedplat.flower import internals
from fedplat.flower.internals import ObjectTree, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from fedplat.flower.node.http import Connection, Declined, Forgotten, Unreachable
from fedplat.flower.protocol.messages import HOLDING_HEADER, TRAIN, WITHDRAWN_HEADER

events = logging.getLogger("fedplat.events")
_POLL_TIMEOUT_S = 8.0
_STOCK_POLL_S = 0.1
#: A break shorter than this is not worth a message.
_QUIET_S = 1.0


class BackOff:
    """Pauses that double up to a few seconds, scattered so that a fleet does not return in step."""

    def __init__(self) -> None:
        self._next_s, self._scatter = 0.05, random.SystemRandom()

    def pause(self, stop: threading.Event) -> None:
        stop.wait(self._next_s * self._scatter.uniform(0.5, 1))
        self._next_s = min(2 * self._next_s, 4.0)


@dataclass(frozen=True)
class Arrival:
    """A message whose content has yet to be fetched."""

    node: node_pb2.Node
    envelope: message_pb2.Message
    tree: ObjectTree
    at_s: float = field(default_factory=time.monotonic)
    withdrawn: threading.Event = field(default_factory=threading.Event)

    @property
    def id(self) -> str:
        return self.envelope.metadata.message_id


class Poller:
    def __init__(self, connection: Connection, registers: bool, wait_s: float) -> None:
        self._connection, self._registers, self._wait_s = connection, registers, wait_s
        self._queue: queue.SimpleQueue[Arrival | BaseException] = queue.SimpleQueue()
        self._held: dict[str, Arrival] = {}
        self._node: node_pb2.Node | None = None
        self._beat_s = 0.0
        #: Whether the server holds polls open and says what it withdrew. Flower's own does neither.
        self.attentive = False
        self._stop = threading.Event()

    def __enter__(self) -> Poller:
        threading.Thread(target=self._listen, name="inbox", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if (node := self._node) is not None:
            with suppress(Exception):
                request = fleet_pb2.DeactivateNodeRequest(node_id=node.node_id)
                self._connection.call("deactivate-node", request, fleet_pb2.DeactivateNodeResponse, 2.0)

    def take(self) -> Arrival:
        """The next message. Raises what ended the connection for good."""
        item = self._queue.get()
        if isinstance(item, BaseException):
            raise item
        return item

    def release(self, arrival: Arrival) -> None:
        if self._held.get(arrival.id) is arrival:
            self._held.pop(arrival.id, None)

    def _withdraw(self, message_ids: list[str]) -> None:
        for message_id in message_ids:
            if arrival := self._held.pop(message_id, None):
                arrival.withdrawn.set()

    def _listen(self) -> None:
        try:
            self._stay_connected()
        except BaseException as error:
            self._queue.put(error)
            self._withdraw(list(self._held))

    def _stay_connected(self) -> None:
        server, back_off, heard_s, lost = self._connection.server, BackOff(), time.monotonic(), False
        while not self._stop.is_set():
            try:
                if self._node is None:
                    self._node, lost = self._activate(), False
                    events.info("Connected to %s.", server)
                self._poll(self._node)
                if lost:
                    events.info("The connection to %s is back.", server)
                back_off, heard_s, lost = BackOff(), time.monotonic(), False
                continue
            except Forgotten as error:
                self._node, cause = None, str(error)
                self._withdraw(list(self._held))
            except (Unreachable, Declined) as error:
                cause = str(error)
            away_s = time.monotonic() - heard_s
            if away_s > self._wait_s:
                raise RunError(f"gave up on {server} after {units.duration(away_s)}: {cause}. --wait sets that time.")
            if away_s > _QUIET_S and not (lost or self._stop.is_set()):
                events.warning("Cannot reach %s: %s. Trying for up to %s.", server, cause, units.duration(self._wait_s))
                lost = True
            back_off.pause(self._stop)

    def _activate(self) -> node_pb2.Node:
        call, key = self._connection.call, self._connection.public_key
        if self._registers:
            with suppress(Declined):
                call(
                    "register-node",
                    fleet_pb2.RegisterNodeFleetRequest(public_key=key),
                    fleet_pb2.RegisterNodeFleetResponse,
                    _POLL_TIMEOUT_S,
                )
        request = fleet_pb2.ActivateNodeRequest(public_key=key, heartbeat_interval=internals.HEARTBEAT_MIN_INTERVAL)
        try:
            return node_pb2.Node(
                node_id=call("activate-node", request, fleet_pb2.ActivateNodeResponse, _POLL_TIMEOUT_S).node_id
            )
        except Declined as error:
            raise Declined(f"it counts another node with the key of {self._connection.name} as connected") from error

    def _poll(self, node: node_pb2.Node) -> None:
        request, holding = fleet_pb2.PullMessagesRequest(node=node), {HOLDING_HEADER: " ".join(list(self._held))}
        response, headers = self._connection.exchange(
            "pull-messages", request, fleet_pb2.PullMessagesResponse, _POLL_TIMEOUT_S, holding
        )
        self.attentive = WITHDRAWN_HEADER in headers
        self._withdraw(headers.get(WITHDRAWN_HEADER, "").split())
        for envelope, tree in zip(response.messages_list, response.message_object_trees, strict=False):
            if envelope.metadata.message_type == TRAIN and not self.attentive:
                # A new task means that the round of the last has closed.
                self._withdraw(
                    [name for name, held in list(self._held.items()) if held.envelope.metadata.message_type == TRAIN]
                )
            arrival = self._held[envelope.metadata.message_id] = Arrival(node, envelope, tree)
            self._queue.put(arrival)
        if not self.attentive:
            if time.monotonic() > self._beat_s + internals.HEARTBEAT_MIN_INTERVAL / 2:
                beat = heartbeat_pb2.SendNodeHeartbeatRequest(
                    node=node, heartbeat_interval=internals.HEARTBEAT_MIN_INTERVAL
                )
                self._connection.call(
                    "send-node-heartbeat", beat, heartbeat_pb2.SendNodeHeartbeatResponse, _POLL_TIMEOUT_S
                )
                self._beat_s = time.monotonic()
            self._stop.wait(_STOCK_POLL_S)
