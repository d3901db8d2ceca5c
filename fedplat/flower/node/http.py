"""A node's requests to Flower's Fleet API. Flower's own client ends the process when one fails."""

from __future__ import annotations

import base64
import datetime
import functools
import random
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

import httpx
import tenacity
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from fedplat.core.errors import InputError, printable
from fedplat.deployment.keys import Credentials, public_pem
from fedplat.flower import internals

R = TypeVar("R", bound=Proto)
# Flower takes a signature that is up to 5 minutes old, but only 5 seconds early. Ours aim at the middle.
_BACKDATE_S, _REUSE_S = 120.0, 60.0
_SLICE_BYTES = 2**18
_LONGEST_UPLOAD_S = 86_400.0
#: How soon an upload notices that it is withdrawn.
_CHECK_S = 0.2
_NO_SUCH_ROUTE = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_BACK_OFF = tenacity.wait_exponential(0.05, max=4.0)


class Unreachable(Exception):
    """The request may work if it is tried again."""


class UnknownNode(Exception):
    """The server does not know this node, as after its restart."""


class Declined(Exception):
    """The server will not take this request, though it takes others."""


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
        self._credentials = credentials
        self.server = credentials.server
        self.name = f"client {credentials.client}"
        self.public_key = public_pem(credentials.key)
        if credentials.authority is None:
            scheme, tls = "http", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        else:
            scheme, tls = "https", ssl.create_default_context(cadata=credentials.authority)
        self._url_of = functools.cache(httpx.URL(f"{scheme}://{self.server}{internals.FLEET_PREFIX}").join)
        # A proxy named in the environment could not reach this machine's loopback.
        self._http = httpx.Client(verify=tls, trust_env=not self.server.is_loopback)
        self._skew_s = 0.0
        self._signed: tuple[float, dict[str, str]] = (0.0, {})

    def close(self) -> None:
        self._http.close()

    def call(self, route: str, request: Proto, kind: type[R], timeout_s: float = 60.0) -> R:
        return self.post(route, request.SerializeToString(), kind, timeout_s, {})[0]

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

    def upload(self, route: str, request: Proto, kind: type[R], withdrawn: threading.Event) -> R:
        """A request that may be long on its way. No time limit would suit every link, so it ends when `withdrawn`."""
        body, answer = request.SerializeToString(), Future[R]()
        if len(body) <= _SLICE_BYTES // 4:
            return self.call(route, request, kind)

        def slices() -> Iterator[bytes]:
            for first in range(0, len(body), _SLICE_BYTES):
                if withdrawn.is_set():
                    raise Unreachable("it is no longer wanted")
                yield body[first : first + _SLICE_BYTES]

        def send() -> None:
            try:
                length = {"content-length": str(len(body))}
                answer.set_result(self.post(route, slices(), kind, _LONGEST_UPLOAD_S, length)[0])
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=send, name="upload", daemon=True).start()
        while not withdrawn.is_set():
            if futures.wait([answer], _CHECK_S).done:
                return answer.result()
        raise Unreachable("it is no longer wanted")

    def post(
        self, route: str, body: bytes | Iterator[bytes], kind: type[R], timeout_s: float, headers: Mapping[str, str]
    ) -> tuple[R, httpx.Headers]:
        try:
            response = self._http.post(
                self._url_of(route),
                content=body,
                headers={"content-type": internals.PROTOBUF_MEDIA_TYPE, **self._signature(), **headers},
                timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 10.0)),
            )
        except httpx.RequestError as error:
            raise self._error_for_failure(error) from error
        if response.status_code != HTTPStatus.OK:
            raise self._error_for_status(response)
        with suppress(DecodeError):
            if response.headers.get("content-type") == internals.PROTOBUF_MEDIA_TYPE:
                return kind.FromString(response.content), response.headers
        raise self._not_our_server()

    def _signature(self) -> dict[str, str]:
        now = time.time() + self._skew_s
        if not 0 <= now - self._signed[0] < _REUSE_S:
            timestamp = datetime.datetime.fromtimestamp(now - _BACKDATE_S, datetime.UTC).isoformat()
            signature = internals.sign_message(self._credentials.key, timestamp.encode())
            values = base64.b64encode(self.public_key).decode(), base64.b64encode(signature).decode(), timestamp
            self._signed = now, dict(zip(internals.SIGNATURE_HEADERS, values, strict=True))
        return self._signed[1]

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
            return Unreachable("it does not answer")
        if isinstance(error, httpx.ConnectError):
            return Unreachable(printable(str(error).rpartition("] ")[2]).lower() or "the connection failed")
        if self._credentials.authority is None:
            return Unreachable("it closed the connection, as a server with --keys does to a client with no --bundle")
        return Unreachable("it closed the connection")

    def _error_for_status(self, response: httpx.Response) -> Exception:
        status, refusal = response.status_code, None
        with suppress(ValueError, KeyError, TypeError):
            refusal = printable(str(response.json()["refusal"]))
        if status == HTTPStatus.UNAUTHORIZED:
            # A small device's clock is often far out, and signatures carry the time.
            with suppress(ValueError, KeyError):
                self._skew_s = parsedate_to_datetime(response.headers["date"]).timestamp() - time.time()
            return UnknownNode(refusal or "the server does not know this node")
        if status == HTTPStatus.FORBIDDEN and refusal:
            return InputError(f"the server at {self.server} refused {self.name}: {refusal}. Ask for a new bundle.")
        if status in _NO_SUCH_ROUTE or response.is_redirect:
            return self._not_our_server()
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            return Unreachable(f"it answers with HTTP status {status}")
        return Declined(refusal or f"HTTP status {status}")

    def _not_our_server(self) -> InputError:
        return InputError(f"what answers at {self.server} is not a fedplat server. Check the address.")
