"""What a real client keeps between tasks: its residual and control variate, its draft, and its copy of the model.

All are saved before an upload leaves, so a restart loses nothing. A task says in which round the server last used this
client's update. That settles the draft, and a draft of a round that is being run again is thrown away.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.state.site_file import ClientMemory
from fedplat.clients.uploads import Uploader, each_client
from fedplat.compression import dense
from fedplat.compression.base import Codec, Compressor
from fedplat.core.errors import MessageError
from fedplat.core.messages import Task, Upload
from fedplat.core.updates import Updates
from fedplat.core.weights import Weights
from fedplat.core.work import stream_of
from fedplat.pipeline import downlink
from fedplat.pipeline.error_feedback import Sender


class Ledger:
    def __init__(self, codec: Codec, down_codec: Codec, local: LocalTraining, memory: ClientMemory) -> None:
        layout, self._seed, self._memory = local.layout, local.seed, memory
        self._uploader: Uploader | None = None
        self._is_stored = self._keeps_copy = isinstance(down_codec, Compressor)
        if isinstance(codec, Compressor):
            self._uploader = Uploader(Sender(codec, layout.sizes), local.seed, local.settings.momentum)
            self._is_stored |= codec.keeps_state or codec.asks_again or layout.is_controlled
        #: About how long an upload is.
        self.expected_bytes = codec.upload_bytes(layout)

    def _entries(self, era: str) -> dict[str, Any]:
        """What is kept from another run, or from another shape of the model, does not apply."""
        if self._memory.values.get("ledger", {}).get("era") != era:
            self._memory.values["ledger"] = {"era": era}
        entries: dict[str, Any] = self._memory.values["ledger"]
        return entries

    def receive(self, era: str, payload: bytes, version: int, like: Weights) -> Weights:
        entries = self._entries(era)
        copy = Weights(entries["copy"], {}, entries["version"]) if "copy" in entries else None
        weights = downlink.receive(payload, version, copy, like, self._seed)
        if self._keeps_copy:
            entries.update(copy=weights.vector, version=version)
        return weights

    def begin(self, era: str, task: Task, weights: Weights, used: tuple[int, int]) -> Tensor | None:
        """Settle the last task. Returns what is to be added to this one's gradients."""
        if self._uploader is None:
            return None
        entries, now = self._entries(era), (task.round, task.inner)
        draft, last = entries.pop("draft", None), entries.get("at", (0, 0))
        # A round that is run again starts from what was kept before its first inner round.
        if task.round != last[0]:
            entries.pop("before", None)
        elif now < last:
            entries["kept"] = entries.get("before", entries.get("kept", {}))
        elif now > last:
            entries.setdefault("before", entries.get("kept", {}))
        if draft is not None and now > last:
            entries["kept"] = self._uploader.settled(draft, used == last)
        entries["at"] = now
        return self._uploader.correction(weights, entries.get("kept", {}))

    def first(self, era: str, task: Task, weights: Weights, updates: Updates, max_loss: float) -> Upload:
        entries = self._entries(era)
        if self._uploader is None:
            delta = Weights(updates.deltas()[0], {name: rows[0] for name, rows in updates.buffers.items()})
            upload = Upload(dense.encode(delta), float(updates.losses[0]))
        else:
            upload, draft = self._uploader.first(task, next(each_client(updates)), entries.get("kept", {}), weights)
            entries["draft"] = draft if upload.loss <= max_loss else None
        self._save()
        return upload

    def second(self, era: str, round: int, inner: int, client: int, request: bytes) -> Upload:
        entries = self._entries(era)
        if self._uploader is None or entries.get("draft") is None or entries["at"] != (round, inner):
            raise MessageError("it was asked about an update that it no longer has")
        upload, entries["draft"] = self._uploader.second(stream_of(round, inner), client, request, entries["draft"])
        self._save()
        return upload

    def _save(self) -> None:
        if self._is_stored:
            self._memory.save()
