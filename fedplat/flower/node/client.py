"""One client's side of the protocol, behind a long-lived node or a ClientApp alike.

Messages carry numbers and weights. What code runs here, and on what data, is the operator's choice alone.
"""

from __future__ import annotations

import logging
import math
import threading

from fedplat.clients.real import RealClient
from fedplat.compression import dense
from fedplat.core import units
from fedplat.core.errors import MessageError
from fedplat.core.messages import Plan, Task
from fedplat.core.spool import Bytes
from fedplat.core.weights import WHOLE, Weights
from fedplat.deployment.job import JobSpec
from fedplat.deployment.site import Site
from fedplat.flower.node.handler import Handler
from fedplat.flower.node.side_sums import SideSums
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    Body,
    Content,
    Message,
    pack,
    unpack,
)
from fedplat.flower.protocol.messages import (
    Answer,
    EvaluateRequest,
    FollowUpRequest,
    Introduction,
    Request,
    Result,
    Surveyed,
    TrainRequest,
)
from fedplat.flower.protocol.payload import Payload

events = logging.getLogger("fedplat.events")
_HEADERS: dict[str, type[Request]] = {
    messages.TRAIN: TrainRequest,
    messages.FOLLOW_UP: FollowUpRequest,
    messages.EVALUATE: EvaluateRequest,
}


class ClientHandler(Handler):
    def __init__(self, site: Site) -> None:
        super().__init__(site.config.number, site.config.state)
        self._site = site
        self._sums = SideSums(site.config.number, *site.secrecy) if site.secrecy else None

    def _introduce(self, job: JobSpec, preprocessing: bytes) -> Introduction:
        opened = self._site.open(job, preprocessing)
        client = opened.clients[WHOLE]
        return Introduction(
            client=client.number,
            samples=client.samples,
            max_batch=client.max_batch,
            width=client.width,
            device=client.emulation.name[:200] if client.emulation else str(client.local.device),
            partition=opened.partition,
            long_lived=self._site.config.is_long_lived,
            signature=opened.signature,
            label_counts=client.label_counts(0),
        )

    def _work(self, message: Message, began_s: float, withdrawn: threading.Event) -> Body:
        kind = message.kind
        if kind == messages.SURVEY:
            return self._summary(unpack(message.content, JobSpec)[0])
        if kind == messages.SUM and self._sums:
            asked, payload = unpack(message.content, messages.SumRequest)
            return pack(
                Surveyed(client=self.client), Payload(self._sums.answer(asked.topic, asked.step, bytes(payload)))
            )
        if kind not in _HEADERS:
            raise MessageError("it was sent a kind of message that a fedplat client does not take")
        request, payload = unpack(message.content, _HEADERS[kind])
        if error := self._is_stranger(request):
            return error
        if (client := self._site.open(request.job).clients.get(request.variant)) is None:
            raise MessageError("it was sent a variant of the model that its experiment does not have")
        client.store.open(request.state_key)
        if self._sums:
            self._sums.begin(request.job.id)
        if isinstance(request, EvaluateRequest):
            return self._evaluate(client, request, dense.decode(payload, client.first))
        assert isinstance(request, TrainRequest | FollowUpRequest)
        client = client.at_width(request.width)
        if isinstance(request, FollowUpRequest):
            return self._follow_up(client, request, payload, began_s, withdrawn)
        model, down_bytes = client.receive(payload, request.version), len(payload)
        # A large model is not to be held more often than need be.
        del payload
        message.content = Content()
        return self._train(client, request, model, down_bytes, began_s, withdrawn)

    def _summary(self, job: JobSpec) -> Content:
        from fedplat.flower.protocol.summaries import SUMMARY

        summary = self._site.summary(job)
        told = self._sums.hold_summary(summary) if self._sums else summary
        return pack(Surveyed(client=self.client), Payload(SUMMARY.dump_json(told)))

    def _evaluate(self, client: RealClient, request: EvaluateRequest, model: Weights) -> Content:
        train = client.local.settings.model_copy(update=request.model_dump(include={"batch_size", "epochs", "lr"}))
        scores = client.evaluate(model, request.round, request.used, train, request.is_final)
        if self._sums:
            self._sums.hold_score(
                scores.pop(client.number, None), request.round, model, client.local.evaluator.tally_size
            )
        return messages.pack_scores(scores)

    def _follow_up(
        self, client: RealClient, request: FollowUpRequest, payload: Bytes, began_s: float, withdrawn: threading.Event
    ) -> Content:
        first = Task(request.round, client.number, 0, Plan(batch_size=1, steps=1, lr=0.0), 0, inner=request.inner)
        task = first.follow_up(request.exchange, request.stage, bytes(payload), 0.0)
        upload, download_s = client.answer(task, began_s, withdrawn)
        answer = Answer(client=task.client, round=task.round, download_s=download_s, residual_norm=upload.residual_norm)
        return pack(answer, Payload(upload.payload))

    def _train(
        self,
        client: RealClient,
        request: TrainRequest,
        model: Weights,
        down_bytes: int,
        began_s: float,
        withdrawn: threading.Event,
    ) -> Content:
        brief = bytes.fromhex(request.brief)
        task = Task(request.round, client.number, request.version, request.plan(), down_bytes + len(brief), brief)
        task.inner, task.model, task.is_lossless = request.inner, request.model, request.is_lossless
        # An emulated device takes time to decode whatever is not dense. The bytes themselves are not needed again.
        task.catch_up = None if down_bytes == dense.length(model) else b""
        done = client.train(task, model, request.used, request.max_loss, began_s, withdrawn)
        work, upload = done.work, done.upload
        self.tasks += 1
        figure = ("loss", done.loss) if work.epsilon is None else ("epsilon so far", work.epsilon)
        events.info(
            "Round %d: %d steps of %d in %s, %s %.3g.",
            *(task.round, work.steps, work.batch_size, units.duration(done.compute_s), *figure),
        )
        result = Result(
            client=client.number,
            round=task.round,
            version=task.version,
            samples=client.samples,
            max_batch=client.max_batch,
            batch_size=work.batch_size,
            steps=work.steps,
            loss=upload.loss if math.isfinite(upload.loss) else None,
            download_s=done.download_s,
            probe_s=done.probe_s,
            compute_s=done.compute_s,
            select_s=upload.select_s,
            label_counts=client.label_counts(task.round),
            residual_norm=upload.residual_norm,
            epsilon=work.epsilon,
        )
        return pack(result, Payload(upload.payload))
