"""The columns of pandas frames are matched by their names."""

import pandas as pd
import pytest
from torch import nn

import fedplat
from tests.helpers import clients_of, weight_gap
from tests.threads import deploy


def frames(sizes=(30, 40, 50)):
    return [(pd.DataFrame(x.numpy(), columns=list("abcd")), pd.Series(y.numpy())) for x, y in clients_of(sizes)]


def reordered(pair, order="dcab"):
    return pair[0][list(order)], pair[1]


def test_frames_are_matched_in_training_testing_and_prediction(simulate):
    (first, second, test), module = frames(), nn.Linear(4, 3)
    expected = simulate(model=module, data=[first, second], test_data=test)
    run = simulate(model=module, data=[first, reordered(second)], test_data=reordered(test, "badc"))
    assert (weight_gap(run, expected), run.summary["loss"]) == (0, expected.summary["loss"])
    assert fedplat.evaluate(run, reordered(test), model=module)["loss"] == pytest.approx(expected.summary["loss"])
    wider = reordered(test)[0].assign(note="seen")
    assert fedplat.predict(run, wider, model=module).equals(fedplat.predict(run, test[0].to_numpy(), model=module))


def test_frames_of_labels_are_matched_too(simulate):
    clients, module = [(x, x[["a", "b"]] * [1, -1]) for x, _ in frames()], nn.Linear(4, 2)
    swapped = [clients[0], *((x, y[["b", "a"]]) for x, y in clients[1:])]
    runs = (simulate({"task.kind": "regression"}, model=module, data=data) for data in (clients, swapped))
    assert weight_gap(*runs) == 0


def test_a_frame_with_other_columns_is_refused(simulate):
    first, (inputs, labels), _ = frames()
    with pytest.raises(fedplat.InputError, match=r"data\[1\]: it has no column 'b'"):
        simulate(model=nn.Linear(4, 3), data=[first, (inputs.rename(columns={"b": "e"}), labels)])


def test_starting_from_a_run_on_frames_in_another_order_is_refused(simulate):
    first, module = frames()[0], nn.Linear(4, 3)
    earlier = simulate(model=module, data=[first])
    with pytest.raises(fedplat.InputError, match="in another order"):
        simulate({"train.start_from": earlier.path}, model=module, data=[reordered(first)])


def test_sites_take_the_order_of_the_servers_frame(simulate):
    (first, second, test), module = frames(), nn.Linear(4, 3)
    run = deploy(own=[reordered(first, "bacd"), reordered(second)], model=module, test_data=test)
    assert weight_gap(run, simulate(model=module, data=[first, second], test_data=test)) < 1e-6


def test_with_no_frame_on_the_server_a_site_in_another_order_is_refused():
    first, second, _ = frames()
    settings = {"data": {"kind": "own", "shape": [4], "classes": 3}, "deploy.wait_s": 2}
    with pytest.raises(fedplat.RunError, match="in another order"):
        deploy(settings, own=[first, reordered(second)])
