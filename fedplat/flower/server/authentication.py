"""Finds out from a request's headers which node signed it, and refuses keys that are not allowed."""

from __future__ import annotations

import base64
import datetime
import functools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from cryptography.exceptions import UnsupportedAlgorithm
from starlette.exceptions import HTTPException
from starlette.requests import Request

from fedplat.core.errors import InputError
from fedplat.deployment.allowed_keys import AllowedKeys
from fedplat.deployment.certificates import fingerprint
from fedplat.deployment.invitations import redeem
from fedplat.deployment.keys import Keys
from fedplat.flower import internals
from fedplat.flower.protocol import content, fleet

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


@functools.lru_cache(maxsize=2**14)
def _verified(encoded_key: str, signature: str, timestamp: str) -> tuple[bytes, float] | None:
    """The key and time of a genuine signature. A node reuses one for a while, so the check is remembered."""
    with suppress(ValueError, TypeError, OverflowError, UnsupportedAlgorithm):
        key = base64.b64decode(encoded_key, validate=True)
        public_key = internals.bytes_to_public_key(key)
        if internals.verify_signature(public_key, timestamp.encode("ascii"), base64.b64decode(signature)):
            return key, datetime.datetime.fromisoformat(timestamp).timestamp()
    return None


#: Told of a change to the keys: what happened, to which client, and the key's fingerprint.
OnKey = Callable[[str, int, str], None]


class Authenticator:
    def __init__(self, keys: Keys | None, on_key: OnKey = lambda event, client, key: None) -> None:
        self._keys, self._on_key, self._log = keys, on_key, ThrottledLog()
        self._allowed = None if keys is None else AllowedKeys(keys)

    def identity_of(self, request: Request) -> int | bytes:
        """The client that signed the request, or where there are no keys, the key itself."""
        key = self._signer(request)
        identity = key if self._allowed is None else self._client_of(self._allowed, key, request)
        self._check_protocol(request, identity)
        return identity

    def check_again(self, request: Request) -> None:
        if self._allowed is not None:
            self._client_of(self._allowed, base64.b64decode(request.headers[internals.SIGNATURE_HEADERS[0]]), request)

    def shut_out(self) -> set[int]:
        """The clients that have lost their last key since this was last asked."""
        return self._allowed.lost() if self._allowed else set()

    def enrol(self, request: Request) -> tuple[int, str, str]:
        """Allow the key that signed the request. Gives the client's number and name, and the authority."""
        key = self._signer(request)
        self._check_protocol(request, key)
        try:
            if self._keys is None or self._allowed is None:
                raise InputError("this server has no keys")
            client = redeem(self._keys, self._allowed, request.headers[fleet.TOKEN_HEADER], key)
        except InputError as error:
            self._log.warn(f"Refused an enrolment from {_peer(request)}: {error}.", f"enrolment at {_peer(request)}")
            raise HTTPException(HTTPStatus.FORBIDDEN, str(error)) from None
        self._on_key("enrolled", client, fingerprint(key))
        events.info("Enrolled %s, with the key %s.", self._keys.title_of(client), fingerprint(key))
        return client, self._keys.name_of(client), self._keys.authority()

    def renew(self, identity: int | bytes, key: bytes) -> None:
        """Allow a client's next key. Its present one works until the next is first used."""
        if self._allowed is not None and isinstance(identity, int):
            try:
                self._allowed.add_next(identity, key)
            except InputError as error:
                raise HTTPException(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None

    def warn(self, client: int, text: str) -> None:
        """`text` has a place for the client's name."""
        self._log.warn(text.format(self._keys.title_of(client) if self._keys else f"client {client}"))

    def _signer(self, request: Request) -> bytes:
        verified = _verified(*(request.headers.get(name, "")[:1000] for name in internals.SIGNATURE_HEADERS))
        if verified is None or abs(time.time() - verified[1]) > _SIGNATURE_LIFE_S:
            raise HTTPException(HTTPStatus.UNAUTHORIZED, "the request has no valid signature")
        return verified[0]

    def _check_protocol(self, request: Request, identity: int | bytes) -> None:
        if (found := request.headers.get(fleet.PROTOCOL_HEADER)) == str(content.PROTOCOL):
            return
        who = f"client {identity}" if isinstance(identity, int) else f"a node at {_peer(request)}"
        if found is None:
            cause = "it is of an earlier release of fedplat, or is a stock SuperNode, which needs `flwr run`"
        else:
            cause = str(content.ProtocolError(found))
        self._log.warn(f"Refused {who}: {cause}.", f"protocol of {who}")
        raise HTTPException(HTTPStatus.FORBIDDEN, cause)

    def _client_of(self, allowed: AllowedKeys, key: bytes, request: Request) -> int:
        if (client := allowed.client_of(key)) is not None:
            with suppress(InputError):
                if allowed.promote(key):
                    self._on_key("renewed", client, fingerprint(key))
            return client
        peer = _peer(request)
        if (client := allowed.keys.revoked_client_of(key)) is not None:
            self._log.warn(f"Refused {allowed.keys.title_of(client)} at {peer}: its key is revoked.")
            raise HTTPException(HTTPStatus.FORBIDDEN, "its key is revoked")
        self._log.warn(f"Refused a node at {peer}: its key {fingerprint(key)} is unknown.", f"unknown at {peer}")
        raise HTTPException(HTTPStatus.FORBIDDEN, "its key is unknown")


def _peer(request: Request) -> str:
    return request.client.host if request.client else "an unknown address"
