"""Runs a job with the hub and each site in a network namespace of its own, over a slow link that is cut and restored.

    python benchmarks/hub_link.py      # as root, with iproute2

The link of one site is cut in a download and in an upload, and then for longer than the hub waits for a silent site.
"""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hub_processes import QUIET, entries, federation, until

import fedplat

SITES, HUB_HOST, MBIT = ["a", "b", "c"], "10.77.0.1", 8
#: 4.5 MB, which takes 4.5 s each way.
EXPERIMENT = QUIET | {"rounds": 4, "model": {"kind": "mlp", "hidden": [1024, 1024]}, "train": {"epochs": 0.2}}
EXPERIMENT |= {"data": {"clients": 3}, "deploy": {"min_clients": 3}}
#: By round: how long after its tasks the link is cut, and for how long.
CUTS_S = {1: (2.0, 8.0), 2: (7.0, 8.0), 3: (2.0, 30.0)}


def ip(name: str, command: str) -> str:
    return subprocess.run(
        ["ip", "netns", "exec", f"fedplat-{name}", *command.split()], check=True, text=True, capture_output=True
    ).stdout


@contextmanager
def namespaces() -> Iterator[None]:
    """Each site has a cable to the hub. Nothing leads out of them."""
    try:
        for name in ("hub", *SITES):
            subprocess.run(["ip", "netns", "add", f"fedplat-{name}"], check=True)
            ip(name, "ip link set lo up")
        for number, name in enumerate(SITES):
            ip("hub", f"ip link add to-{name} type veth peer name cable netns fedplat-{name}")
            for place, device, address in (("hub", f"to-{name}", 1), (name, "cable", 2)):
                ip(place, f"ip address add 10.77.{number}.{address}/24 dev {device}")
                ip(place, f"ip link set {device} up")
                ip(place, f"tc qdisc add dev {device} root tbf rate {MBIT}mbit burst 32kb latency 200ms")
            ip(name, f"ip route add default via 10.77.{number}.1")
        yield
    finally:
        for name in ("hub", *SITES):
            subprocess.run(["ip", "netns", "delete", f"fedplat-{name}"], check=False)


def moved_mb(name: str) -> float:
    return sum(int(ip(name, f"cat /sys/class/net/cable/statistics/{way}_bytes")) for way in ("rx", "tx")) / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, namespaces(), federation(Path(scratch), HUB_HOST) as own:
        own.wrappers = {name: ["ip", "netns", "exec", f"fedplat-{name}"] for name in ("hub", *SITES)}
        own.start_hub()
        own.add_sites(SITES)
        job, log = fedplat.submit(EXPERIMENT, hub=own.hub), own.hub / "audit.jsonl"
        for round, (after_s, cut_s) in CUTS_S.items():
            until(lambda: sum(entry.get("kind") == "task" for entry in entries(log)) >= len(SITES) * round)  # noqa: B023
            time.sleep(after_s)
            ip("hub", "ip link set to-b down")
            time.sleep(cut_s)
            if round == max(CUTS_S):
                print(f"in a cut of 30 s, the job is {fedplat.jobs(own.hub)[0]['note']}")
            ip("hub", "ip link set to-b up")
            if round == max(CUTS_S) - 1:
                until(lambda: sum(entry.get("kind") == "update" for entry in entries(log)) >= len(SITES) * round)  # noqa: B023
                cut, whole = moved_mb("b"), moved_mb("c")
                print(f"after two cuts of 8 s, the cut link has moved {cut:.1f} MB, and another {whole:.1f} MB")
        until(lambda: fedplat.jobs(own.hub)[0]["state"] not in ("queued", "running"))
        run = fedplat.load_run(own.hub / "runs" / str(job))
        resumes = sum(entry["event"] == "resumed" for entry in entries(log))
        print(
            f"the job is {run.summary['status']}, with {run.summary['aggregated']} of 12 updates and {resumes} resume"
        )
        for engine in ("sequential", "batched"):
            alone = fedplat.simulate(
                EXPERIMENT, overrides={"engine.kind": engine}, out=Path(scratch, engine)
            ).state_dict()
            gap = max(float((tensor - alone[name]).abs().max()) for name, tensor in run.state_dict().items())
            print(f"it differs from the simulator's model, on the {engine} engine, by {gap:.2g}")


if __name__ == "__main__":
    main()
