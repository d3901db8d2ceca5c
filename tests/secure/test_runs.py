"""Simulated runs under secure aggregation."""

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.core.errors import InputError
from fedplat.secure import mean_code
from fedplat.secure.code import VoidSum
from fedplat.secure.stage import SecureSum

SECURE = {"strategy.secure": True}
SKETCHED = {"strategy.preset": "secure-compressed", "model": {"kind": "mlp", "hidden": [32]}}
LEAVING = {"fleet.devices": [{"name": "shaky", "dropout": 0.05, "later_dropout": 0.06, "codec_ns": 50.0}]}
PRIVATE = SECURE | {"privacy": {"noise": 1.0, "keep_records": True}}


def vector_of(run):
    return torch.cat([tensor.flatten().double() for tensor in run.state_dict().values()])


def column(run, key):
    return [record[key] for record in run.rounds]


def untimed(records):
    return [{key: value for key, value in record.items() if "wall" not in key} for record in records]


def normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 10))


@pytest.mark.parametrize(
    ("more", "model"),
    [
        ({"data.partition": {"kind": "dirichlet", "alpha": 0.3}}, None),
        ({"strategy.aggregator": {"kind": "mean", "weighting": "equal"}, "strategy.optimizer": "yogi"}, None),
        ({"strategy.preset": "fednova", "data.partition": {"kind": "dirichlet", "alpha": 0.3}}, None),
        ({"strategy.preset": "scaffold"}, None),
        ({"strategy.clustering": {"kind": "edges", "clusters": 2, "rounds": 2}}, None),
        ({"strategy.downlink": {"kind": "topk", "density": 1.0}}, None),
        ({"train.batch_size": 1000}, normed),
        ({"train.batch_size": 1000, "train.local": ["@norm"]}, normed),
        ({"train.batch_size": 1000, "train.only": ["4"]}, normed),
    ],
)
def test_with_many_bits_a_secure_run_is_the_plain_one(simulate, more, model):
    plain = simulate(more, model=model)
    secure = simulate(more | {"strategy.secure": {"kind": "masks", "bits": 24}}, model=model)
    torch.testing.assert_close(vector_of(secure), vector_of(plain), rtol=1e-3, atol=2e-4)
    for key in ("train_loss", "loss", "aggregated"):
        assert column(secure, key) == pytest.approx(column(plain, key), rel=1e-3)


def test_the_recipe_learns_as_fedavg_does_with_under_half_of_its_upload(simulate):
    common = {"rounds": 12, "model": {"kind": "mlp", "hidden": [256]}}
    plain, secure = (simulate(common | {"strategy.preset": name}) for name in ("fedavg", "secure"))
    assert secure.rounds[-1]["loss"] == pytest.approx(plain.rounds[-1]["loss"], rel=0.01)
    assert secure.rounds[-1]["up_bytes"] < plain.rounds[-1]["up_bytes"] / 2
    assert column(secure, "bits") == [32] + [12] * 11


@pytest.mark.parametrize("more", [SECURE, SKETCHED, SECURE | {"strategy.preset": "amble"}])
def test_the_full_protocol_gives_the_same_weights_clock_and_bytes(simulate, more):
    skipped, full = (simulate(more | LEAVING | {"rounds": 10, "engine.full_masks": is_on}) for is_on in (False, True))
    assert torch.equal(vector_of(skipped), vector_of(full))
    assert untimed(skipped.rounds) == untimed(full.rounds)
    assert list(skipped.tasks()) == list(full.tasks())
    assert 0 < sum(column(full, "void")) < 10
    assert {"in the second exchange", "in exchange 3"} <= {task["cause"] for task in full.tasks()}


def test_so_it_does_where_only_some_clients_are_neighbours(simulate):
    secure = {"kind": "masks", "dropouts": 0.05, "colluders": 0.0}
    more = {"strategy.secure": secure, "rounds": 1, "data.clients": 60, "clients_per_round": 60}
    more["fleet.devices"] = [{"name": "shaky", "later_dropout": 0.01}]
    skipped, full = (simulate(more | {"engine.full_masks": is_on}) for is_on in (False, True))
    assert torch.equal(vector_of(skipped), vector_of(full))
    assert list(skipped.tasks()) == list(full.tasks())
    assert 50 < full.rounds[0]["aggregated"] < 60
    assert max(task["up_bytes"] for task in full.tasks()) < 4 * 672 + 520 + 40 * 112


