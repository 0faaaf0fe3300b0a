"""The trajectory of each template cell: its observed position in each recent frame."""

from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import MOTION_UPDATE_INTERVAL, TRAJECTORY_LENGTH
from realatm.imaging import resize_image
from realatm.registration.constants import CELL_SIZE
from realatm.registration.flow_fields import sample_at_flow
from realatm.registration.robust_statistics import EPSILON, apply_linear_ramp, compute_weighted_quantile

CONFIDENCE_EXPONENT = 4  # down-weights trajectories of low confidence
MAX_LAG_FRAMES = 8  # all but slow turbulence decorrelates within this lag
MAX_STATIC_FRAME_COUNT = 256  # limits the averaging time of a static position
CONFIDENCE_UPDATE_RATE = 0.25  # per frame, of an exponential moving average


class Trajectories(NamedTuple):
    """The recent positions of all cells, in pixels relative to each cell's current position in the template.

    Args:
        positions: ``(B, 2 * frame_count, h, w)``: all x coordinates, newest first, and then all y coordinates.
        confidence: Moving average of the optical flow's confidence, ``(B, 1, h, w)``.
        static_frame_count: Number of frames for which each cell has had no motion but the camera's, ``(B, 1, h, w)``.
        camera_static_frame_count: Number of frames for which the camera has been static, ``(B, 1, 1, 1)``.
        length: Number of observations, at most ``TRAJECTORY_LENGTH``.
    """

    positions: Tensor
    confidence: Tensor
    static_frame_count: Tensor
    camera_static_frame_count: Tensor
    length: int

    @classmethod
    def from_image_shape(cls, image: Tensor) -> Trajectories:
        """Return trajectories of length 0, with the batch size, cell grid and device of ``image`` ``(B, C, H, W)``."""
        batch_size, _, height, width = image.shape
        positions = image.new_zeros(batch_size, 2, height // CELL_SIZE, width // CELL_SIZE)
        zeros = image.new_zeros(batch_size, 1, height // CELL_SIZE, width // CELL_SIZE)
        return cls(positions, zeros, zeros, image.new_zeros(batch_size, 1, 1, 1), 0)

    @property
    def latest_positions(self) -> Tensor:
        """Positions in the newest frame, ``(B, 2, h, w)`` in pixels."""
        return self.positions.unflatten(1, (2, -1))[:, :, 0].contiguous()

    def append_observation(self, observed_flow: Tensor, confidence: Tensor) -> Trajectories:
        """Return the trajectories with ``observed_flow`` ``(B, 2, h, w)`` as their newest positions.

        ``observed_flow`` is in pixels. Its ``confidence`` ``(B, 1, h, w)`` updates the moving average.
        """
        length = min(self.length + 1, TRAJECTORY_LENGTH)
        past_positions = self.positions.unflatten(1, (2, -1))[:, :, : length - 1]
        positions = torch.cat([observed_flow[:, :, None], past_positions], 2).flatten(1, 2)
        confidence = self.confidence.lerp(confidence, max(CONFIDENCE_UPDATE_RATE, 1 / (self.length + 1)))
        return self._replace(positions=positions, confidence=confidence, length=length)

    def compensate_motion(
        self, forward_flow: Tensor, inverse_flow: Tensor, static_probability: Tensor, camera_static_probability: Tensor
    ) -> Trajectories:
        """Return the trajectories relative to a template that has moved by ``forward_flow``.

        Args:
            forward_flow: The template's motion, ``(B, 2, h, w)`` in pixels.
            inverse_flow: The inverse of ``forward_flow``, of the same shape.
            static_probability: ``(B, 1, h/2, w/2)``. The probability that each block of 2×2 cells is static, which
                increments or resets ``static_frame_count``.
            camera_static_probability: ``(B, 1, 1, 1)``. The probability that the camera is static, which increments or
                resets ``camera_static_frame_count``.
        """
        positions = sample_at_flow(self.positions, inverse_flow)
        positions.unflatten(1, (2, -1)).sub_(sample_at_flow(forward_flow, inverse_flow)[:, :, None])
        static_probability = resize_image(static_probability, inverse_flow.shape)
        return Trajectories(
            positions,
            sample_at_flow(self.confidence, inverse_flow),
            sample_at_flow(_update_static_frame_count(self.static_frame_count, static_probability), inverse_flow),
            _update_static_frame_count(self.camera_static_frame_count, camera_static_probability),
            self.length,
        )


def _update_static_frame_count(frame_count: Tensor, static_probability: Tensor) -> Tensor:
    """Return ``frame_count + 1``, scaled toward 0 where ``static_probability`` is below 0.5.

    The arguments and the result are ``(B, 1, h, w)`` or ``(B, 1, 1, 1)``. The result is at most
    ``MAX_STATIC_FRAME_COUNT``.
    """
    return ((frame_count + 1) * apply_linear_ramp(static_probability, 0, 0.5)).clamp(max=MAX_STATIC_FRAME_COUNT)


def compute_static_update_gain(static_frame_count: Tensor) -> Tensor:
    """Return the gain of a position update, in (0, 1] and with the shape of ``static_frame_count``.

    The gain is 1 up to ``TRAJECTORY_LENGTH`` static frames, and then decays hyperbolically with the excess count,
    because the template's position already averages frames that are no longer in the trajectory.
    """
    excess_frame_count = (static_frame_count - TRAJECTORY_LENGTH).clamp(min=0)
    return 1 / (1 + excess_frame_count / MOTION_UPDATE_INTERVAL)


def convert_positions_to_series(positions: Tensor) -> Tensor:
    """Return a ``(B, h, w, 2, frame_count)`` view of ``positions`` ``(B, 2 * frame_count, h, w)``.

    The axis of size 2 holds x and y.
    """
    return positions.permute(0, 2, 3, 1).unflatten(3, (2, -1))


def convert_series_to_positions(position_series: Tensor) -> Tensor:
    """Return ``position_series`` ``(B, h, w, 2, frame_count)`` as ``(B, 2 * frame_count, h, w)``.

    The result holds all x coordinates, and then all y coordinates.
    """
    return position_series.flatten(3).permute(0, 3, 1, 2)


def compute_mean_squared_acceleration(position_series: Tensor, lag: int) -> Tensor:
    """Return each cell's mean squared second difference at ``lag`` frames, ``(B, 1, h, w)`` in squared pixels.

    ``position_series`` ``(B, h, w, 2, frame_count)`` holds each cell's x and y in pixels. The mean is over both
    coordinates and all frames.
    """
    acceleration = position_series[..., 2 * lag :] + position_series[..., : -2 * lag]
    return acceleration.sub_(position_series[..., lag:-lag], alpha=2).square_().mean((3, 4))[:, None]


def get_max_lag(position_series: Tensor) -> int:
    """Return the longest lag, in frames, at which to measure the acceleration of ``position_series``.

    ``position_series`` is ``(B, h, w, 2, frame_count)``. The lag is a third of ``frame_count``, clamped between 1 and
    ``MAX_LAG_FRAMES``.
    """
    return min(max(position_series.shape[4] // 3, 1), MAX_LAG_FRAMES)


def compute_tracking_weights(confidence: Tensor) -> Tensor:
    """Return weights in [0, 1] that saturate for cells of high flow ``confidence``. Both are ``(B, 1, h, w)``.

    The saturation level is a confidence-weighted quantile, so a textureless sky is ignored however large it is.
    """
    saturation_level = compute_weighted_quantile(confidence, confidence, 0.4)
    return (confidence / (saturation_level + EPSILON)).clamp_(max=1) ** CONFIDENCE_EXPONENT
