"""Top-k with error feedback for a whole chunk, on the GPU that trained it.

Updates and residuals stay there. Only the chosen entries cross to the host, which codes them into the same bytes as a
real client would.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.uploads import Uploader
from fedplat.compression import dense, wire
from fedplat.compression.base import Compressor, Job, State
from fedplat.compression.quantisers import Place
from fedplat.compression.sparsifiers import TopK
from fedplat.core.messages import ANCHOR, Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.pipeline.error_feedback import INDICES, RESIDUAL, UPDATE, VALUES, VOID, Sender

_DEVICES = ("cuda",)


def uploader_for(codec: Compressor, local: LocalTraining) -> Uploader:
    is_resident = local.device.type in _DEVICES and type(codec) is TopK and not local.layout.is_controlled
    kind = _ResidentUploader if is_resident else Uploader
    return kind(Sender(codec, local.layout.sizes), local.seed, local.settings.momentum)


def _largest(updates: Tensor, k: int) -> Tensor:
    """Each row's k largest, in ascending order of index. Of equal ones, the lowest indices win."""
    keys = (updates.abs().view(torch.int32).long() << 32) - torch.arange(updates.shape[1], device=updates.device)
    return keys.topk(k, sorted=False).indices.sort().values


@dataclass(frozen=True)
class _ResidentUploader(Uploader):
    """Its drafts and states hold tensors, where others hold arrays."""

    @torch.no_grad()
    def firsts(
        self, tasks: Sequence[Task], chunk: Updates, kept: Sequence[State], weights: Weights
    ) -> Iterator[tuple[Upload, State | None]]:
        codec = self.sender.codec
        assert isinstance(codec, TopK)
        if tasks[0].model == ANCHOR:
            yield from super().firsts(tasks, chunk, kept, weights)
            return
        updates, states = chunk.deltas().clone(), list(map(self._for_model, tasks, kept))
        for update, state in zip(updates, states, strict=True):
            if RESIDUAL in state:
                update += torch.as_tensor(state[RESIDUAL], device=update.device) * float(np.float32(1 - codec.decay))
        began, chosen = time.perf_counter(), _largest(updates, codec.k(updates.shape[1]))
        found = chosen, updates.gather(1, chosen), updates.scatter(1, chosen, 0).square_().sum(1), chunk.losses
        indices, values, unsent, losses = (tensor.cpu().numpy() for tensor in found)
        select_s, buffers = (time.perf_counter() - began) / len(tasks), {n: b.cpu() for n, b in chunk.buffers.items()}

        uploads, sent, sparse = list[Upload](), np.zeros_like(values), np.zeros(updates.shape[1], np.float32)
        for row, (task, loss, squares) in enumerate(zip(tasks, losses.tolist(), unsent.tolist(), strict=True)):
            beside = dense.write_buffers({name: rows[row] for name, rows in buffers.items()})
            if not (math.isfinite(loss) and math.isfinite(squares) and wire.is_tame(values[row])):
                uploads.append(Upload(VOID.message + beside, loss, None, None))
                continue
            job = Job(Place(self.seed, task.stream, task.client), self.sender.sizes, b"", self._room(task, beside))
            # The codec reads only the chosen entries, so an earlier client's may stay.
            sparse[indices[row]] = values[row]
            encoded = codec.fit(sparse, indices[row][values[row] != 0], job)
            assert encoded.packet is not None and encoded.packet.indices is not None  # noqa: PT018
            sent[row, indices[row].searchsorted(encoded.packet.indices)] = encoded.packet.values
            norm = math.sqrt(squares + wire.squared_norm(values[row] - sent[row])) if codec.feedback else None
            uploads.append(Upload(encoded.message + beside, loss, select_s, norm))

        rows = zip(updates, chosen, torch.from_numpy(sent).to(updates.device), strict=True)
        for upload, state, own in zip(uploads, states, rows, strict=True):
            draft: dict[str, Any] = {name: array for name, array in state.items() if name != RESIDUAL}
            if codec.feedback:
                # Copies, since a view would keep the whole chunk in memory.
                draft |= {name: tensor.clone() for name, tensor in zip((UPDATE, INDICES, VALUES), own, strict=True)}
            yield upload, draft if draft and upload.select_s is not None else None