def test_the_clock_has_four_exchanges_and_the_work_of_masking(simulate):
    def clock_s(**device):
        return simulate(SECURE | {"rounds": 1, "fleet.devices": [{"name": "one", **device}]}).rounds[0]["clock_s"]

    assert clock_s(latency_ms=100.0) - clock_s() == pytest.approx(0.8)
    assert clock_s(codec_ns=10.0) > clock_s()


@pytest.mark.parametrize(
    "more", [SKETCHED | LEAVING, SECURE | {"strategy.clustering": {"kind": "edges", "clusters": 2}}]
)
def test_a_resumed_run_is_the_unbroken_one(simulate, more):
    whole, part = simulate(more | {"rounds": 6}), simulate(more | {"rounds": 3})
    resumed = simulate(more | {"rounds": 6}, out=part.path, resume=True)
    assert torch.equal(vector_of(resumed), vector_of(whole))


def test_a_void_round_leaves_the_model_and_the_residuals(simulate, monkeypatch, caplog):
    real_mean, real_commit, commits = mean_code._MeanReading.mean, SecureSum.commit, []

    def mean(reading, *arguments):
        if len(commits) == 12:
            raise VoidSum("it overflowed")
        return real_mean(reading, *arguments)

    def commit(stage, pending, used):
        commits.append(real_commit(stage, pending, used))
        return commits[-1]

    monkeypatch.setattr(mean_code._MeanReading, "mean", mean)
    monkeypatch.setattr(SecureSum, "commit", commit)
    run = simulate(SKETCHED | {"clients_per_round": 12})
    assert (column(run, "void"), column(run, "aggregated")) == ([0, 1, 0], [12, 0, 12])
    assert run.rounds[1]["loss"] == run.rounds[0]["loss"] > run.rounds[2]["loss"]
    first, second, third = ({state["secure_residual"].tobytes() for state in commits[n : n + 12]} for n in (0, 12, 24))
    assert first == second != third
    assert all(state.keys() == {"secure_residual"} for state in commits)
    assert {task["cause"] for task in run.tasks() if task["round"] == 2} == {
        "the secure sum is void, since it overflowed"
    }
    assert "Round 2: the secure sum is void" in caplog.text


def test_error_feedback_brings_a_sketched_run_closer_to_the_plain_one(simulate):
    common = {"rounds": 15, "clients_per_round": 12, "strategy.secure.rank": 1}
    plain = vector_of(simulate({"rounds": 15, "clients_per_round": 12, "model": SKETCHED["model"]}))
    with_it, without = (vector_of(simulate(SKETCHED | common | {"strategy.secure.feedback": f})) for f in (1.0, 0.0))
    assert (with_it - plain).norm() < 0.8 * (without - plain).norm()


def test_a_late_client_is_left_out_and_the_round_goes_on(simulate):
    devices = [{"name": "quick"}, {"name": "slow", "up_mbps": 0.002, "clients": [0], "share": 1e-9}]
    schedule = {"kind": "deadline", "deadline_s": 5.0}
    run = simulate(SECURE | {"clients_per_round": 12, "fleet.devices": devices, "strategy.schedule": schedule})
    assert column(run, "aggregated") == [11] * 3
    assert {(task["outcome"], task["cause"]) for task in run.tasks() if not task["client"]} == {
        ("late", "in exchange 3")
    }


@pytest.mark.parametrize("schedule", [{"kind": "deadline", "deadline_s": 1.0}, {"kind": "barrier", "grace": 1.1}])
def test_no_schedule_cuts_off_more_slow_uploads_than_a_sum_can_lose(simulate, schedule):
    devices = [{"name": "quick"}, {"name": "slow", "up_mbps": 0.005, "clients": [0, 1, 2, 3, 4], "share": 1e-9}]
    run = simulate(SECURE | {"clients_per_round": 12, "fleet.devices": devices, "strategy.schedule": schedule})
    assert column(run, "void") == [0] * 3


def test_a_simulation_has_no_score_where_too_few_clients_hold_samples_out(simulate):
    data = [(torch.randn(rows, 4), torch.arange(rows) % 2) for rows in (40, 40, 1, 1)]
    plain, secure = (
        fedplat.simulate({"rounds": 1, "evaluate.holdout": 0.2} | more, data=data, model=nn.Linear(4, 2), out=name)
        for name, more in (("plain", {}), ("secure", SECURE))
    )
    assert (plain.rounds[0]["loss"] is None, secure.rounds[0]["loss"] is None) == (False, True)


