"""Generators that wait for clients. One yields what it waits for, and is sent the next event, or None at its time."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Generator, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

from fedplat.core.messages import Event
from fedplat.core.transport import Transport

T = TypeVar("T")


class Wait(NamedTuple):
    until_s: float
    #: Its keys are the clients whose answers would end the wait sooner.
    clients: MutableMapping[int, Any]


Waiting = Generator[Wait, Event | None, T]


def run_to_end(transport: Transport, work: Waiting[T]) -> T:
    event = None
    while True:
        try:
            wait = work.send(event)
        except StopIteration as end:
            result: T = end.value
            return result
        event = transport.next_event(wait.until_s)


def side_by_side(works: Sequence[Waiting[T]]) -> Waiting[list[T]]:
    """Run several on one clock. Each goes on as soon as its own wait is over."""
    if len(works) == 1:
        return [(yield from works[0])]
    waits: dict[int, Wait] = {}
    results: dict[int, T] = {}

    def advance(number: int, event: Event | None) -> None:
        try:
            waits[number] = works[number].send(event)
        except StopIteration as end:
            waits.pop(number, None)
            results[number] = end.value

    for number in range(len(works)):
        advance(number, None)
    while waits:
        number = min(waits, key=lambda number: (waits[number].until_s, number))
        event = yield Wait(waits[number].until_s, ChainMap(*(wait.clients for wait in waits.values())))
        if event is not None:
            number = next(number for number, wait in waits.items() if event.task.client in wait.clients)
        advance(number, event)
    return [results[number] for number in range(len(works))]
