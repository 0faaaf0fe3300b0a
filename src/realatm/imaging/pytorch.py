"""The PyTorch backend, for any device and dtype, with gradients. ``operators`` documents the public functions."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.cuda_graphs import cache_constant_tensor
from realatm.imaging.conventions import Border, Resampling, WarpInterpolation

INTERPOLATION_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest", "area": "area"}
PADDING_MODES = {"edge": "border", "mirror": "reflection", "zero": "zeros"}


@cache_constant_tensor
def _make_depthwise_weights(
    taps: tuple[float, ...], plane_count: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the weights ``(plane_count, 1, 1, len(taps))`` that apply ``taps`` horizontally to each plane."""
    return torch.tensor(taps, dtype=dtype, device=device).repeat(plane_count, 1, 1, 1)


@cache_constant_tensor
def _make_mirror_indices(size: int, padding: int, device: torch.device) -> Tensor:
    """Return the indices ``(size + 2 * padding,)`` that mirror an axis of ``size`` pixels by ``padding`` at each end.

    The reflection includes the edge pixel, which ``F.pad`` omits.
    """
    return torch.from_numpy(np.pad(np.arange(size), padding, "symmetric")).to(device)


def convolve_separable(image: Tensor, taps_x: np.ndarray, taps_y: np.ndarray, border: Border) -> Tensor:
    plane_count, radius_x, radius_y = len(image) * image.shape[1], len(taps_x) // 2, len(taps_y) // 2
    # Two or more planes select PyTorch's depthwise kernel. One would select cuDNN, which may round to TF32.
    planes = image.reshape(1, plane_count, *image.shape[2:]).expand(1, max(plane_count, 2), -1, -1).contiguous()
    if border == "mirror":
        for axis, radius in ((2, radius_y), (3, radius_x)):
            planes = planes.index_select(axis, _make_mirror_indices(planes.shape[axis], radius, image.device))
    else:
        planes = F.pad(
            planes, (radius_x, radius_x, radius_y, radius_y), "replicate" if border == "edge" else "constant"
        )
    groups = planes.shape[1]
    weights_x, weights_y = (
        _make_depthwise_weights(tuple(taps.tolist()), groups, image.dtype, image.device) for taps in (taps_x, taps_y)
    )
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        planes = F.conv2d(planes, weights_x, groups=groups)
        planes = F.conv2d(planes, weights_y.view(groups, 1, -1, 1), groups=groups)
    return planes[0, :plane_count].view(image.shape)


@cache_constant_tensor
def _make_normalized_pixel_size(height: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a pixel's width and height ``(2,)`` in ``grid_sample``'s coordinates, which range from -1 to 1."""
    return torch.tensor([2 / width, 2 / height], dtype=dtype, device=device)


@cache_constant_tensor
def _make_pixel_centers(count: int, size: int, axis: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the normalized coordinates ``(count, 2)`` of the first ``count`` of ``size`` pixels along ``axis``.

    ``axis`` is 0 for x and 1 for y. The other coordinate is zero.
    """
    centers = torch.zeros(count, 2, dtype=torch.float64)
    centers[:, axis] = (2 * torch.arange(count, dtype=torch.float64) + 1) / size - 1
    return centers.to(device, dtype)


def _warp_spline(coefficients: Tensor, flow: Tensor, border: Border) -> Tensor:
    """Return the O-MOMS spline of ``coefficients`` ``(B, C, H, W)`` at each pixel plus ``flow``, as ``(B, C, h, w)``.

    ``flow`` is ``(B, 2, h, w)`` in pixels, x first. The spline's 4×4 taps have positive weights, so four bilinear
    samples of 2×2 taps each give their sum (Sigg and Hadwiger, 2005).
    """
    floor = flow.floor()
    fraction = flow - floor
    first_weight, fourth_weight = (t * (t.square() / 6 + 1 / 42) for t in (1 - fraction, fraction))
    second_weight = 3 * fourth_weight - fraction.square() + 13 / 21
    lower_weight = first_weight + second_weight
    upper_weight = 1 - lower_weight
    tap_pairs = (
        (floor - 1 + second_weight / lower_weight, lower_weight),
        (floor + 1 + fourth_weight / upper_weight, upper_weight),
    )
    result = coefficients.new_zeros(())
    for (flow_x, weight_x), (flow_y, weight_y) in product(tap_pairs, tap_pairs):
        sample = warp_by_flow(coefficients, torch.cat([flow_x[:, :1], flow_y[:, 1:]], 1), "linear", border)
        result = torch.addcmul(result, sample, weight_x[:, :1] * weight_y[:, 1:])
    return result


def warp_by_flow(image: Tensor, flow: Tensor, interpolation: WarpInterpolation, border: Border) -> Tensor:
    if interpolation == "spline":
        return _warp_spline(image, flow, border)
    (height, width), options = image.shape[2:], (flow.dtype, flow.device)
    centers_x = _make_pixel_centers(flow.shape[3], width, 0, *options)
    centers_y = _make_pixel_centers(flow.shape[2], height, 1, *options)[:, None]
    grid = torch.addcmul(
        centers_x + centers_y, flow.permute(0, 2, 3, 1), _make_normalized_pixel_size(height, width, *options)
    )
    return F.grid_sample(image, grid, INTERPOLATION_MODES[interpolation], PADDING_MODES[border], align_corners=False)


def resize_image(
    image: Tensor,
    size: tuple[int, int],
    interpolation: Resampling,
    antialias: bool = False,
    align_corners: bool = False,
) -> Tensor:
    mode = INTERPOLATION_MODES[interpolation]
    # The nearest and area modes accept only None for align_corners.
    return F.interpolate(image, size, mode=mode, align_corners=align_corners or None, antialias=antialias)


def average_pool(image: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(image, factor)


def dilate_image(image: Tensor, radius: int) -> Tensor:
    return F.max_pool2d(image, 2 * radius + 1, 1, radius)


def erode_image(image: Tensor, radius: int) -> Tensor:
    return -dilate_image(-image, radius)


def apply_median_filter(image: Tensor) -> Tensor:
    windows = F.pad(image, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(4).median(4).values


def compute_gradients(image: Tensor) -> tuple[Tensor, Tensor]:
    padded_image = F.pad(image, (1, 1, 1, 1), "replicate")
    difference_x = padded_image[..., 1:-1, 2:] - padded_image[..., 1:-1, :-2]
    difference_y = padded_image[..., 2:, 1:-1] - padded_image[..., :-2, 1:-1]
    return difference_x / 2, difference_y / 2


def pool_gradient_products(image: Tensor, error: Tensor) -> Tensor:
    dx, dy = compute_gradients(image)
    return average_pool(torch.cat([dx * dx, dx * dy, dy * dy, dx * error, dy * error, error * error], 1), 2)


def apply_box_filter(image: Tensor, radius: int) -> Tensor:
    return F.avg_pool2d(image, 2 * radius + 1, 1, radius, count_include_pad=False)


def pixel_unshuffle(image: Tensor) -> Tensor:
    return F.pixel_unshuffle(image, 2)


def pixel_shuffle(blocks: Tensor) -> Tensor:
    return F.pixel_shuffle(blocks, 2)
