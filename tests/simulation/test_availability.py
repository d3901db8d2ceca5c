"""Fleets whose clients come, go and throttle, and fleets from measurements."""

import tomllib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat.api.line_fit import fit
from fedplat.config.load import Layer, resolve
from fedplat.simulation.availability import Daily, OnlineClients, Trace
from fedplat.simulation.fleet import Availability
from fedplat.simulation.tie import Tie, Ties
from tests.helpers import assert_same_run, whole_and_resumed

PLAIN = {"engine.kind": "sequential", "clients_per_round": 12}

UNTIED = Ties(Tie(), None)


def test_a_day_worked_by_hand():
    daily = Daily(Availability(hours=6, peak_hour=1, spread_hours=0, start_hour=12, day_s=24), 0, UNTIED)
    assert [np.ravel(daily.window(np.array([5]), now)).tolist() for now in (0, 15, 16)] == [
        [10, 16],
        [10, 16],
        [34, 40],
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(1, 9)), max_size=6), st.integers(0, 60))
def test_a_trace_is_its_rows_repeated(rows, now):
    rows = [*((client, 0, 0) for client in range(3)), (0, 19, 1), *rows]
    Path("t.csv").write_text("client,start_s,end_s\n" + "".join(f"{c},{s},{s + n}\n" for c, s, n in rows))
    for client, opens, closes in zip(
        range(4), *Trace(Path("t.csv"), None).window(np.arange(4), now + 0.5), strict=True
    ):
        online = [t for t in range(now, now + 45) if any(c == client % 3 and s <= t % 20 < s + n for c, s, n in rows)]
        assert max(opens, now) == (online[0] if online else np.inf)
        assert closes == next((t + 1 for t in online[:21] if t + 1 not in online), np.inf)


@given(st.lists(st.sampled_from([0, 1e-9, 0.3, 1, 2.5, 24, 100]), max_size=30), st.booleans())
def test_the_roll_is_what_asking_everyone_gives(waits, is_traced):
    Path("t.csv").write_text("client,start_s,end_s\na,0,1\na,2.5,7\nb,0,0\nc,0,7\nd,6,7\n")
    times = Trace(Path("t.csv"), None) if is_traced else Daily(Availability(hours=6, day_s=24), 0, UNTIED)
    roll = OnlineClients(times, clients := np.arange(3, 90, 5))
    for now in np.cumsum(waits):
        assert roll.online(now).tolist() == clients[times.window(clients, now)[0] <= now + 1e-7].tolist()


def test_a_large_roll_follows_clients_that_come_and_go_a_few_at_a_time():
    times = Daily(Availability(hours=6, day_s=24, never=0.3), 0, UNTIED)
    roll = OnlineClients(times, clients := np.arange(0, 18_000, 2))
    for now in np.cumsum(np.random.default_rng(0).choice([0.002, 0.01, 3], 150, p=[0.3, 0.67, 0.03])):
        assert np.array_equal(roll.online(now), clients[times.window(clients, now)[0] <= now + 1e-7])


def test_the_clock_waits_for_a_client_and_one_that_goes_offline_is_lost(simulate):
    Path("t.csv").write_text("client;start_s;end_s\na;100;200\nb;100;100,1\n")
    run = simulate(PLAIN | {"rounds": 2, "fleet.availability.trace": "t.csv"})
    outcomes = {(task["round"], task["client"] % 2, task["outcome"], task["cause"]) for task in run.tasks()}
    assert outcomes == {(1, 0, "aggregated", None), (1, 1, "dropped", "it went offline"), (2, 0, "aggregated", None)}
    assert 100 < run.rounds[0]["clock_s"] < 101
    Path("t.csv").write_text("client,start_s,end_s\na,0,9\n")
    with pytest.raises(fedplat.InputError, match="the availability trace differs"):
        fedplat.simulate(out=run.path, resume=True)


