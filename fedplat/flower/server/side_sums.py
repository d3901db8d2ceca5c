"""The server's side of the secure sums of scores and statistics."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedplat.core.errors import MessageError, printable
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

    def summary(self, nodes: Mapping[int, int], outlines: Mapping[int, Summary]) -> Summary:
        """Of all these clients' rows. A column that too few of them fill counts as blank. It may raise `VoidSum`."""
        from fedplat.data.tables.summaries import Summary

        least, every = self.rules.tolerance.min_clients, {name for own in outlines.values() for name in own.columns()}
        withheld = {name for own in outlines.values() for name in own.withheld}

        def filled(clients: Iterable[int]) -> Counter[str]:
            return Counter(name for one in clients for name in {*outlines[one].numbers, *outlines[one].categories})

        counts = filled(nodes)
        columns = sorted(name for name, count in counts.items() if count >= least and name not in withheld)
        for name in sorted(counts.keys() - {*columns, *withheld}):
            events.warning("Fewer than %d sites fill the column %r, so no sum would hide them.", least, printable(name))

        def check(clients: Iterable[int]) -> None:
            left = filled(clients)
            if min((left[name] for name in columns), default=0) < least:
                raise VoidSum(f"fewer than {least} of the sites that answered have values in a column")

        subject, terms = self.rules.subject, side_sums.moments_terms(columns)
        total, included = self._sum("moments", subject("moments"), nodes, *terms, check)
        rows, pieces, (label, *moments) = side_sums.moments_in(total)
        terms, nodes = side_sums.words_terms(pieces, columns), {client: nodes[client] for client in included}
        words = side_sums.words_in(self._sum("words", subject("words"), nodes, *terms, check)[0])
        numbers = {name: own for name, own in zip(columns, moments, strict=True) if own[0]}
        categories = {name: words[name] for name in columns if name in words and name not in numbers}
        blank = sorted(every - {*numbers, *categories, *withheld})
        return Summary(rows, numbers, categories, blank, sorted(withheld), words.get(None, []), label)

    def _sum(
        self,
        topic: Topic,
        subject: Subject,
        nodes: Mapping[int, int],
        terms: bytes,
        form: Form,
        check: Callable[[Iterable[int]], None] = lambda clients: None,
    ) -> tuple[Vector, list[int]]:
        """`check` is given those who are left before each exchange, and so before the sum is unmasked."""
        collector = Collector(self.rules.tolerance, subject, lambda cohort: (terms, form))
        requests = dict.fromkeys(nodes, b"")
        while requests:
            check(requests)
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
