"""Turbulence statistics of a stack's consecutive frames, as video fusion computes them from its trajectories."""

from collections import deque

import torch
from torch import Tensor

from realatm.fusion.constants import MIN_FRAME_COUNT, TRAJECTORY_LENGTH
from realatm.fusion.motion.differential_tilt import compute_differential_displacement, estimate_differential_tilt
from realatm.fusion.motion.trajectories import compute_mean_squared_acceleration, convert_positions_to_series
from realatm.fusion.stacking.alignment import RegisteredFrame, WeightedAverage
from realatm.imaging import average_pool
from realatm.networks.conditioning import DEFAULT_DIFFERENTIAL_TILT
from realatm.registration.constants import CELL_SIZE
from realatm.registration.flow_fields import evaluate_affine, fit_affine
from realatm.registration.robust_statistics import compute_weighted_quantile

WATER_DETECTION_LAG_FRAMES = 2  # the lag whose mean squared acceleration is compared with that at lag 1
MIN_STACK_WATER_ACCELERATION_RATIO = 4.0  # lag 2 relative to lag 1; about 9 for water, up to 2.3 for turbulence


class TiltEstimator:
    """Estimates turbulence from the non-affine flow of the last ``TRAJECTORY_LENGTH`` registered frames."""

    def __init__(self) -> None:
        self._residual_flows = deque[Tensor](maxlen=TRAJECTORY_LENGTH)
        self._confidence_average = WeightedAverage()

    def add_frame(self, frame: RegisteredFrame) -> None:
        """Record the flow of the next ``frame`` in temporal order, minus its affine component."""
        flow, confidence = (average_pool(values, CELL_SIZE) for values in (frame.flow, frame.confidence))
        self._residual_flows.append(flow - evaluate_affine(fit_affine(flow, confidence), flow))
        self._confidence_average.add_sample(confidence, torch.ones_like(confidence))

    def _stack_residual_flows(self) -> Tensor:
        """Return the recorded flows in working pixels, ``(1, 2 * frame_count, h, w)``: all x, then all y components."""
        return torch.stack(list(self._residual_flows), 2).flatten(1, 2)

    def detect_water_distortion(self) -> bool:
        """Return whether the recorded flow is as smooth in time as the distortion of a water surface.

        The result is true if the mean squared acceleration at a lag of ``WATER_DETECTION_LAG_FRAMES`` exceeds
        ``MIN_STACK_WATER_ACCELERATION_RATIO`` times that at lag 1, in the median over the image. The result is false
        until more than ``2 * WATER_DETECTION_LAG_FRAMES`` frames are recorded.
        """
        if len(self._residual_flows) <= 2 * WATER_DETECTION_LAG_FRAMES:
            return False
        trajectories = convert_positions_to_series(self._stack_residual_flows())
        long_lag_acceleration = compute_mean_squared_acceleration(trajectories, WATER_DETECTION_LAG_FRAMES)
        structure_ratio = long_lag_acceleration / (compute_mean_squared_acceleration(trajectories, 1) + 1e-6)
        median_ratio = compute_weighted_quantile(structure_ratio, self._confidence_average.compute_mean(), 0.5)
        return bool(median_ratio > MIN_STACK_WATER_ACCELERATION_RATIO)

    def estimate_differential_tilt(self, has_water_distortion: bool) -> Tensor:
        """Return the RMS acceleration of the flow relative to its local mean, ``(1, 1, 1, 1)`` in pixels.

        With fewer than ``MIN_FRAME_COUNT`` recorded frames, the result is ``DEFAULT_DIFFERENTIAL_TILT``. With
        ``has_water_distortion``, the acceleration is measured at a lag of at most ``MOVING_SCENE_LAG_FRAMES``.
        """
        confidence = self._confidence_average.compute_mean()
        if len(self._residual_flows) < MIN_FRAME_COUNT:
            return confidence.new_full((1, 1, 1, 1), DEFAULT_DIFFERENTIAL_TILT)
        displacements = convert_positions_to_series(
            compute_differential_displacement(self._stack_residual_flows(), confidence)
        )
        is_static = torch.tensor(not has_water_distortion, device=confidence.device)
        return estimate_differential_tilt(displacements, confidence, is_static)
