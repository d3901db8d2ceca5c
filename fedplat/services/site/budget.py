"""What a site's jobs have cost in privacy. A job is charged once and in full, before it is sent anything."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedplat.core.errors import InputError, RuleBroken, unreadable
from fedplat.core.files import write_atomically
from fedplat.core.run_format import check_format
from fedplat.services.site.offered import Terms
from fedplat.services.site.settings import SitePrivacy
from fedplat.strategies.accounting import composed_epsilon

BUDGET, BUDGET_FORMAT = "budget.json", 1


class Charge(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    chance: float = Field(gt=0, le=1)
    noise: float = Field(gt=0)
    rounds: int = Field(ge=1)

    @classmethod
    def of(cls, terms: Terms) -> Charge | None:
        return terms.privacy and cls(noise=terms.privacy[0], chance=terms.privacy[1], rounds=terms.rounds)


class _Ledger(BaseModel):
    format: int = BUDGET_FORMAT
    #: By the job's id.
    jobs: dict[str, Charge]


def epsilon_of(charges: list[Charge], delta: float) -> float:
    return composed_epsilon([(own.chance, own.noise, own.rounds) for own in charges], delta)


class Budget:
    def __init__(self, folder: Path) -> None:
        self._path, self.charges = folder / BUDGET, dict[str, Charge]()
        try:
            ledger = _Ledger.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            return
        except OSError as error:
            raise unreadable(self._path, error) from error
        except ValidationError:
            raise InputError(f"{self._path} is damaged, so the privacy that is spent is unknown. Restore it.") from None
        check_format(ledger.format, self._path, BUDGET_FORMAT)
        self.charges = ledger.jobs

    def spent(self, delta: float) -> float:
        return epsilon_of(list(self.charges.values()), delta)

    def check(self, job: str, terms: Terms, rule: SitePrivacy | None) -> None:
        """The site does its own accounting, from the job's noise, cohorts and rounds."""
        if rule is None:
            return
        if (charge := Charge.of(terms)) is None or terms.sends != {"updates"}:
            raise RuleBroken("policy.privacy", "it takes only training with privacy.noise")
        if terms.keeps_records:
            raise RuleBroken("policy.privacy", "the job keeps records that have no noise, by privacy.keep_records")
        if (own := epsilon_of([charge], rule.delta)) > rule.epsilon:
            raise RuleBroken("policy.privacy.epsilon", f"the job costs {own:.3g}, and the most is {rule.epsilon:g}")
        if job not in self.charges and (total := epsilon_of([*self.charges.values(), charge], rule.delta)) > rule.total:
            reason = f"with this job the site would have spent {total:.3g}, and the most is {rule.total:g}"
            raise RuleBroken("policy.privacy.budget", reason)

    def charge(self, job: str, charge: Charge) -> None:
        charges = self.charges | {job: charge}
        write_atomically(self._path, _Ledger(jobs=charges).model_dump_json(indent=1) + "\n", secret=True)
        self.charges = charges
