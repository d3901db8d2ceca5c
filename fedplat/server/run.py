"""Takes a run from its first round, or its checkpoint, to its end: evaluating, recording and saving on the way."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedplat.clients.engines.settings import Choice
from fedplat.core import run_format, seeding
from fedplat.core.errors import DivergedError
from fedplat.core.files import write_json
from fedplat.core.run_format import Mode, RoundRecord, Status, Tally, TaskRecord
from fedplat.data.federated import Samples
from fedplat.server.checkpoint import Checkpoint
from fedplat.server.client_scores import PooledLabels, score_clients, write_class_scores, write_clusters
from fedplat.server.evaluation import GlobalModel
from fedplat.server.interrupts import deferred_interrupt
from fedplat.server.output import Output
from fedplat.server.record_filters import RecordFilter
from fedplat.server.round import run_round
from fedplat.server.state import Server, ServerState
from fedplat.server.stopping import Evaluation, Watch
from fedplat.server.waiting import run_to_end
from fedplat.server.writer import RecordWriter

log = logging.getLogger("fedplat")
_CHECKPOINT_SHARE = 0.02
_CHECKPOINT_GAP_S = 0.5


@dataclass(slots=True, kw_only=True)
class Round(RoundRecord):
    """What a callback is given: the round's line of rounds.jsonl, and a way to the model."""

    _state_dict: Callable[[], dict[str, Tensor]] = field(repr=False)
    _stopped: bool = field(default=False, repr=False)

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the global model after this round."""
        return self._state_dict()

    def stop(self) -> None:
        """End the run after this round."""
        self._stopped = True


@dataclass
class RoundRunner:
    server: Server
    state: ServerState
    model: GlobalModel
    test: Samples | None
    rounds: int
    evaluation: Evaluation
    output: Output
    folder: Path
    identity: dict[str, Any]
    mode: Mode
    choice: Choice
    on_round: Callable[[Round], object] | None
    labels: PooledLabels | None
    filters: Sequence[RecordFilter] = ()
    #: Whether the uploads' lengths are estimates.
    estimated: bool = False
    #: Waits until a round has clients enough, or until the event is set.
    gather: Callable[[threading.Event], None] | None = None
    #: Raises if no usable reply is coming, for a reason other than training. It is told if the run would now end.
    check_replies: Callable[[bool], None] = lambda is_ending: None
    #: Frees the real clients that are still at work, so that they can give the last round's scores.
    recall: Callable[[], None] = lambda: None
    #: Called before each round. If the model changes its shape there, it gives what goes on with the new one.
    reshape: Callable[[Server], tuple[Server, GlobalModel] | None] = lambda server: None
    #: Where clients have models of their own, it has those stored once the run has ended.
    hand_over: Callable[[ServerState], None] | None = None
    #: Stores what is known of every client. It is told whether the run has ended.
    note_population: Callable[[Server, bool], None] = lambda server, has_ended: None

    def __post_init__(self) -> None:
        self._saved_round, self._next_save = self.state.round, 0.0
        self._has_secret = any(record_filter.has_secret for record_filter in self.filters)
        self._shows_counts = all(record_filter.shows_counts for record_filter in self.filters)

    def run(self, past: Sequence[RoundRecord], tasks_bytes: int) -> None:
        """Go on from the rounds in `past`. The folder gets its model and summary even if the run diverges."""
        with closing(RecordWriter(self.folder, tasks_bytes, self.output.tensorboard)) as writer:
            self._replay(past, writer)
            if self._shows_counts:
                self.note_population(self.server, False)
            try:
                status = self._advance(writer)
            except DivergedError as error:
                self._conclude(Status.DIVERGED, writer)
                raise DivergedError(
                    f"the run diverged: {error}. Lower train.lr, or look for values in the data that are very large "
                    f"or not finite. The rounds so far are in {self.folder}."
                ) from None
            if not (tally := self._tally).aggregated and not tally.is_withheld:
                log.warning(
                    "No %s, so the model is untrained. Tasks that were late: %d; that dropped out: %d. Look at the "
                    "fleet's dropout and the schedule's deadline.",
                    "reply came" if tally.late + tally.dropped == tally.selected else "update was used",
                    *(tally.late, tally.dropped),
                )
            self._conclude(status, writer)

    def _advance(self, writer: RecordWriter) -> Status:
        state, last = self.state, self._tally.last
        began = time.perf_counter() - (last.wall_s if last else 0.0)
        stopped, first_round = False, state.round + 1
        if self._watch.stop and state.round < self.rounds:
            setting = "stop_at_target=false" if self._watch.stop is Status.TARGET else "plateau_rounds=none"
            log.info("%s stopped early. To go past that, set evaluate.%s.", self.folder, setting)
        with deferred_interrupt() as interrupted:
            while state.round < self.rounds and not (self._watch.stop or stopped or interrupted.is_set()):
                if not self._gathered(writer, interrupted):
                    break
                record, tasks = self._run_round()
                record.wall_s = time.perf_counter() - began
                writer.append(record, tasks)
                self._note(record)
                sign = self._watch.divergence(record, last=record.round == self.rounds)
                if sign or record.round == self.rounds:
                    self.check_replies(self._watch.has_only_refusals if sign else not self._watch.ever_aggregated)
                if sign:
                    raise DivergedError(sign)
                every = self.output.checkpoint_every or (1 if self.mode is Mode.DEPLOYMENT else None)
                is_due = record.round % every == 0 if every else time.perf_counter() >= self._next_save
                if is_due or (self._has_secret and record.round == first_round):
                    self._save(writer)
                stopped = self._call_back(record, writer)
            self._save(writer)
        if interrupted.is_set():
            raise KeyboardInterrupt
        if self._watch.stop or state.round == self.rounds:
            return self._watch.stop or Status.FINISHED
        # The callback made this round the last, so it is due an evaluation.
        self.rounds = state.round
        self._replay(list(run_format.read_rounds(self.folder / run_format.ROUNDS)), writer)
        return Status.STOPPED

    def _run_round(self) -> tuple[RoundRecord, list[TaskRecord]]:
        self.server, self.model = self.reshape(self.server) or (self.server, self.model)
        # A deployment's round is mostly a wait for other processes, which may be this one's threads.
        with nullcontext() if self.mode is Mode.DEPLOYMENT else seeding.TURN:
            self.server.transport.begin(self.state.round + 1, may_wait=not self.state.in_flight.tasks)
            result = run_to_end(self.server.transport, run_round(self.server, self.state))
        record, tasks = result.record(self._tally.last), result.account.records
        for record_filter in self.filters:
            record, tasks = record_filter.round(record, tasks)
        return self._evaluated(record), tasks

    def _gathered(self, writer: RecordWriter, interrupted: threading.Event) -> bool:
        if self.gather is not None:
            try:
                self.gather(interrupted)
            except BaseException:
                self._save(writer)
                raise
        return not interrupted.is_set()

    def _replay(self, past: Sequence[RoundRecord], writer: RecordWriter) -> None:
        past = [*past[:-1], self._evaluated(past[-1])] if past else []
        writer.rewrite(past)
        self._tally, self._watch = Tally(self.evaluation.goal), Watch(self.evaluation)
        for record in past:
            self._note(record)

    def _note(self, record: RoundRecord) -> None:
        self._tally.add(record)
        self._watch.add(record)

    def _evaluated(self, record: RoundRecord) -> RoundRecord:
        """`record`, the latest round's, with an evaluation if and only if one is due.

        A run's last round is always evaluated. When the run is extended, that round is no longer the last, and
        loses an evaluation that an uninterrupted run would not have made.
        """
        scores: dict[str, Any] = dict.fromkeys(("accuracy", "loss", "metrics", *run_format.CLIENT_SCORES))
        if self.evaluation.is_regular(record.round) or record.round == self.rounds:
            if record.is_evaluated:
                return record
            if self.evaluation.holdout:
                if record.round == self.rounds:
                    self.recall()
                scores |= score_clients(self.server, self.state, self.evaluation, self.model.evaluator, self.folder)
            if (test := self._fitting_test()) is not None:
                scores |= self.model.evaluate(self.state.weights, test, record.round)
        return replace(record, **scores)

    def _fitting_test(self) -> Samples | None:
        """One test set cannot be right for the models of clusters or clients, and the server lacks local layers."""
        has_many = self.server.strategy.clustering.has_own_models or self.hand_over is not None
        return None if (self.evaluation.holdout and has_many) or self.server.layout.local else self.test

    def _call_back(self, record: RoundRecord, writer: RecordWriter) -> bool:
        """Whether the callback asked to stop. If it raises, the round is saved first."""
        if self.on_round is None:
            return False
        model, weights = self.model, self.state.weights
        info = Round(**record.as_dict(), _state_dict=lambda: model.state_dict(weights))
        try:
            self.on_round(info)
        except BaseException:
            self._save(writer)
            raise
        return info._stopped

    def _save(self, writer: RecordWriter) -> None:
        state, began = self.state, time.perf_counter()
        if state.round == self._saved_round:
            return
        with self.server.transport.checkpointing() as clients:
            Checkpoint(
                round=state.round,
                version=state.weights.version,
                threads=torch.get_num_threads(),
                engine=self.choice.engine,
                fallback=self.choice.fallback,
                tuning=self.choice.tuning,
                identity=self.identity,
                tasks_bytes=writer.sync(),
                model=self.model.tensors(state.weights),
                parts=dict(state.parts),
                clients=clients,
                clusters=state.saved_clusters(),
                in_flight=state.in_flight.saved(),
            ).save(self.folder / run_format.CHECKPOINT, self._has_secret)
        now = time.perf_counter()
        self._saved_round = state.round
        self._next_save = now + max((now - began) / _CHECKPOINT_SHARE, _CHECKPOINT_GAP_S)

    def _conclude(self, status: Status, writer: RecordWriter) -> None:
        past = final = list(run_format.read_rounds(self.folder / run_format.ROUNDS)) if self.filters else []
        for record_filter in self.filters:
            final = list(map(record_filter.final, final))
        if final != past:
            self._replay(final, writer)
        for record_filter in self.filters:
            record_filter.conclude(self.folder / run_format.CHECKPOINT, status)
        if self.mode is not Mode.DRY_RUN:
            self.model.save(self.state.weights, self.folder / run_format.MODEL)
        write_clusters(self.server, self.state, self.model, self.labels, self.folder)
        test = None if status is Status.DIVERGED else self._fitting_test()
        if test is not None and (counts := self.model.by_class(self.state.weights, test, self.state.round)):
            write_class_scores(self.model.class_names, *counts, self._shows_counts, self.folder)
        if self._shows_counts:
            self.note_population(self.server, True)
        if self.hand_over is not None and status is not Status.DIVERGED:
            self.hand_over(self.state)
        summary = self._tally.summary(status, self.mode, self.choice.engine, self.choice.fallback, self.estimated)
        write_json(self.folder / run_format.SUMMARY, summary)
