"""What a root and an edge say to each other: who the edge's clients are, a lane to run, and what came of it."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Annotated, Literal

from flwr.app import Message, RecordDict
from pydantic import Field

from fedplat.compression import dense
from fedplat.core.errors import MessageError, OutOfRange, printable
from fedplat.core.messages import Plan, Reply, Task
from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.weights import Weights
from fedplat.core.work import samples_seen
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.messages import Count, Header, Payload, Planned, Positive, Request, Seconds
from fedplat.server.lanes import Lane
from fedplat.server.validation import is_sound

#: The most tasks of one lane, whose records must fit in a header.
MOST_TASKS = 400
Amount = Annotated[float, Field(ge=0, le=1e40)]


class Listed(Header):
    client: Count
    samples: Annotated[int, Field(ge=0, le=10**9)]
    max_batch: Count
    device: Annotated[str, Field(max_length=200)]


class Members(Header):
    clients: list[Listed]


class Assignment(Request):
    """A lane. Its payload is the global model."""

    version: Count
    wanted: Count
    plans: list[tuple[Count, Planned]]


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
    """Its payload is the lane's delta with the buffers, or empty if no update was used."""

    round: Count
    version: Count
    lines: list[Line]
    compression: list[dict[Literal["density", "union", "residual_norm", "select_wall_s"], Amount | None]]


def report_of(lane: Lane, round: int) -> RecordDict:
    lines = [Line(**{key: getattr(record, key) for key in Line.model_fields}) for record in lane.records]
    report = Report.model_validate(
        {"round": round, "version": lane.weights.version, "lines": lines, "compression": lane.compression}
    )
    return messages.pack(
        report, Payload(b"" if lane.delta is None else dense.encode(Weights(lane.delta, lane.buffers)))
    )


def planned(plan: Plan) -> Planned:
    return Planned.model_validate(asdict(plan), strict=False)


def blank_record(lane: Lane, round: int, client: Listed) -> TaskRecord:
    """The record of a task of which nothing was heard."""
    plan = lane.plans[client.client]
    return TaskRecord(
        round=round,
        client=client.client,
        device=client.device,
        outcome=Outcome.DROPPED,
        samples=client.samples,
        batch_size=plan.batch_size,
        steps=plan.steps,
        epochs=samples_seen(client.samples, plan.batch_size, plan.steps) / client.samples,
        lr=plan.lr,
        budget_s=plan.budget_s,
        budget_bytes=plan.budget_bytes,
        busy_s=0.0,
        cluster=lane.cluster,
    )


def read_report(answer: Message, lane: Lane, round: int, clients: dict[int, Listed], max_loss: float) -> int:
    """Fill in `lane`, or leave it as it is and raise. Returns the length of the payload."""
    report, payload = messages.unpack(answer, Report)
    if (report.round, report.version) != (round, lane.weights.version):
        raise MessageError(f"it is about round {report.round} and model version {report.version}")
    expected = sorted((client, inner) for client in lane.plans for inner in range(lane.rounds))
    if sorted((line.client, line.inner) for line in report.lines) != expected:
        raise MessageError("its tasks are not those that it was given")
    if any(line.loss is not None and line.loss > max_loss for line in report.lines):
        raise OutOfRange("it has a loss above evaluate.max_loss")
    if any(
        line.compute_s is None and (line.loss is not None or line.outcome is Outcome.AGGREGATED)
        for line in report.lines
    ):
        raise MessageError("it has a result from a client that did not reply")
    if used := {
        line.client: clients[line.client].samples for line in report.lines if line.outcome is Outcome.AGGREGATED
    }:
        delta = dense.decode(payload, lane.weights)
        if not is_sound(delta, lane.weights):
            raise OutOfRange("its update is not finite, or is too large to add up")
        lane.delta, lane.buffers, lane.used = delta.vector, delta.buffers, used
    for line in report.lines:
        record = replace(blank_record(lane, round, clients[line.client]), **line.model_dump())
        record.cause = printable(record.cause)
        lane.records.append(record)
        _recall(lane, record)
    lane.compression = [{str(key): value for key, value in measures.items()} for measures in report.compression]
    return len(payload)


def _recall(lane: Lane, record: TaskRecord) -> None:
    """Give the selector and the planner the reply, or the late task, behind a record."""
    plan, first_s = lane.plans[record.client], record.busy_s - (record.second_s or 0.0)
    plan = replace(plan, probe_batch=0) if record.inner else plan
    task = Task(record.round, record.client, lane.weights.version, plan, record.down_bytes, inner=record.inner)
    if record.compute_s is not None:
        lane.replies.append(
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
        lane.late.append(([task], first_s))
