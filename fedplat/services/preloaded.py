"""What the parent of the jobs' processes imports once, so that none of them has to."""

import gc
import importlib

for _name in (
    *("fedplat.services.hub.running", "fedplat.services.site.worker", "fedplat.data.tables.loading"),
    *("torch.fx.experimental.symbolic_shapes", "matplotlib.figure", "sklearn.datasets"),
):
    importlib.import_module(_name)

# A collection in a child would write to every object, and so copy all the memory that it shares with this process.
gc.freeze()
