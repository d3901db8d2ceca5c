"""When each client is online: by the time of day, or by a trace."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedplat.core import seeding
from fedplat.core.errors import InputError
from fedplat.simulation.fleet import Availability
from fedplat.simulation.tie import Ties

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
#: A window with less than this left is over. Otherwise rounding could leave a client online for no time, for ever.
_LEAST_S = 1e-6
#: A window that opens this soon is open, whatever rounding did to the clock.
SLACK_S = 1e-7
#: Well above any rounding of a window's ends.
_MARGIN_S = 1e-3
#: The roll watches this share of the clients, which are those whose windows open or close next.
_WATCHED_SHARE = 1 / 64
#: If a larger share of the clients come or go at once, a pass over all is the quicker.
_FEW_SHARE = 1 / 1000


class OnlineTimes(Protocol):
    def window(self, clients: Ints, now_s: float) -> tuple[Floats, Floats]:
        """When each client's window opens and closes: the one that it is in, or else its next."""


class Daily:
    """Each client is online for the same hours of every day, or never."""

    def __init__(self, settings: Availability, seed: int, ties: Ties) -> None:
        self._settings, self._seed, self._ties = settings, seed, ties

    def window(self, clients: Ints, now_s: float) -> tuple[Floats, Floats]:
        own, hour_s = self._settings, self._settings.day_s / 24
        ties, draws = self._ties, seeding.normal(self._seed, "online", 0, clients)[0]
        middles = own.peak_hour + own.spread_hours * ties.normal(ties.availability, clients, draws)
        first_close = (middles + own.hours / 2 - own.start_hour) * hour_s
        closes = first_close + (np.floor((now_s + _LEAST_S - first_close) / own.day_s) + 1) * own.day_s
        opens = closes - own.hours * hour_s
        if own.never:
            is_away = (
                ties.uniform(ties.availability, clients, seeding.uniform(self._seed, "never", 0, clients))
                > 1 - own.never
            )
            return np.where(is_away, np.inf, opens), np.where(is_away | (own.hours == 24), np.inf, closes)
        return opens, closes


class Trace:
    """The trace's devices, in the order of their names, are dealt to clients 0, 1, 2... and then dealt again."""

    def __init__(self, path: Path, period_s: float | None) -> None:
        devices, starts, ends = _read(path)
        self._count, self._period_s = int(devices.max()) + 1, period_s or float(ends.max())
        if not 0 < ends.max() <= self._period_s:
            raise InputError(f"{path}: its windows should end after 0 s, and within fleet.availability.period_s.")
        # Each device's two periods follow the last one's on one line, where one search finds any window. Two let a
        # window that runs over the period's end join the next one's first.
        devices, starts, ends = devices[ends > starts], starts[ends > starts], ends[ends > starts]
        shifts = np.concatenate([(4 * devices + repeat) * self._period_s for repeat in (0, 1)])
        order = np.argsort(opens := np.tile(starts, 2) + shifts, kind="stable")
        opens, closes = opens[order], np.maximum.accumulate((np.tile(ends, 2) + shifts)[order])
        is_first = np.append(True, opens[1:] > closes[:-1] + _LEAST_S)[: len(opens)]
        self._opens, self._closes = np.append(opens[is_first], np.inf), np.append(closes[np.roll(is_first, -1)], np.inf)

    def window(self, clients: Ints, now_s: float) -> tuple[Floats, Floats]:
        began_s = now_s // self._period_s * self._period_s
        origins = 4 * (clients % self._count) * self._period_s
        places = np.searchsorted(self._closes, origins + (now_s - began_s + _LEAST_S), side="right")
        opens, closes = self._opens[places] - origins, self._closes[places] - origins
        is_own, is_endless = opens < 3 * self._period_s, closes >= opens + 1.5 * self._period_s
        return np.where(is_own, opens + began_s, np.inf), np.where(is_own & ~is_endless, closes + began_s, np.inf)


class OnlineClients:
    """Who is online, as the clock goes forward. A client's window is worked out again only once it opens or closes."""

    def __init__(self, times: OnlineTimes, clients: Ints) -> None:
        self.clients, self._times, self._online = clients, times, clients[:0]
        self._is_online, self._due_s = np.zeros(len(clients), bool), np.full(len(clients), -np.inf)
        #: The places of all clients that are due by `_watched_until_s`, and when each of those is.
        self._watched, self._watched_due_s = np.zeros(0, np.int64), np.zeros(0)
        self._watched_until_s = self._first_due_s = -np.inf

    def online(self, now_s: float) -> Ints:
        if (soon_s := now_s + _MARGIN_S) > self._watched_until_s:
            self._watch(soon_s)
        if soon_s >= self._first_due_s:
            among_watched = np.flatnonzero(self._watched_due_s <= soon_s)
            due = self._watched[among_watched]
            opens, closes = self._times.window(self.clients[due], now_s)
            is_online = opens <= now_s + SLACK_S
            changed = due[is_online != self._is_online[due]]
            self._is_online[due] = is_online
            self._due_s[due] = self._watched_due_s[among_watched] = np.where(is_online, closes, opens)
            self._first_due_s = self._watched_due_s.min(initial=np.inf)
            if len(changed) > _FEW_SHARE * len(self.clients):
                self._online = self.clients.compress(self._is_online)
            elif len(changed):
                self._online = _toggled(self._online, self.clients[changed], self._is_online[changed])
        return self._online

    def _watch(self, soon_s: float) -> None:
        sample = self._due_s[:: len(self._due_s) // 4096 + 1]
        later = np.sort(sample[(soon_s < sample) & (sample < np.inf)])
        until_s = later[int(_WATCHED_SHARE * len(later))] if len(later) else self._due_s.min(initial=np.inf)
        self._watched_until_s = max(until_s, soon_s)
        self._watched = np.flatnonzero(self._due_s <= self._watched_until_s)
        self._watched_due_s = self._due_s[self._watched]
        self._first_due_s = self._watched_due_s.min(initial=np.inf)


def _toggled(online: Ints, clients: Ints, have_come: NDArray[np.bool_]) -> Ints:
    """With a few ascending `clients` that have come or gone, in one copy of the others."""
    pieces, start = [], 0
    for number, place in enumerate(np.searchsorted(online, clients).tolist()):
        has_come = int(have_come[number])
        pieces += [online[start:place], clients[number : number + has_come]]
        start = place + 1 - has_come
    return np.concatenate([*pieces, online[start:]])


def _read(path: Path) -> tuple[Ints, Floats, Floats]:
    from fedplat.data.tables.cells import Cells
    from fedplat.data.tables.read import ReadOptions, read_sheet

    cells = Cells(sheet := read_sheet(path, ReadOptions(names := ("client", "start_s", "end_s"))), None)
    client, *times = (sheet.find(name, "a trace") for name in names)
    cells.choose_decimal(times, None)
    sheet.refuse_sums(client)
    devices = cells.clients(client)
    starts, ends = (cells.numbers(place, "It should be seconds.") for place in times)
    if not len(starts):
        raise InputError(f"{path} has no rows.")
    if (wrong := ~((starts >= 0) & (ends >= starts))).any():
        where = sheet.where(int(wrong.argmax()), times[0])
        raise InputError(f"{where}: a row needs a start_s from 0, and an end_s that is no earlier.")
    return devices.ranks(), starts, ends


def online_times_of(settings: Availability, seed: int, ties: Ties) -> OnlineTimes | None:
    if settings.trace is not None:
        return Trace(Path(settings.trace), settings.period_s)
    return Daily(settings, seed, ties) if settings.varies else None
