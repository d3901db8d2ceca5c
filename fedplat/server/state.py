"""All that changes from round to round. Random streams have no state: they derive from the round."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from fedplat.core.weights import Weights
from fedplat.server.in_flight import InFlight


@dataclass
class ServerState:
    weights: Weights
    round: int = 0
    parts: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    flights: InFlight = field(default_factory=InFlight)
