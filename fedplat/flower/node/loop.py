"""A long-lived node on Flower's Fleet API. It opens no port, and never asks for the server's code."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from flwr.app import Message
from google.protobuf.message import Message as Proto

from fedplat.clients.pacing import Withdrawn
from fedplat.core.errors import MessageError
from fedplat.deployment.keys import Credentials
from fedplat.flower import internals
from fedplat.flower.internals import fleet_pb2, message_pb2
from fedplat.flower.node.handler import Handler
from fedplat.flower.node.http import Connection, Declined, Forgotten, Unreachable
from fedplat.flower.node.poller import Arrival, BackOff, Poller
from fedplat.flower.protocol import messages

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
            arrival = poller.take()
            transfer = Transfer(connection, arrival, confirms=not poller.attentive)
            try:
                transfer.send(site.answer(transfer.fetch(), arrival.at_s, arrival.withdrawn))
            except (Withdrawn, Forgotten):
                if arrival.envelope.metadata.message_type == messages.TRAIN:
                    events.info("Abandoned a task that the server no longer wants.")
            except (Declined, MessageError) as error:
                events.warning("Abandoned a task: %s.", error)
                # The server sends again what it still wants, and this must not become a tight loop.
                arrival.withdrawn.wait(1.0)
            finally:
                poller.release(arrival)
    if isinstance(site.ending, Exception):
        raise site.ending


class Transfer:
    """Fetches one message and sends its answer, an object at a time, for as long as it is wanted."""

    def __init__(self, connection: Connection, arrival: Arrival, confirms: bool) -> None:
        self._connection, self._arrival, self._confirms = connection, arrival, confirms
        self._node, self._run_id = arrival.node, arrival.envelope.metadata.run_id

    def _call(self, route: str, request: Proto, kind: type[R], is_done: Callable[[R], bool] = lambda _: True) -> R:
        back_off, withdrawn = BackOff(), self._arrival.withdrawn
        while not withdrawn.is_set():
            with suppress(Unreachable):
                if is_done(response := self._connection.upload(route, request, kind, withdrawn)):
                    return response
            back_off.pause(withdrawn)
        raise Withdrawn

    def fetch(self) -> Message:
        arrival = self._arrival
        contents = {name: self._pull(name) for name in internals.object_ids(arrival.tree)}
        if self._confirms:
            request = message_pb2.ConfirmMessageReceivedRequest(
                node=self._node, run_id=self._run_id, message_object_id=arrival.id
            )
            self._call("confirm-message-received", request, message_pb2.ConfirmMessageReceivedResponse)
        message = internals.inflate(arrival.tree.object_id, contents, _MOST_BYTES)
        internals.stamp(message, arrival.id)
        return message

    def _pull(self, object_id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=self._node, run_id=self._run_id, object_id=object_id)
        response = self._call(
            "pull-object", request, message_pb2.PullObjectResponse, lambda r: r.object_available or not r.object_found
        )
        if not response.object_found:
            raise Withdrawn
        return response.object_content

    def send(self, answer: Message) -> None:
        tree, objects = internals.deflate(answer)
        request = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[internals.envelope(answer)], message_object_trees=[tree]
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
