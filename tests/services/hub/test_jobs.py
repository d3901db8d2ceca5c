"""Jobs on a hub and its sites, from their submission to their run folders."""

import json
import shutil
import urllib.request
from pathlib import Path

import pandas as pd
import psutil
import pytest

import fedplat
from fedplat.core import usercode
from tests.federation import TABLE, write_site
from tests.helpers import weight_gap
from tests.processes import OBEDIENT, until

#: Its model does what the file `order` beside the sites' files says.
OBEYING = {"model": "net.py:Net", "data": {"kind": "digits"}, "rounds": 3}
DIGITS = {"data": {"digits": {"kind": "digits"}}}


def add_obedient(federation, name):
    code = OBEDIENT.replace('"order-" + os.environ.get("WHO", "")', f'"{Path().absolute()}/order-" + who()')
    code = code.replace('Path("held-" + os.environ["WHO"])', f'Path("{Path().absolute()}/held-" + who())')
    who = 'def who():\n    return Path.cwd().parts[-3].removesuffix("-state")\n'
    Path("net.py").write_text(
        code.replace("if order() ==", "if self.training and order() ==").replace(
            "while order()", "while len(inputs) > 4 and order()"
        )
        + who
    )
    file = federation.add(name, **DIGITS)
    fedplat.allow(file, "net.py:Net")


def hold(name):
    Path(f"order-{name}").write_text("hold")
    until(Path(f"held-{name}").exists)


def test_training_statistics_and_an_evaluation_in_a_row(federation):
    files = [federation.add(name, rows) for name, rows in (("hill", 90), ("harbour", 60))]
    settings = {"strategy": "topk", "rounds": 3}
    jobs = [federation.submit(settings), federation.submit(statistics=True)]
    run, simulated = federation.run_of(jobs[0]), fedplat.simulate(TABLE, overrides=settings, out="simulated")
    assert (weight_gap(run, simulated), run.setup["client_names"]) == (0, ["harbour", "hill"])

    found = json.loads((federation.run_of(jobs[1]).path / "statistics.json").read_text())
    ages = pd.concat(pd.read_csv(path) for path in Path("clinics").iterdir())["age"]
    assert found["all"]["numbers"] == {
        "age": pytest.approx({"count": 150, "mean": ages.mean(), "deviation": ages.std(ddof=0)})
    }
    assert (found["sites"]["hill"]["rows"], found["all"]["categories"]) == (90, {"ward": ["north", "south"]})

    scored, expected = federation.run(evaluate=run.path), fedplat.evaluate(run, "clinics")
    assert [score["samples"] for score in scored.client_scores()] == [60, 90]
    assert [scored.summary[key] for key in ("accuracy", "loss")] == pytest.approx(
        [expected["accuracy"], expected["loss"]]
    )

    until(lambda: all(job["state"] == "ended" for file in files for job in fedplat.jobs(file)))
    assert not list(Path().glob("*-state/jobs/*/state.safetensors"))
    for file in files:
        assert "secret" not in json.dumps(federation.log(file.stem, event="sent"))
        sent = fedplat.audit(file, hub=federation.hub)["jobs"]
        assert [job["sent"].get("update", {}).get("messages") for job in sent if job["job"]] == [3, None, None]
    with urllib.request.urlopen(f"http://{fedplat.status(federation.hub)['metrics']}/metrics") as page:
        assert 'fedplat_messages_total{direction="received",kind="update"} 6.0' in page.read().decode()


def test_a_job_goes_on_without_a_site_that_refuses_and_waits_for_one_that_will_decide(federation):
    federation.add("open")
    federation.add("small", rows=15)
    federation.add("strict", policy={"sends": ["statistics"]})
    careful = federation.add("careful", policy={"approve": True})
    job = federation.submit()
    federation.until_job(job, "queued", saying="careful (a person has yet to approve")
    assert not federation.log("careful", event="sent", job=job)
    previewed = fedplat.preview(careful, job)
    fedplat.approve(careful, job)
    assert {task["client"] for task in federation.run_of(job).tasks()} == {0, 1}
    assert federation.job(job)["sites"] == {
        "careful": "accepted",
        "open": "accepted",
        "small": "refused: policy.min_rows: it has fewer than 20 rows to train on",
        "strict": "refused: policy.sends: the job needs scores",
    }
    assert {entry["kind"] for entry in federation.log("small", event="sent", job=job)} == {"error"}
    sent = {entry["kind"]: entry for entry in federation.log("careful", event="sent", job=job)}
    assert [message["kind"] for message in previewed["messages"]] == list(sent)[:4]
    assert previewed["messages"][0]["statistics"] == sent["statistics"]["statistics"]
    assert previewed["messages"][1]["header"] == sent["introduction"]["header"]

    with pytest.raises(fedplat.RunError, match=r"no site takes it\. open refused: data: it has no data set named 'x'"):
        federation.run(data="x", sites="open")


