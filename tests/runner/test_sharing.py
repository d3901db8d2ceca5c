"""A finished private run's folder is safe to share as it is."""

import json
from pathlib import Path

import pytest
import torch

import fedplat
from fedplat.core.run_format import PUBLIC
from fedplat.server.checkpoint import Checkpoint
from tests.helpers import clients_of, weight_gap
from tests.threads import deploy

PRIVATE = {
    "clients_per_round": 4,
    "privacy.noise": 0.5,
    "strategy": {"optimizer": "yogi", "downlink": "qsgd"},
    "output.report": True,
}


def assert_safe(folder):
    checkpoint = Checkpoint.load(folder / "checkpoint.safetensors", torch.device("cpu"))
    assert "the data" not in checkpoint.identity
    assert (set(checkpoint.parts), checkpoint.clients) == ({"optimizer", "downlink"}, {})
    assert "held" not in checkpoint.parts["downlink"]
    for line in map(json.loads, (folder / "rounds.jsonl").read_text().splitlines()):
        assert {key for key, value in line.items() if value is not None} <= set(PUBLIC)
    summary = json.loads((folder / "summary.json").read_text())
    assert [summary[key] for key in ("selected", "aggregated", "clock_s", "up_bytes", "wall_s")] == [None] * 5
    assert summary["epsilon"] > 0


@pytest.mark.parametrize("stops", [False, True])
def test_it_has_no_key_and_no_record_without_noise(simulate, stops):
    selected = []
    run = simulate(PRIVATE, on_round=lambda info: selected.append(info.selected) or (stops and info.stop()))
    assert_safe(run.path)
    assert None not in selected
    longer = fedplat.simulate(out=run.path, resume=True, overrides={"rounds": 5})
    assert_safe(run.path)
    assert (longer.rounds[0], longer.summary["epsilon"] > run.summary["epsilon"]) == (run.rounds[0], True)
    assert weight_gap(longer, fedplat.simulate(out=run.path, resume=True)) == 0


def test_a_deployed_one_too():
    assert_safe(deploy(PRIVATE | {"clients_per_round": 1}).path)


def test_two_runs_on_other_data_leave_the_same_records(simulate):
    """But for the model and its scores, which have the noise."""
    settings = PRIVATE | {"clients_per_round": 2, "output.report": False}
    runs = [simulate(settings, data=clients_of(sizes)) for sizes in ([9, 30, 7, 12], [400, 2, 0, 50])]
    for name in ("setup.json", "rounds.jsonl", "tasks.csv", "summary.json", "experiment.toml", "preprocessing.json"):
        assert (runs[0].path / name).read_text() == (runs[1].path / name).read_text(), name


def test_a_diverged_one_keeps_no_checkpoint(simulate):
    with pytest.raises(fedplat.DivergedError):
        simulate({"privacy": {"noise": 1e6, "clip": 1e6}, "evaluate.every": 2}, out="run")
    assert not Path("run/checkpoint.safetensors").exists()


def test_records_can_be_kept_and_reports_show_both(simulate):
    kept, shared = (
        simulate(PRIVATE | {"privacy.keep_records": True}),
        simulate(PRIVATE | {"evaluate.target_accuracy": 0.01}),
    )
    assert kept.summary["clock_s"] > 0
    assert "selector" not in Checkpoint.load(kept.path / "checkpoint.safetensors", torch.device("cpu")).parts
    assert "1%, round 1" in fedplat.report([kept, shared]).read_text()


def test_a_suite_compares_private_runs_by_rounds():
    Path("suite.toml").write_text(
        'base = { rounds = 2, model = "linear", evaluate.target_accuracy = 0.01, engine.device = "cpu" }\n'
        'variants = [{ name = "plain" }, { name = "private", set.privacy.noise = 0.5 }]\n'
    )
    assert [run["rounds_to_target"] for run in fedplat.bench("suite.toml", jobs=0).runs] == [1, 1]


def test_a_private_run_in_which_no_reply_came_says_so(simulate, caplog):
    simulate({"privacy.noise": 1.0, "fleet.dropout": 0.999999})
    assert "No reply came" in caplog.text
