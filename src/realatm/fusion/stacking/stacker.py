"""Lucky imaging: fusion of all frames of a static scene into one image, in constant memory (Zhu and Milanfar, 2013).

The reference image starts as the unweighted mean of the frames, which is blurred but geometrically undistorted. Each
iteration registers the frames to it and averages them again. Flow is estimated at the working size, and the final
average is computed at full size.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from realatm.errors import InputError
from realatm.fusion.analysis.working_geometry import WorkingGeometry
from realatm.fusion.composition import upsample_flow
from realatm.fusion.constants import MIN_FRAME_SIZE
from realatm.fusion.stacking.alignment import StackAligner, WeightedAverage, create_aligner, read_selected_frames
from realatm.fusion.stacking.dispersion import correct_dispersion
from realatm.fusion.stacking.frame_selection import SelectedFrame, select_stack_frames
from realatm.fusion.stacking.tilt_estimation import TiltEstimator
from realatm.imaging import average_pool, blur_image, resize_image, warp_by_flow
from realatm.networks.conditioning import ConditionedFrame
from realatm.registration.constants import ANTIALIAS_SIGMA, CELL_SIZE
from realatm.registration.exposure import Exposure
from realatm.registration.flow_fields import invert_flow, warp_image
from realatm.registration.robust_statistics import compute_weighted_mean
from realatm.tensors import pixels_to_planes

REFERENCE_FRAME_COUNT = 24  # averaged into the reference image
REFERENCE_BLUR_SIGMAS = (4, 2, 0)  # pixels, per iteration; blur extends the range of the optical flow
VARIANCE_FRAME_WEIGHT_CAP = 1e-3  # caps a frame's weight, so that all inliers contribute equally to the variance
MAX_RECENTERING_SHIFT = 16.0  # working pixels; a larger shift is scene drift, not tilt
SPLIT_HALF_GAP_FRAMES = 8  # skipped between the halves of a clip, so that their turbulence decorrelates
MIN_SPLIT_HALF_FRAME_COUNT = 8  # distinct frames that split-half verification needs


class Stack(NamedTuple):
    """The registered average of a static scene.

    Args:
        conditioned: The normalized average at ``geometry.active_size``, with its conditioning maps.
        exposure: The mapping from the normalized average to the mean exposure of the input frames.
        reference_pixels: The input frame ``(H, W, 1 or 3)`` that defines the field of view, and supplies the output's
            letterbox and overlays.
        overlays: The overlay mask, ``(1, 1, *geometry.working_size)``, or None without overlays.
        used_frame_count: The number of frames averaged, out of ``total_frame_count``.
        has_water_distortion: Whether the distortion is that of a water surface, and not of the atmosphere.
    """

    conditioned: ConditionedFrame
    exposure: Exposure
    geometry: WorkingGeometry
    reference_pixels: Tensor
    overlays: Tensor | None
    used_frame_count: int
    total_frame_count: int
    has_water_distortion: bool = False


class HalfStacks(NamedTuple):
    """The stacks of the first and second half of a clip, built from disjoint frames and separate reference images."""

    first: Stack
    second: Stack


def _select_evenly_spaced_frames(frames: Sequence[SelectedFrame], max_count: int) -> list[SelectedFrame]:
    """Return at most ``max_count`` of ``frames``, at evenly spaced indices from the first to the last."""
    return [frames[index] for index in np.unique(np.linspace(0, len(frames) - 1, max_count).round().astype(int))]


def _average_registered_frames(
    aligner: StackAligner,
    selection: Sequence[SelectedFrame],
    reference_image: Tensor,
    variance: Tensor,
    *,
    at_full_size: bool,
    sigma: float = 0,
    tilt_estimator: TiltEstimator | None = None,
) -> tuple[ConditionedFrame, Exposure]:
    """Return the weighted average of ``selection`` registered to ``reference_image``, and the mean relative exposure.

    The average is warped by the inverse of the mean flow, which removes the reference image's own distortion.

    Args:
        reference_image: Normalized RGB in about [0, 1], ``(1, 3, H, W)`` at the padded size.
        variance: The expected squared difference from ``reference_image``, ``(1, 1, H/2, W/2)``.
        at_full_size: Whether to average at ``geometry.active_size``, instead of ``geometry.padded_size``.
        sigma: The Gaussian blur for flow estimation, in working pixels; 0 for none.
        tilt_estimator: If given, its ``add_frame`` is called with each registered frame.
    """
    geometry = aligner.geometry
    image_average, flow_average, variance_average = WeightedAverage(), WeightedAverage(), WeightedAverage()
    gains, offsets, global_shifts = [], [], []
    for full_size_image, padded_image, initial_flow in aligner.read_normalized_frames(selection):
        frame = aligner.register_frame(reference_image, variance, padded_image, initial_flow, sigma)
        image, weight = frame.image, frame.weight
        if at_full_size:
            image = frame.exposure.normalize_image(
                warp_by_flow(full_size_image, upsample_flow(frame.flow, geometry), "cubic", "mirror")
            )
            weight = geometry.crop_padding(resize_image(weight, padded_image.shape))
        image_average.add_sample(image, weight)
        global_shifts.append(compute_weighted_mean(frame.flow, frame.confidence))
        flow_average.add_sample(frame.flow, torch.ones_like(frame.weight))
        variance_average.add_sample(frame.variance, frame.weight.clamp(max=VARIANCE_FRAME_WEIGHT_CAP))
        gains.append(frame.exposure.gain)
        offsets.append(frame.exposure.offset)
        if tilt_estimator is not None:
            tilt_estimator.add_frame(frame)

    # A drifting scene is not recentered, so that it keeps its position in the reference frame.
    shifts = torch.stack(global_shifts)
    drift = shifts.mean(0) * (shifts.abs().max() > MAX_RECENTERING_SHIFT)
    mean_flow = blur_image(average_pool(flow_average.compute_mean() - drift, CELL_SIZE // 2), ANTIALIAS_SIGMA)
    inverse_flow = invert_flow(mean_flow)
    image, variance = image_average.compute_mean(), variance_average.compute_mean()
    if at_full_size:
        image = warp_by_flow(image, upsample_flow(inverse_flow, geometry), "cubic", "mirror")
        variance = geometry.crop_padding(resize_image(variance, reference_image.shape))
    else:
        image = warp_image(image, inverse_flow)
    exposure = Exposure(torch.stack(gains).mean(0), torch.stack(offsets).mean(0))
    return ConditionedFrame.from_single_image(image, len(selection))._replace(variance=variance), exposure


def _build_reference_image(aligner: StackAligner, selection: list[SelectedFrame]) -> tuple[Tensor, Tensor]:
    """Return the padded reference image ``(1, 3, H, W)``, and the frames' variance about it, ``(1, 1, H/2, W/2)``.

    At most ``REFERENCE_FRAME_COUNT`` frames of ``selection`` are averaged, in normalized exposure.
    """
    subset = _select_evenly_spaced_frames(selection, REFERENCE_FRAME_COUNT)
    image, variance = aligner.compute_unweighted_mean(subset), torch.zeros_like(aligner.validity_mask)
    for sigma in REFERENCE_BLUR_SIGMAS:
        average, _ = _average_registered_frames(aligner, subset, image, variance, at_full_size=False, sigma=sigma)
        image, variance = average.fused_image, average.variance
    return image, variance


def _select_sharpest_frames(
    aligner: StackAligner,
    selection: list[SelectedFrame],
    reference_image: Tensor,
    variance: Tensor,
    keep_fraction: float,
    tilt_estimator: TiltEstimator,
) -> list[SelectedFrame]:
    """Return the sharpest ``keep_fraction`` of ``selection`` in order, and pass every frame to ``tilt_estimator``.

    Sharpness is relative to ``reference_image`` ``(1, 3, H, W)``, and ``variance`` ``(1, 1, H/2, W/2)`` is a frame's
    expected squared difference from that image. ``keep_fraction`` is in (0, 1], and at least one frame is kept.
    """
    sharpness_scores = []
    for _, padded_image, initial_flow in aligner.read_normalized_frames(selection):
        frame = aligner.register_frame(reference_image, variance, padded_image, initial_flow)
        sharpness_scores.append(float(frame.sharpness))
        tilt_estimator.add_frame(frame)
    sharpest_indices = np.argsort(sharpness_scores)[::-1][: max(round(keep_fraction * len(selection)), 1)]
    return [selection[index] for index in sorted(sharpest_indices)]


def _build_unregistered_stack(
    frames: Iterable[Tensor], selection: list[SelectedFrame], total_frame_count: int, device: torch.device
) -> Stack:
    """Return the unweighted mean of ``selection``, for a single frame or for frames smaller than ``MIN_FRAME_SIZE``.

    ``frames`` are the clip's input pixels ``(H, W, 1 or 3)``, and ``total_frame_count`` is their number. Pixel values
    are integers, or floats in [0, 1].
    """
    average = WeightedAverage()
    for _, pixels in read_selected_frames(frames, selection):
        average.add_sample(pixels_to_planes(pixels, device), torch.ones(1, 1, 1, 1, device=device))
    conditioned_frame = ConditionedFrame.from_single_image(average.compute_mean(), len(selection))
    exposure = Exposure(
        torch.ones_like(conditioned_frame.frame_counts), torch.zeros_like(conditioned_frame.frame_counts)
    )
    geometry = WorkingGeometry.from_full_frame(pixels, device)
    return Stack(conditioned_frame, exposure, geometry, pixels, None, len(selection), total_frame_count)


def _build_registered_stack(
    aligner: StackAligner, selection: list[SelectedFrame], keep_fraction: float, total_frame_count: int
) -> Stack:
    """Return the stack of the sharpest ``keep_fraction`` of ``selection``, corrected for dispersion.

    ``keep_fraction`` is in (0, 1]. ``total_frame_count`` is the length of the clip, which is stored in the result.
    """
    reference_image, variance = _build_reference_image(aligner, selection)
    # Tilt statistics need consecutive frames, so they come from the pass that registers every frame.
    tilt_estimator, has_ranking_pass = TiltEstimator(), keep_fraction < 1
    if has_ranking_pass:
        selection = _select_sharpest_frames(
            aligner, selection, reference_image, variance, keep_fraction, tilt_estimator
        )
    conditioned_frame, relative_exposure = _average_registered_frames(
        aligner,
        selection,
        reference_image,
        variance,
        at_full_size=True,
        tilt_estimator=None if has_ranking_pass else tilt_estimator,
    )
    image = correct_dispersion(conditioned_frame.fused_image)
    has_water_distortion = tilt_estimator.detect_water_distortion()
    tilt = tilt_estimator.estimate_differential_tilt(has_water_distortion)
    return Stack(
        conditioned_frame._replace(fused_image=image, frame=image, tilt=tilt),
        aligner.exposure.compose_with(relative_exposure),
        aligner.geometry,
        aligner.reference_pixels,
        aligner.overlay_mask,
        len(selection),
        total_frame_count,
        has_water_distortion,
    )


class Stacker:
    """Stacks the frames of a static scene.

    Args:
        frames: The input frames ``(H, W, 1 or 3)``, as integers or as floats in [0, 1]. They are iterated several
            times, so an iterator is not sufficient.
        scale: The downsampling factor for registration. By default it is estimated.
        keep_fraction: The fraction of the frames to average, in (0, 1], sharpest first.
    """

    @torch.inference_mode()
    def __init__(
        self, frames: Iterable[Tensor], device: torch.device, scale: float | None = None, keep_fraction: float = 1.0
    ) -> None:
        self._frames, self._device, self._keep_fraction = frames, device, keep_fraction
        self._selection, self._total_frame_count = select_stack_frames(frames)
        self._aligner = None
        if (
            len(self._selection) > 1
            and min(next(read_selected_frames(frames, self._selection))[1].shape[:2]) >= MIN_FRAME_SIZE
        ):
            self._aligner = create_aligner(frames, self._selection, device, scale)

    @property
    def drift(self) -> float:
        """The peak-to-peak global shift of the scene along x or y, whichever is larger, in input pixels."""
        return float(np.ptp([frame.position for frame in self._selection], axis=0).max())

    @torch.inference_mode()
    def stack_frames(self) -> Stack:
        """Return the registered average of the sharpest ``keep_fraction`` of the clip's distinct frames."""
        if self._aligner is None:
            return _build_unregistered_stack(self._frames, self._selection, self._total_frame_count, self._device)
        return _build_registered_stack(self._aligner, self._selection, self._keep_fraction, self._total_frame_count)

    @torch.inference_mode()
    def stack_halves(self) -> HalfStacks:
        """Return one stack of the first half of the clip's distinct frames, and one of the second half.

        ``SPLIT_HALF_GAP_FRAMES`` frames between the halves, or a quarter of the frames if that is fewer, are skipped,
        so that the turbulence of the two stacks is uncorrelated. ``InputError`` is raised for fewer than
        ``MIN_SPLIT_HALF_FRAME_COUNT`` distinct frames, or for frames smaller than ``MIN_FRAME_SIZE`` pixels.
        """
        frame_count = len(self._selection)
        if self._aligner is None or frame_count < MIN_SPLIT_HALF_FRAME_COUNT:
            height, width = next(read_selected_frames(self._frames, self._selection))[1].shape[:2]
            raise InputError(
                f"split-half verification needs at least {MIN_SPLIT_HALF_FRAME_COUNT} distinct frames of at least "
                f"{MIN_FRAME_SIZE}x{MIN_FRAME_SIZE} pixels, and the clip has {frame_count} distinct frames "
                f"of {width}x{height} pixels; use a longer or larger clip"
            )
        half_length = (frame_count - min(SPLIT_HALF_GAP_FRAMES, frame_count // 4)) // 2
        first_stack, second_stack = (
            _build_registered_stack(self._aligner, half, self._keep_fraction, self._total_frame_count)
            for half in (self._selection[:half_length], self._selection[-half_length:])
        )
        return HalfStacks(first_stack, second_stack)
