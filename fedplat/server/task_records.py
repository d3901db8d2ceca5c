"""Turns a group's exchanges into a record for each of its tasks."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedplat.core.messages import Account, EdgeReply, EdgeTask, Failure, Plan, Reply, Task
from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.transport import Population
from fedplat.core.work import Work, samples_seen
from fedplat.server.contributions import Contributions
from fedplat.strategies.schedules import Exchange


class Outcomes(NamedTuple):
    """What the server made of a group's updates."""

    round: int
    #: When the round began.
    origin_s: float
    cluster: int | None
    #: The version that the updates were applied to; None unless the schedule is asynchronous.
    version: int | None
    losses: Mapping[int, float]
    used: Collection[int]
    refused: Mapping[int, str]
    contributions: Contributions | None = None
    #: Why no update could be used.
    void: str = ""


@dataclass(slots=True)
class _Share:
    """One client's share of an exchange."""

    task: Task
    reply: Reply | None
    failure: Failure | None
    busy_s: float


def account_of(exchanges: Sequence[Exchange], outcomes: Outcomes, population: Population) -> Account:
    first, account = exchanges[0], Account()
    shares, *later = map(_shares, exchanges)
    contributions = outcomes.contributions if outcomes.used else None
    weights, norms = (contributions.weights(), contributions.norms()) if contributions else ({}, {})
    if first.tasks and isinstance(first.tasks[0], EdgeTask):
        for edge, share in shares.items():
            account.extend(relayed := _relayed(share, population))
            for record in relayed.records:
                if record.weight is not None:
                    record.weight *= weights.get(edge, 0.0)
        return account
    clients = list(shares)
    for client, samples, device in zip(
        clients, population.samples(clients), population.device_names(clients), strict=True
    ):
        further = [exchange[client] for exchange in later if client in exchange] if later else ()
        account.records.append(record := _record(shares[client], further, samples, device, outcomes))
        if record.outcome is Outcome.AGGREGATED:
            record.weight, record.norm = weights.get(client), norms.get(client)
    account.replies = [replace(reply, upload=None) if reply.upload else reply for reply in first.in_order()]
    account.late = [(list(first.unanswered.values()), first.end_s - first.start_s)]
    return account


def blank_record(round: int, client: int, samples: int, device: str, plan: Plan, done: Plan | Work) -> TaskRecord:
    """The record of a task of which nothing was heard, but perhaps what was `done`."""
    return TaskRecord(
        round=round,
        client=client,
        device=device,
        outcome=Outcome.DROPPED,
        samples=samples,
        batch_size=done.batch_size,
        steps=done.steps,
        epochs=samples_seen(samples, done.batch_size, done.steps) / samples,
        lr=done.lr,
        budget_s=plan.budget_s,
        budget_bytes=plan.budget_bytes,
        busy_s=0.0,
        width=plan.width,
        down_bits=plan.down_bits,
    )


def _shares(exchange: Exchange) -> dict[int, _Share]:
    replies = {reply.task.client: reply for reply in exchange.replies}
    failures = {failure.task.client: failure for failure in exchange.failures}
    shares = {}
    for task in exchange.tasks:
        reply, failure = replies.get(task.client), failures.get(task.client)
        left_s = reply.at_s if reply else failure.left_s if failure else exchange.end_s
        shares[task.client] = _Share(task, reply, failure, left_s - task.sent_s)
    return shares


def _record(first: _Share, further: Sequence[_Share], samples: int, device: str, outcomes: Outcomes) -> TaskRecord:
    """From the client's share of each exchange that it took part in."""
    task, reply = first.task, first.reply
    record = blank_record(outcomes.round, task.client, samples, device, task.plan, reply.work if reply else task.plan)
    record.outcome, record.cause = _outcome(further[-1] if further else first, outcomes)
    record.busy_s, record.start_s = first.busy_s, task.sent_s - outcomes.origin_s
    record.down_bytes, record.loss = task.down_bytes, outcomes.losses.get(task.client)
    record.cluster, record.inner = outcomes.cluster, task.inner
    if outcomes.version is not None:
        record.staleness = outcomes.version - task.version
    if reply:
        record.download_s, record.probe_s = reply.download_s, reply.probe_s
        record.compute_s, record.upload_s, record.up_bytes = reply.compute_s, reply.upload_s, reply.up_bytes
    for share in further:
        record.second_s = (record.second_s or 0.0) + share.busy_s
        record.busy_s += share.busy_s
        record.down_bytes += share.task.down_bytes
        record.up_bytes += share.reply.up_bytes if share.reply else 0
    return record


def _outcome(last: _Share, outcomes: Outcomes) -> tuple[Outcome, str]:
    client, exchange = last.task.client, last.task.exchange
    where = "" if not exchange else "in the second exchange" if exchange == 1 else f"in exchange {exchange + 1}"
    if client in outcomes.used:
        # A secure sum holds its update, even if it missed the last exchange.
        return Outcome.AGGREGATED, ""
    if last.failure:
        cause = ", ".join(filter(None, (where, last.failure.cause)))
        return Outcome.REFUSED if last.failure.refused else Outcome.DROPPED, cause
    if not last.reply:
        return Outcome.LATE, where
    if client in outcomes.refused:
        return Outcome.REFUSED, outcomes.refused[client]
    return Outcome.UNUSED, outcomes.void


def _relayed(share: _Share, population: Population) -> Account:
    """An edge's own account of its clients. If the edge is lost, so is each of them."""
    task, reply, failure = share.task, share.reply, share.failure
    if isinstance(reply, EdgeReply):
        return reply.account
    assert isinstance(task, EdgeTask) and failure is not None  # noqa: PT018
    account, clients = Account(root_bytes=[(0, task.down_bytes)]), list(task.plans)
    for client, samples, device in zip(
        clients, population.samples(clients), population.device_names(clients), strict=True
    ):
        record = blank_record(task.round, client, samples, device, task.plans[client], task.plans[client])
        record.outcome = Outcome.REFUSED if failure.refused else Outcome.DROPPED
        record.cluster, record.cause = task.client, f"edge {task.client}: {failure.cause}"
        account.records.append(record)
    return account
