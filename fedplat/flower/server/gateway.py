"""The only way into the SuperLink: an ASGI app that passes on Fleet requests from known nodes, and nothing else.

It also holds a node's poll open until there is something to say. So a task leaves at once, idle nodes cost next to
nothing, and a node that dies or falls silent is noticed in seconds.
"""

from __future__ import annotations

import asyncio
import base64
import datetime
import functools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from fedplat.deployment.keys import Keys, fingerprint
from fedplat.flower import internals
from fedplat.flower.internals import fleet_pb2, message_pb2
from fedplat.flower.protocol.messages import HOLDING_HEADER, WITHDRAWN_HEADER
from fedplat.flower.server.pending import PendingMessages, Refusal

events = logging.getLogger("fedplat.events")

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Scope]]
Send = Callable[[Scope], Awaitable[None]]

_SMALL_BYTES = 2**16
#: Each Fleet route, and the largest request that it takes.
ROUTES = {
    **dict.fromkeys(("register-node", "activate-node", "deactivate-node", "unregister-node"), _SMALL_BYTES),
    **dict.fromkeys(("send-node-heartbeat", "pull-messages", "pull-object", "confirm-message-received"), _SMALL_BYTES),
    **dict.fromkeys(("get-run", "get-fab"), _SMALL_BYTES),
    "push-messages": 2**20,
    "push-object": internals.CHUNK_BYTES + _SMALL_BYTES,
}
_HOLD_S = 2.0
#: How long a node whose connection closed has to come back, before it counts as gone.
_GRACE_S = 2.0
_SIGNATURE_LIFE_S = 300
_REPEAT_S = 60


class _Disconnected(Exception):
    pass


@functools.lru_cache(maxsize=4096)
def _signed_at(key: bytes, timestamp: str, signature: str) -> float | None:
    """When a genuine signature was made. A node reuses one for a while, so the check is remembered."""
    with suppress(ValueError, TypeError, OverflowError, UnsupportedAlgorithm):
        public_key = internals.bytes_to_public_key(key)
        if internals.verify_signature(public_key, timestamp.encode("ascii"), base64.b64decode(signature)):
            return datetime.datetime.fromisoformat(timestamp).timestamp()
    return None