def test_the_folder_has_no_clients_own_loss_norm_or_score(simulate):
    plain, secure = (simulate(more | {"evaluate.holdout": 0.2}) for more in ({}, SECURE))
    assert plain.client_scores()
    assert not secure.client_scores()
    assert {(task["loss"], task["norm"]) for task in secure.tasks()} == {(None, None)}
    assert secure.rounds[-1]["worst_tenth"] is None
    assert "a void sum in 0 of 3 rounds" in fedplat.report(secure).read_text()


def test_an_update_that_is_not_finite_stays_out_of_the_sum(simulate, monkeypatch):
    real = SecureSum.send

    def send(stage, chunk):
        chunk.updates = chunk.updates.scaled([torch.nan if task.client == 3 else 1.0 for task in chunk.tasks])
        real(stage, chunk)

    monkeypatch.setattr(SecureSum, "send", send)
    run, private = (simulate(more | {"clients_per_round": 12}) for more in (SECURE, PRIVATE))
    assert (column(run, "aggregated"), column(run, "refused")) == ([11] * 3, [1] * 3)
    # A refusal would tell something about its data, with no noise.
    assert column(private, "aggregated") == [12] * 3
    assert vector_of(private).isfinite().all()


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"strategy.aggregator": "median"}, "median needs single clients' updates"),
        ({"strategy.selector": "oort"}, "oort needs single clients' updates, losses or labels"),
        ({"strategy.clustering": "similar"}, "similar needs single"),
        ({"strategy.clustering": {"kind": "edges", "in_sequence": True}}, "edges needs single"),
        ({"strategy.codec": "topk"}, "a code that all clients share"),
        ({"strategy.downlink": "rounded"}, "neighbours check that they have the same"),
        ({"strategy.preset": "fedbuff"}, "masks needs a cohort that trains together"),
        ({"strategy.transform": "narrow"}, "masks needs updates of the whole model"),
        ({"strategy.preset": "amble", "strategy.secure.planned": False}, "sets clients' rates or weights"),
        ({"evaluate.clients": 2}, "scores come as a secure sum"),
        ({"clients_per_round": 2}, "needs 3 clients, and a round has 2"),
        ({"strategy.clustering": {"kind": "edges", "clusters": 4}}, "each of the 4 edges would have 2"),
        ({"strategy.secure.dropouts": 0.49}, "must be less than 1"),
        ({"strategy.secure.rank": 2, "privacy.noise": 1.0}, "must be none under privacy"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(simulate, more, said):
    with pytest.raises(InputError, match=said):
        simulate(SECURE | more)


def test_private_clients_take_turns_and_are_charged_for_those_alone(simulate):
    import dp_accounting

    run = simulate(PRIVATE | {"rounds": 6, "clients_per_round": 4, "privacy.noise": 3.0})
    accountant = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(3.0), 2)
    epsilons = column(run, "epsilon")
    assert len(set(epsilons[:3])) == len(set(epsilons[3:])) == 1
    assert accountant.get_epsilon(1e-5) <= epsilons[-1] < 1.01 * accountant.get_epsilon(1e-5)
    assert column(run, "aggregated") == [4] * 6
    assert column(run, "train_loss") == [None] * 6


@pytest.mark.parametrize(("clients", "wanted"), [(12, 4), (7, 3), (5, 5)])
def test_no_client_has_more_turns_than_are_accounted_for(clients, wanted):
    from fedplat.core.context import Context
    from fedplat.strategies.privacy import InTurns

    selector, turns = InTurns(clients=clients, each_round=wanted), np.zeros(clients)
    for round in range(1, 30):
        turns[selector.select(Context(round, 0, None, None, {}), np.arange(clients), clients)] += 1
        assert (turns.sum(), turns.max()) == (round * wanted, -(-round * wanted // clients))


def test_with_little_noise_distributed_privacy_is_central_privacy_and_adapts_its_bound(simulate):
    common = {"clients_per_round": 12, "privacy": {"noise": 0.001, "clip": 0.05, "clip_quantile": 0.5}}
    central, distributed = simulate(common), simulate(common | SECURE | {"engine.full_masks": True})
    torch.testing.assert_close(vector_of(distributed), vector_of(central), rtol=0, atol=5e-4)
    assert column(distributed, "clip") == pytest.approx(column(central, "clip"), rel=0.01)
    assert distributed.rounds[-1]["clip"] > 0.06


def test_privacy_for_each_record_goes_with_it(simulate):
    run = simulate(SECURE | {"privacy": {"unit": "record", "noise": 1.0, "keep_records": True}})
    assert column(run, "aggregated") == [10] * 3
    assert run.rounds[-1]["epsilon"] > 0
