"""The examples run with the commands that their page prints."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

import fedplat
from fedplat.cli.main import app
from tests.processes import PATIENCE_S, free_port, status_of, until

EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGING = EXAMPLES / "packaging"
CLINICS = ("harbour", "hill", "valley")


@pytest.fixture
def follow(monkeypatch):
    def run(name):
        shutil.copytree(EXAMPLES / name, name, ignore=shutil.ignore_patterns("runs"))
        monkeypatch.chdir(name)
        monkeypatch.syspath_prepend(Path.cwd())
        outputs = {}
        for line in re.search(rf"(?s)```sh\ncd {name}\n(.*?)```", (EXAMPLES / "README.md").read_text())[1].splitlines():
            program, first, *rest = line.split()
            if program == "python":
                runpy.run_path(first)
            else:
                outputs[first] = (result := CliRunner().invoke(app, [first, *rest])).stdout
                assert result.exit_code == 0, result.output
        return fedplat.load_run(*Path("runs").iterdir()), outputs

    return run


def test_sites_with_tables(follow):
    run, outputs = follow("sites")
    assert (run.setup["client_names"], run.summary["metrics"]["auc"] > 0.85) == (["harbour", "hill", "valley"], True)
    assert "3 clients. Samples: 640 to train on, 160 held out." in outputs["inspect"]
    assert re.search(r"100 samples: accuracy [89]\d", outputs["evaluate"])
    header, first, *rest = outputs["predict"].splitlines()
    assert (header, len(rest)) == ("sample,prediction,confidence,p(readmitted),p(well)", 99)
    assert re.match(r"new-patients.csv:2,(well|readmitted),0\.", first)
    assert "Metrics by round" in (run.path / "report.html").read_text()


def test_a_users_model_and_loss(follow):
    run, _ = follow("own_model")
    metrics = run.summary["metrics"]
    assert (run.summary["engine"], run.summary["accuracy"], run.summary["loss"] < 0) == ("batched", None, True)
    assert (metrics["r2"] > 0.7, 0.9 < metrics["coverage"] < 1, (run.path / "model.onnx").exists()) == (True,) * 3


def test_segmentation(follow):
    run, outputs = follow("segmentation")
    assert (run.summary["status"], run.summary["metrics"]["iou/disc"] > 0.7) == ("target", True)
    assert re.search(r"(?s)miou 0.85 at.*\n *disc +0\.\d+ +0\.\d+", outputs["simulate"])
    assert "Scores for each label" in (run.path / "report.html").read_text()


def test_moving_from_flower(follow):
    run, _ = follow("from_flower")
    assert (run.summary["accuracy"] > 0.9, run.summary["engine"], run.setup["samples"]) == (True, "batched", 1437)


@pytest.mark.slow
def test_lora_on_text(follow, capsys):
    run, _ = follow("lora_text")
    assert (run.summary["accuracy"] > 0.9, run.setup["parameters"]) == (True, 12 * 384 * 8 + 384 * 2 + 2)
    assert "brilliant. positive\nThe toaster is dreadful. negative" in capsys.readouterr().out


def test_images_with_fedbn(follow):
    run, outputs = follow("images_fedbn")
    assert (run.summary["engine"], run.summary["worst_tenth"] > 0.9) == ("batched", True)
    assert re.search(r"60 samples: accuracy (9\d|100)", outputs["evaluate"])
    assert fedplat.evaluate(run, "new-dim", client=0)["accuracy"] < 0.7
    assert "1 (dim)" in (run.path / "report.html").read_text()


def test_a_users_part(follow):
    run, _ = follow("own_part")
    turns = Counter(task["client"] for task in run.tasks())
    assert (len(turns), max(turns.values()) <= 4, run.summary["accuracy"] > 0.7) == (50, True, True)
    assert len(Path("turns.py").read_text().splitlines()) < 30


def test_a_users_codec(follow):
    run, _ = follow("own_codec")
    assert (run.summary["accuracy"] > 0.8, run.summary["up_bytes"]) == (True, 150 * (2 + 4 + 650))


def test_a_users_clustering_finds_the_two_groups(follow):
    run, _ = follow("own_clustering")
    found = sorted(cluster["members"] for cluster in run.clusters()["clusters"])
    assert (found, run.summary["client_accuracy"] > 0.8) == ([[0, 2, 4, 6, 8, 10], [1, 3, 5, 7, 9, 11]], True)


def test_a_users_algorithm(follow):
    run, _ = follow("own_algorithm")
    plain = fedplat.simulate("experiment.toml", overrides={"strategy.objective.beta": 0.0, "output.report": False})
    assert run.summary["loss"] < 0.9 * plain.summary["loss"]


def test_moon(follow):
    run, _ = follow("moon")
    assert (run.summary["engine"], run.summary["accuracy"] > 0.8) == ("sequential", True)


def test_the_page_has_every_example():
    listed = re.findall(r"(?m)^cd (\w+)$", (EXAMPLES / "README.md").read_text())
    assert sorted(listed) == sorted(path.name for path in EXAMPLES.glob("[a-z]*") if path.is_dir())


def services():
    return yaml.safe_load((PACKAGING / "compose.yaml").read_text())["services"]


def mounts(service):
    """By its place in the container, each volume's name or file's path."""
    return {place: source for source, place, *_ in (entry.split(":") for entry in service["volumes"])}


def test_the_packaged_commands_and_options_exist():
    pages = (EXAMPLES / "README.md").read_text() + (EXAMPLES.parent / "docs/guides/operations.md").read_text()
    scripts = re.findall(r"(?ms)^```(?:sh|ini)\n(.*?)^```", pages)
    text = "\n".join([*scripts, *(file.read_text() for file in PACKAGING.iterdir() if file.is_file())])
    # What comes before the command may be the name of the image.
    before = r"(?:^ *(?:fedplat )?|exec (?:hub )?|/bin/|-c ')"
    lines = re.findall(rf"(?m){before}fedplat (\w[^>|\n]*)", text)
    found = [shlex.split(line, comments=True) for line in lines]
    found += [own["healthcheck"]["test"][2:] for own in services().values() if "healthcheck" in own]
    commands = typer.main.get_group(app).commands
    for name, *arguments in found:
        commands[name].make_context(name, arguments)
    assert {name for name, *_ in found} >= {"hub", "invite", "enrol", "site", "submit", "status"}


def test_a_containers_site_shares_only_its_own_token_with_the_hub_and_nothing_with_another():
    every = services()
    held = {name: {*mounts(own).values(), *own.get("networks", ())} for name, own in every.items()}
    for site in CLINICS:
        assert held[site] & held["hub"] == {f"{site}-token", site}
        assert site not in mounts(every["hub"]).values()
        assert all(held[site] & held[other] == {"./start-site.sh"} for other in CLINICS if other != site)
    assert all((PACKAGING / source).is_file() for own in held.values() for source in own if "/" in source)


def test_the_image_is_given_all_that_the_wheel_is_built_from():
    wheel = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]
    patterns = re.findall(r"(?m)^!(.+)", (EXAMPLES.parent / ".dockerignore").read_text())
    sent = {path for pattern in patterns for path in EXAMPLES.parent.glob(pattern)}
    assert {EXAMPLES.parent / name for name in (*wheel["packages"], *wheel["force-include"])} <= sent


@pytest.mark.slow
def test_the_compose_files_commands_work_without_containers():
    every, address = services(), f"127.0.0.1:{free_port()}"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def start(name, command=None):
        """Each service has a folder that stands for its root, with links for what is mounted."""
        service, root = every[name], Path("roots", name).absolute()
        for place, source in mounts(service).items():
            if not (link := root / place[1:]).exists():
                target = PACKAGING / source if "/" in source else Path("volumes", source).absolute()
                target.exists() or target.mkdir(parents=True)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        (folder := root / service.get("working_dir", "/var/lib/fedplat")[1:]).mkdir(exist_ok=True)
        local = {"hub:9460": address, "10001:10001": f"{os.getuid()}:{os.getgid()}"}
        words = [f"{root}{word}" if word[0] == "/" else local.get(word, word) for word in command or service["command"]]
        with Path(f"{name}.log").open("a") as log:
            return subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)

    (submit,) = re.findall(r"docker compose exec hub (.+)", (EXAMPLES / "README.md").read_text())
    for job in (1, 2):
        assert start("prepare").wait(PATIENCE_S) == 0, Path("prepare.log").read_text()
        with ExitStack() as stack:
            running = {name: stack.enter_context(start(name)) for name in ("hub", *CLINICS)}
            for process in running.values():
                stack.callback(process.terminate)
            until(lambda: status_of("volumes/hub/hub"), Path("hub.log").read_text)
            stack.callback((submitting := start("hub", submit.split())).kill)
            assert submitting.wait(PATIENCE_S) == 0, Path("hub.log").read_text()
            assert [start(name, every[name]["healthcheck"]["test"][1:]).wait() for name in running] == [0] * 4
        assert [process.returncode for process in running.values()] == [130] * 4
        assert fedplat.load_run(f"volumes/hub/hub/runs/{job}").summary["client_accuracy"] > 0.75
    for site in CLINICS:
        assert Path(f"{site}.log").read_text().count("Enrolled as") == 1
        assert Path(f"volumes/{site}-token/token").read_text().strip() not in Path("hub.log").read_text()
        assert [file.stem for file in Path(f"volumes/{site}-data").iterdir()] == [site]