class Gateway:
    def __init__(self, pending: PendingMessages, keys: Keys | None, silence_s: float) -> None:
        self._pending, self._core, self._keys, self._silence_s = pending, pending.core, keys, silence_s
        self._wakers: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = False
        self._said: dict[str, float] = {}
        pending.wake = self._wake

    def close(self) -> None:
        """Let go of every held poll."""
        self._closing = True
        for node in list(self._wakers):
            self._wake(node)

    def _wake(self, node: int) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: self._wakers[node].set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await self._serve(scope, receive, send)
        except Refusal as refusal:
            headers = {"content-type": "application/json", "connection": "close"}
            await _answer(send, json.dumps({"refusal": str(refusal)}).encode(), headers, refusal.status)
        except _Disconnected:
            pass

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"].removeprefix(internals.FLEET_PREFIX)
        if scope["method"] != "POST" or route not in ROUTES or scope["path"] != internals.FLEET_PREFIX + route:
            raise Refusal(HTTPStatus.NOT_FOUND, "only Flower's Fleet API is served here")
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        node = self._identify(headers, (scope.get("client") or ["an unknown address"])[0])
        if node is None and route not in ("register-node", "activate-node"):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "this node has not joined")
        body = await self._read(receive, ROUTES[route], node)
        if node is not None and route == "pull-messages":
            await self._poll(node, headers.get(HOLDING_HEADER), receive, send)
        elif node is not None and route in ("pull-object", "push-messages", "push-object"):
            await _answer(send, self._transfer(node, route, body).SerializeToString())
        else:
            if route == "get-fab":
                self._say("A stock SuperNode asked for an app. It needs Flower's own SuperLink and `flwr run`.")
            if (
                route == "activate-node"
                and node is not None
                and node in self._pending.owners
                and node in self._core.online()
            ):
                self._say(
                    f"A second node has the key of client {self._pending.owners[node]}. It waits for the first to go."
                )
            await self._forward(scope, body, send)
            self._pending.news.set()

    def _transfer(self, node: int, route: str, body: bytes) -> Proto:
        try:
            if route == "pull-object":
                pull = message_pb2.PullObjectRequest.FromString(body)
                pull.run_id = self._core.run.run_id
                return self._core.pull_object(pull)
            if route == "push-object":
                return self._pending.take_object(node, message_pb2.PushObjectRequest.FromString(body))
            return self._pending.take_reply(node, fleet_pb2.PushMessagesRequest.FromString(body))
        except DecodeError:
            raise Refusal(HTTPStatus.BAD_REQUEST, "the request is not valid protobuf") from None

    def _identify(self, headers: dict[str, str], peer: str) -> int | None:
        """The node behind a request, before any of its body is read. None if it has yet to register."""
        key, signed_at = b"", None
        names = (
            internals.FLEET_HTTP_PUBLIC_KEY_HEADER,
            internals.TIMESTAMP_HEADER,
            internals.FLEET_HTTP_SIGNATURE_HEADER,
        )
        encoded, timestamp, signature = (headers.get(name.lower(), "")[:1000] for name in names)
        with suppress(ValueError):
            key = base64.b64decode(encoded, validate=True)
            signed_at = _signed_at(key, timestamp, signature)
        if signed_at is None or abs(time.time() - signed_at) > _SIGNATURE_LIFE_S:
            raise Refusal(HTTPStatus.UNAUTHORIZED, "the request has no valid signature")
        if self._keys is None:
            return self._core.node_of(key)
        if (client := self._keys.client_of(key)) is None:
            raise self._refuse_key(self._keys, key, peer)
        node = self._core.register(key)
        self._pending.owners[node] = client
        return node

    def _refuse_key(self, keys: Keys, key: bytes, peer: str) -> Refusal:
        if (node := self._core.node_of(key)) is not None:
            self._core.keep_online(node, 0)
            self._pending.news.set()
        if (client := keys.revoked_client_of(key)) is not None:
            self._say(f"Refused client {client} at {peer}: its key is revoked.")
            return Refusal(HTTPStatus.FORBIDDEN, "its key is revoked")
        self._say(f"Refused a node at {peer}: its key {fingerprint(key)} is unknown.", f"unknown at {peer}")
        return Refusal(HTTPStatus.FORBIDDEN, "its key is unknown")

    def _say(self, text: str, topic: str | None = None) -> None:
        """Log what a stranger can cause, at most once a minute."""
        now = time.monotonic()
        self._said = {said: at for said, at in self._said.items() if at > now - _REPEAT_S}
        if (topic or text) not in self._said and len(self._said) < 100:
            self._said[topic or text] = now
            events.warning("%s", text)

    async def _read(self, receive: Receive, most: int, node: int | None) -> bytes:
        parts, size, heard_s = [], 0, time.monotonic()
        while True:
            event = await receive()
            if event["type"] != "http.request":
                raise _Disconnected
            parts.append(event.get("body", b""))
            if node is not None and time.monotonic() > heard_s + self._silence_s / 4:
                # An upload can fill a slow link, so that the node's polls queue up behind it.
                self._core.keep_online(node, self._silence_s)
                heard_s = time.monotonic()
            if (size := size + len(parts[-1])) > most:
                reason = f"it has a piece of more than {most:,} bytes"
                if node is not None:
                    self._pending.refuse_upload(node, reason)
                raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
            if not event.get("more_body"):
                return b"".join(parts)

    async def _poll(self, node: int, holding: str | None, receive: Receive, send: Send) -> None:
        held = None if holding is None else set(holding.split())
        waker, until_s = self._wakers[node], time.monotonic() + min(_HOLD_S, self._silence_s / 4)
        self._core.keep_online(node, self._silence_s)
        closed = asyncio.ensure_future(receive())
        closed.add_done_callback(lambda done: None if done.cancelled() else waker.set())
        try:
            while True:
                waker.clear()
                if closed.done():
                    self._core.keep_online(node, min(_GRACE_S, self._silence_s))
                    raise _Disconnected
                waiting, withdrawn = self._pending.review(node, held)
                if waiting or withdrawn or self._closing or time.monotonic() >= until_s:
                    break
                with suppress(TimeoutError):
                    await asyncio.wait_for(waker.wait(), until_s - time.monotonic())
        finally:
            closed.cancel()
        response = self._pending.hand_over(node).SerializeToString() if waiting else b""
        await _answer(send, response, {WITHDRAWN_HEADER: " ".join(withdrawn)})

    async def _forward(self, scope: Scope, body: bytes, send: Send) -> None:
        unread = [body]

        async def replay() -> Scope:
            if not unread:
                await asyncio.Future()
            return {"type": "http.request", "body": unread.pop()}

        await self._core.app(scope, replay, send)


async def _answer(send: Send, body: bytes, headers: dict[str, str] | None = None, status: int = HTTPStatus.OK) -> None:
    headers = {"content-type": internals.PROTOBUF_MEDIA_TYPE, "content-length": str(len(body)), **(headers or {})}
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": int(status), "headers": encoded})
    await send({"type": "http.response.body", "body": body})
