"""The manual's examples run as printed, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import fedplat
from fedplat import parts
from fedplat.config.load import Layer, resolve
from fedplat.suites.plan import plan

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "clients/README.md",
    "strategies/README.md",
    "examples/README.md",
    *(f"docs/{p.name}" for p in sorted(ROOT.glob("docs/*.md"))),
]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_learn(page):
    (code,), names = blocks(page, "python"), {}
    exec(code, names)
    assert names["run"].summary["accuracy"] > 0.9


def test_the_flower_example_learns():
    (code,), names = blocks("docs/flower.md", "python"), {}
    exec(code, names)
    weight = names["result"].arrays["weight"].numpy()
    assert weight[1, 0] - weight[0, 0] > 1
    assert names["grid"].clock_s > 0


def test_the_example_part_learns(simulate):
    Path("mine.py").write_text(*blocks("docs/extend/server-part.md", 'python title="mine.py"'))
    run = simulate({"rounds": 10, "strategy.aggregator": {"kind": "mine.py:Vote", "step": 0.02}})
    assert run.summary["accuracy"] > 0.5


def test_the_example_files_are_valid():
    names = ("experiment.toml", "suite.toml", "gateway.toml", "our-fleet.toml")
    texts = (
        text for page in ("docs/experiments.md", "docs/suites.md", "clients/README.md") for text in blocks(page, "toml")
    )
    for name, text in zip(names, texts, strict=True):
        Path(name).write_text(text)
    experiment = resolve([Layer.of("experiment.toml"), Layer.of({"fleet": "our-fleet.toml"})])
    assert [device.name for device in experiment.fleet.devices] == ["gateway", "office"]
    assert plan("suite.toml", []).runs == 4 * 2 * 3 + 2 * 2 * 3


@pytest.mark.parametrize("text", blocks("docs/data.md", "toml") + blocks("docs/security.md", "toml"))
def test_the_other_example_files_are_valid(text):
    Path("experiment.toml").write_text(text)
    assert resolve([Layer.of("experiment.toml")]) != resolve([])


def test_the_compression_example_learns():
    Path("experiment.toml").write_text(*blocks("docs/compression.md", "toml"))
    assert fedplat.simulate("experiment.toml", overrides={"data.clients": 5}).summary["accuracy"] > 0.5


def test_the_clustering_example_finds_its_groups_and_its_report_shows_them():
    Path("experiment.toml").write_text(*blocks("docs/clustering.md", "toml"))
    run = fedplat.simulate("experiment.toml", overrides={"data.clients": 12, "train.lr": 0.4})
    assert run.rounds[-1]["clusters"] == 2
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Clusters at the end", "Drift was noticed", "worst tenth", "cluster 1"))


def test_the_manual_names_what_is_public_and_what_is_stored(simulate):
    run = simulate()
    for page, names in (
        ("docs/python.md", set(fedplat.__all__) - {"__version__"}),
        ("docs/extend/server-part.md", parts.__all__),
        (
            "docs/runs.md",
            [*run.rounds[0], *run.summary, *next(run.tasks()), *(p.name for p in run.path.glob("[a-z]*"))],
        ),
    ):
        text = (ROOT / page).read_text(encoding="utf-8")
        assert [name for name in names if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert [target for target in targets if not (ROOT / page).parent.joinpath(target).exists()] == []
