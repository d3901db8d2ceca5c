"""Stores what one release writes, and the programs of its manual, for later releases to open.

    PYTHONPATH=CHECKOUT python tests/released/make_archive.py CHECKOUT [more]

CHECKOUT is a checkout of that release. The archive is named by its version, and is never made again. With `more`,
it stores only MORE_RUNS, in the folder `more`.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tomli_w

import fedplat

STOP = 2
COMMON = {
    "rounds": 5,
    "clients_per_round": 4,
    "data": {"kind": "synthetic", "clients": 8, "max_samples": 120},
    "model": {"kind": "linear"},
    "fleet": {"preset": "lognormal"},
    "engine": {"device": "cpu", "threads": 1},
    "output": {"report": False, "checkpoint_every": 1},
}
TABLE = {"kind": "table", "label": "outcome"}
RUNS = {
    **{name: {"strategy": name} for name in ("fedavg", "amble", "amble-clustered", "fedplat", "fedbuff", "scaffold")},
    **{name: {"strategy": name} for name in ("oort", "compressed", "micro")},
    "planner": {"strategy": {"planner": "amble"}},
    "similar": {"strategy": {"preset": "cluster-similar", "clustering": {"warmup": 1}}, "evaluate": {"holdout": 0.2}},
    "pufferfish": {"strategy": "pufferfish", "model": {"kind": "mlp", "hidden": [16]}},
    "private": {"privacy": {"noise": 1.0}},
    "windows-1252": {"data": TABLE | {"path": "../tables/windows-1252.csv", "clients": 4}},
    "mixed-encodings": {"data": TABLE | {"path": "../tables/mixed"}, "clients_per_round": 2},
    "utf-16-text": {
        "data": {"kind": "text", "path": "../tables/notes.txt", "length": 8, "clients": 4},
        "model": {"kind": "lstm", "embedding": 2, "hidden": 2},
    },
}
#: Those that the first release's archive lacks.
MORE_RUNS = {
    "power-of-choice": {"strategy": "power-of-choice", "fleet": {"preset": "lognormal", "dropout": 0.2}},
    "fedbuff-oort-topk": {
        "strategy": {"preset": "fedbuff", "schedule": {"size": 2}, "selector": "oort", "codec": "topk"}
    },
}


def table(seed, rows=60):
    rng = np.random.default_rng(seed)
    ages, towns = rng.integers(20, 80, rows), rng.choice(["Århus", "Málaga"], rows)
    lines = (f"{age},{town},{'guéri' if age < 50 else 'malade'}\n" for age, town in zip(ages, towns, strict=True))
    return "age,town,outcome\n" + "".join(lines)


def write_tables():
    Path("tables/mixed").mkdir(parents=True)
    files = {"windows-1252.csv": "cp1252", "mixed/a.csv": "utf-8", "mixed/b.csv": "utf-16", "mixed/c.csv": "cp1252"}
    for seed, (name, encoding) in enumerate((files | {"site-0.csv": "utf-8", "site-1.csv": "utf-8"}).items()):
        Path("tables", name).write_text(table(seed), encoding=encoding)
    Path("tables/notes.txt").write_text(table(9, 20), encoding="utf-16")


def simulate(runs):
    """Each run as it was after round STOP, and as it ended."""
    Path("experiments").mkdir()
    for name, settings in runs.items():
        (file := Path("experiments", f"{name}.toml")).write_text(tomli_w.dumps(COMMON | settings))

        def keep(info, name=name):
            if info.round == STOP:
                shutil.copytree(f"finished/{name}", f"stopped/{name}")

        fedplat.simulate(file, out=f"finished/{name}", on_round=keep)


def deploy():
    """A server with keys, and two sites that keep residuals."""
    settings = {key: value for key, value in COMMON.items() if key not in ("fleet", "clients_per_round")}
    file = Path("experiments/deployed.toml")
    file.write_text(tomli_w.dumps(settings | {"data": TABLE | {"clients": 2}, "strategy": "sign"}))
    fedplat.make_keys("keys", server="127.0.0.1:39470", clients=3)
    fedplat.revoke("keys", 2)
    command = [sys.executable, "-m", "fedplat", "client", file, "--bundle"]
    sites = [
        subprocess.Popen(
            [*command, f"keys/bundles/client-{n}.toml", "--data", f"tables/site-{n}.csv", "--state", f"live/{n}"]
        )
        for n in range(2)
    ]

    def keep(info):
        if info.round == STOP:
            shutil.copytree("finished/deployed", "stopped/deployed", ignore=shutil.ignore_patterns("*status*"))
            shutil.copytree("live", "state")

    fedplat.serve(file, keys="keys", listen="127.0.0.1:39470", out="finished/deployed", on_round=keep)
    assert [site.wait() for site in sites] == [0, 0]
    shutil.rmtree("live")


def bench():
    """A finished suite, of which one run is then put back to round STOP."""
    suite = {"base": "fedavg.toml", "seeds": [0, 1], "variants": ["fedavg", "overselect", "amble"]}
    Path("experiments/suite.toml").write_text(tomli_w.dumps(suite))
    comparison = fedplat.bench("experiments/suite.toml", out="finished/suite", jobs=0)
    for drawn in [*Path("finished/suite/figures").iterdir(), Path("finished/suite/report.html")]:
        drawn.unlink()
    shutil.copytree("finished/suite", "stopped/suite")
    first = Path("stopped/suite/runs", Path(comparison.runs[0]["folder"]).name)
    shutil.rmtree(first)
    shutil.copytree("stopped/fedavg", first)


def copy_manual(checkout):
    shutil.copytree(checkout / "examples", "manual/examples")
    block = r"(?s)```(python|toml|sh|console)\b[^\n]*\n(.*?)```"
    for page in [checkout / "README.md", *checkout.glob("docs/**/*.md"), *checkout.glob("[cs]*/README.md")]:
        name = page.parent.name if page.stem == "README" and page.parent != checkout else page.stem
        for number, (language, code) in enumerate(re.findall(block, page.read_text())):
            Path("manual", f"{name}-{number}.{language.replace('python', 'py')}").write_text(code)


def anonymous(member):
    member.uname, member.gname, member.mtime = "", "", 0
    return None if member.name.endswith(".lock") else member


if __name__ == "__main__":
    checkout, archive = Path(sys.argv[1]).resolve(), Path(__file__).resolve().with_name(f"{fedplat.__version__}.tar.xz")
    assert Path(fedplat.__file__).is_relative_to(checkout)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if sys.argv[2:] == ["more"]:
            simulate(MORE_RUNS)
            archive = archive.parent / "more" / archive.name
        else:
            write_tables()
            simulate(RUNS)
            deploy()
            bench()
            copy_manual(checkout)
        with tarfile.open(archive, "x:xz") as stored:
            for entry in sorted(Path().iterdir()):
                stored.add(entry, filter=anonymous)
