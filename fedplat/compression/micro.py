"""MiCRO (Yoon and Oh, HiPC 2023) and ExDyna (CCGrid 2024): contiguous partitions and one shared threshold.

The published controller needs 462 steps to mend a tenfold error, which is too slow for rounds. Ours starts from the
nominations' own magnitudes, multiplies by (nominated / aim)^0.2, and caps a nomination at 2k entries. Each round has
other clients, so the number nominated swings whatever the threshold. Ours therefore aims above k, and the server trims.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import Field

from fedplat.compression import selection, wire
from fedplat.compression.base import CodecContext, Cohort, Decoder
from fedplat.compression.bits import Ints
from fedplat.compression.partitioned import Partitioned, PartitionedDecoder, Spans
from fedplat.compression.quantisers import Floats
from fedplat.compression.wire import Packet

_BLOCKS, _ALIGNMENT, _IMBALANCE = 1024, 32, 1.05


class Micro(Partitioned):
    """After MiCRO: each client nominates what passes a shared threshold in one of equal partitions."""

    kind: str = "micro"
    rule: Literal["ours", "published"] = Field("ours", description="how the threshold starts, and follows the union")
    surplus: float = Field(2.0, ge=1, le=100, description="our rule aims at this many times k nominations")

    def nominate(self, update: Floats, k: int, context: CodecContext) -> Ints:
        (start, stop, *_), threshold = wire.read_brief(context.brief, 2)
        magnitudes = np.abs(update[start:stop])
        if not threshold > 0:
            return start + selection.top_k(magnitudes, k)
        chosen = selection.at_least(magnitudes, threshold, 2 * k if self.rule == "ours" else len(update))
        return start + (chosen if len(chosen) else selection.top_k(magnitudes, 1))

    def decoder(self, cohort: Cohort) -> Decoder:
        return _MicroDecoder(self, cohort)


class ExDyna(Micro):
    """After ExDyna: as micro, but blocks move from a partition that nominates much to a neighbour that does not."""

    kind: str = "exdyna"

    def decoder(self, cohort: Cohort) -> Decoder:
        return _ExDynaDecoder(self, cohort)


class _MicroDecoder(PartitionedDecoder):
    def __init__(self, codec: Micro, cohort: Cohort) -> None:
        super().__init__(codec, cohort)
        self._published, self._aim = codec.rule == "published", int(codec.surplus * self.k)
        self.state.setdefault("threshold", 1 / (2 * math.sqrt(self.k)) if self._published else 0.0)
        self._bounds = self.bounds()

    def bounds(self) -> list[int]:
        return [self.size * part // len(self.cohort) for part in range(len(self.cohort) + 1)]

    def spans(self, partition: int) -> Spans:
        return [(self._bounds[partition], self._bounds[partition + 1])]

    def briefs(self) -> list[bytes]:
        spans = (self.spans(self.partition_of(slot))[0] for slot in range(len(self.cohort)))
        return [wire.write_brief(span, self.state["threshold"]) for span in spans]

    def most_nominations(self) -> int:
        return self.size if self._published else 2 * self.k

    def learn(self, nominations: Mapping[int, Packet]) -> None:
        state, count = self.state, sum(len(packet.values) for packet in nominations.values())
        if self._published:
            state["threshold"] *= 1.005 if count / self.k > 1.1 else 0.995 if count / self.k <= 0.909 else 1.00125
        elif state["threshold"] and count > len(nominations):
            state["threshold"] = min(state["threshold"] * selection.correction(count, self._aim), 1e30)
        elif count:
            # There is no threshold, or next to nothing passed it. A median, so that no one client sets the new one.
            share = -(-self._aim // len(nominations))
            own = (np.sort(np.abs(packet.values))[-share:] for packet in nominations.values())
            start = statistics.median_low(float(largest[0]) for largest in own if len(largest))
            state["threshold"] = min(start, state["threshold"] or start)


class _ExDynaDecoder(_MicroDecoder):
    def bounds(self) -> list[int]:
        """Blocks are a multiple of 32 entries, so a small model has fewer than 1,024. The last takes what is left."""
        count, parts = min(max(self.size // _ALIGNMENT, 1), _BLOCKS), len(self.cohort)
        if len(self.state.get("blocks", ())) != parts:
            self.state["blocks"] = np.diff([count * part // parts for part in range(parts + 1)]).tolist()
        width = self.size // count // _ALIGNMENT * _ALIGNMENT
        return [0, *(width * blocks for blocks in itertools.accumulate(self.state["blocks"][:-1])), self.size]

    def learn(self, nominations: Mapping[int, Packet]) -> None:
        super().learn(nominations)
        blocks, counts = self.state["blocks"], {part: len(packet.values) for part, packet in nominations.items()}
        mean, fewest = sum(counts.values()) / len(counts), max(sum(blocks) / (4 * len(blocks)), 1)
        for left in range(len(blocks) - 1):
            if left in counts and left + 1 in counts:
                light, heavy = sorted((left, left + 1), key=counts.__getitem__)
                if (
                    counts[heavy] > _IMBALANCE * mean
                    and counts[light] < mean / _IMBALANCE
                    and blocks[heavy] - 1 >= fewest
                ):
                    blocks[heavy] -= 1
                    blocks[light] += 1
