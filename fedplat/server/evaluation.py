"""The global model as a module: its score on the test set, and its state to save."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedplat.compression.lowrank import whole_state
from fedplat.core import seeding
from fedplat.core.weights import Layout, Weights
from fedplat.data.federated import Samples
from fedplat.models.copies import copy_of
from fedplat.models.cost import ModelCost

_BATCH_BYTES = 16e6


class GlobalModel:
    def __init__(self, module: nn.Module, layout: Layout, cost: ModelCost, device: torch.device, seed: int) -> None:
        self._module = copy_of(module, device, training=False)
        self._built: dict[str, Tensor] = dict((*module.named_parameters(), *module.named_buffers()))
        self._layout, self._device, self._seed = layout, device, seed
        self._batch_size = min(max(int(_BATCH_BYTES / cost.sample_bytes), 32), 2000)

    @torch.no_grad()
    def evaluate(self, weights: Weights, test: Samples, round: int) -> tuple[float, float]:
        """Accuracy and mean loss, over samples."""
        self._layout.write(self._module, weights)
        correct, loss = 0, 0.0
        with seeding.seeded_torch(self._seed, "evaluate", round, device=self._device):
            # Even batches, so that the last is never a lone sample.
            for rows in torch.arange(len(test)).tensor_split(-(-len(test) // self._batch_size)):
                inputs, labels = test.take(rows)
                scores = self._module(inputs).reshape(len(rows), -1)
                correct += int((scores.argmax(1) == labels).sum())
                loss += float(functional.cross_entropy(scores, labels, reduction="sum"))
        return correct / len(test), loss / len(test)

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """Every parameter and buffer, for a checkpoint. Those that do not travel are as the module was built."""
        return self._built | self._layout.views(weights.vector) | weights.buffers

    def state_dict(self, weights: Weights) -> dict[str, Tensor]:
        """Every entry that the user's module loads, frozen ones too. A tied tensor is copied under each name."""
        self._layout.write(self._module, weights)
        entries = whole_state(self._module).items()
        return {name: value.cpu().contiguous().clone() for name, value in entries if isinstance(value, Tensor)}
