"""Notices when a deployment's rounds bring nothing, so that it stops with the cause and does not run to its end."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fedplat.core.errors import RunError

#: A run stops once every task of this many rounds in a row has raised.
_BROKEN_ROUNDS = 3


def listed(clients: Sequence[int], most: int = 10) -> str:
    numbers = ", ".join(map(str, clients[:most])) + (
        f" and {len(clients) - most:,} more" if len(clients) > most else ""
    )
    return f"client{'s' * (len(clients) != 1)} {numbers}"


class ReplyWatch:
    def __init__(self) -> None:
        #: The rounds in which a task has raised since the last reply, and what each such client said.
        self._broken_rounds: set[int] = set()
        self.raised: dict[int, str] = {}
        #: Why each client's latest task brought nothing to use, since the last reply that came whole.
        self._unheard: dict[int, str] = {}
        self._heard_round = 0

    def note_answer(self) -> None:
        """A client got through a task, whatever its reply is worth."""
        self._broken_rounds, self.raised = set(), {}

    def note_heard(self, round: int) -> None:
        self._unheard, self._heard_round = {}, round

    def note_unheard(self, round: int, clients: Iterable[int], cause: str, has_raised: bool = False) -> None:
        causes = dict.fromkeys(clients, cause)
        if round != self._heard_round:
            self._unheard |= causes
        if has_raised:
            self._broken_rounds.add(round)
            self.raised |= causes

    def check_working(self, available: int) -> None:
        """Do not use up a run's rounds while nothing can train."""
        broken = sorted(self.raised)
        if len(self._broken_rounds) >= _BROKEN_ROUNDS and len(broken) >= min(available, 10):
            raise RunError(
                f"every task of the last {len(self._broken_rounds)} rounds failed, on {listed(broken)}. "
                f"Client {broken[0]}: {self.raised[broken[0]].rstrip('.')}."
            )

    def check_heard(self, is_ending: bool) -> None:
        """A run must not end as trained, or as diverged, if nothing of the clients' training arrived."""
        if is_ending and self._unheard:
            client, cause = min(self._unheard.items())
            raise RunError(
                f"no usable reply came from {listed(sorted(self._unheard))}. Client {client}: {cause.rstrip('.')}. "
                "Look at the links, the clients' logs, the schedule's deadline and deploy.task_s."
            )
