"""Every use of Flower beyond its public API. tests/contracts/test_flower.py pins the behaviour that is relied on."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, cast

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import (
    FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE,
    HEARTBEAT_MIN_INTERVAL,
    HEARTBEAT_PATIENCE,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    SUPERLINK_NODE_ID,
    TIMESTAMP_HEADER,
    ErrorCode,
    Status,
)
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    NOOP_FEDERATION_ID,
    TaskType,
)
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, sign_message, verify_signature
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedplat.core.errors import MessageError

if TYPE_CHECKING:
    from flwr.server.superlink.linkstate.in_memory_linkstate import InMemoryLinkState

__all__ = [
    "HEARTBEAT_MIN_INTERVAL",
    "PROTOBUF_MEDIA_TYPE",
    "SUPERLINK_NODE_ID",
    "ErrorCode",
    "ObjectTree",
    "Run",
    "bytes_to_public_key",
    "fleet_pb2",
    "heartbeat_pb2",
    "message_pb2",
    "node_pb2",
    "sign_message",
    "verify_signature",
]

#: The most bytes of an array that one object holds.
CHUNK_BYTES: int = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
FLEET_PREFIX = "/v1/fleet/"
#: The headers of a node's request that hold its public key, its signature, and the time that it signed.
SIGNATURE_HEADERS = (FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER, TIMESTAMP_HEADER)


def speak_as_server(run_id: int) -> None:
    """Let `Message(...)` be built in this process. Flower takes the sender from a global."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, SUPERLINK_NODE_ID, 1


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


@contextmanager
def before_waiting_for_nodes(check: Callable[[int], None]) -> Iterator[None]:
    """Have a strategy of Flower's older API first say how many nodes it is about to wait for."""
    from flwr.server import SimpleClientManager

    wait_for = SimpleClientManager.wait_for

    def checked(manager: SimpleClientManager, num_clients: int, timeout: int = 86400) -> bool:
        check(num_clients)
        return wait_for(manager, num_clients, timeout)

    SimpleClientManager.wait_for = checked  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        SimpleClientManager.wait_for = wait_for  # type: ignore[method-assign]


def without_content(message: Message) -> message_pb2.Message:
    """A message without its content, which travels as objects."""
    return message_to_proto(remove_content_from_message(message))


def deflate(message: Message) -> tuple[ObjectTree, dict[str, objects.InflatableObject]]:
    """Give a message its id, which is its hash, and list its objects with the children first."""
    with objects.no_object_id_recompute():
        set_message_id(message, message.object_id)
        return objects.get_object_tree(message), objects.get_all_nested_objects(message)


def object_ids(tree: ObjectTree) -> list[str]:
    """The objects of a tree, with the children first."""
    return list(dict.fromkeys(node.object_id for node in objects.iterate_object_tree(tree)))


def inflate(root: str, contents: dict[str, bytes], most_bytes: int) -> Message:
    """The message that some objects make. It empties `contents`, so that a large array is not held twice over."""
    try:
        if (size := sum(_array_bytes(content, contents) for content in contents.values())) > most_bytes:
            raise MessageError(f"its arrays would unpack to {size:,} bytes, and {most_bytes:,} are allowed")
        message = inflate_object_from_contents(root, contents)
    except MessageError:
        raise
    except Exception as error:
        raise MessageError(f"Flower cannot read it ({type(error).__name__})") from error
    if not isinstance(message, Message):
        raise MessageError("it is not a Flower message")
    return message


def _array_bytes(content: bytes, contents: Mapping[str, bytes]) -> int:
    """An array may name one chunk many times, so a small message could unpack to any size."""
    kind, children, length = objects.get_object_head_values_from_object_content(content)
    if kind != "Array":
        return 0
    return sum(len(contents[children[place]]) for place in json.loads(content[-length:])["arraychunk_ids"])


