"""A long-lived node on Flower's Fleet API. It opens no port, and never asks for the server's code."""

from __future__ import annotations

import logging
from contextlib import closing

from fedplat.core.errors import MessageError, Withdrawn
from fedplat.deployment.keys import Credentials
from fedplat.flower.node.http import Connection, Declined, Gone, UnknownNode
from fedplat.flower.node.poller import Poller
from fedplat.flower.node.responder import Responder
from fedplat.flower.node.transfer import StockTransfer, Transfer

events = logging.getLogger("fedplat.events")


def run_node(site: Responder, credentials: Credentials, wait_s: float) -> None:
    """Answer messages until the `site` has an ending."""
    with closing(Connection(credentials)) as connection, Poller(connection, site, wait_s) as poller:
        while site.ending is None and not site.is_stopping:
            if (incoming := poller.take()) is None:
                continue
            try:
                (StockTransfer if incoming.is_stock else Transfer)(connection, incoming, site).run()
            except (Withdrawn, Gone, UnknownNode):
                if incoming.is_training:
                    events.info("Abandoned a task that the server no longer wants.")
            except (Declined, MessageError) as error:
                events.warning("Abandoned a task: %s.", error)
                # The server sends again what it still wants, and this must not become a tight loop.
                incoming.withdrawn.wait(1.0)
            finally:
                poller.release(incoming)
    if isinstance(site.ending, Exception):
        raise site.ending
