"""What a fedplat server and its clients say to each other: the kinds of message, and their headers."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from fedplat.core.messages import Plan, Score
from fedplat.deployment.job import Count, Header, JobSpec, ModelSignature, Positive
from fedplat.flower.protocol.content import Content, pack
from fedplat.flower.protocol.payload import Payload

#: A greeting's header is the `JobSpec`, and its payload the preprocessing as JSON, for a client with files of its own.
HELLO = "query.hello"
TRAIN, FOLLOW_UP, EVALUATE, FAREWELL = "train", "train.again", "evaluate", "query.farewell"
#: Asks a client to sum up its table. Its header is the `JobSpec` too.
SURVEY = "query.survey"
#: One exchange of a secure sum of scores or of statistics.
SUM = "query.sum"
#: A hub lists a site's jobs, and hears its decisions.
OFFERS = "query.offers"
#: What only an edge is sent.
MEMBERS, ASSIGNMENT = "query.members", "train.assignment"

Seconds = Annotated[float, Field(ge=0, le=1e12)]
Width = Annotated[float, Field(gt=0, le=1)]
LabelCounts = list[Annotated[float, Field(ge=0, le=1e12)]] | None


class Surveyed(Header):
    """Its payload is the summary, as JSON, or the answer to a `SumRequest`."""

    client: Count


class SumRequest(Header):
    """Its payload is the protocol's request."""

    topic: Literal["scores", "moments", "words"]
    step: Count


class Introduction(Header):
    client: Count
    samples: Annotated[int, Field(ge=0, le=10**9)]
    max_batch: Count
    #: Of the widest model that it can train.
    width: Width = 1.0
    device: Annotated[str, Field(min_length=1, max_length=200)]
    #: A hash of the partition's labels; None for a client with its own data.
    partition: str | None
    #: Whether one process serves every message. A stock SuperNode starts one for each.
    long_lived: bool
    signature: ModelSignature
    #: None unless the client's own experiment has it report them.
    label_counts: LabelCounts = None
    is_edge: bool = False
    #: If it lists edges: the one that it dialled, and each with a round trip to it, or None if that gave no answer.
    edge: Count | None = None
    edges: list[tuple[Count, Seconds | None]] = Field([], max_length=256)

    def seal(self) -> str:
        """Differs if a client comes back as another than the one that the server accepted."""
        passing: dict[str, Any] = dict.fromkeys(("max_batch", "label_counts", "edge", "edges"), True)
        lasting = self.model_dump(exclude=passing | {"signature": {"frozen", "task"}})
        return hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()[:16]


class Request(Header):
    """What every request about a round has."""

    job: JobSpec
    round: Positive
    #: A hash of the introduction that the server accepted.
    seal: str
    #: Which variant of the model it is about.
    variant: Annotated[str, Field(max_length=64)]
    inner: Annotated[int, Field(ge=0, le=10**6)] = 0

    @property
    def state_key(self) -> str:
        """What a client keeps holds for as long as this stays the same."""
        return f"{self.job.id}-{self.variant}"


class FollowUpRequest(Request):
    """Asks a stage of the pipeline for a further message about an update. Its payload is that stage's."""

    exchange: Positive
    stage: Annotated[str, Field(max_length=64)]
    width: Width = 1.0


class Planned(Header):
    """The fields of a `Plan`."""

    batch_size: Positive
    steps: Positive
    lr: Annotated[float, Field(ge=0)]
    budget_s: float | None
    upload_factor: float
    probe_batch: Count
    upload_s: float
    budget_bytes: Positive | None
    wait_s: float
    round_s: float | None
    width: Width
    down_bits: Annotated[int, Field(ge=2, le=32)] | None

    def plan(self) -> Plan:
        return Plan(**{name: getattr(self, name) for name in Planned.model_fields})


class TrainRequest(Request, Planned):
    """A task. Its payload is the global model, or the steps to it that the client missed."""

    version: Count
    model: Count
    is_lossless: bool
    #: The last round, and inner round, in which the server used this client's update.
    used: tuple[Count, Count]
    #: An update with a higher loss will be refused, and must not come back through the residual.
    max_loss: float
    #: In hexadecimal.
    brief: Annotated[str, Field(pattern="^([0-9a-f]{2})*$")]


class Answer(Header):
    """A further message about an update."""

    client: Count
    round: Count
    download_s: Seconds
    residual_norm: Annotated[float, Field(ge=0, le=1e40)] | None


class Result(Answer):
    """A finished task. Its payload is the encoded delta, with the buffers as training left them."""

    version: Count
    samples: Count
    max_batch: Positive
    batch_size: Positive
    steps: Positive
    #: None if it is not finite.
    loss: float | None
    probe_s: Seconds
    compute_s: Seconds
    select_s: Seconds | None
    label_counts: LabelCounts
    #: Under privacy for each record: all that the client has spent.
    epsilon: Annotated[float, Field(ge=0)] | None = None


class EvaluateRequest(Request):
    """Asks some clients to score the model in its payload on their held-out samples."""

    clients: list[Count]
    #: As in a task. It tells a client whether its last task changed its own model.
    used: tuple[Count, Count]
    #: The server's [train], for a client that must fit its own model first.
    batch_size: Positive
    epochs: Annotated[float, Field(gt=0, le=10_000)]
    lr: Annotated[float, Field(gt=0)]
    #: The run has ended, so each client stores its own model, and sends no score.
    is_final: bool


class Scores(Header):
    """Its payload is the sum of the clients' tallies, as float64."""

    #: A client, its held-out samples, how many were right, and the sum of their losses, which is None if not finite.
    scores: list[tuple[Count, Annotated[int, Field(ge=1, le=10**9)], Annotated[float, Field(ge=0)], float | None]]


class Farewell(Header):
    """The run is over; or, with a `refusal`, this client cannot take part."""

    refusal: str | None = None


def pack_scores(scores: Mapping[int, Score]) -> Content:
    rows = [(c, n, float(right), loss if math.isfinite(loss) else None) for c, (n, right, loss, _) in scores.items()]
    tallies = [score.tallies for score in scores.values() if score.tallies is not None]
    return pack(Scores(scores=rows), Payload(np.sum(tallies, 0).astype("<f8").tobytes() if tallies else b""))
