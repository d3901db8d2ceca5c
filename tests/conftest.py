import functools
import gc
import itertools

import pytest
import sklearn.datasets
import torch
from hypothesis import settings

import fedplat
from tests.processes import Process

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
sklearn.datasets.load_digits = functools.cache(sklearn.datasets.load_digits)


def pytest_collection_finish():
    """All that has been imported by now stays to the end, so the garbage collector need not look at it."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDPLAT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("FEDPLAT_DEBUG", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def simulate(tmp_path):
    """`fedplat.simulate` on a small digits experiment, into a new folder unless one is named."""
    numbers = itertools.count()
    small = {
        "rounds": 3,
        "data": {"clients": 12},
        "model": {"kind": "linear"},
        "engine": {"device": "cpu"},
        "output": {"report": False},
    }

    def run(overrides=None, **arguments):
        arguments.setdefault("out", tmp_path / f"run-{next(numbers)}")
        return fedplat.simulate(small, overrides=overrides, **arguments)

    return run


@pytest.fixture
def start():
    """Starts `fedplat ARGUMENTS...` as a process with the log NAME.log, and kills it after the test."""
    started = []

    def run(name, *arguments, prelude=""):
        started.append(Process(name, arguments, prelude))
        return started[-1]

    yield run
    for process in started:
        process.kill()