def test_jobs_run_side_by_side_and_a_cancelled_one_frees_its_sites(federation):
    for name in "ab":
        add_obedient(federation, name)
    long = federation.submit(OBEYING | {"rounds": 10**6}, sites="a")
    both, beside = federation.submit(OBEYING), federation.submit(OBEYING, sites="b")
    federation.run_of(beside)
    federation.until_job(both, "queued", saying="waiting for a, at work on job 1")
    until(lambda: federation.job(long)["round"])
    assert fedplat.status(federation.hub / "runs" / "1")["server"]["clients"][0]["samples"] == 1437
    fedplat.cancel(federation.hub, long)
    assert federation.run_of(both).summary["aggregated"] == 6
    stopped = fedplat.load_run(federation.hub / "runs" / "1")
    assert (federation.job(long)["state"], set(stopped.state_dict())) == ("cancelled", {"weight", "bias"})
    with pytest.raises(fedplat.InputError, match="has already ended"):
        fedplat.cancel(federation.hub, long)


@pytest.mark.parametrize("state", ["failed", pytest.param("cancelled", marks=pytest.mark.slow)])
def test_a_job_that_ends_while_it_has_no_sites_keeps_the_model_of_its_rounds(federation, state):
    file, job = federation.add("a"), federation.submit({"rounds": 10**6})
    until(lambda: federation.job(job)["round"])
    if state == "failed":
        fedplat.decline(file, job)
    else:
        federation.stop("a")
        federation.until_job(job, "queued", saying="not connected")
        fedplat.cancel(federation.hub, job)
    until(lambda: federation.log(event="ended", state=state))
    run = fedplat.load_run(federation.hub / "runs" / "1")
    assert weight_gap(run, fedplat.simulate(TABLE, overrides={"rounds": len(run.rounds)}, out="simulated")) == 0


def test_a_job_outlasts_a_new_key_a_restart_of_the_hub_and_the_crash_of_a_worker(federation):
    for name in "ab":
        add_obedient(federation, name)
    settings = OBEYING | {"strategy": "topk", "deploy.min_clients": 2, "rounds": 4}
    Path("order-b").write_text("hold")
    job, old_key = federation.submit(settings), Path("b-key.toml").read_text()
    hold("b")
    fedplat.renew("b.toml")
    Path("order-b").write_text("dawdle")
    until(lambda: federation.log(event="round"))
    assert (Path("b-key.toml").read_text() != old_key, federation.log(event="disconnected")) == (True, [])
    federation.stop("hub")
    federation.start("hub")
    # A crash before this would be mended by the same resume as the restart.
    until(lambda: federation.log(event="resumed"))
    Path("held-b").unlink()
    hold("b")
    Path("order-b").unlink(missing_ok=True)
    for process in psutil.Process().children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE and "b-state" in process.cwd():
            process.kill()
    run = federation.run_of(job)
    assert len(federation.log(event="resumed")) == 2
    assert weight_gap(run, fedplat.simulate(TABLE, overrides=settings | {"data.clients": 2}, out="simulated")) == 0


def test_a_site_follows_its_file_and_a_revoked_one_is_left_out(federation, caplog):
    federation.add("a", limits={"hours": []})
    federation.add("b", policy={"approve": True})
    job = federation.submit()
    federation.until_job(job, "queued", saying="a (it works only at no time)")
    Path("a.toml").write_text("[policy]\naprove = false\n")
    federation.until_job(job, "queued", saying="a (the site's file has an error)")
    assert "a.toml, line 2: policy.aprove: unknown key" in caplog.text
    write_site("a")
    fedplat.revoke(federation.hub, "b")
    assert {task["client"] for task in federation.run_of(job).tasks()} == {0}
    assert federation.log(event="began")[0]["without"] == ["b"]


def test_a_budget_lasts_across_jobs_and_restarts(federation):
    private = {"data": {"kind": "digits"}, "privacy": {"noise": 2.0}, "rounds": 2}
    file = federation.add("a", policy={"privacy": {"epsilon": 4.0, "budget": 4.0}}, **DIGITS)
    cost = federation.run(private).summary["epsilon"]
    federation.stop("a")
    federation.start("a")
    with pytest.raises(
        fedplat.RunError, match=r"policy\.privacy\.budget: with this job the site would have spent 4\.7"
    ):
        federation.run(private)
    assert until(lambda: fedplat.status(file)["epsilon"]) == pytest.approx(cost)
    assert [entry["epsilon"] for entry in federation.log("a", event="charged")] == [pytest.approx(cost)]


