"""The transforms that an experiment can name."""

from __future__ import annotations

from fedplat.core.settings import Slot
from fedplat.models.transforms.base import NoTransform, Transform
from fedplat.models.transforms.narrow import Narrow
from fedplat.models.transforms.pufferfish import Pufferfish

TRANSFORMS: Slot[Transform] = Slot("strategy.transform", NoTransform, Pufferfish, Narrow)
