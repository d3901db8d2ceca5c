"""Whole simulated runs with a codec: the clock, the records, and the mass that is not lost."""

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat import parts
from fedplat.core.serialization import load_values
from tests.helpers import assert_same_run, clients_of, trained_by_hand, weight_gap

# A byte takes 10 ms down and 20 ms up, after 100 ms. A step takes 1 s + 0.1 s a sample.
DEVICE = {"step_ms": 1000, "sample_ms": 100, "latency_ms": 100, "down_mbps": 800e-6, "up_mbps": 400e-6, "codec_ns": 0}
TOPK = {"kind": "topk", "density": 0.2, "entropy": False}


@pytest.fixture
def timed(simulate):
    def run(sizes, codec, overrides=None, **fleet):
        base = {"rounds": 1, "train.batch_size": 50, "fleet": DEVICE | fleet, "strategy.codec": codec}
        torch.manual_seed(0)
        return simulate(base | (overrides or {}), model=nn.Linear(4, 3), data=clients_of(sizes))

    return run


def residuals(run):
    files = {int(path.name.partition("-")[0]): path for path in run.path.glob("feedback/*/*")}
    return {client: load_values(path, 2, "", torch.device("cpu"))["residual"] for client, path in files.items()}


def delta_of(client, sizes):
    torch.manual_seed(0)
    start = nn.Linear(4, 3)
    trained = trained_by_hand(start, *clients_of(sizes)[client], lr=0.1)
    return torch.cat([(trained[name] - value).flatten() for name, value in start.state_dict().items()]).numpy()


@pytest.mark.parametrize("codec", ["topk", "randk", "sage", "deft", "micro", "exdyna"])
def test_a_density_of_one_is_fedavg(simulate, codec):
    assert weight_gap(simulate({"strategy.codec": {"kind": codec, "density": 1.0}}), simulate()) < 1e-6


def test_the_clock_charges_the_real_length(timed):
    # Three entries: 4 bytes of header, 3 x 4 bits of indices, and 3 x 4 bytes of values.
    run = timed([10], TOPK)
    assert (run.summary["up_bytes"], run.summary["down_bytes"]) == (18, 63)
    assert run.summary["clock_s"] == pytest.approx(0.73 + 2 + 0.46)
    (line,) = run.rounds
    assert (line["density"], line["union"], line["asked_again"]) == (0.2, 1, 0)
    assert line["residual_norm"] == pytest.approx(np.linalg.norm(residuals(run)[0]))
    assert line["select_wall_s"] > 0


def test_the_clock_charges_both_exchanges(timed):
    run = timed([10, 30], TOPK | {"kind": "micro"})
    fast, slow = sorted(run.tasks(), key=lambda task: task["client"])
    # The union takes 4 + 2 bytes, and its values 3 + 12.
    assert [fast["second_s"], slow["second_s"]] == pytest.approx([0.16 + 0.4] * 2)
    assert slow["down_bytes"] == 63 + 9 + 6
    assert slow["upload_s"] == pytest.approx(0.1 + 0.02 * (slow["up_bytes"] - 15))
    assert run.summary["clock_s"] == pytest.approx(0.82 + 4 + slow["upload_s"] + 0.56) == slow["busy_s"]
    assert run.rounds[0]["asked_again"] == 2


def test_weights_are_renormalised_over_those_who_answer_twice(timed):
    class FirstOnly(parts.Schedule):
        def closes_at(self, exchange):
            return None if exchange.replies and exchange.tasks[0].exchange else np.inf

    sizes = [10, 30]
    run = timed(sizes, {"kind": "deft", "density": 1.0}, {"strategy.schedule": FirstOnly()})
    outcomes = {task["outcome"]: task for task in run.tasks()}
    used, late = outcomes["aggregated"]["client"], outcomes["late"]["client"]
    assert outcomes["late"]["cause"] == "in the second exchange"
    torch.manual_seed(0)
    torch.testing.assert_close(run.state_dict(), trained_by_hand(nn.Linear(4, 3), *clients_of(sizes)[used], lr=0.1))
    np.testing.assert_allclose(residuals(run)[late], delta_of(late, sizes), atol=1e-6)


