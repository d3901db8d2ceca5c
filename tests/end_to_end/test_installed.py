"""The wheel works away from the checkout and with no compiler, and so does an install from source."""

import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from fedplat.clients.engines.batched import native

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
BATCHED = Path("site/fedplat/clients/engines/batched")
LOADED = "from fedplat.clients.engines.batched import native; k = native.kernels(); print(k.lanes, k.library._name)"
TRAINED = """
import json, sys, fedplat
settings = {"rounds": 3, "data.clients": 12, "model": "mlp", "output.report": False}
run = fedplat.simulate(overrides=settings | {"engine": {"device": "cpu", "kind": "batched", "kernels": sys.argv[1]}})
print(json.dumps([run.setup["tuning"]["kernels"], run.summary["loss"]]))
"""


def python(*arguments, **variables):
    """With no compiler to be found, and with fedplat from the folder `site`."""
    bare = {name: value for name, value in os.environ.items() if name != "CC"}
    environment = bare | {"PATH": str(Path("no-programs").absolute()), "PYTHONPATH": "site", "FEDPLAT_CACHE": "cache"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, text=True, capture_output=True, env=environment | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(archive):
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "-t", "site", archive
    )
    (description,) = Path("site").glob("*.dist-info/WHEEL")
    return description.read_text()


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The source archive, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    return {path.suffix: path for path in folder.iterdir()}


def test_a_wheel_has_its_presets_and_templates(dist, tmp_path):
    with zipfile.ZipFile(dist[".whl"]) as archive:
        assert "fedplat/py.typed" in archive.namelist()
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"fedplat"}
    install(dist[".whl"])
    recipes = python("-c", "from fedplat.config.presets import RECIPES; print(RECIPES.folder.resolve())")
    assert Path(recipes.strip()).is_relative_to(tmp_path.resolve())
    assert "Plan: 72 runs" in python("-m", "fedplat", "bench", "stragglers", "--plan")
    python("-m", "fedplat", "init")
    summary = python(
        "-m", "fedplat", "simulate", "experiment.toml", "--set", "fleet=mixed", "--set", "rounds=2", "--json"
    )
    assert json.loads(summary)["rounds"] == 2
    assert Path("runs/experiment/report.html").exists()


def test_a_wheel_trains_natively_on_each_instruction_set_with_no_compiler(dist):
    description = install(dist[".whl"])
    assert "Root-Is-Purelib: false" in description
    assert dist[".whl"].stem.endswith(platform.machine())
    assert len(list((BATCHED / "built").iterdir())) == len(native.targets())
    _, expected = json.loads(python("-c", TRAINED, "portable"))
    sets = {"DEFAULT": 4, "AVX2": 8, "AVX512": 16}
    widest = sets.get(torch.backends.cpu.get_cpu_capability(), 4)
    for name, lanes in ((name, lanes) for name, lanes in sets.items() if lanes <= widest):
        *trained, loaded = python("-c", TRAINED + LOADED, "native", ATEN_CPU_CAPABILITY=name.lower()).splitlines()
        assert json.loads(trained[-1]) == ["native", pytest.approx(expected, rel=1e-4)]
        found, library = loaded.split(maxsplit=1)
        assert (int(found), Path(library).parent.resolve()) == (lanes, (BATCHED / "built").resolve())


def test_a_wheels_kernels_are_not_taken_once_a_source_has_changed(dist):
    install(dist[".whl"])
    with (BATCHED / "vectors.h").open("a") as header:
        header.write("\n")
    with pytest.raises(AssertionError, match="no kernels built for this machine, and there is no C compiler 'cc'"):
        python("-c", LOADED)


def test_the_source_installs_with_no_compiler_and_takes_the_portable_path(dist):
    assert "Tag: py3-none-any" in install(dist[".gz"])
    assert not (BATCHED / "built").exists()
    assert json.loads(python("-c", TRAINED, "auto"))[0] == "portable"


def test_an_editable_install_holds_no_kernels(dist):
    shutil.unpack_archive(dist[".gz"], "source")
    build = "import hatchling.build; hatchling.build.build_editable('..')"
    subprocess.run([sys.executable, "-c", build], cwd=next(Path("source").iterdir()), check=True)
    (wheel,) = Path("source").glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.endswith(".so")]
