"""How large a vector is."""

from __future__ import annotations

import numpy as np

from fedplat.compression.quantisers import Floats


def squared_norm(values: Floats) -> float:
    # einsum stays on this thread. NumPy's BLAS would start threads that compete with torch's.
    return float(np.einsum("i,i", values, values))


def is_tame(values: Floats) -> bool:
    """Whether even the squares are finite, so that no sum over a cohort can overflow."""
    return bool(np.isfinite(squared_norm(values)))
