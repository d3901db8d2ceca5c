"""What a root and an edge say to each other: who the edge's clients are, their plans, and what came of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedplat.compression import dense
from fedplat.core.errors import MessageError, OutOfRange, printable
from fedplat.core.messages import Account, EdgeTask, Plan, Reply, Task
from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.weights import Weights
from fedplat.deployment.job import Count, Header, Positive
from fedplat.flower.protocol.content import (
    Body,
    Content,
    pack,
    unpack,
)
from fedplat.flower.protocol.messages import Planned, Request, Seconds
from fedplat.flower.protocol.payload import Payload
from fedplat.server.task_records import blank_record
from fedplat.server.validation import is_sound

#: The most tasks of one edge in a round, whose records must fit in a header.
MOST_TASKS = 400
Amount = Annotated[float, Field(ge=0, le=1e40)]
#: The kinds of message that have the headers `Moves` and `Uses`, for an edge, and `Move`, for a client.
MOVES, USES, MOVE = "query.moves", "query.uses", "query.move"
#: A client, and the last round and inner round in which its update was used.
Use = tuple[Count, Count, Count]


class Listed(Header):
    client: Count
    samples: Annotated[int, Field(ge=0, le=10**9)]
    max_batch: Count
    device: Annotated[str, Field(max_length=200)]
    width: Annotated[float, Field(gt=0, le=1)] = 1.0
    #: As in its introduction. It is empty for a client that stays at the one edge that it dialled.
    edges: list[tuple[Count, Seconds | None]] = Field([])


class Members(Header):
    clients: list[Listed]


class Move(Header):
    """Tells a client to go to another edge. It holds a number from the client's own list, and never an address."""

    edge: Count


class Moves(Header):
    """Clients, each with the edge that it is to go to. The answer has those that are on their way."""

    moves: list[tuple[Count, Count]]


class Uses(Header):
    """Comes before a request for scores, for the clients that list edges."""

    uses: list[Use]


class Assignment(Request):
    """An `EdgeTask`. Its payload is the global model."""

    version: Count
    wanted: Count
    plans: list[tuple[Count, Planned]]
    #: For the clients that list edges. Their last tasks may have been at others.
    uses: list[Use] = Field([])


class Line(Header):
    """What the root does not already know of a task's record."""

    client: Count
    inner: Count
    outcome: Outcome
    batch_size: Positive
    steps: Positive
    epochs: Amount
    start_s: Seconds
    busy_s: Seconds
    download_s: Seconds | None
    probe_s: Seconds | None
    compute_s: Seconds | None
    upload_s: Seconds | None
    second_s: Seconds | None
    down_bytes: Count
    up_bytes: Count
    loss: Amount | None
    cause: str


class Report(Header):
    """Its payload is the edge's delta with the buffers, or empty if no update was used."""

    round: Count
    version: Count
    lines: list[Line]
    #: The clients whose tasks raised an exception.
    raised: list[Count]
    measures: list[dict[Literal["density", "union", "residual_norm", "select_wall_s", "bits", "void"], Amount | None]]


def pack_report(
    task: EdgeTask, account: Account, delta: Weights | None, raised: Collection[int], spool: Path
) -> Content:
    lines = [Line(**{key: getattr(record, key) for key in Line.model_fields}) for record in account.records]
    own = {"lines": lines, "measures": account.measures, "raised": [c for c in task.plans if c in raised]}
    report = Report.model_validate({"round": task.round, "version": task.version} | own)
    return pack(report, Payload(b"" if delta is None else dense.encode(delta, spool)))


def planned(plan: Plan) -> Planned:
    return Planned.model_validate(asdict(plan), strict=False)


def read_report(
    answer: Body, task: EdgeTask, model: Weights, inner_rounds: int, clients: Mapping[int, Listed], max_loss: float
) -> tuple[Account, Weights | None, list[int]]:
    """An edge's account, its delta if it used any update, and the clients whose tasks raised."""
    report, payload = unpack(answer, Report)
    lines = report.lines
    if (report.round, report.version) != (task.round, task.version):
        raise MessageError(f"it is about round {report.round} and model version {report.version}")
    expected = sorted((client, inner) for client in task.plans for inner in range(inner_rounds))
    if sorted((line.client, line.inner) for line in lines) != expected:
        raise MessageError("its tasks are not those that it was given")
    if any(line.loss is not None and line.loss > max_loss for line in lines):
        raise OutOfRange("it has a loss above evaluate.max_loss")
    if any(line.compute_s is None and (line.loss is not None or line.outcome is Outcome.AGGREGATED) for line in lines):
        raise MessageError("it has a result from a client that did not reply")
    delta = dense.decode(payload, model) if any(line.outcome is Outcome.AGGREGATED for line in lines) else None
    if delta is not None and not is_sound(delta, model):
        raise OutOfRange("its update is not finite, or is too large to add up")
    account = Account(root_bytes=[(len(payload), task.down_bytes)])
    account.measures = [{str(key): value for key, value in measures.items()} for measures in report.measures]
    for line in lines:
        client, plan = clients[line.client], task.plans[line.client]
        blank = blank_record(task.round, line.client, client.samples, client.device, plan, plan)
        record = replace(blank, **line.model_dump())
        record.cause, record.cluster = printable(line.cause), task.client
        account.records.append(record)
        _recall(account, record, plan, task.version)
    return account, delta, report.raised


def _recall(account: Account, record: TaskRecord, plan: Plan, version: int) -> None:
    """Give the selector and the planner the reply, or the late task, behind a record."""
    first_s = record.busy_s - (record.second_s or 0.0)
    plan = replace(plan, probe_batch=0) if record.inner else plan
    task = Task(record.round, record.client, version, plan, record.down_bytes, inner=record.inner)
    if record.compute_s is not None:
        account.replies.append(
            Reply(
                task=task,
                at_s=max(first_s, 0.0),
                work=task.work(record.samples, record.batch_size, record.steps),
                download_s=record.download_s or 0.0,
                probe_s=record.probe_s or 0.0,
                compute_s=record.compute_s,
                upload_s=record.upload_s or 0.0,
                up_bytes=record.up_bytes,
            )
        )
    elif record.outcome is Outcome.LATE:
        account.late.append(([task], first_s))
