import csv
import json
import math
import statistics
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedplat
from fedplat import parts
from fedplat.config.presets import SUITES
from fedplat.suites.plan import plan
from fedplat.suites.run import _preparation_key

BASE = {
    "rounds": 8,
    "data": {"clients": 12},
    "model": "linear",
    "fleet": "lognormal",
    "engine": {"kind": "sequential"},
    "evaluate": {"target_accuracy": 0.7, "stop_at_target": True},
}
SHORT = BASE | {"rounds": 1, "clients_per_round": 2}
VARIANTS = [{"name": "fedavg"}, {"name": "amble", "set": {"strategy.preset": "amble"}}]


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr("fedplat.reports.style.saved", lambda draw, *kinds: dict.fromkeys(kinds, b"<svg/>"))


def bench(suite, **options):
    return fedplat.bench(suite, **{"out": "out", "jobs": 0} | options)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def stamps():
    return {path.parent.name: path.stat().st_mtime_ns for path in Path("out").glob("runs/*/summary.json")}


def test_values_are_tuned_on_one_seed_and_reported_on_others(simulate):
    result = bench({"base": BASE, "seeds": [3, 4], "tune": {"train": {"lr": [1e-6, 0.5, 1e9]}}, "variants": VARIANTS})
    fedavg, amble = result.rows
    assert (fedavg["tuned"], amble["tuned"], amble["reached"]) == ("train.lr=0.5", "train.lr=0.5", 2)
    alone = [simulate(BASE | {"seed": seed, "train.lr": 0.5, "strategy": "amble"}).summary for seed in (3, 4)]
    assert amble["time_to_target_s"] == statistics.fmean(summary["time_to_target_s"] for summary in alone)
    tuning, reported = result.frame("tuning"), result.frame()
    assert (list(tuning.status), set(tuning.seed)) == (["finished", "target", "diverged"] * 2, {1000})
    times = reported.pivot(index="seed", columns="variant", values="time_to_target_s")
    assert amble["speedup"] == pytest.approx((times.fedavg / times.amble).prod() ** 0.5)
    assert amble["time_to_target_s_diff"] == pytest.approx((times.amble - times.fedavg).mean())
    assert len(result.frame("rounds")) == reported.rounds.sum()
    assert fedplat.load_suite("out").rows == result.rows


def test_a_cell_shares_its_data_fleet_and_first_weights():
    axes = {"data": {"partition": ["iid", {"kind": "dirichlet", "alpha": 0.1}]}}
    axes["speeds"] = {"equal": {"fleet.speed_spread": 0}, "unequal": {}}
    frozen = SHORT | {"train.lr": 1e-30}
    result = bench({"base": frozen, "axes": axes, "variants": ["fedavg", "fedprox"]})
    runs = [fedplat.load_run(result.path / run["folder"]) for run in result.runs]
    for one, other in zip(runs[::2], runs[1::2], strict=True):
        assert (one.setup["data_hash"], one.summary["clock_s"]) == (other.setup["data_hash"], other.summary["clock_s"])
        assert (one.path / "model.safetensors").read_bytes() == (other.path / "model.safetensors").read_bytes()
    cells = [(r["data.partition"], r["speeds"], r["label_distance"] > 0.4, r["speed_spread"] > 1) for r in result.rows]
    assert cells[::2] == [
        ("iid", "equal", False, False),
        ("iid", "unequal", False, True),
        ("dirichlet alpha=0.1", "equal", True, False),
        ("dirichlet alpha=0.1", "unequal", True, True),
    ]


def test_a_miss_is_never_averaged_away(simulate):
    best = [simulate(BASE | {"seed": seed, "rounds": 2}).summary["best_accuracy"] for seed in (0, 1)]
    overrides = {"rounds": 2, "evaluate.target_accuracy": statistics.fmean(best)}
    (row,) = bench({"base": BASE, "seeds": [0, 1]}, overrides=overrides).rows
    assert (row["reached"], row["time_to_target_s"], row["speedup"]) == (1, None, None)
    assert all(
        "reached in 1 of 2" in Path("out", name).read_text() for name in ("table.md", "table.tex", "report.html")
    )


def test_an_edited_suite_runs_only_what_changed():
    Path("helper.py").write_text("WIDTH = 64")
    Path("net.py").write_text(
        "from torch import nn\nimport helper\n"
        "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(helper.WIDTH, 10))"
    )
    suite = {"base": SHORT | {"model": "net.py:build"}, "variants": VARIANTS}
    bench(suite)
    first = stamps()
    edited = [{"name": "renamed"}, {"name": "amble", "set": {"strategy.preset": "amble", "train.lr": 0.3}}]
    assert [row["variant"] for row in bench(suite | {"variants": edited}).rows] == ["renamed", "amble"]
    assert (len(stamps()), stamps().items() >= first.items()) == (3, True)
    Path("helper.py").write_text("WIDTH = 8 * 8")
    with pytest.raises(fedplat.InputError, match=r"helper\.py has changed since this process imported it"):
        bench(suite)
    del sys.modules["helper"]
    bench(suite)
    assert (len(stamps()), stamps().items() >= first.items()) == (5, True)


