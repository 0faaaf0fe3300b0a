"""Temporal jitter: the frame-to-frame acceleration of a clip's edges."""

import cv2
import numpy as np

from realatm.imaging import blur_image
from realatm.media.frame import from_float
from realatm.tensors import as_array, as_batch

EDGE_DETECTION_SIGMA = 2.0  # pixels
STRONG_EDGE_QUANTILE = 0.8  # of the gradient magnitude


def compute_jitter(previous_frame: np.ndarray, frame: np.ndarray, next_frame: np.ndarray) -> float:
    """Return the median acceleration of the strong edges in three consecutive RGB frames, in pixels per frame².

    Each frame is float ``(H, W, 3)`` in [0, 1]. Jitter is zero for a static scene and for constant velocity. Temporal
    blur also lowers jitter, so report a fidelity metric too.
    """
    previous_luma, luma, next_luma = (from_float(rgb, 1)[..., 0] for rgb in (previous_frame, frame, next_frame))
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    flow_estimator.setFinestScale(0)
    backward_flow, forward_flow = (
        flow_estimator.calc(luma, neighbor, None)  # type: ignore[call-overload]
        for neighbor in (previous_luma, next_luma)
    )
    acceleration = backward_flow + forward_flow
    smoothed_luma = as_array(blur_image(as_batch(luma[..., None].astype(np.float32)), EDGE_DETECTION_SIGMA))[..., 0]
    gradient_magnitude = cv2.magnitude(cv2.Sobel(smoothed_luma, -1, 1, 0), cv2.Sobel(smoothed_luma, -1, 0, 1))
    is_strong_edge = gradient_magnitude >= np.quantile(gradient_magnitude, STRONG_EDGE_QUANTILE)
    return float(np.median(np.hypot(*acceleration[is_strong_edge].T)))
