"""Means of per-clip scores, with 95% confidence intervals."""

import numpy as np
from scipy import stats

MIN_CLIP_COUNT = 6  # for a confidence interval
"""With fewer clips, even a difference with the same sign in every clip has p > 0.05 in a two-sided sign test."""
BOOTSTRAP_RESAMPLE_COUNT = 2000
MAX_T_BOUND_MULTIPLE = 2
"""The maximum ratio of the bootstrap's margin to Student's t margin. Nearly equal scores would make it unbounded."""
Scores = dict[str, dict[str, float]]
"""Scores by clip name, then by metric name."""
Estimate = dict[str, float | None]
"""The keys are ``mean``, ``low`` and ``high`` (None without an interval), and ``clips``, the sample size."""


def _compute_confidence_bounds(values: np.ndarray) -> tuple[float, float] | None:
    """Return the 95% ``(lower, upper)`` bounds of the mean of ``values``, ``(N,)``, or None if too many are equal.

    Each bound is the wider of Student's t bound and the studentized bootstrap's (Efron, 1981). The t interval is exact
    for normal scores. The bootstrap accounts for skewed scores, for which the t interval's coverage is too low.
    """
    sample_size, mean, std = len(values), values.mean(), values.std(ddof=1)
    resamples = np.random.default_rng(0).choice(values, (BOOTSTRAP_RESAMPLE_COUNT, sample_size))
    has_variance = np.ptp(resamples, axis=1) > 0
    if has_variance.mean() < 0.975:  # constant resamples fill a 2.5% tail, so its quantile is undefined
        return None
    pivots = (resamples[has_variance].mean(1) - mean) / resamples[has_variance].std(1, ddof=1)
    t_bound = stats.t.ppf(0.975, sample_size - 1) / np.sqrt(sample_size)
    lower_pivot, upper_pivot = np.quantile(pivots, [0.025, 0.975])
    lower_margin, upper_margin = np.clip([upper_pivot, -lower_pivot], t_bound, MAX_T_BOUND_MULTIPLE * t_bound) * std
    return float(mean - lower_margin), float(mean + upper_margin)


def estimate_confidence_interval(values: list[float]) -> Estimate:
    """Return the mean of ``values``, one per clip, with a 95% interval if there are ``MIN_CLIP_COUNT`` or more."""
    low, high = (len(values) >= MIN_CLIP_COUNT and _compute_confidence_bounds(np.array(values))) or (None, None)
    return {"mean": float(np.mean(values)), "low": low, "high": high, "clips": len(values)}


def subtract_scores(scores: Scores, baseline: Scores) -> Scores:
    """Return ``scores`` minus ``baseline``, for the clips and metrics that both contain."""
    return {
        clip: {name: scores[clip][name] - baseline[clip][name] for name in scores[clip] if name in baseline[clip]}
        for clip in scores
        if clip in baseline
    }


def summarize_scores(scores_by_clip: Scores) -> dict[str, Estimate]:
    """Return each metric's mean and confidence interval over the clips that have that metric."""
    metric_names = dict.fromkeys(name for scores in scores_by_clip.values() for name in scores)
    return {
        name: estimate_confidence_interval([scores[name] for scores in scores_by_clip.values() if name in scores])
        for name in metric_names
    }
