import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.core.work import StepCost, Training, samples_seen, steps_for


def test_steps_and_samples():
    assert [steps_for(epochs, 25, 10) for epochs in (0.01, 0.5, 1, 2)] == [1, 2, 3, 6]
    assert steps_for(0.1 * 3, 100, 10) == 3
    assert [samples_seen(25, 10, steps) for steps in (1, 2, 3, 4)] == [10, 20, 25, 35]


@given(st.integers(1, 200), st.integers(1, 50), st.integers(1, 60), st.floats(1e-4, 1), st.floats(0, 0.1))
def test_steps_within_inverts_the_time_of_training(samples, batch, steps, fixed_s, sample_s):
    cost = StepCost(fixed_s, sample_s)
    time_s = cost.train_s(samples, batch, steps)
    assert cost.steps_within(time_s, samples, batch, 1000) == steps
    assert cost.steps_within(time_s - fixed_s / 2, samples, batch, 1000) == max(1, steps - 1)
    assert cost.steps_within(time_s, samples, batch, 5) == min(steps, 5)
    assert cost.steps_within(-1, samples, batch, 5) == 1


def test_rate_decay():
    train = Training(lr=0.8, lr_decay=0.5, lr_decay_every=2)
    assert [train.lr_at(round) for round in range(1, 6)] == pytest.approx([0.8, 0.8, 0.4, 0.4, 0.2])
