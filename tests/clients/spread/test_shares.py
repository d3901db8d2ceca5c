from fedplat.clients.spread.shares import Shares


def counts(shares, loads, workers="ab"):
    return {worker: len(places) for worker, places in shares.divide(loads, workers, [None] * len(loads)).items()}


def test_the_largest_loads_go_first_to_whoever_would_finish_soonest():
    assert Shares().divide([1, 5, 2, 2], "ab", [None] * 4) == {"a": [1], "b": [0, 2, 3]}


def test_a_worker_three_times_as_fast_comes_to_take_three_quarters_whatever_the_unit():
    shares = Shares()
    for unit in (1, 1000) * 6:
        shares.observe({"a": 3 * unit, "b": unit})
    assert counts(shares, [1] * 20) == {"a": 15, "b": 5}


def test_a_worker_keeps_the_clients_that_it_holds_as_far_as_its_share_goes():
    assert Shares().divide([1] * 4, "ab", ["b", "a", "b", "a"]) == {"a": [1, 3], "b": [0, 2]}
    assert Shares().divide([1] * 4, "ab", ["b", "b", "b", "gone"]) == {"a": [2, 3], "b": [0, 1]}
    assert Shares().divide([1], "ab", ["b"]) == {"b": [0]}


def test_a_worker_that_is_too_slow_for_any_share_is_tried_again_less_and_less_often():
    shares = Shares()
    shares.observe({"a": 1e4, "b": 1})
    taken = {turn: counts(shares, [1] * 4) for turn in range(1, 10)}
    assert {turn: own["b"] for turn, own in taken.items() if "b" in own} == {2: 1, 4: 1, 8: 1}