def test_a_site_can_require_privacy_for_each_record_and_charges_its_own_steps(federation):
    private = {"data": {"kind": "digits"}, "privacy": {"unit": "record", "target_epsilon": 3}, "train.batch_size": 500}
    federation.add("a", policy={"privacy": {"unit": "record", "epsilon": 3.0, "budget": 4.0}}, **DIGITS)
    with pytest.raises(fedplat.RunError, match=r"policy\.privacy\.unit: the job's privacy.unit is client"):
        federation.run(private | {"privacy": {"noise": 9.0}})
    cost = federation.run(private).summary["epsilon"]
    with pytest.raises(fedplat.RunError, match=r"policy\.privacy\.budget: with this job the site would have spent 4\."):
        federation.run(private)
    assert [entry["epsilon"] for entry in federation.log("a", event="charged")] == [pytest.approx(cost)]
    assert 2.9 < cost <= 3


def test_a_job_that_is_malformed_too_large_or_broken_leaves_both_sides_up(federation):
    federation.add("a", limits={"memory_mb": 1})
    (bad := federation.hub / "jobs" / "1").mkdir(parents=True)
    (bad / "job.json").write_text('{"offer": 3')
    assert "job.json is not a job" in federation.until_job(1, "failed")["note"]
    with pytest.raises(fedplat.RunError, match=r"a refused: limits\.memory_mb: the job needs more than 1 MB"):
        federation.run()
    write_site("a")
    shutil.copytree(federation.hub / "jobs" / "2", federation.hub / "jobs" / "3", ignore=lambda *_: ["state.json"])
    assert "is a copy of another job" in federation.until_job(3, "failed")["note"]
    with pytest.raises(fedplat.RunError, match="job 4 failed: the run diverged"):
        federation.run({"train.lr": 1e30, "rounds": 9})
    assert federation.run().summary["aggregated"] == 2


def test_played_sites_give_the_simulators_model(federation):
    tokens = fedplat.invite(federation.hub, [f"load-{number}" for number in range(12)])
    federation.start_load(tokens)
    settings = {"data": {"kind": "synthetic", "clients": 12, "max_samples": 40}, "clients_per_round": 5}
    assert weight_gap(federation.run(settings), fedplat.simulate(TABLE, overrides=settings, out="simulated")) == 0
    assert len({entry["key"] for entry in federation.log(event="enrolled")}) == 12


def test_a_large_model_and_a_sites_own_loader(federation):
    Path("own.py").write_text(
        "import torch\ndef load():\n"
        "    x = torch.randn(40, 8, generator=torch.manual_seed(1))\n    return x, (x[:, 0] > 0).long()\n"
    )
    federation.add("a", data={"scans": {"loader": "own.py:load"}})
    settings = {"model": {"kind": "mlp", "hidden": [300, 300]}, "evaluate.holdout": 0.25}
    run = federation.run(settings | {"data": {"kind": "own", "shape": [8]}}, data="scans")
    alone = fedplat.simulate(TABLE, overrides=settings, data=[usercode.load("own.py:load")()], out="simulated")
    assert (weight_gap(run, alone), run.summary["up_bytes"] > 2**19) == (0, True)


def test_a_hub_gets_only_sums_from_sites_that_require_them(federation):
    names = ("hill", "harbour", "heath")
    Path("roster").write_text("\n".join(fedplat.make_identity(f"{name}-identity") for name in names))
    for name in names:
        federation.add(name, identity=f"{name}-identity", roster="roster", policy={"secure": True, "approve": False})
    run = federation.run({"strategy": "secure"})
    assert weight_gap(run, fedplat.simulate(TABLE, overrides={"strategy": "secure"}, out="simulated")) < 1e-4
    assert run.rounds[-1]["aggregated"] == 3
    assert run.rounds[-1]["accuracy"] is not None

    found = json.loads((federation.run({"strategy": "secure"}, statistics=True).path / "statistics.json").read_text())
    assert (found["sites"], found["all"]["rows"], found["all"]["categories"]) == ({}, 180, {"ward": ["north", "south"]})
    assert federation.run(evaluate=run.path).rounds[0]["accuracy"] is not None
