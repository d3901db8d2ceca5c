"""A web app that serves Flower's Fleet API to known nodes, and nothing else.

It holds a node's poll open until there is something to say. So a task leaves at once, idle nodes cost next to nothing,
and a node that dies or falls silent is noticed in seconds.
"""

from __future__ import annotations

import asyncio
import base64
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus

from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedplat.flower.internals import FLEET_PREFIX, PROTOBUF_MEDIA_TYPE, fleet_pb2, message_pb2
from fedplat.flower.protocol import content, fleet
from fedplat.flower.protocol.payload import MOST_PIECE_BYTES
from fedplat.flower.server.authentication import Authenticator
from fedplat.flower.server.nodes import Node
from fedplat.flower.server.pending import PendingMessages

_SMALL_BYTES = 2**12
#: Each Fleet route that is served, and the largest request that it takes.
ROUTES = {
    **dict.fromkeys(
        ("register-node", "activate-node", "deactivate-node", "pull-messages", "pull-object"), _SMALL_BYTES
    ),
    "push-messages": fleet.ANNOUNCEMENT_BYTES,
    "push-object": MOST_PIECE_BYTES + _SMALL_BYTES,
}
_SWEEP_S = 0.2
#: With many nodes, polls are held so long that about this many end in a second.
_POLLS_PER_S, _SCATTER = 80, 0.4


