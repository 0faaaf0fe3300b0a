"""Numba loops over float32 planes ``(C, H, W)``, for the operators that OpenCV lacks or computes slowly.

Numba skips its check for negative indices on unsigned ones, which lets the inner loops vectorize.
"""

import numpy as np
from numpy import float32, int32, uintp

from realatm.imaging.compilation import compile_loop


@compile_loop()
def warp_planes_bilinear(image: np.ndarray, flow: np.ndarray, zero_border: bool, output: np.ndarray) -> None:
    """Fill ``output`` ``(C, h, w)`` by sampling ``image`` ``(C, H, W)`` at each pixel plus ``flow``.

    The indices and weights of a row are computed once for all channels.

    Args:
        flow: Displacements ``(2, h, w)`` in pixels, x first.
        zero_border: Whether values outside ``image`` are zero. Otherwise the edge pixels are replicated.
    """
    channel_count, height, width = image.shape
    output_width = output.shape[2]
    planes = image.reshape(channel_count, height * width)
    indices, weights = np.empty((4, output_width), np.uint32), np.empty((4, output_width), float32)
    for y in range(output.shape[1]):
        for x in range(output_width):
            left, right, left_weight, right_weight = _compute_linear_taps(x, flow[0, y, x], width, zero_border)
            top, bottom, top_weight, bottom_weight = _compute_linear_taps(y, flow[1, y, x], height, zero_border)
            indices[0, x], weights[0, x] = top * width + left, top_weight * left_weight
            indices[1, x], weights[1, x] = top * width + right, top_weight * right_weight
            indices[2, x], weights[2, x] = bottom * width + left, bottom_weight * left_weight
            indices[3, x], weights[3, x] = bottom * width + right, bottom_weight * right_weight
        for channel in range(channel_count):
            plane, row = planes[channel], output[channel, y]
            for x in range(output_width):
                total = float32(0)
                for tap in range(4):
                    total += weights[tap, x] * plane[indices[tap, x]]
                row[x] = total


@compile_loop()
def _compute_linear_taps(
    index: int, shift: float, size: int, zero_border: bool
) -> tuple[int32, int32, float32, float32]:
    """Return the two indices around ``index + shift``, clamped to an axis of ``size`` pixels, and their weights.

    ``shift`` is in pixels. With ``zero_border``, an index that was clamped has weight 0.
    """
    position = float32(index) + shift
    position = min(position if position > float32(-1) else float32(-1), float32(size))  # also replaces NaN
    lower = np.floor(position)
    upper, last, fraction = lower + float32(1), float32(size - 1), position - lower
    clamped_lower, clamped_upper = min(max(lower, float32(0)), last), min(upper, last)
    lower_weight = float32(0) if zero_border & (clamped_lower != lower) else float32(1) - fraction
    upper_weight = float32(0) if zero_border & (clamped_upper != upper) else fraction
    return int32(clamped_lower), int32(clamped_upper), lower_weight, upper_weight


@compile_loop()
def pool_plane_products(image: np.ndarray, error: np.ndarray, output: np.ndarray) -> None:
    """Fill ``output`` ``(6, H/2, W/2)`` with the 2×2 block means of the products xx, xy, yy, xe, ye and ee.

    x and y are the horizontal and vertical central differences of ``image`` ``(H, W)``, and e is ``error`` ``(H, W)``.
    """
    height, width = image.shape
    dx, dy = np.empty((2, width), float32), np.empty((2, width), float32)
    for y in range(height // 2):
        for offset in range(2):
            index = 2 * y + offset
            above, row, below = image[max(index - 1, 0)], image[index], image[min(index + 1, height - 1)]
            for x in range(width):
                dy[offset, x] = (below[x] - above[x]) * float32(0.5)
            for x in range(width - 2):
                dx[offset, uintp(x + 1)] = (row[uintp(x + 2)] - row[x]) * float32(0.5)
            dx[offset, 0], dx[offset, -1] = (row[1] - row[0]) / 2, (row[-1] - row[-2]) / 2
        e = error[2 * y : 2 * y + 2]
        for channel, (a, b) in enumerate(((dx, dx), (dx, dy), (dy, dy), (dx, e), (dy, e), (e, e))):
            row = output[channel, y]
            for x in range(width // 2):
                left, right = uintp(2 * x), uintp(2 * x + 1)
                upper_sum = a[0, left] * b[0, left] + a[0, right] * b[0, right]
                row[x] = (upper_sum + a[1, left] * b[1, left] + a[1, right] * b[1, right]) * float32(0.25)
