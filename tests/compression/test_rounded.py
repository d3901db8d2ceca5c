import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedplat.compression import rounded
from fedplat.compression.rounded import Rounded
from fedplat.core.errors import MessageError
from fedplat.core.weights import Weights
from fedplat.pipeline.downlink import receive

SHAPES = {"weight": (40, 50), "bias": (40,), "head": (3, 40)}
VECTOR = np.random.default_rng(0).standard_normal(2160).astype(np.float32)
LIKE = Weights(torch.zeros(2160), {})


@given(st.integers(2, 8), st.integers(0, 2**40))
def test_a_client_gets_what_the_simulator_trains_from(bits, stream):
    message, decoded = rounded.write_model(VECTOR, SHAPES, bits, 7, stream)
    assert np.array_equal(receive(Rounded(), message, 3, None, LIKE, SHAPES, 7).vector.numpy(), decoded)
    assert np.array_equal(decoded[2000:], VECTOR[2000:])
    assert np.std(decoded[:2000] - VECTOR[:2000]) == pytest.approx(0.85 / (2 ** (bits - 1) - 1), rel=0.15)
    assert len(message) == pytest.approx(rounded.expected_bytes(SHAPES, bits), rel=0.15)


def test_a_message_that_is_cut_short_is_refused():
    message, _ = rounded.write_model(VECTOR, SHAPES, 3, 7, 1)
    for length in range(0, len(message), 13):
        with pytest.raises(MessageError):
            receive(Rounded(), message[:length], 3, None, LIKE, SHAPES, 7)


def test_the_smaller_the_models_steps_the_more_bits():
    found = [Rounded(bits=6, tolerance=1).precisions(step) for step in (None, 0.3, 0.1, 0.01, 0.001)]
    assert found == [[8], [3, 4, 5, 6], [5, 6], [8], [32]]


def test_fine_tuning_is_sent_exactly_and_the_server_keeps_exact_weights(simulate):
    settings = {"model": "mlp", "rounds": 3, "strategy.downlink": "rounded", "train.lr": 1e-5}
    run, dense = simulate(settings), simulate(settings | {"strategy.downlink": "dense"})
    first, *later = ({task["down_bytes"] for task in run.tasks() if task["round"] == round} for round in (1, 2, 3))
    assert later == [{next(iter(dense.tasks()))["down_bytes"]}] * 2
    assert max(first) < 0.3 * max(later[0])
    torch.testing.assert_close(run.state_dict(), dense.state_dict(), rtol=0, atol=1e-6)
