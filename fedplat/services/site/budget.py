"""What a site's jobs have cost in privacy. A job is charged once and in full, before it is sent anything."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from fedplat.core.errors import RuleBroken
from fedplat.core.files import StoredLedger, read_ledger, write_atomically
from fedplat.services.site.offered import Terms
from fedplat.services.site.settings import SitePrivacy
from fedplat.strategies.accounting import SKELLAM_WORTH, composed_epsilon

BUDGET, BUDGET_FORMAT = "budget.json", 1


class Charge(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    chance: float = Field(gt=0, le=1)
    noise: float = Field(gt=0)
    #: Under the unit record, these are the site's own steps.
    rounds: int = Field(ge=1)
    unit: Literal["client", "record"] = "client"
    #: Whether the sites add the noise, inside a secure sum. The rounds are then this site's own.
    is_skellam: bool = False

    @classmethod
    def of(cls, terms: Terms) -> Charge | None:
        if steps := terms.steps:
            return cls(chance=steps.chance, noise=steps.noise, rounds=steps.steps, unit="record")
        if terms.privacy and terms.turns:
            return cls(noise=terms.privacy[0] * SKELLAM_WORTH, chance=1.0, rounds=terms.turns, is_skellam=True)
        return terms.privacy and cls(noise=terms.privacy[0], chance=terms.privacy[1], rounds=terms.rounds)


class _Ledger(StoredLedger):
    format: int = BUDGET_FORMAT
    #: By the job's id.
    jobs: dict[str, Charge]


def epsilon_of(charges: list[Charge], delta: float) -> float:
    return composed_epsilon(
        [(own.chance, own.noise, own.rounds) for own in charges], delta, any(own.is_skellam for own in charges)
    )


class Budget:
    def __init__(self, folder: Path) -> None:
        self._path = folder / BUDGET
        ledger = read_ledger(self._path, _Ledger, BUDGET_FORMAT, "the privacy that is spent is unknown")
        self.charges = ledger.jobs if ledger else {}

    def spent(self, rule: SitePrivacy, *more: Charge) -> float:
        return epsilon_of([own for own in (*self.charges.values(), *more) if own.unit == rule.unit], rule.delta)

    def check(self, job: str, terms: Terms, rule: SitePrivacy | None) -> None:
        """The site does its own accounting, from the job's noise, cohorts and rounds."""
        charge, is_per_record = Charge.of(terms), terms.unit == "record"
        if terms.steps and self.charges.get(job, charge) != charge:
            raise RuleBroken("data", "the number of its records has changed since the job was charged")
        if rule is None:
            return
        if not (charge or is_per_record) or terms.sends != {"updates"}:
            raise RuleBroken("policy.privacy", "it takes only training with privacy.noise or privacy.target_epsilon")
        if terms.unit != rule.unit:
            raise RuleBroken("policy.privacy.unit", f"the job's privacy.unit is {terms.unit}, and not {rule.unit}")
        if charge is None:
            # It is checked again once its steps are known, which is before anything leaves.
            return
        if terms.keeps_records and not is_per_record:
            raise RuleBroken("policy.privacy", "the job keeps records that have no noise, by privacy.keep_records")
        if (own := epsilon_of([charge], rule.delta)) > rule.epsilon:
            raise RuleBroken("policy.privacy.epsilon", f"the job costs {own:.3g}, and the most is {rule.epsilon:g}")
        if job not in self.charges and (total := self.spent(rule, charge)) > rule.total:
            reason = f"with this job the site would have spent {total:.3g}, and the most is {rule.total:g}"
            raise RuleBroken("policy.privacy.budget", reason)

    def charge(self, job: str, charge: Charge) -> None:
        charges = self.charges | {job: charge}
        write_atomically(self._path, _Ledger(jobs=charges).model_dump_json(indent=1) + "\n", secret=True)
        self.charges = charges
