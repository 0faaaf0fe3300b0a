"""Renders the crops and the x-t slice that the HTML report shows for a clip."""

from dataclasses import dataclass

import cv2
import numpy as np

from realatm.imaging import blur_image, compute_luma
from realatm.imaging.arrays import box_blur_array
from realatm.media.frame import to_float
from realatm.media.image.formats import encode_png
from realatm.tensors import as_array, as_batch

OVERVIEW_SIZE_PIXELS = 480
ZOOM_SIZE_PIXELS = 64
TEMPORAL_SLICE_WIDTH_PIXELS = 192
DENOISING_SIGMA_PIXELS = 1.2


@dataclass(frozen=True)
class Thumbnails:
    """PNG-encoded views of a clip.

    Args:
        overview: A large crop of the middle frame.
        zoom: A small crop of the same frame, for magnified display.
        temporal_slice: One pixel row over time, in which jitter appears as jagged lines. None for under three frames.
    """

    overview: bytes
    zoom: bytes
    temporal_slice: bytes | None


def find_most_detailed_pixel(pixels: np.ndarray) -> tuple[int, int]:
    """Return the ``(row, column)`` of ``pixels``, ``(H, W, C)``, with the highest local mean corner response.

    The response is the structure tensor's minimum eigenvalue, which is zero on a straight edge of any contrast.
    """
    luma = as_array(blur_image(compute_luma(as_batch(to_float(pixels))), DENOISING_SIGMA_PIXELS))[..., 0]
    # The square root makes a textured region outweigh a single high-contrast corner.
    corner_response = np.sqrt(cv2.cornerMinEigenVal(luma, 5).clip(0))
    mean_response = box_blur_array(corner_response, ZOOM_SIZE_PIXELS)
    row, column = np.unravel_index(mean_response.argmax(), mean_response.shape)
    return int(row), int(column)


def get_centered_slice(center: int, length: int, axis_size: int) -> slice:
    """Return a slice of ``length`` indices around ``center``, shifted into ``range(axis_size)`` where possible."""
    start = max(min(center - length // 2, axis_size - length), 0)
    return slice(start, start + length)


def render_thumbnails(clip: list[np.ndarray], center: tuple[int, int]) -> Thumbnails:
    """Return the thumbnails of the ``(H, W, C)`` frames of ``clip``, around the pixel ``center``, ``(row, column)``."""
    middle_frame, (row, column) = clip[len(clip) // 2], center
    height, width = middle_frame.shape[:2]
    # Crop at full resolution, since downsampling would hide the differences between methods.
    overview, zoom = (
        middle_frame[get_centered_slice(row, size, height), get_centered_slice(column, size, width)]
        for size in (OVERVIEW_SIZE_PIXELS, ZOOM_SIZE_PIXELS)
    )
    temporal_slice = np.stack(
        [frame[row, get_centered_slice(column, TEMPORAL_SLICE_WIDTH_PIXELS, width)] for frame in clip]
    )
    return Thumbnails(encode_png(overview), encode_png(zoom), encode_png(temporal_slice) if len(clip) > 2 else None)
