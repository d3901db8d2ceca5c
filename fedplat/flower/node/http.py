"""A node's requests to Flower's Fleet API. Flower's own client ends the process when one fails."""

from __future__ import annotations

import base64
import datetime
import functools
import random
import ssl
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

import httpx
import tenacity
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from fedplat.core.errors import InputError, printable
from fedplat.deployment.certificates import public_pem
from fedplat.deployment.keys import Credentials
from fedplat.flower import internals
from fedplat.flower.protocol import content, fleet

R = TypeVar("R", bound=Proto)
# Flower takes a signature that is up to 5 minutes old, but only 5 seconds early. Ours aim at the middle.
_BACKDATE_S, _REUSE_S = 120.0, 60.0
# Under TLS a timeout is for a whole write, so a long body is written in slices.
_SLICE_BYTES = 2**16
_NO_SUCH_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_BACK_OFF = tenacity.wait_exponential(0.05, max=4.0)


class Unreachable(Exception):
    """The request may work if it is tried again."""


class TimedOut(Unreachable):
    """The server was reached, and then nothing moved."""


class UnknownNode(Exception):
    """The server does not know this node, as after its restart."""


class Declined(Exception):
    """The server will not take this request, though it takes others."""


class Gone(Declined):
    """The server no longer waits for this answer."""


class Forbidden(InputError):
    """The server does not accept this key, or this invitation."""

    reason = ""


@functools.lru_cache(maxsize=8)
def _tls(authority: str | None) -> ssl.SSLContext:
    if authority is None:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context = ssl.create_default_context(cadata=authority)
    # A site that enrols trusts the server's own certificate, which is no authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def retrying(stop: threading.Event, *errors: type[Exception]) -> tenacity.Retrying:
    """Tries again after any of `errors`, with pauses that double up to a few seconds. `stop` cuts a pause short."""

    def sleep(seconds: float) -> None:
        stop.wait(seconds)

    return tenacity.Retrying(retry=tenacity.retry_if_exception_type(errors), wait=_pause_s, sleep=sleep)


def _pause_s(state: tenacity.RetryCallState) -> float:
    # Scattered, so that a fleet does not return in step. Tenacity would draw on the generator that users' code seeds.
    return _BACK_OFF(state) * random.SystemRandom().uniform(0.5, 1)


