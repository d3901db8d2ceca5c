"""Gives the round loop its server and model: at the start, after a resume, and when Pufferfish's warm-up ends."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.config import compatibility
from fedplat.core.transport import Transport
from fedplat.core.weights import CONTROL
from fedplat.models.cost import ModelCost
from fedplat.models.transforms.low_rank import split_weights
from fedplat.runner.simulated import Opening, Stage
from fedplat.server.evaluation import GlobalModel
from fedplat.server.in_flight import InFlight
from fedplat.server.lanes import Server
from fedplat.server.state import ServerState

events = logging.getLogger("fedplat.events")


def fill(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Copy in those of `tensors` that the module has. Its other form, whole or factorised, has the rest."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in tensors:
            tensor.detach().copy_(tensors[name])


@dataclass
class Phases:
    opening: Opening
    stage: Stage

    def begin(self) -> tuple[ServerState, Server, GlobalModel]:
        """The prepared modules hold the checkpoint's weights by now."""
        prepared, checkpoint, low_rank = self.opening.prepared, self.opening.checkpoint, self.opening.prepared.low_rank
        if low_rank and checkpoint and checkpoint.round > low_rank.warmup:
            local, cost, transport = low_rank.local, low_rank.cost, self.stage.factorise(low_rank)
        else:
            local, cost, transport = prepared.local, prepared.cost, self.stage.transport
        state = ServerState(local.layout.first(local.module, local.device, checkpoint.version if checkpoint else 0))
        if checkpoint:
            state.round, state.parts = checkpoint.round, defaultdict(dict, checkpoint.parts)
            state.flights = InFlight.restored(checkpoint.flights)
            if CONTROL in checkpoint.model:
                state.weights.buffers[CONTROL] = checkpoint.model[CONTROL]
        return state, *self._assemble(local, cost, transport)

    def reshape(self, state: ServerState) -> tuple[Server, GlobalModel] | None:
        whole, low_rank = self.opening.prepared.local, self.opening.prepared.low_rank
        if low_rank is None or state.round != low_rank.warmup:
            return None
        state.flights.abandon(state.round, self.stage.transport)
        tensors = whole.layout.views(state.weights.vector) | state.weights.buffers
        fill(low_rank.local.module, split_weights(tensors, low_rank.ranks))
        state.weights = low_rank.local.layout.first(low_rank.local.module, whole.device, state.weights.version + 1)
        # Momentum, speeds, thresholds and missed steps were all of the other shape.
        lasting = ("selector", "clustering", *["aggregator"] * (self.opening.experiment.privacy.noise is not None))
        state.parts = defaultdict(dict, {name: state.parts[name] for name in lasting})
        sizes = (f"{local.layout.size:,}" for local in (low_rank.local, whole))
        events.info("From round %d the model is factorised, and has %s parameters of %s.", state.round + 1, *sizes)
        return self._assemble(low_rank.local, low_rank.cost, self.stage.factorise(low_rank))

    def _assemble(self, local: LocalTraining, cost: ModelCost, transport: Transport) -> tuple[Server, GlobalModel]:
        experiment, stage = self.opening.experiment, self.stage
        strategy, wanted, clients = (
            stage.strategy or experiment.strategy,
            stage.wanted or experiment.wanted,
            experiment.data.clients,
        )
        if experiment.privacy.noise is not None:
            # A round waits for everyone whose coin came up, however many that is.
            strategy, wanted = compatibility.privatised(strategy, experiment, local.layout), clients
        server = Server(
            strategy, transport, local.layout, experiment.train, wanted, experiment.seed, clients, stage.edges
        )
        return server, GlobalModel(local, cost, stage.choice)
