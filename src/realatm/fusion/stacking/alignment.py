"""Normalization of a static scene's frames, and their registration to a reference image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from realatm.fusion.analysis.overlays import detect_overlays
from realatm.fusion.analysis.working_geometry import (
    WorkingGeometry,
    downsample_antialiased,
    estimate_normalization,
    estimate_working_geometry,
)
from realatm.fusion.constants import FEATHER_SIGMA, MIN_OVERLAY_FRAME_COUNT, PROBE_FRAME_COUNT
from realatm.fusion.innovation import compute_innovation, compute_sharpness_ratio
from realatm.fusion.memory_budget import validate_memory_budget
from realatm.fusion.motion.trajectories import compute_tracking_weights
from realatm.fusion.stacking.frame_selection import SelectedFrame, detect_defective_pixels, select_reference_frame
from realatm.imaging import (
    apply_median_filter,
    average_pool,
    blur_image,
    compute_luma,
    dilate_image,
    resize_image,
    warp_by_flow,
)
from realatm.registration.constants import CELL_SIZE
from realatm.registration.exposure import Exposure, compute_lowpass, fit_exposure
from realatm.registration.flow_fields import inpaint_mask, warp_image
from realatm.registration.optical_flow import MaskedImage, estimate_flow
from realatm.registration.robust_statistics import compute_weighted_mean

STACK_PYRAMID_FACTORS = (8, 4, 4, 4, 2, 2, 1)  # downsampling factor of each Lucas-Kanade iteration
STACK_SHARPNESS_EXPONENT = 4  # a frame's weight is its sharpness ratio to this power
OUTLIER_REJECTION_GAIN = 32  # a pixel's weight is divided by 1 + gain * change score


class RegisteredFrame(NamedTuple):
    """A frame registered to the reference image, whose padded size is ``(H, W)``.

    Args:
        image: The warped frame, ``(1, 3, H, W)``, with ``exposure`` removed.
        exposure: The frame's exposure relative to the reference image.
        flow: The displacement from the reference image to the frame, ``(1, 2, H/2, W/2)`` in working pixels.
        confidence: The reliability of ``flow``, ``(1, 1, H/2, W/2)`` in [0, 1].
        weight: The frame's weight in the stack, ``(1, 1, H/2, W/2)``, which favors sharp pixels and rejects outliers.
        variance: The capped squared difference from the reference image, ``(1, 1, H/2, W/2)``.
        sharpness: The mean sharpness relative to the reference image, ``(1, 1, 1, 1)``.
    """

    image: Tensor
    exposure: Exposure
    flow: Tensor
    confidence: Tensor
    weight: Tensor
    variance: Tensor
    sharpness: Tensor


class WeightedAverage:
    """Accumulates a per-pixel weighted mean of ``(B, C, H, W)`` tensors."""

    def __init__(self) -> None:
        self._weighted_sum: Tensor | float = 0.0
        self._weight_sum: Tensor | float = 0.0

    def add_sample(self, values: Tensor, weight: Tensor) -> None:
        """Accumulate ``values`` ``(B, C, H, W)`` with ``weight`` ``(B, 1, h, w)``, which may have any resolution."""
        weight = resize_image(weight, values.shape)
        self._weighted_sum += values * weight
        self._weight_sum += weight

    def compute_mean(self) -> Tensor:
        """Return the weighted mean ``(B, C, H, W)`` of the samples, of which there must be at least one."""
        return torch.as_tensor(self._weighted_sum / self._weight_sum)


def read_selected_frames(
    frames: Iterable[Tensor], selection: Sequence[SelectedFrame]
) -> Iterator[tuple[SelectedFrame, Tensor]]:
    """Yield each entry of ``selection`` with its input pixels, reading ``frames`` only up to the last selected index.

    Each of ``frames`` is ``(H, W, 1 or 3)``. Pixel values are integers, or floats in [0, 1].
    """
    selection_by_index = {frame.frame_index: frame for frame in selection}
    indexed_frames = zip(range(max(selection_by_index) + 1), frames, strict=False)
    return ((selection_by_index[index], pixels) for index, pixels in indexed_frames if index in selection_by_index)


def _correct_defective_pixels(image: Tensor, defect_mask: Tensor | None) -> Tensor:
    """Return ``image`` ``(1, 3, H, W)`` with its defective pixels replaced by their 3×3 median.

    ``defect_mask`` ``(1, 1, H, W)`` is 1 at those pixels. With None, ``image`` is returned unchanged.
    """
    return image if defect_mask is None else image.lerp(apply_median_filter(image), defect_mask)


@dataclass
class StackAligner:
    """Reads a static scene's frames in a common working geometry, and registers them.

    Args:
        frames: The input frames, each ``(H, W, 1 or 3)``, as integers or as floats in [0, 1]. They are iterated once
            per pass.
        reference_position: The scene's offset ``(x, y)`` in the reference frame, in input pixels.
        exposure: The normalization that is removed from every frame.
        defect_mask: 1 at hot and dead pixels, ``(1, 1, *active_size)``, or None if there are none.
        overlay_mask: 1 on overlays, ``(1, 1, *working_size)``, or None if there are none.
        validity_mask: 0 on padding and overlays and 1 elsewhere, ``(1, 1, h, w)`` at half of the padded size.
        reference_pixels: The reference frame, one of ``frames``, ``(H, W, 1 or 3)``.
    """

    frames: Iterable[Tensor]
    geometry: WorkingGeometry
    reference_position: np.ndarray
    exposure: Exposure
    defect_mask: Tensor | None
    overlay_mask: Tensor | None
    validity_mask: Tensor
    reference_pixels: Tensor

    def read_normalized_frames(self, selection: Sequence[SelectedFrame]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each frame of ``selection`` at the active size and at the padded size, and its initial flow.

        Both images are normalized RGB ``(1, 3, H, W)`` in about [0, 1]. The initial flow ``(1, 2, h, w)`` is the global
        shift from the reference frame, on the cell grid and in working pixels.
        """
        for frame, pixels in read_selected_frames(self.frames, selection):
            corrected_image = _correct_defective_pixels(self.geometry.crop_active_area(pixels), self.defect_mask)
            full_size_image = self.exposure.normalize_image(corrected_image)
            working_image = downsample_antialiased(full_size_image, self.geometry.working_size)
            if self.overlay_mask is not None:
                working_image = inpaint_mask(working_image, self.overlay_mask)
            padded_image = self.geometry.pad_frame(working_image)
            shift = padded_image.new_tensor((frame.position - self.reference_position) / self.geometry.scale).round()
            grid_size = (size // CELL_SIZE for size in padded_image.shape[2:])
            yield full_size_image, padded_image, shift.view(1, 2, 1, 1).expand(-1, -1, *grid_size).contiguous()

    def compute_unweighted_mean(self, selection: Sequence[SelectedFrame]) -> Tensor:
        """Return the mean ``(1, 3, *padded_size)`` of the normalized frames of ``selection``.

        Each frame is aligned by its global shift only, and pixels outside ``validity_mask`` are excluded.
        """
        average = WeightedAverage()
        for _, padded_image, flow in self.read_normalized_frames(selection):
            warped_mask = warp_by_flow(
                self.validity_mask, resize_image(flow, self.validity_mask.shape) / 2, border="zero"
            )
            average.add_sample(warp_image(padded_image, flow, "linear"), warped_mask + 1e-6)
        return average.compute_mean()

    def register_frame(
        self, reference_image: Tensor, variance: Tensor, padded_image: Tensor, initial_flow: Tensor, sigma: float = 0
    ) -> RegisteredFrame:
        """Return ``padded_image`` warped onto ``reference_image``, with its stacking weights.

        Both images are normalized RGB ``(1, 3, H, W)`` in about [0, 1] at the padded size.

        Args:
            variance: The expected squared difference from ``reference_image``, ``(1, 1, H/2, W/2)``.
            initial_flow: The frame's global shift, ``(1, 2, h, w)`` in working pixels, from
                :meth:`read_normalized_frames`.
            sigma: The Gaussian blur of both images for flow estimation, in working pixels; 0 for none.
        """
        reference_luma, frame_luma = compute_luma(reference_image), compute_luma(padded_image)
        if sigma:
            reference_luma, frame_luma = blur_image(reference_luma, sigma), blur_image(frame_luma, sigma)
        template, frame = MaskedImage.from_unmasked(reference_luma), MaskedImage(frame_luma, self.validity_mask)
        flow, flow_confidence = estimate_flow(template, frame, initial_flow, STACK_PYRAMID_FACTORS)
        image = warp_image(padded_image, flow)
        warped_mask = warp_by_flow(self.validity_mask, flow / 2, border="zero")
        lowpass_mask = average_pool(warped_mask, 4).square()
        exposure = fit_exposure(compute_lowpass(image), compute_lowpass(reference_image), lowpass_mask)
        image = exposure.normalize_image(image)

        innovation = compute_innovation(average_pool(image, 2), average_pool(reference_image, 2), variance, warped_mask)
        sharpness = resize_image(compute_sharpness_ratio(image, reference_image, warped_mask), warped_mask.shape)
        scene_change = blur_image(dilate_image(innovation.change_score), FEATHER_SIGMA)
        inlier_weight = warped_mask.square() / (1 + OUTLIER_REJECTION_GAIN * scene_change)
        weight = inlier_weight * sharpness**STACK_SHARPNESS_EXPONENT + 1e-7
        confidence = compute_tracking_weights(flow_confidence) * inlier_weight
        mean_sharpness = compute_weighted_mean(sharpness, confidence)
        return RegisteredFrame(image, exposure, flow, confidence, weight, innovation.variance, mean_sharpness)


def create_aligner(
    frames: Iterable[Tensor], selection: list[SelectedFrame], device: torch.device, scale: float | None
) -> StackAligner:
    """Return an aligner for ``frames``, calibrated on the ``PROBE_FRAME_COUNT`` frames around the reference frame.

    ``frames`` are input pixels ``(H, W, 1 or 3)``, and the reference frame is one of ``selection``. ``scale`` overrides
    the estimated downsampling factor. Pixel values are integers, or floats in [0, 1].
    """
    reference = select_reference_frame(selection)
    start = max(min(selection.index(reference) - PROBE_FRAME_COUNT // 2, len(selection) - PROBE_FRAME_COUNT), 0)
    probe_selection = selection[start : start + PROBE_FRAME_COUNT]
    probe_frames = [pixels for _, pixels in read_selected_frames(frames, probe_selection)]
    reference_index = probe_selection.index(reference)
    reference_pixels = probe_frames[reference_index]

    geometry = estimate_working_geometry(probe_frames, device, scale)
    validate_memory_budget(geometry, len(probe_frames), reference_pixels.nbytes)
    defect_mask = None
    if len(probe_frames) >= MIN_OVERLAY_FRAME_COUNT:
        defect_mask = detect_defective_pixels([pixels[geometry.active_area] for pixels in probe_frames], device)
    corrected_images = (
        _correct_defective_pixels(geometry.crop_active_area(pixels), defect_mask) for pixels in probe_frames
    )
    working_images = torch.cat([downsample_antialiased(image, geometry.working_size) for image in corrected_images])
    overlay_mask = detect_overlays(compute_luma(working_images))
    image = working_images[reference_index, None]
    exposure = estimate_normalization(image if overlay_mask is None else inpaint_mask(image, overlay_mask))
    validity_mask = geometry.build_validity_mask(overlay_mask)
    return StackAligner(
        frames, geometry, reference.position, exposure, defect_mask, overlay_mask, validity_mask, reference_pixels
    )
