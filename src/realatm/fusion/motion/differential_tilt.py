"""Differential tilt: the displacement of each cell relative to its neighborhood.

Turbulence deforms an image non-rigidly, whereas a moving camera or a rigid object does not.
"""

import torch
from torch import Tensor

from realatm.fusion.constants import DIFFERENTIAL_TILT_QUANTILE
from realatm.fusion.motion.trajectories import compute_mean_squared_acceleration, get_max_lag
from realatm.imaging import resize_image
from realatm.registration.flow_fields import compute_local_mean
from realatm.registration.robust_statistics import compute_weighted_quantile

NEIGHBORHOOD_SIGMA = 1.5  # blocks of 16 pixels; differential displacement is relative to this local mean
MOVING_SCENE_LAG_FRAMES = 3  # lag of the acceleration in a moving scene
MAX_MOVING_SCENE_TILT_RATIO = 1.5  # of the acceleration at MOVING_SCENE_LAG_FRAMES to that at lag 1


def compute_differential_displacement(positions: Tensor, weights: Tensor) -> Tensor:
    """Return ``positions`` ``(B, 2 * frame_count, h, w)`` minus their weighted local mean.

    ``positions`` and the result hold the x and y coordinates of a grid of 8-pixel blocks, in pixels. ``weights``
    ``(B, 1, h, w)`` is the weight of each block in the local mean.
    """
    local_mean = compute_local_mean(positions, weights.sqrt() + 1e-2, NEIGHBORHOOD_SIGMA, factor=2)
    return positions - resize_image(local_mean, positions.shape)


def estimate_differential_tilt(differential_series: Tensor, weights: Tensor, is_static: Tensor) -> Tensor:
    """Return the RMS acceleration of differential displacement, ``(B, 1, 1, 1)``, in pixels.

    Acceleration is the second difference over time. In a static scene, its lag is up to ``MAX_LAG_FRAMES``, which is
    long enough for the turbulence to decorrelate, so the result hardly depends on the frame size or the frame rate, and
    measures turbulence strength (Sarazin and Roddier, 1990). Turbulence whose correlation time exceeds the lag is
    underestimated.

    Args:
        differential_series: Differential displacement, ``(B, h, w, 2, frame_count)`` in pixels.
        weights: Weight of each cell, ``(B, 1, h, w)``.
        is_static: Whether the scene is static, broadcastable to ``(B, 1, 1, 1)``. A moving scene gets a lag of at most
            ``MOVING_SCENE_LAG_FRAMES``, since scene motion dominates long lags.
    """

    def estimate_tilt_at_lag(lag: int) -> Tensor:
        """Return a low quantile, over cells, of the RMS acceleration at ``lag`` frames, ``(B, 1, 1, 1)`` in pixels."""
        squared_acceleration = compute_mean_squared_acceleration(differential_series, lag)
        return compute_weighted_quantile(squared_acceleration, weights, DIFFERENTIAL_TILT_QUANTILE).sqrt()

    max_lag = get_max_lag(differential_series)
    moving_scene_tilt = torch.minimum(
        estimate_tilt_at_lag(min(max_lag, MOVING_SCENE_LAG_FRAMES)),
        MAX_MOVING_SCENE_TILT_RATIO * estimate_tilt_at_lag(1),
    )
    return torch.where(is_static, estimate_tilt_at_lag(max_lag), moving_scene_tilt)
