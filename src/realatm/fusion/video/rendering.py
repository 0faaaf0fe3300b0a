"""Rendering of a buffered frame from snapshots, which are the states of the template (the running average).

The frame's own snapshot and later snapshots are warped to the turbulence-free position, and blended. Images are
``(B, 3, H, W)``. Maps and flows are at half resolution, or on the cell grid ``(h, w)``.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import COARSE_DENOISE_SIGMA, FEATHER_SIGMA, NARROW_FEATHER_SIGMA
from realatm.fusion.video.accumulation import Snapshot
from realatm.imaging import average_pool, blur_image, compute_luma, erode_image, resize_image, warp_by_flow
from realatm.networks.conditioning import ConditionedFrame
from realatm.registration.constants import CELL_SIZE
from realatm.registration.exposure import Exposure, estimate_illumination_change
from realatm.registration.flow_fields import (
    compose_flows,
    evaluate_affine,
    fit_affine,
    inpaint_flow,
    invert_flow,
    sample_at_flow,
    warp_image,
)
from realatm.registration.robust_statistics import apply_linear_ramp, compute_weighted_quantile

WIDE_FEATHER_SIGMA = 2.0  # cells; spreads the ghosting mask around cells that have not converged
HISTORY_WEIGHT_RANGE = (0.2, 0.55)  # cumulative history weight over which a later average is blended in
MAX_SHIFT_JITTER_RATIO = 1.6  # limits a cell's local shift, relative to the jitter
SHIFT_SMOOTHING_SIGMA = 0.5  # cells; smooths the non-affine shift to the output position
GHOST_VARIANCE_RATIO = 1.5  # of the squared difference from the input frame to the running variance
GHOST_VARIANCE_FLOOR = 3e-6  # squared normalized intensity


class SnapshotCorrespondence(NamedTuple):
    """The correspondence from a snapshot to a later template, on the snapshot's cell grid.

    Args:
        forward_flow: Flow from the snapshot to the later template, ``(B, 2, h, w)`` in pixels.
        cumulative_history_weight: Fraction of each cell's content that the later template retains, ``(B, 1, h, w)``.
        tracking_mask: 1 for cells that were tracked through every step, and 0 where tracking failed, ``(B, 1, h, w)``.
    """

    forward_flow: Tensor
    cumulative_history_weight: Tensor
    tracking_mask: Tensor


class FutureSnapshot(NamedTuple):
    """A later snapshot, and the correspondence to it from the snapshot that is being rendered."""

    snapshot: Snapshot
    correspondence: SnapshotCorrespondence


class PositionEstimate(NamedTuple):
    """The output position of each cell of a snapshot.

    Args:
        shift: Displacement from the cell to its output position, ``(B, 2, h, w)`` in pixels.
        confidence: Reliability of ``shift``, ``(B, 1, h, w)`` in [0, 1].
    """

    shift: Tensor
    confidence: Tensor


class RenderedFrame(NamedTuple):
    """A fused frame, padded, at the working scale and in normalized exposure.

    Args:
        conditioned: The fused image and its conditioning maps.
        exposure: The mapping from normalized values to those of the input frame.
        flow_to_input: Flow from the fused image to the input frame, ``(B, 2, h, w)`` on the cell grid, in pixels.
    """

    conditioned: ConditionedFrame
    exposure: Exposure
    flow_to_input: Tensor


def _erode_and_feather_mask(mask: Tensor, sigma: float) -> Tensor:
    """Return ``mask`` ``(B, 1, h, w)`` eroded by one cell, and blurred by a Gaussian of ``sigma`` cells."""
    return blur_image(erode_image(mask), sigma)


def _extract_tilt(local_flow: Tensor, confidence: Tensor) -> Tensor:
    """Return the turbulent component of ``local_flow``, by inpainting its outliers and its cells of low ``confidence``.

    An outlier is flow that deforms a moving object to match the template. ``local_flow`` and the result are
    ``(B, 2, h, w)`` in pixels, and ``confidence`` is ``(B, 1, h, w)`` in [0, 1].
    """
    squared_residual = (local_flow - inpaint_flow(local_flow, confidence / 10)).square().sum(1, keepdim=True)
    median_residual = compute_weighted_quantile(squared_residual, torch.ones_like(squared_residual), 0.5)
    return inpaint_flow(local_flow, confidence / (1 + squared_residual / (8 * median_residual + 1e-4)) ** 2)


def _detect_ghosting(frame: Tensor, image: Tensor, variance: Tensor, convergence: Tensor) -> Tensor:
    """Return a mask ``(B, 1, h, w)`` in [0, 1], on the cell grid, of where the fused ``image`` may contain ghosting.

    The mask marks differences from ``frame`` that exceed the running ``variance`` ``(B, 1, H/2, W/2)``, and the
    vicinity of low ``convergence`` ``(B, 1, h, w)``. Both images are ``(B, 3, H, W)``, in normalized exposure.
    """
    difference = blur_image(average_pool(frame, CELL_SIZE) - average_pool(image, CELL_SIZE), COARSE_DENOISE_SIGMA)
    squared_difference = blur_image(compute_luma(difference * difference), FEATHER_SIGMA)
    threshold = GHOST_VARIANCE_RATIO * average_pool(variance, CELL_SIZE // 2) + GHOST_VARIANCE_FLOOR
    excess_ratio = squared_difference / threshold - 1
    return torch.maximum(excess_ratio.clamp(0, 1), 1 - blur_image(convergence, WIDE_FEATHER_SIGMA) ** 4)


def refine_position_estimate(
    early_estimate: PositionEstimate, late_estimate: PositionEstimate, slow_motion_probability: Tensor
) -> PositionEstimate:
    """Return a blend of two position estimates of one snapshot, made at different times.

    ``early_estimate`` is made ``EARLY_ESTIMATE_LAG_FRAMES`` frames after the snapshot, and ``late_estimate`` when the
    frame is output. The result is ``late_estimate`` where ``slow_motion_probability`` ``(B, 1, h, w)`` is high.
    Elsewhere it is ``early_estimate`` plus the affine part of the difference between the estimates.
    """
    blend_weight = late_estimate.confidence * slow_motion_probability
    revision = late_estimate.shift - early_estimate.shift
    camera_weight = apply_linear_ramp(blend_weight.mean((2, 3), keepdim=True), 0, 0.2)
    camera_revision = evaluate_affine(fit_affine(revision, blend_weight), revision) * camera_weight
    return PositionEstimate(
        early_estimate.shift + camera_revision.lerp(revision, blend_weight),
        torch.maximum(early_estimate.confidence, blend_weight),
    )


def _compute_flow_to_snapshot(position_estimate: PositionEstimate, jitter: Tensor) -> Tensor:
    """Return the flow from the output to the snapshot, with its non-affine part clamped, inpainted and smoothed.

    The flow, ``(B, 2, h, w)`` in pixels, is the inverse of ``position_estimate.shift``. The clamp limit is
    ``MAX_SHIFT_JITTER_RATIO`` times the larger of ``jitter``, ``(B, 1, 1, 1)`` in pixels, and the typical non-affine
    shift.
    """
    shift, confidence = position_estimate
    camera_shift = evaluate_affine(fit_affine(shift, confidence), shift)
    local_shift = shift - camera_shift
    typical_shift = 2 * compute_weighted_quantile(local_shift.abs(), confidence, 0.75).amax(1, keepdim=True)
    max_shift = MAX_SHIFT_JITTER_RATIO * torch.maximum(jitter, typical_shift)
    local_shift = inpaint_flow(local_shift.clamp(-max_shift, max_shift), confidence)
    return invert_flow(camera_shift + blur_image(local_shift, SHIFT_SMOOTHING_SIGMA))


def _warp_snapshot(snapshot: Snapshot, flow: Tensor) -> tuple[Tensor, Tensor]:
    """Return the image ``(B, 3, H, W)`` and frame counts ``(B, 1, H/2, W/2)`` of ``snapshot``, warped by ``flow``.

    ``flow`` is ``(B, 2, h, w)`` on the cell grid, in pixels. The image is in about [0, 1].
    """
    frame_counts = warp_by_flow(
        snapshot.frame_counts, resize_image(flow / 2, snapshot.frame_counts.shape), border="zero"
    )
    return warp_image(snapshot.image, flow), frame_counts


def _blend_future_snapshot(
    image: Tensor, frame_counts: Tensor, future_snapshot: FutureSnapshot, flow_to_snapshot: Tensor
) -> tuple[Tensor, Tensor]:
    """Blend the average of ``future_snapshot`` into ``image`` in place, and return ``image`` and the new frame counts.

    The later average is matched to the illumination of ``image``. It is used where the scene has not changed between
    the two snapshots, and where ``image`` has no data.

    Args:
        image: The average at the output position, ``(B, 3, H, W)``.
        frame_counts: Effective number of frames in ``image``, ``(B, 1, H/2, W/2)``.
        flow_to_snapshot: Flow from the output to the snapshot being rendered, ``(B, 2, h, w)`` in pixels.
    """
    flow_to_future = compose_flows(flow_to_snapshot, future_snapshot.correspondence.forward_flow)
    future_image, future_counts = _warp_snapshot(future_snapshot.snapshot, flow_to_future)
    future_mask = future_counts.clamp(max=1)
    unchanged_mask = apply_linear_ramp(future_snapshot.correspondence.cumulative_history_weight, *HISTORY_WEIGHT_RANGE)
    unchanged_mask = sample_at_flow(_erode_and_feather_mask(unchanged_mask, FEATHER_SIGMA), flow_to_snapshot)
    newly_visible_mask = future_mask.sub(frame_counts, alpha=4).clamp_(min=0)
    blend_weight = torch.maximum(resize_image(unchanged_mask, frame_counts.shape) * future_mask, newly_visible_mask)

    overlap_mask = average_pool(blend_weight * frame_counts.clamp(max=1), 4)
    illumination = estimate_illumination_change(average_pool(image, 8), average_pool(future_image, 8), overlap_mask)
    future_image += resize_image(illumination, image.shape)
    return image.lerp_(future_image, resize_image(blend_weight, image.shape)), frame_counts.lerp(
        future_counts, blend_weight
    )


def render_frame(
    snapshot: Snapshot,
    future_snapshots: Sequence[FutureSnapshot],
    position_estimate: PositionEstimate,
    jitter: Tensor,
    differential_tilt: Tensor,
) -> RenderedFrame:
    """Return the fused frame of ``snapshot``. Each average is resampled only once, directly to the output position.

    Args:
        future_snapshots: Later averages to blend in, oldest first.
        position_estimate: The output position of each cell of ``snapshot``.
        jitter: ``TurbulenceEstimate.jitter``, ``(B, 1, 1, 1)`` in pixels, which limits local shifts.
        differential_tilt: ``TurbulenceEstimate.differential_tilt``, ``(B, 1, 1, 1)`` in pixels, which is stored in the
            result as the generator's tilt input.
    """
    flow_to_snapshot = _compute_flow_to_snapshot(position_estimate, jitter)
    image, frame_counts = _warp_snapshot(snapshot, flow_to_snapshot)
    for future_snapshot in future_snapshots:
        image, frame_counts = _blend_future_snapshot(image, frame_counts, future_snapshot, flow_to_snapshot)

    # Flow is unreliable where the scene has just changed. There the input frame is used, minus the surrounding tilt.
    convergence = sample_at_flow(snapshot.convergence, flow_to_snapshot, "zero")
    convergence = _erode_and_feather_mask(convergence, NARROW_FEATHER_SIGMA)
    flow_to_input = compose_flows(flow_to_snapshot, snapshot.observed_flow)
    camera_flow = evaluate_affine(fit_affine(flow_to_input, convergence), flow_to_input)
    flow_to_input = camera_flow + _extract_tilt(flow_to_input - camera_flow, convergence)
    frame = snapshot.exposure.normalize_image(warp_image(snapshot.frame, flow_to_input))
    frame_mask = sample_at_flow(average_pool(snapshot.validity_mask, CELL_SIZE // 2), flow_to_input, "zero")
    image.lerp_(frame, resize_image(torch.minimum(1 - convergence, frame_mask), image.shape))

    # The generator gets the input frame only where ghosting is possible, since elsewhere it would cause flicker.
    variance = warp_by_flow(snapshot.variance, resize_image(flow_to_snapshot / 2, snapshot.variance.shape))
    frame.lerp_(
        image, resize_image(1 - _detect_ghosting(frame, image, variance, convergence) * frame_mask, image.shape)
    )
    variance = variance / snapshot.variance_bias_correction
    conditioned_frame = ConditionedFrame(image, frame_counts, differential_tilt, variance, frame)
    return RenderedFrame(conditioned_frame, snapshot.exposure, flow_to_input)
