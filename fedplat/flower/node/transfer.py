"""Fetches one message and sends its answer, a piece at a time, for as long as it is wanted.

Each request is tried until it gets through, so a transfer that is cut goes on from the piece that it had reached.
"""

from __future__ import annotations

import secrets
from typing import TypeVar

from flwr.app import Error, RecordDict
from google.protobuf.message import Message as Proto

from fedplat.core.errors import InputError, MessageError, Withdrawn
from fedplat.flower import internals
from fedplat.flower.internals import ErrorCode, fleet_pb2, message_pb2
from fedplat.flower.node.http import Connection, Declined, Gone, TimedOut, Unreachable, retrying
from fedplat.flower.node.poller import Incoming
from fedplat.flower.node.responder import Responder
from fedplat.flower.protocol import fleet, records
from fedplat.flower.protocol.content import Body, Content, Message, ProtocolError

R = TypeVar("R", bound=Proto)
#: How long a request may make no progress at first. No limit would suit every link, so each timeout doubles it.
_PATIENCE_S = 20.0


class Transfer:
    """With a server of fedplat's."""

    def __init__(self, connection: Connection, incoming: Incoming, site: Responder) -> None:
        self._connection, self._incoming, self._site = connection, incoming, site
        self._metadata, self._patience_s = incoming.message.metadata, _PATIENCE_S
        self._retry = retrying(incoming.withdrawn, Unreachable)

    def run(self) -> None:
        message = Message(self._metadata.message_type, Content(), self._metadata.group_id)
        try:
            message.content = self.fetch()
        except (MessageError, OSError) as error:
            cause = f"it could not be stored: {error.strerror}" if isinstance(error, OSError) else error
            refusal = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, f"it cannot take the message, since {cause}")
            self.send(self._site.decline(message, refusal))
        else:
            self.send(self._site.answer(message, self._incoming.at_s, self._incoming.withdrawn))

    def fetch(self) -> Content:
        arriving = fleet.from_proto(
            self._incoming.message, self._incoming.tree, self._site.most_bytes, self._site.spool
        )
        if (assembly := arriving.assembly) is not None:
            try:
                for piece_id in assembly.piece_ids:
                    assembly.add(piece_id, self._retry(self._pull, piece_id))
            except BaseException:
                assembly.discard()
                raise
        if not isinstance(content := arriving.whole(), Content):
            raise MessageError("it is an error, and not a request")
        return content

    def send(self, body: Body) -> None:
        metadata = message_pb2.Metadata(
            message_id=secrets.token_hex(8),
            src_node_id=self._incoming.node.node_id,
            dst_node_id=self._metadata.src_node_id,
            reply_to_message_id=self._incoming.id,
            message_type=self._metadata.message_type,
        )
        try:
            accepted = self._announce(*fleet.to_proto(body, metadata))
            for piece_id in accepted.objects_to_push:
                if isinstance(body, Error) or piece_id not in body.payload.places:
                    raise Declined("the server asked for an object that the reply does not have")
                self._push(accepted.session_id, piece_id, body.payload.piece(body.payload.places[piece_id]))
        except Gone:
            # It has just been withdrawn, or a first try got through unanswered.
            return

    def _call(self, route: str, request: Proto, kind: type[R]) -> R:
        return self._retry(lambda: self._call_once(route, request, kind))

    def _call_once(self, route: str, request: Proto, kind: type[R]) -> R:
        if self._incoming.withdrawn.is_set():
            raise Withdrawn
        try:
            return self._connection.call(route, request, kind, self._patience_s, self._incoming.node.node_id)
        except TimedOut:
            self._patience_s = min(2 * self._patience_s, 3600.0)
            raise

    def _pull(self, object_id: str) -> bytes:
        node, run_id = self._incoming.node, self._metadata.run_id
        request = message_pb2.PullObjectRequest(node=node, run_id=run_id, object_id=object_id)
        response = self._call_once("pull-object", request, message_pb2.PullObjectResponse)
        if not response.object_found:
            raise Withdrawn
        if not response.object_available:
            raise Unreachable("the object has yet to be uploaded")
        return response.object_content

    def _announce(self, reply: message_pb2.Message, tree: internals.ObjectTree) -> fleet_pb2.PushMessagesResponse:
        node = self._incoming.node
        request = fleet_pb2.PushMessagesRequest(node=node, messages_list=[reply], message_object_trees=[tree])
        return self._call("push-messages", request, fleet_pb2.PushMessagesResponse)

    def _push(self, session_id: str, object_id: str, content: bytes) -> None:
        request = message_pb2.PushObjectRequest(
            node=self._incoming.node,
            run_id=self._metadata.run_id,
            session_id=session_id,
            object_id=object_id,
            object_content=content,
        )
        # `stored` is false too if a first try got through unanswered. The server sees what is missing.
        self._call("push-object", request, message_pb2.PushObjectResponse)


class StockTransfer(Transfer):
    """With Flower's own SuperLink, where each record and chunk is an object, and a message is held in memory."""

    def run(self) -> None:
        incoming, site = self._incoming, self._site
        contents = {name: self._retry(self._pull, name) for name in internals.object_ids(incoming.tree)}
        request = message_pb2.ConfirmMessageReceivedRequest(
            node=incoming.node, run_id=self._metadata.run_id, message_object_id=incoming.id
        )
        self._call("confirm-message-received", request, message_pb2.ConfirmMessageReceivedResponse)
        theirs = internals.inflate(incoming.tree.object_id, contents, site.most_bytes)
        internals.set_message_id(theirs, incoming.id)
        body: Body | RecordDict
        try:
            message = Message(self._metadata.message_type, records.from_records(theirs.content))
        except ProtocolError as error:
            site.ending = InputError(f"{site.noun} {site.client} cannot work with this server: {error}.")
            body = records.apology(site.client)
        except MessageError as error:
            body = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error))
        else:
            theirs.content = RecordDict()
            body = site.answer(message, incoming.at_s, incoming.withdrawn)
        tree, objects = internals.deflate(reply := records.reply_to(theirs, body))
        accepted = self._announce(internals.without_content(reply), tree)
        for object_id in accepted.objects_to_push:
            if object_id not in objects:
                raise Declined("the server asked for an object that the reply does not have")
            self._push(accepted.session_id, object_id, objects[object_id].deflate())
