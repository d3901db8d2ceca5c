"""The programs in a release's manual still run, once any upgrade step in CHANGELOG.md is taken."""

import runpy
import shlex
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

import fedplat
from fedplat.cli.main import app

SHORT = {"rounds": 2, "engine.device": "cpu", "output.report": False}


def command(line):
    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("name", ["README-2", "python-0"])
def test_the_python_programs_learn(name):
    assert runpy.run_path(f"manual/{name}.py")["run"].summary["accuracy"] > 0.9


def test_the_flower_program_runs():
    assert runpy.run_path("manual/flower-1.py")["grid"].clock_s > 0


def test_the_users_aggregator_learns(simulate):
    part = {"kind": "manual/strategies-0.py:Vote", "step": 0.02}
    assert simulate({"rounds": 10, "strategy.aggregator": part}).summary["accuracy"] > 0.5


@pytest.mark.parametrize(
    ("name", "smaller"),
    [
        ("experiments-0", {"data": {"kind": "digits", "clients": 40}}),
        ("compression-0", {"data.clients": 5}),
        ("clustering-2", {"data.clients": 6}),
        ("security-0", {}),
        ("security-1", {"model": "linear"}),
        ("data-0", {"data.path": "visits.csv"}),
    ],
)
def test_the_experiment_files_run(name, smaller):
    rows = (f"{row},{'ab'[row % 2]},{row % 7},{'ill' if row % 7 > 3 else 'well'}\n" for row in range(80))
    Path("visits.csv").write_text("patient,clinic,score,outcome\n" + "".join(rows))
    assert fedplat.simulate(f"manual/{name}.toml", overrides=SHORT | smaller).summary["rounds"] == 2


def test_the_fleet_and_device_files_run(simulate):
    Path("manual/clients-0.toml").rename("manual/gateway.toml")
    assert {task["device"] for task in simulate({"fleet": "manual/clients-1.toml"}).tasks()} == {"gateway", "office"}


def test_the_suite_file_is_planned():
    Path("manual/experiment.toml").write_text("data.partition = 'dirichlet'")
    assert "36" in command("fedplat bench manual/suites-0.toml --plan")


def test_every_command_line_still_parses():
    group = typer.main.get_command(app)
    lines = [line for file in Path("manual").glob("*.sh") for line in file.read_text().splitlines()]
    calls = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fedplat ")]
    assert len(calls) > 30
    for name, *arguments in calls:
        group.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("name", ["sites", "own_model", "own_part"])
def test_the_examples_run(name, monkeypatch):
    lines = Path("manual/examples/README.md").read_text().split(f"cd {name}\n")[1].split("```")[0].splitlines()
    monkeypatch.chdir(f"manual/examples/{name}")
    if name == "sites":
        # The upgrade step for files that are not UTF-8.
        file = Path("experiment.toml")
        file.write_text(file.read_text().replace("[data]\n", '[data]\nencoding = { "hill.csv" = "utf-16" }\n'))
    for line in lines:
        runpy.run_path(line.split()[1]) if line.startswith("python") else command(line)
    assert fedplat.load_run(*Path("runs").iterdir()).summary["status"] == "finished"
