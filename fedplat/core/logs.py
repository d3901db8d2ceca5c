"""Notices go to the logger `fedplat`. What happens to a deployment's clients goes to its child `fedplat.events`."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    log = logging.getLogger("fedplat")
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


class _Collector(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextmanager
def collected(level: int, *, alone: bool = False) -> Iterator[list[logging.LogRecord]]:
    """The notices from `level` up. With `alone`, nobody else hears them."""
    log, collector = logging.getLogger("fedplat"), _Collector(level)
    before = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [*([] if alone else log.handlers), collector], log.propagate and not alone
    log.setLevel(min(level, log.getEffectiveLevel()))
    try:
        yield collector.records
    finally:
        log.handlers, log.propagate = before[:2]
        log.setLevel(before[2])
