"""Where a server listens, checked and claimed before anything slow is loaded."""

from __future__ import annotations

import errno
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedplat.core.errors import InputError
from fedplat.deployment.address import Address
from fedplat.deployment.keys import CERTIFICATE, PRIVATE_KEY, Keys

#: A whole fleet may dial at once, as it does when its server is back.
BACKLOG = 4096


@dataclass(frozen=True)
class Listening:
    address: Address
    health: Address
    keys: Keys | None

    @classmethod
    def of(cls, listen: str, health: str | None, keys: Path | None, insecure: bool) -> Listening:
        address = Address.parse(listen, "--listen")
        if keys is not None and insecure:
            raise InputError("--insecure and --keys contradict each other. Give one of them.")
        if keys is None and not (address.is_loopback or insecure):
            raise InputError(
                f"--listen: {address} can be reached from other machines, so it needs TLS and node keys. Make them "
                "with `fedplat keys` and add --keys, or add --insecure on a network that you trust."
            )
        next_port = Address("127.0.0.1", (address.port + 1) % 2**16 if address.port else 0)
        health_address = next_port if health is None else Address.parse(health, "--health")
        listening = cls(address, health_address, None if keys is None else Keys(keys))
        # A damaged certificate is refused now.
        listening.tls()
        return listening

    def tls(self) -> ssl.SSLContext | None:
        if self.keys is None:
            return None
        context, folder = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.keys.folder
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            context.load_cert_chain(folder / CERTIFICATE, folder / PRIVATE_KEY, password="")
        except OSError as error:
            cause = "they are damaged or do not match" if isinstance(error, ssl.SSLError) else error.strerror
            raise InputError(f"cannot use {CERTIFICATE} and {PRIVATE_KEY} in {folder}: {cause}.") from error
        return context


def allow_many_files() -> None:
    """Each node takes two sockets, and the usual limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def bind(address: Address, option: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        bound = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        cause = {
            errno.EADDRINUSE: "the port is in use. Stop the other program, or choose another port",
            errno.EADDRNOTAVAIL: "this machine has no such address. 0.0.0.0 stands for all that it has",
            errno.EACCES: "this user may not use the port. Choose one above 1023",
        }.get(error.errno or 0, (error.strerror or "").partition(" (")[0])
        raise InputError(f"{option}: cannot listen on {address}: {cause}.") from error
    # Connections inherit this. Without it, each small answer would wait 40 ms for an acknowledgement.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound
