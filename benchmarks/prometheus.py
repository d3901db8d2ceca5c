"""Checks the metrics of a hub, a site and a server with a real Prometheus, over loopback.

    python benchmarks/prometheus.py --programs FOLDER

FOLDER holds `prometheus` and `promtool`. Prometheus scrapes each process while it trains. Its answers must then agree
with the run folders and the audit logs. The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import tomli_w

import fedplat

ROUNDS, PATIENCE_S = 200, 120
EXPERIMENT = {
    "rounds": ROUNDS,
    "model": "linear",
    "data": {"kind": "digits", "clients": 1},
    "engine": {"device": "cpu", "threads": 1},
    "output": {"report": False},
}
FEDPLAT = (sys.executable, "-m", "fedplat")
#: From the first port. A hub and a server take the port after their own for health checks.
PORTS = {"hub": 0, "hub-metrics": 2, "site-metrics": 3, "server": 4, "server-metrics": 6, "prometheus": 7}


class Trial:
    def __init__(self, folder: Path, programs: dict[str, str], first_port: int, stack: ExitStack) -> None:
        self.folder, self.programs, self.stack, self.failures = folder, programs, stack, 0
        self.at = {name: f"127.0.0.1:{first_port + step}" for name, step in PORTS.items()}
        self.web = stack.enter_context(httpx.Client(trust_env=False))
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: str) -> None:
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes[name] = self.stack.enter_context(process)
        self.stack.callback(process.terminate)

    def until(self, what: str, condition: Callable[[], Any]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(httpx.HTTPError, fedplat.FedplatError):
                if condition():
                    return
            for name in (name for name, process in self.processes.items() if process.poll()):
                sys.exit(f"{name} has failed:\n{(self.folder / f'{name}.log').read_text()}")
            time.sleep(0.1)
        sys.exit(f"Waited {PATIENCE_S} s for {what}.")

    def query(self, expression: str) -> float | None:
        answer = self.web.get(f"http://{self.at['prometheus']}/api/v1/query", params={"query": expression})
        found = answer.raise_for_status().json()["data"]["result"]
        return float(found[0]["value"][1]) if found else None

    def wait_for(self, expression: str) -> None:
        self.until(expression, lambda: self.query(expression) is not None)
        print(f"ok    {expression}")

    def report(self, is_right: bool, text: str) -> None:
        self.failures += not is_right
        print(f"{'ok' if is_right else 'FAIL':<5} {text}")

    def expect(self, expression: str, wanted: float) -> None:
        found = self.query(expression)
        self.report(found == wanted, f"{expression} is {found}" + f", not {wanted}" * (found != wanted))

    def lint(self, role: str) -> None:
        page = self.web.get(f"http://{self.at[f'{role}-metrics']}/metrics").raise_for_status().text
        done = subprocess.run(
            [self.programs["promtool"], "check", "metrics"], input=page, capture_output=True, text=True
        )
        count = page.count("# TYPE fedplat_")
        self.report(done.returncode == 0, f"promtool on the {role}'s {count} metrics {done.stderr}".strip())


def start_prometheus(trial: Trial) -> None:
    scraped = [
        {"job_name": role, "static_configs": [{"targets": [trial.at[f"{role}-metrics"]]}]}
        for role in ("hub", "site", "server")
    ]
    # JSON is YAML too.
    settings = {"global": {"scrape_interval": "250ms"}, "scrape_configs": scraped}
    (trial.folder / "prometheus.yml").write_text(json.dumps(settings))
    trial.start("prometheus", trial.programs["prometheus"], f"--web.listen-address={trial.at['prometheus']}")


def hub_and_site(trial: Trial) -> None:
    hub, site = trial.folder / "hub", trial.folder / "site.toml"
    trial.start("hub", *FEDPLAT, "hub", "hub", "--address", trial.at["hub"])
    trial.until("the hub", lambda: fedplat.status(hub))
    fedplat.enrol(fedplat.invite(hub, "a")["a"], site, data={"digits": None}, auto_approve=True)
    site.write_text(f"metrics = {trial.at['site-metrics'].partition(':')[2]}\n{site.read_text()}")
    trial.start("site", *FEDPLAT, "site", "site.toml")
    trial.wait_for('fedplat_sites{state="idle"} == 1')
    trial.wait_for("fedplat_connected == 1")
    # A counter that first appears at 1 hides that event from increase().
    trial.expect('fedplat_jobs_ended_total{state="failed"}', 0)
    trial.expect('count(fedplat_messages_total{kind="update"} == 0)', 2)

    job = fedplat.submit(EXPERIMENT, hub=hub, data="digits")
    trial.wait_for(f'0 < fedplat_job_round{{number="{job}"}} < fedplat_job_rounds')
    trial.lint("hub")
    trial.wait_for('fedplat_jobs_ended_total{state="finished"} == 1')
    trial.wait_for('sum(fedplat_jobs{job="site"}) == 0')
    trial.wait_for("0.8 < max_over_time(fedplat_job_accuracy[5m]) <= 1")
    trial.expect('max_over_time(fedplat_jobs{job="site", state="running"}[5m])', 1)
    trial.expect('max_over_time(fedplat_sites{state="working"}[5m])', 1)
    trial.expect("count(fedplat_job_round) or vector(0)", 0)
    for role, folder, direction in (("hub", hub, "received"), ("site", trial.folder / "site-state", "sent")):
        entries = map(json.loads, (folder / "audit.jsonl").read_text().splitlines())
        size = sum(entry["bytes"] for entry in entries if entry.get("kind") == "update")
        labels = f'{{job="{role}", direction="{direction}", kind="update"}}'
        trial.expect(f"fedplat_messages_total{labels}", len(list(fedplat.load_run(hub / "runs" / str(job)).tasks())))
        trial.expect(f"fedplat_message_bytes_total{labels}", size)

    site.write_text(site.read_text().replace("# privacy = ", "privacy = "))
    trial.wait_for("fedplat_privacy_epsilon < fedplat_privacy_budget")
    trial.lint("site")
    trial.processes.pop("site").terminate()
    trial.wait_for('up{job="site"} == 0')
    trial.wait_for('fedplat_sites{state="away"} == 1')


def server(trial: Trial) -> None:
    (trial.folder / "experiment.toml").write_text(tomli_w.dumps(EXPERIMENT | {"rounds": 100_000}))
    options = "--listen", trial.at["server"], "--metrics", trial.at["server-metrics"]
    trial.start("server", *FEDPLAT, "server", "experiment.toml", *options)
    trial.wait_for("fedplat_round == 0")
    trial.start("client", *FEDPLAT, "client", "experiment.toml", "--server", trial.at["server"], "--number", "0")
    trial.wait_for("0 < fedplat_round < fedplat_rounds")
    trial.wait_for("0.8 < fedplat_accuracy <= 1")
    trial.expect('sum(fedplat_clients{state!="gone"})', 1)
    trial.expect('count(fedplat_build_info{job=~"hub|server"})', 2)
    trial.lint("server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", metavar="FOLDER", help="where prometheus and promtool are; by default on PATH")
    parser.add_argument("--port", type=int, default=19400, help="the first of the 8 ports that it uses")
    options, programs = parser.parse_args(), {}
    for name in ("prometheus", "promtool"):
        if (found := shutil.which(name, path=options.programs)) is None:
            parser.error(f"there is no program {name} in {options.programs or 'PATH'}")
        programs[name] = str(Path(found).absolute())
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        trial = Trial(Path(folder), programs, options.port, stack)
        start_prometheus(trial)
        hub_and_site(trial)
        server(trial)
    sys.exit(1 if trial.failures else 0)


if __name__ == "__main__":
    main()
