"""Confidence intervals."""

import numpy as np
from scipy import stats


def compute_wilson_interval(correct_mask: np.ndarray) -> tuple[float, float]:
    """The 95% Wilson interval of the accuracy, for images that were sampled at random."""
    lower, upper = stats.binomtest(int(correct_mask.sum()), len(correct_mask)).proportion_ci(method="wilson")
    return float(lower), float(upper)
