"""Keeps a node connected, and listens for messages while it trains."""

from __future__ import annotations

import logging
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import tenacity

from fedplat.core import units
from fedplat.core.errors import RunError
from fedplat.flower.internals import HEARTBEAT_MIN_INTERVAL, ObjectTree, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from fedplat.flower.node.http import Connection, Declined, UnknownNode, Unreachable, retrying
from fedplat.flower.protocol.messages import HOLDING_HEADER, TRAIN, WITHDRAWN_HEADER

events = logging.getLogger("fedplat.events")
_POLL_TIMEOUT_S = 8.0
_STOCK_POLL_S = 0.1
#: A break shorter than this is not worth a message.
_QUIET_S = 1.0


class GaveUp(RunError):
    """The server has been out of reach for as long as the node waits."""

    away_s, cause, was_connected = 0.0, "", False


@dataclass(frozen=True)
class Incoming:
    """A message whose content has yet to be fetched."""

    node: node_pb2.Node
    metadata: message_pb2.Metadata
    tree: ObjectTree
    at_s: float = field(default_factory=time.monotonic)
    withdrawn: threading.Event = field(default_factory=threading.Event)

    @property
    def id(self) -> str:
        return self.metadata.message_id

    @property
    def is_training(self) -> bool:
        return self.metadata.message_type == TRAIN


class Poller:
    def __init__(self, connection: Connection, registers: bool, wait_s: float) -> None:
        self._connection, self._registers, self._wait_s = connection, registers, wait_s
        self._queue: queue.SimpleQueue[Incoming | BaseException] = queue.SimpleQueue()
        self._held: dict[str, Incoming] = {}
        self._node: node_pb2.Node | None = None
        self._heartbeat_s = 0.0
        self._has_warned = self._was_connected = False
        #: Whether the server is Flower's own, which neither holds polls open nor says what it withdrew.
        self.is_stock_server = True
        self._stop = threading.Event()

    def __enter__(self) -> Poller:
        threading.Thread(target=self._listen, name="poller", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if (node := self._node) is not None:
            with suppress(Exception):
                request = fleet_pb2.DeactivateNodeRequest(node_id=node.node_id)
                self._connection.call("deactivate-node", request, fleet_pb2.DeactivateNodeResponse, 2.0)

    def take(self) -> Incoming:
        """The next message. Raises what ended the connection for good."""
        item = self._queue.get()
        if isinstance(item, BaseException):
            raise item
        return item

    def release(self, incoming: Incoming) -> None:
        if self._held.get(incoming.id) is incoming:
            self._held.pop(incoming.id, None)

    def _withdraw(self, message_ids: list[str]) -> None:
        for message_id in message_ids:
            if incoming := self._held.pop(message_id, None):
                incoming.withdrawn.set()

    def _listen(self) -> None:
        try:
            self._stay_connected()
        except BaseException as error:
            self._queue.put(error)
            self._withdraw(list(self._held))

    def _stay_connected(self) -> None:
        retry = retrying(self._stop, Unreachable, Declined, UnknownNode).copy(before_sleep=self._after_failure)
        while not self._stop.is_set():
            retry(self._connect_and_poll)

    def _connect_and_poll(self) -> None:
        if self._stop.is_set():
            return
        if self._node is None:
            self._node = self._activate()
            self._has_warned, self._was_connected = False, True
            events.info("Connected to %s.", self._connection.server)
        self._poll(self._node)
        if self._has_warned:
            self._has_warned = False
            events.info("The connection to %s is back.", self._connection.server)

    def _after_failure(self, state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        server, cause = self._connection.server, state.outcome.exception()
        if isinstance(cause, UnknownNode):
            self._node = None
            self._withdraw(list(self._held))
        away_s = time.monotonic() - state.start_time
        if away_s > self._wait_s:
            error = GaveUp(f"gave up on {server} after {units.duration(away_s)}: {cause}. --wait sets that time.")
            error.away_s, error.cause, error.was_connected = away_s, str(cause), self._was_connected
            raise error
        if away_s > _QUIET_S and not (self._has_warned or self._stop.is_set()):
            self._has_warned = True
            events.warning("Cannot reach %s: %s. Trying for up to %s.", server, cause, units.duration(self._wait_s))

    def _activate(self) -> node_pb2.Node:
        call, key = self._connection.call, self._connection.public_key
        if self._registers:
            register = fleet_pb2.RegisterNodeFleetRequest(public_key=key)
            with suppress(Declined):
                call("register-node", register, fleet_pb2.RegisterNodeFleetResponse, _POLL_TIMEOUT_S)
        request = fleet_pb2.ActivateNodeRequest(public_key=key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        try:
            response = call("activate-node", request, fleet_pb2.ActivateNodeResponse, _POLL_TIMEOUT_S)
        except Declined as error:
            raise Declined(f"it counts another node with the key of {self._connection.name} as connected") from error
        return node_pb2.Node(node_id=response.node_id)

    def _poll(self, node: node_pb2.Node) -> None:
        request = fleet_pb2.PullMessagesRequest(node=node).SerializeToString()
        holding = {HOLDING_HEADER: " ".join(list(self._held))}
        response, headers = self._connection.post(
            "pull-messages", request, fleet_pb2.PullMessagesResponse, _POLL_TIMEOUT_S, holding
        )
        self.is_stock_server = WITHDRAWN_HEADER not in headers
        self._withdraw(headers.get(WITHDRAWN_HEADER, "").split())
        for message, tree in zip(response.messages_list, response.message_object_trees, strict=False):
            incoming = Incoming(node, message.metadata, tree)
            if incoming.is_training and self.is_stock_server:
                # A new task means that the round of the last has closed.
                self._withdraw([held.id for held in list(self._held.values()) if held.is_training])
            self._held[incoming.id] = incoming
            self._queue.put(incoming)
        if self.is_stock_server:
            self._send_heartbeat_if_due(node)
            self._stop.wait(_STOCK_POLL_S)

    def _send_heartbeat_if_due(self, node: node_pb2.Node) -> None:
        if time.monotonic() > self._heartbeat_s + HEARTBEAT_MIN_INTERVAL / 2:
            beat = heartbeat_pb2.SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
            self._connection.call("send-node-heartbeat", beat, heartbeat_pb2.SendNodeHeartbeatResponse, _POLL_TIMEOUT_S)
            self._heartbeat_s = time.monotonic()
