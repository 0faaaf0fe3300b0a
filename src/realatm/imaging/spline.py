"""The spline warp as a Numba loop. OpenCV has no such kernel, and composing it of linear warps takes twice as long."""

import numpy as np
import torch
from torch import Tensor

from realatm.imaging.compilation import compile_loop

MAX_DISPLACEMENT_PIXELS = np.float32(1e6)  # replaces larger or non-finite flow, which would overflow an int32 index


@compile_loop()
def _warp_planes(coefficients: np.ndarray, flow: np.ndarray, output: np.ndarray) -> None:
    """Fill ``output`` ``(C, h, w)`` by evaluating the cubic O-MOMS spline of ``coefficients`` ``(C, H, W)``.

    ``flow`` ``(2, h, w)`` is the displacement of each output pixel, in pixels, x first. The border is mirrored.
    """
    channel_count, height, width = coefficients.shape
    output_width = output.shape[2]
    f32, unsigned = np.float32, np.uint32  # Numba skips its check for negative indices on unsigned ones
    weights = np.empty((2, 4, output_width), np.float32)  # axis (x, y), tap, pixel of the current row
    indices = np.empty((2, 4, output_width), np.uint32)
    for y in range(output.shape[1]):
        for axis in range(2):
            size = np.int32(height if axis else width)
            for x in range(output_width):
                shift = flow[axis, y, x] if abs(flow[axis, y, x]) < MAX_DISPLACEMENT_PIXELS else MAX_DISPLACEMENT_PIXELS
                t = shift - np.floor(shift)
                s = f32(1) - t
                first, fourth = s * (s * s * f32(1 / 6) + f32(1 / 42)), t * (t * t * f32(1 / 6) + f32(1 / 42))
                second = f32(3) * fourth - t * t + f32(13 / 21)
                weights[axis, 0, x], weights[axis, 1, x] = first, second
                weights[axis, 2, x], weights[axis, 3, x] = f32(1) - first - second - fourth, fourth
                indices[axis, 0, x] = np.int32(np.floor(shift)) + (y if axis else x) - 1
            for x in range(output_width):
                start = np.int32(indices[axis, 0, x])
                for tap in range(4):
                    index = start + tap
                    if not 0 <= index < size:  # mirror the border
                        index %= 2 * size
                        index = min(index, 2 * size - 1 - index)
                    indices[axis, tap, x] = index
        for channel in range(channel_count):
            plane = coefficients[channel]
            for x in range(output_width):
                total = f32(0)
                for i in range(4):
                    row_total = f32(0)
                    for j in range(4):
                        row_total += weights[0, j, x] * plane[indices[1, i, x], indices[0, j, x]]
                    total += weights[1, i, x] * row_total
                output[channel, y, unsigned(x)] = total


def warp_spline(coefficients: Tensor, flow: Tensor) -> Tensor:
    """Return the cubic O-MOMS spline of ``coefficients`` ``(B, C, H, W)``, warped by ``flow``, as ``(B, C, h, w)``.

    ``flow`` is ``(B, 2, h, w)`` in pixels, x first. The border is mirrored.
    """
    output = torch.empty(*coefficients.shape[:2], *flow.shape[2:])
    for arrays in zip(coefficients.contiguous().numpy(), flow.contiguous().numpy(), output.numpy(), strict=True):
        _warp_planes(*arrays)
    return output
