"""The statistics of one restoration, and the report line that summarizes them."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from torch import Tensor

from realatm.fusion.analysis.shot_detection import FrameType
from realatm.fusion.analysis.working_geometry import WorkingGeometry
from realatm.fusion.constants import MIN_FRAME_SIZE
from realatm.fusion.stacking.stacker import Stack
from realatm.fusion.video.pipeline import FusedFrame
from realatm.imaging import average_pool
from realatm.metrics.jitter import compute_jitter
from realatm.tensors import as_array, pixels_to_planes

FIRST_JITTER_SAMPLE_FRAME_NUMBER = 6  # jitter is first sampled at this value of turbulent_frame_count
JITTER_SAMPLE_GROWTH_FACTOR = 4  # jitter is sampled again each time the frame number has grown by this factor
JITTER_SAMPLE_PIXEL_COUNT = 80_000  # frames are downsampled to about this area
MAX_RESIDUAL_JITTER_RATIO = 0.5
"""The report states a failure if the output jitter exceeds this factor times both the input jitter and the scale."""


def _format_count(count: int, noun: str) -> str:
    """Return ``count`` followed by ``noun``, which is pluralized unless ``count`` is 1."""
    return f"{count} {noun}{'s' * (count != 1)}"


@dataclass
class RestorationReport:
    """Accumulates statistics for a clip or a still. ``str()`` returns the report line, which calls jitter "wobble".

    Args:
        scales: The working scales (downsampling factors) that were used.
        turbulent_frame_count: The number of frames that had turbulence and were restored.
        bypassed_frame_count: The number of frames that were output unmodified because they had no turbulence.
        jitter_samples: ``(input, output)`` pairs of jitter, the acceleration of image edges in pixels per frame².
        stacked_frame_counts: For a still, the number of stacked frames and the total number of frames.
        agreement: For a verified still, the fraction of its fine detail on which stacks of the clip's halves agree.
    """

    frame_type_counts: Counter[FrameType] = field(default_factory=Counter)
    scales: set[float] = field(default_factory=set)
    has_letterbox: bool = False
    has_overlays: bool = False
    turbulent_frame_count: int = 0
    bypassed_frame_count: int = 0
    jitter_samples: list[tuple[float, float]] = field(default_factory=list)
    stacked_frame_counts: tuple[int, int] | None = None
    agreement: float | None = None
    _recent_pairs: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list, repr=False)

    def _record_geometry(self, geometry: WorkingGeometry, pixels: Tensor, overlays: Tensor | None) -> None:
        """Record the scale of ``geometry``, and whether the frame has a letterbox or overlays.

        ``pixels`` is the input frame, ``(H, W, 1 or 3)``. ``overlays`` is its overlay mask, or None if it has none.
        Only the size of ``pixels`` and the presence of ``overlays`` are used.
        """
        self.scales.add(geometry.scale)
        self.has_letterbox |= geometry.active_size != pixels.shape[:2]
        self.has_overlays |= overlays is not None

    def record_stack(self, stack: Stack) -> None:
        """Record the scale, letterbox, overlays and frame counts of a still's ``stack``."""
        self._record_geometry(stack.geometry, stack.reference_pixels, stack.overlays)
        self.stacked_frame_counts = stack.used_frame_count, stack.total_frame_count

    def record_frame(self, fused_frame: FusedFrame, result: Tensor) -> None:
        """Count ``fused_frame``, the next frame of a clip, and sample the jitter at geometrically growing intervals.

        ``result`` is the frame's output pixels, ``(H, W, 1 or 3)`` in the input's dtype.
        """
        self.frame_type_counts[fused_frame.frame_type] += 1
        if fused_frame.frame_type is FrameType.SHOT_START:
            self._recent_pairs.clear()
        if (stabilized_frame := fused_frame.stabilized) is None:
            return
        if not stabilized_frame.turbulence_weight:
            self.bypassed_frame_count += 1
            return
        self.turbulent_frame_count += 1
        self._record_geometry(stabilized_frame.geometry, fused_frame.pixels, stabilized_frame.overlays)
        next_sample_frame = FIRST_JITTER_SAMPLE_FRAME_NUMBER * JITTER_SAMPLE_GROWTH_FACTOR ** len(self.jitter_samples)
        if self.turbulent_frame_count >= next_sample_frame:
            self._sample_jitter(
                fused_frame.pixels[stabilized_frame.geometry.active_area], result[stabilized_frame.geometry.active_area]
            )

    def _sample_jitter(self, input_pixels: Tensor, output_pixels: Tensor) -> None:
        """Buffer a downsampled pair of frames, and append a jitter sample once three consecutive pairs are buffered.

        ``input_pixels`` and ``output_pixels`` are a frame's active area ``(H, W, 1 or 3)`` in the input's dtype,
        before and after restoration.
        """
        height, width = input_pixels.shape[:2]
        max_factor = min(height, width) // MIN_FRAME_SIZE
        factor = max(min(round((height * width / JITTER_SAMPLE_PIXEL_COUNT) ** 0.5), max_factor), 1)
        input_image, output_image = (
            as_array(average_pool(pixels_to_planes(pixels), factor)) for pixels in (input_pixels, output_pixels)
        )
        self._recent_pairs = [pair for pair in self._recent_pairs if pair[0].shape == input_image.shape]
        self._recent_pairs.append((input_image, output_image))
        if len(self._recent_pairs) == 3:
            # Jitter is measured on 8-bit images, so the narrow range of thermal video must be stretched first.
            sequences = np.array(self._recent_pairs).swapaxes(0, 1)
            sequences = (sequences - sequences.min()) / (np.ptp(sequences) + 1e-9)
            input_jitter, output_jitter = (factor * compute_jitter(*frames) for frames in sequences)
            self.jitter_samples.append((input_jitter, output_jitter))
            self._recent_pairs.clear()

    def _format_outcome(self) -> str:
        """Return the report line's outcome: the stacked frame count, the jitter, or why jitter was not measured."""
        if self.stacked_frame_counts:
            used_count, total_count = self.stacked_frame_counts
            outcome = f"stacked {used_count} of {_format_count(total_count, 'frame')}"
            if self.agreement is not None:
                outcome += f"; its halves agree on {self.agreement:.0%} of the fine detail"
            return outcome
        if not self.turbulent_frame_count:
            return (
                "no turbulence found, so left as it was"
                if self.bypassed_frame_count
                else "too few or too small frames to steady"
            )
        if not self.jitter_samples:
            return "too short to measure the wobble"
        input_jitter, output_jitter = (median(values) for values in zip(*self.jitter_samples, strict=True))
        has_failed = output_jitter > MAX_RESIDUAL_JITTER_RATIO * max(input_jitter, *self.scales)
        return (
            f"{'could not steady it: ' * has_failed}wobble {input_jitter:.1f} px before, {output_jitter:.1f} px after"
        )

    def __str__(self) -> str:
        parts = [_format_count(self.frame_type_counts[FrameType.SHOT_START], "shot")] if self.frame_type_counts else []
        if self.scales:
            min_scale, max_scale = (f"{scale:.1f}" for scale in (min(self.scales), max(self.scales)))
            parts.append(f"scale {min_scale}" if min_scale == max_scale else f"scale {min_scale} to {max_scale}")
            parts.append("overlays kept" if self.has_overlays else "no overlays")
        if self.has_letterbox:
            parts.append("bars kept")
        counts = {
            "repeated frame": self.frame_type_counts[FrameType.DUPLICATE],
            "bad frame": self.frame_type_counts[FrameType.OUTLIER],
            "calm frame": self.bypassed_frame_count if self.turbulent_frame_count else 0,
        }
        parts += [_format_count(count, noun) for noun, count in counts.items() if count]
        return f"{', '.join(parts)}; {self._format_outcome()}"
