"""The OpenCV backend, for float32 CPU tensors that need no gradient. ``operators`` documents the functions."""

from collections.abc import Callable
from itertools import product

import cv2
import numpy as np
import torch
from torch import Tensor

from realatm.imaging import pytorch
from realatm.imaging.conventions import Border, Interpolation, WarpInterpolation

MAX_REMAP_SIZE_PIXELS = 32_766  # pixels along one axis: the limit of cv2.remap
MAX_SMALL_PLANE_PIXELS = 128 * 128  # up to this size, a cv2.remap per channel is slower than one Numba loop
INTERPOLATION_FLAGS = {
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "nearest": cv2.INTER_NEAREST,
    "area": cv2.INTER_AREA,
}
BORDER_FLAGS = {"edge": cv2.BORDER_REPLICATE, "mirror": cv2.BORDER_REFLECT, "zero": cv2.BORDER_CONSTANT}


def supports_tensor(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a non-empty float32 CPU tensor without a gradient, within OpenCV's size limit.

    Subclasses of ``Tensor`` are rejected, because ``torch.export`` traces with a subclass that holds no data.
    """
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not tensor.requires_grad
        and min(tensor.shape) > 0
        and max(tensor.shape) <= MAX_REMAP_SIZE_PIXELS
    )


def _map_planes(image: Tensor, size: tuple[int, ...], operator: Callable[[np.ndarray, np.ndarray], object]) -> Tensor:
    """Return the contiguous tensor ``(B, C, *size)`` that ``operator`` fills from ``image`` ``(B, C, H, W)``.

    ``size`` is a height and width in pixels. ``operator(source, destination)`` is called for each 2-D plane.
    """
    output = torch.empty((*image.shape[:2], *size))
    sources, destinations = image.numpy(), output.numpy()
    for index in product(*map(range, sources.shape[:2])):
        operator(sources[index], destinations[index])
    return output


def convolve_separable(image: Tensor, taps_x: np.ndarray, taps_y: np.ndarray, border: Border) -> Tensor:
    flag = BORDER_FLAGS[border]
    return _map_planes(
        image, image.shape[2:], lambda src, dst: cv2.sepFilter2D(src, -1, taps_x, taps_y, dst, borderType=flag)
    )


def _is_flow_within_one_reflection(image: Tensor, flow: Tensor) -> bool:
    """Return whether ``flow`` ``(B, 2, h, w)``, in pixels, stays within one mirror image of ``image`` ``(B, C, H, W)``.

    OpenCV's cubic kernel clamps positions beyond the first reflection.
    """
    height, width = image.shape[2:]
    max_shift = min(height, width, 2 * height - flow.shape[2], 2 * width - flow.shape[3]) - 2
    return cv2.norm(flow.numpy().ravel(), cv2.NORM_INF) < max_shift


def warp_by_flow(image: Tensor, flow: Tensor, interpolation: WarpInterpolation, border: Border) -> Tensor:
    if interpolation == "spline":
        from realatm.imaging.spline import warp_spline

        return warp_spline(image, flow)
    flow = flow.contiguous()
    if (interpolation, border) == ("cubic", "mirror") and not _is_flow_within_one_reflection(image, flow):
        return pytorch.warp_by_flow(image, flow, interpolation, border)
    flags = INTERPOLATION_FLAGS[interpolation] | cv2.WARP_RELATIVE_MAP
    output = torch.empty((*image.shape[:2], *flow.shape[2:]))
    has_small_planes = image.shape[1] > 1 and image.shape[2] * image.shape[3] <= MAX_SMALL_PLANE_PIXELS
    for sources, shifts, destinations in zip(image.numpy(), flow.numpy(), output.numpy(), strict=True):
        if interpolation == "linear" and border != "mirror" and has_small_planes:
            from realatm.imaging.loops import warp_planes_bilinear

            warp_planes_bilinear(np.ascontiguousarray(sources), shifts, border == "zero", destinations)
        elif interpolation == "cubic" and len(sources) == 3:  # interleaving computes the kernel weights once
            warped_image = cv2.remap(cv2.merge(list(sources)), shifts[0], shifts[1], flags, None, BORDER_FLAGS[border])
            cv2.split(warped_image, list(destinations))
        else:
            for source, destination in zip(sources, destinations, strict=True):
                cv2.remap(source, shifts[0], shifts[1], flags, destination, BORDER_FLAGS[border])
    return output


def resize_image(image: Tensor, size: tuple[int, int], interpolation: Interpolation) -> Tensor:
    flag = INTERPOLATION_FLAGS[interpolation]
    return _map_planes(image, size, lambda src, dst: cv2.resize(src, size[::-1], dst, interpolation=flag))


def average_pool(image: Tensor, factor: int) -> Tensor:
    height, width = image.shape[2] // factor, image.shape[3] // factor
    return _map_planes(
        image[..., : height * factor, : width * factor],
        (height, width),
        lambda src, dst: cv2.resize(src, (width, height), dst, interpolation=cv2.INTER_AREA),
    )


def dilate_image(image: Tensor, radius: int) -> Tensor:
    window = np.ones((2 * radius + 1,) * 2, np.uint8)
    return _map_planes(image, image.shape[2:], lambda src, dst: cv2.dilate(src, window, dst))


def erode_image(image: Tensor, radius: int) -> Tensor:
    window = np.ones((2 * radius + 1,) * 2, np.uint8)
    return _map_planes(image, image.shape[2:], lambda src, dst: cv2.erode(src, window, dst))


def apply_median_filter(image: Tensor) -> Tensor:
    return _map_planes(image, image.shape[2:], lambda src, dst: cv2.medianBlur(src, 3, dst))


def compute_gradients(image: Tensor) -> tuple[Tensor, Tensor]:
    difference, identity = np.array([-0.5, 0, 0.5], np.float32), np.array([0, 1, 0], np.float32)
    return convolve_separable(image, difference, identity, "edge"), convolve_separable(
        image, identity, difference, "edge"
    )


def pool_gradient_products(image: Tensor, error: Tensor) -> Tensor:
    from realatm.imaging.loops import pool_plane_products

    output = torch.empty(len(image), 6, image.shape[2] // 2, image.shape[3] // 2)
    for arrays in zip(image.contiguous().numpy()[:, 0], error.contiguous().numpy()[:, 0], output.numpy(), strict=True):
        pool_plane_products(*arrays)
    return output


def apply_box_filter(image: Tensor, radius: int) -> Tensor:
    ones = np.ones(2 * radius + 1, np.float32)
    row_counts, column_counts = (
        np.convolve(np.ones(size, np.float32), ones)[radius : radius + size] for size in image.shape[2:]
    )
    return convolve_separable(image, ones, ones, "zero").div_(torch.from_numpy(np.outer(row_counts, column_counts)))


def pixel_unshuffle(image: Tensor) -> Tensor:
    batch_size, channel_count, height, width = image.shape
    output = torch.empty(batch_size, 4 * channel_count, height // 2, width // 2)
    source, destination = image.numpy(), output.numpy()
    for row, column in product(range(2), range(2)):  # strided copies are several times faster than F.pixel_unshuffle
        destination[:, 2 * row + column :: 4] = source[:, :, row::2, column::2]
    return output


def pixel_shuffle(blocks: Tensor) -> Tensor:
    batch_size, channel_count, height, width = blocks.shape
    output = torch.empty(batch_size, channel_count // 4, 2 * height, 2 * width)
    source, destination = blocks.numpy(), output.numpy()
    for row, column in product(range(2), range(2)):
        destination[:, :, row::2, column::2] = source[:, 2 * row + column :: 4]
    return output
