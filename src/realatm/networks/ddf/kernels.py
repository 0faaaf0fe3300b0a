"""The CPU backend of the DDF operator: Numba loops over channels-last arrays, which need no C++ compiler.

The loops use the notation of ``operator``: features ``x`` and output ``y`` ``(B, H, W, C)``, spatial filters ``s``
``(B, H, W, 9)``, and channel filters ``k`` ``(B, 9, C)``. A ``d`` prefix marks a gradient.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from realatm.imaging.compilation import compile_loop

_workqueue_lock = threading.Lock()


@cache
def _compile_loops(channel_count: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """Return the DDF operator's forward and backward Numba functions for features of ``channel_count`` channels.

    A compile-time constant ``channel_count`` lets LLVM vectorize the innermost loop.
    """

    @compile_loop(parallel=True)
    def compute_output(x: np.ndarray, s: np.ndarray, k: np.ndarray, zero_row: np.ndarray, y: np.ndarray) -> None:
        """Write ``x``, filtered by ``s`` and ``k``, to ``y``.

        ``x`` and ``y`` are ``(B, H, W, C)``, ``s`` is ``(B, H, W, 9)`` and ``k`` is ``(B, 9, C)``. ``zero_row``
        ``(W, C)`` is the padding above and below the image.
        """
        batch_size, height, width, _ = s.shape
        for row in numba.prange(batch_size * height):
            b, i = row // height, row % height
            row0, row1, row2 = x[b, i - 1] if i else zero_row, x[b, i], x[b, i + 1] if i + 1 < height else zero_row
            f, y_row = k[b], y[b, i]
            for j in range(width):
                w = s[b, i, j]
                left, right = max(j - 1, 0), min(j + 1, width - 1)
                has_left, has_right = np.float32(j > 0), np.float32(j + 1 < width)
                w0, w3, w6, w1, w4, w7 = w[0] * has_left, w[3] * has_left, w[6] * has_left, w[1], w[4], w[7]
                w2, w5, w8 = w[2] * has_right, w[5] * has_right, w[8] * has_right
                for c in range(channel_count):
                    y_row[j, c] = (
                        (w0 * f[0, c] * row0[left, c] + w1 * f[1, c] * row0[j, c] + w2 * f[2, c] * row0[right, c])
                        + (w3 * f[3, c] * row1[left, c] + w4 * f[4, c] * row1[j, c] + w5 * f[5, c] * row1[right, c])
                        + (w6 * f[6, c] * row2[left, c] + w7 * f[7, c] * row2[j, c] + w8 * f[8, c] * row2[right, c])
                    )

    @compile_loop(parallel=True)
    def compute_gradients(
        x: np.ndarray, s: np.ndarray, k: np.ndarray, dy: np.ndarray, dx: np.ndarray, ds: np.ndarray, dk: np.ndarray
    ) -> None:
        """Write the gradients of ``x``, ``s`` and ``k`` to ``dx``, ``ds`` and ``dk``, given the output gradient ``dy``.

        ``x``, ``dx`` and ``dy`` are ``(B, H, W, C)``, ``s`` and ``ds`` are ``(B, H, W, 9)``, and ``k`` is
        ``(B, 9, C)``. ``dk`` ``(B, H, 9, C)`` holds one partial sum per image row. ``ds`` and ``dk`` must start as
        zeros.
        """
        # No two threads add to the same element, so the result is bitwise independent of the thread count.
        batch_size, height, width, _ = s.shape
        for row in numba.prange(batch_size * height):
            b, i = row // height, row % height
            dx[b, i] = 0
            for r in range(3):
                f, df = k[b, 3 * r : 3 * r + 3], dk[b, i, 3 * r : 3 * r + 3]
                output_row = i + 1 - r  # it reads input row i through filter row r
                if output_row < 0 or output_row >= height:
                    continue
                dy_row, w, dw = dy[b, output_row], s[b, output_row, :, 3 * r :], ds[b, output_row, :, 3 * r :]
                x_row, dx_row = x[b, i], dx[b, i]
                for j in range(width):
                    left, right = max(j - 1, 0), min(j + 1, width - 1)
                    w0, w1, w2 = w[right, 0] * np.float32(right > j), w[j, 1], w[left, 2] * np.float32(left < j)
                    sum0 = sum1 = sum2 = x.dtype.type(0)
                    for c in range(channel_count):
                        value, dy0, dy1, dy2 = x_row[j, c], dy_row[right, c], dy_row[j, c], dy_row[left, c]
                        p0, p1, p2 = dy0 * f[0, c], dy1 * f[1, c], dy2 * f[2, c]
                        dx_row[j, c] += w0 * p0 + w1 * p1 + w2 * p2
                        sum0, sum1, sum2 = sum0 + value * p0, sum1 + value * p1, sum2 + value * p2
                        df[0, c] += w0 * dy0 * value
                        df[1, c] += w1 * dy1 * value
                        df[2, c] += w2 * dy2 * value
                    dw[j, 1] = sum1
                    if right > j:
                        dw[right, 0] = sum0
                    if left < j:
                        dw[left, 2] = sum2

    return compute_output, compute_gradients


def _run_numba_kernel(loop: Callable[..., None], *tensors: Tensor) -> None:
    """Call ``loop`` on NumPy views of ``tensors``, with PyTorch's thread count."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # Numba's start-up resets the OpenMP pool that it shares with PyTorch
        torch.set_num_threads(thread_count)
    # Numba's fallback thread pool aborts the process if two threads enter it at once.
    with _workqueue_lock if numba.threading_layer() == "workqueue" else nullcontext():
        loop(*(tensor.detach().numpy() for tensor in tensors))


