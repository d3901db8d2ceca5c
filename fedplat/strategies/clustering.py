"""Clusterings decide the tiers and groups that clients train in."""

from __future__ import annotations

from fedplat.core.settings import Part, Slot


class NoClustering(Part):
    """Every client talks to the one server, and there is one model."""

    kind: str = "none"


CLUSTERINGS: Slot[Part] = Slot("strategy.clustering", NoClustering)
