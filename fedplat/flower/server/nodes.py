"""Which nodes are connected to a gateway. A node stays so for as long as it keeps being heard."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

#: Of `silence_s`, the share that a node whose connection closed has for coming back. It has 2 s at least.
_GRACE_SHARE, _GRACE_S = 2 / 15, 2.0
#: A node that is this late with its next poll gives way to another that has its key.
_STALE_S = 6.0


@dataclass(eq=False)
class Node:
    #: The client that its key is for, or where there are no keys, the key that it made up.
    identity: int | bytes
    silence_s: float
    id: int = field(default_factory=lambda: secrets.randbits(62) + 2)
    #: When it is next due to be heard, and when it closed its connection without a word.
    due_s: float = field(default_factory=time.monotonic)
    cut_s: float | None = None
    news: str = ""
    #: Has its open poll answered. Any thread may call it.
    wake: Callable[[], object] = lambda: None

    @property
    def owner(self) -> int | None:
        return self.identity if isinstance(self.identity, int) else None

    def hear(self, next_in_s: float = 0.0) -> None:
        self.due_s, self.cut_s = time.monotonic() + next_in_s, None

    def is_gone(self, now_s: float) -> bool:
        if self.cut_s is None:
            return now_s > self.due_s + self.silence_s
        return now_s > self.cut_s + min(max(_GRACE_SHARE * self.silence_s, _GRACE_S), self.silence_s)


class Nodes:
    """The gateway's thread changes it, and any may read it."""

    def __init__(self, silence_s: float, on_change: Callable[[], None], on_leave: Callable[[Node], None]) -> None:
        self.silence_s, self._on_change, self._on_leave = silence_s, on_change, on_leave
        self._by_id: dict[int, Node] = {}
        self._by_identity: dict[int | bytes, Node] = {}
        self._listed: Mapping[int, int | None] | None = None
        self._swept_s, self._lock = time.monotonic(), threading.Lock()

    def __len__(self) -> int:
        return len(self._by_id)

    def get(self, node: int) -> Node | None:
        return self._by_id.get(node)

    def of(self, identity: int | bytes) -> Node | None:
        return self._by_identity.get(identity)

    def all(self) -> list[Node]:
        with self._lock:
            return list(self._by_id.values())

    def listed(self) -> Mapping[int, int | None]:
        with self._lock:
            if self._listed is None:
                self._listed = {node.id: node.owner for node in self._by_id.values()}
            return self._listed

    def activate(self, identity: int | bytes) -> Node | None:
        """None while another node with the same key seems to be alive."""
        if before := self.of(identity):
            if before.cut_s is None and time.monotonic() < before.due_s + min(_STALE_S, before.silence_s):
                return None
            self.remove(before)
        node = Node(identity, self.silence_s)
        with self._lock:
            self._by_id[node.id] = self._by_identity[identity] = node
            self._listed = None
        self._on_change()
        return node

    def remove(self, node: Node) -> None:
        with self._lock:
            if self._by_id.pop(node.id, None) is None:
                return
            del self._by_identity[node.identity]
            self._listed = None
        self._on_leave(node)
        self._on_change()
        node.wake()

    def sweep(self, every_s: float) -> None:
        """Remove those that have gone. Time in which this process could not listen does not count against any."""
        now_s = time.monotonic()
        deaf_s, self._swept_s = max(now_s - self._swept_s - 2 * every_s, 0.0), now_s
        for node in self.all():
            if deaf_s:
                node.due_s = max(node.due_s, min(node.due_s + deaf_s, now_s))
                node.cut_s = node.cut_s and min(node.cut_s + deaf_s, now_s)
            if node.is_gone(now_s):
                self.remove(node)
