"""A dry run has the clock of the full one."""

import pytest

import fedplat
from fedplat.clients.engines.sequential import SequentialEngine
from tests.helpers import fitting

FLEET = {"fleet": "mixed", "data.partition": "dirichlet", "clients_per_round": 5, "engine.kind": "sequential"}
CLOCK = ("clock_s", "up_bytes", "down_bytes", "selected", "aggregated", "late", "dropped", "idle_share", "wasted_s")


@pytest.mark.parametrize("recipe", ["fedavg", "amble", "fedbuff", "scaffold", "cluster-balanced", "pufferfish"])
def test_the_clock_is_the_same(recipe, simulate, monkeypatch):
    settings = FLEET | {"strategy.preset": recipe, "rounds": 4} | fitting(recipe)
    full = simulate(settings)
    monkeypatch.delattr(SequentialEngine, "train")
    first = simulate(settings | {"rounds": 2}, dry_run=True)
    dry = simulate(settings, out=first.path, resume=True, dry_run=True)
    assert [[line[key] for key in CLOCK] for line in dry.rounds] == [
        [line[key] for key in CLOCK] for line in full.rounds
    ]
    assert {line[key] for line in dry.rounds for key in ("accuracy", "loss", "train_loss")} == {None}
    assert (dry.summary["mode"], dry.summary["up_bytes_estimated"]) == ("dry-run", False)


def test_compressed_bytes_are_estimated_and_marked(simulate):
    settings = FLEET | {"strategy": "fedplat", "model": "mlp", "evaluate.target_accuracy": 0.5}
    full, dry = simulate(settings), simulate(settings | {"output.report": True}, dry_run=True)
    assert dry.summary["up_bytes"] == pytest.approx(full.summary["up_bytes"], rel=0.3)
    assert (full.summary["up_bytes_estimated"], dry.summary["up_bytes_estimated"]) == (False, True)
    page = (dry.path / "report.html").read_text()
    assert ("(estimated)" in page, "not reached" in page) == (True, False)
    with pytest.raises(fedplat.InputError, match="trains no model"):
        dry.state_dict()
    with pytest.raises(fedplat.InputError, match="mode was 'dry-run'"):
        simulate(settings, out=dry.path, resume=True)


@pytest.mark.parametrize("recipe", ["oort", "power-of-choice", "cluster-similar", "deft", "compressed"])
def test_parts_that_need_training_are_refused(recipe, simulate, tmp_path):
    with pytest.raises(fedplat.InputError, match="a dry run trains nothing"):
        simulate({"strategy": recipe}, dry_run=True, out="out")
    assert not (tmp_path / "out").exists()
