"""When to wait longer for clients that have not been answering in time."""

from __future__ import annotations

from typing import Any


class Patience:
    """A view of a planner's state.

    A device that is too slow for every round looks like one that has dropped out. So after the first, second, fourth,
    eighth and so on of the rounds that lost a client, rounds wait twice as long as any has waited in vain. A slow
    device is then heard, and planned for from then on. If they are dropouts, few rounds pay for the wait.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self._own: dict[str, Any] = state.setdefault(
            "patience", {"lossy_rounds": 0, "last_lossy": 0, "waited_s": 0.0, "awaited": 0}
        )

    def wait_s(self, cohort_size: int) -> float:
        """The least that the round being planned should wait."""
        own = self._own
        is_due = own["lossy_rounds"].bit_count() == 1
        own["awaited"] = cohort_size if is_due else 0
        return 2 * float(own["waited_s"]) if is_due else 0.0

    def note_replies(self, round: int, count: int) -> None:
        # A longer wait that ends in the news of a dropout has had its turn too.
        if count < self._own["awaited"]:
            self._count(round)

    def note_late(self, round: int, waited_s: float) -> None:
        self._own["waited_s"] = max(self._own["waited_s"], waited_s)
        self._count(round)

    def _count(self, round: int) -> None:
        if self._own["last_lossy"] != round:
            self._own.update(lossy_rounds=self._own["lossy_rounds"] + 1, last_lossy=round)
