"""The global model as a module: its score on the test set, and its state to save."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fedplat.clients.batched import native
from fedplat.clients.batched.scoring import quickened
from fedplat.clients.engines import Choice
from fedplat.clients.local import LocalTraining
from fedplat.compression.lowrank import whole_state
from fedplat.core import seeding
from fedplat.core.weights import Weights
from fedplat.data.federated import Samples
from fedplat.models.copies import copy_of
from fedplat.models.cost import ModelCost


class GlobalModel:
    def __init__(self, local: LocalTraining, cost: ModelCost, choice: Choice) -> None:
        self._module = copy_of(local.module, local.device, training=False)
        self._built: dict[str, Tensor] = dict((*local.module.named_parameters(), *local.module.named_buffers()))
        self._layout, self._device, self._seed, self.judge = local.layout, local.device, local.seed, local.judge
        self._batch_size = cost.scoring_batch
        self._scorer = quickened(self._module, native.chosen(choice.tuning.get("kernels")))

    def evaluate(self, weights: Weights, test: Samples, round: int) -> dict[str, Any]:
        """The accuracy, the mean loss and the metrics, over samples."""
        self._layout.write(self._module, weights)
        with seeding.seeded_torch(self._seed, "evaluate", round, device=self._device):
            rated = self.judge.rate(self._scorer, test, torch.arange(len(test)), self._batch_size)
        return dict(zip(("accuracy", "loss", "metrics"), self.judge.verdict(rated), strict=True))

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Every parameter and buffer, for a checkpoint. Those that do not travel are as the module was built."""
        return self._built | self._layout.views(weights.vector) | weights.buffers

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """Every entry that the user's module loads, frozen ones too. A tied tensor is copied under each name."""
        self._layout.write(self._module, weights)
        entries = whole_state(self._module).items()
        return {name: value.cpu().contiguous().clone() for name, value in entries if isinstance(value, Tensor)}
