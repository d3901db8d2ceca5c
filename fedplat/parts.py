"""What a user's own part subclasses, receives and returns."""

from fedplat.clients.algorithms.base import Algorithm, Finish, LocalTask, Objective, Phase, Start
from fedplat.compression.base import Codec, CodecContext
from fedplat.core.context import Context
from fedplat.core.messages import Plan, Reply
from fedplat.core.updates import Updates
from fedplat.core.work import Work
from fedplat.data.partitions import Partition
from fedplat.strategies.aggregators import Aggregator
from fedplat.strategies.clustering.base import ClusterContext, Clustering, Group
from fedplat.strategies.clustering.tiers import Tiers
from fedplat.strategies.optimizers import Optimizer
from fedplat.strategies.planners import Planner
from fedplat.strategies.schedules import Exchange, Schedule
from fedplat.strategies.selectors import Selector

__all__ = [
    "Aggregator",
    "Algorithm",
    "ClusterContext",
    "Clustering",
    "Codec",
    "CodecContext",
    "Context",
    "Exchange",
    "Finish",
    "Group",
    "LocalTask",
    "Objective",
    "Optimizer",
    "Partition",
    "Phase",
    "Plan",
    "Planner",
    "Reply",
    "Schedule",
    "Selector",
    "Start",
    "Tiers",
    "Updates",
    "Work",
]