def test_a_failed_run_is_marked_and_tried_again():
    class Fragile(parts.Optimizer):
        def step(self, context, vector, delta):
            if context.seed == 1 and not Path("mended").exists():
                raise OSError("<b>broke</b>")
            return vector + delta

    variants = [VARIANTS[0], {"name": "mine", "set": {"strategy.optimizer": Fragile()}}]
    suite = {"base": SHORT | {"evaluate": {}}, "seeds": [0, 1], "variants": variants}
    sound, failed = bench(suite, jobs=None).rows
    assert (sound["failed"], failed["failed"], failed["accuracy"], failed["verdict"]) == (0, 1, None, "")
    assert "OSError: &lt;b&gt;broke" in Path("out/report.html").read_text()
    Path("mended").touch()
    assert bench(suite).rows[1]["accuracy"] == sound["accuracy"]


def test_names_stay_text_and_inside_the_folder(tmp_path):
    names = ["../../escape", "=1+1", r"\input{x} & 5%", "a|b <i>"]
    bench({"base": SHORT, "axes": {"@x": {"/tmp": {}}, "rounds": [1]}, "variants": [{"name": n} for n in names]})
    rows = rows_of(Path("out/table.csv"))
    assert [row["variant"] for row in rows] == ["../../escape", "'=1+1", *names[2:]]
    assert list(rows[0])[:2] == ["'@x", "axes.rounds"]
    assert r"\textbackslash{}input\{x\} \& 5\%" in Path("out/table.tex").read_text()
    assert r"| a\|b \<i\> |" in Path("out/table.md").read_text()
    assert [path.parent.parent for path in tmp_path.rglob("summary.json")] == [tmp_path / "out" / "runs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"variants": []}, "variants: found"),
        ({"variants": [{}]}, r"variants\[0\]\.name: it is missing"),
        ({"variants": VARIANTS * 2}, "used twice"),
        ({"variants": ["fedavgg"]}, "Did you mean 'fedavg'"),
        ({"variants": [*VARIANTS, {"name": "x", "set": {"train.lrr": 1}}]}, "Did you mean 'lr'"),
        ({"axes": {"model": ["linear", "lenet"]}}, "lenet needs images"),
        ({"axes": {"fleet.dropot": [0, 0.1]}}, "Did you mean 'dropout'"),
        ({"axes": {"flet": {"dropout": [0, 0.1]}}}, "Did you mean 'fleet'"),
        ({"axes": {"fleet.dropout": []}}, "it is empty"),
        ({"axes": {"links": {}}}, "it is empty"),
        ({"axes": {"fleet.dropout": 0.1}}, "a key's list of values"),
        ({"axes": {"fleet.dropout": [0, 2]}}, "(?s)found 2.*fleet.dropout = 2"),
        ({"axes": {"seed": [0, 1]}}, "seed is given by both"),
        ({"axes": {"strategy": ["oort"]}}, "strategy.preset is given by both"),
        ({"axes": {"train.lr": [1], "rate": {"a": {"train.lr": 2}}}}, "train.lr is given by both"),
        ({"axes": {key: list(range(1, 100)) for key in ("rounds", "train.lr", "train.epochs")}}, "1,940,598 runs"),
        ({"variants": [{"name": "x", "set": {"train.lr": 1}}], "tune": {"train.lr": [2]}}, "given by both"),
        ({"tune": {"train.lr": []}}, r"tune\.train\.lr"),
        ({"tune": {"train.lr": [0.1, -1]}}, "found -1"),
        ({"tune": {"train.lr": [0.1, 0.1]}}, "listed twice"),
        ({"tune_seeds": [0]}, "reported too"),
        ({"tune_in": {"link": "slow"}}, "no such axis"),
        ({"seeds": [1, 1]}, "each seed"),
        ({"baseline": "fedav"}, "Did you mean 'fedavg'"),
        ({"base": "missing.toml"}, "cannot read missing.toml"),
        ({"best_by": "client_accuracy"}, "Set evaluate.holdout"),
        ({"base": {}, "best_by": "time_to_target_s"}, "needs a target"),
    ],
)
def test_a_bad_suite_is_refused_before_any_run(change, message):
    with pytest.raises(fedplat.InputError, match=message):
        bench({"base": BASE, "variants": VARIANTS} | change)
    assert not Path("out").exists()


class Broken(parts.Codec):
    """It fails on any update."""

    def encode(self, *arguments):
        raise RuntimeError("it is broken")

    decode = encode


