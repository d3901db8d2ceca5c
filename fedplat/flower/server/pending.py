"""The messages that are out with nodes, and how far each answer has come.

Flower's SuperLink lets any node answer for another, send tasks of its own, and upload without limit, and it keeps
what is never collected. Here each message gets one reply of bounded size, from the node that it went to.
The grid calls `send`, `collect` and `withdraw`. The gateway calls the rest from its own thread, for nodes.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from flwr.app import Error, Message, RecordDict
from starlette.exceptions import HTTPException

from fedplat.core.errors import MessageError
from fedplat.flower import internals
from fedplat.flower.internals import ErrorCode, SuperLinkCore, fleet_pb2, message_pb2, node_pb2
from fedplat.flower.protocol.messages import HEADER_BYTES, REFUSED

events = logging.getLogger("fedplat.events")
#: The objects in a message beside the chunks of its array.
_SPARE_OBJECTS = 16


@dataclass
class _Entry:
    message: Message
    #: The reply's objects, with the children first; empty until the node announces it.
    objects: list[str] = field(default_factory=list)
    #: Flower's sessions for pushing them.
    uploads: list[str] = field(default_factory=list)
    uploaded: dict[str, int] = field(default_factory=dict)
    error: Error | None = None

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id


class PendingMessages:
    def __init__(self, core: SuperLinkCore) -> None:
        self.core = core
        #: The largest payload that a reply may have.
        self.payload_bytes = 0
        #: Set whenever a reply may be whole, or a node has come or gone.
        self.changed = threading.Event()
        #: Called, from any thread, with a node whose poll should be answered.
        self.wake: Callable[[int], None] = lambda node: None
        #: The client that a node's key was issued to.
        self.owners: dict[int, int] = {}
        #: What to call a node in messages.
        self.names: dict[int, str] = {}
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()

    @property
    def _most_bytes(self) -> int:
        return self.payload_bytes + 2 * HEADER_BYTES

    def send(self, message: Message) -> str:
        bare = self.core.store_objects(message)
        with self._lock:
            self._entries[bare.metadata.message_id] = _Entry(bare)
            self.core.dispatch(bare)
        self.wake(bare.metadata.dst_node_id)
        return bare.metadata.message_id

    def withdraw(self, message_id: str) -> None:
        with self._lock:
            if message_id in self._entries:
                self.wake(self._forget(message_id).node)

    def _forget(self, message_id: str) -> _Entry:
        entry = self._entries.pop(message_id)
        self.core.forget(message_id, reversed(entry.objects), entry.uploads)
        return entry

    def collect(self, message_ids: Iterable[str]) -> list[Message]:
        """The answers that are whole, and an error for each that will never be."""
        online, answers = self.core.online(), []
        for message_id in message_ids:
            with self._lock:
                entry = self._entries.get(message_id)
                if entry is None:
                    continue
                whole = not entry.error and self._is_whole(entry)
                if not (whole or entry.error or entry.node not in online):
                    continue
                contents = {name: self.core.content(name) for name in entry.objects} if whole else {}
                self._forget(message_id)
            # Whatever the node wrote as sender and subject, this is the answer to this message.
            answers.append(Message(self._read(entry, contents), reply_to=entry.message))
        return answers

    def _read(self, entry: _Entry, contents: dict[str, bytes]) -> Error | RecordDict:
        if not contents:
            return entry.error or Error(ErrorCode.NODE_UNAVAILABLE)
        try:
            reply = internals.inflate(entry.objects[-1], contents, self._most_bytes)
        except MessageError as error:
            return Error(REFUSED, str(error))
        return reply.error if reply.has_error() else reply.content

    def _is_whole(self, entry: _Entry) -> bool:
        return bool(entry.objects) and all(map(self.core.content, reversed(entry.objects)))

    def reconcile(self, node: int, holding: Collection[str] | None) -> tuple[bool, list[str]]:
        """Whether a message waits for a polling node, and which of those that it holds are no longer wanted.

        A message that the node should hold and does not is sent again. A stock node does not say what it holds.
        """
        with self._lock:
            own = {name: entry for name, entry in self._entries.items() if entry.node == node}
            for name, entry in own.items():
                if holding is None or name in holding or entry.error:
                    continue
                if not entry.objects:
                    entry.message.metadata.delivered_at = ""
                elif not self._is_whole(entry):
                    self._fail(entry, Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, "its upload broke off"))
            waiting = any(not entry.message.metadata.delivered_at for entry in own.values())
            return waiting, [name for name in holding or () if name not in own]

    def pull_messages(self, node: int) -> fleet_pb2.PullMessagesResponse:
        with self._lock:
            return self.core.pull_messages(fleet_pb2.PullMessagesRequest(node=node_pb2.Node(node_id=node)))

    def push_reply(self, node: int, request: fleet_pb2.PushMessagesRequest) -> fleet_pb2.PushMessagesResponse:
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "a request holds one reply")
        metadata, objects = request.messages_list[0].metadata, internals.object_ids(request.message_object_trees[0])
        with self._lock:
            entry = self._entries.get(metadata.reply_to_message_id)
            if entry is None or entry.node != node or entry.error:
                raise HTTPException(HTTPStatus.GONE, "no reply to that message is awaited from this node")
            if entry.objects and entry.objects != objects:
                events.warning("A second reply from %s to one task was ignored.", self.names.get(node, "a node"))
                raise HTTPException(HTTPStatus.CONFLICT, "that message has been answered")
            if metadata.src_node_id != node or metadata.message_id != objects[-1]:
                raise self._refuse(entry, "it names another sender or subject than its own")
            if len(objects) > self._most_bytes // internals.CHUNK_BYTES + _SPARE_OBJECTS:
                raise self._refuse(entry, f"it comes in {len(objects):,} pieces, more than this model needs")
            entry.objects = objects
            # Flower has checks of its own. It raises on some, and drops the reply without a word on others.
            with suppress(Exception):
                response = self.core.push_messages(request)
                entry.uploads.append(response.session_id)
                if self.core.has_reply(metadata.reply_to_message_id):
                    self.changed.set()
                    return response
            raise self._refuse(entry, "Flower finds its metadata invalid")

    def push_object(self, node: int, request: message_pb2.PushObjectRequest) -> message_pb2.PushObjectResponse:
        name = request.object_id
        with self._lock:
            awaiting = (e for e in self._entries.values() if e.node == node and not e.error and name in e.objects)
            if (entry := next(awaiting, None)) is None:
                raise HTTPException(HTTPStatus.GONE, "that object is not awaited from this node")
            entry.uploaded[name] = max(len(request.object_content), entry.uploaded.get(name, 0))
            if sum(entry.uploaded.values()) > self._most_bytes:
                raise self._refuse(entry, f"it is larger than the {self._most_bytes:,} bytes that this model needs")
            response = self.core.push_object(request)
            if self._is_whole(entry):
                self.changed.set()
            return response

    def refuse_upload(self, node: int, reason: str) -> None:
        """The node sent a request too large to read, so its reply will never be whole."""
        with self._lock:
            for entry in self._entries.values():
                if entry.node == node and entry.message.metadata.delivered_at and not self._is_whole(entry):
                    self._refuse(entry, reason)

    def _refuse(self, entry: _Entry, reason: str) -> HTTPException:
        self._fail(entry, Error(REFUSED, reason))
        return HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, reason)

    def _fail(self, entry: _Entry, error: Error) -> None:
        entry.error = error
        self.changed.set()
