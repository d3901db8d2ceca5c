"""When a run is evaluated, and when it ends early."""

from __future__ import annotations

import math

from pydantic import Field, model_validator

from fedplat.core.run_format import Goal, RoundRecord, Status
from fedplat.core.settings import FreeOnResume, SentToClients, Settings, bad_key

# One client with bad data must not end a run, so refusals count as divergence only when there is nothing else.
_HOPELESS_ROUNDS = 3
_HOPELESS_UPDATES = 10


class Evaluation(Settings):
    """Evaluation on the test set, and the reasons to stop early."""

    every: int = Field(1, ge=0, description="rounds between evaluations; 0: only after the last round")
    target_accuracy: FreeOnResume[float | None] = Field(
        None, gt=0, le=1, description="the target, if the metric is accuracy"
    )
    metric: FreeOnResume[str] = Field(
        "accuracy", description="what a target or a plateau is of: accuracy, loss, or one of task.metrics"
    )
    target: FreeOnResume[float | None] = Field(None, description="a value of that metric; the time to it is reported")
    lower_is_better: FreeOnResume[bool | None] = Field(
        None, description="of that metric; none: only for loss, rmse and mae"
    )
    stop_at_target: FreeOnResume[bool] = Field(False, description="end the run once the target is reached")
    plateau_rounds: FreeOnResume[int | None] = Field(
        None, ge=1, description="end the run after this many rounds with no gain"
    )
    plateau_delta: FreeOnResume[float] = Field(
        0.001, ge=0, description="the smallest change in the metric that counts as a gain"
    )
    holdout: SentToClients[float] = Field(
        0.0, ge=0, lt=1, description="share of each client's samples that it scores the model on"
    )
    clients: FreeOnResume[int] = Field(1000, ge=1, description="most clients that do so; always the same ones")
    max_loss: FreeOnResume[float] = Field(
        1e4, gt=0, description="a training or test loss above this ends the run as diverged"
    )

    @model_validator(mode="after")
    def _can_stop(self) -> Evaluation:
        if self.target_accuracy is not None and (self.target is not None or self.metric != "accuracy"):
            raise bad_key(
                "target_accuracy", "it is a second target, beside evaluate.metric or evaluate.target. Set one."
            )
        if self.metric == "accuracy":
            advice = "an accuracy is from 0 to 1. Name evaluate.metric."
            if self.target is not None and not 0 < self.target <= 1:
                raise bad_key("target", f"found {self.target:g}, but {advice}")
            if self.plateau_delta > 1:
                raise bad_key("plateau_delta", f"found {self.plateau_delta:g}, but {advice}")
        if self.stop_at_target and self.goal.target is None:
            raise bad_key(
                "stop_at_target", "there is no target to stop at. Set evaluate.target_accuracy or evaluate.target."
            )
        if self.every == 0 and (self.stop_at_target or self.plateau_rounds):
            raise bad_key("every", "found 0, but stopping early needs evaluations on the way. Use 1 or more.")
        return self

    @property
    def goal(self) -> Goal:
        return Goal.of(dict(self))

    @property
    def has_goal(self) -> bool:
        """Whether anything is asked of the scores."""
        return self.goal.target is not None or self.plateau_rounds is not None

    def is_regular(self, round: int) -> bool:
        return self.every > 0 and round % self.every == 0


class Watch:
    """Follows a run's rounds. Its state derives from them alone, so a resume replays them."""

    def __init__(self, settings: Evaluation) -> None:
        self._settings, self._goal = settings, settings.goal
        self._best, self._best_round = -math.inf, 0
        self._refused_rounds = self._refused_updates = 0
        self.ever_aggregated = False
        self.stop: Status | None = None

    def add(self, record: RoundRecord) -> None:
        settings = self._settings
        if record.aggregated or record.is_withheld:
            self.ever_aggregated, self._refused_rounds, self._refused_updates = True, 0, 0
        elif record.refused:
            self._refused_rounds += 1
            self._refused_updates += record.refused
        if (merit := self._goal.merit(record)) is None:
            return
        if merit > self._best + settings.plateau_delta:
            self._best, self._best_round = merit, record.round
        if settings.stop_at_target and self._goal.is_reached(record):
            self.stop = Status.TARGET
        elif self.stop is not Status.TARGET:
            flat = settings.plateau_rounds and record.round - self._best_round >= settings.plateau_rounds
            self.stop = Status.PLATEAU if flat else None

    @property
    def has_only_refusals(self) -> bool:
        """Whether every update since the last that was used has been refused."""
        return self._refused_updates > 0

    def divergence(self, record: RoundRecord, last: bool) -> str | None:
        """What shows that the run has diverged by `record`, the latest round added; None if nothing does."""
        for name, loss in (("training", record.train_loss), ("test", record.loss)):
            if loss is not None and not loss <= self._settings.max_loss:
                return f"the {name} loss is {loss:.3g} in round {record.round}"
        hopeless = self._refused_rounds >= _HOPELESS_ROUNDS and self._refused_updates >= _HOPELESS_UPDATES
        if hopeless or (last and self._refused_updates and not self.ever_aggregated):
            return f"none of the last {self._refused_updates} updates was finite and sound, up to round {record.round}"
        return None
