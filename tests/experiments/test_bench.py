import csv
import statistics
from pathlib import Path

import pytest

import fedplat
from fedplat.experiments.suite import plan
from fedplat.reports import page

BASE = {
    "rounds": 10,
    "data": {"clients": 12},
    "model": "linear",
    "fleet": "lognormal",
    "evaluate": {"target_accuracy": 0.7, "stop_at_target": True},
}
VARIANTS = [{"name": "fedavg"}, {"name": "amble", "set": {"strategy.preset": "amble"}}]


@pytest.fixture(autouse=True)
def _no_page(monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda *arguments: None)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_each_variant_is_shown_at_its_best_value(simulate):
    suite = {"base": BASE, "seeds": [3, 4], "tune": {"train": {"lr": [1e-6, 0.5, 1e9]}}, "variants": VARIANTS}
    result = fedplat.bench(suite, out="out")
    fedavg, amble = result.rows
    assert (fedavg["tuned"], amble["tuned"], amble["reached"]) == ("train.lr=0.5", "train.lr=0.5", 2)
    alone = [simulate(BASE | {"seed": seed, "train.lr": 0.5, "strategy": "amble"}).summary for seed in (3, 4)]
    assert amble["time_to_target_s"] == statistics.fmean(summary["time_to_target_s"] for summary in alone)
    assert (fedavg["speedup"], amble["speedup"]) == (1, fedavg["time_to_target_s"] / amble["time_to_target_s"])
    runs = rows_of(result.path / "runs.csv")
    assert [row["status"] for row in runs] == (["finished"] * 2 + ["target"] * 2 + ["diverged"] * 2) * 2
    assert fedplat.load_run(result.path / runs[2]["folder"]).experiment["train"]["lr"] == 0.5


def test_a_miss_is_never_averaged_away(simulate):
    best = [simulate(BASE | {"seed": seed, "rounds": 2}).summary["best_accuracy"] for seed in (0, 1)]
    overrides = {"rounds": 2, "evaluate.target_accuracy": statistics.fmean(best)}
    (row,) = fedplat.bench({"base": BASE, "seeds": [0, 1], "variants": VARIANTS[:1]}, overrides=overrides).rows
    assert (row["reached"], row["time_to_target_s"], row["speedup"]) == (1, None, None)


def test_a_suite_is_not_overwritten_and_resumes():
    suite = {"base": BASE, "variants": VARIANTS[:1]}
    first = fedplat.bench(suite, out="out")
    lines = Path("out/fedavg/seed-0/rounds.jsonl").read_text()
    with pytest.raises(fedplat.InputError, match="--resume"):
        fedplat.bench(suite, out="out")
    again = fedplat.bench(suite | {"variants": VARIANTS}, out="out", resume=True)
    assert (again.rows[0], len(again.rows)) == (first.rows[0], 2)
    assert Path("out/fedavg/seed-0/rounds.jsonl").read_text() == lines


def test_names_stay_text_and_inside_the_folder(tmp_path):
    names = ["../../escape", "=1+1", "A", "a", "table.csv"]
    result = fedplat.bench(
        {"base": BASE | {"rounds": 1}, "variants": [{"name": name} for name in names]}, out="deep/out"
    )
    assert [row["variant"] for row in rows_of(result.path / "table.csv")] == [
        "../../escape",
        "'=1+1",
        "A",
        "a",
        "table.csv",
    ]
    folders = [path.parent.parent for path in tmp_path.rglob("summary.json")]
    assert {folder.parent for folder in folders} == {tmp_path / "deep" / "out"}
    assert len({folder.name.lower() for folder in folders}) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variants": []}, "variants: found"),
        ({"variants": [{}]}, r"variants\[0\]\.name: it is missing"),
        ({"variants": VARIANTS * 2}, "used twice"),
        ({"variants": [*VARIANTS, {"name": "x", "set": {"train.lrr": 1}}]}, "Did you mean 'lr'"),
        ({"variants": [*VARIANTS, {"name": "x", "set": {"model": "lenet"}}]}, "lenet needs images"),
        ({"variants": [{"name": "x", "set": {"train.lr": 1}}], "tune": {"train.lr": [2]}}, "both set and tuned"),
        ({"tune": {"train.lr": []}}, r"tune\.train\.lr"),
        ({"tune": {"train.lr": [0.1, -1]}}, "found -1"),
        ({"tune": {"train.lr": [0.1, 0.1]}}, "listed twice"),
        ({"tune": {"train.lr": [1] * 200, "rounds": [1] * 200}}, "80,000 runs"),
        ({"seeds": [1, 1]}, "each seed"),
        ({"baseline": "fedav"}, "Did you mean 'fedavg'"),
        ({"base": "missing.toml"}, "cannot read missing.toml"),
        ({"base": {}, "best_by": "time_to_target_s"}, "needs a target"),
    ],
)
def test_a_bad_suite_is_refused_before_any_run(change, message):
    with pytest.raises(fedplat.InputError, match=message):
        fedplat.bench({"base": BASE, "variants": VARIANTS} | change, out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("benchmarks/suites/*.toml")), ids=lambda p: p.stem
)
def test_the_shipped_suites_are_valid(path):
    suite, runs = plan(path, [])
    assert {run.variant for run in runs} == {variant.name for variant in suite.variants}


def test_an_override_that_a_variant_would_hide_is_refused():
    with pytest.raises(fedplat.InputError, match="the suite varies this key"):
        fedplat.bench({"base": BASE, "variants": VARIANTS}, overrides={"strategy": "fedprox"})


def test_times_to_different_targets_are_not_compared():
    variants = [{"name": str(target), "set": {"evaluate.target_accuracy": target}} for target in (0.3, 0.05)]
    assert [row["speedup"] for row in fedplat.bench({"base": BASE, "variants": variants}).rows] == [1, None]
