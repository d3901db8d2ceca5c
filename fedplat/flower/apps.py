"""fedplat's server and client as Flower apps."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedplat.core.errors import FedplatError, describe, for_the_server
from fedplat.core.logs import logging_to
from fedplat.deployment.site import Site
from fedplat.flower.internals import ErrorCode
from fedplat.flower.node.client import ClientHandler
from fedplat.flower.protocol import content, messages, records

__all__ = ["ClientApp", "Config", "Grid", "ServerApp", "client_app", "flower_log", "server_app"]

Config = Mapping[str, bool | float | int | str]


@contextmanager
def flower_log() -> Iterator[None]:
    """Pass fedplat's messages to Flower's log, which is what `flwr run --stream` shows."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            logging.getLogger("flwr").log(record.levelno, "%s", record.getMessage())

    with logging_to(Relay()):
        yield


def server_app(run: Callable[[Grid, Config], object]) -> ServerApp:
    """`run` is given the grid and the run's config."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run(grid, context.run_config)

    return app


def client_app(open_site: Callable[[Config], AbstractContextManager[Site]]) -> ClientApp:
    """`open_site` is given the node's config. A stock SuperNode starts a process, and so a site, for each message."""
    app = ClientApp()

    def answer(message: Message, context: Context) -> Message:
        began_s = time.monotonic()
        try:
            with flower_log(), open_site(context.node_config) as site:
                try:
                    own = content.Message(message.metadata.message_type, records.from_records(message.content))
                except content.ProtocolError:
                    return records.reply_to(message, records.apology(site.config.number))
                return records.reply_to(message, ClientHandler(site).answer(own, began_s, threading.Event()))
        except Exception as error:
            # Flower would send the error's text to the server.
            cause = str(error) if isinstance(error, FedplatError) else describe(error)
            logging.getLogger("flwr").error("%s", cause)
            return records.reply_to(message, Error(ErrorCode.LOAD_CLIENT_APP_EXCEPTION, for_the_server(error)))

    app.train()(answer)
    app.evaluate()(answer)
    app.train(messages.FOLLOW_UP.partition(".")[2])(answer)
    for kind in (messages.HELLO, messages.SURVEY, messages.FAREWELL):
        app.query(kind.partition(".")[2])(answer)
    return app
