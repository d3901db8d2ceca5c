"""What a running server tells `fedplat status` of its round and its clients."""

from __future__ import annotations

import os
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from fedplat.core.status import ClientStatus, ServerStatus
from fedplat.core.status_file import posted
from fedplat.flower.server.roster import Member, Roster


@dataclass
class StatusFile:
    rounds: int
    #: How many are expected.
    clients: int
    #: None until there is a model to greet clients with.
    roster: Roster | None = None
    round: int = 0
    address: str | None = None
    health: str | None = None
    accuracy: float | None = None
    waiting: bool = True
    #: The training rows of each client that has summed up its table, until there is a roster.
    summed_up: dict[int, int] = field(default_factory=dict)

    def status(self) -> ServerStatus:
        clients = [_client(*entry) for entry in sorted(self.roster.members.copy().items())] if self.roster else []
        clients += [_summed_up_client(*entry) for entry in sorted(self.summed_up.copy().items())]
        return ServerStatus(
            pid=os.getpid(),
            written_at=time.time(),
            address=self.address,
            health=self.health,
            state="waiting" if self.waiting else "training",
            round=self.round,
            rounds=self.rounds,
            accuracy=self.accuracy,
            expected_clients=self.clients,
            clients=clients,
        )

    def posted(self, folder: Path) -> AbstractContextManager[None]:
        return posted(folder, self.status)


def _summed_up_client(client: int, rows: int) -> ClientStatus:
    unknown = dict.fromkeys(ClientStatus.model_fields)
    known = {"client": client, "device": "", "state": "idle", "samples": rows, "trouble": ""}
    return ClientStatus.model_validate(unknown | known)


def _client(client: int, member: Member) -> ClientStatus:
    task, reply = member.task, member.reply
    return ClientStatus(
        client=client,
        device=member.device,
        state="gone" if member.node is None else "training" if member.busy else "idle",
        samples=member.introduction.samples,
        samples_per_s=reply.work.seen / reply.compute_s if reply and reply.compute_s > 1e-9 else None,
        transfer_s=reply.download_s + reply.upload_s if reply else None,
        round=task.round if task else None,
        batch_size=int(task.plan.batch_size) if task else None,
        steps=int(task.plan.steps) if task else None,
        lr=float(task.plan.lr) if task else None,
        budget_s=task.plan.budget_s if task else None,
        trouble=member.trouble,
    )
