import base64
import json
import re
import xml.etree.ElementTree as ET
from html.parser import HTMLParser
from pathlib import Path

import pytest

import fedplat
from fedplat.reports.personal import against_alone
from tests.helpers import clients_of

HOSTILE = '=<script>alert(1)</script> $\\x$ & 名, "q"\n_'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures, self.links = set(), "", [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            if name == "src" and value.startswith("data:image/svg+xml;base64,"):
                svg = ET.fromstring(base64.b64decode(value.partition(",")[2]))
                self.figures.append(" ".join(text.text or "" for text in svg.iter("{http://www.w3.org/2000/svg}text")))
            elif name in ("src", "href"):
                self.links.append(value)

    def handle_data(self, data):
        self.text += data


def test_a_run_writes_one_offline_page_with_every_figure(simulate):
    run = simulate({"output.report": True, "fleet": "phones", "strategy": "amble", "evaluate.target_accuracy": 0.3})
    page = Page(run.path / "report.html")
    progress, groups, classes, timeline, plans, labels = page.figures
    assert not page.links
    assert all(word in progress for word in ("test accuracy", "round", "simulated clock", "bytes uploaded", "target"))
    assert set(re.findall(r"#(\d+)", timeline)) == {str(task["client"]) for task in run.tasks() if task["round"] == 3}
    assert all(word in plans for word in ("batch size", "epochs", "phone-fast", "phone-slow"))
    assert "labels" in labels
    for group in run.speed_groups():
        assert all(text in groups for text in (group["group"], f"{group['data_share']:.1%}"))
        assert f"{group['change_share']:.1%}" in groups
    assert all(f"{row['accuracy']:.1%}" in classes for row in run.class_scores())
    assert f"{run.summary['accuracy']:.1%}" in page.text


def test_several_runs_share_a_report_and_names_stay_text(simulate):
    first = simulate({"fleet.devices": [{"name": HOSTILE}]}, out="a/<b>run")
    second = simulate({"rounds": 2, "fleet.dropout": 1}, out="b/<b>run")
    page = Page(fedplat.report([first, "b/<b>run"]))
    assert not page.tags & {"script", "b"}
    assert all(name in page.text and name in page.figures[0] for name in ("a/<b>run", "b/<b>run"))
    assert HOSTILE in page.text
    assert "timeline of round 2" in page.text
    assert {task["device"] for task in first.tasks()} == {HOSTILE}
    assert "\"'=<script>" in (first.path / "tasks.csv").read_text(encoding="utf-8")
    assert second.summary["aggregated"] == 0


def test_a_run_with_no_test_set_and_many_classes_shows_its_training_loss(simulate):
    page = Page(fedplat.report(simulate(data=clients_of([40, 40], classes=30))))
    assert "training loss" in page.figures[0]
    assert "others" in page.figures[-1]


def test_an_unfinished_run_opens_as_far_as_it_got(simulate):
    run = simulate()
    (run.path / "summary.json").unlink()
    (run.path / "rounds.jsonl").write_bytes((run.path / "rounds.jsonl").read_bytes()[:-9])
    opened = fedplat.load_run(run.path)
    assert (opened.summary["status"], opened.summary["accuracy"]) == ("unfinished", run.rounds[1]["accuracy"])
    assert {task["round"] for task in opened.tasks()} == {1, 2}
    with pytest.raises(fedplat.InputError, match="Resume"):
        opened.state_dict()


def test_what_cannot_be_reported_is_named(simulate):
    run = simulate()
    Path("notes.html").write_text("mine")
    for arguments, options, message in (
        (["nowhere"], {}, "no such folder"),
        (["."], {}, "not a run folder"),
        ([run, "notes.html"], {}, "not a fedplat report"),
        ([run], {"round": 4}, "1 to 3"),
    ):
        with pytest.raises(fedplat.InputError, match=message):
            fedplat.report(*arguments, **options)
    assert Path("notes.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("summary.json", lambda text: text[:50], r"summary\.json is damaged"),
        ("summary.json", lambda text: json.dumps(json.loads(text) | {"format": 2}), "Upgrade fedplat"),
        ("summary.json", lambda text: "{}", "states no format"),
        ("setup.json", lambda text: '{"format": 1}', r"setup\.json is damaged"),
        ("rounds.jsonl", lambda text: text.replace('"round": 2', '"round": "x"'), r"line 2.*round: "),
        ("rounds.jsonl", lambda text: text[:-9], "has 2 rounds, but the run had 3"),
        ("tasks.csv", lambda text: text.replace("\n2,", "\n2,1\n2,", 1), r"tasks\.csv, line 12"),
        ("rounds.jsonl", lambda text: text.replace('"round": 2', "oops"), r"rounds\.jsonl, line 2"),
        ("tasks.csv", lambda text: text.replace("\n2,", "\nx,", 1), r"tasks\.csv, line 12"),
    ],
)
def test_a_damaged_record_is_named(simulate, name, damage, message):
    run = simulate()
    (run.path / name).write_text(damage((run.path / name).read_text()))
    with pytest.raises(fedplat.InputError, match=message):
        fedplat.report(run.path)


@pytest.mark.slow
def test_tiers_and_staleness_have_their_sections(simulate):
    settings = {"fleet": "phones", "evaluate.holdout": 0.2}
    runs = [simulate(settings | {"strategy": name}) for name in ("amble-clustered", "fedasync", "micro")]
    page = fedplat.report(runs).read_text(encoding="utf-8")
    titles = ("Compression", "Traffic by tier", "Clusters at the end", "Accuracy on clients' own samples", "Staleness")
    assert [title for title in titles if f"<h2>{title}</h2>" not in page] == []
    assert "<h2>Compression" not in fedplat.report(simulate()).read_text(encoding="utf-8")


def test_a_report_counts_the_clients_that_do_better_than_alone(simulate):
    settings = {"rounds": 2, "data.partition": "dirichlet"}
    own, alone = (simulate(settings | more) for more in ({"strategy": "finetune"}, {"baseline": "local"}))
    pairs = [(a["accuracy"], b["accuracy"]) for a, b in zip(own.client_scores(), alone.client_scores(), strict=True)]
    better, worse = sum(a > b for a, b in pairs), sum(a < b for a, b in pairs)
    page = Page(fedplat.report([own, alone]))
    assert f"{better} of 12 ({worse} worse)" in page.text
    assert all(f"{score:.1%}" in page.text for pair in pairs for score in pair)
    assert any("points above training alone" in figure for figure in page.figures)
    assert against_alone(simulate(settings | {"strategy": "finetune", "seed": 1}), [alone]) is None
