"""The messages that are out with a gateway's nodes, and how far each answer has come.

Each message gets one answer of bounded size, from the node that it went to. This is a run's `Link`. The gateway calls
the other methods from its own thread, for nodes.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from flwr.app import Error
from starlette.exceptions import HTTPException

from fedplat.core.errors import MessageError
from fedplat.flower.internals import SUPERLINK_NODE_ID, ErrorCode, fleet_pb2, message_pb2
from fedplat.flower.protocol import fleet
from fedplat.flower.protocol.content import REFUSED, Body
from fedplat.flower.protocol.fleet import Arriving
from fedplat.flower.server.link import Outgoing
from fedplat.flower.server.nodes import Node, Nodes

_LONGEST_WAIT_S = 0.2


@dataclass
class _Entry:
    sent: Outgoing
    is_delivered: bool = False
    #: An answer whose pieces are on their way.
    arriving: Arriving | None = None


class PendingMessages:
    def __init__(self, silence_s: float, spool: Path) -> None:
        self.silence_s, self.spool = silence_s, spool
        #: Set whenever an answer is whole, or a node has come, gone or has news.
        self.changed = threading.Event()
        self.connected = Nodes(silence_s, self.changed.set, self._fail_all)
        self._entries: dict[str, _Entry] = {}
        self._by_node: dict[int, dict[str, _Entry]] = {}
        self._answers: dict[str, Body] = {}
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._entries) + len(self._answers)

    def nodes(self) -> Mapping[int, int | None]:
        return self.connected.listed()

    def awaited(self, clients: int) -> int:
        return clients

    def send(self, messages: Sequence[Outgoing]) -> None:
        for sent in messages:
            # Hashing a large payload must not hold up the gateway.
            assert sent.message.content.payload.piece_ids is not None
            with self._lock:
                entry = self._entries[sent.id] = self._by_node.setdefault(sent.node, {})[sent.id] = _Entry(sent)
                if (node := self.connected.get(sent.node)) is None:
                    self._answer(entry, Error(ErrorCode.NODE_UNAVAILABLE))
                    continue
            node.wake()

    def withdraw(self, message_id: str) -> None:
        with self._lock:
            self._answers.pop(message_id, None)
            if entry := self._entries.get(message_id):
                self._forget(entry)
                if node := self.connected.get(entry.sent.node):
                    node.wake()

    def collect(self) -> list[tuple[str, Body]]:
        with self._lock:
            answers, self._answers = self._answers, {}
        return list(answers.items())

    def wait(self, most_s: float) -> None:
        self.changed.wait(min(max(most_s, 0.0), _LONGEST_WAIT_S))
        self.changed.clear()

    def reconcile(self, node: Node, holding: Collection[str]) -> tuple[bool, list[str]]:
        """Whether a message waits for a polling node, and which of those that it holds are no longer wanted.

        A message that the node should hold and does not is sent again.
        """
        with self._lock:
            for entry in [entry for entry in self._of(node) if entry.sent.id not in holding]:
                entry.is_delivered = False
                if entry.arriving:
                    self._answer(entry, Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "its upload broke off"))
            own = self._by_node.get(node.id, {})
            return any(not entry.is_delivered for entry in own.values()), [name for name in holding if name not in own]

    def pull_messages(self, node: Node) -> fleet_pb2.PullMessagesResponse:
        response = fleet_pb2.PullMessagesResponse()
        with self._lock:
            for entry in (entry for entry in self._of(node) if not entry.is_delivered):
                entry.is_delivered, message = True, entry.sent.message
                metadata = message_pb2.Metadata(
                    message_id=entry.sent.id,
                    src_node_id=SUPERLINK_NODE_ID,
                    dst_node_id=node.id,
                    group_id=message.job,
                    message_type=message.kind,
                )
                proto, tree = fleet.to_proto(message.content, metadata)
                response.messages_list.append(proto)
                response.message_object_trees.append(tree)
        return response

    def pull_object(self, node: Node, request: message_pb2.PullObjectRequest) -> message_pb2.PullObjectResponse:
        with self._lock:
            payloads = [entry.sent.message.content.payload for entry in self._of(node)]
        for payload in (payload for payload in payloads if request.object_id in payload.places):
            piece = payload.piece(payload.places[request.object_id])
            return message_pb2.PullObjectResponse(object_found=True, object_available=True, object_content=piece)
        return message_pb2.PullObjectResponse(object_found=False)

    def push_messages(self, node: Node, request: fleet_pb2.PushMessagesRequest) -> fleet_pb2.PushMessagesResponse:
        """Whatever the node wrote as the sender, this is its answer. One that is announced again goes on."""
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "a request holds one reply")
        (reply,), (tree,) = request.messages_list, request.message_object_trees
        with self._lock:
            entry = self._awaited(node, reply.metadata.reply_to_message_id)
            try:
                entry.arriving = entry.arriving or fleet.from_proto(reply, tree, entry.sent.most_bytes, self.spool)
            except (MessageError, OSError) as error:
                raise self._refuse(entry, error) from None
            missing = self._settle(entry)
        return fleet_pb2.PushMessagesResponse(objects_to_push=missing, session_id=entry.sent.id)

    def push_object(self, node: Node, request: message_pb2.PushObjectRequest) -> message_pb2.PushObjectResponse:
        with self._lock:
            entry = self._awaited(node, request.session_id)
            try:
                if not (entry.arriving and entry.arriving.assembly):
                    raise MessageError("a piece of it came before it was announced")
                entry.arriving.assembly.add(request.object_id, request.object_content)
                self._settle(entry)
            except (MessageError, OSError) as error:
                raise self._refuse(entry, error) from None
        return message_pb2.PushObjectResponse(stored=True)

    def refuse_upload(self, node: Node, reason: str) -> None:
        """The node sent a request too large to read, so its answer will never be whole."""
        with self._lock:
            for entry in [entry for entry in self._of(node) if entry.is_delivered][:1]:
                self._answer(entry, Error(REFUSED, reason))

    def _of(self, node: Node) -> list[_Entry]:
        return list(self._by_node.get(node.id, {}).values())

    def _awaited(self, node: Node, message_id: str) -> _Entry:
        if (entry := self._by_node.get(node.id, {}).get(message_id)) is None:
            raise HTTPException(HTTPStatus.GONE, "no reply to that message is awaited from this node")
        return entry

    def _settle(self, entry: _Entry) -> list[str]:
        """Gives the pieces that its answer still lacks."""
        assert entry.arriving is not None
        if not (missing := entry.arriving.assembly.missing if entry.arriving.assembly else []):
            body, entry.arriving = entry.arriving.whole(), None
            self._answer(entry, body)
        return missing

    def _refuse(self, entry: _Entry, error: MessageError | OSError) -> HTTPException:
        reason = f"the server could not store it: {error.strerror}" if isinstance(error, OSError) else str(error)
        self._answer(entry, Error(REFUSED, reason))
        return HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, reason)

    def _fail_all(self, node: Node) -> None:
        with self._lock:
            for entry in self._of(node):
                self._answer(entry, Error(ErrorCode.NODE_UNAVAILABLE))

    def _answer(self, entry: _Entry, body: Body) -> None:
        self._forget(entry)
        self._answers[entry.sent.id] = body
        self.changed.set()

    def _forget(self, entry: _Entry) -> None:
        sent = entry.sent
        del self._entries[sent.id], self._by_node[sent.node][sent.id]
        if not self._by_node[sent.node]:
            del self._by_node[sent.node]
        if entry.arriving and entry.arriving.assembly:
            entry.arriving.assembly.discard()
