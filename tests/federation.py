"""A hub and its sites as threads of the test, which talk over loopback with TLS. Their jobs are real processes."""

import multiprocessing.forkserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import tomli_w

import fedplat
from fedplat.deployment.audit import read_audit
from tests.processes import free_port, status_of, until

COLUMNS = ["age", "ward", "outcome"]
TABLE = {"rounds": 2, "model": "linear", "output": {"report": False}, "engine": {"device": "cpu", "kind": "sequential"}}
TABLE |= {"data": {"kind": "table", "path": "clinics", "label": "outcome", "ignore": ["secret"]}}


def write_clinic(name, rows=60):
    rng, path = np.random.default_rng(list(name.encode())), Path("clinics", f"{name}.csv").absolute()
    ages = rng.integers(20, 90, rows)
    lines = [
        f"{age},{['north', 'south'][n % 2]},{age * 1.5},{'ill' if age > 55 else 'well'}" for n, age in enumerate(ages)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["age,ward,secret,outcome", *lines]) + "\n")
    return path


def write_site(name, rows=60, **settings):
    """A site's file, which needs no approval unless told."""
    own = {"device": "cpu", "data": {"clinics": {"path": str(write_clinic(name, rows)), "columns": COLUMNS}}}
    own |= settings | {"policy": {"approve": False} | settings.get("policy", {})}
    own["limits"] = {"threads": 1} | settings.get("limits", {})
    (scratch := Path(f"{name}.new")).write_text(tomli_w.dumps(own))
    return scratch.replace(Path(f"{name}.toml").absolute())


class Federation:
    def __init__(self):
        # Before a hub can start one with its own imports.
        multiprocessing.forkserver.ensure_running()
        self.hub, self.address = Path("hub").absolute(), f"127.0.0.1:{free_port()}"
        self._pool, self._running = ThreadPoolExecutor(8), {}
        self.start("hub")

    def start(self, name):
        stop = threading.Event()
        if name == "hub":
            ports = {"address": self.address, "health": "0", "metrics": "0"}
            self._running[name] = stop, self._pool.submit(fedplat.hub, self.hub, stop=stop, **ports)
            until(lambda: status_of(self.hub) or self._running[name][1].done())
        else:
            self._running[name] = stop, self._pool.submit(fedplat.site, Path(f"{name}.toml").absolute(), stop=stop)

    def start_load(self, tokens):
        self._running["load"] = (stop := threading.Event()), self._pool.submit(fedplat.load_test, tokens, stop=stop)

    def stop(self, *names):
        for name in names:
            self._running[name][0].set()
        for name in names:
            self._running.pop(name)[1].result()

    def close(self):
        self.stop(*self._running)
        self._pool.shutdown()

    def add(self, name, rows=60, **settings):
        fedplat.enrol(fedplat.invite(self.hub, name)[name], file := write_site(name, rows, **settings))
        self.start(name)
        return file

    def submit(self, overrides=None, **options):
        return fedplat.submit(None if "evaluate" in options else TABLE, hub=self.hub, overrides=overrides, **options)

    def run(self, overrides=None, **options):
        return self.run_of(self.submit(overrides, wait=True, **options))

    def run_of(self, job):
        assert self.until_job(job, "finished", "failed")["state"] == "finished", self.job(job)
        return fedplat.load_run(self.hub / "runs" / str(job))

    def job(self, number):
        return next(job for job in fedplat.jobs(self.hub) if job["job"] == number)

    def until_job(self, number, *states, saying=""):
        def found():
            return (job := self.job(number))["state"] in states and saying in job["note"] and job

        return until(found, lambda: self.job(number))

    def log(self, name="hub", **facts):
        path = (self.hub if name == "hub" else Path(f"{name}-state")) / "audit.jsonl"
        with suppress(fedplat.InputError):
            return [entry for entry in read_audit(path) if facts.items() <= entry.items()]
        return []
