"""The noise control: raw frames plus noise, which shows how much a no-reference metric rewards noise alone."""

import numpy as np

from realatm.media.frame import from_float, to_float

RAW_INPUT, NOISE_CONTROL = "raw input", "raw + noise"
"""The labels of the raw frames and of the noise control in result tables."""
NOISE_CONTROL_SIGMA = 2 / 255  # on a [0, 1] scale


def add_control_noise(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``pixels``, ``(H, W, C)``, plus achromatic Gaussian noise, with the same shape and dtype."""
    noise = rng.standard_normal((*pixels.shape[:2], 1), np.float32) * NOISE_CONTROL_SIGMA
    return from_float(to_float(pixels) + noise, pixels.shape[2], pixels.dtype)
