"""A run's model as the user built it, and any other variant that a transform makes of it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.own_steps import with_own_steps
from fedplat.clients.engines.settings import Choice
from fedplat.core import seeding
from fedplat.core.weights import WHOLE, Layout, assign
from fedplat.data.federated import Samples
from fedplat.models.clone import copy_of
from fedplat.models.cost import ModelCost, measure
from fedplat.models.transforms.base import Reshaped, Transform
from fedplat.models.windows import Windows
from fedplat.server.evaluation import GlobalModel
from fedplat.server.state import Server, ServerState

events = logging.getLogger("fedplat.events")


@dataclass(frozen=True)
class Variant:
    local: LocalTraining
    cost: ModelCost
    #: None for the model as the user built it.
    reshaped: Reshaped | None = None
    #: For a reshaped variant, the cost of the model that it was made from.
    whole_cost: ModelCost | None = None
    #: The narrow models by their widths, from the widest down, and where they lie in this one.
    narrower: Mapping[float, Variant] = field(default_factory=dict)
    windows: Windows | None = None

    @property
    def widths(self) -> dict[float, Variant]:
        return {1.0: self, **self.narrower}

    @property
    def name(self) -> str:
        return self.reshaped.name if self.reshaped else WHOLE

    def assign(self, tensors: Mapping[str, Tensor]) -> None:
        """The narrow models get them too, since no task carries their frozen weights."""
        assign(self.local.module, tensors)
        for width, narrow in self.narrower.items():
            assert self.windows is not None
            assign(narrow.local.module, self.windows.first_channels(width, tensors))

    def global_model(self, choice: Choice) -> GlobalModel:
        to_whole = self.reshaped.to_whole if self.reshaped else lambda module: module.state_dict()
        return GlobalModel(self.local, self.cost, choice, to_whole)


def variants_of(whole: Variant, transform: Transform, examples: Samples) -> dict[str, Variant]:
    """By name, in the order of their rounds. All are made now, so that what is wrong with one shows before the run."""
    local = _with_phase_costs(whole.local, whole.cost, examples)
    whole = replace(whole, local=local, cost=with_own_steps(whole.cost, local, examples))
    with seeding.seeded_torch(local.seed, "factors"), torch.enable_grad():
        if (reshaped := transform.reshaped(local.module, examples, local.evaluator)) is None:
            return {WHOLE: whole}
        cost = measure(reshaped.module, examples, local.evaluator.criterion.call)
    layout = local.algorithm.with_extras(Layout.of(reshaped.module))
    local = replace(local, module=reshaped.module, layout=layout, length_cost=cost.by_length)
    variant = Variant(local, with_own_steps(cost, local, examples), reshaped, whole.cost)
    return {WHOLE: whole, variant.name: variant}


def variant_in(variants: Mapping[str, Variant], round: int) -> Variant:
    return [v for v in variants.values() if v.reshaped is None or v.reshaped.after_round < round][-1]


def _with_phase_costs(local: LocalTraining, cost: ModelCost, examples: Samples) -> LocalTraining:
    """A phase needs no gradients of the layers that it leaves as they are."""

    def relative(frozen: frozenset[str]) -> float:
        module = copy_of(local.module)
        for name in frozen:
            module.get_parameter(name).requires_grad_(False)
        if not (frozen and cost.sample_flops and any(parameter.requires_grad for parameter in module.parameters())):
            return 1.0
        with seeding.seeded_torch(local.seed, "phases"), torch.enable_grad():
            return measure(module, examples, local.evaluator.criterion.call).sample_flops / cost.sample_flops

    if not local.keeps_own:
        return local
    return replace(local, phase_costs=tuple(relative(local.frozen_in(phase)) for phase in local.phases))


def switch(server: Server, state: ServerState, local: LocalTraining, reshaped: Reshaped) -> None:
    """Go on from the whole model to the variant that `local` trains."""
    state.in_flight.abandon(state.round, server.transport)
    assign(local.module, reshaped.from_whole(server.layout.views(state.weights.vector) | state.weights.buffers))
    state.weights = local.layout.first(local.module, local.device, state.weights.version + 1)
    # Momentum, speeds, thresholds and missed steps were all of the other shape.
    lasting = ("selector", "clustering", *(stage.name for stage in server.pipeline.stages if stage.outlasts_shape))
    state.parts = defaultdict(dict, {name: state.parts[name] for name in lasting})
    server.transport.switch(reshaped.name)
    sizes = f"{local.layout.size:,}", f"{server.layout.size:,}"
    events.info("From round %d the model is %s, and has %s parameters of %s.", state.round + 1, reshaped.name, *sizes)
