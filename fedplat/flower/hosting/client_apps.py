"""Runs a user's own ClientApp as the nodes of a simulated fleet, and says when each answer arrives."""

from __future__ import annotations

import copy
import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict, UserConfig
from flwr.clientapp import ClientApp

from fedplat.core import seeding
from fedplat.core.errors import describe
from fedplat.core.run_format import Outcome, TaskRecord
from fedplat.core.work import Training, samples_seen, steps_for
from fedplat.flower.hosting.metering import Usage, metered
from fedplat.flower.internals import ErrorCode
from fedplat.models.cost import ModelCost
from fedplat.simulation.fleet import Fleet
from fedplat.simulation.population import SimulatedPopulation

log = logging.getLogger("fedplat")
#: The node id of client 0. Flower keeps those below it for itself.
FIRST_NODE = 2


@dataclass
class HostedTask:
    """A message that was sent, and all that will come of it."""

    answer: Message
    sent_s: float
    at_s: float
    is_training: bool
    record: TaskRecord
    accuracy: float | None
    collected: bool = False


def _size(message: Message) -> int:
    return sum(map(_record_size, message.content.values())) if message.has_content() else 0


def _record_size(record: ArrayRecord | MetricRecord | ConfigRecord) -> int:
    try:
        return record.count_bytes()
    except (ValueError, IndexError):
        # Flower cannot count an empty string or list.
        return len(record.deflate())


def _metric(answer: Message, pattern: str) -> float | None:
    """The first number in an answer whose name ends in `pattern`."""
    content = answer.content if answer.has_content() else RecordDict()
    metrics = (item for record in content.metric_records.values() for item in record.items())
    others = (item for record in content.config_records.values() for item in record.items())
    for name, value in (*metrics, *others):
        if (
            isinstance(value, int | float)
            and math.isfinite(value)
            and re.search(rf"(^|[\W_])({pattern})$", name.lower())
        ):
            return float(value)
    return None


class HostedClients:
    def __init__(
        self, app: ClientApp, count: int, fleet: Fleet, train: Training, seed: int, run_config: UserConfig
    ) -> None:
        self.count, self.run_config = count, run_config
        self._app, self._fleet, self._train, self._seed = app, fleet, train, seed
        self._states: dict[int, RecordDict] = defaultdict(RecordDict)
        # A node handles one message at a time, and Flower cannot cancel one.
        self._free_at_s: dict[int, float] = defaultdict(float)

    def run(self, message: Message, round: int, sent_s: float) -> HostedTask:
        client = message.metadata.dst_node_id - FIRST_NODE
        is_training = message.metadata.message_type.startswith("train")
        answer, usage = self._call_app(copy.deepcopy(message), client, round)
        samples = max(int(_metric(answer, "num.examples") or 0), 0)
        if samples and not (usage.steps or usage.passes):
            usage = self._assumed_usage(samples, is_training)
        cost = ModelCost(usage.parameters, 0, usage.flops / max(usage.charged_samples, 1), 1)
        population = SimulatedPopulation(self._fleet, np.ones(0, np.int64), cost, False, self._seed)
        (device,) = population.conditions([client], round)
        overhead_s = self._fleet.overhead_ms / 2e3
        record = TaskRecord(
            round=round,
            client=client,
            device=population.device_names([client])[0],
            outcome=Outcome.AGGREGATED,
            samples=samples,
            batch_size=usage.largest_batch,
            steps=usage.steps,
            epochs=usage.samples / samples if samples else 0.0,
            lr=None,
            budget_s=None,
            busy_s=0.0,
            down_bytes=_size(message),
            up_bytes=_size(answer),
            loss=_metric(answer, "loss"),
        )
        phases = (
            device.download_s(record.down_bytes) + overhead_s,
            device.cost.fixed_s * usage.charged_steps + device.cost.sample_s * usage.charged_samples,
            device.upload_s(record.up_bytes) + overhead_s,
        )
        done_s = max(sent_s, self._free_at_s[client]) + sum(phases) * (device.drops_at or 1.0)
        self._free_at_s[client] = done_s
        record.busy_s = done_s - sent_s
        if device.drops_at is not None:
            answer = Message(Error(ErrorCode.NODE_UNAVAILABLE, "the simulated device dropped out"), reply_to=message)
            done_s += self._fleet.detect_s
        if answer.has_error():
            record.outcome, record.cause, record.loss = Outcome.DROPPED, answer.error.reason or "", None
        else:
            record.probe_s = 0.0
            record.download_s, record.compute_s, record.upload_s = phases
        accuracy = _metric(answer, "acc|accuracy")
        return HostedTask(answer, sent_s, done_s, is_training, record, accuracy)

    def _call_app(self, message: Message, client: int, round: int) -> tuple[Message, Usage]:
        place = {"partition-id": client, "num-partitions": self.count}
        context = Context(
            message.metadata.run_id, client + FIRST_NODE, dict(place), self._states[client], dict(self.run_config)
        )
        flops = any(device.gflops for device in self._fleet.devices)
        with seeding.seeded_torch(self._seed, message.metadata.message_type, round, client), metered(flops) as usage:
            try:
                answer = self._app(message, context)
                if not isinstance(answer, Message):
                    raise TypeError(f"it returned a {type(answer).__name__}, and not a Message")
                self._states[client] = context.state
            except Exception as error:
                log.warning("The ClientApp raised %s.", describe(error))
                answer = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, describe(error)), reply_to=message)
        return answer, usage

    def _assumed_usage(self, samples: int, is_training: bool) -> Usage:
        log.warning("The ClientApp called no torch module, so its work is taken from num-examples and [train].")
        batch = min(self._train.batch_size, samples)
        steps = steps_for(self._train.epochs if is_training else 1, samples, batch)
        seen = samples_seen(samples, batch, steps)
        return Usage(steps, seen, batch) if is_training else Usage(passes=steps, passed_samples=seen)
