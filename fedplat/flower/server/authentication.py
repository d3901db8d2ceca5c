"""Finds out from a request's headers which node signed it, and refuses keys that are not allowed."""

from __future__ import annotations

import base64
import datetime
import functools
import logging
import time
from contextlib import suppress
from http import HTTPStatus

from cryptography.exceptions import UnsupportedAlgorithm
from starlette.exceptions import HTTPException
from starlette.requests import Request

from fedplat.deployment.keys import Keys, fingerprint
from fedplat.flower import internals
from fedplat.flower.server.pending import PendingMessages

events = logging.getLogger("fedplat.events")
_SIGNATURE_LIFE_S = 300


class ThrottledLog:
    """For warnings that a stranger can cause: each topic once a minute, and at most 100 in that time."""

    def __init__(self) -> None:
        self._logged_s: dict[str, float] = {}

    def warn(self, text: str, topic: str | None = None) -> None:
        now = time.monotonic()
        self._logged_s = {logged: at for logged, at in self._logged_s.items() if at > now - 60}
        if (topic or text) not in self._logged_s and len(self._logged_s) < 100:
            self._logged_s[topic or text] = now
            events.warning("%s", text)


@functools.lru_cache(maxsize=4096)
def _verified(encoded_key: str, signature: str, timestamp: str) -> tuple[bytes, float] | None:
    """The key and time of a genuine signature. A node reuses one for a while, so the check is remembered."""
    with suppress(ValueError, TypeError, OverflowError, UnsupportedAlgorithm):
        key = base64.b64decode(encoded_key, validate=True)
        public_key = internals.bytes_to_public_key(key)
        if internals.verify_signature(public_key, timestamp.encode("ascii"), base64.b64decode(signature)):
            return key, datetime.datetime.fromisoformat(timestamp).timestamp()
    return None


class Authenticator:
    def __init__(self, pending: PendingMessages, keys: Keys | None, log: ThrottledLog) -> None:
        self._pending, self._core, self._keys, self._log = pending, pending.core, keys, log

    def node_of(self, request: Request) -> int | None:
        """None if the node has yet to register. None of the request's body is read."""
        verified = _verified(*(request.headers.get(name, "")[:1000] for name in internals.SIGNATURE_HEADERS))
        if verified is None or abs(time.time() - verified[1]) > _SIGNATURE_LIFE_S:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "the request has no valid signature")
        key = verified[0]
        if self._keys is None:
            return self._core.node_of(key)
        if (client := self._keys.client_of(key)) is None:
            raise self._refuse(self._keys, key, request.client.host if request.client else "an unknown address")
        node = self._core.register(key)
        self._pending.owners[node] = client
        return node

    def _refuse(self, keys: Keys, key: bytes, peer: str) -> HTTPException:
        if (node := self._core.node_of(key)) is not None:
            self._core.keep_online(node, 0)
            self._pending.changed.set()
        if (client := keys.revoked_client_of(key)) is not None:
            self._log.warn(f"Refused client {client} at {peer}: its key is revoked.")
            return HTTPException(HTTPStatus.FORBIDDEN, "its key is revoked")
        self._log.warn(f"Refused a node at {peer}: its key {fingerprint(key)} is unknown.", f"unknown at {peer}")
        return HTTPException(HTTPStatus.FORBIDDEN, "its key is unknown")
