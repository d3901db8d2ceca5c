"""The global model as a module: its score on the test set, and its state to save."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.batched import native
from fedplat.clients.engines.batched.scoring import with_native_kernels
from fedplat.clients.engines.replica import Scorer
from fedplat.clients.engines.settings import Choice
from fedplat.core import seeding
from fedplat.core.serialization import save_tensors
from fedplat.core.weights import Weights
from fedplat.data.federated import Samples
from fedplat.models.calling import Call
from fedplat.models.clone import is_stock
from fedplat.models.cost import ModelCost
from fedplat.models.metrics import Tally

#: Given the module that is trained, a state dict for the one that the user built.
ToWhole = Callable[[nn.Module], Mapping[str, Any]]


class GlobalModel:
    def __init__(self, local: LocalTraining, cost: ModelCost, choice: Choice, to_whole: ToWhole) -> None:
        self._to_whole = to_whole
        self._scorer = Scorer(local)
        self._built: dict[str, Tensor] = dict((*local.module.named_parameters(), *local.module.named_buffers()))
        self._layout, self._device, self._seed, self.evaluator = local.layout, local.device, local.seed, local.evaluator
        self._batch_size, self.class_names = cost.scoring_batch, local.data.class_names
        #: The last model that was evaluated, and its counts by class.
        self._by_class: tuple[weakref.ref[Weights], tuple[Tally, Tally] | None] | None = None
        # The kernels would leave stand-ins in whatever a user's forward keeps for their loss or metrics.
        is_self_contained = is_stock(local.module) or not (
            local.evaluator.criterion.own_loss or local.evaluator.original
        )
        is_plain = local.evaluator.criterion.call == Call() and local.data.preprocessing.inputs is None
        self._kernels = native.chosen(choice.tuning.get("kernels")) if is_self_contained and is_plain else None

    def evaluate(self, weights: Weights, test: Samples, round: int) -> dict[str, Any]:
        """The accuracy, the mean loss and the metrics, over samples."""
        with seeding.seeded_module(self._seed, "evaluate", round, 0, self._device):
            module, evaluator = self._scorer.ready(weights)
            module = with_native_kernels(module, self._kernels)
            rated = evaluator.evaluate(module, test, torch.arange(len(test)), self._batch_size)
            self._by_class = weakref.ref(weights), evaluator.by_class(rated, len(self.class_names))
            return dict(zip(("accuracy", "loss", "metrics"), evaluator.summarise(rated), strict=True))

    def by_class(self, weights: Weights, test: Samples, round: int) -> tuple[Tally, Tally] | None:
        """As `Evaluator.by_class`. A model that has just been evaluated is not run again."""
        if self.evaluator.criterion.kind not in ("classification", "segmentation"):
            return None
        if self._by_class is None or self._by_class[0]() is not weights:
            self.evaluate(weights, test, round)
        return self._by_class and self._by_class[1]

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Every parameter and buffer, for a checkpoint. Those that do not travel are as the module was built."""
        return self._built | self._layout.views(weights.vector) | weights.buffers

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """Every entry that the user's module loads, frozen ones too. A tied tensor is copied under each name."""
        return {name: value.cpu().contiguous().clone() for name, value in self._entries(weights).items()}

    def save(self, weights: Weights, path: Path) -> None:
        save_tensors(path, self._entries(weights))

    def _entries(self, weights: Weights) -> dict[str, Tensor]:
        entries = self._to_whole(self._scorer.loaded(weights)).items()
        return {name: value for name, value in entries if isinstance(value, Tensor)}
