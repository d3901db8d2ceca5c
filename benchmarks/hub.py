"""Measures a hub and its sites as real processes on this machine, over loopback and with TLS.

python benchmarks/hub.py jobs
python benchmarks/hub.py nodes --sites 1000
python benchmarks/hub.py large --sites 4          # needs 20 GB of memory, and 15 GB on the disk
python benchmarks/hub.py large --sites 8 --stand-ins
"""

from __future__ import annotations

import argparse
import datetime
import itertools
import math
import statistics
import tempfile
import threading
import time
from pathlib import Path

from hub_processes import QUIET, Federation, entries, federation, until

import fedplat

_SITES_A_PROCESS = 1000


def _at_s(entry: dict) -> float:
    return datetime.datetime.fromisoformat(entry["time"]).timestamp()


def jobs(own: Federation, options: argparse.Namespace) -> None:
    """Twenty jobs in a row, with several recipes."""
    own.add_sites(names := [f"site-{number}" for number in range(options.sites or 4)])
    pids, usage, recipes = (
        {name: process.pid for name, process in own.processes.items()},
        [],
        ("fedavg", "compressed", "scaffold", "amble"),
    )
    for job, recipe in zip(range(20), itertools.cycle(recipes)):
        run = own.run({"rounds": 5, "seed": job, "strategy": recipe})
        assert run.summary["aggregated"] > 0
        until(lambda: not any(fedplat.status(own.site_file(name))["jobs"] for name in names))
        usage.append({name: _usage(own, name) for name in ("hub", *names)})
    is_alive = all(process.poll() is None and process.pid == pids[name] for name, process in own.processes.items())
    print(f"no process was restarted: {is_alive}")
    for title, members in (("the hub", ["hub"]), ("the largest site", names)):
        for job in (2, 10, 20):
            memory, threads, files = map(max, zip(*(usage[job - 1][name] for name in members), strict=True))
            print(f"{title} after job {job}: {memory / 1e6:.0f} MB, {threads} threads, {files} open files")
    log = entries(own.hub / "audit.jsonl")
    submitted = {entry["job"]: _at_s(entry) for entry in log if entry["event"] == "submitted"}
    first = {entry["job"]: _at_s(entry) for entry in reversed(log) if entry.get("kind") == "task"}
    waits = [first[job] - at_s for job, at_s in submitted.items()]
    print(
        f"from a job's submission to its first task: {waits[0]:.1f} s for the first job, as the sites are starting, "
        f"then a median of {statistics.median(waits[1:]):.1f} s and at most {max(waits[1:]):.1f} s"
    )


def _usage(own: Federation, name: str) -> tuple[int, int, int]:
    family = own.family(name)
    return tuple(map(sum, zip(*((p.memory_info().rss, p.num_threads(), p.num_fds()) for p in family), strict=True)))


def nodes(own: Federation, options: argparse.Namespace) -> None:
    """The load generator's sites really train, so the model can be held against the simulator's."""
    sites = options.sites or 1000
    tokens, began_s = list(fedplat.invite(own.hub, [f"load-{n}" for n in range(sites)]).values()), time.monotonic()
    experiment = {"rounds": 20, "clients_per_round": 100, "model": "linear", "train": {"batch_size": 30}}
    experiment |= {"data": {"kind": "synthetic", "clients": sites, "max_samples": 60}}
    with own.peaks(["hub"]) as peaks:
        for first in range(0, sites, _SITES_A_PROCESS):
            (file := own.folder / f"tokens-{first}").write_text("\n".join(tokens[first : first + _SITES_A_PROCESS]))
            own.start(f"load-{first}", "load-test", file)
        until(lambda: time.sleep(1) or own.connected() == sites, 1800)
        print(f"{sites:,} sites enrolled and connected in {time.monotonic() - began_s:.0f} s")
        run = own.run(experiment)
    alone = fedplat.simulate(QUIET | experiment, overrides={"engine.kind": "sequential"}, out=own.folder / "alone")
    real_s, simulated_s = ([b["wall_s"] - a["wall_s"] for a, b in itertools.pairwise(r.rounds)] for r in (run, alone))
    real, training = statistics.median(real_s), statistics.median(simulated_s)
    gap = max(float((tensor - alone.state_dict()[name]).abs().max()) for name, tensor in run.state_dict().items())
    print(
        f"{run.summary['aggregated']:,} of {run.summary['selected']:,} updates were used; weights differ by {gap:.2g}"
    )
    print(f"a round takes {real:.2f} s (at most {max(real_s):.2f} s), and {training:.2f} s with no protocol")
    print(f"the protocol adds {real - training:.2f} s, at both ends; the hub's peak is {peaks['hub'] / 1e6:,.0f} MB")


