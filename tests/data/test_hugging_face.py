"""Data from Python gives the items that a DataLoader would get, and frames are matched by their columns' names."""

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset

import fedplat
from fedplat.data.builtin import Digits
from fedplat.data.federated import label_counts
from fedplat.data.from_python import gather
from tests.helpers import clients_of


def table():
    ((inputs, labels),) = clients_of([12])
    return datasets.Dataset.from_dict({"inputs": inputs.numpy(), "label": labels.numpy()})


def doubled(batch):
    return {"inputs": 2 * torch.tensor(batch["inputs"]), "label": [2 - label for label in batch["label"]]}


class Bulk(Dataset):
    def __len__(self):
        return 300

    def __getitems__(self, rows):
        return [{"inputs": torch.full([4], float(row)), "label": row % 3} for row in rows]


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (lambda: table().with_transform(doubled), "inputs"),
        (lambda: Subset(table().with_transform(doubled), [5, 1, 7]), "inputs"),
        (lambda: table().with_transform(lambda batch: batch | {"scaled": torch.tensor(batch["inputs"]) / 9}), "scaled"),
        (lambda: table().select([3, 1]).with_format("torch"), "inputs"),
        (lambda: table().to_iterable_dataset().map(doubled, batched=True).with_format("torch"), "inputs"),
        (lambda: Subset(table().with_transform(lambda batch: batch | {"x": torch.tensor(batch["inputs"])}), [2]), "x"),
        (lambda: table().with_format("torch", dtype=torch.int64), "inputs"),
        (lambda: list(table().with_format("torch")), "inputs"),
        (Bulk, "inputs"),
    ],
)
def test_the_items_are_a_data_loaders(build, key):
    pool, batch = gather([build()], None, 0).pool, next(iter(DataLoader(build(), 1000)))
    torch.testing.assert_close((pool.inputs, pool.labels), (batch[key], batch["label"]))


def test_what_a_transform_makes_is_never_dropped_silently(simulate):
    masked = table().with_transform(lambda batch: doubled(batch) | {"mask": torch.ones(len(batch["label"]), 4)})
    with pytest.raises(fedplat.InputError, match="which the module would not be given"):
        simulate(data=[masked])


def test_flwr_datasets_as_a_partition_and_as_data(simulate, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from flwr_datasets.partitioner import NaturalIdPartitioner

    partition = {"kind": "flwr-datasets", "partitioner": "PathologicalPartitioner", "num_classes_per_partition": 2}
    data = Digits(clients=12, partition=partition).load(0)
    assert (np.count_nonzero(label_counts(data, range(12)), axis=1) == 2).all()
    partitioner = NaturalIdPartitioner("user")
    table = {"x": np.random.default_rng(0).normal(size=(12, 3)), "label": [0, 1] * 6, "user": list("aabc") * 3}
    partitioner.dataset = datasets.Dataset.from_dict(table).cast_column(
        "label", datasets.ClassLabel(names=["no", "yes"])
    )
    setup = fedplat.simulate({"rounds": 1, "output.report": False}, data=partitioner).setup
    assert (setup["class_names"], sorted(map(sum, setup["label_counts"].values()))) == (["no", "yes"], [3, 3, 6])
