"""Importing this spares a test process the work that no test looks at. It comes before the large imports."""

import gc
import os

# Each core has a worker already, and the threads of a library's pool would only spin beside it.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# At its usual pace, the collector walks the million objects of the imported libraries again and again.
gc.set_threshold(50_000)


def _check_descriptor(descriptor):
    os.fstat(descriptor)


# Only a loss of power would show the difference, and the tests' runs would wait for the disk some 20,000 times.
os.fsync = _check_descriptor
