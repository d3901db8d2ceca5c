"""One-time tokens, with which a site has a key of its own allowed. The server keeps only a hash of each."""

from __future__ import annotations

import base64
import hashlib
import hmac
import re
import secrets
import ssl
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel

from fedplat.core.errors import InputError, printable
from fedplat.core.files import write_atomically
from fedplat.deployment.address import Address
from fedplat.deployment.allowed_keys import AllowedKeys
from fedplat.deployment.keys import CERTIFICATE, Keys

DAYS = 7.0
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,59}")
_CLIENT_BYTES, _SECRET_BYTES, _PIN_BYTES, _CHECK_BYTES = 3, 16, 18, 3


class Token(NamedTuple):
    server: Address
    client: int
    secret: bytes
    #: A hash of the server's certificate, by which the site knows that it has reached the right one.
    pin: bytes

    def __str__(self) -> str:
        body = self.client.to_bytes(_CLIENT_BYTES) + self.secret + self.pin
        return f"{self.server}/{base64.b32encode(body + _check(self.server, body)).decode().lower()}"

    @classmethod
    def parse(cls, text: str) -> Token:
        """It may have been broken over lines, or put in quotes. An error does not quote it."""
        address, _, code = "".join(str(text).split()).strip("\"'`<>.").rpartition("/")
        with suppress(ValueError):
            server, raw = Address.parse(address, "token"), base64.b32decode(code, casefold=True)
            body, secret_end = raw[:-_CHECK_BYTES], _CLIENT_BYTES + _SECRET_BYTES
            if len(body) == secret_end + _PIN_BYTES and raw[-_CHECK_BYTES:] == _check(server, body):
                client = int.from_bytes(body[:_CLIENT_BYTES])
                return cls(server, client, body[_CLIENT_BYTES:secret_end], body[secret_end:])
        raise InputError(
            "the token is cut short or mistyped. It is the hub's address, a slash, and 64 letters and digits. "
            "Copy it again from what `fedplat invite` printed."
        )

    @property
    def proof(self) -> str:
        """What the site shows the server."""
        return f"{self.client} {self.secret.hex()}"


class _Invitation(BaseModel):
    sha256: str
    expires_at: float
    #: A hash of the key that it was used for.
    used_by: str | None = None


def _check(server: Address, body: bytes) -> bytes:
    return zlib.crc32(str(server).encode() + body).to_bytes(4)[:_CHECK_BYTES]


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def pin_of(certificate: str) -> bytes:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).digest()[:_PIN_BYTES]


def check_names(names: Sequence[str]) -> None:
    for name in (name for name in names if not (isinstance(name, str) and _NAME.fullmatch(name))):
        raise InputError(
            f"found the name {printable(str(name), 70)!r}. A site's name begins with a letter, and has at most 60 "
            "letters, digits, dots, dashes and underscores."
        )


def invite(keys: Keys, names: Sequence[str], days: float = DAYS) -> dict[str, Token]:
    """A token for each name, in place of any that it had. A key that it has works until the token is used."""
    check_names(names)
    if not 0 < days <= 365:
        raise InputError(f"--days: found {days:g}, but a token lasts more than 0 days and at most 365.")
    tokens = {}
    with keys.writing():
        pin = pin_of((keys.folder / CERTIFICATE).read_text(encoding="ascii"))
        for name, client in zip(names, keys.numbered(names), strict=True):
            token = tokens[name] = Token(keys.server, client, secrets.token_bytes(_SECRET_BYTES), pin)
            invitation = _Invitation(sha256=_hashed(token.proof.encode()), expires_at=time.time() + 86_400 * days)
            (path := keys.invitation_path(client)).parent.mkdir(exist_ok=True)
            write_atomically(path, invitation.model_dump_json(), secret=True)
    return tokens


def redeem(keys: Keys, allowed: AllowedKeys, proof: str, key: bytes) -> int:
    """Allow `key`, and give the client's number. A site that did not hear the answer may repeat its request.

    An error's text is for whoever asked.
    """
    number = proof.partition(" ")[0]
    client = int(number) if number.isascii() and number.isdecimal() and len(number) < 9 else -1
    _valid_invitation(keys, client, proof)
    try:
        with keys.writing():
            invitation = _valid_invitation(keys, client, proof)
            if invitation.used_by is None and time.time() > invitation.expires_at:
                raise _Refused("the token has expired")
            if invitation.used_by not in (None, _hashed(key)):
                raise _Refused("the token has been used")
            if not (invitation.used_by and allowed.client_of(key) == client):
                _check_unused(allowed, key)
                used = invitation.model_copy(update={"used_by": _hashed(key)})
                write_atomically(keys.invitation_path(client), used.model_dump_json(), secret=True)
                allowed.replace(client, key)
    except InputError as error:
        # Any other error names the server's files.
        raise error if isinstance(error, _Refused) else InputError("the server cannot write to its keys") from None
    return client


class _Refused(InputError):
    pass


def _check_unused(allowed: AllowedKeys, key: bytes) -> None:
    try:
        allowed.check_unused(key)
    except InputError as error:
        raise _Refused(str(error)) from None


def _valid_invitation(keys: Keys, client: int, proof: str) -> _Invitation:
    with suppress(OSError, ValueError):
        invitation = _Invitation.model_validate_json(keys.invitation_path(client).read_bytes())
        if hmac.compare_digest(invitation.sha256.encode(), _hashed(proof.encode()).encode()):
            return invitation
    raise _Refused("the token is unknown, or was revoked or replaced")
