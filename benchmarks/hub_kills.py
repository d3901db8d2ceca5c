"""Kills a hub or one of its sites at random moments, and checks after each kill that nothing has been lost.

    python benchmarks/hub_kills.py [--kills 200] [--seed 0]

Half of the kills take the whole family of processes, as a crash of the machine would. Half of the jobs are private.
Every job needs all of its sites, so one without noise must end with the simulator's model.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from hub_processes import QUIET, Federation, entries, federation, until

import fedplat
from fedplat.server.checkpoint import Checkpoint

SITES = ["a", "b", "c"]
PLAIN = {"rounds": 30, "model": "linear", "data": {"clients": 3}, "deploy": {"min_clients": 3}, "strategy": "topk"}
PRIVATE = PLAIN | {"strategy": "fedavg", "privacy": {"noise": 2.0, "clip": 0.1}, "clients_per_round": 2}


class Ledger:
    """What was on the disk at the last look, all of which must still be there."""

    def __init__(self, own: Federation) -> None:
        self._own, self.jobs = own, list[int]()
        self._logs = {"hub": own.hub, **{name: own.site_file(name).with_name("site-state") for name in SITES}}
        self._texts, self._rounds, self._charged = dict.fromkeys(self._logs, b""), Counter[int](), dict[str, set]()

    def check(self) -> None:
        for name, folder in self._logs.items():
            text = (folder / "audit.jsonl").read_bytes()
            assert text.startswith(self._texts[name]), f"the audit log of {name} lost something"
            self._texts[name] = text
            if (path := folder / "budget.json").exists():
                charged = set(json.loads(path.read_bytes())["jobs"])
                assert charged >= self._charged.get(name, set()), f"{name} forgot a charge"
                self._charged[name] = charged
        # The hub logs a round only once it is saved.
        for entry in entries(self._own.hub / "audit.jsonl"):
            if entry["event"] == "round":
                self._rounds[entry["job"]] = max(self._rounds[entry["job"]], entry["round"])
        for job in self.jobs:
            assert (self._own.hub / "jobs" / str(job) / "job.json").exists(), f"job {job} is lost"
            saved = Checkpoint.peek(self._own.hub / "runs" / str(job) / "checkpoint.safetensors").get("round", 0)
            assert saved >= self._rounds[job], f"job {job} went back from round {self._rounds[job]} to {saved}"
            self._rounds[job] = saved


def live(own: Federation) -> list[dict]:
    return [job for job in fedplat.jobs(own.hub) if job["state"] in ("queued", "running")]


def kill_at_random(own: Federation, kills: int, rng: random.Random) -> Ledger:
    ledger, phases = Ledger(own), Counter[str]()
    for _ in range(kills):
        while len(live(own)) < 2:
            experiment = PRIVATE if len(ledger.jobs) % 2 else PLAIN
            ledger.jobs.append(fedplat.submit(QUIET | experiment | {"seed": len(ledger.jobs)}, hub=own.hub))
        # Most kills wait for a job to be under way, or they would nearly all hit processes that are still starting.
        if is_training := rng.random() < 0.6:
            lines = len(entries(own.hub / "audit.jsonl"))
            until(lambda: any(entry.get("kind") == "task" for entry in entries(hub_log(own))[lines:]))  # noqa: B023
        time.sleep(rng.uniform(0, 0.6 if is_training else 3.0))
        own.kill(victim := rng.choice(["hub", "hub", *SITES]), with_children=rng.random() < 0.5)
        phases[f"{'the hub' if victim == 'hub' else 'a site'}, {'in training' if is_training else 'at any time'}"] += 1
        ledger.check()
        own.start(victim)
    print("kills:", "; ".join(f"{count} of {name}" for name, count in sorted(phases.items())))
    until(lambda: not live(own))
    ledger.check()
    return ledger


def hub_log(own: Federation) -> Path:
    return own.hub / "audit.jsonl"


def report(own: Federation, ledger: Ledger) -> None:
    jobs, gaps = fedplat.jobs(own.hub), []
    assert [(job["job"], job["state"]) for job in jobs] == [(job, "finished") for job in ledger.jobs], jobs
    for job in ledger.jobs:
        run = fedplat.load_run(own.hub / "runs" / str(job))
        assert [line["round"] for line in run.rounds] == list(range(1, PLAIN["rounds"] + 1))
        if job % 2:
            overrides = {"seed": job - 1, "engine.kind": "sequential"}
            alone = fedplat.simulate(QUIET | PLAIN, overrides=overrides, out=own.folder / f"alone-{job}").state_dict()
            gaps.append(max(float((tensor - alone[name]).abs().max()) for name, tensor in run.state_dict().items()))
    log = entries(hub_log(own))
    repeated = Counter((entry["job"], entry["round"]) for entry in log if entry["event"] == "round")
    assert max(repeated.values()) == 1, "a committed round was run again"
    print(f"all {len(jobs)} jobs finished, after {sum(entry['event'] == 'resumed' for entry in log)} resumes")
    print(f"those without noise differ from the simulator's models by at most {max(gaps):.2g}")
    for name in SITES:
        charged = json.loads((own.site_file(name).with_name("site-state") / "budget.json").read_bytes())["jobs"]
        assert sorted(int(key.partition("-")[0]) for key in charged) == ledger.jobs[1::2], f"{name}'s budget is wrong"
        found = fedplat.audit(own.site_file(name), hub=own.hub)
        print(
            f"site {name}: {len(charged)} private jobs, each charged once; {found['entries']:,} audit entries, intact, "
            f"with all {found['shared_with_hub']:,} that the hub has from it"
        )
    print(f"the hub: {fedplat.audit(own.hub)['entries']:,} audit entries, intact")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the folders and logs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, federation(options.out or Path(scratch)) as own:
        own.start_hub()
        own.add_sites(SITES)
        report(own, kill_at_random(own, options.kills, random.Random(options.seed)))


if __name__ == "__main__":
    main()
