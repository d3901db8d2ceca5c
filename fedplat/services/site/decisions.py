"""A site's decision on a job, by its file. Rules that need the data are in `guards`."""

from __future__ import annotations

import logging
import queue
from collections.abc import Sequence
from typing import NamedTuple

from fedplat.core.errors import RuleBroken, describe
from fedplat.deployment.offers import Decision, Offer
from fedplat.services.processes import Connect, JobProcess
from fedplat.services.site.budget import Budget
from fedplat.services.site.jobs import Answer
from fedplat.services.site.offered import SETTINGS, Terms, experiment_of, terms_of
from fedplat.services.site.settings import SiteFile

events = logging.getLogger("fedplat.events")
APPROVAL, HOURS = "policy.approve", "limits.hours"
#: Hashing a large pretrained model takes a while.
_LONGEST_S = 600.0


class _Order(NamedTuple):
    offers: Sequence[Offer]
    site: SiteFile


def refusal(error: RuleBroken) -> Decision:
    return Decision.against("refused", error.rule, error.reason)


def vet(offer: Offer, site: SiteFile) -> Terms | Decision:
    """What a job asks for, or the refusal of one whose settings cannot be taken. It may import the site's code."""
    try:
        return terms_of(offer, experiment_of(offer, site))
    except RuleBroken as error:
        if error.__cause__:
            events.warning("Job %d cannot be used: %s", offer.number, error.__cause__)
        return refusal(error)
    except Exception as error:
        events.warning("Job %d cannot be used: it raised %s", offer.number, describe(error))
        return Decision.against(
            "refused", SETTINGS, "the job's settings cannot be used here. Its own log has the cause"
        )


def vet_apart(offers: Sequence[Offer], site: SiteFile) -> list[Terms | Decision]:
    """As `vet`, in another process, so that no job's settings or code can end the site or stay in it."""
    found: list[Terms | Decision] = []
    while len(found) < len(offers):
        answers = queue.SimpleQueue[object]()
        process = JobProcess(f"{__name__}:vet_each", _Order(offers[len(found) :], site), site.folder, answers.put)
        try:
            while len(found) < len(offers) and isinstance(answer := answers.get(timeout=_LONGEST_S), Terms | Decision):
                found.append(answer)
        except queue.Empty:
            pass
        finally:
            process.end()
        if len(found) < len(offers):
            found.append(Decision.against("refused", SETTINGS, "the process that read the job's settings ended"))
    return found


def vet_each(order: _Order, connect: Connect) -> None:
    channel = connect(lambda value: None)
    for offer in order.offers:
        channel.send(vet(offer, order.site))


def decide(job: str, terms: Terms | Decision, site: SiteFile, budget: Budget, answer: Answer | None) -> Decision:
    if answer == "declined":
        return Decision.against("refused", APPROVAL, "its operator declined the job")
    if isinstance(terms, Decision):
        return terms
    try:
        for release in sorted(terms.sends - set(site.policy.sends)):
            raise RuleBroken("policy.sends", f"the job needs {release}")
        budget.check(job, terms, site.policy.privacy)
    except RuleBroken as error:
        return refusal(error)
    if site.policy.approve and answer is None:
        return Decision.against("waiting", APPROVAL, "a person has yet to approve the job")
    if not site.limits.are_open():
        return Decision.against("waiting", HOURS, f"it works only at {', '.join(site.limits.hours or ['no time'])}")
    return Decision(verdict="accepted")
