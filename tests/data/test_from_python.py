from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

import fedplat
from tests.helpers import assert_same_run, clients_of


class Items(Dataset):
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index].numpy(), int(self.labels[index])


class Stream(IterableDataset):
    def __init__(self, inputs, labels):
        self.pairs = list(zip(inputs, labels, strict=True))

    def __iter__(self):
        return iter(self.pairs)


FORMS = {
    "tensor dataset": TensorDataset,
    "subset": lambda x, y: Subset(TensorDataset(x, y), range(len(y))),
    "own dataset": Items,
    "iterable dataset": Stream,
    "float64 arrays": lambda x, y: (x.double().numpy(), y.numpy().astype(np.int32)),
    "rows of a frame": lambda x, y: [
        (row, int(own)) for (_, row), own in zip(pd.DataFrame(x).iterrows(), y, strict=True)
    ],
    "lists": lambda x, y: [x.tolist(), y.tolist()],
    "column of float labels": lambda x, y: (x, y.float()[:, None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_run(simulate, form):
    *clients, test = clients_of([7, 0, 12, 30])
    expected = simulate(data=clients, test_data=test)
    named = {f"site {number}": FORMS[form](*client) for number, client in enumerate(clients)}
    assert_same_run(simulate(data=named, test_data=FORMS[form](*test)), expected)


X, Y = torch.zeros(3, 4), torch.tensor([0, 1, 2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "no clients"),
        ({"data": TensorDataset(X, Y)}, "Pass a list"),
        ({"data": (X, Y)}, r"data\[0\]: found a Tensor"),
        ({"data": [(X[:0], Y[:0])]}, "no client has any samples"),
        ({"data": [(X, Y), (X, Y[:2])]}, r"data\[1\].*one label for each input"),
        ({"data": {"a": (X, Y), "b": (X[:, :2], Y)}}, r"data\['b'\].*\(2,\).*\(4,\)"),
        ({"data": [(X, Y - 1)]}, "label -1"),
        ({"data": [(X, Y / 2)]}, "label 0.5"),
        ({"data": [(X, [[1], [1, 2], []])]}, r"returned the shape \(3, 3\), but 3 classes need"),
        ({"data": [(X, Y)], "test_data": (X / 0, Y)}, "test_data.*finite"),
        ({"data": [(X, Y)], "overrides": {"data.partition": "iid"}}, "no effect"),
        ({"model": torch.nn.Linear(4, 3), "overrides": {"model.lazy": True}}, "no effect"),
        ({"test_data": (X, Y)}, "goes with data"),
        ({"data": [(X, Y)], "overrides": {"evaluate.target_accuracy": 0.5}}, "needs a test set"),
        ({"data": [(X, Y)], "overrides": {"clients_per_round": 2}}, "only 1 clients"),
    ],
)
def test_bad_data(simulate, tmp_path, arguments, message):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(**arguments, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_users_objects_and_generators_are_left_alone(simulate):
    module, clients = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 3)).eval(), clients_of([9, 9])
    before = module[2].weight.clone(), clients[0][0].clone(), torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        run = simulate({"engine.threads": 2}, model=module, data=clients, test_data=clients[0])
    torch.testing.assert_close(
        (module[2].weight, clients[0][0], torch.get_rng_state(), torch.get_num_threads()), before
    )
    assert not module.training
    assert not torch.equal(run.state_dict()["2.weight"], module[2].weight)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"ZeroDivisionError.*mine\.py, line 1"),
        ("[3]", r"data\[0\]: found a int"),
        ("{'clients': [], 'x': 1}", "'x'"),
    ],
)
def test_a_loaders_mistake_is_named(body, message, simulate):
    Path("mine.py").write_text(f"def load(): return {body}")
    with pytest.raises(fedplat.InputError, match=message):
        simulate({"data": "mine.py:load"})
