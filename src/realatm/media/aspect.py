"""Resamples anamorphic frames for formats that store no pixel aspect ratio."""

from dataclasses import replace
from fractions import Fraction

import cv2
import numpy as np

from realatm.media.frame import Frame, validate_size
from realatm.media.info import Notify


def resample_to_square_pixels(frame: Frame, pixel_aspect: Fraction | None, notify: Notify) -> Frame:
    """Return ``frame`` at its display aspect ratio. One axis is enlarged, so no resolution is lost.

    ``pixel_aspect`` is a pixel's width divided by its height. If it is None, ``frame`` is returned unchanged.
    ``notify`` receives a message if the frame is resampled.
    """
    if pixel_aspect is None:
        return frame
    height, width = frame.pixels.shape[:2]
    size = round(width * max(pixel_aspect, 1)), round(height / min(pixel_aspect, 1))
    if size == (width, height):
        return frame
    validate_size(*size, f"the frame at a pixel aspect ratio of {pixel_aspect}")
    notify(f"its pixel aspect ratio is {pixel_aspect}, so it was resampled to {size[0]}x{size[1]} square pixels")

    def resize_plane(plane: np.ndarray) -> np.ndarray:
        """Return ``plane``, ``(H, W, C)``, resampled to the display size, with the same dtype and range."""
        resized_plane = np.atleast_3d(cv2.resize(plane, size, interpolation=cv2.INTER_LANCZOS4))
        return resized_plane.clip(0, 1) if plane.dtype.kind == "f" else resized_plane

    alpha = None if frame.alpha is None else resize_plane(frame.alpha)
    return replace(frame, pixels=resize_plane(frame.pixels), alpha=alpha)
