"""Conversion between frames and the sample arrays of TIFF and FITS files, which may have any dtype and range."""

from dataclasses import replace

import numpy as np

from realatm.media.frame import Frame
from realatm.media.image.nodata import (
    MissingSamples,
    fill_missing_samples,
    find_missing_samples,
    reinsert_missing_samples,
)
from realatm.media.image.value_range import ValueRange


def convert_to_frame(
    samples: np.ndarray, alpha: np.ndarray | None = None, value_range: ValueRange | None = None, nodata_tag: str = ""
) -> Frame:
    """Convert a file's ``samples``, ``(H, W, 1 or 3)`` of any dtype, to a frame.

    No-data samples are interpolated, and recorded in ``Frame.missing``.

    Args:
        alpha: The opacity, ``(H, W, 1)``, which is not rescaled.
        value_range: Normalizes ``samples`` to [0, 1]. If None, uint8 and uint16 are unchanged, and other dtypes are
            normalized by their own range.
        nodata_tag: The no-data value that the file declares, as text, or empty.
    """
    mask = find_missing_samples(samples, nodata_tag)
    if value_range is None and samples.dtype.name in ("uint8", "uint16"):
        frame = Frame(samples.astype(samples.dtype.name, copy=False), alpha, nodata_tag=nodata_tag)
    else:
        valid_samples = np.where(mask, samples.dtype.type(0), samples)
        value_range = value_range or ValueRange.from_samples(valid_samples)
        alpha = None if alpha is None else alpha.astype(np.float32)
        frame = Frame(
            value_range.normalize_samples(valid_samples), alpha, value_range=value_range, nodata_tag=nodata_tag
        )
    if not mask.any():
        return frame
    frame = replace(frame, pixels=fill_missing_samples(frame.pixels, mask))
    return frame.with_missing_samples(MissingSamples(mask, samples, is_alpha=alpha is None))


def denormalize_frame(frame: Frame) -> Frame:
    """Invert :func:`convert_to_frame`: return ``frame`` with the dtype, range and no-data values of its file."""
    samples = frame.value_range.denormalize_pixels(frame.pixels) if frame.value_range else frame.pixels
    alpha = None if frame.alpha is None or frame.has_nodata_alpha else frame.alpha.astype(samples.dtype)
    return replace(frame, pixels=reinsert_missing_samples(samples, frame.missing, frame.nodata_tag), alpha=alpha)