class Gateway:
    def __init__(self, pending: PendingMessages, authenticator: Authenticator) -> None:
        self._pending, self._nodes, self._authenticator = pending, pending.connected, authenticator
        self._closing, self._random = False, random.Random()
        self.app = Starlette(
            routes=[Route(FLEET_PREFIX + "{route}", self._serve, methods=["POST"])],
            exception_handlers={HTTPException: _refusal},
            lifespan=self._sweeping,
        )
        self.app.router.redirect_slashes = False

    def close(self) -> None:
        """Answer every open poll."""
        self._closing = True
        for node in self._nodes.all():
            node.wake()

    @asynccontextmanager
    async def _sweeping(self, app: Starlette) -> AsyncIterator[None]:
        async def sweep() -> None:
            while True:
                await asyncio.sleep(_SWEEP_S)
                self._nodes.sweep(_SWEEP_S)
                for client in self._authenticator.shut_out():
                    if node := self._nodes.of(client):
                        self._nodes.remove(node)

        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    async def _serve(self, request: Request) -> Response:
        """None of a request's body is read until its key is known."""
        if (route := request.path_params["route"]) not in ROUTES:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        try:
            if route == "register-node":
                return await self._register(request)
            identity = self._authenticator.identity_of(request)
            if route == "activate-node":
                return self._activate(identity)
            node = self._nodes.of(identity)
            if node is None or request.headers.get(fleet.NODE_HEADER) != str(node.id):
                raise HTTPException(HTTPStatus.UNAUTHORIZED, "this node has not joined")
            body = await self._read_body(request, ROUTES[route], node)
            if route == "pull-messages":
                return await self._long_poll(request, node)
            return _answer(self._transfer(node, route, body))
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        except DecodeError:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "the request is not valid protobuf") from None

    async def _register(self, request: Request) -> Response:
        """A site enrols the key that it signs with, or a known client adds the next that it will use."""
        authenticator = self._authenticator
        if fleet.TOKEN_HEADER in request.headers:
            client, name, authority = authenticator.enrol(request)
            told = {fleet.NAME_HEADER: name, fleet.AUTHORITY_HEADER: base64.b64encode(authority.encode()).decode()}
            return _answer(fleet_pb2.RegisterNodeFleetResponse(node_id=client), told)
        identity = authenticator.identity_of(request)
        body = await self._read_body(request, _SMALL_BYTES, None)
        authenticator.renew(identity, fleet_pb2.RegisterNodeFleetRequest.FromString(body).public_key)
        return _answer(fleet_pb2.RegisterNodeFleetResponse())

    def _activate(self, identity: int | bytes) -> Response:
        if (node := self._nodes.activate(identity)) is None:
            if isinstance(identity, int):
                self._authenticator.warn(identity, "A second node has the key of {}. It waits for the first to go.")
            raise HTTPException(HTTPStatus.CONFLICT, "another node with this key is connected")
        return _answer(fleet_pb2.ActivateNodeResponse(node_id=node.id), self._next_hold(node))

    async def _read_body(self, request: Request, most_bytes: int, node: Node | None) -> bytes:
        parts, size = [], 0
        async for part in request.stream():
            # A transfer can fill a slow link, so that the node's polls queue up behind it.
            if node is not None:
                node.hear(max(node.due_s - time.monotonic(), 0.0))
            size += len(part)
            if size > most_bytes:
                reason = f"it has a piece of more than {most_bytes:,} bytes"
                if node is not None:
                    self._pending.refuse_upload(node, reason)
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
            parts.append(part)
        return b"".join(parts)

    def _hold_s(self, node: Node, is_working: bool) -> float:
        shortest_s = min(fleet.HOLD_S, node.silence_s / 4)
        return shortest_s if is_working else min(max(shortest_s, len(self._nodes) / _POLLS_PER_S), fleet.LONGEST_HOLD_S)

    def _next_hold(self, node: Node) -> dict[str, str]:
        return {fleet.HOLD_HEADER: f"{self._hold_s(node, False):.3g}"}

    async def _long_poll(self, request: Request, node: Node) -> Response:
        holding = request.headers.get(fleet.HOLDING_HEADER, "").split()
        if (news := request.headers.get(fleet.NEWS_HEADER, "")[:64]) != node.news:
            node.news = news
            self._pending.changed.set()
        asked_s = fleet.HOLD_S
        with suppress(KeyError, ValueError):
            asked_s = max(0.0, float(request.headers[fleet.HOLD_HEADER]))
        hold_s = min(asked_s, self._hold_s(node, is_working=bool(holding) and asked_s <= fleet.HOLD_S))
        # Nodes that were woken together would otherwise keep polling together.
        hold_s *= 1 - _SCATTER * self._random.random() * (hold_s > fleet.HOLD_S)
        node.hear(hold_s)
        until_s, waker = time.monotonic() + hold_s, asyncio.Event()
        wake = node.wake = partial(_set_soon, asyncio.get_running_loop(), waker)
        # The body has been read, so all that can still be received is the end of the connection.
        closed = asyncio.ensure_future(request.receive())
        closed.add_done_callback(lambda done: None if done.cancelled() else waker.set())
        try:
            while True:
                waker.clear()
                # A poll that the node gave up on may reach us after its next.
                if node.wake is not wake:
                    raise ClientDisconnect
                if closed.done():
                    node.cut_s = time.monotonic()
                    raise ClientDisconnect
                has_message, withdrawn = self._pending.reconcile(node, holding)
                has_ended = self._closing or self._nodes.get(node.id) is None or time.monotonic() >= until_s
                if has_message or withdrawn or has_ended:
                    break
                with suppress(TimeoutError):
                    async with asyncio.timeout(until_s - time.monotonic()):
                        await waker.wait()
        finally:
            closed.cancel()
        if has_message:
            # Its key may have been revoked or replaced while the poll was open.
            self._authenticator.check_again(request)
        node.hear()
        told = {fleet.WITHDRAWN_HEADER: " ".join(withdrawn)} | self._next_hold(node)
        return _answer(self._pending.pull_messages(node), told)

    def _transfer(self, node: Node, route: str, body: bytes) -> Proto:
        if route == "deactivate-node":
            self._nodes.remove(node)
            return fleet_pb2.DeactivateNodeResponse()
        if route == "pull-object":
            return self._pending.pull_object(node, message_pb2.PullObjectRequest.FromString(body))
        if route == "push-object":
            return self._pending.push_object(node, message_pb2.PushObjectRequest.FromString(body))
        return self._pending.push_messages(node, fleet_pb2.PushMessagesRequest.FromString(body))


def _set_soon(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(event.set)


def _answer(response: Proto, headers: dict[str, str] | None = None) -> Response:
    headers = {fleet.PROTOCOL_HEADER: str(content.PROTOCOL), **(headers or {})}
    return Response(response.SerializeToString(), headers=headers, media_type=PROTOBUF_MEDIA_TYPE)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        error = HTTPException(HTTPStatus.NOT_FOUND, "only Flower's Fleet API is served here")
    headers = {"connection": "close", fleet.PROTOCOL_HEADER: str(content.PROTOCOL)}
    return JSONResponse({"refusal": error.detail}, error.status_code, headers)
