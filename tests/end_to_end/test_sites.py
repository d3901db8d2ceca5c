"""Real clients with files of their own, and what is made of a deployed run."""

import re
import runpy
import shutil
import tomllib
from pathlib import Path

import pytest

import fedplat
from tests.helpers import weight_gap
from tests.processes import free_port
from tests.threads import deploy

EXAMPLE = Path(__file__).parents[2] / "examples" / "sites"


@pytest.mark.slow
def test_sites_that_the_server_cannot_read_give_the_simulators_model(start):
    runpy.run_path(str(EXAMPLE / "make_files.py"))
    shutil.copy(EXAMPLE / "experiment.toml", "experiment.toml")
    settings = {"rounds": 4, "engine.kind": "sequential", "output.report": False}
    simulated = fedplat.simulate("experiment.toml", overrides=settings)
    files = sorted(Path("clinics").rename("elsewhere").iterdir())
    address = f"127.0.0.1:{free_port()}"

    def client(name, number, file, *more):
        return start(
            name,
            "client",
            "experiment.toml",
            "--server",
            address,
            "--number",
            number,
            "--data",
            file,
            "--state",
            name,
            *more,
        )

    def server(rounds, *more):
        sets = [f"--set={setting}" for setting in (f"rounds={rounds}", "data.clients=3", "output.report=false")]
        return start("server", "server", "experiment.toml", "--listen", address, "--out", "out", *sets, *more)

    first = server(2)
    client("stranger", 1, files[1], "--set", "seed=5").says("seed = 5 where the server has 0")
    for rounds in (2, 4):
        clients = [client(f"site-{number}", number, file) for number, file in enumerate(files)]
        (first if rounds == 2 else server(rounds, "--resume")).says(f"Finished after round {rounds}")
        for own in clients:
            own.says("The run is over")
    deployed = fedplat.load_run("out")
    assert "summed up" not in Path("server.log").read_text()
    assert (deployed.path / "preprocessing.json").read_text() == (simulated.path / "preprocessing.json").read_text()
    assert (weight_gap(deployed, simulated), deployed.summary["metrics"]) == (0, simulated.summary["metrics"])


def test_text_that_only_clients_have():
    own = [Path(f"{name}.txt") for name in "ab"]
    for file in own:
        file.write_text("abc" * 120)
    settings = {"data": {"kind": "text", "length": 6, "clients": 2}, "model": {"kind": "lstm", "hidden": 8}}
    run = deploy(settings | {"train": {"optimizer": "adam", "lr": 0.1}}, own=own)
    assert run.rounds[-1]["loss"] < run.rounds[0]["loss"] - 1


def test_a_private_deployment_and_what_only_the_simulator_does():
    run = deploy({"privacy.noise": 0.5, "clients_per_round": 1, "rounds": 5})
    assert (run.summary["epsilon"] > 0, list(run.tasks()), run.setup["label_counts"]) == (True, [], {})
    for settings in ({"attack.kind": "noise"}, {"baseline": "pooled"}):
        with pytest.raises(fedplat.InputError, match="Use `fedplat simulate`"):
            fedplat.serve(settings, listen="0")
    with pytest.raises(fedplat.InputError, match="come and go"):
        fedplat.launch({"data.clients": 2, "fleet.availability.hours": 3}, emulate=True)


def test_a_calibrated_fleet_replays_its_run(simulate):
    devices = [
        {"name": name, "step_ms": ms, "clients": [n]} for n, (name, ms) in enumerate([("quick", 10), ("slow", 40)])
    ]
    settings = {"data.clients": 2, "clients_per_round": 2, "rounds": 4, "train.batch_size": 150}
    run = deploy(settings | {"fleet.devices": devices}, emulate="fleet")
    fleet = fedplat.calibrate(run)
    assert [(d["name"], d["clients"]) for d in tomllib.loads(fleet.read_text())["devices"]] == [
        ("quick #0", [0]),
        ("slow #1", [1]),
    ]
    dry = simulate(settings | {"fleet": {"preset": str(fleet), "jitter": 0.0}}, dry_run=True)
    for client in (0, 1):
        real, replayed = (sorted([t["compute_s"] for t in r.tasks() if t["client"] == client][1:]) for r in (run, dry))
        assert replayed[1] == pytest.approx(real[1], rel=0.01)
    with pytest.raises(fedplat.InputError, match=re.escape("was not deployed")):
        fedplat.calibrate(dry, "other.toml")
