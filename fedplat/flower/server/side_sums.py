"""The server's side of the secure sums of scores and statistics."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedplat.core.errors import MessageError
from fedplat.core.messages import Score
from fedplat.core.spool import Bytes
from fedplat.core.weights import Weights
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import pack, unpack
from fedplat.flower.protocol.messages import SumRequest, Surveyed
from fedplat.flower.protocol.payload import Payload
from fedplat.flower.server.messenger import Messenger
from fedplat.secure import side_sums
from fedplat.secure.code import VoidSum
from fedplat.secure.protocol.collector import Collector
from fedplat.secure.protocol.messages import Subject
from fedplat.secure.protocol.ring import Form, Vector
from fedplat.secure.side_sums import Rules, Topic
from fedplat.secure.stage import model_hash

if TYPE_CHECKING:
    from fedplat.data.tables.summaries import Summary

events = logging.getLogger("fedplat.events")


@dataclass(frozen=True)
class SideSums:
    messenger: Messenger
    rules: Rules
    #: The longest wait in each exchange.
    most_s: float

    def score(self, nodes: Mapping[int, int], round: int, model: Weights, tally_size: int) -> dict[int, Score]:
        """Of all these clients together, under the number of one of them. `nodes` has each client's node."""
        subject = self.rules.subject("scores", round, model_hash(model))
        try:
            total, included = self._sum("scores", subject, nodes, b"", side_sums.score_form(tally_size))
            return {included[0]: side_sums.score_in(total)}
        except VoidSum as cause:
            events.warning("Round %d: there is no score, since in its secure sum %s.", round, cause)
            return {}

    def summary(self, nodes: Mapping[int, int], outline: Summary, blank: set[str]) -> Summary:
        """Of all these clients' rows, given the columns that their outlines have. It may raise `VoidSum`."""
        from fedplat.data.tables.summaries import Summary

        terms = side_sums.moments_terms(outline.numbers)
        total, included = self._sum("moments", self.rules.subject("moments"), nodes, *terms)
        rows, pieces, (label, *moments) = side_sums.moments_in(total)
        terms, nodes = side_sums.words_terms(pieces), {client: nodes[client] for client in included}
        words = side_sums.words_in(self._sum("words", self.rules.subject("words"), nodes, *terms)[0])
        numbers = dict(zip(sorted(outline.numbers), moments, strict=True))
        categories = {name: words.get(name, []) for name in outline.categories}
        return Summary(rows, numbers, categories, sorted(blank), outline.withheld, words.get(None, []), label)

    def _sum(
        self, topic: Topic, subject: Subject, nodes: Mapping[int, int], terms: bytes, form: Form
    ) -> tuple[Vector, list[int]]:
        collector = Collector(self.rules.tolerance, subject, lambda cohort: (terms, form))
        requests = dict.fromkeys(nodes, b"")
        while requests:
            header, answers = SumRequest(topic=topic, step=int(collector.step)), dict[int, Bytes]()
            contents = {nodes[client]: pack(header, Payload(request)) for client, request in requests.items()}
            heard = self.messenger.ask(messages.SUM, contents, self.most_s)
            for client in requests:
                try:
                    if len(payload := unpack(heard.get(nodes[client]), Surveyed)[1]):
                        answers[client] = payload
                except MessageError as error:
                    collector.refused[client] = str(error)
            requests = collector.requests(answers)
        for client, cause in collector.refused.items():
            events.warning("Client %d left the secure sum of %s: %s.", client, topic, cause.rstrip("."))
        if collector.total is None:
            raise VoidSum(collector.void or "no client could be asked")
        return collector.total, collector.included
