"""The process in which a site works on one job. It has the data and the model, and no connection to the hub."""

from __future__ import annotations

import logging
import os
import queue
import threading

from fedplat.core.errors import FedplatError, RuleBroken, Withdrawn, describe, for_the_server
from fedplat.deployment.offers import Decision
from fedplat.services.processes import Connect
from fedplat.services.site.decisions import refusal
from fedplat.services.site.guards import guarded
from fedplat.services.site.work import WITHDRAW, Done, Order, Work

events = logging.getLogger("fedplat.events")


def main(order: Order, connect: Connect) -> None:
    waiting, latest = queue.SimpleQueue[tuple[Work, threading.Event]](), threading.Event()

    def hear(value: object) -> None:
        nonlocal latest
        if isinstance(value, Work):
            waiting.put((value, latest := threading.Event()))
        elif value == WITHDRAW:
            latest.set()

    channel = connect(hear)
    # Any word that the job passes to the site's code can then name only the job's own files.
    os.chdir(order.folder)
    try:
        with guarded(order.offer, order.client, order.site, order.folder) as handler:
            while True:
                work, withdrawn = waiting.get()
                try:
                    body = handler.answer(work.message, work.began_s, withdrawn)
                    channel.send(
                        Done(body, refusal(handler.broken) if handler.broken else None, handler.site.terms.steps)
                    )
                except Withdrawn:
                    channel.send(Done(None))
                # A large update is not to be held while the next is made.
                work = body = None  # type: ignore[assignment]
    except (Exception, SystemExit) as error:
        cause = error.__cause__ if isinstance(error, RuleBroken) else error
        if cause is not None:
            events.error("%s", cause if isinstance(cause, FedplatError) else f"It raised {describe(cause)}")
        unable = Decision.against("refused", "", for_the_server(error))
        channel.send(Done(None, refusal(error) if isinstance(error, RuleBroken) else unable))
