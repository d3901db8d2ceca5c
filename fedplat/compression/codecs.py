"""Codecs decide the bytes of a message."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from fedplat.core.settings import Part, Slot

if TYPE_CHECKING:
    from fedplat.core.weights import Layout


class Codec(Part):
    @abstractmethod
    def message_bytes(self, layout: Layout) -> int:
        """The length of a model or an update on the wire."""


class Dense(Codec):
    """Every trainable parameter as float32, then the buffers as they are stored."""

    kind: str = "dense"

    def message_bytes(self, layout: Layout) -> int:
        return 4 * layout.size + layout.buffer_bytes


CODECS: Slot[Codec] = Slot("strategy.codec", Dense)
