"""One secure sum among clients in this process."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedplat.secure.protocol.collector import Collector
from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.messages import Step, Subject
from fedplat.secure.protocol.participant import Participant, Trust
from fedplat.secure.protocol.ring import Section, Vector

FORM = Section(300, 13), Section(3, 64)
SUBJECT = Subject(b"job", 7, b"model")
FEW = Tolerance(dropouts=0.3, colluders=0.1, min_clients=3)


class Round:
    def __init__(self, count, tolerance=FEW, seed=0):
        self.tolerance, rng = tolerance, np.random.default_rng(seed)
        self.clients = sorted(rng.choice(10 * count, count, replace=False).tolist())
        self.values = {c: [rng.integers(-20, 20, 300), rng.integers(-(2**50), 2**50, 3)] for c in self.clients}
        keys = {client: Ed25519PrivateKey.generate() for client in self.clients}
        self.roster = {key.public_key().public_bytes_raw() for key in keys.values()}
        self.trusts = {client: Trust(key, self.roster, SumLedger(), 3) for client, key in keys.items()}
        self.participants = {client: self.participant(client) for client in self.clients}
        self.collector = Collector(tolerance, SUBJECT, lambda cohort: (b"terms", FORM))
        #: By step.
        self.requests, self.answers = {}, {}

    def participant(self, client, subject=SUBJECT, trust=None):
        trust = trust or self.trusts[client]
        return Participant(client, trust, self.tolerance, subject)

    def answer(self, client, step, request):
        return self.participants[client].answer(step, request, lambda setup: Vector(FORM, self.values[client]))

    def run(self, leaves=None, alter=lambda step, answers: None, until=None):
        """`leaves` has the first step that a client does not answer. It returns the requests of the step `until`."""
        requests = dict.fromkeys(self.clients)
        for step in Step:
            self.requests[step] = requests
            if step == until or not requests:
                break
            self.answers[step] = {
                client: self.answer(client, step, request) if step else self.participants[client].keys
                for client, request in requests.items()
                if step < (leaves or {}).get(client, len(Step))
            }
            alter(step, self.answers[step])
            requests = self.collector.requests(self.answers[step])
        return requests

    def has_sum_of(self, clients):
        sums = [sum(self.values[client][section] for client in clients) for section in range(len(FORM))]
        return self.collector.included == clients and all(map(np.array_equal, self.collector.total.signed(), sums))