def test_a_late_upload_returns_to_the_residual_and_unfinished_training_does_not(timed):
    # Training ends at 2.73, 3.73 and 4.73 s, and an upload takes 0.46 s.
    sizes = [10, 20, 30]
    run = timed(sizes, TOPK, {"strategy.schedule": {"kind": "deadline", "deadline_s": 4.0}})
    assert (run.summary["aggregated"], run.summary["late"]) == (1, 2)
    kept = residuals(run)
    assert sorted(kept) == [0, 1]
    assert np.count_nonzero(kept[0]) == 12
    np.testing.assert_allclose(kept[1], delta_of(1, sizes), atol=1e-6)


def test_an_update_that_the_aggregator_discards_returns_to_the_residual(timed):
    class Nothing(parts.Aggregator):
        def combine(self, context, chunks):
            assert sum(len(chunk.deltas()) for chunk in chunks) == 1

    run = timed([10], TOPK, {"rounds": 3, "strategy.aggregator": Nothing()})
    np.testing.assert_allclose(residuals(run)[0], 3 * delta_of(0, [10]), atol=1e-6)


def test_buffers_are_averaged_and_never_compressed(simulate):
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    dense, sparse = (
        simulate({"rounds": 1, "strategy": recipe}, model=module, data=clients_of([9, 14])).state_dict()
        for recipe in ("fedavg", "compressed")
    )
    for name, _ in module.named_buffers():
        assert torch.equal(dense[name], sparse[name])


@pytest.mark.parametrize("kind", ["sage", "exdyna", "nested-dithered"])
def test_spilling_changes_nothing_on_a_faulty_fleet_and_across_a_resume(simulate, kind):
    strategy = {"preset": "amble", "codec": {"kind": kind, "feedback": True}, "downlink": "topk"}
    settings = {
        "rounds": 7,
        "clients_per_round": 6,
        "fleet": {"preset": "phones", "dropout": 0.2},
        "strategy": strategy,
    }
    spilt = simulate(settings | {"rounds": 3, "engine.feedback_mb": 0.008})
    assert_same_run(fedplat.simulate(overrides={"rounds": 7}, out=spilt.path, resume=True), simulate(settings))


def test_lost_feedback_is_refused_unless_the_run_is_over(simulate):
    run = simulate({"strategy": "topk"})
    next(run.path.glob("feedback/*/*")).unlink()
    assert fedplat.simulate(out=run.path, resume=True).rounds == run.rounds
    with pytest.raises(fedplat.InputError, match="lacks some of the clients' state"):
        fedplat.simulate(overrides={"rounds": 4}, out=run.path, resume=True)


def test_the_downlink_sends_what_was_missed_or_the_model_whichever_is_smaller(simulate):
    downlink = {"kind": "topk", "density": 0.25, "entropy": False}
    run = simulate({"rounds": 25, "clients_per_round": 3, "strategy.downlink": downlink})
    # A step has 2 bytes of length, 6 of header, and 162 entries of 10 bits and 4 bytes.
    step, whole, seen, lengths = 2 + 6 + 203 + 648, 4 + 4 * 650, {}, set()
    for task in run.tasks():
        missed = task["round"] - seen.get(task["client"], -99)
        assert task["down_bytes"] == min(4 + missed * step + 4, whole)
        seen[task["client"]] = task["round"]
        lengths.add(task["down_bytes"])
    assert len(lengths) == 4
    assert run.summary["accuracy"] > 0.7


