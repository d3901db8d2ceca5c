import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.core.errors import InputError
from fedplat.data.federated import label_counts, shard_of, single_client_data
from fedplat.data.from_python import gather, name_clients
from fedplat.data.labels import Labels
from fedplat.data.views import in_round, viewed
from tests.helpers import clients_of


def data_of(sizes):
    return gather(name_clients(clients_of([*sizes, 50], classes=4)), None, 0)


def labels_of(data, client):
    pool, (rows,) = data.shards([client])
    return pool.labels[rows].numpy()


@given(st.lists(st.integers(0, 30), max_size=5), st.floats(0.01, 0.99))
def test_held_out_samples_are_never_trained_on(sizes, share):
    data, clients = data_of(sizes), list(range(len(sizes) + 1))
    view = viewed(data, share, Labels(), 0)
    for rows, train, held, size in zip(
        *(part(clients)[1] for part in (data.shards, view.shards, view.held_out)), view.sizes, strict=True
    ):
        assert sorted([*train, *held]) == sorted(rows)
        assert (len(train), len(train) > 0, len(held) > 0) == (size, len(rows) > 0, len(rows) > 1)


def test_groups_and_a_move_to_the_next():
    data = data_of([20, 20])
    view = viewed(data, 0.0, Labels(groups=2, drift=[{"round": 3, "clients": [1, 2]}]), 0)
    for round, shifts in ((2, [0, 2, 0]), (3, [0, 0, 2])):
        for client, shift in enumerate(shifts):
            assert np.array_equal(labels_of(in_round(view, round), client), (labels_of(data, client) + shift) % 4)
    with pytest.raises(InputError, match="only 4 classes"):
        viewed(data, 0.0, Labels(groups=5), 0)


def test_a_new_mix_keeps_the_size_and_a_lone_client_works_out_the_same():
    data, labels = data_of([10]), Labels(groups=2, drift=[{"round": 2, "change": "mix"}])
    view = viewed(data, 0.2, labels, 0)
    (before,), (after,) = (label_counts(in_round(view, round), [1]) for round in (1, 2))
    assert sum(before) == sum(after) == 40
    assert max(after) > 1.5 * max(before)
    alone = viewed(single_client_data(shard_of(data, 1), 1, data.preprocessing), 0.2, labels, 0)
    assert np.array_equal(labels_of(in_round(alone, 2), 1), labels_of(in_round(view, 2), 1))
