"""The examples run with the commands that their page prints."""

import re
import runpy
import shutil
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fedplat
from fedplat.cli.main import app

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def follow(monkeypatch):
    def run(name):
        shutil.copytree(EXAMPLES / name, name, ignore=shutil.ignore_patterns("runs"))
        monkeypatch.chdir(name)
        monkeypatch.syspath_prepend(Path.cwd())
        outputs = {}
        for line in re.search(rf"(?s)```sh\ncd {name}\n(.*?)```", (EXAMPLES / "README.md").read_text())[1].splitlines():
            program, first, *rest = line.split()
            if program == "python":
                runpy.run_path(first)
            else:
                outputs[first] = (result := CliRunner().invoke(app, [first, *rest])).stdout
                assert result.exit_code == 0, result.output
        return fedplat.load_run(*Path("runs").iterdir()), outputs

    return run


def test_sites_with_tables(follow):
    run, outputs = follow("sites")
    assert (run.setup["client_names"], run.summary["metrics"]["auc"] > 0.85) == (["harbour", "hill", "valley"], True)
    assert "3 clients. Samples: 640 to train on, 160 held out." in outputs["inspect"]
    assert re.search(r"100 samples: accuracy [89]\d", outputs["evaluate"])
    header, first, *rest = outputs["predict"].splitlines()
    assert (header, len(rest)) == ("sample,prediction,confidence,p(readmitted),p(well)", 99)
    assert re.match(r"new-patients.csv:2,(well|readmitted),0\.", first)
    assert "Metrics by round" in (run.path / "report.html").read_text()


def test_a_users_model_and_loss(follow):
    run, _ = follow("own_model")
    metrics = run.summary["metrics"]
    assert (run.summary["engine"], run.summary["accuracy"], run.summary["loss"] < 0) == ("batched", None, True)
    assert (metrics["r2"] > 0.7, 0.9 < metrics["coverage"] < 1, (run.path / "model.onnx").exists()) == (True,) * 3


def test_segmentation(follow):
    run, outputs = follow("segmentation")
    assert (run.summary["status"], run.summary["metrics"]["iou/disc"] > 0.7) == ("target", True)
    assert re.search(r"(?s)miou 0.85 at.*\n *disc +0\.\d+ +0\.\d+", outputs["simulate"])
    assert "Scores for each label" in (run.path / "report.html").read_text()


def test_moving_from_flower(follow):
    run, _ = follow("from_flower")
    assert (run.summary["accuracy"] > 0.9, run.summary["engine"], run.setup["samples"]) == (True, "batched", 1437)


@pytest.mark.slow
def test_lora_on_text(follow, capsys):
    run, _ = follow("lora_text")
    assert (run.summary["accuracy"] > 0.9, run.setup["parameters"]) == (True, 12 * 384 * 8 + 384 * 2 + 2)
    assert "brilliant. positive\nThe toaster is dreadful. negative" in capsys.readouterr().out


def test_images_with_fedbn(follow):
    run, outputs = follow("images_fedbn")
    assert (run.summary["engine"], run.summary["worst_tenth"] > 0.9) == ("batched", True)
    assert re.search(r"60 samples: accuracy (9\d|100)", outputs["evaluate"])
    assert fedplat.evaluate(run, "new-dim", client=0)["accuracy"] < 0.7
    assert "1 (dim)" in (run.path / "report.html").read_text()


def test_a_users_part(follow):
    run, _ = follow("own_part")
    turns = Counter(task["client"] for task in run.tasks())
    assert (len(turns), max(turns.values()) <= 4, run.summary["accuracy"] > 0.7) == (50, True, True)
    assert len(Path("turns.py").read_text().splitlines()) < 30


def test_a_users_codec(follow):
    run, _ = follow("own_codec")
    assert (run.summary["accuracy"] > 0.8, run.summary["up_bytes"]) == (True, 150 * (2 + 4 + 650))


def test_a_users_clustering_finds_the_two_groups(follow):
    run, _ = follow("own_clustering")
    found = sorted(cluster["members"] for cluster in run.clusters()["clusters"])
    assert (found, run.summary["client_accuracy"] > 0.8) == ([[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 11]], True)


def test_a_users_algorithm(follow):
    run, _ = follow("own_algorithm")
    plain = fedplat.simulate("experiment.toml", overrides={"strategy.objective.beta": 0.0, "output.report": False})
    assert run.summary["loss"] < 0.9 * plain.summary["loss"]


def test_moon(follow):
    run, _ = follow("moon")
    assert (run.summary["engine"], run.summary["accuracy"] > 0.8) == ("sequential", True)