@pytest.mark.parametrize(
    ("base", "change", "message"),
    [
        ({}, {"strategy.preset": "fedbn"}, "strategy.local: .*normalisation"),
        ({}, {"train.local": ["nothing"]}, "train.local"),
        ({"train.local": ["*"]}, {"strategy.codec": "topk"}, "nothing to compress"),
        ({}, {"strategy.downlink": f"{__file__}:Broken"}, "strategy.downlink: on a trial"),
        ({}, {"strategy.transform": "pufferfish"}, "strategy.transform"),
        ({}, {"evaluate.metric": "auc"}, "evaluate.metric"),
        ({"fleet.memory_mb": 0.0075}, {"strategy.preset": "ditto"}, "more than the memory_mb"),
    ],
)
def test_what_only_a_later_variant_cannot_prepare_is_refused_too(base, change, message):
    base = SHORT | {"evaluate": {"holdout": 0.2}} | base
    with pytest.raises(fedplat.InputError, match=message):
        bench({"base": base, "variants": [{"name": "fedavg"}, {"name": "other", "set": change}]})
    assert not Path("out").exists()


def test_rates_and_the_servers_parts_share_one_preparation():
    suite = {"base": BASE, "variants": ["fedavg", "amble", "oort", "fedprox"], "tune": {"train.lr": [0.1, 0.2]}}
    assert len(set(map(_preparation_key, plan(suite, []).experiments()))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"strategy": "fedprox"}}, "the suite varies this key"),
        ({"jobs": -1}, "--jobs: found -1"),
        ({"gpus": 1}, "--gpus goes with --ray"),
        ({"jobs": None, "ray": "local"}, "HOST:PORT"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fedplat.InputError, match=message):
        bench({"base": BASE, "variants": VARIANTS}, **options)


@pytest.mark.parametrize("name", SUITES.names())
def test_the_shipped_suites_are_valid_and_even(name):
    assert plan(name, []).caveats == []


@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=3), trials=st.integers(1, 5))
def test_a_limit_on_trials_draws_distinct_combinations(sizes, trials):
    keys = ("train.lr", "train.epochs", "train.batch_size")
    tune = {key: list(range(1, size + 1)) for key, size in zip(keys, sizes, strict=False)}
    planned = plan({"tune": tune, "tune_trials": trials}, [])
    tried = {repr(experiment.train) for experiment in planned.experiments()}
    assert len(tried) == min(trials, math.prod(sizes))


def test_an_uneven_comparison_says_so():
    variants = [{"name": "a"}, {"name": "b", "tune": {"rounds": [1, 2]}, "set": {"fleet.dropout": 0.1}}]
    effort, fleets = plan({"variants": variants}, []).caveats
    assert ("a 1, b 2" in effort, "[fleet]" in fleets) == (True, True)


def test_times_to_different_targets_are_not_compared():
    variants = [{"name": str(target), "set": {"evaluate.target_accuracy": target}} for target in (0.1, 0.05)]
    assert [row["speedup"] for row in bench({"base": BASE, "variants": variants}).rows] == [1, None]


def test_a_dry_suite_compares_clocks_and_marks_estimates():
    result = bench({"base": BASE, "variants": ["fedavg", "topk"], "tune": {"train.lr": [1, 2]}}, dry_run=True)
    assert [(row["accuracy"], row["up_bytes_estimated"]) for row in result.rows] == [(None, False), (None, True)]
    assert result.rows[1]["speedup"] == pytest.approx(result.rows[0]["clock_s"] / result.rows[1]["clock_s"])
    assert r"\~" in Path("out/table.md").read_text().splitlines()[3]
    with pytest.raises(fedplat.InputError, match="oort depends on what training gives"):
        bench({"base": BASE, "variants": ["oort"]}, dry_run=True)


def test_a_folder_of_a_newer_format_is_refused():
    bench({"base": SHORT})
    assert fedplat.report("out", "copy.html").read_text() == Path("out/report.html").read_text()
    Path("out/suite.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(fedplat.InputError, match="Upgrade fedplat"):
        fedplat.load_suite("out")


def test_a_part_that_rules_out_narrow_models_has_its_own_preparation():
    base = BASE | {"strategy": {"transform": {"kind": "narrow", "required": False}}}
    suite = {"base": base, "variants": [{"name": "fedavg"}], "axes": {"strategy.aggregator": ["mean", "median"]}}
    assert len(set(map(_preparation_key, plan(suite, []).experiments()))) == 2


GRID = {"base": SHORT, "axes": {"train.lr": [0.1, 0.2], "fleet.dropout": [0, 0.5]}}


def test_a_fraction_runs_only_its_cells():
    rows = bench(GRID | {"fraction": [[0.1, 0.5], [0.2, 0]]}).rows
    assert [(row["train.lr"], row["fleet.dropout"]) for row in rows] == [("0.1", "0.5"), ("0.2", "0")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fraction": [[0.1]]}, "a level of each of"),
        ({"fraction": [[0.3, 0]]}, "train.lr has no level '0.3'"),
        ({"fraction": [[0.1, 0], [0.1, 0]]}, "listed twice"),
        ({"fraction": [[0.1, 0.5]], "tune_in": {"fleet.dropout": 0}}, "List that setting too"),
    ],
)
def test_a_wrong_fraction_is_refused(settings, message):
    with pytest.raises(fedplat.InputError, match=message):
        plan(GRID | settings, [])
