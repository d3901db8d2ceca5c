"""A site's side of getting a key allowed. The private half never leaves it."""

from __future__ import annotations

import base64
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import httpx

from fedplat.core.errors import InputError, RunError, printable
from fedplat.deployment.certificates import PrivateKey, public_pem
from fedplat.deployment.invitations import Token, pin_of
from fedplat.deployment.keys import Credentials
from fedplat.flower.internals import fleet_pb2
from fedplat.flower.node.http import Connection, Declined, Forbidden, UnknownNode, Unreachable
from fedplat.flower.protocol import fleet

_TIMEOUT_S = 30.0


def enrol(token: Token, key: PrivateKey) -> Credentials:
    """The token is shown only to a server that has the certificate that it names."""
    try:
        certificate = ssl.get_server_certificate(token.server, timeout=_TIMEOUT_S)
    except OSError as error:
        cause = "it has no TLS" if isinstance(error, ssl.SSLError) else (error.strerror or str(error)).lower()
        raise RunError(f"cannot reach the hub at {token.server}: {cause}. The token has not been used.") from None
    if pin_of(certificate) != token.pin:
        raise InputError(f"what answers at {token.server} is not the hub that made this token, so it was not sent.")
    own = Credentials(token.server, token.client, key, certificate)
    try:
        headers = _register(own, key, {fleet.TOKEN_HEADER: token.proof})
    except Forbidden as error:
        raise InputError(f"the hub at {token.server} refused: {error.reason}. Ask for a new token.") from None
    name = printable(headers.get(fleet.NAME_HEADER, ""), 60)
    return replace(own, authority=base64.b64decode(headers[fleet.AUTHORITY_HEADER]).decode("ascii"), name=name)


def announce(credentials: Credentials, key: PrivateKey) -> None:
    """Have the server allow `key` too. Once a request is signed with it, the server retires the one before."""
    _register(credentials, key, {})


def _register(credentials: Credentials, key: PrivateKey, headers: Mapping[str, str]) -> httpx.Headers:
    request, kind = fleet_pb2.RegisterNodeFleetRequest(public_key=public_pem(key)), fleet_pb2.RegisterNodeFleetResponse
    with closing(Connection(credentials)) as connection:
        try:
            try:
                return connection.post("register-node", request, kind, _TIMEOUT_S, headers)[1]
            except UnknownNode:
                # The connection has now taken the server's time.
                return connection.post("register-node", request, kind, _TIMEOUT_S, headers)[1]
        except (Unreachable, UnknownNode, Declined) as error:
            raise RunError(f"the request to {credentials.server} failed: {error}. Run the command again.") from None
