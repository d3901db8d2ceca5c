"""The protocol with no cryptography, for the simulator. The masks would cancel, so the sum is the same.

Every message has its real length, and a sum fails for the same dropouts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fedplat.secure.protocol.collector import Collector
from fedplat.secure.protocol.graph import Tolerance, degree_and_threshold
from fedplat.secure.protocol.messages import BOX_BYTES, KEYS_BYTES, Keys, Setup, Step
from fedplat.secure.protocol.ring import Vector
from fedplat.secure.protocol.shamir import SECRET_BYTES

KEYS = bytes(KEYS_BYTES)


def answer(step: int, heard: Mapping[int, bytes], tolerance: Tolerance, contribute: Callable[[Setup], Vector]) -> bytes:
    """What a `Participant` would send, in length, given the requests that it has `heard` so far."""
    setup = Setup.unpacked(heard[Step.SHARES])
    found = degree_and_threshold(len(setup.cohort), tolerance)
    assert found is not None
    if step == Step.SHARES:
        return bytes(found[0] * BOX_BYTES)
    if step == Step.MASKED:
        return contribute(setup).packed()
    boxes = (len(heard[Step.MASKED]) - -(-found[0] // 8)) // BOX_BYTES
    return bytes((boxes + 1) * SECRET_BYTES)


class StandInCollector(Collector):
    def _checked(self, client: int, packed: bytes) -> Keys:
        return Keys(str(client).encode(), b"", b"", b"")

    def _remove_masks(self, shares: Mapping[int, Mapping[int, bytes]]) -> None:
        pass
