"""Weighted spatial statistics of ``(B, C, H, W)`` tensors, and weight functions for outlier rejection."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

QUANTILE_SAMPLE_COUNT = 1024  # approximate number of pixels from which a quantile is estimated
EPSILON = 1e-12  # prevents division by zero


def subsample_grid(values: Tensor, sample_count: int = QUANTILE_SAMPLE_COUNT) -> Tensor:
    """Return a strided view of ``values`` ``(B, C, H, W)`` with about ``sample_count`` pixels."""
    stride = max(round(math.sqrt(values.shape[2] * values.shape[3] / sample_count)), 1)
    return values[:, :, stride // 2 :: stride, stride // 2 :: stride]


def compute_weighted_quantiles(values: Tensor, weights: Tensor, probabilities: Iterable[float]) -> list[Tensor]:
    """Return the weighted spatial quantile ``(B, C, 1, 1)`` of ``values`` for each of ``probabilities``.

    ``values`` is ``(B, C, H, W)`` and ``weights`` is ``(B, 1, H, W)``. Both are subsampled by :func:`subsample_grid`.
    """
    values = subsample_grid(values).flatten(2)
    # NumPy's sort uses SIMD, and is faster than PyTorch's on a CPU.
    order = torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()
    sorted_values = values.gather(2, order)
    cumulative_weights = (subsample_grid(weights).flatten(2) + EPSILON).expand_as(order).gather(2, order).cumsum(2)
    indices = ((cumulative_weights < q * cumulative_weights[..., -1:]).sum(2, keepdim=True) for q in probabilities)
    return [sorted_values.gather(2, index)[..., None] for index in indices]


def compute_weighted_quantile(values: Tensor, weights: Tensor, probability: float) -> Tensor:
    """Return the weighted spatial quantile ``(B, C, 1, 1)`` of ``values`` at ``probability``, in [0, 1].

    ``values`` is ``(B, C, H, W)`` and ``weights`` is ``(B, 1, H, W)``.
    """
    return compute_weighted_quantiles(values, weights, [probability])[0]


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the spatial mean ``(B, C, 1, 1)`` of ``values`` ``(B, C, H, W)`` under ``weights`` ``(B, 1, H, W)``."""
    weighted_sum = (values * weights).sum((2, 3), keepdim=True)
    return weighted_sum / (weights.sum((2, 3), keepdim=True) + EPSILON)


def compute_cauchy_weight(squared_error: Tensor, squared_scale: Tensor | float) -> Tensor:
    """Return the elementwise Cauchy weight, for iteratively reweighted least squares.

    The weight is 1 where ``squared_error`` is 0, and 0.5 where ``squared_error`` equals ``squared_scale``.
    """
    return 1 / (1 + squared_error / squared_scale)


def apply_linear_ramp(values: Tensor, start: float, end: float) -> Tensor:
    """Return ``values`` mapped linearly from ``start`` (0) to ``end`` (1), and clamped to [0, 1]."""
    return (values - start).div_(end - start).clamp_(0, 1)
