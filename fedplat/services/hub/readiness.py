"""Whether a queued job can start, by what its sites have decided and which of them are free."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fedplat.deployment.offers import Decision

_MOST_NAMED = 5


class Next(Enum):
    START = auto()
    WAIT = auto()
    #: As WAIT, but for a moment only, so no later job is to take its sites.
    HOLD = auto()
    FAIL = auto()


class Readiness(NamedTuple):
    next: Next
    note: str = ""


class Standing(NamedTuple):
    """A job's sites, by where each one stands."""

    #: Those that are connected and have accepted.
    accepted: Sequence[str]
    #: Those that have refused, or are connected and wait for something, with their decisions.
    refused: Mapping[str, Decision]
    waiting: Mapping[str, Decision]
    #: Those that have been asked and are about to answer.
    deciding: Sequence[str]
    away: Sequence[str]


def named(sites: Collection[str]) -> str:
    more = f" and {len(sites) - _MOST_NAMED:,} more" if len(sites) > _MOST_NAMED else ""
    return ", ".join(list(sites)[:_MOST_NAMED]) + more


def readiness(
    sites: Standing, busy: Mapping[str, int], min_clients: int | None, has_waited: bool, has_started: bool
) -> Readiness:
    """`busy` has the job that each site is taken by. `has_waited` is whether `deploy.wait_s` has passed."""
    wanted, least = [*sites.accepted, *sites.waiting, *sites.deciding, *sites.away], min_clients or 1
    if len(wanted) < least:
        causes = "; ".join(f"{name} {own}" for name, own in list(sites.refused.items())[:_MOST_NAMED])
        problem = (
            f"only {len(wanted):,} of its sites are left, and it needs {least:,}" if wanted else "no site takes it"
        )
        return Readiness(Next.FAIL, f"{problem}. {causes}.")
    if taken := {name: busy[name] for name in wanted if name in busy}:
        return Readiness(Next.WAIT, f"waiting for {named(taken)}, at work on job {min(taken.values())}")
    if sites.deciding:
        return Readiness(Next.HOLD, f"waiting for {named(sites.deciding)} to decide")
    # A site that waits has said that it will come, unless the job has begun without it before.
    is_everyone = not (sites.waiting or sites.away) or (has_waited and (has_started or not sites.waiting))
    if len(sites.accepted) >= least and (min_clients is not None or is_everyone):
        return Readiness(Next.START)
    reasons: dict[str, list[str]] = {}
    for name, decision in sites.waiting.items():
        reasons.setdefault(decision.reason, []).append(name)
    reasons |= {"not connected": list(sites.away)} if sites.away else {}
    return Readiness(Next.WAIT, "waiting for " + "; ".join(f"{named(own)} ({why})" for why, own in reasons.items()))
