"""The tasks that outlast a round under an asynchronous schedule, with the models that they started from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fedplat.core.messages import Plan, Task
from fedplat.core.transport import Transport
from fedplat.core.weights import Weights

#: Sends tasks that start from a version of the model.
Submit = Callable[[Sequence[Task], Weights], None]


@dataclass
class InFlight:
    #: By client, in the order of sending.
    tasks: dict[int, Task] = field(default_factory=dict)
    versions: dict[int, Weights] = field(default_factory=dict)
    #: Clients whose updates were refused since the last step. A fast one must not fill every round with those.
    benched: list[int] = field(default_factory=list)
    #: False after a resume, until the tasks have been sent again.
    are_out: bool = True
    #: How long the planner last meant a round to be.
    round_s: float | None = None
    #: The longest that a task has been out before it was known to have failed.
    noticed_s: float = 0.0

    @property
    def down_bytes(self) -> int:
        return sum(task.down_bytes for task in self.tasks.values())

    def send(self, tasks: Sequence[Task], weights: Weights, submit: Submit) -> None:
        for task in tasks:
            self.tasks[task.client], self.versions[task.version] = task, weights
        submit(tasks, weights)

    def resume(self, submit: Submit) -> None:
        """Call it when a round begins."""
        if not self.tasks:
            self.benched = []
        if not self.are_out:
            self.are_out = True
            for task in list(self.tasks.values()):
                self.send([task], self.versions[task.version], submit)

    def forget_unused(self) -> None:
        self.versions = {task.version: self.versions[task.version] for task in self.tasks.values()}

    def abandon(self, round: int, transport: Transport) -> None:
        if self.tasks and self.are_out:
            transport.cancel(tasks := list(self.tasks.values()))
            transport.commit(round, tasks, (), {})
        self.tasks, self.versions = {}, {}

    def saved(self) -> dict[str, Any]:
        return {
            # A rounded model is made again from its version.
            "tasks": [
                asdict(task) | ({"catch_up": None} if task.plan.down_bits else {}) for task in self.tasks.values()
            ],
            "round_s": self.round_s,
            "noticed_s": self.noticed_s,
            "benched": self.benched,
            "versions": [vars(weights) for weights in self.versions.values()],
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> InFlight:
        tasks = (Task(**task | {"plan": Plan(**task["plan"])}) for task in saved.get("tasks", ()))
        versions = (Weights(**weights) for weights in saved.get("versions", ()))
        return cls(
            {task.client: task for task in tasks},
            {weights.version: weights for weights in versions},
            saved.get("benched", []),
            False,
            saved.get("round_s"),
            saved.get("noticed_s", 0.0),
        )
