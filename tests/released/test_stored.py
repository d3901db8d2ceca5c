"""What a release stored opens whole, and a stopped run ends where that release's own run did."""

import json
import tarfile
from pathlib import Path

import pytest

import fedplat
from tests.helpers import weight_gap
from tests.processes import free_port
from tests.released.make_archive import MORE_RUNS, RUNS

# The private run's key is in its checkpoint, so its noise repeats too.
COURSE = ("round", "clock_s", "selected", "aggregated", "late", "down_bytes")


def assert_ends_as_released(run, name):
    whole = fedplat.load_run(f"finished/{name}")
    assert weight_gap(run, whole) < 1e-3
    assert run.summary["loss"] == pytest.approx(whole.summary["loss"], rel=1e-3)
    assert [(t["round"], t["client"], t["steps"]) for t in run.tasks()] == [
        (t["round"], t["client"], t["steps"]) for t in whole.tasks()
    ]


@pytest.mark.parametrize("name", [*RUNS, "deployed"])
def test_a_finished_run_opens_whole(name):
    run = fedplat.load_run(folder := Path("finished", name))
    assert run.summary == json.loads((folder / "summary.json").read_text())
    assert run.rounds == [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]
    assert len(list(run.tasks())) == len((folder / "tasks.csv").read_text().splitlines()) - 1
    assert run.state_dict()


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_from_its_users_file(name):
    run = fedplat.simulate(f"experiments/{name}.toml", out=f"stopped/{name}", resume=True)
    assert_ends_as_released(run, name)
    if name != "private":
        for line, released in zip(run.rounds, fedplat.load_run(f"finished/{name}").rounds, strict=True):
            assert [line[key] for key in COURSE] == pytest.approx([released[key] for key in COURSE], rel=1e-3)
    longer = fedplat.simulate(f"experiments/{name}.toml", overrides={"rounds": 6}, out=run.path, resume=True)
    assert longer.summary["rounds"] == 6


@pytest.mark.parametrize("name", MORE_RUNS)
def test_a_selector_goes_on_from_what_it_knew_of_each_client(name):
    with tarfile.open(Path(__file__).parent / "more/0.1.0.tar.xz") as archive:
        archive.extractall(filter="data")
    # The second resume reads what the first has stored, in the present form.
    for rounds in (3, 5):
        run = fedplat.simulate(out=f"stopped/{name}", overrides={"rounds": rounds}, resume=True)
    assert_ends_as_released(run, name)


@pytest.mark.parametrize("name", ["amble", "fedplat", "planner", "windows-1252"])
def test_a_stopped_run_resumes_from_its_own_settings(name):
    moved = {"data.path": "tables/windows-1252.csv"} if name == "windows-1252" else {}
    assert_ends_as_released(fedplat.simulate(out=f"stopped/{name}", overrides=moved, resume=True), name)


def test_a_changed_setting_is_still_refused():
    with pytest.raises(fedplat.InputError, match=r"quantile was 0\.4 and is now 0\.5"):
        fedplat.simulate(
            "experiments/fedplat.toml", overrides={"strategy.planner.quantile": 0.5}, out="stopped/fedplat", resume=True
        )


def test_a_finished_model_reads_its_table_in_the_encoding_that_it_had():
    stored = Path("finished/windows-1252/experiment.toml")
    lines = stored.read_text().splitlines()
    here = f"path = '{Path('tables/windows-1252.csv').resolve()}'"
    stored.write_text("\n".join(here if line.startswith("path = ") else line for line in lines))
    scores = fedplat.evaluate("finished/windows-1252", "tables/windows-1252.csv")
    assert (list(scores["confusion"]), scores["accuracy"] > 0.6) == (["guéri", "malade"], True)
    Path("new.csv").write_text(Path("tables/windows-1252.csv").read_text("cp1252"))
    assert fedplat.evaluate("finished/windows-1252", "new.csv") == scores


def test_reports_are_drawn():
    assert (
        "fedplat"
        in fedplat.report(["finished/fedplat", "finished/private", "stopped/amble"]).read_text().partition("<table")[2]
    )


def test_a_suite_opens_and_goes_on_with_the_runs_that_it_has():
    released = fedplat.load_suite("finished/suite")
    assert [row["variant"] for row in released.rows] == ["fedavg", "overselect", "amble"]
    before = {path: path.read_bytes() for path in Path("stopped/suite/runs").glob("*/summary.json")}
    resumed = fedplat.bench("experiments/suite.toml", out="stopped/suite", jobs=0)
    assert (len(before), {path: path.read_bytes() for path in before}) == (5, before)
    for found, expected in zip(resumed.runs[:4], released.runs, strict=False):
        assert (found["folder"], found["clock_s"]) == (expected["folder"], pytest.approx(expected["clock_s"]))


def test_a_deployment_resumes_with_its_keys_and_its_sites_state(start):
    address, file = f"127.0.0.1:{free_port()}", "experiments/deployed.toml"
    server = start(
        "server", "server", file, "--keys", "keys", "--listen", address, "--out", "stopped/deployed", "--resume"
    )
    sites = [
        start(
            *(f"site-{n}", "client", file, "--server", address, "--bundle", f"keys/bundles/client-{n}.toml"),
            *("--data", f"tables/site-{n}.csv", "--state", f"state/{n}"),
        )
        for n in range(2)
    ]
    assert [process.status() for process in (server, *sites)] == [0, 0, 0], server.log
    run, whole = fedplat.load_run("stopped/deployed"), fedplat.load_run("finished/deployed")
    # Without the sites' residuals, these would differ.
    assert [line["residual_norm"] for line in run.rounds] == pytest.approx(
        [line["residual_norm"] for line in whole.rounds], rel=1e-3
    )
    assert_ends_as_released(run, "deployed")


def test_keys_take_more_clients_and_keep_a_revoked_one_out():
    assert [path.name for path in fedplat.make_keys("keys", clients=4)] == ["client-3.toml"]
