import math

import pytest

from fedplat.reports.suites.estimates import estimate, paired
from fedplat.reports.suites.figures import frontier
from fedplat.simulation.heterogeneity import label_distance


def test_an_interval_is_students():
    assert estimate([1, 2, 3]) == pytest.approx((2, 4.302653 / math.sqrt(3)))
    assert (estimate([5]), estimate([1, None, 3])) == ((5, None), None)


def test_pairing_finds_a_difference_that_the_seeds_hide():
    ones, others = [11, 21.1, 30.9], [10, 20, 30]
    assert paired(ones, others) == pytest.approx((1, 0.4302653 / math.sqrt(3)))
    assert (paired(ones, others).is_clear, paired(ones, others[::-1]).is_clear) == (True, False)
    assert math.exp(paired([2, 8], [1, 1], ratio=True).mean) == pytest.approx(4)


def test_the_frontier_leaves_out_what_is_beaten_twice():
    assert frontier([(3, 1), (1, 5), (2, 6), (2, 2), (3, 2)]) == [(1, 5), (2, 2), (3, 1)]


def test_label_distance():
    assert label_distance([[5, 5], [1, 1]]) == 0
    assert label_distance([[3, 0], [0, 1]]) == pytest.approx(0.75 * 0.25 + 0.25 * 0.75)
