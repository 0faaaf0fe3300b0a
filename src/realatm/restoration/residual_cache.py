"""Avoids running the generator where a fused image has not changed.

A fused image is an average of many frames, so it differs little from one frame to the next. The generator therefore
runs on an entire key frame, and its residual (the sharpened minus the fused image) is reused for the next few frames,
translated by the camera motion. Only regions that have changed are recomputed. In shapes, ``h`` and ``w`` are the
padded working size.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.fusion.analysis.working_geometry import WorkingGeometry
from realatm.imaging import average_pool, blur_image, compute_luma, convolve_separable, resize_image
from realatm.networks.conditioning import FRAME_CHANNELS, FUSED_CHANNELS

KEY_FRAME_INTERVAL = 4  # frames, including the key frame
BLOCK_SIZE = 16  # pixels; the unit in which changes are detected and recomputed
CONTEXT_MARGIN_BLOCKS = 1  # the margin around a changed region that the generator also receives
# The allowed heights and widths of a window, the region that the generator receives to recompute changed blocks.
# There are few, because each new input size costs the generator time and memory to set up.
WINDOW_SIZES_BLOCKS = (4, 6, 9, 13, 19, 28, 42)
WINDOW_OVERHEAD_BLOCKS = 8  # the fixed cost of running the generator on one window, as an equivalent area
# A region has changed if the difference of its high-pass detail exceeds both thresholds, added in quadrature.
RELATIVE_CHANGE_THRESHOLD = 0.27  # as a fraction of the RMS of the key frame's high-pass luma
ABSOLUTE_CHANGE_THRESHOLD = 0.002  # normalized intensity
CHANGE_SMOOTHING_SIGMA_CELLS = 1.5  # in cells of 4×4 pixels; of the Gaussian that smooths the change energy
GHOST_DIFFERENCE_THRESHOLD = 0.1  # normalized intensity; above this input-to-fused difference, a block is recomputed
MAX_RECOMPUTED_FRACTION = 0.6  # if recomputing costs more than this fraction of its area, a frame becomes a key frame
LANCZOS_LOBE_COUNT = 4


class _FrameFeatures(NamedTuple):
    """The features that are compared between a frame and its key frame to detect changed blocks.

    Args:
        translation: The scene's cumulative translation since the start of the shot, ``(1, 2, 1, 1)``, in pixels.
        detail: The high-pass luma of the fused image, ``(1, 1, h, w)``, in normalized intensity.
        ghost_mask: Boolean ``(1, 1, h/4, w/4)``; true where the input and the fused image differ by more than
            ``GHOST_DIFFERENCE_THRESHOLD``.
    """

    geometry: WorkingGeometry
    translation: Tensor
    detail: Tensor
    ghost_mask: Tensor


class _Box(NamedTuple):
    """A rectangle of blocks. ``bottom`` and ``right`` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    def expand_to_window(self, grid_shape: tuple[int, ...]) -> _Box:
        """Return the window of this box: the box plus ``CONTEXT_MARGIN_BLOCKS``, enlarged to ``WINDOW_SIZES_BLOCKS``.

        The window lies within a grid of ``grid_shape`` ``(rows, columns)`` blocks.
        """
        rows = _expand_range_to_window(self.top, self.bottom, grid_shape[0])
        columns = _expand_range_to_window(self.left, self.right, grid_shape[1])
        return _Box(*rows, *columns)

    def estimate_cost(self, grid_shape: tuple[int, ...]) -> int:
        """Return the cost of recomputing this box: the area of its window in blocks, plus ``WINDOW_OVERHEAD_BLOCKS``.

        ``grid_shape`` is the frame's ``(rows, columns)`` in blocks.
        """
        return math.prod(self.expand_to_window(grid_shape).shape) + WINDOW_OVERHEAD_BLOCKS

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width, in blocks."""
        return self.bottom - self.top, self.right - self.left

    @property
    def block_slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def pixel_slices(self) -> tuple[slice, slice]:
        top, bottom, left, right = (BLOCK_SIZE * edge for edge in self)
        return slice(top, bottom), slice(left, right)


@lru_cache(4096)
def _expand_range_to_window(start: int, stop: int, limit: int) -> tuple[int, int]:
    """Return the start and stop of the smallest window that contains ``[start, stop)`` and its context margin.

    The window is centered on that range, has one of ``WINDOW_SIZES_BLOCKS`` or the length ``limit``, and is shifted to
    lie in ``[0, limit]``. All values are in blocks.
    """
    start, stop = max(start - CONTEXT_MARGIN_BLOCKS, 0), min(stop + CONTEXT_MARGIN_BLOCKS, limit)
    length = min([limit, *(size for size in WINDOW_SIZES_BLOCKS if size >= stop - start)])
    window_start = min(max((start + stop - length) // 2, 0), limit - length)
    return window_start, window_start + length


def _find_covering_boxes(change_mask: np.ndarray, bounds: _Box) -> list[_Box]:
    """Return boxes that cover the changed blocks within ``bounds``, split while that lowers ``estimate_cost``.

    ``change_mask`` is boolean ``(rows, columns)``, with one element for each block.
    """
    region, grid_shape = change_mask[bounds.block_slices], change_mask.shape
    rows, columns = bounds.top + np.flatnonzero(region.any(1)), bounds.left + np.flatnonzero(region.any(0))
    if not len(rows):
        return []
    box = _Box(int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1)
    min_split_cost = 2 * (WINDOW_SIZES_BLOCKS[0] ** 2 + WINDOW_OVERHEAD_BLOCKS)
    if change_mask[box.block_slices].all() or box.estimate_cost(grid_shape) <= min_split_cost:
        return [box]
    if box.bottom - box.top > box.right - box.left:
        middle = (box.top + box.bottom) // 2
        halves = box._replace(bottom=middle), box._replace(top=middle)
    else:
        middle = (box.left + box.right) // 2
        halves = box._replace(right=middle), box._replace(left=middle)
    parts = [part for half in halves for part in _find_covering_boxes(change_mask, half)]
    return parts if sum(part.estimate_cost(grid_shape) for part in parts) < box.estimate_cost(grid_shape) else [box]


def _compute_lanczos_taps(shift: float) -> np.ndarray:
    """Return the normalized 1-D Lanczos kernel, of odd length, that samples at an offset of ``shift`` pixels."""
    radius = LANCZOS_LOBE_COUNT + int(abs(shift))
    distance = np.arange(-radius, radius + 1) - shift
    taps = np.sinc(distance) * np.sinc(distance / LANCZOS_LOBE_COUNT) * (np.abs(distance) < LANCZOS_LOBE_COUNT)
    return (taps / taps.sum()).astype(np.float32)


def translate_image(image: Tensor, dx: float, dy: float) -> Tensor:
    """Return ``image`` ``(B, C, H, W)`` sampled at ``(x + dx, y + dy)``, with ``dx`` and ``dy`` in pixels.

    Its Lanczos filter is sharper and faster than a cubic warp.
    """
    return convolve_separable(image, _compute_lanczos_taps(dx), _compute_lanczos_taps(dy))


def _detect_changed_blocks(detail: Tensor, key_detail: Tensor, ghost_mask: Tensor, validity_mask: Tensor) -> Tensor:
    """Return a mask ``(1, 1, h/16, w/16)``: 1 for each block where the key frame's residual is invalid, else 0.

    Args:
        detail: The current frame's high-pass luma, ``(1, 1, h, w)``, in normalized intensity.
        key_detail: The key frame's high-pass luma, translated to the current frame; same shape.
        ghost_mask: Boolean ``(1, 1, h/4, w/4)``; true where a change is assumed regardless of the detail.
        validity_mask: Boolean ``(1, 1, h/4, w/4)``; false where changes are ignored.
    """
    change, energy = (average_pool(values.square(), BLOCK_SIZE // 4) for values in (detail - key_detail, key_detail))
    excess = blur_image(change * validity_mask - RELATIVE_CHANGE_THRESHOLD**2 * energy, CHANGE_SMOOTHING_SIGMA_CELLS)
    is_changed = (excess > ABSOLUTE_CHANGE_THRESHOLD**2) | ghost_mask
    return (average_pool((is_changed & validity_mask).float(), 4) > 0.2).float()


class ResidualCache:
    """Applies ``sharpen`` to up to ``KEY_FRAME_INTERVAL`` consecutive frames, reusing the key frame's residual.

    ``sharpen`` maps generator inputs ``(B, 9, h, w)`` to RGB ``(B, 3, h, w)``, both in normalized intensity.
    """

    def __init__(self, sharpen: Callable[[Tensor], Tensor]) -> None:
        self._sharpen = sharpen
        self._key_frame: tuple[_FrameFeatures, Tensor] | None = None  # its features and its residual

    def _compute_residual(self, channels: Tensor) -> Tensor:
        """Return the sharpened minus the fused image, ``(B, 3, h, w)``, for ``channels`` ``(B, 9, h, w)``.

        Both are in normalized intensity.
        """
        return self._sharpen(channels) - channels[:, FUSED_CHANNELS]

    def _reuse_residual(
        self, key_features: _FrameFeatures, key_residual: Tensor, features: _FrameFeatures, channels: Tensor
    ) -> Tensor | None:
        """Return ``key_residual`` translated to this frame and recomputed where the frame has changed.

        Return None if that would cost more than ``MAX_RECOMPUTED_FRACTION`` of the frame's area.

        Args:
            key_residual: The key frame's residual, ``(1, 3, h, w)``, which is also the result's shape.
            features: The current frame's features, which are compared with ``key_features``.
            channels: The current frame's generator input, ``(1, 9, h, w)``.
        """
        dx, dy = (key_features.translation - features.translation).flatten().tolist()
        # Changes in the padding are ignored.
        validity_mask = average_pool(key_features.geometry.build_validity_mask(None), BLOCK_SIZE // 8) > 0.5
        key_detail = translate_image(key_features.detail, dx, dy)
        ghost_mask = features.ghost_mask | key_features.ghost_mask
        change_mask = _detect_changed_blocks(features.detail, key_detail, ghost_mask, validity_mask)
        grid_shape = change_mask.shape[2:]
        boxes = _find_covering_boxes(change_mask[0, 0].bool().cpu().numpy(), _Box(0, grid_shape[0], 0, grid_shape[1]))
        if sum(box.estimate_cost(grid_shape) for box in boxes) > MAX_RECOMPUTED_FRACTION * change_mask.numel():
            return None
        residual = translate_image(key_residual, dx, dy)
        windows = [box.expand_to_window(grid_shape) for box in boxes]
        regions = sorted((window.shape, window, box) for window, box in zip(windows, boxes, strict=True))
        for _, batch in groupby(regions, itemgetter(0)):
            self._recompute_boxes([(window, box) for _, window, box in batch], channels, residual)
        return residual

    def _recompute_boxes(self, regions: list[tuple[_Box, _Box]], channels: Tensor, residual: Tensor) -> None:
        """Recompute ``residual`` ``(1, 3, h, w)`` in place within ``regions``, from ``channels`` ``(1, 9, h, w)``.

        Each region is a ``(window, box)`` pair: the generator receives the window, and the box is updated. All windows
        have the same shape, so they form one batch.
        """
        new_residuals = self._compute_residual(
            torch.cat([channels[..., *window.pixel_slices] for window, _ in regions])
        )
        for (window, box), new_residual in zip(regions, new_residuals.split(1), strict=True):
            margins = box.left - window.left, window.right - box.right, box.top - window.top, window.bottom - box.bottom
            box_mask = F.pad(torch.ones(1, 1, *box.shape), margins)
            # The weight falls from 1 to 0 over half a block outside the box.
            blend_weight = (2 * resize_image(box_mask, new_residual.shape)).clamp_(max=1)
            residual[..., *window.pixel_slices].lerp_(new_residual, blend_weight)

    def __call__(self, channels: Tensor, geometry: WorkingGeometry, translation: Tensor) -> Tensor:
        """Return the sharpened image, ``(1, 3, h, w)``, in normalized intensity.

        Args:
            channels: The generator's input at the padded working size, ``(1, 9, h, w)``.
            geometry: The frame's working geometry. A frame with a new geometry becomes a key frame.
            translation: The scene's cumulative translation since the start of the shot, ``(1, 2, 1, 1)``, in pixels.
        """
        luma = compute_luma(channels[:, FUSED_CHANNELS])
        input_difference = average_pool(compute_luma(channels[:, FRAME_CHANNELS]).sub_(luma).abs_(), BLOCK_SIZE // 4)
        detail = luma - blur_image(luma, 2.0)
        features = _FrameFeatures(geometry, translation, detail, input_difference > GHOST_DIFFERENCE_THRESHOLD)
        residual = None
        if self._key_frame is not None and self._key_frame[0].geometry is geometry:
            residual = self._reuse_residual(*self._key_frame, features, channels)
        if residual is None:
            residual = self._compute_residual(channels)
            self._key_frame = features, residual
        return channels[:, FUSED_CHANNELS] + residual
