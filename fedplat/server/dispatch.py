"""Sends a round's tasks and gathers the answers: together behind a barrier, or one at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedplat.core.messages import Task
from fedplat.core.transport import Transport
from fedplat.core.weights import Weights
from fedplat.server.flights import Flights
from fedplat.strategies.schedules import Exchange, Schedule

#: Given the clients that are free, how many are wanted, and the turn: their tasks.
Assign = Callable[[NDArray[np.int64], int, int], list[Task]]


def together(
    transport: Transport, schedule: Schedule, tasks: Sequence[Task], weights: Weights, wanted: int
) -> Exchange:
    """Send tasks, and gather answers until the schedule closes the exchange."""
    exchange = Exchange(transport.now(), wanted, tasks)
    transport.submit(tasks, weights)
    while exchange.unanswered and (until_s := schedule.closes_at(exchange)) is not None:
        event = transport.next_event(min(until_s, exchange.start_s + schedule.longest_s))
        if event is None:
            break
        exchange.add(event)
    transport.cancel(list(exchange.unanswered.values()))
    exchange.end_s = transport.now()
    return exchange


def one_at_a_time(
    transport: Transport, schedule: Schedule, assign: Assign, weights: Weights, at_work: int, flights: Flights
) -> Exchange:
    """Keep clients at work until the schedule has replies enough. The exchange has the tasks that ended meanwhile.

    A client takes no new task until the round in which its last one ended is over. So a round is also over once no
    client is left to wait for.
    """
    ended: list[Task] = []
    exchange = Exchange(transport.now(), at_work, ended)
    flights.resume(transport)
    for turn in itertools.count():
        taken = [*flights.tasks, *(task.client for task in ended)]
        free = np.setdiff1d(transport.available(), taken, assume_unique=True)
        if (count := min(at_work - len(flights.tasks), len(free))) > 0:
            for task in assign(free, count, turn):
                flights.send(task, weights, transport)
        if not flights.tasks or (event := transport.next_event(math.inf)) is None:
            break
        ended.append(flights.tasks.pop(event.task.client))
        exchange.add(event)
        if schedule.closes_at(exchange) is None:
            break
    exchange.end_s = transport.now()
    return exchange
