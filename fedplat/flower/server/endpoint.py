"""Runs the gateway and the health service in this process, so that neither can outlive the server."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from fedplat.deployment.address import Address
from fedplat.deployment.listener import BACKLOG, Listening, allow_many_files
from fedplat.flower.server.authentication import Authenticator, OnKey
from fedplat.flower.server.gateway import Gateway
from fedplat.flower.server.health import Health, health_service
from fedplat.flower.server.pending import PendingMessages


@dataclass(frozen=True)
class Endpoint:
    link: PendingMessages
    address: Address
    health: Health


@contextmanager
def _quiet(*loggers: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, loggers)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def endpoint(
    listening: Listening,
    bound: socket.socket,
    silence_s: float,
    spool: Path,
    on_key: OnKey = lambda event, client, key: None,
) -> Iterator[Endpoint]:
    """Large messages lie in the folder `spool`."""
    allow_many_files()
    # These log every request, or what any stranger sends. What concerns a client is logged with its number.
    with health_service(listening.health) as health, _quiet("uvicorn.error", "asyncio"):
        pending = PendingMessages(silence_s, spool)
        gateway = Gateway(pending, Authenticator(listening.keys, on_key))
        config = uvicorn.Config(
            gateway.app,
            # Unlike httptools, it limits a request's headers.
            http="h11",
            lifespan="on",
            backlog=BACKLOG,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = listening.tls()
        server = uvicorn.Server(config)
        address = Address(listening.address.host, bound.getsockname()[1])
        thread = threading.Thread(target=server.run, args=([bound],), name="gateway", daemon=True)
        thread.start()
        try:
            yield Endpoint(pending, address, health)
        finally:
            gateway.close()
            server.should_exit = True
            thread.join(10)
