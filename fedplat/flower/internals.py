"""Every use of Flower beyond its public API. tests/contracts/test_flower.py pins the behaviour that is relied on."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, SUPERLINK_NODE_ID, TIMESTAMP_HEADER, ErrorCode
from flwr.common.serde import message_to_proto, recorddict_from_proto, recorddict_to_proto
from flwr.common.serde_utils import error_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2, node_pb2
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, sign_message, verify_signature
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedplat.core.errors import MessageError

__all__ = [
    "HEARTBEAT_MIN_INTERVAL",
    "PROTOBUF_MEDIA_TYPE",
    "SUPERLINK_NODE_ID",
    "ErrorCode",
    "ObjectTree",
    "Run",
    "bytes_to_public_key",
    "error_to_proto",
    "fleet_pb2",
    "heartbeat_pb2",
    "message_pb2",
    "node_pb2",
    "recorddict_from_proto",
    "recorddict_to_proto",
    "sign_message",
    "verify_signature",
]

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
