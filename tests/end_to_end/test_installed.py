"""The wheel works away from the checkout, presets and templates included."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_wheel_built_from_the_source_archive_runs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT], check=True, capture_output=True
    )
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        assert "fedplat/py.typed" in archive.namelist()
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"fedplat"}

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], text=True, env=os.environ | {"PYTHONPATH": "site"})

    recipes = python("-c", "from fedplat.config.presets import RECIPES; print(RECIPES.folder.resolve())")
    assert Path(recipes.strip()).is_relative_to(tmp_path.resolve())
    assert "Plan: 72 runs" in python("-m", "fedplat", "bench", "stragglers", "--plan")
    python("-m", "fedplat", "init")
    summary = python(
        "-m", "fedplat", "simulate", "experiment.toml", "--set", "fleet=mixed", "--set", "rounds=2", "--json"
    )
    assert json.loads(summary)["rounds"] == 2
    assert Path("runs/experiment/report.html").exists()
