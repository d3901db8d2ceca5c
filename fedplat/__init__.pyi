from .api.audit import audit
from .api.bench import bench
from .api.calibrate import calibrate
from .api.edge import edge
from .api.export import export
from .api.flower_apps import flower_apps
from .api.flower_grid import flower_grid
from .api.hub import cancel, hub, invite, jobs, load_test, submit
from .api.inspect import inspect
from .api.join import join
from .api.keys import make_identity, make_keys, revoke
from .api.predict import evaluate, predict
from .api.profile import profile
from .api.report import report
from .api.serve import launch, serve
from .api.simulate import simulate
from .api.site import allow, approve, decline, enrol, preview, renew, site
from .api.status import status
from .core.errors import DivergedError, FedplatError, InputError, RunError
from .core.version import __version__
from .reports.run import Run, load_run
from .reports.suites.comparison import Comparison, load_suite
from .server.run import Round

__all__ = [
    "Comparison",
    "DivergedError",
    "FedplatError",
    "InputError",
    "Round",
    "Run",
    "RunError",
    "__version__",
    "allow",
    "approve",
    "audit",
    "bench",
    "calibrate",
    "cancel",
    "decline",
    "edge",
    "enrol",
    "evaluate",
    "export",
    "flower_apps",
    "flower_grid",
    "hub",
    "inspect",
    "invite",
    "jobs",
    "join",
    "launch",
    "load_run",
    "load_suite",
    "load_test",
    "make_identity",
    "make_keys",
    "predict",
    "preview",
    "profile",
    "renew",
    "report",
    "revoke",
    "serve",
    "simulate",
    "site",
    "status",
    "submit",
]
