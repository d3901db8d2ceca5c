"""Runs Flower's SuperLink in this process, behind the gateway, so that it cannot outlive the server."""

from __future__ import annotations

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import uvicorn

from fedplat.deployment.address import Address
from fedplat.deployment.listener import Listening
from fedplat.flower.internals import SuperLinkCore
from fedplat.flower.server.gateway import Gateway
from fedplat.flower.server.grid import SuperLinkGrid
from fedplat.flower.server.health import Health, health_service
from fedplat.flower.server.pending import PendingMessages


@dataclass(frozen=True)
class SuperLink:
    grid: SuperLinkGrid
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
def super_link(listening: Listening, bound: socket.socket, silence_s: float) -> Iterator[SuperLink]:
    # These log every request, or what any stranger sends. What concerns a client is logged with its number.
    with health_service(listening.health) as health, _quiet("flwr", "uvicorn.error", "asyncio"):
        pending = PendingMessages(SuperLinkCore(keyed=listening.keys is not None))
        gateway = Gateway(pending, listening.keys, silence_s)
        config = uvicorn.Config(
            gateway.app,
            http="h11",
            lifespan="off",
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
        thread = threading.Thread(target=server.run, args=([bound],), name="superlink", daemon=True)
        thread.start()
        try:
            yield SuperLink(SuperLinkGrid(pending), address, health)
        finally:
            gateway.close()
            server.should_exit = True
            thread.join(10)
