import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat import InputError
from fedplat.data.builtin import Digits
from fedplat.data.federated import label_counts, shard_of
from fedplat.data.partitions import Dirichlet, FeatureShift, Iid, Labels, Skewed, divide

LABELS = np.arange(60_000) % 10


def table(partition, clients, labels=LABELS, seed=0):
    """Samples by client and class."""
    owners = partition.owners(labels, clients, np.random.default_rng(seed))
    assert owners.shape == labels.shape
    assert 0 <= owners.min() <= owners.max() < clients
    counts = np.zeros((clients, labels.max() + 1), int)
    np.add.at(counts, (owners, labels), 1)
    return counts


partitions = st.one_of(
    st.just(Iid()),
    st.builds(Dirichlet, alpha=st.sampled_from([1e-9, 0.001, 0.1, 1.0, 1000.0, 1e9])),
    st.builds(Skewed, sigma=st.floats(0, 20)),
    st.builds(Labels, per_client=st.integers(1, 2)),
)


@given(partitions, st.integers(10, 700), st.integers(0, 99))
def test_each_sample_has_exactly_one_owner(partition, clients, seed):
    data = Digits(clients=clients, partition=partition).load(seed)
    pool, shards = data.shards(list(range(clients)))
    assert sorted(np.concatenate(shards)) == list(range(len(pool)))
    assert [len(shard) for shard in shards] == data.sizes.tolist()


@pytest.mark.parametrize("alpha", [0.001, 0.5, 1000.0])
@pytest.mark.parametrize("clients", [1, 10, 10_000])
def test_dirichlet_ends_at_the_extremes(alpha, clients):
    assert table(Dirichlet(alpha=alpha), clients).sum(0).tolist() == [6000] * 10


def test_dirichlet_skew_follows_alpha():
    assert (table(Dirichlet(alpha=0.001), 20).max(0) / 6000).mean() > 0.9
    assert np.abs(table(Dirichlet(alpha=1000.0), 20) / 300 - 1).max() < 0.15
    # A share of Dirichlet(alpha) over n clients has variance (n - 1) / (n^2 (n alpha + 1)).
    assert (table(Dirichlet(alpha=0.5), 300) / 6000).var() == pytest.approx(299 / (300**2 * 151), rel=0.15)


def test_rounding_favours_no_client_when_shares_are_below_one_sample():
    sizes = sum(table(Dirichlet(alpha=1e6), 1000, LABELS[:1000], seed).sum(1) for seed in range(20))
    assert sizes.min() > 0


def test_iid_shares_are_equal():
    assert set(table(Iid(), 7000).sum(1)) == {8, 9}


@given(st.integers(1, 10), st.integers(10, 150), st.integers(0, 99))
def test_labels_gives_each_client_that_many_classes(per_client, clients, seed):
    counts = table(Labels(per_client=per_client), clients, LABELS[:3000], seed)
    assert set((counts > 0).sum(1)) == {per_client}


def test_labels_varies_which_classes_go_together():
    assert len(np.unique(table(Labels(per_client=2), 200) > 0, axis=0)) > 30


@pytest.mark.parametrize(("per_client", "clients"), [(11, 20), (2, 4), (3, 50)])
def test_labels_refuses_what_cannot_be_done(per_client, clients):
    with pytest.raises(InputError, match="per_client"):
        table(Labels(per_client=per_client), clients, LABELS[:100])


def test_skewed_sizes_are_lognormal_and_never_zero():
    assert np.log(table(Skewed(sigma=1.0), 500).sum(1)).std() == pytest.approx(1, abs=0.1)
    assert table(Skewed(sigma=10.0), 5000).sum(1).min() == 1


def test_feature_shift_keeps_labels_even_and_parts_the_inputs():
    def gap(strength):
        data = Digits(clients=3, partition=FeatureShift(strength=strength)).load(0)
        assert np.ptp(label_counts(data, [0, 1, 2]), axis=0).max() <= 1
        return (shard_of(data, 0).inputs.float().mean(0) - shard_of(data, 2).inputs.float().mean(0)).norm()

    assert gap(1.0) > 1.5 * gap(0.5) > 2 * gap(0.0)


def test_feature_shift_gives_the_owners_that_stored_runs_have():
    values = np.random.default_rng(0).normal(size=(12, 4))
    owners = divide(FeatureShift(), np.arange(12) % 2, lambda column: values, 3, 0, "values")
    assert owners.tolist() == [1, 2, 0, 0, 2, 1, 0, 0, 1, 1, 2, 2]
