"""The first pass over a static scene: frame selection, global shift estimation and detection of defective pixels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from realatm.errors import InputError
from realatm.fusion.analysis.shot_detection import AnalyzedFrame, FrameType, analyze_frames, wait_for_frame_types
from realatm.fusion.constants import MIN_FRAME_SIZE, NOISE_SIGMA
from realatm.imaging import apply_median_filter, blur_image, dilate_image, erode_image
from realatm.registration.optical_flow import MaskedImage, estimate_global_shift
from realatm.tensors import pixels_to_planes

MIN_SCENE_LENGTH_FRACTION = 0.1  # of the longest shot; a shorter shot counts as outlier frames, not as a second scene
MAX_ANCHOR_SHIFT_FRACTION = 1 / 8  # of the frame's shorter axis; a larger shift replaces the anchor image
FULL_VIEW_VARIANCE_QUANTILE = 0.9  # over frames; the spatial variance of a frame that contains the entire subject
MIN_REFERENCE_VARIANCE_RATIO = 0.85  # relative to that quantile
MIN_DEFECT_CONTRAST = 0.04  # fraction of the frame's value range
MIN_DEFECT_FRAME_FRACTION = 0.75  # of the frames, in which a defective pixel must be an outlier


@dataclass(eq=False)
class SelectedFrame:
    """A frame to stack.

    Args:
        frame_index: The frame's zero-based index in the clip.
        position: The scene's offset ``(x, y)`` from the shot's first frame, in input pixels.
        spatial_variance: The variance of the frame's denoised luma, which decreases as the subject leaves the frame.
    """

    frame_index: int
    position: np.ndarray
    spatial_variance: float


@dataclass
class _ShotTracker:
    """Collects the distinct frames of one shot, and tracks their global shift against ``anchor_image``.

    Args:
        anchor_image: A luma thumbnail, ``(1, 1, h, w)``. The current frame's thumbnail replaces it when the shift
            exceeds ``MAX_ANCHOR_SHIFT_FRACTION`` of the shorter axis.
        anchor_position: The scene's offset ``(x, y)`` in ``anchor_image`` from the shot's first frame, in input pixels.
    """

    anchor_image: Tensor
    anchor_position: np.ndarray = field(default_factory=lambda: np.zeros(2))
    frames: list[SelectedFrame] = field(default_factory=list)

    def add_frame(self, frame_index: int, frame: AnalyzedFrame) -> None:
        """Measure the position and spatial variance of ``frame``, at ``frame_index`` in the clip, and record them."""
        thumbnail = apply_median_filter(frame.thumbnail)  # hot pixels would bias the shift toward zero
        shift = np.zeros(2)
        if min(thumbnail.shape[2:]) >= MIN_FRAME_SIZE:
            images = MaskedImage.from_unmasked(self.anchor_image), MaskedImage.from_unmasked(thumbnail)
            shift = estimate_global_shift(*images).flatten().numpy()
        position = self.anchor_position + shift * frame.pixels.shape[0] / thumbnail.shape[2]
        if np.abs(shift).max() > MAX_ANCHOR_SHIFT_FRACTION * min(thumbnail.shape[2:]):
            self.anchor_image, self.anchor_position = thumbnail, position
        spatial_variance = float(blur_image(thumbnail, NOISE_SIGMA).var(correction=0))
        self.frames.append(SelectedFrame(frame_index, position, spatial_variance))


def select_stack_frames(frames: Iterable[Tensor]) -> tuple[list[SelectedFrame], int]:
    """Return the distinct frames of the longest shot in ``frames``, and the total frame count.

    Each of ``frames`` is ``(H, W, 1 or 3)``. Pixel values are integers, or floats in [0, 1].

    Raises:
        InputError: If the clip contains a second scene.
    """
    shots, frame_count = list[_ShotTracker](), 0
    for frame_count, frame in enumerate(wait_for_frame_types(analyze_frames(frames)), 1):
        if frame.frame_type is FrameType.SHOT_START:
            shots.append(_ShotTracker(apply_median_filter(frame.thumbnail)))
        if frame.is_distinct:
            shots[-1].add_frame(frame_count - 1, frame)
    longest_shot = max(shots, key=lambda shot: len(shot.frames))
    min_length = MIN_SCENE_LENGTH_FRACTION * len(longest_shot.frames)
    scenes = [shot for shot in shots if len(shot.frames) >= min_length and len(shot.frames) > 2] or shots
    if len(scenes) > 1:
        cut_index = scenes[1].frames[0].frame_index
        raise InputError(
            f"the scene changes at frame {cut_index}, but stacking needs a single scene; "
            "select one static scene with --start and --end"
        )
    return longest_shot.frames, frame_count


def select_reference_frame(frames: list[SelectedFrame]) -> SelectedFrame:
    """Return the frame that defines the stack's field of view.

    The candidates are the ``frames`` whose spatial variance is at least ``MIN_REFERENCE_VARIANCE_RATIO`` times the
    ``FULL_VIEW_VARIANCE_QUANTILE`` of all frames. The result is the candidate closest to the candidates' median
    position.
    """
    full_view_variance = np.quantile([frame.spatial_variance for frame in frames], FULL_VIEW_VARIANCE_QUANTILE)
    min_variance = MIN_REFERENCE_VARIANCE_RATIO * full_view_variance
    candidates = [frame for frame in frames if frame.spatial_variance >= min_variance]
    median_position = np.median([frame.position for frame in candidates], 0)
    return min(candidates, key=lambda frame: float(np.hypot(*(frame.position - median_position))))


def detect_defective_pixels(frames: Sequence[Tensor], device: torch.device) -> Tensor | None:
    """Return a mask ``(1, 1, H, W)`` of the hot and dead pixels in ``frames``, or ``None`` if there are none.

    A defective pixel differs from its 3×3 median in more than ``MIN_DEFECT_FRAME_FRACTION`` of the frames. A real point
    source does not, because the lens blurs it and turbulence displaces it. Each of ``frames`` is ``(H, W, 1 or 3)``.
    Pixel values are integers, or floats in [0, 1].
    """
    outlier_counts = torch.zeros(1, 1, *frames[0].shape[:2], device=device)
    for pixels in frames:
        image = pixels_to_planes(pixels, device)
        median = apply_median_filter(image)
        min_threshold = MIN_DEFECT_CONTRAST * (image.max() - image.min())
        threshold = (dilate_image(median) - erode_image(median)).mul_(0.5).clamp_(min=min_threshold)
        outlier_counts += ((image - median).abs_() > threshold).any(1, keepdim=True)
    defect_mask = outlier_counts > MIN_DEFECT_FRAME_FRACTION * len(frames)
    return defect_mask.float() if defect_mask.any() else None
