"""Metrics that need no ground truth. Each compares a restoration ``x_hat`` with its input ``y``, ``(B, 3, H, W)``."""

import torch
from kornia.filters import spatial_gradient
from torch import Tensor

from realatm.imaging import blur_image, compute_luma, dilate_image

UNIFORM_PIXEL_FRACTION = 0.2  # of the input's pixels, on which noise is measured
EDGE_PIXEL_FRACTION = 0.1  # of the input's pixels, on which edge gain is measured


def compute_gradient_magnitude(x: Tensor, sigma: float) -> Tensor:
    """Return the Sobel gradient magnitude ``(B, 1, H, W)`` of the luma of ``x``, blurred by ``sigma`` pixels.

    ``x`` is ``(B, 3, H, W)``, and ``sigma`` is the standard deviation of a Gaussian.
    """
    return spatial_gradient(blur_image(compute_luma(x), sigma)).square().sum(2).sqrt()


def compute_top_fraction_mean(values: Tensor, scores: Tensor, fraction: float) -> Tensor:
    """Return the mean ``(B,)`` of ``values`` over the ``fraction`` of pixels with the highest ``scores``.

    ``values`` and ``scores`` are both ``(B, 1, H, W)``.
    """
    top_indices = scores.flatten(1).topk(max(round(fraction * scores[0].numel()), 1), sorted=False).indices
    return values.flatten(1).gather(1, top_indices).mean(1)


def compute_added_noise(x_hat: Tensor, y: Tensor) -> Tensor:
    """Return the increase ``(B,)`` in high-pass RMS over the least textured pixels of ``y``, in 8-bit levels.

    The restoration ``x_hat`` and its input ``y`` are ``(B, 3, H, W)`` in [0, 1].
    """
    uniformity = -dilate_image(compute_gradient_magnitude(y, 3.0), 4)
    output_noise, input_noise = (
        compute_top_fraction_mean((luma - blur_image(luma, 1.0)).square(), uniformity, UNIFORM_PIXEL_FRACTION).sqrt()
        for luma in map(compute_luma, (x_hat, y))
    )
    return 255 * (output_noise - input_noise)


def compute_edge_gain(x_hat: Tensor, y: Tensor) -> Tensor:
    """Return the ratio ``(B,)`` of the gradient magnitude of ``x_hat`` to that of ``y``, on the edges of ``y``.

    The restoration ``x_hat`` and its input ``y`` are ``(B, 3, H, W)`` in [0, 1].
    """
    edge_strength = compute_gradient_magnitude(y, 1.5)
    output_gradient, input_gradient = (
        compute_top_fraction_mean(compute_gradient_magnitude(image, 0.7), edge_strength, EDGE_PIXEL_FRACTION)
        for image in (x_hat, y)
    )
    return (output_gradient + 1e-6) / (input_gradient + 1e-6)


def compute_color_drift(x_hat: Tensor, y: Tensor) -> Tensor:
    """Return the maximum absolute change ``(B,)`` of a channel's mean, in 8-bit levels.

    The restoration ``x_hat`` and its input ``y`` are ``(B, 3, H, W)`` in [0, 1].
    """
    return 255 * torch.amax((x_hat - y).mean((2, 3)).abs(), 1)