class _DDFFunction(torch.autograd.Function):
    """The autograd function that runs the Numba forward and backward loops."""

    @staticmethod
    def forward(context: Any, x: Tensor, s: Tensor, k: Tensor) -> Tensor:
        """Return ``x`` ``(B, H, W, C)`` filtered by ``s`` ``(B, H, W, 9)`` and ``k`` ``(B, 9, C)``."""
        x, s, k = x.contiguous(), s.contiguous(), k.contiguous()
        context.save_for_backward(x, s, k)
        y = torch.empty_like(x)
        compute_output, _ = _compile_loops(x.shape[3])
        _run_numba_kernel(compute_output, x, s, k, x.new_zeros(x.shape[2:]), y)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of ``x``, ``s`` and ``k``, in their shapes, for ``dy`` ``(B, H, W, C)``."""
        x, s, k = context.saved_tensors
        dx, ds, dk = torch.empty_like(x), torch.zeros_like(s), x.new_zeros(*x.shape[:2], 9, x.shape[3])
        _, compute_gradients = _compile_loops(x.shape[3])
        _run_numba_kernel(compute_gradients, x, s, k, dy.contiguous(), dx, ds, dk)
        return dx, ds, dk.sum(1)


def apply_ddf_numba(x: Tensor, spatial_filters: Tensor, channel_filters: Tensor) -> Tensor:
    """Return the filtered CPU features ``x`` ``(B, C, H, W)``. Half-precision input is accumulated in float32.

    ``spatial_filters`` is ``(B, 9, H, W)`` and ``channel_filters`` is ``(B, C, 9)``.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    y = _DDFFunction.apply(
        x.to(dtype).permute(0, 2, 3, 1), spatial_filters.to(dtype).permute(0, 2, 3, 1), channel_filters.to(dtype).mT
    )
    return y.permute(0, 3, 1, 2).to(x.dtype)


@compile_loop()
def _standardize_rows(taps: np.ndarray, epsilon: float, output: np.ndarray) -> None:
    """Write each row of ``taps`` ``(N, 9)`` to ``output`` with zero mean and unit unbiased standard deviation.

    ``N`` is the number of filters. ``epsilon`` is added to the variance.
    """
    for row in range(len(taps)):
        mean = variance = taps.dtype.type(0)
        for tap in range(9):
            mean += taps[row, tap]
        mean *= taps.dtype.type(1 / 9)
        for tap in range(9):
            variance += (taps[row, tap] - mean) ** 2
        scale = taps.dtype.type(1) / np.sqrt(variance / taps.dtype.type(8) + taps.dtype.type(epsilon))
        for tap in range(9):
            output[row, tap] = (taps[row, tap] - mean) * scale


def standardize_filters_numba(taps: Tensor, epsilon: float) -> Tensor:
    """Return ``taps`` ``(B, 9, H, W)`` standardized over axis 1, with ``epsilon`` added to the variance."""
    rows = taps.permute(0, 2, 3, 1).contiguous()
    output = torch.empty_like(rows)
    _standardize_rows(rows.view(-1, 9).numpy(), epsilon, output.view(-1, 9).numpy())
    return output.permute(0, 3, 1, 2)
