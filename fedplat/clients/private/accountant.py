"""A site's own account of what its steps cost, for adding or removing one record. Its size counts as public."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fedplat.clients.state.ledger import Ledger, NoisySteps, joined
from fedplat.core.errors import InputError, MessageError
from fedplat.core.work import Training, Work, steps_for
from fedplat.strategies.accounting import composed_epsilon, least_step_noise
from fedplat.strategies.privacy import Privacy


@dataclass(frozen=True)
class Accountant:
    """It goes by the site's own settings. A task can ask for fewer steps than those, and for nothing else."""

    privacy: Privacy
    train: Training
    rounds: int
    #: Whether it stops after the steps of `rounds` tasks, whatever its epsilon. A hub's job is charged for just those.
    ends_with_run: bool = False

    def of_task(self, samples: int) -> NoisySteps:
        """A site that is smaller than a batch has every record in every step, so sampling hides nothing there."""
        privacy, batch = self.privacy, min(self.train.batch_size, samples)
        chance, steps = batch / samples, steps_for(self.train.epochs, samples, batch)
        if privacy.noise is not None:
            return NoisySteps(chance, privacy.noise, steps)
        assert privacy.target_epsilon is not None
        if (noise := least_step_noise(chance, steps * self.rounds, privacy.delta, privacy.target_epsilon)) is None:
            raise InputError(
                f"privacy.target_epsilon: no noise keeps {steps * self.rounds:,} steps within "
                f"{privacy.target_epsilon:g}. Raise it or privacy.delta, or lower rounds or train.epochs."
            )
        return NoisySteps(chance, noise, steps)

    def of_run(self, samples: int) -> NoisySteps:
        task = self.of_task(samples)
        return task._replace(steps=task.steps * self.rounds)

    def check(self, samples: int) -> None:
        """Refuse settings under which a site of this size could never train."""
        cost, most = composed_epsilon([self.of_task(samples)], self.privacy.delta), self.privacy.most_epsilon
        if most is not None and cost > most:
            key = "max_epsilon" if most == self.privacy.max_epsilon else "target_epsilon"
            raise InputError(
                f"privacy.{key}: one round would cost a site of {samples:,} records an epsilon of {cost:.4g}. Raise "
                "the limit or the noise, or lower train.epochs."
            )

    def objection(self, work: Work, ledger: Ledger) -> str | None:
        after = joined(ledger.spent(work.client), self._steps_of(work))
        if self.ends_with_run and sum(own.steps for own in after) > self.of_run(work.samples).steps:
            return "its privacy budget is spent: it has taken all the steps that the job was charged for"
        most = self.privacy.most_epsilon
        if most is not None and (epsilon := composed_epsilon(after, self.privacy.delta)) > most:
            return (
                f"its privacy budget is spent: this task would bring its epsilon to {epsilon:.4g}, of at most {most:g}"
            )
        return None

    def admitted(self, work: Work, ledger: Ledger) -> Work:
        if objection := self.objection(work, ledger):
            raise MessageError(objection)
        steps = self._steps_of(work)
        return replace(work, steps=steps.steps, secret=ledger.secret(work.client, steps))

    def charge(self, work: Work, ledger: Ledger) -> float:
        ledger.charge(work.client, self._steps_of(work))
        # A message holds finite numbers only.
        return min(composed_epsilon(ledger.spent(work.client), self.privacy.delta), 1e300)

    def _steps_of(self, work: Work) -> NoisySteps:
        task = self.of_task(work.samples)
        return task._replace(steps=min(work.steps, task.steps))
