import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fedplat.cli.main import app
from fedplat.config import presets
from fedplat.config.experiment import SLOTS
from fedplat.config.load import resolve
from fedplat.config.merge import flattened

QUICK = "--set rounds=3 --set model=linear --set output.report=false"


def fedplat(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def test_init_then_simulate_then_report():
    assert fedplat("init").exit_code == 0
    Path("experiment.toml").write_text(Path("experiment.toml").read_text() + "# mine")
    assert fedplat("init").exit_code == 2
    assert Path("experiment.toml").read_text().endswith("# mine")
    result = fedplat(f"simulate experiment.toml {QUICK}")
    lines = re.findall(r"(?m)^round (\d)/3  clock [\d.]+ s  accuracy [\d.]+%  \d:\d\d:\d\d left$", result.stdout)
    assert (result.exit_code, lines) == (0, ["1", "2", "3"])
    assert "\x1b" not in result.stdout
    assert fedplat("report runs/experiment").stdout == f"Report: {Path('runs/experiment/report.html')}\n"


def test_json_is_all_that_is_on_standard_output():
    Path("loud.py").write_text(
        "from torch import nn\nprint('hello')\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    result = fedplat(f"simulate {QUICK} --set model.kind=loud.py:build --out out --json")
    assert result.stdout == Path("out/summary.json").read_text()
    assert json.loads(result.stdout)["engine"] == "batched"
    assert "hello" in result.stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("simulate missing.toml", 2, "cannot read missing.toml"),
        ("simulate --set strategy.preset=fedavgg --json", 2, "Did you mean 'fedavg'?"),
        ("simulate --set data.clients=5000", 2, "at most 1,437"),
        ("simulate --set model.kind=lenet", 2, "lenet needs images"),
        ("simulate --set model.kind=nope.py:build", 2, "there is no file"),
        ("simulate --set engine.device=cuda:99", 2, "engine.device"),
        ("simulate --set data.kind=python", 2, "passed from Python"),
        ("inspect --set rounds=0", 2, "--set: rounds"),
        ("profile --set rounds=0", 2, "--set: rounds"),
        ("list plannner", 2, "Did you mean 'planner'?"),
        ("report nowhere", 2, "not a run folder"),
        (f"simulate {QUICK} --set train.lr=1e9 --json", 1, "diverged"),
    ],
)
def test_errors(line, status, message):
    result = fedplat(line)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr
    assert bool(list(Path().glob("runs/*"))) == (status == 1)


def test_an_error_in_a_users_code_names_its_line():
    Path("bad.py").write_text(
        "from fedplat.parts import Planner\nclass Bad(Planner):\n"
        "    def plan(self, context, cohort):\n        return {}['x']"
    )
    result = fedplat(f"simulate {QUICK} --set strategy.planner=bad.py:Bad")
    assert result.exit_code == 1
    assert re.search(r"KeyError: 'x' \(.*bad\.py, line 4\)", result.stderr)


def test_list_shows_every_part_preset_and_setting():
    text = fedplat("list").stdout
    for shelf in (presets.RECIPES, presets.FLEETS, presets.DEVICES):
        assert all(f"\n  {name}: " in text for name in shelf.names())
    for slot in SLOTS.values():
        for kind, part in slot.kinds.items():
            assert kind == "python" or re.search(rf"\n  {kind}( \(default\))?: \w", text)
            assert all(f" {name} = " in text for name in part.model_fields if name != "kind")
    keys = {key.rpartition(".")[2] for key in flattened(resolve([]).table())} - {"format"}
    assert all(f" {key} = " in text for key in keys)
    assert fedplat("list planner").stdout.strip() in text


def test_bench_ends_in_a_table_and_a_report():
    Path("s.toml").write_text(
        "base = { rounds = 2, model = 'linear' }\nvariants = [{ name = '[bold]a' }, { name = 'b', set.train.lr = 0.5 }]"
    )
    result = fedplat("bench s.toml --jobs 0")
    assert result.stdout.startswith("Plan: 2 runs (1 setting x 2 variants x 1 seed).")
    assert re.search(r"(?m)^\[1/2, 0:00:\d\d left\] ", result.stdout)
    assert re.search(r"(?m)^ ?\[bold\]a .*%$", result.stdout)
    assert Path(result.stdout.splitlines()[-1].removeprefix("Report: ")).stat().st_size > 10_000


def test_help_list_and_errors_need_no_torch():
    script = (
        "import sys; from typer.testing import CliRunner; from fedplat.cli.main import app\n"
        "lines = '--help', 'list', 'init', 'simulate --set rounds=0', 'bench experiment.toml'\n"
        "print([CliRunner().invoke(app, line).exit_code for line in lines], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[0, 0, 0, 2, 2] False\n"


def test_help_explains_positional_arguments():
    assert "Run folders, or one suite's folder." in CliRunner().invoke(app, ["report", "--help"]).output
