"""Procedural foliage, grass and gravel, which are common in long-range imagery but rare in photograph datasets.

When blurred, these textures resemble text. A model that is trained on too few of them hallucinates strokes there.
"""

import cv2
import numpy as np

from realatm.imaging.arrays import resize_array

NOISE_OCTAVE_COUNT = 6
"""The number of noise layers that are summed for a texture's shading. Each has twice the period of the previous one."""
MIN_NOISE_PERIOD_RANGE = (2.0, 7.0)
"""The range from which the period of the finest noise octave is sampled, in pixels."""
LEAF_WIDTH_RANGE = (0.6, 3.0)
"""The median width of the line segments of the dead-leaves model, in pixels."""
MAX_LEAF_COUNT = 6000
"""The maximum number of line segments per texture, which limits the rendering time."""
SUPERSAMPLING_FACTOR = 2
"""The line segments are drawn at this multiple of the output resolution, for antialiasing."""
SHADOW_PROBABILITY = 0.4
"""The probability that a texture's dark regions are compressed to a nearly uniform value."""


def _generate_value_noise(size: int, period: float, aspect_ratio: float, rng: np.random.Generator) -> np.ndarray:
    """Return ``(size, size)`` smooth noise of about unit standard deviation.

    ``period`` is the geometric mean of a noise cell's width and height, in pixels. ``aspect_ratio`` is width / height.
    """
    grid_shape = [round(size / (period * factor)) + 2 for factor in (aspect_ratio**-0.5, aspect_ratio**0.5)]
    return resize_array(rng.standard_normal(grid_shape, np.float32), (size, size), "cubic")


def _generate_billow_shading(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the log luminance of a directionally lit multi-octave billow noise surface with dark valleys.

    The result is ``(size, size)``, with zero mean and unit standard deviation.
    """
    finest_period, aspect_ratio = rng.uniform(*MIN_NOISE_PERIOD_RANGE), np.exp(rng.normal(0, 0.4))
    octave_gain = rng.uniform(0.85, 1.35)
    light_direction = rng.normal(0, 0.35, 2)
    log_luminance = np.zeros((size, size), np.float32)
    for octave in range(NOISE_OCTAVE_COUNT):
        period = finest_period * 2**octave
        height = np.hypot(_generate_value_noise(size, period, aspect_ratio, rng), 0.2)
        slope_y, slope_x = np.gradient(height * period)
        log_luminance += octave_gain**octave * (height + light_direction[0] * slope_y + light_direction[1] * slope_x)
    return (log_luminance - log_luminance.mean()) / log_luminance.std()


def _draw_leaves(log_luminance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``log_luminance``, ``(size, size)``, overlaid with opaque line segments (a dead-leaves model).

    Each segment represents a leaf, a blade of grass or a stone, and has the value at its center plus noise.
    """
    size = len(log_luminance)
    width, elongation = rng.uniform(*LEAF_WIDTH_RANGE), 12 ** rng.random() ** 2
    leaf_count = min(int(rng.uniform(0.2, 1.5) * size**2 / (width**2 * elongation)), MAX_LEAF_COUNT)
    centers = rng.integers(size, size=(leaf_count, 2))
    values = log_luminance[centers[:, 1], centers[:, 0]] + rng.normal(0, rng.uniform(0.2, 0.9), leaf_count)
    widths = SUPERSAMPLING_FACTOR * width * np.exp(rng.normal(0, 0.35, leaf_count))
    angles = rng.uniform(0, np.pi) + rng.normal(0, 2 / elongation, leaf_count)
    half_axes = (np.stack([np.cos(angles), np.sin(angles)], 1) * (widths * (elongation - 1) / 2)[:, None]).round()
    starts, ends = ((SUPERSAMPLING_FACTOR * centers + sign * half_axes).astype(int).tolist() for sign in (-1, 1))
    canvas = resize_array(log_luminance, (SUPERSAMPLING_FACTOR * size, SUPERSAMPLING_FACTOR * size))
    for start, end, value, thickness in zip(starts, ends, values.tolist(), np.ceil(widths).tolist(), strict=True):
        cv2.line(canvas, start, end, (value,), int(thickness))
    return resize_array(canvas, (size, size), "area")


def _compress_shadows(log_luminance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random softplus of ``log_luminance``, of any shape, which makes its dark regions nearly uniform."""
    threshold, knee_width = rng.uniform(-0.7, 1.0), rng.uniform(0.05, 0.3)
    return knee_width * np.logaddexp(0, (log_luminance - threshold) / knee_width) * rng.uniform(1, 2) - 1.5


def generate_foliage_texture(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a float32 ``(size, size, 3)`` image of fine natural texture, in [0, 1]."""
    log_luminance = _draw_leaves(_generate_billow_shading(size, rng), rng)[..., None]
    if rng.random() < SHADOW_PROBABILITY:
        log_luminance = _compress_shadows(log_luminance, rng)
    base_tint, luminance_tint = rng.normal(0, rng.uniform(0, 0.2), (2, 3))
    color_noise = _generate_value_noise(size, size / 6, 1.0, rng)[..., None] * rng.normal(0, 0.04, 3)
    brightness, contrast = rng.uniform(-1.8, 0.5), rng.uniform(0.25, 1.0)
    logits = brightness + log_luminance * contrast + base_tint + 0.2 * log_luminance * luminance_tint + color_noise
    return (1 / (1 + np.exp(-logits))).astype(np.float32)
