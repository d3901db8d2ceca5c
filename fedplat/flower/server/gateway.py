"""The only way into the SuperLink: a web app that passes on Fleet requests from known nodes, and nothing else.

It also holds a node's poll open until there is something to say. So a task leaves at once, idle nodes cost next to
nothing, and a node that dies or falls silent is noticed in seconds.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from http import HTTPStatus

import httpx
from google.protobuf.message import DecodeError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedplat.deployment.keys import Keys
from fedplat.flower.internals import CHUNK_BYTES, FLEET_PREFIX, PROTOBUF_MEDIA_TYPE, fleet_pb2, message_pb2
from fedplat.flower.protocol.messages import HOLDING_HEADER, WITHDRAWN_HEADER
from fedplat.flower.server.authentication import Authenticator, ThrottledLog
from fedplat.flower.server.pending import PendingMessages

_SMALL_BYTES = 2**16
#: Each Fleet route, and the largest request that it takes.
ROUTES = {
    **dict.fromkeys(("register-node", "activate-node", "deactivate-node", "unregister-node"), _SMALL_BYTES),
    **dict.fromkeys(("send-node-heartbeat", "pull-messages", "pull-object", "confirm-message-received"), _SMALL_BYTES),
    **dict.fromkeys(("get-run", "get-fab"), _SMALL_BYTES),
    "push-messages": 2**20,
    "push-object": CHUNK_BYTES + _SMALL_BYTES,
}
_LONGEST_POLL_S = 2.0
#: How long a node whose connection closed has to come back, before it counts as gone.
_GRACE_S = 2.0


class Gateway:
    def __init__(self, pending: PendingMessages, keys: Keys | None, silence_s: float) -> None:
        self._pending, self._core, self._silence_s = pending, pending.core, silence_s
        self._log = ThrottledLog()
        self._authenticator = Authenticator(pending, keys, self._log)
        self._flower = httpx.ASGITransport(pending.core.app)
        self._wakers: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = False
        pending.wake = self._wake
        self.app = Starlette(
            routes=[Route(FLEET_PREFIX + "{route}", self._serve, methods=["POST"])],
            exception_handlers={HTTPException: _refusal},
        )
        self.app.router.redirect_slashes = False

    def close(self) -> None:
        """Answer every open poll."""
        self._closing = True
        for node in list(self._wakers):
            self._wake(node)

    def _wake(self, node: int) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: self._wakers[node].set())

    async def _serve(self, request: Request) -> Response:
        route = request.path_params["route"]
        if route not in ROUTES:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        node = self._authenticator.node_of(request)
        if node is None and route not in ("register-node", "activate-node"):
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "this node has not joined")
        try:
            body = await self._read_body(request, ROUTES[route], node)
            if node is not None and route == "pull-messages":
                return await self._long_poll(request, node)
            if node is not None and route in ("pull-object", "push-messages", "push-object"):
                return Response(self._transfer(node, route, body), media_type=PROTOBUF_MEDIA_TYPE)
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        except DecodeError:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "the request is not valid protobuf") from None
        return await self._forward(request, node, route, body)

    async def _read_body(self, request: Request, most_bytes: int, node: int | None) -> bytes:
        parts, size = [], 0
        heard_s = time.monotonic()
        async for part in request.stream():
            if node is not None and time.monotonic() > heard_s + self._silence_s / 4:
                # An upload can fill a slow link, so that the node's polls queue up behind it.
                self._core.keep_online(node, self._silence_s)
                heard_s = time.monotonic()
            size += len(part)
            if size > most_bytes:
                reason = f"it has a piece of more than {most_bytes:,} bytes"
                if node is not None:
                    self._pending.refuse_upload(node, reason)
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
            parts.append(part)
        return b"".join(parts)

    async def _long_poll(self, request: Request, node: int) -> Response:
        self._loop = asyncio.get_running_loop()
        self._core.keep_online(node, self._silence_s)
        holding = set(request.headers[HOLDING_HEADER].split()) if HOLDING_HEADER in request.headers else None
        until_s = time.monotonic() + min(_LONGEST_POLL_S, self._silence_s / 4)
        waker = self._wakers[node]
        # The body has been read, so all that can still be received is the end of the connection.
        closed = asyncio.ensure_future(request.receive())
        closed.add_done_callback(lambda done: None if done.cancelled() else waker.set())
        try:
            while True:
                waker.clear()
                if closed.done():
                    self._core.keep_online(node, min(_GRACE_S, self._silence_s))
                    raise ClientDisconnect
                has_message, withdrawn = self._pending.reconcile(node, holding)
                if has_message or withdrawn or self._closing or time.monotonic() >= until_s:
                    break
                with suppress(TimeoutError):
                    async with asyncio.timeout(until_s - time.monotonic()):
                        await waker.wait()
        finally:
            closed.cancel()
        body = self._pending.pull_messages(node).SerializeToString() if has_message else b""
        return Response(body, headers={WITHDRAWN_HEADER: " ".join(withdrawn)}, media_type=PROTOBUF_MEDIA_TYPE)

    def _transfer(self, node: int, route: str, body: bytes) -> bytes:
        if route == "pull-object":
            return self._core.pull_object(message_pb2.PullObjectRequest.FromString(body)).SerializeToString()
        if route == "push-object":
            return self._pending.push_object(node, message_pb2.PushObjectRequest.FromString(body)).SerializeToString()
        return self._pending.push_reply(node, fleet_pb2.PushMessagesRequest.FromString(body)).SerializeToString()

    async def _forward(self, request: Request, node: int | None, route: str, body: bytes) -> Response:
        """Leave a request to Flower's own app."""
        owners = self._pending.owners
        if route == "get-fab":
            self._log.warn("A stock SuperNode asked for an app. It needs Flower's own SuperLink and `flwr run`.")
        if route == "activate-node" and node in owners and node in self._core.online():
            self._log.warn(f"A second node has the key of client {owners[node]}. It waits for the first to go.")
        url = f"http://localhost{FLEET_PREFIX}{route}"
        answer = await self._flower.handle_async_request(
            httpx.Request("POST", url, headers=request.headers.raw, content=body)
        )
        self._pending.changed.set()
        return Response(await answer.aread(), answer.status_code, answer.headers)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        error = HTTPException(HTTPStatus.NOT_FOUND, "only Flower's Fleet API is served here")
    return JSONResponse({"refusal": error.detail}, error.status_code, {"connection": "close"})
