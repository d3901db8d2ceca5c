"""Speed groups, their shares, and the accuracy for each class and group."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import fedplat
from fedplat.cli.results import show_run
from fedplat.reports.speeds import speed_names
from tests.helpers import clients_of, whole_and_resumed
from tests.reports.test_page import HOSTILE, Page
from tests.threads import deploy

SIZES = [40, 60, 20, 40, 30, 50, 70, 10, 0]
_PINNED = {
    "slow": {"step_ms": 300, "clients": [2, 3]},
    "too slow": {"step_ms": 1e5, "clients": [4]},
    "small": {"memory_mb": 1e-6, "clients": [5]},
}
#: Client 6 is never online, client 7 never joins, and client 8 has no samples.
UNEVEN = {
    "data": {},
    "clients_per_round": 5,
    "strategy.schedule": {"kind": "deadline", "deadline_s": 5},
    "fleet": {
        "devices": [{}, *({"name": name, "share": 1e-9} | own for name, own in _PINNED.items())],
        "joins": [{"round": 99, "clients": [7]}],
        "availability": {"trace": "online.csv"},
    },
}


@pytest.fixture
def uneven(simulate):
    Path("online.csv").write_text("client,start_s,end_s\n" + "".join(f"{c},{999 * (c == 6)},1000\n" for c in range(9)))
    data, (test,) = clients_of(SIZES), clients_of([90], seed=1)
    return lambda more=None, **arguments: simulate(UNEVEN | (more or {}), data=data, test_data=test, **arguments)


def by_name(run):
    return {group["group"]: group for group in run.speed_groups()}


def test_every_client_with_data_is_in_a_group_with_its_shares_and_accuracy(uneven, capsys):
    groups = by_name(run := uneven())
    assert {name: group["clients"] for name, group in groups.items()} == {
        "fast": [0, 1],
        "slow": [2, 3],
        "always late": [4],
        "never selected": [7],
        "never online": [6],
        "cannot train": [5],
    }
    ((inputs, labels),), weights = clients_of([90], seed=1), run.state_dict()
    bias, matrix = weights.values()
    is_right = (inputs @ matrix.T + bias).argmax(1) == labels
    accuracies = torch.stack([is_right[labels == label].float().mean() for label in range(3)])
    assert [row["accuracy"] for row in run.class_scores()] == pytest.approx(accuracies.tolist(), abs=1e-5)
    changes = Counter()
    for task in run.tasks():
        changes[task["client"]] += task["weight"] * task["norm"] if task["outcome"] == "aggregated" else 0
    for group in groups.values():
        own = torch.cat([clients_of(SIZES)[client][1] for client in group["clients"]])
        assert group["data_share"] == pytest.approx(len(own) / sum(SIZES))
        assert group["change_share"] == pytest.approx(sum(changes[c] for c in group["clients"]) / changes.total())
        expected = float(accuracies[own].mean())
        assert (group["accuracy"], group["accuracy_from"]) == (pytest.approx(expected, 1e-4), "classes")
    show_run(run)
    assert "never online" in capsys.readouterr().out


def test_held_out_scores_come_before_the_classes(uneven):
    groups = by_name(run := uneven({"evaluate.holdout": 0.2}))
    first, second, *_ = run.client_scores()
    assert groups["fast"]["accuracy"] == pytest.approx((8 * first["accuracy"] + 12 * second["accuracy"]) / 20)
    assert [groups[name]["accuracy_from"] for name in ("fast", "cannot train")] == ["held-out samples", "classes"]


def test_a_task_with_no_norm_counts_with_its_groups_mean(uneven):
    run = uneven()
    rows = list(csv.DictReader((path := run.path / "tasks.csv").read_text().splitlines()))
    for row in rows:
        row["norm"] = {"0": "1", "2": "5"}.get(row["client"], "")
    path.write_text("".join(",".join(cells) + "\n" for cells in [rows[0], *(row.values() for row in rows)]))
    assert by_name(run)["slow"]["change_share"] == pytest.approx(5 * 60 / (5 * 60 + 100))


@pytest.mark.parametrize(
    ("times", "spread", "sizes"),
    [
        ([1], 0.4, {"all alike": 60}),
        ([1, 1.7], 0.05, {"fast": 60, "slow": 60}),
        ([1, 1, 8], 0.3, {"fast": 120, "slow": 60}),
        ([179, 588, 1642], 0.15, {"fast": 60, "middle": 60, "slow": 60}),
    ],
)
def test_there_are_as_many_groups_as_stand_apart(times, spread, sizes):
    seconds = np.repeat(times, 60) * np.random.default_rng(0).lognormal(0, spread, 60 * len(times))
    assert Counter(speed_names(seconds)) == sizes


def test_a_client_is_not_slow_for_holding_more(simulate):
    run = simulate({"data": {}, "rounds": 1}, data=clients_of([3, 21, 40, 400, 900]))
    assert list(by_name(run)) == ["all alike"]


def test_a_resume_gives_the_same(simulate):
    whole, _, resumed = whole_and_resumed(simulate, {"fleet": "phones", "strategy": "fedbuff", "rounds": 2}, 1)
    assert (whole.speed_groups(), whole.class_scores()) == (resumed.speed_groups(), resumed.class_scores())
    assert whole.speed_groups()[0]["change_share"] > 0


def test_a_folder_with_fewer_columns_opens_and_goes_on_with_those(simulate, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("fedplat.core.run_format.TASK_COLUMNS", fedplat.core.run_format.TASK_COLUMNS[:-4])
        earlier.setattr("fedplat.runner.run.write_population", lambda *arguments: None)
        run = simulate({"rounds": 1})
    assert [(g["group"], len(g["clients"]), g["change_share"]) for g in run.speed_groups()] == [
        ("all alike", 10, None),
        ("never selected", 2, None),
    ]
    assert run.speed_groups()[1]["data_share"] == pytest.approx(2 / 12, abs=0.01)
    longer = fedplat.simulate(out=run.path, resume=True, overrides={"rounds": 2})
    assert [task["weight"] for task in longer.tasks()] == [None] * 20
    (path := run.path / "tasks.csv").write_text(path.read_text().replace("busy_s", "busy_x"))
    with pytest.raises(fedplat.InputError, match="damaged header"):
        fedplat.simulate(out=run.path, resume=True)


def test_a_private_run_has_only_the_noisy_models_accuracies(simulate):
    run = simulate({"privacy.noise": 0.5, "privacy.keep_records": True, "rounds": 1})
    assert (run.speed_groups(), (run.path / "population.safetensors").exists()) == ([], False)
    assert [row["samples"] for row in run.class_scores()] == [None] * 10


def test_a_classs_name_stays_text(simulate):
    name = HOSTILE.replace("\n", " ")
    with Path("rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("x", "label"), *((row, [name, "plain"][row % 2]) for row in range(60))])
    data = {"kind": "table", "path": "rows.csv", "test_path": "rows.csv", "label": "label", "clients": 2}
    run = simulate({"rounds": 1, "data": data, "output.report": True})
    page = Page(run.path / "report.html")
    assert ([row["class"] for row in run.class_scores()], "script" in page.tags) == ([name, "plain"], False)
    assert name in page.text
    assert "\"'=<script>" in (run.path / "classes.csv").read_text(encoding="utf-8")


@pytest.mark.slow
def test_real_sites_have_shares_but_their_labels_stay_with_them():
    (test,) = clients_of([30], seed=1)
    run = deploy({"rounds": 1, "data": {}, "data.clients": 2}, own=clients_of([10, 30]), test_data=test)
    groups = run.speed_groups()
    assert [sum(group[key] for group in groups) for key in ("samples", "change_share")] == pytest.approx([40, 1])
    assert [task["weight"] for task in sorted(run.tasks(), key=lambda task: task["client"])] == [0.25, 0.75]
    assert ({group["label_shares"] for group in groups}, len(run.class_scores())) == ({None}, 3)
