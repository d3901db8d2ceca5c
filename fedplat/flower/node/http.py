"""A node's requests to Flower's Fleet API. Flower's own client ends the process when one fails."""

from __future__ import annotations

import base64
import datetime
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
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto

from fedplat.core.errors import InputError, printable
from fedplat.deployment.keys import Credentials, public_pem
from fedplat.flower import internals

R = TypeVar("R", bound=Proto)
# Flower takes a signature that is up to 5 minutes old, but only 5 seconds early. Ours aim at the middle.
_BACKDATE_S, _REUSE_S = 120.0, 60.0
_SLICE_BYTES, _LOOK_S, _LONGEST_UPLOAD_S = 2**18, 0.2, 86_400.0


class Unreachable(Exception):
    """The request may work if it is tried again."""


class Forgotten(Exception):
    """The server does not know this node, as after its restart."""


class Declined(Exception):
    """The server will not take this request, though it takes others."""


class Connection:
    def __init__(self, credentials: Credentials) -> None:
        self.server, self._credentials, self.name = credentials.server, credentials, f"client {credentials.client}"
        self.public_key = public_pem(credentials.key)
        authority = credentials.authority
        self._http = httpx.Client(
            base_url=f"{'http' if authority is None else 'https'}://{self.server}{internals.FLEET_PREFIX}",
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if authority is None
            else ssl.create_default_context(cadata=authority),
            # A proxy named in the environment could not reach this machine's loopback.
            trust_env=not self.server.is_loopback,
        )
        self._skew_s = 0.0
        self._signed: tuple[float, dict[str, str]] = (0.0, {})

    def close(self) -> None:
        self._http.close()

    def call(self, route: str, request: Proto, kind: type[R], timeout_s: float = 60.0) -> R:
        return self.exchange(route, request, kind, timeout_s, {})[0]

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
                answer.set_result(self._post(route, slices(), kind, _LONGEST_UPLOAD_S, length)[0])
            except BaseException as error:
                answer.set_exception(error)

        threading.Thread(target=send, name="upload", daemon=True).start()
        while not withdrawn.is_set():
            if futures.wait([answer], _LOOK_S).done:
                return answer.result()
        raise Unreachable("it is no longer wanted")

    def exchange(
        self, route: str, request: Proto, kind: type[R], timeout_s: float, headers: Mapping[str, str]
    ) -> tuple[R, httpx.Headers]:
        return self._post(route, request.SerializeToString(), kind, timeout_s, headers)

    def _post(
        self, route: str, body: bytes | Iterator[bytes], kind: type[R], timeout_s: float, headers: Mapping[str, str]
    ) -> tuple[R, httpx.Headers]:
        try:
            response = self._http.post(
                route,
                content=body,
                headers={"content-type": internals.PROTOBUF_MEDIA_TYPE, **self._signature(), **headers},
                timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 10.0)),
            )
        except httpx.RequestError as error:
            raise self._explain(error) from error
        if response.status_code != HTTPStatus.OK:
            raise self._objection(response)
        try:
            if response.headers.get("content-type") == internals.PROTOBUF_MEDIA_TYPE:
                return kind.FromString(response.content), response.headers
        except DecodeError:
            pass
        raise InputError(f"what answers at {self.server} is not a fedplat server. Check the address.")

    def _signature(self) -> dict[str, str]:
        now = time.time() + self._skew_s
        if not 0 <= now - self._signed[0] < _REUSE_S:
            timestamp = datetime.datetime.fromtimestamp(now - _BACKDATE_S, datetime.UTC).isoformat()
            signature = internals.sign_message(self._credentials.key, timestamp.encode())
            self._signed = (
                now,
                {
                    internals.FLEET_HTTP_PUBLIC_KEY_HEADER: base64.b64encode(self.public_key).decode(),
                    internals.FLEET_HTTP_SIGNATURE_HEADER: base64.b64encode(signature).decode(),
                    internals.TIMESTAMP_HEADER: timestamp,
                },
            )
        return self._signed[1]

    def _explain(self, error: httpx.RequestError) -> Exception:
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
        hint = (
            ", as a server with --keys does to a client with no --bundle" if self._credentials.authority is None else ""
        )
        return Unreachable(f"it closed the connection{hint}")

    def _objection(self, response: httpx.Response) -> Exception:
        status, refusal = response.status_code, None
        with suppress(ValueError, KeyError, TypeError):
            refusal = printable(str(response.json()["refusal"]))
        if status == HTTPStatus.UNAUTHORIZED:
            # A small device's clock is often far out, and signatures carry the time.
            with suppress(ValueError, KeyError):
                self._skew_s = parsedate_to_datetime(response.headers["date"]).timestamp() - time.time()
            return Forgotten(refusal or "the server does not know this node")
        if status == HTTPStatus.FORBIDDEN and refusal:
            return InputError(f"the server at {self.server} refused {self.name}: {refusal}. Ask for a new bundle.")
        if (
            status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
            or response.is_redirect
        ):
            return InputError(f"what answers at {self.server} is not a fedplat server. Check the address.")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS:
            return Unreachable(f"it answers with HTTP status {status}")
        return Declined(refusal or f"HTTP status {status}")
