"""Simulated clients' state: in memory as far as a budget allows, and beyond that on disk.

A client's state after round R is the file `CLIENT-R`, which is never changed. A checkpoint writes those that are not
yet on the disk, so its cost follows the clients that trained since the last one. A resume takes each client's newest
file up to the checkpoint's round, and deletes the rest.
"""

from __future__ import annotations

import os
import re
import shutil
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fedplat.clients.state.base import STATE_FORMAT, from_format_1
from fedplat.clients.state.ledger import SimulatedLedger
from fedplat.core.errors import InputError, RunError
from fedplat.core.run_format import CHECKPOINT
from fedplat.core.serialization import load_values, save_values
from fedplat.pipeline.base import State

#: A client and a round.
Key = tuple[int, int]
#: The round in the key of a pending state, which lasts only until its task is committed.
_PENDING = 0
_NAME = re.compile(r"(\d+)-(\d+)\.safetensors")
_CLIENTS_A_FOLDER = 1000


def _size(state: State) -> int:
    return sum(array.nbytes for array in state.values())


def _hash(key: Key) -> int:
    return zlib.crc32(repr(key).encode())


class SpillingStore:
    def __init__(self, folder: Path, budget_bytes: float, round: int, saved: Mapping[str, Any]) -> None:
        """Go on from the checkpoint of `round`, which holds `saved`. With none, whatever is in `folder` is deleted."""
        self._folder, self._budget_bytes = folder, budget_bytes
        self._cache: OrderedDict[Key, State] = OrderedDict()
        self._sizes: dict[Key, int] = {}
        self._cached_bytes = 0
        #: The round of each client's present state, and a sum of their hashes that shows if a file is lost.
        self._rounds: dict[int, int] = {}
        self._digest = 0
        #: States of this round and earlier do not count.
        self._floor: int = saved.get("floor", 0)
        self._unwritten: set[Key] = set()
        #: Files that no checkpoint relies on yet, and files that only the last checkpoint still relies on.
        self._fresh: set[Key] = set()
        self._superseded: list[Key] = []
        self._round, self._saved_digest = round, saved.get("digest", 0)
        self.ledger = SimulatedLedger(saved)

    def _path(self, key: Key) -> Path:
        return self._folder / str(key[0] // _CLIENTS_A_FOLDER) / f"{key[0]}-{key[1]}.safetensors"

    def reopen(self) -> None:
        """Find the checkpoint's states on the disk. A run that has no rounds left does without."""
        round, digest = self._round, self._saved_digest
        names = (_NAME.fullmatch(path.name) for path in self._folder.glob("*/*"))
        keys = sorted((int(name[1]), int(name[2])) for name in names if name)
        self._rounds = {client: when for client, when in keys if self._floor < when <= round}
        self._digest = sum(map(_hash, self._rounds.items()))
        if self._digest != digest:
            raise InputError(
                f"{self._folder} lacks some of the clients' state that the checkpoint relies on. Restore it, or "
                f"delete {CHECKPOINT} to start over."
            )
        for client, when in keys:
            if self._rounds.get(client) != when:
                self._path((client, when)).unlink()
        if not self._rounds:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def clients(self) -> list[int]:
        """Those that have kept anything."""
        return sorted(self._rounds)

    def kept(self, client: int) -> State:
        """The client's state, which is not to be changed."""
        if client not in self._rounds:
            return {}
        key = client, self._rounds[client]
        return self._cache[key] if key in self._cache else self._read(key)

    def keep(self, client: int, round: int, state: State) -> None:
        self._forget(client)
        if state:
            self._rounds[client] = round
            self._digest += _hash((client, round))
            self._put((client, round), state)

    def put_pending(self, client: int, state: State) -> None:
        self._put((client, _PENDING), state)

    def take_pending(self, client: int) -> State | None:
        key = client, _PENDING
        if key not in self._cache and key not in self._fresh:
            return None
        state = self._cache[key] if key in self._cache else self._read(key)
        self._drop(key)
        return state

    def forget_until(self, round: int) -> None:
        self._floor = round
        for client in [client for client, when in self._rounds.items() if when <= round]:
            self._forget(client)

    @contextmanager
    def checkpointing(self) -> Iterator[dict[str, Any]]:
        """Pending states are left out. A resume makes them again, with the tasks that were in flight."""
        for key in [key for key in self._unwritten if key[1] != _PENDING]:
            self._write(key, self._cache[key])
        for key in [key for key in self._fresh if key[1] != _PENDING]:
            with self._path(key).open("ab") as file:
                os.fsync(file.fileno())
            self._fresh.remove(key)
        yield {"digest": self._digest, "floor": self._floor} | self.ledger.saved()
        while self._superseded:
            self._path(self._superseded.pop()).unlink(missing_ok=True)

    def _put(self, key: Key, state: State) -> None:
        self._cached_bytes += (size := _size(state)) - self._sizes.get(key, 0)
        self._cache[key], self._sizes[key] = state, size
        self._unwritten.add(key)
        while self._cached_bytes > self._budget_bytes:
            oldest, evicted = self._cache.popitem(last=False)
            self._cached_bytes -= self._sizes.pop(oldest)
            if oldest in self._unwritten:
                self._write(oldest, evicted)

    def _forget(self, client: int) -> None:
        if client in self._rounds:
            key = client, self._rounds.pop(client)
            self._digest -= _hash(key)
            self._drop(key)

    def _drop(self, key: Key) -> None:
        self._cache.pop(key, None)
        self._cached_bytes -= self._sizes.pop(key, 0)
        if key in self._unwritten:
            self._unwritten.remove(key)
        elif key in self._fresh:
            self._fresh.remove(key)
            self._path(key).unlink(missing_ok=True)
        else:
            self._superseded.append(key)

    def _write(self, key: Key, state: State) -> None:
        self._path(key).parent.mkdir(parents=True, exist_ok=True)
        # A simulator on a GPU keeps tensors there.
        arrays = {name: one.cpu().numpy() if isinstance(one, torch.Tensor) else one for name, one in state.items()}
        save_values(self._path(key), arrays, STATE_FORMAT, durable=False)
        self._unwritten.remove(key)
        self._fresh.add(key)

    def _read(self, key: Key) -> State:
        path, cpu = self._path(key), torch.device("cpu")
        try:
            return load_values(path, STATE_FORMAT, "client's state", cpu, [from_format_1], f"delete {CHECKPOINT}")
        except InputError as error:
            raise RunError(str(error)) from error