def test_a_partitioned_codec_has_a_cheap_downlink_with_no_loss(simulate):
    cheap, whole = (
        simulate({"rounds": 6, "strategy": {"preset": "deft", "downlink": d}}) for d in ("changes", "dense")
    )
    assert weight_gap(cheap, whole) < 1e-6
    assert cheap.summary["down_bytes"] < whole.summary["down_bytes"] / 3


def test_amble_gives_a_slow_link_a_smaller_byte_budget(simulate):
    devices = [{"name": "fast", "share": 3, "up_mbps": 1.0}, {"name": "slow", "up_mbps": 0.005}]
    strategy = {"preset": "amble", "codec": {"kind": "topk", "density": 0.5}}
    settings = {"rounds": 12, "clients_per_round": 12, "fleet.devices": devices, "strategy": strategy}
    planned, unplanned = (simulate(settings | {"strategy.planner.min_bytes_factor": least}) for least in (0.01, 1.0))
    for task in (task for task in planned.tasks() if task["round"] > 4):
        assert (task["budget_bytes"] is not None) == (task["device"] == "slow")
        assert task["up_bytes"] <= (task["budget_bytes"] or 2000)
        assert task["outcome"] == "aggregated"
        assert -1e-3 < task["budget_s"] - task["busy_s"] < 0.1, "within a step of the target"
    assert planned.summary["clock_s"] < 0.7 * unplanned.summary["clock_s"]
    assert {task["budget_bytes"] for task in unplanned.tasks()} == {None}


def test_amble_learns_that_latency_is_not_saved_by_a_shorter_message(simulate):
    devices = [{"name": "near", "share": 3}, {"name": "far", "latency_ms": 200}]
    run = simulate(
        {"rounds": 6, "clients_per_round": 12, "fleet.devices": devices, "strategy": "amble", "strategy.codec": TOPK}
    )
    budgeted = {task["round"] for task in run.tasks() if task["budget_bytes"]}
    assert budgeted == {2}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "recipe",
    [
        "compressed",
        "deft",
        "nested-dithered",
        "pufferfish",
        "scaffold",
        "fedbuff",
        "amble-clustered",
        "cluster-similar",
        "fedplat",
    ],
)
def test_on_cuda_it_learns_as_on_the_cpu_and_resumes(simulate, recipe):
    settings = {"rounds": 8, "strategy": recipe, "model": {"kind": "mlp"}, "evaluate.holdout": 0.1}
    short = simulate(settings | {"engine.device": "cuda"}, on_round=lambda info: info.round == 4 and info.stop())
    run = fedplat.simulate(out=short.path, resume=True)
    assert run.setup["device"].startswith("cuda")
    assert run.summary["loss"] == pytest.approx(simulate(settings).summary["loss"], rel=0.02)


@pytest.mark.parametrize(("online_s", "keeps"), [(1.0, False), (2.4, True)])
def test_a_client_that_goes_offline_keeps_only_an_update_that_it_had_finished(timed, tmp_path, online_s, keeps):
    # It has the model after 0.73 s, and has trained by 2.33 s.
    (tmp_path / "t.csv").write_text(f"client,start_s,end_s\na,0,99\nb,0,{online_s}\n")
    run = timed([6, 6], TOPK, {"fleet.availability.trace": "t.csv"})
    assert {task["client"]: task["outcome"] for task in run.tasks()} == {0: "aggregated", 1: "dropped"}
    assert (1 in residuals(run)) == keeps


def test_a_byte_budget_leaves_room_for_buffers(simulate):
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.BatchNorm1d(128), nn.Linear(128, 10))
    devices = [{"name": "fast", "share": 3}, {"name": "slow", "up_mbps": 0.02}]
    run = simulate({"rounds": 6, "fleet.devices": devices, "strategy": "amble", "strategy.codec": "topk"}, model=module)
    budgeted = [task for task in run.tasks() if task["budget_bytes"] and task["up_bytes"]]
    assert budgeted
    assert all(1032 + 30 < task["up_bytes"] <= task["budget_bytes"] for task in budgeted)
