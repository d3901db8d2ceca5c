"""Carries objects between a hub or a site and a process of its own. A large payload goes as its open file."""

from __future__ import annotations

import io
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedplat.core import spool
from fedplat.flower.protocol.payload import Payload


class Closed:
    """The last thing that a channel delivers."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.large: dict[Payload, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, Payload) and (len(value) > spool.SMALL_BYTES or not isinstance(value.data, bytes)):
            return self.large.setdefault(value, len(self.large))
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, large: list[Payload]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._large = large

    def persistent_load(self, place: int) -> Payload:
        return self._large[place]


class Channel:
    """Both ends are this program, so nothing from another machine is ever unpickled."""

    def __init__(self, connection: Connection, folder: Path, deliver: Callable[[Any], object]) -> None:
        """`deliver` is called from a thread, which keeps reading so that neither end ever waits for the other."""
        self._connection, self._folder, self._deliver = connection, folder, deliver
        self._lock = threading.Lock()
        self._reader = threading.Thread(target=self._read_all, name="channel", daemon=True)
        self._reader.start()

    def send(self, value: object) -> None:
        """If the other end has gone, its `Closed` says so."""
        (pickler := _Pickler(pickled := io.BytesIO())).dump(value)
        stored = [
            own.data if spool.file_of(own.data) else spool.stored([own.data], self._folder) for own in pickler.large
        ]
        with self._lock, suppress(OSError):
            self._connection.send([own.piece_ids for own in pickler.large])
            for file in filter(None, map(spool.file_of, stored)):
                reduction.send_handle(self._connection, file.fileno(), 0)
            self._connection.send_bytes(pickled.getbuffer())

    def join(self) -> None:
        """Wait for all that the other end sent before it closed."""
        self._reader.join()

    def _read_all(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._deliver(self._read())
        with self._lock:
            self._connection.close()
        self._deliver(Closed())

    def _read(self) -> object:
        payloads = [
            Payload(spool.mapped(os.fdopen(reduction.recv_handle(self._connection), "rb")), piece_ids)
            for piece_ids in self._connection.recv()
        ]
        return _Unpickler(self._connection.recv_bytes(), payloads).load()
