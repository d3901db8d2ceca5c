import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_has_each_round_once_after_a_resume(simulate):
    first = simulate({"output.tensorboard": True, "rounds": 2})
    run = simulate({"output.tensorboard": True, "rounds": 4}, out=first.path, resume=True)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    found = events.Scalars("by_round/accuracy")
    assert [event.step for event in found] == [1, 2, 3, 4]
    assert [event.value for event in found] == pytest.approx([line["accuracy"] for line in run.rounds])
    assert events.Scalars("by_clock_ms/accuracy")[-1].step == round(1e3 * run.summary["clock_s"])
