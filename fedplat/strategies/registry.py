"""The server's parts that an experiment can name. The first kind of each is the default."""

from __future__ import annotations

from fedplat.core.settings import Slot
from fedplat.strategies.adaptive import Adaptive
from fedplat.strategies.aggregators import Aggregator, Fair, Mean, Normalised, Nova
from fedplat.strategies.amble import Amble
from fedplat.strategies.asynchronous import Buffered, Mixing
from fedplat.strategies.clustering.balanced import Balanced
from fedplat.strategies.clustering.base import Clustering, NoClustering
from fedplat.strategies.clustering.measured import Measured
from fedplat.strategies.clustering.placing import Even, Nearest
from fedplat.strategies.clustering.similar import Similar
from fedplat.strategies.clustering.tiers import Edges, Random
from fedplat.strategies.oort import Oort
from fedplat.strategies.optimizers import Adam, Optimizer, Sgd, Yogi
from fedplat.strategies.overlap import Overlap
from fedplat.strategies.planners import Fixed, Planner
from fedplat.strategies.robust import Clipped, Median, MultiKrum, TrimmedMean
from fedplat.strategies.schedules import Barrier, Deadline, Schedule
from fedplat.strategies.selectors import BySamples, PowerOfChoice, Selector, Uniform

SELECTORS: Slot[Selector] = Slot("strategy.selector", Uniform, BySamples, PowerOfChoice, Oort, base=Selector)
PLANNERS: Slot[Planner] = Slot("strategy.planner", Fixed, Amble, Adaptive, base=Planner)
AGGREGATORS: Slot[Aggregator] = Slot(
    "strategy.aggregator", Mean, Fair, Normalised, Nova, Clipped, Median, TrimmedMean, MultiKrum, base=Aggregator
)
CLUSTERINGS: Slot[Clustering] = Slot(
    "strategy.clustering", NoClustering, Balanced, Random, Edges, Measured, Even, Nearest, Similar, base=Clustering
)
OPTIMIZERS: Slot[Optimizer] = Slot("strategy.optimizer", Sgd, Adam, Yogi, base=Optimizer)
SCHEDULES: Slot[Schedule] = Slot("strategy.schedule", Barrier, Deadline, Overlap, Buffered, Mixing, base=Schedule)