def large(own: Federation, options: argparse.Namespace) -> None:
    names, hidden = [f"site-{number}" for number in range(options.sites or 4)], [4096] * options.layers
    experiment = {"rounds": 2, "model": {"kind": "mlp", "hidden": hidden}, "train": {"epochs": 0.01, "lr": 0.001}}
    experiment |= {"data": {"kind": "digits", "clients": len(names)}, "deploy": {"silence_s": 120}}
    if options.stand_ins:
        _stand_ins(own, names, experiment)
    else:
        own.add_sites(names)
    with own.peaks(["hub", *names * (not options.stand_ins)]) as peaks:
        run = own.run(experiment)
    size, hub = 4 * run.setup["parameters"], peaks.pop("hub")
    print(f"a model of {size / 1e9:.2f} GB; {run.summary['aggregated']} of {run.summary['selected']} updates were used")
    print(f"the hub's peak is {hub / size:.2f} times the model, with {len(names)} sites")
    if peaks:
        print(f"a site's peak is at most {max(peaks.values()) / size:.2f} times the model")


def _stand_ins(own: Federation, names: list[str], experiment: dict) -> None:
    """Sites that fetch the model and upload one stored update, where the memory would not hold so many real ones."""
    import torch

    from fedplat.compression import dense
    from fedplat.config.load import Layer, resolve
    from fedplat.core.weights import Weights
    from fedplat.deployment.certificates import new_key
    from fedplat.deployment.invitations import Token
    from fedplat.deployment.offers import Decision, Decisions, Offers
    from fedplat.deployment.signature import partition_hash, signature_of
    from fedplat.flower.node.enrolment import enrol
    from fedplat.flower.node.loop import run_node
    from fedplat.flower.node.responder import Responder
    from fedplat.flower.protocol import messages
    from fedplat.flower.protocol.content import Content, pack, unpack
    from fedplat.flower.protocol.payload import Payload
    from fedplat.runner.prepare import prepare

    local = prepare(resolve([Layer.of(QUIET | experiment)])).local
    signature, data = signature_of(local), local.data
    update = Payload(dense.encode(Weights(1e-6 * torch.randn(local.layout.size), {}), own.folder))
    del local

    class StandIn(Responder):
        def news(self):
            return "none"

        def answer(self, message, began_s, withdrawn):
            known = {"client": self.client, "samples": int(data.sizes[self.client]), "max_batch": 10**9}
            if message.kind == messages.OFFERS:
                count = len(unpack(message.content, Offers)[0].clients)
                return pack(Decisions(decisions=[Decision(verdict="accepted")] * count, audit="0" * 64))
            if message.kind == messages.HELLO:
                more = {"device": "cpu", "partition": partition_hash(data, self.client), "long_lived": True}
                return pack(messages.Introduction(**known, **more, signature=signature))
            if message.kind != messages.TRAIN:
                return Content()
            task = unpack(message.content, messages.TrainRequest)[0].model_dump(
                include={"round", "version", "batch_size", "steps"}
            )
            blank = dict.fromkeys(("residual_norm", "select_s", "label_counts")) | {"loss": 2.3}
            times = dict.fromkeys(("download_s", "probe_s", "compute_s"), 0.0)
            return pack(messages.Result(**known, **task, **blank, **times), update)

    for token in fedplat.invite(own.hub, names).values():
        credentials = enrol(Token.parse(token), new_key())
        site = StandIn(credentials.client, own.folder)
        threading.Thread(target=run_node, args=(site, credentials, math.inf), daemon=True).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["jobs", "nodes", "large"])
    parser.add_argument("--sites", type=int)
    parser.add_argument("--layers", type=int, default=16, help="of 4,096 units, in the large model")
    parser.add_argument("--stand-ins", action="store_true", help="the large model's sites do not train")
    parser.add_argument("--out", type=Path, help="keep the folders and logs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, federation(options.out or Path(scratch)) as own:
        own.start_hub()
        globals()[options.case](own, options)


if __name__ == "__main__":
    main()