@pytest.mark.parametrize("recipe", ["fedplat", "fedbuff"])
def test_a_daily_fleet_resumes(recipe, simulate):
    fleet = {"preset": "lognormal", "detect_s": 0.5, "availability": {"hours": 6, "day_s": 8}}
    whole, _, resumed = whole_and_resumed(simulate, {"rounds": 10, "fleet": fleet, "strategy": recipe}, 5)
    assert (whole.summary["dropped"] > 0, whole.summary["aggregated"] > 0) == (True, True)
    assert_same_run(resumed, whole)


def test_clients_join_and_leave(simulate):
    fleet, rounds = (
        {"joins": [{"round": 3, "clients": [0]}], "leaves": [{"round": 2, "clients": [1]}]},
        defaultdict(list),
    )
    for task in simulate(PLAIN | {"fleet": fleet}).tasks():
        rounds[task["client"]].append(task["round"])
    assert [rounds[client] for client in range(3)] == [[3], [1], [1, 2, 3]]


def test_a_devices_own_value_wins_over_a_lower_layers_for_all():
    layers = {"fleet": {"up_mbps": 5, "down_mbps": 7}}, {"fleet.devices": [{"up_mbps": 50}]}
    (device,) = resolve(list(map(Layer.of, layers))).fleet.devices
    assert (device.up_mbps, device.down_mbps) == (50, 7)


def test_a_hot_device_slows_down(simulate):
    settings = PLAIN | {"rounds": 1, "data.clients": 1, "clients_per_round": 1}
    cool, hot = (next(simulate(settings | more).tasks())["compute_s"] for more in ({}, {"fleet.hot_after_s": 1}))
    assert hot == pytest.approx(1 + 2 * (cool - 1))


def test_a_fleet_from_a_table(simulate):
    Path("f.csv").write_text("Measured in May\nClient;Name;Step ms;profile\n1;pi;1000,5;\n0;pi;;laptop\n", "utf-8-sig")
    settings = {"fleet": "f.csv", "rounds": 1, "data.clients": 2, "clients_per_round": 2, "train.batch_size": 800}
    tasks = {task["client"]: task for task in simulate(settings).tasks()}
    assert (tasks[1]["device"], tasks[1]["compute_s"], tasks[0]["device"]) == ("pi", 1.0005, "pi 2")
    Path("f.csv").write_text("name,dropout\na,0.5\n\nb,5\n")
    with pytest.raises(fedplat.InputError, match=r"f\.csv, line 4: .*dropout: found 5"):
        simulate(settings)
    Path("f.csv").write_text("name,step_ms\na,5\nb,6\nTotal,11\n")
    with pytest.raises(fedplat.InputError, match="line 4: 'Total' looks like the sum"):
        simulate(settings)


def test_a_fit_finds_both_costs_or_says_that_it_guessed():
    assert fit([2, 2, 4], [10, 40, 30], [0.7, 1.0, 1.5], 0.9) == pytest.approx((0.3, 0.01, 0, True))
    assert fit([2, 4], [20, 40], [1.0, 2.0], 0.2) == pytest.approx((0.1, 0.04, 0, False))


def test_a_profile_is_a_device(simulate):
    path = fedplat.profile({"model": "mlp"}, seconds=0.01)
    run = simulate({"model": "mlp", "fleet.devices": [{"profile": str(path)}]})
    assert "55,210 parameters" in tomllib.loads(path.read_text())["source"]
    assert {task["device"] for task in run.tasks()} == {"device"}
    with pytest.raises(fedplat.InputError, match="exists"):
        fedplat.profile()


def test_a_spreadsheets_row_of_sums_is_no_device():
    Path("t.csv").write_text("client,start_s,end_s\na,0,5\nb,2,9\nTotal,2,14\n")
    with pytest.raises(fedplat.InputError, match=r"t\.csv, line 4: 'Total' looks like the sum"):
        Trace(Path("t.csv"), None)
