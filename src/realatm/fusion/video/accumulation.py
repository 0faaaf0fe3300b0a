"""The template: a motion-compensated running average of a shot, whose frame count is reduced where the scene changes.

:func:`accumulate_frame` never synchronizes with its device and treats samples independently, so it runs a batch of
clips on a GPU as well as one clip on a CPU. Images are padded float RGB frames at the working scale, ``(B, 3, H, W)``
in about [0, 1]. Maps are at half resolution, ``(B, 1, H/2, W/2)``, or on the cell grid, ``(B, C, h, w)``. Flows are in
pixels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import COARSE_DENOISE_SIGMA, FEATHER_SIGMA, MIN_FRAME_COUNT
from realatm.fusion.innovation import clamp_to_neighborhood, compute_innovation, compute_sharpness_ratio
from realatm.fusion.motion.separation import MotionEstimate, estimate_true_positions, separate_motion
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.fusion.motion.trajectories import Trajectories
from realatm.imaging import average_pool, blur_image, compute_luma, resize_image, warp_by_flow
from realatm.registration.constants import CELL_SIZE
from realatm.registration.exposure import (
    Exposure,
    apply_exposure_deadband,
    compute_lowpass,
    estimate_illumination_change,
    fit_exposure,
)
from realatm.registration.flow_fields import invert_flow, sample_at_flow, warp_image
from realatm.registration.optical_flow import MaskedImage, estimate_flow
from realatm.registration.robust_statistics import apply_linear_ramp

MAX_FRAME_COUNT_AFTER_WARM_UP = 5  # caps the effective frame count; the warm-up frames are accumulated again
ILLUMINATION_UPDATE_RATE = 0.25  # per frame
MOTION_GATE_RANGE_PIXELS = (0.75, 1.5)  # pixels; larger motion is applied before the next motion update
MAX_ACCUMULATED_FRAMES = 96  # caps the effective frame count of the running average
SHARPNESS_EXPONENT = 2.5  # a frame's weight is its sharpness ratio to this power
STATIC_SHARPNESS_EXPONENT = 3.5  # for a static scene and camera, where more frames are available
STATIC_RAMP_FRAMES = 8  # static frames after which a cell is treated as fully static
STATIC_HISTORY_REJECTION_REDUCTION = 0.99  # fraction of history rejection that static cells skip
CONVERGENCE_FRAME_COUNT_RANGE = (1.8, 4.2)  # accumulated frames over which the average replaces the input frame
VARIANCE_WINDOW_FRAMES = 32  # time constant of the running variance


class Template(NamedTuple):
    """The recursive state that one accumulation step passes to the next.

    Args:
        image: The running average, ``(B, 3, H, W)``, in normalized exposure.
        frame_counts: Effective number of frames in the average, ``(B, 1, H/2, W/2)``.
        variance: Exponential moving average of a frame's squared difference from ``image``, ``(B, 1, H/2, W/2)``.
        variance_bias_correction: Divisor ``(B, 1, 1, 1)`` that corrects ``variance`` for its zero initialization, as in
            Adam.
        exposure: The exposure of the latest frame.
        predicted_flow: Initial estimate of the flow to the next frame, ``(B, 2, h, w)`` on the cell grid, in pixels.
        optional_motion_estimate: ``None`` until the trajectories have ``MIN_FRAME_COUNT`` frames.
    """

    image: Tensor
    frame_counts: Tensor
    variance: Tensor
    variance_bias_correction: Tensor
    exposure: Exposure
    trajectories: Trajectories
    predicted_flow: Tensor
    optional_motion_estimate: MotionEstimate | None = None

    @property
    def motion_estimate(self) -> MotionEstimate:
        """The motion estimate, which requires trajectories of at least ``MIN_FRAME_COUNT`` frames."""
        assert self.optional_motion_estimate is not None
        return self.optional_motion_estimate


class Snapshot(NamedTuple):
    """The state needed to render one frame: the frame, the :class:`Template` fields that include it, and motion maps.

    The three flows are ``(B, 2, h, w)`` in pixels. ``history_weight`` and ``convergence`` are ``(B, 1, h, w)`` in
    [0, 1].

    Args:
        frame: The padded input frame, ``(B, 3, H, W)`` in [0, 1], in its original exposure.
        validity_mask: 1 where ``frame`` contains the scene, ``(B, 1, H/2, W/2)``.
        forward_flow: The motion of the template in this step, from the previous template to this one.
        inverse_flow: The inverse of ``forward_flow``.
        observed_flow: Flow from this template to ``frame``.
        history_weight: Fraction of the previous frame count that history rejection retained.
        convergence: 1 where the average has enough frames, and 0 where its history was just rejected.
    """

    frame: Tensor
    validity_mask: Tensor
    exposure: Exposure
    image: Tensor
    frame_counts: Tensor
    variance: Tensor
    variance_bias_correction: Tensor
    forward_flow: Tensor
    inverse_flow: Tensor
    observed_flow: Tensor
    history_weight: Tensor
    convergence: Tensor


def initialize_template(frame: Tensor, validity_mask: Tensor, exposure: Exposure) -> Template:
    """Return a template that contains only ``frame`` ``(B, 3, H, W)``, normalized by removing ``exposure``.

    ``validity_mask`` ``(B, 1, H/2, W/2)`` is 1 where ``frame`` contains the scene. ``frame`` is float RGB in [0, 1].
    """
    trajectories = Trajectories.from_image_shape(frame)
    return Template(
        image=exposure.normalize_image(frame),
        frame_counts=validity_mask,
        variance=torch.zeros_like(validity_mask),
        variance_bias_correction=frame.new_zeros(len(frame), 1, 1, 1),
        exposure=exposure,
        trajectories=trajectories,
        predicted_flow=trajectories.latest_positions,
    )


def reset_trajectories(template: Template) -> Template:
    """Return ``template`` with empty trajectories and capped frame counts, for use after the reverse warm-up pass."""
    trajectories = Trajectories.from_image_shape(template.image)
    return template._replace(
        frame_counts=template.frame_counts.clamp(max=MAX_FRAME_COUNT_AFTER_WARM_UP),
        trajectories=trajectories,
        predicted_flow=trajectories.latest_positions,
        optional_motion_estimate=None,
    )


def _suppress_small_motion(local_motion: Tensor) -> Tensor:
    """Return ``local_motion``, ``(B, 2, h, w)`` in pixels, with small displacements attenuated to 0.

    The gain rises from 0 to 1 as the magnitude crosses ``MOTION_GATE_RANGE_PIXELS``.
    """
    magnitude = torch.hypot(*local_motion.split(1, 1))
    return local_motion * blur_image(apply_linear_ramp(magnitude, *MOTION_GATE_RANGE_PIXELS), FEATHER_SIGMA)


def _compensate_motion(
    template: Template, flow: Tensor, stabilization: StabilizationMode, is_motion_update_frame: bool
) -> tuple[Template, Tensor, Tensor, Tensor]:
    """Warp ``template`` to the scene's estimated turbulence-free position in the newest frame.

    Args:
        flow: Flow from ``template`` to the frame, ``(B, 2, H/2, W/2)`` in pixels.
        stabilization: The camera motion to remove, as in :func:`accumulate_frame`.
        is_motion_update_frame: Whether to infer the motion posterior again and to apply small motions.

    Returns:
        The warped template; ``flow`` relative to the warped template; and the forward and inverse flow of the warp,
        each ``(B, 2, h, w)`` on the cell grid, in pixels.
    """
    trajectories = template.trajectories
    is_motion_update_frame = is_motion_update_frame or template.optional_motion_estimate is None
    estimate = separate_motion(
        trajectories, stabilization, None if is_motion_update_frame else template.motion_estimate
    )
    posterior = estimate.posterior
    positions, previous_positions = estimate_true_positions(trajectories, estimate, [0, 1])

    # Each resampling blurs the image, so translation is rounded and small motion is deferred to the next motion update.
    translation = estimate.stabilized_path[:, :, 0, 0, None, None]
    local_motion = positions - translation
    forward_flow = translation.round() + (
        local_motion if is_motion_update_frame else _suppress_small_motion(local_motion)
    )
    inverse_flow = invert_flow(forward_flow)
    half_resolution_flow = resize_image(inverse_flow / 2, flow.shape)
    tilt = blur_image(trajectories.latest_positions - positions, FEATHER_SIGMA)
    predicted_flow = 2 * positions - previous_positions - forward_flow + posterior.turbulence.persistence * tilt
    warped_template = template._replace(
        image=warp_image(template.image, inverse_flow, "spline"),
        frame_counts=warp_by_flow(template.frame_counts, half_resolution_flow, border="zero"),
        variance=warp_by_flow(template.variance, half_resolution_flow),
        trajectories=trajectories.compensate_motion(
            forward_flow, inverse_flow, posterior.static_probability, estimate.camera_static_probability
        ),
        predicted_flow=sample_at_flow(predicted_flow, inverse_flow),
        optional_motion_estimate=estimate.compensate_motion(forward_flow, inverse_flow),
    )
    flow_to_frame = warp_by_flow(flow, half_resolution_flow).add_(half_resolution_flow, alpha=2)
    return warped_template, flow_to_frame, forward_flow, inverse_flow


def _match_illumination(image: Tensor, registered_frame: Tensor, overlap_mask: Tensor) -> tuple[Tensor, Exposure]:
    """Return ``image`` adapted to the local illumination of ``registered_frame``, and the frame's relative exposure.

    The images are ``(B, 3, H, W)`` in about [0, 1]. ``overlap_mask`` ``(B, 1, H/2, W/2)`` is 1 where both contain the
    scene.
    """
    template_lowpass, frame_lowpass = compute_lowpass(image), compute_lowpass(registered_frame)
    overlap_mask = average_pool(overlap_mask, 4).square()
    exposure_change = fit_exposure(frame_lowpass, template_lowpass, overlap_mask)
    illumination_change = ILLUMINATION_UPDATE_RATE * estimate_illumination_change(
        exposure_change.normalize_image(frame_lowpass), template_lowpass, overlap_mask
    )
    adapted_image = resize_image(illumination_change, image.shape).add_(image)
    return adapted_image, apply_exposure_deadband(exposure_change, template_lowpass, overlap_mask)


def _compute_sharpness_exponent(trajectories: Trajectories) -> Tensor:
    """Return the exponent that converts each cell's sharpness ratio to a frame weight, ``(B, 1, h, w)``.

    The exponent rises from ``SHARPNESS_EXPONENT`` to ``STATIC_SHARPNESS_EXPONENT`` while both the cell and the camera
    stay static for ``STATIC_RAMP_FRAMES`` frames.
    """
    static_frame_count = torch.minimum(trajectories.static_frame_count, trajectories.camera_static_frame_count)
    static_weight = apply_linear_ramp(static_frame_count, 0, STATIC_RAMP_FRAMES)
    return SHARPNESS_EXPONENT + static_weight * (STATIC_SHARPNESS_EXPONENT - SHARPNESS_EXPONENT)


def _update_frame_counts(
    template: Template, frame_mask: Tensor, change_score: Tensor, sharpness_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Reduce the template's frame counts where the scene has changed, and add the weight of a new frame.

    Args:
        frame_mask: The frame's validity mask, registered to the template, ``(B, 1, H/2, W/2)``.
        change_score: ``Innovation.change_score``, ``(B, 1, H/2, W/2)``, which drives history rejection.
        sharpness_weight: The frame's lucky-imaging weight, ``(B, 1, h, w)`` on the cell grid.

    Returns:
        The new counts and the frame's blend weight, each ``(B, 1, H/2, W/2)``, and the snapshot's
        ``history_weight`` and ``convergence``, each ``(B, 1, h, w)``.
    """
    frame_weight = resize_image(sharpness_weight, frame_mask.shape) * frame_mask.square() + 1e-4
    # In a static cell, a large innovation is more likely to be strong turbulence than a scene change.
    static_weight = apply_linear_ramp(template.trajectories.static_frame_count, 0, STATIC_RAMP_FRAMES)
    rejection_gain = resize_image(1 - STATIC_HISTORY_REJECTION_REDUCTION * static_weight, frame_mask.shape)
    history_weight = (template.frame_counts * change_score).mul_(frame_mask).mul_(rejection_gain).add_(1).reciprocal_()
    frame_counts = frame_weight.addcmul(template.frame_counts, history_weight).clamp_(max=MAX_ACCUMULATED_FRAMES)
    # Outside the frame, the average is the only data, so it counts as converged.
    convergence = torch.maximum(
        apply_linear_ramp(frame_counts, *CONVERGENCE_FRAME_COUNT_RANGE), 1 - frame_mask.square()
    )
    convergence = blur_image(average_pool(convergence, CELL_SIZE // 2), COARSE_DENOISE_SIGMA)
    return frame_counts, frame_weight / frame_counts, average_pool(history_weight, CELL_SIZE // 2), convergence


def accumulate_frame(
    template: Template,
    frame: Tensor,
    validity_mask: Tensor,
    stabilization: StabilizationMode,
    is_motion_update_frame: bool,
) -> tuple[Template, Snapshot]:
    """Register ``frame`` and add it to ``template``. Return the new template and a snapshot for rendering.

    Args:
        frame: The padded frame, ``(B, 3, H, W)`` in [0, 1], in its original exposure.
        validity_mask: 1 where ``frame`` contains the scene, and 0 in padding and overlays, ``(B, 1, H/2, W/2)``.
        stabilization: The camera motion to remove, as in ``stabilization.stabilize_camera_path``.
        is_motion_update_frame: Whether to infer the motion posterior again and to apply small motions.
    """
    normalized_frame = template.exposure.normalize_image(frame)
    flow, confidence = estimate_flow(
        MaskedImage(compute_luma(template.image), template.frame_counts.clamp(max=1)),
        MaskedImage(compute_luma(normalized_frame), validity_mask),
        template.predicted_flow,
    )
    trajectories = template.trajectories.append_observation(
        average_pool(flow, CELL_SIZE // 2), average_pool(confidence, CELL_SIZE // 2)
    )
    template = template._replace(trajectories=trajectories)
    forward_flow = inverse_flow = torch.zeros_like(template.predicted_flow)
    if trajectories.length >= MIN_FRAME_COUNT:
        template, flow, forward_flow, inverse_flow = _compensate_motion(
            template, flow, stabilization, is_motion_update_frame
        )

    registered_frame = warp_image(normalized_frame, flow)
    frame_mask = warp_by_flow(validity_mask, flow / 2, border="zero")
    overlap_mask = frame_mask * template.frame_counts.clamp(max=1)
    image, exposure_change = _match_illumination(template.image, registered_frame, overlap_mask)
    registered_frame = exposure_change.normalize_image(registered_frame)

    half_resolution_frame = average_pool(registered_frame, 2)
    innovation = compute_innovation(half_resolution_frame, average_pool(image, 2), template.variance, overlap_mask)
    sharpness_ratio = compute_sharpness_ratio(registered_frame, image, overlap_mask)
    sharpness_weight = sharpness_ratio ** _compute_sharpness_exponent(template.trajectories)
    frame_counts, blend_weight, history_weight, convergence = _update_frame_counts(
        template, frame_mask, innovation.change_score, sharpness_weight
    )
    image.lerp_(registered_frame, resize_image(blend_weight, image.shape))

    bias_correction = template.variance_bias_correction
    template = template._replace(
        image=clamp_to_neighborhood(image, half_resolution_frame, frame_counts, frame_mask),
        frame_counts=frame_counts,
        variance=template.variance.lerp(innovation.variance, overlap_mask / VARIANCE_WINDOW_FRAMES),
        variance_bias_correction=bias_correction + (1 - bias_correction) / VARIANCE_WINDOW_FRAMES,
        exposure=template.exposure.compose_with(exposure_change),
    )
    return template, Snapshot(
        frame=frame,
        validity_mask=validity_mask,
        exposure=template.exposure,
        image=template.image,
        frame_counts=template.frame_counts,
        variance=template.variance,
        variance_bias_correction=template.variance_bias_correction,
        forward_flow=forward_flow,
        inverse_flow=inverse_flow,
        observed_flow=template.trajectories.latest_positions,
        history_weight=history_weight,
        convergence=convergence,
    )
