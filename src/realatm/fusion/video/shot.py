"""Fusion of one shot: conversion to the working geometry, overlay masking, and the bypass for turbulence-free video."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from realatm.fusion.analysis.overlays import detect_overlays
from realatm.fusion.analysis.working_geometry import WorkingGeometry, estimate_normalization
from realatm.fusion.constants import PROBE_FRAME_COUNT, WARM_UP_FRAME_COUNT
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.fusion.video.fixed_lag_smoother import FixedLagSmoother
from realatm.fusion.video.rendering import RenderedFrame
from realatm.imaging import compute_luma
from realatm.registration.flow_fields import inpaint_mask

OVERLAY_DETECTION_INTERVAL = 8  # frames
BYPASS_STRENGTH_RANGE = (0.12, 0.18)  # turbulence strength in pixels; frames are bypassed below, and fully fused above
MAX_BLEND_WEIGHT_STEP = 0.04  # per frame


class StabilizedFrame(NamedTuple):
    """A fused frame that is rendered on demand, with the data to convert it back to the input geometry.

    Args:
        renderer: A function that renders the frame, or ``None`` after ``FusedFrame.release_buffers``.
        overlays: A mask ``(1, 1, *working_size)`` that is 1 where the input pixels must be preserved, or ``None``
            without overlays.
        turbulence_weight: Blend weight of the restoration, from 0 (no turbulence, so the input is returned) to 1.
        cumulative_translation: Translation of the scene since the shot began, ``(1, 2, 1, 1)``, in working pixels.
    """

    renderer: Callable[[], RenderedFrame] | None
    geometry: WorkingGeometry
    overlays: Tensor | None
    turbulence_weight: float
    cumulative_translation: Tensor

    def render_frame(self) -> RenderedFrame:
        """Render and return the fused frame. The result is not cached, and ``renderer`` must not be ``None``."""
        assert self.renderer is not None, "renderer is None, because this frame's buffers have been released"
        return self.renderer()


def _compute_mask_union(masks: Sequence[Tensor | None]) -> Tensor | None:
    """Return the elementwise maximum of ``masks``, each ``(1, 1, H, W)``, or ``None`` if all of them are ``None``."""
    distinct_masks = {id(mask): mask for mask in masks if mask is not None}
    return reduce(torch.maximum, distinct_masks.values()) if distinct_masks else None


class ShotFuser:
    """A queue that takes a shot's distinct input frames ``(H, W, 1 or 3)``, and returns them fused, in order.

    Pixel values are integers, or floats in [0, 1].

    Args:
        initial_frames: The first frames that will be pushed, used to detect overlays, estimate the exposure and
            initialize the template.
        lookahead: Approximate number of frames that the caller will buffer.
        stabilization: The camera motion to remove, as in ``stabilization.stabilize_camera_path``.
    """

    def __init__(
        self,
        initial_frames: Sequence[Tensor],
        geometry: WorkingGeometry,
        stabilization: StabilizationMode,
        lookahead: int,
    ) -> None:
        self.geometry = geometry
        self.pushed_frame_count = 0
        self._is_flushed = False
        self._initial_images = deque(map(geometry.downsample_frame, initial_frames))
        self._recent_lumas = deque(map(compute_luma, self._initial_images), PROBE_FRAME_COUNT)
        self._update_overlays()
        self._overlay_masks = deque[Tensor | None]()
        self._turbulence_weight: float | None = None
        warm_up_images = [self._inpaint_overlays(image) for image in list(self._initial_images)[:WARM_UP_FRAME_COUNT]]
        exposure = estimate_normalization(warm_up_images[0])
        self._smoother = FixedLagSmoother(
            list(map(geometry.pad_frame, warm_up_images)), self._validity_mask, exposure, stabilization, lookahead
        )

    def __len__(self) -> int:
        return len(self._smoother)

    def _update_overlays(self) -> None:
        """Detect the overlays in the last ``PROBE_FRAME_COUNT`` frames, and rebuild the validity mask."""
        self._overlays = detect_overlays(torch.cat(list(self._recent_lumas)))
        self._validity_mask = self.geometry.build_validity_mask(self._overlays)

    def _inpaint_overlays(self, image: Tensor) -> Tensor:
        """Return ``image`` ``(1, 3, *working_size)`` with the current overlays inpainted."""
        return image if self._overlays is None else inpaint_mask(image, self._overlays)

    def push_frame(self, pixels: Tensor) -> None:
        """Accumulate the next frame's input ``pixels`` ``(H, W, 1 or 3)``.

        Overlays are detected again every ``OVERLAY_DETECTION_INTERVAL`` frames. Pixel values are integers, or floats in
        [0, 1].
        """
        if self._initial_images:
            image = self._initial_images.popleft()
        else:
            image = self.geometry.downsample_frame(pixels)
            self._recent_lumas.append(compute_luma(image))
            if self.pushed_frame_count % OVERLAY_DETECTION_INTERVAL == 0 or self.pushed_frame_count < PROBE_FRAME_COUNT:
                self._update_overlays()
        self.pushed_frame_count += 1
        self._overlay_masks.append(self._overlays)
        self._smoother.push_frame(self.geometry.pad_frame(self._inpaint_overlays(image)), self._validity_mask)

    def flush_overlay_masks(self) -> None:
        """Detect overlays once more at the end of the shot, and queue the mask for the frames that are still buffered.

        Calls after the first have no effect.
        """
        if not self._is_flushed:
            self._is_flushed = True
            self._update_overlays()
            self._overlay_masks.append(self._overlays)

    def _update_turbulence_weight(self) -> float:
        """Update and return the restoration's blend weight, in [0, 1].

        The weight rises linearly from 0 to 1 as the turbulence strength crosses ``BYPASS_STRENGTH_RANGE``, and changes
        by at most ``MAX_BLEND_WEIGHT_STEP`` per call.
        """
        weight = float(np.interp(float(self._smoother.turbulence.strength), BYPASS_STRENGTH_RANGE, (0, 1)))
        if (previous_weight := self._turbulence_weight) is not None:
            weight = float(np.clip(weight, *(previous_weight + MAX_BLEND_WEIGHT_STEP * np.array([-1, 1]))))
        self._turbulence_weight = weight
        return weight

    def pop_frame(self) -> StabilizedFrame:
        """Remove and return the oldest buffered frame."""
        # An overlay is detected some frames after it appears, so the masks of later frames are included.
        overlays = _compute_mask_union(list(self._overlay_masks)[: 2 * OVERLAY_DETECTION_INTERVAL])
        self._overlay_masks.popleft()
        turbulence_weight = self._update_turbulence_weight()
        renderer = self._smoother.pop_renderer()
        return StabilizedFrame(
            renderer, self.geometry, overlays, turbulence_weight, self._smoother.cumulative_translation
        )
