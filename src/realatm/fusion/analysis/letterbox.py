"""Detection of letterbox and pillarbox bars."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import MIN_FRAME_SIZE

BAR_INTENSITY_TOLERANCE = 0.02  # fraction of the image's value range
MIN_BAR_PIXEL_FRACTION = 0.6  # of the pixels in every line of a bar
MIN_MEDIAN_BAR_PIXEL_FRACTION = 0.97  # of the pixels in a bar's median line
MIN_BAR_EDGE_FRACTION_DECREASE = 0.5  # decrease of the fraction of uniform pixels across a bar's inner edge
SAMPLES_PER_LINE = 96  # approximate number of pixels tested in each row or column


class ActiveArea(NamedTuple):
    """The rows and columns of a frame that remain when its letterbox and pillarbox bars are cropped."""

    rows: slice
    columns: slice


def _measure_bar_thickness(lines: Tensor, tolerance: float) -> int:
    """Return the number of leading ``lines`` that form a letterbox or pillarbox bar, or 0 if there is no bar.

    Args:
        lines: Intensities ``(frame_count, line_count, sample_count)`` of rows or columns.
        tolerance: The maximum difference between a uniform pixel and the bar's intensity, in the unit of ``lines``.
    """
    bar_level = lines[:, 0].median()
    if ((lines[:, 0] - bar_level).abs() <= tolerance).float().mean() <= MIN_BAR_PIXEL_FRACTION:  # fast path: no bar
        return 0
    bar_pixel_fractions = ((lines - bar_level).abs() <= tolerance).all(0).float().mean(1)
    # The threshold tolerates a caption inside the bar.
    thickness = int((bar_pixel_fractions > MIN_BAR_PIXEL_FRACTION).int().cumprod(0).sum())
    if thickness < 2 or thickness + 2 >= len(bar_pixel_fractions):
        return 0
    # A bar ends abruptly along its full length, which distinguishes it from black sky.
    if bar_pixel_fractions[thickness - 2] - bar_pixel_fractions[thickness + 1] < MIN_BAR_EDGE_FRACTION_DECREASE:
        return 0
    return thickness if bar_pixel_fractions[:thickness].median() > MIN_MEDIAN_BAR_PIXEL_FRACTION else 0


def _find_active_range(lines: Tensor, tolerance: float) -> slice:
    """Return the range of ``lines`` between the letterbox or pillarbox bars at both ends.

    The full range is returned if fewer than ``MIN_FRAME_SIZE`` lines, or less than a fifth of them, would remain.
    ``lines`` ``(frame_count, line_count, sample_count)`` and ``tolerance`` are as in :func:`_measure_bar_thickness`.
    """
    line_count = lines.shape[1]
    start = _measure_bar_thickness(lines, tolerance)
    stop = line_count - _measure_bar_thickness(lines.flip(1), tolerance)
    return slice(start, stop) if stop - start >= max(MIN_FRAME_SIZE, line_count // 5) else slice(0, line_count)


def detect_active_area(frames: Sequence[Tensor]) -> ActiveArea:
    """Return the area inside the letterbox and pillarbox bars that are common to all ``frames``.

    ``frames`` are the input pixels ``(H, W, C)`` of one shot. Pixel values are integers, or floats in [0, 1].
    """
    height, width = frames[0].shape[:2]
    x_stride, y_stride = max(width // SAMPLES_PER_LINE, 1), max(height // SAMPLES_PER_LINE, 1)
    rows = torch.stack([frame[:, ::x_stride].float().mean(2) for frame in frames])
    tolerance = BAR_INTENSITY_TOLERANCE * float(rows.max() - rows.min())
    active_rows = _find_active_range(rows, tolerance)
    columns = torch.stack([frame[active_rows][::y_stride].float().mean(2) for frame in frames])
    active_columns = _find_active_range(columns.mT, tolerance)
    if active_columns != slice(0, width):  # pillarbox bars can mask the edge of the letterbox bars
        cropped_rows = rows[..., active_columns.start // x_stride + 1 : active_columns.stop // x_stride]
        active_rows = _find_active_range(cropped_rows, tolerance)
    return ActiveArea(active_rows, active_columns)
