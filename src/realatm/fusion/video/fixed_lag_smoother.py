"""Fixed-lag smoothing: output is delayed by ``lookahead`` frames, so that each output frame also uses later frames."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from realatm.cuda_graphs import CudaGraphRunner
from realatm.fusion.constants import MOTION_UPDATE_INTERVAL
from realatm.fusion.motion.separation import estimate_true_positions
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.fusion.motion.turbulence import TurbulenceEstimate
from realatm.fusion.video import accumulation
from realatm.fusion.video.accumulation import Snapshot
from realatm.fusion.video.rendering import (
    FutureSnapshot,
    PositionEstimate,
    RenderedFrame,
    SnapshotCorrespondence,
    refine_position_estimate,
    render_frame,
)
from realatm.imaging import resize_image
from realatm.registration.exposure import Exposure
from realatm.registration.flow_fields import compose_flows, sample_at_flow
from realatm.registration.robust_statistics import compute_weighted_quantile

EARLY_ESTIMATE_LAG_FRAMES = 8  # frames after which the position of moving content is final
POSITION_SMOOTHING_FACTOR = 0.7  # fraction of a position revision that is deferred each frame


@dataclass
class _BufferedFrame:
    """A frame in the lookahead buffer.

    ``early_estimate`` and ``future_snapshots`` are set ``EARLY_ESTIMATE_LAG_FRAMES`` frames after ``snapshot``, to the
    position estimate and the newest snapshot at that time.
    """

    snapshot: Snapshot
    early_estimate: PositionEstimate | None = None
    future_snapshots: tuple[FutureSnapshot, ...] = ()


def _advance_correspondences(correspondences: SnapshotCorrespondence, snapshot: Snapshot) -> SnapshotCorrespondence:
    """Return ``correspondences`` extended from the previous template to that of the new ``snapshot``.

    ``correspondences`` concatenates the maps of all buffered frames along the batch axis.
    """
    repeats = len(correspondences.forward_flow) // len(snapshot.forward_flow), 1, 1, 1
    forward_flow = compose_flows(correspondences.forward_flow, snapshot.forward_flow.repeat(repeats))
    history_weight, convergence = sample_at_flow(
        torch.cat([snapshot.history_weight, snapshot.convergence], 1).repeat(repeats), forward_flow, "zero"
    ).split(1, 1)
    return SnapshotCorrespondence(
        forward_flow,
        correspondences.cumulative_history_weight * history_weight,
        torch.minimum(correspondences.tracking_mask, convergence),
    )


class FixedLagSmoother:
    """A queue that takes padded frames ``(B, 3, H, W)`` of a batch of shots, and returns them fused, in order.

    Args:
        warm_up_frames: The first frames. They are accumulated in reverse order, so that the first frame is registered
            to an average. The caller must also pass them to :meth:`push_frame`.
        validity_mask: 1 where the warm-up frames contain the scene, ``(B, 1, H/2, W/2)``.
        exposure: The initial mapping from normalized values to input values.
        lookahead: Approximate number of frames that the caller will buffer.
        stabilization: The camera motion to remove, as in ``stabilization.stabilize_camera_path``.

    Attributes:
        cumulative_translation: Translation of the scene in the output up to the last popped frame, ``(B, 2, 1, 1)``,
            in pixels.
    """

    def __init__(
        self,
        warm_up_frames: Sequence[Tensor],
        validity_mask: Tensor,
        exposure: Exposure,
        stabilization: StabilizationMode,
        lookahead: int,
    ) -> None:
        self._stabilization = stabilization
        self._uses_early_estimates = lookahead > 1.5 * EARLY_ESTIMATE_LAG_FRAMES
        self._accumulation_runner = CudaGraphRunner(accumulation.accumulate_frame)
        self._render_runner = CudaGraphRunner(render_frame)
        self._accumulated_frame_count = 0
        self._template = accumulation.initialize_template(warm_up_frames[-1], validity_mask, exposure)
        for frame in warm_up_frames[-2:0:-1]:
            self._accumulate_frame(frame, validity_mask, "off")
        self._template = accumulation.reset_trajectories(self._template)
        self._buffer = deque[_BufferedFrame]()
        self._correspondences: SnapshotCorrespondence | None = None
        self._last_output_positions: Tensor | None = None
        self.cumulative_translation = validity_mask.new_zeros(len(validity_mask), 2, 1, 1)

    def __len__(self) -> int:
        return len(self._buffer)

    @property
    def turbulence(self) -> TurbulenceEstimate:
        """The turbulence estimate of the latest motion update."""
        return self._template.motion_estimate.posterior.turbulence

    def _accumulate_frame(self, frame: Tensor, validity_mask: Tensor, stabilization: StabilizationMode) -> Snapshot:
        """Add ``frame`` to the template and return its snapshot. The tensors are as in :meth:`push_frame`."""
        self._accumulated_frame_count += 1
        is_motion_update_frame = self._accumulated_frame_count % MOTION_UPDATE_INTERVAL == 0
        self._template, snapshot = self._accumulation_runner(
            self._template, frame, validity_mask, stabilization, is_motion_update_frame
        )
        return snapshot

    def _get_correspondence(self, index: int) -> SnapshotCorrespondence:
        """Return views of the correspondence from the buffered frame at ``index`` to the current template."""
        assert self._correspondences is not None
        batch_size = len(self._template.image)
        return SnapshotCorrespondence._make(
            values[index * batch_size : (index + 1) * batch_size] for values in self._correspondences
        )

    def _map_positions_to_snapshot(self, index: int, positions: Tensor) -> PositionEstimate:
        """Return the shift from each cell of the buffered snapshot at ``index`` to its output position.

        ``positions`` ``(B, 2, h, w)`` are the output positions of the current template's cells, in pixels relative to
        those cells.
        """
        correspondence = self._get_correspondence(index)
        return PositionEstimate(
            correspondence.forward_flow + sample_at_flow(positions, correspondence.forward_flow),
            correspondence.tracking_mask,
        )

    def push_frame(self, frame: Tensor, validity_mask: Tensor) -> None:
        """Accumulate the padded ``frame`` ``(B, 3, H, W)`` in the template, and append its snapshot to the buffer.

        ``validity_mask`` ``(B, 1, H/2, W/2)`` is 1 where ``frame`` contains the scene. ``frame`` is float RGB in
        [0, 1].
        """
        snapshot = self._accumulate_frame(frame, validity_mask, self._stabilization)
        correspondences = SnapshotCorrespondence(
            torch.zeros_like(snapshot.forward_flow), torch.ones_like(snapshot.history_weight), snapshot.convergence
        )
        if self._correspondences is not None and self._buffer:
            correspondences = SnapshotCorrespondence._make(
                map(
                    torch.cat,
                    zip(_advance_correspondences(self._correspondences, snapshot), correspondences, strict=True),
                )
            )
        self._correspondences = correspondences
        self._buffer.append(_BufferedFrame(snapshot))
        if self._last_output_positions is not None:
            self._last_output_positions = sample_at_flow(
                self._last_output_positions - snapshot.forward_flow, snapshot.inverse_flow
            )
        if self._uses_early_estimates and (index := len(self) - 1 - EARLY_ESTIMATE_LAG_FRAMES) >= 0:
            self._store_early_estimate(index)

    def _store_early_estimate(self, index: int) -> None:
        """Store the current position estimate and the newest snapshot in the buffered frame at ``index``.

        Moving content soon deforms or can no longer be tracked, so it does not benefit from a longer lag.
        """
        buffered_frame = self._buffer[index]
        (positions,) = estimate_true_positions(
            self._template.trajectories, self._template.motion_estimate, [EARLY_ESTIMATE_LAG_FRAMES]
        )
        buffered_frame.early_estimate = self._map_positions_to_snapshot(index, positions)
        # A view would keep the correspondences of all buffered frames allocated.
        correspondence = SnapshotCorrespondence._make(values.clone() for values in self._get_correspondence(index))
        buffered_frame.future_snapshots = (FutureSnapshot(self._buffer[-1].snapshot, correspondence),)

    def pop_renderer(self) -> Callable[[], RenderedFrame]:
        """Remove the oldest buffered frame, and return a function that renders it, which any thread may call."""
        age = len(self) - 1
        motion_estimate = self._template.motion_estimate
        positions, previous_positions = estimate_true_positions(
            self._template.trajectories, motion_estimate, [age, age + 1]
        )
        if self._last_output_positions is not None:
            # True motion is applied immediately. Revisions of the estimate would cause jitter, so they are smoothed.
            positions = positions + POSITION_SMOOTHING_FACTOR * (self._last_output_positions - previous_positions)
            self.cumulative_translation = self.cumulative_translation + compute_weighted_quantile(
                positions - self._last_output_positions, torch.ones_like(positions[:, :1]), 0.5
            )
        self._last_output_positions = positions
        position_estimate, correspondence = self._map_positions_to_snapshot(0, positions), self._get_correspondence(0)
        oldest_frame, newest_frame = self._buffer[0], self._buffer[-1]
        if oldest_frame.early_estimate is not None:
            slow_motion_probability = sample_at_flow(
                resize_image(motion_estimate.posterior.slow_motion_probability, positions.shape),
                correspondence.forward_flow,
            )
            position_estimate = refine_position_estimate(
                oldest_frame.early_estimate, position_estimate, slow_motion_probability
            )
            correspondence = correspondence._replace(
                cumulative_history_weight=correspondence.cumulative_history_weight * slow_motion_probability
            )
        future_snapshots = oldest_frame.future_snapshots
        if oldest_frame.early_estimate is None or age > EARLY_ESTIMATE_LAG_FRAMES:
            future_snapshots += (FutureSnapshot(newest_frame.snapshot, correspondence),)
        assert self._correspondences is not None
        self._correspondences = SnapshotCorrespondence._make(
            values[len(positions) :] for values in self._correspondences
        )
        self._buffer.popleft()
        jitter, tilt = self.turbulence.jitter, self.turbulence.differential_tilt
        return partial(self._render_runner, oldest_frame.snapshot, future_snapshots, position_estimate, jitter, tilt)
