"""Fits a time to a fixed cost and a cost for each unit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

#: Units for each fixed cost must vary by this factor, or the two costs cannot be told apart.
_LEAST_RANGE = 1.4


class Line(NamedTuple):
    fixed_s: float
    unit_s: float
    #: The deviation of ln(time / fitted time).
    jitter: float
    is_measured: bool


def fit(counts: ArrayLike, units: ArrayLike, times_s: ArrayLike, fixed_share: float) -> Line:
    """times = fixed x counts + unit x units, by relative error. If the split is not to be had, it is `fixed_share`."""
    from scipy.optimize import nnls

    design, times = np.column_stack([counts, units]).astype(float), np.asarray(times_s, float).clip(min=1e-7)
    ratios = design[:, 1] / design[:, 0]
    if is_measured := bool(ratios.max() >= _LEAST_RANGE * ratios.min()):
        costs = nnls(design / times[:, None], np.ones(len(times)))[0]
    else:
        costs = np.array([fixed_share, (1 - fixed_share) / np.median(ratios)])
    residuals = np.log(times / (design @ costs))
    # By medians, so that one hiccup is not taken for jitter.
    middle = np.median(residuals)
    fixed_s, unit_s = costs * np.exp(middle)
    return Line(float(fixed_s), float(unit_s), float(1.4826 * np.median(np.abs(residuals - middle))), is_measured)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
