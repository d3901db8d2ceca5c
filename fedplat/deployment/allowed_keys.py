"""A running server's view of the keys that are allowed. It follows their folder, which commands change."""

from __future__ import annotations

import re
import time
from contextlib import suppress

from fedplat.core.errors import InputError
from fedplat.core.files import write_atomically
from fedplat.deployment.certificates import is_public_key
from fedplat.deployment.keys import ALLOWED, Keys

_RESCAN_S = 0.5
#: A folder's date may be this coarse, so one that is as fresh can hide a later change.
_COARSEST_NS = 2e9


class AllowedKeys:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self._clients: dict[bytes, int] = {}
        self._next: set[bytes] = set()
        self._lost: set[int] = set()
        self._scanned_s, self._dated_ns, self._is_settled = -_RESCAN_S, -1, False

    def client_of(self, key: bytes) -> int | None:
        """A new key works at once, and a revoked one stops within a second."""
        self._follow(is_urgent=key not in self._clients)
        return self._clients.get(key)

    def lost(self) -> set[int]:
        """The clients that have lost their last key since this was last asked."""
        self._follow(is_urgent=False)
        lost, self._lost = self._lost, set()
        return lost

    def check_unused(self, key: bytes) -> None:
        if not is_public_key(key):
            raise InputError("the key is not a P-384 public key")
        if key in self._clients or self.keys.revoked_client_of(key) is not None:
            raise InputError("the key has been used here before")

    def replace(self, client: int, key: bytes) -> None:
        """Make it the client's only key. Call it while the keys are `writing`."""
        self.keys.retire(client)
        write_atomically(self.keys.key_path(client), key)
        self._keep_only(client, key)

    def add_next(self, client: int, key: bytes) -> None:
        if self._clients.get(key) == client:
            return
        with self.keys.writing():
            self.check_unused(key)
            # It may have been revoked since the folder was last read.
            if not self.keys.key_path(client).exists():
                raise InputError("its key is revoked")
            write_atomically(self.keys.key_path(client, is_next=True), key)
        self._clients[key] = client
        self._next.add(key)

    def promote(self, key: bytes) -> bool:
        """If it is a client's next key, it now takes the place of the one before. Returns whether it did."""
        if key not in self._next:
            return False
        client = self._clients[key]
        with self.keys.writing():
            if (path := self.keys.key_path(client, is_next=True)).read_bytes() != key:
                return False
            self.keys.retire(client, keeps_next=True)
            path.replace(self.keys.key_path(client))
        self._next.discard(key)
        self._keep_only(client, key)
        return True

    def _keep_only(self, client: int, key: bytes) -> None:
        for before in [known for known, owner in self._clients.items() if owner == client]:
            del self._clients[before]
        self._clients[key] = client

    def _follow(self, is_urgent: bool) -> None:
        is_due = time.monotonic() > self._scanned_s + _RESCAN_S
        if not (is_due or is_urgent):
            return
        folder, dated_ns = self.keys.folder / ALLOWED, 0
        with suppress(OSError):
            dated_ns = folder.stat().st_mtime_ns
        if dated_ns == self._dated_ns and (self._is_settled or not is_due):
            return
        self._dated_ns, self._is_settled = dated_ns, time.time_ns() > dated_ns + _COARSEST_NS
        before, self._clients, self._next = set(self._clients.values()), {}, set()
        for path in folder.glob("*.pub"):
            with suppress(OSError):
                if match := re.fullmatch(r"(\d+)(-\w+)?", path.stem, re.ASCII):
                    self._clients[key := path.read_bytes().replace(b"\r", b"")] = int(match[1])
                    self._next.update([key] * (match[2] == "-next"))
        self._lost |= before - set(self._clients.values())
        self._scanned_s = time.monotonic()
