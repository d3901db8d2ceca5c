"""What the parent of the tests' processes imports once, so that none of them has to."""

import gc
import importlib

import tests.thrift  # noqa: F401

for name in (
    *("fedplat.runner.site", "fedplat.runner.deployed", "fedplat.flower.node.loop", "fedplat.cli.main"),
    *("fedplat.api.serve", "fedplat.api.join", "fedplat.api.edge", "fedplat.api.simulate", "fedplat.api.keys"),
    *(
        "fedplat.flower.server.endpoint",
        "fedplat.services.preloaded",
        "sklearn.datasets",
        "torch.fx.experimental.symbolic_shapes",
        "tests.processes",
    ),
):
    importlib.import_module(name)

# A collection in a child would write to every object, and so copy all the memory that it shares with its parent.
gc.freeze()
