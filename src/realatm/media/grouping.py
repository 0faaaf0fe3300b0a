"""Classifies numbered image files as video frames or as unrelated photographs, by correlating adjacent images."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from realatm.errors import InputError
from realatm.media.image.formats import read_image

THUMBNAIL_SIZE_PIXELS = 48
"""Width and height of the thumbnails that are correlated, in pixels."""
LOWPASS_SIZE_PIXELS = 6
"""Width and height, in pixels, to which a thumbnail is downsampled to estimate its low-frequency component."""
MAX_SHIFT_PIXELS = 6
"""Search radius of the correlation in thumbnail pixels, which allows for turbulence tilt and camera motion."""
MIN_ADJACENT_FRAME_CORRELATION = 0.4
"""Normalized cross-correlation above which two images are classified as adjacent frames of one clip.

Unrelated photographs score about 0.1, and adjacent frames score 0.5 or more even in strong turbulence.
"""
MIN_CONTRAST_TO_NOISE_RATIO = 2
"""A thumbnail whose standard deviation is below this multiple of its noise level is treated as uniform."""
PAIR_POSITION_FRACTIONS = (0.5, 0.15, 0.85, 0, 1, 0.3, 0.7)
"""Positions of the adjacent pairs that are compared, as fractions of the file list's length."""
EARLY_STOP_VOTE_MARGIN = 3
"""Comparison stops when the counts of correlated and uncorrelated image pairs differ by this much, to save time."""


def _resize_plane(plane: np.ndarray, size: int, resampling: Image.Resampling) -> np.ndarray:
    """Return ``plane``, ``(H, W)``, resized to ``(size, size)`` pixels."""
    return np.asarray(Image.fromarray(plane).resize((size, size), resampling))


def _compute_highpass_thumbnail(pixels: np.ndarray) -> np.ndarray | None:
    """Return a high-pass filtered thumbnail of ``pixels``, ``(H, W, C)``, or None if the image is uniform.

    The thumbnail is a float32 square of ``THUMBNAIL_SIZE_PIXELS``, in the units of ``pixels``. Low frequencies are
    removed because they correlate even between unrelated landscapes. ``MIN_CONTRAST_TO_NOISE_RATIO`` defines uniform.
    """
    gray_plane = pixels[..., pixels.shape[2] // 2].astype(np.float32)
    thumbnail = _resize_plane(gray_plane, THUMBNAIL_SIZE_PIXELS, Image.Resampling.BILINEAR)
    lowpass = _resize_plane(thumbnail, LOWPASS_SIZE_PIXELS, Image.Resampling.BILINEAR)
    highpass = thumbnail - _resize_plane(lowpass, THUMBNAIL_SIZE_PIXELS, Image.Resampling.BICUBIC)
    sampled_rows = gray_plane[:: max(len(gray_plane) // THUMBNAIL_SIZE_PIXELS, 1)]
    pixel_noise = np.median(np.abs(np.diff(sampled_rows, axis=1, append=sampled_rows[:, -1:])))
    thumbnail_noise = pixel_noise / max(np.sqrt(gray_plane.size) / THUMBNAIL_SIZE_PIXELS, 1)
    return (
        highpass if highpass.std() > MIN_CONTRAST_TO_NOISE_RATIO * thumbnail_noise + 1e-5 * gray_plane.max() else None
    )


def _compute_peak_correlation(first_thumbnail: np.ndarray, second_thumbnail: np.ndarray) -> float:
    """Return the maximum normalized cross-correlation, in [-1, 1], of two ``(H, W)`` high-pass thumbnails.

    The maximum is over shifts of up to ``MAX_SHIFT_PIXELS`` along each axis.
    """
    padded_thumbnail = np.pad(second_thumbnail, MAX_SHIFT_PIXELS)
    shifted_thumbnails = sliding_window_view(padded_thumbnail, first_thumbnail.shape)
    products = np.einsum("ijhw,hw->ij", shifted_thumbnails, first_thumbnail)
    return float(products.max() / np.sqrt(np.square(first_thumbnail).sum() * np.square(second_thumbnail).sum()))


def _classify_image_pair(first_path: Path, second_path: Path) -> int:
    """Return 1 if the two image files are probably adjacent frames of a clip, -1 if not, and 0 if undetermined.

    The result is 1 if the images have the same shape, and the peak correlation of their high-pass thumbnails exceeds
    ``MIN_ADJACENT_FRAME_CORRELATION``. It is 0 if either file is unreadable or contains a uniform image.
    """
    with suppress(InputError):  # the error is reported later, when the file is processed
        images = [read_image(path).pixels for path in (first_path, second_path)]
        if images[0].shape != images[1].shape:
            return -1
        first_thumbnail, second_thumbnail = map(_compute_highpass_thumbnail, images)
        if first_thumbnail is not None and second_thumbnail is not None:
            return (
                1
                if _compute_peak_correlation(first_thumbnail, second_thumbnail) > MIN_ADJACENT_FRAME_CORRELATION
                else -1
            )
    return 0


def is_frame_sequence(files: list[Path]) -> bool:
    """Return whether the image ``files``, in order, are the frames of one clip.

    The result is a majority vote of :func:`_classify_image_pair` over the adjacent pairs at
    ``PAIR_POSITION_FRACTIONS``. If no pair can be classified, three or more files count as a clip.
    """
    if len(files) < 2:
        return False
    votes = []
    for index in dict.fromkeys(round(fraction * (len(files) - 2)) for fraction in PAIR_POSITION_FRACTIONS):
        if vote := _classify_image_pair(files[index], files[index + 1]):
            votes.append(vote)
        if abs(sum(votes)) >= EARLY_STOP_VOTE_MARGIN:
            break
    return sum(votes) > 0 if votes else len(files) > 2  # three or more uniform images are unlikely to be photographs
