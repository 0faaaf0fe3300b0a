"""The option types and filter kernels that both backends use."""

from functools import lru_cache
from typing import Literal

import numpy as np

Interpolation = Literal["linear", "cubic"]
WarpInterpolation = Interpolation | Literal["spline"]
Resampling = Interpolation | Literal["nearest", "area"]
Border = Literal["edge", "mirror", "zero"]
"""Values outside an image: its edge pixels replicated, its reflection including the edge pixels, or zeros."""

GAUSSIAN_TRUNCATE_SIGMAS = 2.5  # the kernel radius, in standard deviations
SPLINE_POLE = (105**0.5 - 13) / 8  # the pole of the recursive filter that SPLINE_PREFILTER approximates
SPLINE_PREFILTER_RADIUS = 11  # pixels; the taps have decayed to 1e-5 there
_SPLINE_DECAY = SPLINE_POLE ** np.abs(np.arange(-SPLINE_PREFILTER_RADIUS, SPLINE_PREFILTER_RADIUS + 1))
SPLINE_PREFILTER = (_SPLINE_DECAY / _SPLINE_DECAY.sum()).astype(np.float32)
"""Converts pixel values to the coefficients of the cubic O-MOMS spline (Blu et al., 2001)."""


@lru_cache(maxsize=256)
def compute_gaussian_taps(sigma: float) -> np.ndarray:
    """Return a truncated 1-D Gaussian kernel of ``sigma`` pixels that sums to 1. The array is cached, so read-only."""
    radius = max(round(GAUSSIAN_TRUNCATE_SIGMAS * sigma), 1)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return (taps / taps.sum()).astype(np.float32)
