"""Keeps a node connected, and listens for messages while it trains."""

from __future__ import annotations

import logging
import math
import queue
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import tenacity

from fedplat.core import units
from fedplat.core.errors import RunError
from fedplat.flower.internals import HEARTBEAT_MIN_INTERVAL, ObjectTree, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from fedplat.flower.node.http import Connection, Declined, UnknownNode, Unreachable, retrying
from fedplat.flower.node.responder import Responder
from fedplat.flower.protocol import fleet
from fedplat.flower.protocol.messages import TRAIN

events = logging.getLogger("fedplat.events")
#: Beyond the time that a poll may be held.
_TIMEOUT_S = 6.0
_MOST_PATIENCE = 4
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
    message: message_pb2.Message
    tree: ObjectTree
    #: Whether it is from Flower's own SuperLink, which neither holds polls open nor says what it withdrew.
    is_stock: bool = False
    at_s: float = field(default_factory=time.monotonic)
    withdrawn: threading.Event = field(default_factory=threading.Event)

    @property
    def id(self) -> str:
        return self.message.metadata.message_id

    @property
    def is_training(self) -> bool:
        return self.message.metadata.message_type == TRAIN

    @property
    def is_query(self) -> bool:
        return self.message.metadata.message_type.startswith("query.")


class Poller:
    def __init__(self, connection: Connection, site: Responder, wait_s: float) -> None:
        self._connection, self._site, self._wait_s = connection, site, wait_s
        self._queue: queue.SimpleQueue[Incoming | BaseException | None] = queue.SimpleQueue()
        self._held: dict[str, Incoming] = {}
        self._node: node_pb2.Node | None = None
        self._heartbeat_s, self._hold_s, self._failures = 0.0, fleet.HOLD_S, 0
        self._has_warned = self._was_connected = False
        self._stop = threading.Event()

    def __enter__(self) -> Poller:
        threading.Thread(target=self._listen, name="poller", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._site.is_connected = False
        if (node := self._node) is not None:
            with suppress(Exception):
                request = fleet_pb2.DeactivateNodeRequest(node_id=node.node_id)
                self._connection.call("deactivate-node", request, fleet_pb2.DeactivateNodeResponse, 2.0, node.node_id)

    def take(self) -> Incoming | None:
        """The next message, or None if the site has ended. Raises what ended the connection for good."""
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
        self._queue.put(None)

    def _connect_and_poll(self) -> None:
        if self._site.is_stopping:
            self._stop.set()
            self._withdraw(list(self._held))
        if self._stop.is_set():
            return
        news = self._site.news()
        if self._node is None:
            self._node = self._activate()
            self._has_warned, self._was_connected, self._site.is_connected = False, True, True
            events.info("Connected to %s.", self._connection.server)
        self._poll(self._node, news)
        self._site.is_connected = True
        if self._has_warned:
            self._has_warned = False
            events.info("The connection to %s is back.", self._connection.server)

    def _after_failure(self, state: tenacity.RetryCallState) -> None:
        assert state.outcome is not None
        server, cause = self._connection.server, state.outcome.exception()
        self._site.is_connected, self._failures = False, self._failures + 1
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
            how_long = "until it is back" if self._wait_s == math.inf else f"for up to {units.duration(self._wait_s)}"
            events.warning("Cannot reach %s: %s. Trying %s.", server, cause, how_long)

    def _activate(self) -> node_pb2.Node:
        call, post, key = self._connection.call, self._connection.post, self._connection.public_key
        # When a whole fleet dials at once, those that gave up early and dialled again would keep the server behind.
        patience_s = max(min(_TIMEOUT_S * (1 + min(self._failures, _MOST_PATIENCE)), self._wait_s), _TIMEOUT_S)
        if self._connection.credentials.authority is None:
            register = fleet_pb2.RegisterNodeFleetRequest(public_key=key)
            with suppress(Declined):
                call("register-node", register, fleet_pb2.RegisterNodeFleetResponse, _TIMEOUT_S)
        request = fleet_pb2.ActivateNodeRequest(public_key=key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        try:
            response, headers = post("activate-node", request, fleet_pb2.ActivateNodeResponse, patience_s, {})
        except Declined as error:
            raise Declined(f"it counts another node with the key of {self._connection.name} as connected") from error
        self._failures = 0
        self._note_hold(headers)
        return node_pb2.Node(node_id=response.node_id)

    def _note_hold(self, headers: Mapping[str, str]) -> None:
        with suppress(KeyError, ValueError):
            self._hold_s = min(fleet.LONGEST_HOLD_S, max(fleet.HOLD_S, float(headers[fleet.HOLD_HEADER])))

    def _poll(self, node: node_pb2.Node, news: str) -> None:
        held = self._held.copy()
        # A node that is at work notices a dead link soon, however long an idle one's polls are. A query is not work,
        # since it goes to a whole fleet at once, whose quick polls would swamp the server.
        hold_s = self._hold_s if all(incoming.is_query for incoming in held.values()) else fleet.HOLD_S
        told = {fleet.NODE_HEADER: str(node.node_id), fleet.HOLDING_HEADER: " ".join(held)}
        told |= {fleet.HOLD_HEADER: str(hold_s), fleet.NEWS_HEADER: news}
        timeout_s = _TIMEOUT_S + hold_s
        response, headers = self._connection.post(
            "pull-messages", fleet_pb2.PullMessagesRequest(node=node), fleet_pb2.PullMessagesResponse, timeout_s, told
        )
        is_stock = fleet.PROTOCOL_HEADER not in headers
        self._note_hold(headers)
        self._withdraw(headers.get(fleet.WITHDRAWN_HEADER, "").split())
        for message, tree in zip(response.messages_list, response.message_object_trees, strict=False):
            incoming = Incoming(node, message, tree, is_stock)
            if incoming.is_training and is_stock:
                # A new task means that the round of the last has closed.
                self._withdraw([held.id for held in list(self._held.values()) if held.is_training])
            self._held[incoming.id] = incoming
            self._queue.put(incoming)
        if is_stock:
            self._send_heartbeat_if_due(node)
            self._stop.wait(_STOCK_POLL_S)

    def _send_heartbeat_if_due(self, node: node_pb2.Node) -> None:
        if time.monotonic() > self._heartbeat_s + HEARTBEAT_MIN_INTERVAL / 2:
            beat = heartbeat_pb2.SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
            self._connection.call("send-node-heartbeat", beat, heartbeat_pb2.SendNodeHeartbeatResponse, _TIMEOUT_S)
            self._heartbeat_s = time.monotonic()
