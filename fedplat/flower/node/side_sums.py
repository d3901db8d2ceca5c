"""A site's side of the secure sums of scores and statistics. It is in a sum only once it has something to give."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fedplat.core.errors import MessageError
from fedplat.core.messages import Score
from fedplat.core.weights import Weights
from fedplat.secure import exact, side_sums
from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.messages import Step, Subject
from fedplat.secure.protocol.participant import Participant, Trust
from fedplat.secure.side_sums import Contribution, Rules, Topic
from fedplat.secure.stage import model_hash

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Summary


class SideSums:
    def __init__(self, client: int, rules: Rules, trust: Trust) -> None:
        self._client, self._rules, self._trust = client, rules, trust
        self._ready: dict[Topic, tuple[Subject, Trust, Contribution]] = {}
        self._open: dict[Topic, tuple[Participant, Contribution]] = {}

    def begin(self, run: str) -> None:
        self._trust.ledger.run = run

    def hold_score(self, score: Score | None, round: int, model: Weights, tally_size: int) -> None:
        self._ready.pop("scores", None)
        if score and abs(score.loss_sum) < exact.LARGEST:
            subject = self._rules.subject("scores", round, model_hash(model))
            self._ready["scores"] = subject, self._trust, lambda terms: side_sums.score_vector(score, tally_size)

    def hold_summary(self, summary: Summary) -> Summary:
        """Gives what may be told in the open. No run has begun yet, so there is no round to enter in the ledger."""
        trust, subject = replace(self._trust, ledger=SumLedger()), self._rules.subject
        self._ready["moments"] = subject("moments"), trust, partial(side_sums.moments_vector, summary)
        self._ready["words"] = subject("words"), trust, partial(side_sums.words_vector, summary)
        return side_sums.outline(summary)

    def answer(self, topic: Topic, step: int, request: bytes) -> bytes:
        if step == Step.KEYS:
            if topic not in self._ready:
                return b""
            subject, trust, contribution = self._ready.pop(topic)
            self._open[topic] = Participant(self._client, trust, self._rules.tolerance, subject), contribution
            return self._open[topic][0].keys
        if topic not in self._open:
            raise MessageError("it asks about a secure sum whose secrets were lost in a restart")
        participant, contribution = self._open[topic]
        return participant.answer(step, request, lambda setup: contribution(setup.terms))
