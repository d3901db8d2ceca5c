import pytest
import torch

from fedplat.compression import dense
from fedplat.compression.registry import DOWNLINKS
from fedplat.core.errors import MessageError
from fedplat.core.weights import Weights
from fedplat.pipeline.downlink import Downlink, Stale, receive


def history(codec, steps=3):
    """Every version, and what a client that last replied at version 0 would now be sent."""
    versions, state = [Weights(torch.randn(900), {"count": torch.tensor(0)})], {}
    Downlink(codec, versions[0], 7, state).note_received({0: 0})
    for version in range(1, steps + 1):
        before = versions[-1].vector
        vector = Downlink(codec, versions[-1], 7, state).publish(before + torch.randn(900).relu() // 2, before)
        versions.append(Weights(vector, {"count": torch.tensor(version)}, version))
    return versions, Downlink(codec, versions[-1], 7, state).catch_up(0)


@pytest.mark.parametrize("kind", [kind for kind, codec in DOWNLINKS.kinds.items() if codec.sends_steps])
def test_every_copy_is_the_servers_bit_for_bit(kind):
    versions, catch_up = history(codec := DOWNLINKS.parse({"kind": kind}))
    # The server cannot know whether a client that never replied took in the steps that it was sent.
    for copy in versions:
        torch.testing.assert_close(
            vars(receive(codec, catch_up, 3, copy, copy, {}, 7)), vars(versions[-1]), rtol=0, atol=0
        )


def test_a_missing_or_wrong_copy_asks_for_the_whole_model():
    (first, *_, last), catch_up = history(codec := DOWNLINKS.parse({"kind": "topk"}))
    for copy in (None, Weights(first.vector + 1e-3, {}, 0), Weights(last.vector, {}, 4)):
        with pytest.raises(Stale):
            receive(codec, catch_up, 3, copy, first, {}, 7)
    assert torch.equal(receive(codec, dense.encode(last), 3, None, first, {}, 7).vector, last.vector)
    for length in range(len(catch_up)):
        with pytest.raises(MessageError):
            receive(codec, catch_up[:length], 3, first, first, {}, 7)


def test_steps_that_would_never_be_sent_are_forgotten():
    assert history(DOWNLINKS.parse({"kind": "changes"}), steps=100)[1] is None