class SuperLinkCore:
    """Flower's SuperLink as an ASGI app with its state in memory, and one run under way.

    The four routes that every message takes can also be called directly. Their handlers are the same, and the app's
    middleware, which takes several times as long as they do, is skipped.
    """

    def __init__(self, keyed: bool) -> None:
        from flwr.superlink.main import create_app
        from flwr.superlink.servicer.fleet import fleet_handlers

        self._handlers = fleet_handlers
        database = os.environ.pop("FLWR_DATABASE", None)
        try:
            self.app = create_app()
        finally:
            if database is not None:
                os.environ["FLWR_DATABASE"] = database
        self.app.state.enable_supernode_auth = keyed
        self._state = cast("InMemoryLinkState", self.app.state.linkstate_factory.state())
        self._store: Any = self._state.object_store
        self._make_preregistering_atomic()
        run_id = self._state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self.run = self._state.get_run_info(run_ids=[run_id])[0]
        # A claimed task would need heartbeats, and the run would fail if this process paused for a minute.
        self._state.task_store[cast(int, self.run.primary_task_id)].status.status = Status.RUNNING

    def _make_preregistering_atomic(self) -> None:
        """Flower locks each object of a tree in turn, so one that messages share could be deleted half-way."""
        preregister = self._store.preregister

        def atomically(run_id: int, tree: ObjectTree) -> Any:
            with self._store.lock_store:
                return preregister(run_id, tree)

        self._store.preregister = atomically

    def pull_messages(self, request: fleet_pb2.PullMessagesRequest) -> fleet_pb2.PullMessagesResponse:
        return self._handlers.pull_messages(request, self._state, self._store)

    def pull_object(self, request: message_pb2.PullObjectRequest) -> message_pb2.PullObjectResponse:
        request.run_id = self.run.run_id
        return self._handlers.pull_object(request, self._state)

    def push_messages(self, request: fleet_pb2.PushMessagesRequest) -> fleet_pb2.PushMessagesResponse:
        response = self._handlers.push_messages(request, self._state)
        self._keep_open(response.session_id)
        return response

    def push_object(self, request: message_pb2.PushObjectRequest) -> message_pb2.PushObjectResponse:
        request.run_id = self.run.run_id
        with self._state._lock_object_push_sessions:
            response = self._handlers.push_object(request, self._state)
            self._keep_open(request.session_id)
        return response

    def _keep_open(self, session_id: str) -> None:
        """Flower drops an upload if a piece takes over 180 s. Ours last until `forget`, which a task's limit brings."""
        if session := self._state._object_push_sessions.get(session_id):
            session.expires_at = datetime.max.replace(tzinfo=UTC)

    def node_of(self, public_key: bytes) -> int | None:
        return self._state.get_node_id_by_public_key(public_key)

    def register(self, public_key: bytes) -> int:
        return self.node_of(public_key) or self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0)

    def online(self) -> set[int]:
        return self._state.get_nodes(self.run.run_id)

    def keep_online(self, node: int, seconds: float) -> None:
        """Count the node as online for this long from now, and no longer."""
        self._state.acknowledge_node_heartbeat(node, seconds / HEARTBEAT_PATIENCE)

    def store_objects(self, message: Message) -> Message:
        """Store a message's content. Returns the rest of it, for `dispatch`."""
        message.metadata.__dict__.update(_message_id="", _run_id=self.run.run_id)
        tree, nested = deflate(message)
        for object_id in self._store.preregister(self.run.run_id, tree):
            self._store.put(object_id, nested[object_id].deflate())
        return remove_content_from_message(message)

    def dispatch(self, message: Message) -> None:
        self._state.store_message_ins(message)

    def has_reply(self, message_id: str) -> bool:
        return message_id in self._state.message_ins_id_to_message_res_id

    def content(self, object_id: str) -> bytes:
        """An object's bytes; empty if it has not come."""
        return cast(bytes, self._store.get(object_id) or b"")

    def forget(self, message_id: str, reply_objects: Iterable[str], sessions: Iterable[str]) -> None:
        """Delete a message, its reply and the uploads behind that. `reply_objects` has the parents first."""
        self._state.delete_messages({message_id})
        for session in sessions:
            self._state._cleanup_push_session(session, cleanup_messages=False)
        for object_id in (message_id, *reply_objects):
            self._store.delete(object_id)
