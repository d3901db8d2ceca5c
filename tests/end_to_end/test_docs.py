"""The manual's examples work as printed, and the links of the README files lead somewhere.

CONTRIBUTING.md says how each kind of block is checked. `make docs` checks the links within docs/.
"""

import functools
import re
import runpy
import shlex
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer.main
from markdown.extensions.toc import slugify
from typer.testing import CliRunner

import fedplat
from fedplat.cli.main import app
from fedplat.config.load import Layer, resolve
from fedplat.services.site.settings import SiteFile
from fedplat.suites.plan import plan
from tests.processes import free_port

ROOT = Path(__file__).parents[2]
READMES = [path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/README.md")]]
PAGES = sorted({*READMES, *(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))})
FENCE = re.compile(r"(?ms)^( *)```(\w*)([^\n]*)\n(.*?)^\1```$")


@dataclass(frozen=True)
class Block:
    language: str
    file_name: str | None
    text: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    for indent, language, options, text in FENCE.findall(text_of(page)):
        title = re.search(r'title="(.+?)"', options)
        yield Block(language, title and title[1], re.sub(f"(?m)^{indent}", "", text))


def save(page, file_name):
    (block,) = (block for block in blocks(page) if block.file_name == file_name)
    Path(file_name).write_text(block.text, encoding="utf-8")


def validate(file_name):
    """The end of a TOML file's name says what it holds."""
    if file_name.endswith("suite.toml"):
        plan(file_name, [])
    elif file_name.endswith("fleet.toml"):
        resolve([Layer.of({"fleet": file_name})])
    elif file_name.endswith("device.toml"):
        resolve([Layer.of({"fleet.devices": [{"profile": file_name}]})])
    elif file_name.endswith("recipe.toml"):
        resolve([Layer.of({"strategy": file_name})])
    elif file_name.endswith("site.toml"):
        SiteFile.model_validate(tomllib.loads(Path(file_name).read_text(encoding="utf-8")))
    else:
        resolve([Layer.of(file_name)])


@functools.cache
def commands():
    return typer.main.get_group(app).commands


def parse_commands(script):
    for line in script.splitlines():
        if line.startswith("fedplat "):
            _, name, *arguments = shlex.split(line, comments=True)
            commands()[name].make_context(name, arguments)


def wording(output):
    """The lines without what differs between machines: the figures, and the widths of columns."""
    lines = (re.sub(r"\d[\d.,]*(e-\d+)?|─+", "#", " ".join(line.split())) for line in output.splitlines())
    return [line for line in lines if line not in ("", "...")]


class Terminal:
    """Runs a page's commands. It stays in this process where it can, since a new one has to import PyTorch."""

    def __init__(self, start):
        self.start = start
        self.background = []
        address = f"127.0.0.1:{free_port()}"
        self.added_options = {
            "bench": ["--jobs", "0"],
            "server": ["--listen", address, "--health", f"127.0.0.1:{free_port()}", "--wait", "120"],
            "client": ["--server", address],
        }

    def follow(self, session):
        for step in re.split(r"(?m)^\$ ", session)[1:]:
            command, _, shown = step.partition("\n")
            output = self.run(command)
            assert [line for line in wording(shown) if line not in wording(output)] == [], f"$ {command}\n{output}"

    def run(self, command):
        program, first, *rest = shlex.split(command.removesuffix("&"), comments=True)
        if program == "python":
            runpy.run_path(first, run_name="__main__")
            return ""
        assert program == "fedplat"
        arguments = [first, *rest, *self.added_options.get(first, [])]
        if command.endswith("&"):
            self.background.append(self.start(f"background-{len(self.background)}", *arguments))
            return ""
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, f"$ {command}\n{result.output}"
        return result.output


def tutorial_holds(names):
    runs = {name: fedplat.load_run(f"runs/{name}").summary for name in ("fedavg", "amble", "clinics", "deployed")}
    assert runs["amble"]["time_to_target_s"] < runs["fedavg"]["time_to_target_s"] / 2
    assert runs["clinics"]["accuracy"] > 0.85
    assert runs["deployed"]["loss"] == pytest.approx(runs["clinics"]["loss"], rel=1e-4)


def run_learns(names):
    assert names["run"].summary["accuracy"] > 0.9


def flower_app_learns(names):
    weight = names["result"].arrays["weight"].numpy()
    assert weight[1, 0] - weight[0, 0] > 1
    assert names["grid"].clock_s > 0


#: What some pages claim of their examples, beyond that they run. Each is given the page's Python names.
CLAIMS = {
    "README.md": run_learns,
    "docs/tutorial.md": tutorial_holds,
    "docs/guides/python.md": run_learns,
    "docs/guides/flower.md": flower_app_learns,
}


@pytest.fixture
def no_reports_from_python(monkeypatch):
    """Drawing a report takes longer than an example's training."""
    simulate = fedplat.simulate

    def without_report(*arguments, overrides=None, **options):
        return simulate(*arguments, overrides={"output.report": False, **(overrides or {})}, **options)

    monkeypatch.setattr(fedplat, "simulate", without_report)


@pytest.fixture
def saved_files_importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.usefixtures("no_reports_from_python", "saved_files_importable")
@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))])
def test_a_pages_examples_work_in_order(page, start):
    names, terminal = {"__name__": "__main__"}, Terminal(start)
    for number, block in enumerate(blocks(page)):
        file_name = block.file_name or f"block-{number}.{block.language}"
        Path(file_name).write_text(block.text, encoding="utf-8")
        if block.language == "toml":
            validate(file_name)
        elif block.language == "python" and block.file_name:
            compile(block.text, file_name, "exec")
        elif block.language == "python":
            exec(compile(block.text, file_name, "exec"), names)
        elif block.language == "console":
            terminal.follow(block.text)
        elif block.language == "sh":
            parse_commands(block.text)
        else:
            assert block.language in ("text", "ini"), "A block that no test checks is marked as text."
    assert [process.status() for process in terminal.background] == [0] * len(terminal.background)
    if page in CLAIMS:
        CLAIMS[page](names)


def test_the_pages_with_claims_exist():
    assert set(CLAIMS) <= set(PAGES)


def test_the_compression_example_learns():
    save("docs/guides/compression.md", "experiment.toml")
    run = fedplat.simulate("experiment.toml", overrides={"rounds": 16, "data.clients": 3, "output.report": False})
    assert run.summary["accuracy"] > 0.5


def test_the_clustering_example_finds_its_groups_and_its_report_shows_them():
    save("docs/guides/clustering.md", "drift.toml")
    run = fedplat.simulate("drift.toml", overrides={"data.clients": 12})
    assert run.rounds[-1]["clusters"] == 2
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Clusters at the end", "Drift was noticed", "worst tenth", "cluster 1"))


def test_the_manual_names_all_that_a_run_stores(simulate):
    run = simulate()
    names = [*run.rounds[0], *run.summary, *next(run.tasks()), *(path.name for path in run.path.glob("[a-z]*"))]
    text = text_of("docs/reference/run-folder.md")
    assert [name for name in names if f"`{name}`" not in text] == []


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = (ROOT / page).parent / file if file else ROOT / page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.+)", FENCE.sub("", text_of(target)))
    return anchor in [slugify(heading, "-") for heading in headings]


@pytest.mark.parametrize("page", sorted(READMES))
def test_links_outside_the_site(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", text_of(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []
