"""No-data samples: detection, interpolation before inference, and reinsertion into the output."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

MIN_FILL_MAGNITUDE = 1e19
"""Floats of at least this magnitude, such as netCDF's fill value 9.97e36, are treated as undeclared no-data values."""
MAX_FILL_VALUE_COUNT = 8
"""If more distinct values than this exceed ``MIN_FILL_MAGNITUDE``, they are treated as measurements."""
CONVENTIONAL_FILL_VALUES = (-9999, -32767, -32768, -99999, -(2**31) + 1, -(2**31))
"""Common undeclared no-data values. Each applies only if all other samples of the frame exceed half of that value."""


@dataclass(frozen=True)
class MissingSamples:
    """The no-data samples of one frame.

    Args:
        mask: ``(H, W, C)``, true where a sample is missing.
        values: The file's samples, ``(H, W, C)``. Only those under ``mask`` are used.
        is_alpha: Whether the frame's alpha channel was derived from ``mask`` rather than read from the file.
    """

    mask: np.ndarray
    values: np.ndarray
    is_alpha: bool

    def transform_arrays(self, transform: Callable[[np.ndarray], np.ndarray]) -> MissingSamples:
        """Return a copy with a geometric ``transform`` applied to ``mask`` and ``values``."""
        return replace(self, mask=transform(self.mask), values=transform(self.values))


def parse_nodata_value(text: str, dtype: np.dtype) -> np.generic | None:
    """Return the no-data tag ``text`` as a ``dtype`` scalar, or None if it is not a number that ``dtype`` can store."""
    try:
        number = int(text) if text.lstrip("-").isdigit() else float(text.replace(",", "."))
        with np.errstate(over="ignore"):
            value = dtype.type(number)
    except ValueError, OverflowError:
        return None
    return value if dtype.kind == "f" or value == number else None


def find_missing_samples(samples: np.ndarray, nodata_tag: str) -> np.ndarray:
    """Return a boolean mask with the shape of ``samples``, ``(H, W, C)``, that is true for no-data samples.

    A no-data sample is NaN, infinite, an undeclared fill value, or the value in the text ``nodata_tag``, if not empty.
    """
    mask = ~np.isfinite(samples)
    if (value := parse_nodata_value(nodata_tag, samples.dtype)) is not None:
        mask |= samples == value
    if samples.dtype.kind == "f":
        magnitude = np.abs(samples)
        exceeds_threshold = ~mask & (magnitude >= np.float64(MIN_FILL_MAGNITUDE))
        has_few_values = len(np.unique(samples[exceeds_threshold])) <= MAX_FILL_VALUE_COUNT
        mask |= exceeds_threshold if has_few_values else magnitude == np.finfo(samples.dtype).max
    if samples.dtype.kind != "u":
        min_value = samples.min(where=~mask, initial=0).item()
        if min_value in CONVENTIONAL_FILL_VALUES:
            is_min = samples == min_value
            # A fill value is an outlier. If other samples are close to it, it is the minimum of the measurements.
            if samples.min(where=~(mask | is_min), initial=0) > min_value / 2:
                mask |= is_min
    return mask


def _interpolate_plane(weighted_plane: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return a plane, ``(H, W)``, with its gaps filled by pull-push interpolation (Gortler et al., 1996).

    ``weight`` is the confidence in [0, 1], and ``weighted_plane`` is the plane multiplied by ``weight``. Both are
    float32 ``(H, W)``.
    """
    import cv2

    if weight.min() >= 1 or weight.size == 1:
        return weighted_plane / np.maximum(weight, 1e-12)
    coarse_weighted_plane, coarse_weight = cv2.pyrDown(weighted_plane), cv2.pyrDown(weight)
    gain = 4 / np.maximum(4 * coarse_weight, 1)  # one valid sample in four gives full confidence
    coarse_plane = _interpolate_plane(coarse_weighted_plane * gain, coarse_weight * gain)
    return weighted_plane + (1 - weight) * cv2.pyrUp(coarse_plane, dstsize=weight.shape[::-1])


def fill_missing_samples(pixels: np.ndarray, mask: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """Return ``pixels`` with the samples under ``mask`` interpolated, so that they form no artificial edges.

    Args:
        pixels: ``(H, W, C)``, unsigned integers or floats in [0, 1]. The result has the same shape and dtype.
        mask: ``(H, W, 1 or C)``, true where a sample is missing.
        previous: The previous frame's pixels, ``(H, W, C)``. If given, only the difference between the two frames is
            interpolated, which preserves the scene's texture.
    """
    mask = np.broadcast_to(mask, pixels.shape)
    base = np.zeros(pixels.shape, np.float32) if previous is None else previous.astype(np.float32)
    difference = np.where(mask, 0, pixels - base).astype(np.float32)
    for channel in range(pixels.shape[2]):
        weight = (~mask[..., channel]).astype(np.float32)
        base[..., channel] += _interpolate_plane(np.ascontiguousarray(difference[..., channel]), weight)
    filled_pixels = base.clip(0, 1) if pixels.dtype.kind == "f" else np.rint(base).clip(0, np.iinfo(pixels.dtype).max)
    return np.where(mask, filled_pixels.astype(pixels.dtype), pixels)


def reinsert_missing_samples(samples: np.ndarray, missing: MissingSamples | None, nodata_tag: str) -> np.ndarray:
    """Return ``samples``, ``(H, W, C)`` in the file's units, with the original values of ``missing`` reinserted.

    A valid sample that equals the no-data value ``nodata_tag`` is offset slightly, so that readers do not mask it.
    """
    value = parse_nodata_value(nodata_tag, samples.dtype)
    if value is not None and np.isfinite(value):
        if samples.dtype.kind == "f":
            # GDAL treats floats within a few ULPs as equal, and denormals may be flushed to zero.
            step = max(abs(value.item()) * 1e-6, np.finfo(np.float32).tiny.item())
            adjacent_value = value.item() + (-step if value.item() > 0 else step)
        else:
            adjacent_value = value.item() + (-1 if value.item() > 0 else 1)
        samples = np.where(samples == value, samples.dtype.type(adjacent_value), samples)
    return samples if missing is None else np.where(missing.mask, missing.values.astype(samples.dtype), samples)
