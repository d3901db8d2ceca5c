"""Where a narrow model lies within the whole one, in each round."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from fedplat.core.updates import Updates
from fedplat.core.weights import Layout, Weights


@dataclass(frozen=True)
class Window:
    #: For each entry of the narrow model's flat vector, its place in the whole one's.
    held: Tensor
    #: What each is multiplied by, so that a layer with fewer inputs gives outputs of about the same size.
    scales: Tensor
    #: The same places for each buffer, in its own shape.
    buffers: dict[str, Tensor]

    def cut(self, model: Weights) -> Weights:
        buffers = {name: model.buffers[name].take(places) for name, places in self.buffers.items()}
        return Weights(model.vector[self.held] * self.scales, buffers, model.version)

    def widened(self, chunk: Updates, model: Weights, with_buffers: bool) -> Updates:
        """A narrow model's updates as the whole one's. The buffers' other entries are as in `model`."""
        buffers, clients = {}, len(chunk.work)
        for name, places in self.buffers.items() if with_buffers else ():
            rows = model.buffers[name].reshape(1, -1).repeat(clients, 1)
            rows[:, places.reshape(-1)] = chunk.buffers[name].reshape(clients, -1)
            buffers[name] = rows.view(clients, *model.buffers[name].shape)
        return chunk.widened(self.held, 1 / self.scales, len(model.vector), buffers)


class Windows:
    def __init__(
        self,
        whole: Layout,
        indices: Callable[[float, int], Mapping[str, Tensor]],
        scales: Mapping[float, Mapping[str, float]],
        is_rolling: bool,
        device: torch.device,
    ) -> None:
        """`indices` gives each tensor's places for a width and a shift. `scales` has the factors that are not 1."""
        self.size, self._is_rolling = whole.size, is_rolling
        self._whole, self._indices, self._scales, self._device = whole, indices, scales, device
        #: The window of a width and a shift. Late replies and residuals ask for those of earlier rounds.
        self.at = lru_cache(4 * len(scales))(self._window)

    def to(self, device: torch.device) -> Windows:
        return Windows(self._whole, self._indices, self._scales, self._is_rolling, device)

    def shift(self, width: float, round: int) -> int:
        return round - 1 if self._is_rolling and width < 1 else 0

    def first_channels(self, width: float, whole: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Any of the whole model's tensors, as a narrow model is built with them."""
        places = self._indices(width, 0)
        return {name: own.take(places[name].to(own.device)) for name, own in whole.items() if name in places}

    def _window(self, width: float, shift: int) -> Window:
        whole, places, device = self._whole, self._indices(width, shift), self._device
        held, scales, start = [], [], 0
        for name, size in zip(whole.shapes, whole.sizes, strict=True):
            held.append(places[name].reshape(-1) + start)
            scales.append(torch.full(held[-1].shape, self._scales[width].get(name, 1.0), dtype=torch.float32))
            start += size
        buffers = {name: places[name].to(device) for name in whole.buffer_names}
        return Window(torch.cat(held).to(device), torch.cat(scales).to(device), buffers)
