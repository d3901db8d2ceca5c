"""A long-lived node on Flower's Fleet API. It opens no port, and never asks for the server's code."""

from __future__ import annotations

import logging
from contextlib import closing
from typing import TypeVar

from flwr.app import Message
from google.protobuf.message import Message as Proto

from fedplat.clients.timer import Withdrawn
from fedplat.core.errors import MessageError
from fedplat.deployment.keys import Credentials
from fedplat.flower import internals
from fedplat.flower.internals import fleet_pb2, message_pb2
from fedplat.flower.node.handler import Handler
from fedplat.flower.node.http import Connection, Declined, UnknownNode, Unreachable, retrying
from fedplat.flower.node.poller import Incoming, Poller

events = logging.getLogger("fedplat.events")
R = TypeVar("R", bound=Proto)
_MOST_BYTES = 2**36


def run_node(site: Handler, credentials: Credentials, wait_s: float) -> None:
    """Serve tasks until the server says that the run is over."""
    with (
        closing(Connection(credentials)) as connection,
        Poller(connection, credentials.authority is None, wait_s) as poller,
    ):
        while site.ending is None:
            incoming = poller.take()
            transfer = Transfer(connection, incoming, confirms=poller.is_stock_server)
            try:
                transfer.send(site.answer(transfer.fetch(), incoming.at_s, incoming.withdrawn))
            except (Withdrawn, UnknownNode):
                if incoming.is_training:
                    events.info("Abandoned a task that the server no longer wants.")
            except (Declined, MessageError) as error:
                events.warning("Abandoned a task: %s.", error)
                # The server sends again what it still wants, and this must not become a tight loop.
                incoming.withdrawn.wait(1.0)
            finally:
                poller.release(incoming)
    if isinstance(site.ending, Exception):
        raise site.ending


class Transfer:
    """Fetches one message and sends its answer, an object at a time, for as long as it is wanted."""

    def __init__(self, connection: Connection, incoming: Incoming, confirms: bool) -> None:
        self._connection, self._incoming, self._confirms = connection, incoming, confirms
        self._node, self._run_id = incoming.node, incoming.metadata.run_id
        self._retry = retrying(incoming.withdrawn, Unreachable)

    def _call(self, route: str, request: Proto, kind: type[R]) -> R:
        return self._retry(lambda: self._call_once(route, request, kind))

    def _call_once(self, route: str, request: Proto, kind: type[R]) -> R:
        if self._incoming.withdrawn.is_set():
            raise Withdrawn
        return self._connection.upload(route, request, kind, self._incoming.withdrawn)

    def fetch(self) -> Message:
        incoming = self._incoming
        contents = {name: self._retry(self._pull, name) for name in internals.object_ids(incoming.tree)}
        if self._confirms:
            request = message_pb2.ConfirmMessageReceivedRequest(
                node=self._node, run_id=self._run_id, message_object_id=incoming.id
            )
            self._call("confirm-message-received", request, message_pb2.ConfirmMessageReceivedResponse)
        message = internals.inflate(incoming.tree.object_id, contents, _MOST_BYTES)
        internals.set_message_id(message, incoming.id)
        return message

    def _pull(self, object_id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=self._node, run_id=self._run_id, object_id=object_id)
        response = self._call_once("pull-object", request, message_pb2.PullObjectResponse)
        if not response.object_found:
            raise Withdrawn
        if not response.object_available:
            raise Unreachable("the object has yet to be uploaded")
        return response.object_content

    def send(self, answer: Message) -> None:
        tree, objects = internals.deflate(answer)
        request = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[internals.without_content(answer)], message_object_trees=[tree]
        )
        accepted = self._call("push-messages", request, fleet_pb2.PushMessagesResponse)
        for object_id in accepted.objects_to_push:
            if object_id not in objects:
                raise Declined("the server asked for an object that the reply does not have")
            push = message_pb2.PushObjectRequest(
                node=self._node,
                run_id=self._run_id,
                session_id=accepted.session_id,
                object_id=object_id,
                object_content=objects[object_id].deflate(),
            )
            # `stored` is false too if a first try got through unanswered. The server sees what is missing.
            self._call("push-object", push, message_pb2.PushObjectResponse)
