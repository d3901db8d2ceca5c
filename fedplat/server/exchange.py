"""Sends a round's tasks and gathers the answers: behind barriers, or one at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Sequence

import numpy as np
from numpy.typing import NDArray

from fedplat.core.messages import Task
from fedplat.core.transport import Transport
from fedplat.core.weights import Weights
from fedplat.server.in_flight import InFlight
from fedplat.strategies.schedules import Exchange, Schedule

#: Given the clients that are free, how many are wanted, and the turn: their tasks.
Assign = Callable[[NDArray[np.int64], int, int], list[Task]]


#: Work that goes on beside other work. It yields an exchange whose tasks it has sent, or a time, to wait for.
Script = Generator[Exchange | float, None, None]


def side_by_side(transport: Transport, schedule: Schedule, scripts: Sequence[Script]) -> None:
    """Run scripts to their ends. Each goes on as soon as the schedule has closed its own exchange."""
    waiting: dict[int, tuple[Exchange | None, float]] = {}
    owners: dict[int, int] = {}

    def closes_at(exchange: Exchange) -> float | None:
        if not exchange.unanswered or exchange.is_patient:
            return math.inf if exchange.unanswered else None
        until_s = schedule.closes_at(exchange)
        return None if until_s is None else min(until_s, exchange.start_s + schedule.longest_s)

    def advance(number: int, exchange: Exchange | None) -> None:
        waiting.pop(number, None)
        while True:
            if exchange is not None:
                transport.cancel(list(exchange.unanswered.values()))
                exchange.end_s = transport.now()
            wanted = next(scripts[number], None)
            if not isinstance(wanted, Exchange):
                waiting.update({} if wanted is None else {number: (None, wanted)})
                return
            exchange = wanted
            if (until_s := closes_at(exchange)) is not None:
                waiting[number] = exchange, until_s
                owners.update(dict.fromkeys(exchange.unanswered, number))
                return

    for number in range(len(scripts)):
        advance(number, None)
    while waiting:
        number = min(waiting, key=lambda number: (waiting[number][1], number))
        event = transport.next_event(waiting[number][1])
        number = number if event is None else owners[event.task.client]
        exchange, until_s = waiting[number][0], None
        if exchange is not None and event is not None:
            exchange.add(event)
            until_s = closes_at(exchange)
        if until_s is None:
            advance(number, exchange)
        else:
            waiting[number] = exchange, until_s


def one_at_a_time(
    transport: Transport, schedule: Schedule, assign: Assign, weights: Weights, at_work: int, flights: InFlight
) -> Exchange:
    """Keep clients at work until the schedule has replies enough. The exchange has the tasks that ended meanwhile.

    A client takes no new task until the round in which its last one ended is over. So a round is also over once no
    client is left to wait for.
    """
    ended: list[Task] = []
    exchange = Exchange(transport.now(), at_work, ended)
    flights.resume(transport)
    if not flights.tasks:
        flights.benched = []
    for turn in itertools.count():
        taken = list({*flights.tasks, *flights.benched, *(task.client for task in ended)})
        free = np.setdiff1d(available := transport.available(), taken, assume_unique=True)
        if (count := min(at_work - len(flights.tasks), len(free))) > 0:
            for task in assign(free, count, turn):
                flights.send(task, weights, transport)
        slots, since_s = max(min(at_work, len(available)), len(flights.tasks)), transport.now()
        if not flights.tasks or (event := transport.next_event(math.inf)) is None:
            break
        exchange.idle_s += (transport.now() - since_s) * (1 - len(flights.tasks) / slots)
        ended.append(flights.tasks.pop(event.task.client))
        exchange.add(event)
        if schedule.closes_at(exchange) is None:
            break
    exchange.end_s = transport.now()
    return exchange
