"""Every kind of batch, task and loss trains to the weights that a plain loop does."""

import json

import pytest
import torch
from torch import nn

import fedplat
from tests.helpers import assert_same_run
from tests.threads import deploy
from tests.workloads import BATCHES, LOSSES, TASKS, WORKLOADS


def assert_right(run, workload):
    expected = workload.expected()
    torch.testing.assert_close(run.state_dict(), expected, rtol=1e-3, atol=2e-5)
    assert any((expected[name] - value).abs().max() > 1e-3 for name, value in workload.module.state_dict().items())


def arguments(workload):
    return {"model": workload.module, "data": workload.clients, "test_data": workload.test}


@pytest.mark.parametrize("name", WORKLOADS)
def test_both_engines_match_a_plain_loop(simulate, name):
    workload = WORKLOADS[name]()
    runs = [
        simulate(workload.settings | {"engine.kind": kind}, **arguments(workload)) for kind in ("sequential", "auto")
    ]
    for run in runs:
        assert_right(run, workload)
    assert runs[1].summary["engine"] == ("batched" if workload.is_batched else "sequential"), runs[1].summary[
        "fallback"
    ]
    assert json.loads((runs[0].path / "preprocessing.json").read_text())["task"] == workload.task
    scored = fedplat.evaluate(
        runs[0], workload.test, model=workload.module, overrides={"task.loss": workload.loss or "none"}
    )
    assert (scored["loss"], scored["accuracy"]) == pytest.approx((runs[0].summary["loss"], runs[0].summary["accuracy"]))
    if name != "CTCLoss":
        assert len(fedplat.predict(runs[0], workload.test, model=workload.module)) == 10


def test_no_loss_of_torch_is_left_out():
    of_torch = {name for name in dir(nn) if name.endswith("Loss")}
    # These two are layers, which take features and hold weights of their own.
    assert of_torch - {"AdaptiveLogSoftmaxWithLoss", "LinearCrossEntropyLoss"} == set(LOSSES)


@pytest.mark.parametrize("name", ["padding that counts", "bags with offsets", "images of unequal size"])
def test_the_batched_engine_takes_unequal_batches_apart_if_it_is_insisted_on(simulate, name):
    workload = WORKLOADS[name]()
    assert_right(simulate(workload.settings | {"engine.kind": "batched"}, **arguments(workload)), workload)


ALWAYS_DEPLOYED = ("the module's own loss", "bags with offsets", "one entry of a dict", "multi-label", "tags")


@pytest.mark.parametrize(
    "name", [n if n in ALWAYS_DEPLOYED else pytest.param(n, marks=pytest.mark.slow) for n in BATCHES | TASKS]
)
def test_a_deployment_matches_a_plain_loop(name):
    workload = WORKLOADS[name]()
    settings = workload.settings | {"data.clients": 3, "deploy.min_rows": 1}
    assert_right(deploy(settings, own=workload.clients, model=workload.module, test_data=workload.test), workload)


@pytest.mark.parametrize("name", ["the module's own loss", "segmentation"])
@pytest.mark.parametrize("recipe", ["fedplat", "ditto", "scaffold"])
def test_planning_codecs_and_a_resume(simulate, name, recipe):
    workload = WORKLOADS[name]()
    settings = workload.settings | {"strategy": recipe, "fleet": "mixed", "rounds": 4}
    settings |= {"strategy.clustering": "none"}
    simulate(settings | {"rounds": 2}, **arguments(workload), out="parts")
    resumed = simulate(settings, **arguments(workload), out="parts", resume=True)
    assert_same_run(resumed, simulate(settings, **arguments(workload)))
