"""Small runs of every recipe, and of the settings that take other paths, with what each gave when it was recorded.

After a change that is meant to alter results, record them again with `python -m tests.end_to_end.recorded`.
"""

import json
import tempfile
import zlib
from pathlib import Path

import torch

import fedplat

ROOT = Path(__file__).parents[2]
RECORDS = Path(__file__).with_suffix(".jsonl")

BASE = {
    "rounds": 6,
    "clients_per_round": 6,
    "data": {"clients": 16, "partition": "dirichlet"},
    "model": {"kind": "mlp", "hidden": [24]},
    "fleet": {"preset": "lognormal", "dropout": 0.08, "jitter": 0.1, "detect_s": 0.05, "down_mbps": 2, "up_mbps": 1},
    "engine": {"device": "cpu", "threads": 1, "kernels": "portable"},
    "output": {"report": False},
}
_SIMILAR = {"labels.groups": 2, "evaluate.holdout": 0.2, "strategy.clustering": {"kind": "similar", "warmup": 1}}
_DRIFT = [{"round": 4, "clients": [0, 1, 2, 3, 4, 5]}]
_TOPK = {"kind": "topk", "density": 0.05}
_SMALL = [{"name": "large"}, {"name": "small", "memory_mb": 0.02}]
_DEADLINE = {"kind": "deadline", "deadline_s": 0.5}

CASES = {path.stem: {"strategy": path.stem} for path in sorted(ROOT.glob("strategies/*.toml"))} | {
    "fedbn": {"strategy": "fedbn", "model": {"kind": "tests.helpers:normed_mlp"}},
    "heterofl": {"strategy": "heterofl", "fleet.devices": _SMALL},
    "fedrolex": {"strategy": "fedrolex", "fleet.devices": _SMALL, "strategy.codec": _TOPK},
    "momentum": {"train.momentum": 0.5, "strategy": "scaffold", "strategy.codec": _TOPK},
    "deadline": {"strategy.schedule": _DEADLINE, "strategy.codec": _TOPK},
    "deadline-deft": {"strategy": "deft", "strategy.schedule": _DEADLINE},
    "online-by-day": {"strategy.codec": _TOPK, "fleet.availability": {"hours": 10, "day_s": 6}},
    "fedbuff-topk": {"strategy": "fedbuff", "strategy.schedule.size": 3, "strategy.codec": _TOPK, "rounds": 10},
    "fedbuff-scaffold": {"strategy": "fedbuff", "strategy.schedule.size": 3, "strategy.objective": "scaffold"},
    "fedbuff-oort": {"strategy": "fedbuff", "strategy.selector": "oort", "strategy.downlink": _TOPK},
    "fedbuff-pufferfish": {"strategy": "fedbuff", "strategy.schedule.size": 3, "strategy.transform": "pufferfish"},
    "pufferfish-fedplat": {"strategy": "fedplat", "strategy.transform": {"kind": "pufferfish", "warmup": 2}},
    "edges": {"strategy.clustering": "edges", "fleet.root_mbps": 4, "fleet.edge_latency_ms": 20},
    "edges-overselect": {"strategy": "overselect", "strategy.clustering": "edges", "evaluate.holdout": 0.2},
    "edges-micro": {"strategy.codec": "micro", "strategy.clustering": "edges", "strategy.optimizer": "yogi"},
    "edge-measured": {
        "strategy": "edge-measured",
        "fleet.edges": [{"mbps": 4, "failures": [{"round": 4}]}, {"mbps": 1}],
    },
    "in-sequence": {"strategy": "amble-clustered", "strategy.clustering.in_sequence": True},
    "balanced-drift": {"strategy": "cluster-balanced", "labels.drift": [_DRIFT[0] | {"change": "mix"}]},
    "similar": _SIMILAR | {"strategy.clustering.clusters": 2, "strategy.optimizer": "adam"},
    "similar-drift": _SIMILAR
    | {"strategy.clustering.clusters": 2, "strategy.codec": _TOPK, "labels.drift": _DRIFT, "train.epochs": 3}
    | {"clients_per_round": 12, "strategy.clustering.drift_factor": 1.01, "train.lr": 0.2},
    "similar-overselect": _SIMILAR | {"strategy.schedule.extra": 0.5, "strategy.clustering.census": 10},
    "sign-flip": {"attack.kind": "sign-flip", "strategy.aggregator": "multi-krum"},
    "noise-topk": {"attack.kind": "noise", "strategy.codec": _TOPK, "strategy.aggregator": "median"},
    "scaled-scaffold": {"attack": {"kind": "scaled", "scale": 2}, "strategy": "scaffold"},
    "backdoor": {"attack.kind": "backdoor"},
    "pooled": {"baseline": "pooled", "evaluate.holdout": 0.2},
    "local": {"baseline": "local"},
    "dry-fedplat": {"strategy": "fedplat", "dry_run": True},
    "dry-clusters": {"strategy": "amble-clustered", "dry_run": True},
    "dry-pufferfish": {"strategy": "pufferfish", "dry_run": True},
}


def run(name, out, **arguments):
    overrides = dict(CASES[name])
    return fedplat.simulate(BASE, dry_run=overrides.pop("dry_run", False), overrides=overrides, out=out, **arguments)


def record_of(finished):
    """The cohorts, the clock, the bytes, and three projections of the weights."""
    tasks = [(task["round"], task["client"], task["outcome"]) for task in finished.tasks()]
    record = {"cohorts": zlib.crc32(repr(tasks).encode())}
    record |= {key: finished.summary[key] for key in ("clock_s", "up_bytes", "down_bytes")}
    if finished.summary["mode"] != "dry-run":
        state = finished.state_dict(client=tasks[0][1] if finished.setup["personal"] else None)
        weights = torch.cat([tensor.flatten() for _, tensor in sorted(state.items())]).double()
        places = torch.arange(len(weights))
        record["weights"] = [round(float(weights @ (places * turn).double().cos()), 5) for turn in (1, 2, 3)]
    return record


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = [json.dumps({"name": name} | record_of(run(name, Path(folder, name)))) for name in CASES]
    RECORDS.write_text("\n".join(lines) + "\n")
