"""The hours in which a site works, as in "Mon-Fri 18:00-06:00". They go by the site's own clock and time zone."""

from __future__ import annotations

import datetime
import re
from typing import NamedTuple

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_FORM = re.compile(r"(?:([a-z]+)(?:-([a-z]+))?)? ?(?:(\d\d?):(\d\d)-(\d\d?):(\d\d))?", re.ASCII)


class Window(NamedTuple):
    #: The days on which it opens, where Monday is 0. It may close on the next.
    days: frozenset[int]
    start_minute: int
    minutes: int

    @classmethod
    def parse(cls, text: str) -> Window:
        """Raises ValueError."""
        tidy = re.sub(r" ?[-\u2010-\u2015] ?", "-", " ".join(text.lower().split()))
        if not tidy or (match := _FORM.fullmatch(tidy)) is None:
            raise ValueError(text)
        first = _day(match[1] or "monday")
        count = (_day(match[2] or match[1] or "sunday") - first) % 7 + 1
        start, end = (_minute(*match.group(n, n + 1)) for n in (3, 5)) if match[3] else (0, _DAY_MINUTES)
        if start in (end, _DAY_MINUTES):
            raise ValueError(text)
        days = frozenset((first + day) % 7 for day in range(count))
        return cls(days, start, (end - start) % _DAY_MINUTES or _DAY_MINUTES)

    def holds(self, moment: datetime.datetime) -> bool:
        since = 60 * moment.hour + moment.minute - self.start_minute
        return (moment.weekday() - (since < 0)) % 7 in self.days and since % _DAY_MINUTES < self.minutes


def _day(name: str) -> int:
    (day,) = (number for number, day in enumerate(_DAYS) if len(name) >= 3 and day.startswith(name))
    return day


def _minute(hour: str, minute: str) -> int:
    if int(minute) > 59 or (total := 60 * int(hour) + int(minute)) > _DAY_MINUTES:
        raise ValueError(hour)
    return total
