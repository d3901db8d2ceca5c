"""The client algorithms that an experiment can name."""

from __future__ import annotations

from fedplat.clients.algorithms.base import Algorithm, Plain
from fedplat.clients.algorithms.feddyn import FedDyn
from fedplat.clients.algorithms.fedprox import Proximal
from fedplat.clients.algorithms.personal import Ditto, FedRep, Finetune
from fedplat.clients.algorithms.scaffold import Scaffold
from fedplat.core.settings import Slot

ALGORITHMS: Slot[Algorithm] = Slot(
    "strategy.objective", Plain, Proximal, Scaffold, FedDyn, FedRep, Ditto, Finetune, base=Algorithm
)
