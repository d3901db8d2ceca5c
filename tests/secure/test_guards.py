"""A mock server breaks each rule in turn, and the client refuses."""

from dataclasses import replace
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fedplat.core.errors import InputError, MessageError
from fedplat.secure.protocol.ledger import SumLedger
from fedplat.secure.protocol.messages import BOX_BYTES, Setup, Step, flags
from tests.secure.rounds import SUBJECT, Round

ASKED = [Step.SHARES, Step.MASKED, Step.UNMASK]


def refuses(one, step, request, words):
    with pytest.raises(MessageError, match=words):
        one.answer(one.clients[0], step, request)


def setup_of(one, cohort):
    return Setup(cohort, b"terms", b"".join(one.participants[other].keys for other in cohort[1:])).packed()


def test_a_small_cohort():
    one = Round(5)
    refuses(one, Step.SHARES, setup_of(one, one.clients[:2]), "a cohort of 2 is too small")


def test_a_cohort_that_could_shrink_below_the_clients_own_least():
    one = Round(5)
    first = one.clients[0]
    one.participants[first] = one.participant(first, trust=replace(one.trusts[first], min_clients=5))
    refuses(one, Step.SHARES, setup_of(one, one.clients), "the sum could be of 4 clients, and this client's least is 5")


@pytest.mark.parametrize(("places", "words"), [([1, 2, 3], "does not hold this client"), ([0, 1, 1], "a client twice")])
def test_a_cohort_that_is_not_one(places, words):
    one = Round(4)
    refuses(one, Step.SHARES, setup_of(one, [one.clients[place] for place in places]), words)


def test_a_neighbour_that_the_server_made_up():
    one = Round(4)
    last = one.clients[-1]
    one.participants[last] = one.participant(last, trust=replace(one.trusts[last], key=Ed25519PrivateKey.generate()))
    refuses(one, Step.SHARES, setup_of(one, one.clients), f"client {last}'s key is not in this client's roster")


@pytest.mark.parametrize("twin", [0, 1])
def test_one_site_as_two_neighbours(twin):
    one = Round(4)
    one.participants[one.clients[-1]] = one.participant(one.clients[-1], trust=one.trusts[one.clients[twin]])
    refuses(one, Step.SHARES, setup_of(one, one.clients), "one site stands in its cohort under two numbers")


@pytest.mark.parametrize("change", [{"model": b"other"}, {"number": 6}, {"job": b"other"}])
def test_a_neighbour_with_another_model_round_or_job(change):
    one = Round(4)
    one.participants[one.clients[-1]] = one.participant(one.clients[-1], SUBJECT._replace(**change))
    refuses(one, Step.SHARES, setup_of(one, one.clients), "not signed for this job, round and model")


def test_other_terms_than_the_neighbours_got():
    one = Round(4)
    requests, first = one.run(until=Step.SHARES), one.clients[0]
    requests[first] = Setup.unpacked(requests[first])._replace(terms=b"a scale for it alone").packed()
    boxes = {client: one.answer(client, Step.SHARES, own) for client, own in requests.items()}
    refuses(one, Step.MASKED, one.collector.requests(boxes)[first], "another cohort or other terms")


def test_its_own_box_sent_back():
    one = Round(4)
    request, own = one.run(until=Step.MASKED)[one.clients[0]], one.answers[Step.SHARES][one.clients[0]]
    refuses(one, Step.MASKED, request[:1] + own, "shares were changed")


def test_too_few_neighbours_to_mask_with():
    one = Round(5)
    request = one.run(until=Step.MASKED)[one.clients[0]]
    fewer = flags(one.clients[1:], one.clients[1:3]) + request[1 : 1 + 2 * BOX_BYTES]
    refuses(one, Step.MASKED, fewer, "only 3 of this client and its neighbours are left, and it needs 4")


@pytest.mark.parametrize(("kept", "words"), [(slice(3), "only 3 of this client"), (slice(1, 5), "as dropped")])
def test_a_false_list_of_dropouts(kept, words):
    one = Round(5)
    one.run(until=Step.UNMASK)
    refuses(one, Step.UNMASK, flags(one.clients, one.clients[kept]), words)


def test_a_request_for_a_neighbours_other_secret():
    one = Round(5)
    one.run()
    refuses(one, Step.UNMASK, flags(one.clients, one.clients[:-1]), "a second time, or out of turn")


@pytest.mark.parametrize("step", ASKED)
def test_any_step_a_second_time_and_all_after_that(step):
    one = Round(4)
    request = one.run(until=step)[one.clients[0]]
    one.answer(one.clients[0], step, request)
    for again in (step, step + 1):
        refuses(one, again, request, "a second time, or out of turn")


def test_the_same_round_again_after_a_restart():
    one, path = Round(4), Path("sums.json")
    first = one.clients[0]

    def restarted(subject):
        return one.participant(first, subject, replace(one.trusts[first], ledger=SumLedger(path)))

    one.participants[first] = restarted(SUBJECT)
    request = one.run(until=Step.UNMASK)[first]
    for subject in (SUBJECT, SUBJECT._replace(model=b"other"), SUBJECT._replace(number=6)):
        with pytest.raises(MessageError, match="has already sent a masked update for this round"):
            restarted(subject)
    one.participants[first] = restarted(SUBJECT._replace(number=8))
    refuses(one, Step.UNMASK, request, "out of turn")
    path.write_text("{")
    with pytest.raises(InputError, match=r"sums\.json is damaged"):
        SumLedger(path)


def test_two_tries_of_one_round_side_by_side():
    one, two = Round(4), Round(4)
    two.participants = {client: one.participant(client) for client in one.clients}
    request = two.run(until=Step.MASKED)[one.clients[0]]
    one.run()
    refuses(two, Step.MASKED, request, "has already sent a masked update")


@given(st.sampled_from(ASKED), st.integers(0, 10**4), st.binary(max_size=3))
def test_a_request_of_the_wrong_length(step, place, more):
    one = Round(4)
    request = one.run(until=step)[one.clients[0]]
    refuses(one, step, request + more if more else request[: place % len(request)], "cut short|too long|bytes, and not")
