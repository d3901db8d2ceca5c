"""Top-k with error feedback for a whole chunk, on the GPU that trained it.

Updates and residuals stay there. Only the chosen entries cross to the host, which codes them into the same bytes as a
real client would.
"""

from __future__ import annotations

import math
import time

import numpy as np
import torch
from torch import Tensor

from fedplat.compression import wire
from fedplat.compression.base import Codec, CodecContext
from fedplat.compression.sparsifiers import TopK
from fedplat.core.messages import Upload
from fedplat.pipeline.base import Outgoing
from fedplat.pipeline.encode import Encode
from fedplat.pipeline.error_feedback import INDICES, RESIDUAL, UPDATE, VALUES, VOID

_DEVICES = ("cuda",)


def suits(codec: Codec, device: torch.device) -> bool:
    return device.type in _DEVICES and type(codec) is TopK


def _largest(updates: Tensor, k: int) -> Tensor:
    """Each row's k largest, in ascending order of index. Of equal ones, the lowest indices win."""
    keys = (updates.abs().view(torch.int32).long() << 32) - torch.arange(updates.shape[1], device=updates.device)
    return keys.topk(k, sorted=False).indices.sort().values


class DeviceTopK(Encode):
    """Its states hold tensors, where other codecs' hold arrays."""

    codec: TopK

    @torch.no_grad()
    def send(self, chunk: Outgoing) -> None:
        if chunk.tasks[0].is_lossless:
            super().send(chunk)
            return
        codec, tasks, updates = self.codec, chunk.tasks, chunk.updates.deltas().clone()
        states = [self.for_model(task, state or {}) for task, state in zip(tasks, chunk.pending, strict=True)]
        for update, state in zip(updates, states, strict=True):
            if RESIDUAL in state:
                update += torch.as_tensor(state[RESIDUAL], device=update.device) * float(np.float32(1 - codec.decay))

        began = time.perf_counter()
        chosen = _largest(updates, codec.k(updates.shape[1]))
        indices, values = chosen.cpu().numpy(), updates.gather(1, chosen).cpu().numpy()
        unsent_squares = updates.scatter(1, chosen, 0).square_().sum(1).tolist()
        select_s = (time.perf_counter() - began) / len(tasks)

        sent, sparse = np.zeros_like(values), np.zeros(updates.shape[1], np.float32)
        rows = zip(tasks, chunk.updates.losses.tolist(), unsent_squares, self.buffer_bytes(chunk), strict=True)
        for row, (task, loss, squares, beside) in enumerate(rows):
            if not (math.isfinite(loss) and math.isfinite(squares) and wire.is_tame(values[row])):
                chunk.uploads.append(Upload(VOID.message + beside, loss))
                chunk.pending[row] = None
                continue
            # The codec reads only the chosen entries, so an earlier client's may stay.
            sparse[indices[row]] = values[row]
            context = CodecContext(self.place(task), self.sizes, budget_bytes=self.room(task, beside))
            encoded = codec.fit(sparse, indices[row][values[row] != 0], context)
            assert encoded.packet is not None and encoded.packet.indices is not None  # noqa: PT018
            sent[row, indices[row].searchsorted(encoded.packet.indices)] = encoded.packet.values
            norm = math.sqrt(squares + wire.squared_norm(values[row] - sent[row])) if codec.feedback else None
            chunk.uploads.append(Upload(encoded.message + beside, loss, select_s, norm))
            chunk.pending[row] = {name: array for name, array in states[row].items() if name != RESIDUAL}

        sent_values = torch.from_numpy(sent).to(updates.device)
        for row, pending in enumerate(chunk.pending):
            if pending is not None and codec.feedback:
                # Copies, since a view would keep the whole chunk in memory.
                pending |= {
                    UPDATE: updates[row].clone(),
                    INDICES: chosen[row].clone(),
                    VALUES: sent_values[row].clone(),
                }
