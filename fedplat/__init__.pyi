from .api.calibrate import calibrate
from .api.edge import edge
from .api.export import export
from .api.flower_apps import flower_apps
from .api.flower_grid import flower_grid
from .api.inspect import inspect
from .api.join import join
from .api.keys import make_keys, revoke
from .api.predict import evaluate, predict
from .api.profile import profile
from .api.serve import launch, serve
from .api.simulate import simulate
from .core.errors import DivergedError, FedplatError, InputError, RunError
from .core.version import __version__
from .reports.page import report
from .reports.run import Run, load_run
from .reports.status import status
from .reports.suites.comparison import Comparison, load_suite
from .server.run import Round
from .suites.run import bench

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
