"""Deployment from Python: it gives what the simulator gives, and refuses what cannot work."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat.api.serve import for_clients
from fedplat.config import presets
from fedplat.config.load import Layer, resolve
from fedplat.deployment import launcher
from fedplat.deployment.job import JobSpec
from fedplat.flower.protocol.payload import Payload
from fedplat.runner.job import offered_job
from tests.helpers import clients_of, fitting, weight_gap, write_idx_folder
from tests.processes import status_of, until
from tests.threads import SMALL, deploy


def net(seed=0):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
    module[0].requires_grad_(False)
    return module


@pytest.mark.slow
def test_own_modules_and_data_give_the_simulators_model(simulate):
    """One client a round, since dropout draws from a generator that threads would share."""
    (*own, test), settings = clients_of([30, 41, 25, 60]), {"rounds": 6, "clients_per_round": 1}
    deployed = deploy(settings | {"data.clients": 3, "output.report": True}, own=own, model=net(), test_data=test)
    simulated = simulate(settings | {"engine.kind": "sequential"}, model=net(), data=own, test_data=test)
    assert weight_gap(deployed, simulated) == 0
    assert [line["accuracy"] for line in deployed.rounds] == [line["accuracy"] for line in simulated.rounds]
    page = (deployed.path / "report.html").read_text()
    assert "(real)" in page
    assert "Label mix" not in page


#: Recipes that do something of their own on a client or on the wire, and that no other test deploys.
DEPLOYED = ("fedplat", "overselect", "fedbuff", "fedprox", "scaffold", "compressed", "randk", "qsgd", "pufferfish")


@pytest.mark.parametrize("recipe", DEPLOYED)
def test_a_recipe_deploys_and_resumes(simulate, recipe):
    settings = {"strategy": recipe, "data.clients": 3, "clients_per_round": 2, "train.lr": 0.3} | fitting(recipe)
    first = deploy(settings | {"rounds": 2}, out="out")
    run = deploy(settings | {"rounds": 5}, out="out", resume=True)
    assert run.rounds[0] == first.rounds[0]
    assert np.all(np.diff([line["clock_s"] for line in run.rounds]) > 0)
    assert run.rounds[-1]["loss"] < run.rounds[0]["loss"]
    if recipe not in ("fedplat", "overselect", "fedbuff"):
        # No measured time decides who trains, or how much.
        simulated = simulate(settings | {"rounds": 5, "engine.kind": "sequential"})
        assert weight_gap(run, simulated) == 0
        same = ("up_bytes", "down_bytes", "density", "union", "residual_norm", "asked_again")
        assert [[r[key] for key in same] for r in run.rounds] == [[r[key] for key in same] for r in simulated.rounds]


def test_a_client_without_samples_joins_and_is_never_selected(simulate):
    settings = {
        "data.clients": 6,
        "clients_per_round": 3,
        "data.partition": {"kind": "dirichlet", "alpha": 0.001},
        "seed": 3,
    }
    deployed = deploy(settings)
    assert deployed.setup["selectable_clients"] < 6
    assert weight_gap(deployed, simulate(settings)) < 1e-5


def test_files_as_own_data_and_a_client_that_lacks_a_class():
    images, labels, *_ = write_idx_folder(Path("idx"))
    np.savez("site.npz", inputs=images[:12, None] / 255, labels=labels[:12] % 2)
    np.savez("test.npz", inputs=images[:, None] / 255, labels=labels)
    with pytest.raises(fedplat.RunError, match="Refused client 0: its data or model cannot be used"):
        deploy({"deploy.wait_s": 1.5}, own=["idx", "site.npz"], test_data="idx")
    run = deploy(own=["idx", "site.npz"], test_data="test.npz")
    assert {(task["client"], task["samples"], task["outcome"]) for task in run.tasks()} == {
        (0, 40, "aggregated"),
        (1, 12, "aggregated"),
    }


def test_other_frozen_weights_are_refused():
    own = clients_of([30, 30])

    def alter(sites):
        sites[1]._site.open(JobSpec(classes=3)).signature.frozen[0] += 1

    with pytest.raises(fedplat.RunError, match="Refused client 1: its frozen parameters differ"):
        deploy({"deploy.wait_s": 2}, own=own, model=net(), test_data=own[0], alter=alter)


def test_a_client_that_comes_back_as_another_is_greeted_again(caplog):
    def alter(sites):
        honest = sites[1]._train

        def train(*arguments):
            reply = honest(*arguments)
            vars(sites[1]._site.open(arguments[1].job))["partition"] = None
            return reply

        sites[1]._train = train

    run = deploy({"rounds": 4, "deploy.min_clients": 2}, alter=alter)
    assert [task["outcome"] for task in run.tasks() if task["client"] == 1] == [
        "aggregated",
        "dropped",
        *["aggregated"] * 2,
    ]
    assert "client 1 dropped out: it restarted with other data, settings or model" in caplog.text


def test_a_diverged_run_dismisses_its_clients():
    with pytest.raises(fedplat.DivergedError):
        deploy({"rounds": 30, "train.lr": 1e30}, out="out")
    assert fedplat.load_run("out").summary["status"] == "diverged"


@pytest.mark.slow
def test_join_and_status(start):
    Path("e.toml").write_text('rounds = 2\ndata.clients = 1\nengine.device = "cpu"\noutput.report = false\n')
    server = start("server", "server", "e.toml", "--listen", "0")
    found = until(lambda: status_of(None))
    assert (found["state"], found["round"], found["clients"]) == ("waiting", 0, [])
    assert fedplat.join("e.toml", number=0, server=found["address"], emulate="gpu-a100") == 2
    assert server.status() == 0
    assert {task["device"] for task in fedplat.load_run("runs/e").tasks()} == {"gpu-a100"}
    with pytest.raises(
        fedplat.RunError, match=r"no server is running in runs/e. Its status is finished, after round 2"
    ):
        fedplat.status("runs/e")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fedplat.serve(listen="0.0.0.0:9000"), "needs TLS and node keys"),
        (lambda: fedplat.serve(keys="nowhere"), "Name a folder that `fedplat keys` made"),
        (lambda: fedplat.serve(keys="keys", insecure=True), "contradict"),
        (lambda: fedplat.serve({"deploy.min_clients": 51}), "data.clients is only 50"),
        (lambda: fedplat.serve(listen="0", test_data="none.npz"), "cannot read none.npz"),
        (lambda: fedplat.join(number=0, server="192.0.2.1"), "needs its --bundle"),
        (lambda: fedplat.join(), "say which client this is"),
        (lambda: fedplat.join(number=50), "partitions run from 0 to 49"),
        (lambda: fedplat.join(number=0, device="tpu"), "auto, cpu, cuda, cuda:N or mps"),
        (lambda: fedplat.join(number=0, device="cuda:99"), "--device: found 'cuda:99'"),
        (lambda: fedplat.join(number=0, emulate="phone-slwo"), "Did you mean 'phone-slow'"),
        (lambda: fedplat.join(number=0, data=__file__), "is not an .npz file"),
        (lambda: fedplat.join(bundle=__file__), "is not a bundle"),
        (lambda: fedplat.launch({"data": {"kind": "synthetic", "clients": 10**6}}), "`fedplat simulate`"),
        (lambda: fedplat.launch({"data.clients": 1, "model": "python"}), "cannot be handed objects"),
        (lambda: fedplat.make_keys("keys", clients=2), "--server: give the address"),
        (lambda: fedplat.make_keys("keys", clients=2, server="0.0.0.0"), "that clients will dial"),
        (lambda: fedplat.status("nowhere"), "there is no folder"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(fedplat.InputError, match=message):
        call()
    assert not [path for path in Path().glob("runs/*") if path.name != "clients"]


def test_own_data_is_never_unpickled():
    np.savez("objects.npz", inputs=np.array([{}, {}], dtype=object), labels=np.zeros(2))
    with pytest.raises(fedplat.InputError, match="holds Python objects"):
        fedplat.join(number=0, data="objects.npz")


def test_launch_counts_the_model_against_memory(monkeypatch):
    monkeypatch.setattr(launcher, "free_memory", lambda: 2.1 * launcher.PROCESS_BYTES)
    with pytest.raises(fedplat.InputError, match="Use at most 1"):
        fedplat.launch(SMALL, overrides={"model": {"kind": "mlp", "hidden": [1000, 1000]}}, out="out")
    assert not Path("out").exists()


def test_no_payload_waits_for_the_garbage_collector():
    held = []
    gc.collect()
    gc.disable()
    try:
        deploy(
            {"rounds": 5, "model": {"kind": "mlp", "hidden": [5000]}, "train.epochs": 0.01},
            on_round=lambda _: held.append(
                sum(type(found) is Payload and len(found) > 10**6 for found in gc.get_objects())
            ),
        )
    finally:
        gc.enable()
    # Each client may still have the reply that it has just sent.
    assert max(held) <= 2


@pytest.mark.parametrize("recipe", presets.RECIPES.names())
def test_launched_clients_are_given_every_setting_that_they_must_agree_on(recipe):
    experiment = resolve([Layer.of({"strategy": recipe})])
    ours, theirs = (offered_job(one, has_partitions=True) for one in (experiment, for_clients(experiment)))
    assert ours == theirs


def test_a_run_whose_every_task_raises_stops_and_can_be_resumed():
    def alter(sites):
        for site in sites:
            site._train = lambda *_: 1 / 0

    with pytest.raises(fedplat.RunError, match=r"last 3 rounds failed, on clients 0, 1.*ZeroDivisionError.*--resume"):
        deploy({"rounds": 50}, alter=alter, out="out")
    assert deploy({"rounds": 5}, out="out", resume=True).summary["aggregated"] == 4


def test_a_resume_goes_on_without_a_client_that_is_gone():
    deploy(out="out")
    run = deploy({"rounds": 5, "deploy.wait_s": 2}, alter=lambda sites: sites.pop(), out="out", resume=True)
    assert [line["aggregated"] for line in run.rounds] == [2, 2, 2, 1, 1]


def test_own_data_that_is_not_finite_is_refused():
    ((inputs, labels),) = clients_of([5])
    inputs[3, 1] = np.nan
    with pytest.raises(fedplat.InputError, match="sample 3 has a value that is not finite"):
        fedplat.join(number=0, data=(inputs, labels))
