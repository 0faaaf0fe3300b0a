"""Image operators on ``(B, C, H, W)`` tensors, which dispatch to one of two backends.

A float32 CPU tensor that needs no gradient goes to the OpenCV backend, and any other to the PyTorch backend. The two
agree to rounding. No operator modifies its input, and a result has its input's shape unless stated otherwise.
"""

from types import ModuleType

import numpy as np
from torch import Tensor

from realatm.color import LUMA_WEIGHTS
from realatm.imaging import opencv, pytorch
from realatm.imaging.conventions import SPLINE_PREFILTER, Border, Resampling, WarpInterpolation, compute_gaussian_taps


def _select_backend(*tensors: Tensor) -> ModuleType:
    """Return the ``opencv`` module if it supports all ``tensors``, and the ``pytorch`` module otherwise."""
    return opencv if all(map(opencv.supports_tensor, tensors)) else pytorch


def convolve_separable(image: Tensor, taps_x: np.ndarray, taps_y: np.ndarray, border: Border = "edge") -> Tensor:
    """Return the separable correlation of ``image`` with the 1-D kernels ``taps_x`` and ``taps_y``, of odd lengths.

    ``image`` and the result are ``(B, C, H, W)``. ``border`` selects the values outside the image.
    """
    return _select_backend(image).convolve_separable(image, taps_x, taps_y, border)


def blur_image(image: Tensor, sigma: float) -> Tensor:
    """Return ``image`` filtered by a Gaussian of ``sigma`` pixels, with the border replicated.

    ``image`` and the result are ``(B, C, H, W)``, with any value range.
    """
    taps = compute_gaussian_taps(sigma)
    return convolve_separable(image, taps, taps)


def apply_box_filter(image: Tensor, radius: int) -> Tensor:
    """Return the mean over a square window of ``2 * radius + 1`` pixels, excluding positions outside ``image``.

    ``image`` and the result are ``(B, C, H, W)``.
    """
    return _select_backend(image).apply_box_filter(image, radius)


def compute_gradients(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x and y derivatives of ``image`` per pixel, as central differences with the border replicated.

    Both results have the shape of ``image``, ``(B, C, H, W)``.
    """
    return _select_backend(image).compute_gradients(image)


def pool_gradient_products(image: Tensor, error: Tensor) -> Tensor:
    """Return the 2×2 block means ``(B, 6, H/2, W/2)`` of the products xx, xy, yy, xe, ye and ee.

    x and y are the horizontal and vertical derivatives of ``image``, and e is ``error``. Both inputs are
    ``(B, 1, H, W)``.
    """
    assert image.shape == error.shape and image.shape[1] == 1
    return _select_backend(image, error).pool_gradient_products(image, error)


def warp_by_flow(
    image: Tensor, flow: Tensor, interpolation: WarpInterpolation = "linear", border: Border = "edge"
) -> Tensor:
    """Return ``image`` sampled at ``p + flow(p)`` for each pixel ``p`` of ``flow``, as ``(B, C, h, w)``.

    ``image`` is ``(B, C, H, W)``, and ``border`` selects the values outside it.

    Args:
        flow: Displacements ``(B, 2, h, w)`` in pixels, x first.
        interpolation: ``"cubic"`` is Keys' kernel with a = -0.75. ``"spline"`` is the cubic O-MOMS spline (Blu et al.,
            2001), which preserves fine detail through repeated resampling and requires ``border="mirror"``.
    """
    if interpolation == "spline":
        # A prefilter with another border than the sampler's would amplify the border pixels at each resampling.
        assert border == "mirror"
        image = convolve_separable(image, SPLINE_PREFILTER, SPLINE_PREFILTER, border)
    return _select_backend(image, flow).warp_by_flow(image, flow, interpolation, border)


def resize_image(
    image: Tensor,
    size: tuple[int, ...],
    interpolation: Resampling = "linear",
    *,
    antialias: bool = False,
    align_corners: bool = False,
) -> Tensor:
    """Return ``image`` resampled to ``(B, C, *size[-2:])``, or ``image`` itself if it already has that size.

    ``image`` is ``(B, C, H, W)``, and ``interpolation`` selects the resampling kernel.

    Args:
        size: A shape that ends with the output's height and width in pixels.
        antialias: Whether to widen a linear or cubic kernel by the downsampling factor, as Pillow does.
        align_corners: Whether to align the centers of the corner pixels, and not their outer edges.
    """
    height, width = size[-2:]
    if image.shape[2:] == (height, width):
        return image
    if antialias or align_corners or interpolation in ("nearest", "area"):  # OpenCV has no exact equivalent
        return pytorch.resize_image(image, (height, width), interpolation, antialias, align_corners)
    return _select_backend(image).resize_image(image, (height, width), interpolation)


def average_pool(image: Tensor, factor: int) -> Tensor:
    """Return the mean of each ``factor`` × ``factor`` block, or ``image`` itself if ``factor`` is 1.

    The result is ``(B, C, H // factor, W // factor)``: trailing rows and columns that do not fill a block are dropped.
    """
    return image if factor == 1 else _select_backend(image).average_pool(image, factor)


def dilate_image(image: Tensor, radius: int = 1) -> Tensor:
    """Return the local maximum of ``image`` over a square window of ``2 * radius + 1`` pixels.

    ``image`` and the result are ``(B, C, H, W)``.
    """
    return _select_backend(image).dilate_image(image, radius)


def erode_image(image: Tensor, radius: int = 1) -> Tensor:
    """Return the local minimum of ``image`` over a square window of ``2 * radius + 1`` pixels.

    ``image`` and the result are ``(B, C, H, W)``.
    """
    return _select_backend(image).erode_image(image, radius)


def apply_median_filter(image: Tensor) -> Tensor:
    """Return the median of ``image`` over a 3×3 window, with the border replicated.

    ``image`` and the result are ``(B, C, H, W)``.
    """
    return _select_backend(image).apply_median_filter(image)


def pixel_unshuffle(image: Tensor) -> Tensor:
    """Return the pixel unshuffle ``(B, 4C, H/2, W/2)`` of ``image``: each 2×2 block as four channels, row-major."""
    return _select_backend(image).pixel_unshuffle(image)


def pixel_shuffle(blocks: Tensor) -> Tensor:
    """Return the pixel shuffle ``(B, C, 2H, 2W)`` of ``blocks`` ``(B, 4C, H, W)``."""
    return _select_backend(blocks).pixel_shuffle(blocks)


def compute_luma(rgb: Tensor) -> Tensor:
    """Return the BT.601 luma ``(B, 1, H, W)`` of ``rgb`` ``(B, 3, H, W)``.

    The result has the value range of ``rgb``.
    """
    red, green, blue = LUMA_WEIGHTS.tolist()
    return (rgb[:, :1] * red).add_(rgb[:, 1:2], alpha=green).add_(rgb[:, 2:3], alpha=blue)
