"""An honest server, with clients that drop out or send nonsense."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedplat.secure.protocol.graph import Tolerance
from fedplat.secure.protocol.messages import Keys, Step
from fedplat.secure.protocol.ring import Vector
from tests.secure.rounds import FORM, SUBJECT, Round


@given(st.lists(st.sampled_from([0, 1, 2, 3, *[4] * 9]), min_size=3, max_size=10))
def test_the_sum_is_exactly_the_survivors_or_void_just_when_too_many_leave(steps):
    one = Round(len(steps))
    one.run(leaves := dict(zip(one.clients, steps, strict=True)))
    cohort, last = sum(step > Step.KEYS for step in steps), sum(step > Step.UNMASK for step in steps)
    if last >= max(cohort - 3 * cohort // 10, 3):
        assert one.has_sum_of([client for client in one.clients if leaves[client] > Step.MASKED])
    else:
        assert (one.collector.total, one.collector.included, one.collector.void[:4]) == (None, [], "only")


@pytest.mark.parametrize("step", Step)
def test_four_sites_withstand_one_that_leaves_in_any_exchange(step):
    one = Round(4)
    one.run({one.clients[1]: step})
    assert one.has_sum_of([client for client in one.clients if step == Step.UNMASK or client != one.clients[1]])


@pytest.mark.parametrize("seed", range(2))
def test_a_large_cohort_masks_with_few_neighbours(seed):
    one = Round(80, Tolerance(0.1, 0.02, 3), seed)
    leaving = np.random.default_rng(seed).permutation(one.clients)[:9].tolist()
    one.run(leaves := dict(zip(leaving, [0, 0, 1, 1, 2, 2, 2, 3, 3], strict=True)))
    assert one.has_sum_of([client for client in one.clients if leaves.get(client, 4) > Step.MASKED])
    assert max(map(len, one.answers[Step.UNMASK].values())) < 32 * 40


def test_no_share_is_asked_for_once_the_sum_is_out_of_reach():
    one = Round(5)
    one.run(dict.fromkeys(one.clients[:2], Step.MASKED))
    assert one.requests[Step.UNMASK] == {}
    assert one.collector.void == "only 3 of a client and its neighbours sent their updates, and it takes 4"


def test_the_masked_vectors_hide_each_one_and_their_sum():
    one, total = Round(4), Vector(FORM)
    one.run()
    for packed in one.answers[Step.MASKED].values():
        total.add(vector := Vector.unpacked(FORM, packed))
        assert min(vector.signed()[0].std(), total.signed()[0].std()) > 0.8 * 2**13 / 12**0.5


def test_a_late_vector_is_left_out():
    one, late = Round(5), {}

    def delay(step, answers):
        if step == Step.MASKED:
            late[one.clients[0]] = answers.pop(one.clients[0])
        elif step == Step.UNMASK:
            answers |= late

    one.run(alter=delay)
    assert one.collector.requests(late) == {}
    assert one.has_sum_of(one.clients[1:])
    assert not one.collector.refused


@given(st.sampled_from(Step), st.integers(0, 10**4), st.binary(max_size=3))
def test_an_answer_of_the_wrong_length_costs_only_its_sender(step, place, more):
    one = Round(5)

    def spoil(now, answers):
        if now == step:
            own = answers[one.clients[0]]
            answers[one.clients[0]] = own + more if more else own[: place % len(own)]

    one.run(alter=spoil)
    assert list(one.collector.refused) == one.clients[:1]
    assert one.has_sum_of(one.clients[step != Step.UNMASK :])


@pytest.mark.parametrize("fault", ["another model", "another's identity", "a weak key"])
def test_bad_keys_cost_only_their_sender(fault):
    one = Round(5)
    last, trust = one.clients[-1], one.trusts[one.clients[-1]]
    weak = Keys.verified(one.participants[last].keys, last, SUBJECT)._replace(mask=bytes(32))
    one.participants[last].keys = {
        "another model": one.participant(last, SUBJECT._replace(model=b"other")).keys,
        "another's identity": one.participant(last, trust=one.trusts[one.clients[0]]).keys,
        "a weak key": weak.signed(trust.key, last, SUBJECT),
    }[fault]
    one.run()
    assert list(one.collector.refused) == [last]
    assert one.has_sum_of(one.clients[:-1])


@pytest.mark.parametrize("place", range(5))
def test_a_wrong_share_makes_the_round_void(place):
    one = Round(5)

    def spoil(step, answers):
        if step == Step.UNMASK:
            own = bytearray(answers[one.clients[0]])
            own[32 * place] ^= 1
            answers[one.clients[0]] = bytes(own)

    one.run({one.clients[2]: Step.MASKED}, spoil)
    assert one.collector.total is None
    assert one.collector.void == f"the shares of client {one.clients[place]}'s secret do not fit together"
