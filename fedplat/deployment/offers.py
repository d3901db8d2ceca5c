"""A job as a hub offers it to its sites, and what each of them decides."""

from __future__ import annotations

import hashlib
import json
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from fedplat.deployment.job import Count, Header, Positive

JobKind = Literal["training", "evaluation", "statistics"]
Verdict = Literal["accepted", "waiting", "refused"]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
#: In an offer's settings, this and a hash stand for code or a pretrained model.
INSTALLED = "installed:"
#: A site is offered so many jobs at once, each of at most so many bytes.
MOST_OFFERS, MOST_OFFER_BYTES = 32, 2**20


class Offer(Header):
    """Settings, and never code or a path."""

    number: Positive
    #: It makes the job unlike any other, such as one of the same number from a hub that was set up anew.
    nonce: Annotated[str, Field(max_length=64)]
    name: Annotated[str, Field(max_length=100)]
    kind: JobKind
    #: The sites' name for the data set.
    data: Annotated[str, Field(max_length=100)]
    #: The part of an experiment's table that clients act on.
    settings: dict[str, Any]
    #: What the hub calls each thing that is named by its hash.
    installed: dict[Sha256, Annotated[str, Field(max_length=300)]] = Field({})

    @cached_property
    def id(self) -> str:
        """It follows from the content, so an approval or a charge to the budget holds for that alone."""
        digest = hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()
        return f"{self.number}-{digest[:24]}"


class Offers(Header):
    """All of a site's jobs that have yet to end. Its payload is their offers, as a JSON list."""

    #: The site's number as a client of each.
    clients: list[Count] = Field(max_length=MOST_OFFERS)


class Decision(Header):
    verdict: Verdict
    #: Unless it is accepted, the key in the site's file that stands against it, and why.
    rule: Annotated[str, Field(max_length=200)] = ""
    reason: Annotated[str, Field(max_length=1000)] = ""

    @classmethod
    def against(cls, verdict: Verdict, rule: str, reason: str) -> Decision:
        return cls(verdict=verdict, rule=rule[:200], reason=reason.rstrip(".")[:1000])

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.verdict, self.rule, self.reason]))


class Decisions(Header):
    #: One for each offer.
    decisions: list[Decision] = Field(max_length=MOST_OFFERS)
    #: The hash of the last entry in the site's audit log. The hub's log keeps it, which shows if that one is cut short.
    audit: Sha256