class Connection:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials, self.server, self.name = credentials, credentials.server, credentials.title
        scheme, tls = "http" if credentials.authority is None else "https", _tls(credentials.authority)
        self._url_of = functools.cache(httpx.URL(f"{scheme}://{self.server}{internals.FLEET_PREFIX}").join)
        # A proxy named in the environment could not reach this machine's loopback.
        self._http = httpx.Client(verify=tls, trust_env=not self.server.is_loopback)
        self._skew_s = 0.0
        self._signed: tuple[float, Credentials | None, dict[str, str]] = (0.0, None, {})

    @property
    def public_key(self) -> bytes:
        return public_pem(self.credentials.key)

    def close(self) -> None:
        self._http.close()

    def call(self, route: str, request: Proto, kind: type[R], timeout_s: float, node: int | None = None) -> R:
        return self.post(route, request, kind, timeout_s, {} if node is None else {fleet.NODE_HEADER: str(node)})[0]

    def round_trip_s(self, timeout_s: float) -> float:
        """From sending a request that asks nothing to its answer. The handshakes before it are left out."""
        times_s: dict[str, float] = {}

        def trace(event: str, details: object) -> None:
            times_s[event.partition(".")[2]] = time.monotonic()

        try:
            self._http.head(self._url_of("ping"), timeout=timeout_s, extensions={"trace": trace})
        except httpx.RequestError as error:
            raise self._error_for_failure(error) from error
        return times_s["receive_response_headers.complete"] - times_s["send_request_headers.started"]

    def post(
        self, route: str, request: Proto, kind: type[R], timeout_s: float, headers: Mapping[str, str]
    ) -> tuple[R, httpx.Headers]:
        """`timeout_s` is for each wait on the network, so a request that makes progress may take longer."""
        signed, body = self.credentials, request.SerializeToString()
        own = {"content-type": internals.PROTOBUF_MEDIA_TYPE, fleet.PROTOCOL_HEADER: str(content.PROTOCOL)}
        slices = (body[first : first + _SLICE_BYTES] for first in range(0, len(body), _SLICE_BYTES))
        try:
            response = self._http.post(
                self._url_of(route),
                content=slices if len(body) > _SLICE_BYTES else body,
                headers={**own, "content-length": str(len(body)), **self._signature(), **headers},
                timeout=httpx.Timeout(
                    timeout_s, connect=timeout_s if route == "activate-node" else min(timeout_s, 10.0)
                ),
            )
        except httpx.RequestError as error:
            raise self._error_for_failure(error) from error
        if (theirs := response.headers.get(fleet.PROTOCOL_HEADER)) not in (None, str(content.PROTOCOL)):
            raise InputError(f"{self.name} cannot work with this server: {content.ProtocolError(theirs)}.")
        if response.status_code != HTTPStatus.OK:
            raise self._error_for_status(response, signed)
        with suppress(DecodeError):
            if response.headers.get("content-type") == internals.PROTOBUF_MEDIA_TYPE:
                return kind.FromString(response.content), response.headers
        raise self._not_our_server()

    def _signature(self) -> dict[str, str]:
        now, own = time.time() + self._skew_s, self.credentials
        if not 0 <= now - self._signed[0] < _REUSE_S or self._signed[1] is not own:
            timestamp = datetime.datetime.fromtimestamp(now - _BACKDATE_S, datetime.UTC).isoformat()
            signature = internals.sign_message(own.key, timestamp.encode())
            values = base64.b64encode(public_pem(own.key)).decode(), base64.b64encode(signature).decode(), timestamp
            self._signed = now, own, dict(zip(internals.SIGNATURE_HEADERS, values, strict=True))
        return self._signed[2]

    def _error_for_failure(self, error: httpx.RequestError) -> Exception:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            return InputError(
                f"{self.name} does not trust the certificate of {self.server}: {cause.verify_message.rstrip('.')}. "
                "Use a bundle from the keys that this server runs with, and the address that they were made for."
            )
        if cause is not None and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return InputError(f"{self.name} has a bundle, but {self.server} has no TLS. Start the server with --keys.")
        if isinstance(error, httpx.TimeoutException):
            return (Unreachable if isinstance(error, httpx.ConnectTimeout) else TimedOut)("it does not answer")
        if isinstance(error, httpx.ConnectError):
            return Unreachable(printable(str(error).rpartition("] ")[2]).lower() or "the connection failed")
        if self.credentials.authority is None:
            return Unreachable("it closed the connection, as a server with --keys does to a client with no --bundle")
        return Unreachable("it closed the connection")

    def _error_for_status(self, response: httpx.Response, signed: Credentials) -> Exception:
        status, refusal = response.status_code, None
        with suppress(ValueError, KeyError, TypeError):
            refusal = printable(str(response.json()["refusal"]))
        if status == HTTPStatus.UNAUTHORIZED:
            # A small device's clock is often far out, and signatures carry the time.
            with suppress(ValueError, KeyError):
                self._skew_s = parsedate_to_datetime(response.headers["date"]).timestamp() - time.time()
            return UnknownNode(refusal or "the server does not know this node")
        if status == HTTPStatus.FORBIDDEN and refusal:
            return self._error_for_key(refusal, signed)
        if status in _NO_SUCH_ROUTE or response.is_redirect:
            return self._not_our_server()
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            return Unreachable(f"it answers with HTTP status {status}")
        return (Gone if status == HTTPStatus.GONE else Declined)(refusal or f"HTTP status {status}")

    def _error_for_key(self, refusal: str, signed: Credentials) -> Exception:
        with suppress(InputError):
            if signed.reread and public_pem((renewed := signed.reread()).key) != public_pem(signed.key):
                self.credentials = renewed
                return Unreachable("its key has just been renewed")
        error = Forbidden(f"the server at {self.server} refused {self.name}: {refusal}. Ask for a new bundle or token.")
        error.reason = refusal
        return error

    def _not_our_server(self) -> InputError:
        return InputError(f"what answers at {self.server} is not a fedplat server. Check the address.")
