"""Federated learning for fleets of unequal clients.

The names in `__all__` and in `fedplat.parts` are public. Each is imported on first use, so that importing
fedplat does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from fedplat.core.errors import DivergedError, FedplatError, InputError, RunError
from fedplat.core.version import __version__

if TYPE_CHECKING:
    from fedplat.experiments.api import simulate
    from fedplat.experiments.bundles import make_keys, revoke
    from fedplat.experiments.edging import edge
    from fedplat.experiments.hosting import flower_grid
    from fedplat.experiments.joining import join
    from fedplat.experiments.serving import launch, serve
    from fedplat.experiments.stock import flower_apps
    from fedplat.experiments.suites.benchmarking import bench
    from fedplat.experiments.tools.applying import evaluate, predict
    from fedplat.experiments.tools.calibrating import calibrate
    from fedplat.experiments.tools.exporting import export
    from fedplat.experiments.tools.inspecting import inspect
    from fedplat.experiments.tools.profiling import profile
    from fedplat.reports.page import report
    from fedplat.reports.run import Run, load_run
    from fedplat.reports.status import status
    from fedplat.reports.suites.comparison import Comparison, load_suite
    from fedplat.server.course import Round

__all__ = [
    "Comparison",
    "DivergedError",
    "FedplatError",
    "InputError",
    "Round",
    "Run",
    "RunError",
    "__version__",
    "bench",
    "calibrate",
    "edge",
    "evaluate",
    "export",
    "flower_apps",
    "flower_grid",
    "inspect",
    "join",
    "launch",
    "load_run",
    "load_suite",
    "make_keys",
    "predict",
    "profile",
    "report",
    "revoke",
    "serve",
    "simulate",
    "status",
]

_HOMES = {
    "Comparison": "reports.suites.comparison",
    "Round": "server.course",
    "Run": "reports.run",
    "bench": "experiments.suites.benchmarking",
    "calibrate": "experiments.tools.calibrating",
    "evaluate": "experiments.tools.applying",
    "export": "experiments.tools.exporting",
    "inspect": "experiments.tools.inspecting",
    "predict": "experiments.tools.applying",
    "profile": "experiments.tools.profiling",
    "flower_apps": "experiments.stock",
    "flower_grid": "experiments.hosting",
    "edge": "experiments.edging",
    "join": "experiments.joining",
    "launch": "experiments.serving",
    "load_run": "reports.run",
    "load_suite": "reports.suites.comparison",
    "make_keys": "experiments.bundles",
    "report": "reports.page",
    "revoke": "experiments.bundles",
    "serve": "experiments.serving",
    "simulate": "experiments.api",
    "status": "reports.status",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fedplat' has no attribute {name!r}")
        return getattr(importlib.import_module(f"fedplat.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
