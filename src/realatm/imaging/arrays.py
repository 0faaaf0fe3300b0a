"""Image operators on ``(H, W)`` and ``(H, W, C)`` NumPy arrays, for data synthesis and reports. They keep the dtype."""

import cv2
import numpy as np

from realatm.imaging.conventions import Interpolation, Resampling
from realatm.imaging.opencv import INTERPOLATION_FLAGS


def blur_array(image: np.ndarray, sigma: float, sigma_y: float | None = None) -> np.ndarray:
    """Return ``image`` filtered by a Gaussian of ``sigma`` pixels, or of ``sigma_y`` vertically if that is set.

    The filter models optical blur, so a float image's kernel extends to four sigmas and the border is reflected. The
    result has the shape, ``(H, W)`` or ``(H, W, C)``, and the dtype of ``image``.
    """
    return cv2.GaussianBlur(image, (0, 0), sigma, sigmaY=sigma_y or sigma).reshape(image.shape)


def correlate_array(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Return the correlation of ``image`` with the 2-D ``kernel``, with the border reflected.

    The result has the shape, ``(H, W)`` or ``(H, W, C)``, and the dtype of ``image``.
    """
    return cv2.filter2D(image, -1, kernel).reshape(image.shape)


def box_blur_array(image: np.ndarray, window_size: int) -> np.ndarray:
    """Return the mean of ``image`` over a square window of ``window_size`` pixels, with a zero border.

    The result has the shape, ``(H, W)`` or ``(H, W, C)``, and the dtype of ``image``.
    """
    return cv2.blur(image, (window_size, window_size), borderType=cv2.BORDER_CONSTANT).reshape(image.shape)


def resize_array(image: np.ndarray, size: tuple[int, int], interpolation: Resampling = "linear") -> np.ndarray:
    """Return ``image`` resampled to ``size``, a height and width in pixels.

    ``image`` is ``(H, W)`` or ``(H, W, C)``. The result keeps its dtype and channel axis.
    """
    resized_image = cv2.resize(image, size[::-1], interpolation=INTERPOLATION_FLAGS[interpolation])
    return resized_image.reshape(*size, *image.shape[2:])


def warp_array_affine(
    image: np.ndarray, matrix: np.ndarray, size: tuple[int, int], interpolation: Interpolation = "linear"
) -> np.ndarray:
    """Return ``image`` under an affine transform, with the border mirrored.

    ``image`` is ``(H, W)`` or ``(H, W, C)``. The result keeps its dtype and channel axis.

    Args:
        matrix: ``(2, 3)``; maps input positions ``(x, y, 1)`` to output positions, in pixels.
        size: The output's height and width in pixels.
    """
    flag = INTERPOLATION_FLAGS[interpolation]
    warped_image = cv2.warpAffine(image, matrix, size[::-1], flags=flag, borderMode=cv2.BORDER_REFLECT)
    return warped_image.reshape(*size, *image.shape[2:])
