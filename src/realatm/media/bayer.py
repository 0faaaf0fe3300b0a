"""Detection and demosaicing of Bayer mosaics, which capture programs store as grayscale images."""

from dataclasses import replace

import numpy as np

from realatm.media.frame import Frame, to_float

BAYER_PATTERNS = ("RGGB", "BGGR", "GRBG", "GBRG")
MIN_CONTRAST_FRACTION = 0.04
"""Minimum difference between a mosaic's mean red or blue sample and mean green sample, relative to the image mean."""
MIN_CONTRAST_STANDARD_ERRORS = 10
"""Minimum difference between a mosaic's mean red or blue sample and mean green sample, in standard errors."""
_MIN_MOSAIC_SIZE_PIXELS = 16  # smaller images are never detected as a mosaic


def demosaic_frame(frame: Frame, pattern: str) -> Frame:
    """Return the grayscale Bayer mosaic ``frame`` as RGB, at the same size and dtype.

    ``pattern`` lists the colors of the top-left 2x2 pixels, row by row, such as ``"RGGB"``.
    """
    import cv2

    mosaic = frame.pixels[..., 0]
    conversion_code = getattr(cv2, f"COLOR_Bayer{pattern}2RGB")
    if mosaic.dtype.kind == "u":
        return replace(frame, pixels=cv2.cvtColor(np.ascontiguousarray(mosaic), conversion_code))
    uint16_mosaic = frame.with_bit_depth(16).pixels[..., 0]  # OpenCV demosaics only integers
    return replace(frame, pixels=to_float(cv2.cvtColor(uint16_mosaic, conversion_code)))


def is_grayscale(pixels: np.ndarray) -> bool:
    """Return whether all channels of ``pixels``, ``(H, W, C)``, are equal.

    Only every seventh row and column is compared, for speed.
    """
    return not np.ptp(pixels[::7, ::7], axis=2).any()


def detect_mosaic(pixels: np.ndarray) -> bool:
    """Return whether ``pixels``, ``(H, W, C)``, is a grayscale image with the 2x2 periodicity of a Bayer mosaic.

    A site is one of the four positions in the repeating 2x2 cell. In a mosaic, the two green sites, which are on a
    diagonal, have nearly equal mean intensities, and the mean of the red or the blue site differs from theirs.
    """
    if min(pixels.shape[:2]) < _MIN_MOSAIC_SIZE_PIXELS or not is_grayscale(pixels):
        return False
    gray_plane = pixels[..., 0].astype(np.float32)
    # The [1, 2, 1] kernel has zero response at a period of two pixels.
    lowpass = gray_plane[:-2] + 2 * gray_plane[1:-1] + gray_plane[2:]
    lowpass = (lowpass[:, :-2] + 2 * lowpass[:, 1:-1] + lowpass[:, 2:]) / 16
    highpass = gray_plane[1:-1, 1:-1] - lowpass
    sites = [highpass[row::2, column::2] for row in (0, 1) for column in (0, 1)]
    site_means = np.array([site.mean() for site in sites])
    standard_error = max(site.std() / np.sqrt(site.size) for site in sites)
    threshold = max(MIN_CONTRAST_FRACTION * gray_plane.mean(), MIN_CONTRAST_STANDARD_ERRORS * standard_error)
    for green_indices, red_blue_indices in (([0, 3], [1, 2]), ([1, 2], [0, 3])):
        contrast = np.abs(site_means[red_blue_indices] - site_means[green_indices].mean()).max()
        if contrast > threshold and np.ptp(site_means[green_indices]) < contrast / 4:
            return True
    return False
