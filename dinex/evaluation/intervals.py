"""95% confidence intervals for means and proportions."""

import math
import statistics
from collections.abc import Sequence

_Z_95 = 1.959964


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the normal-approximation interval of the mean, or None for fewer than two `values`."""
    if not values:
        return None
    _, interval = combine_estimates([(statistics.fmean(values), compute_mean_variance(values))])
    return interval


def compute_mean_variance(values: Sequence[float]) -> float | None:
    """Return the squared standard error of the mean, or None for fewer than two `values`."""
    return statistics.variance(values) / len(values) if len(values) > 1 else None


def combine_estimates(
    estimates: Sequence[tuple[float, float | None]],
) -> tuple[float, tuple[float, float] | None]:
    """Return the mean of independent (mean, variance) `estimates`, and its interval.

    The interval is None if any variance is None.
    """
    mean = statistics.fmean(value for value, _ in estimates)
    variances = [variance for _, variance in estimates if variance is not None]
    margin = _Z_95 * math.sqrt(sum(variances)) / len(estimates)
    return mean, (mean - margin, mean + margin) if len(variances) == len(estimates) else None


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the Wilson score interval. Importing it from scipy.stats would slow a cached run."""
    center = success_count + _Z_95**2 / 2
    margin = _Z_95 * math.sqrt(
        success_count * (trial_count - success_count) / trial_count + _Z_95**2 / 4
    )
    scale = trial_count + _Z_95**2
    return max(0.0, (center - margin) / scale), min(1.0, (center + margin) / scale)
