"""Detection of burned-in overlays (timestamps, captions, crosshairs), which turbulence does not displace."""

import numpy as np
import torch
from torch import Tensor

from realatm.fusion.constants import MIN_OVERLAY_FRAME_COUNT, TEXTURE_SMOOTHING_SIGMA
from realatm.fusion.innovation import compute_gradient_energy
from realatm.imaging import average_pool, blur_image, convolve_separable, dilate_image, erode_image, resize_image
from realatm.registration.constants import DENOISE_SIGMA
from realatm.registration.flow_fields import find_row_bands
from realatm.registration.robust_statistics import EPSILON, compute_weighted_quantile, subsample_grid

MIN_EDGE_GRADIENT = 0.07  # fraction of the image's value range, per pixel
STRONG_EDGE_QUANTILE = 0.85  # of the image's gradient energy
SCENE_DISPLACEMENT_QUANTILE = 0.35  # over the pixels with above-median gradient energy
MAX_STATIC_EDGE_DISPLACEMENT = 0.12  # pixels; RMS over frames
MAX_STATIC_EDGE_DISPLACEMENT_RATIO = 0.12  # relative to the scene's edges
MIN_STATIC_EDGE_DENSITY = 0.15  # local fraction of static edge pixels
MIN_CHARACTER_ENERGY_RATIO = 4  # gradient energy of a changing character, relative to the scene's strong edges
CAPTION_BLOCK_SIZE = 8  # pixels; grid of the search for changing characters
CAPTION_RADIUS_BLOCKS = 7  # horizontal radius of the search for changing characters
MIN_CAPTION_DENSITY = 0.07  # fraction of static edges in the search window; excludes hot pixels
MAX_OVERLAY_AREA_FRACTION = 0.25  # of the frame; a larger mask is not an overlay


def _detect_static_edges(variance: Tensor, energy: Tensor, min_energy: Tensor) -> Tensor:
    """Return a mask ``(1, 1, H, W)`` that is 1 on the strong edges that turbulence does not displace.

    The RMS displacement of such an edge is below both ``MAX_STATIC_EDGE_DISPLACEMENT`` pixels and
    ``MAX_STATIC_EDGE_DISPLACEMENT_RATIO`` times that of the scene's edges.

    Args:
        variance: The temporal variance of luma, ``(1, 1, H, W)``.
        energy: The gradient energy of the temporal mean, of the same shape.
        min_energy: The scalar gradient energy above which an edge is strong.
    """
    squared_displacement = variance / (energy + EPSILON)
    energy_samples = subsample_grid(energy)
    is_textured = energy_samples > compute_weighted_quantile(energy_samples, torch.ones_like(energy_samples), 0.5)
    scene_squared_displacement = compute_weighted_quantile(
        subsample_grid(squared_displacement), is_textured.float(), SCENE_DISPLACEMENT_QUANTILE
    )
    threshold = MAX_STATIC_EDGE_DISPLACEMENT_RATIO**2 * scene_squared_displacement
    threshold = threshold.clamp(max=MAX_STATIC_EDGE_DISPLACEMENT**2)
    return ((squared_displacement < threshold) & (energy > min_energy)).float()


def _detect_changing_characters(
    luma_frames: Tensor, static_edges: Tensor, energy: Tensor, min_energy: Tensor
) -> Tensor:
    """Return a mask ``(1, 1, H, W)`` of the characters that change within a caption, such as a clock's digits.

    Such characters are strong edges on the same text line as the mask ``static_edges`` ``(1, 1, H, W)``. They either
    have ``MIN_CHARACTER_ENERGY_RATIO`` times the gradient energy ``min_energy``, or are unchanged in at least two pairs
    of consecutive ``luma_frames`` ``(frame_count, 1, H, W)``. ``energy`` and ``min_energy`` are as in
    :func:`_detect_static_edges`.
    """
    block_means = average_pool(torch.cat([energy * static_edges, static_edges], 1), CAPTION_BLOCK_SIZE)
    # The window is horizontal, to match a line of text.
    box_taps = np.ones(2 * CAPTION_RADIUS_BLOCKS + 1, np.float32)
    line_means = convolve_separable(block_means, box_taps / len(box_taps), np.ones(1, np.float32), "zero")
    masked_energy, density = resize_image(dilate_image(line_means), energy.shape).split(1, 1)
    caption_energy = masked_energy / (density + EPSILON)
    frame_energies = compute_gradient_energy(luma_frames)
    is_strong = frame_energies > torch.maximum(0.25 * caption_energy, min_energy)
    is_sharp = is_strong & (frame_energies > MIN_CHARACTER_ENERGY_RATIO * min_energy)
    squared_differences = blur_image(luma_frames.diff(dim=0).square_(), DENOISE_SIGMA)
    is_unchanged = squared_differences < MAX_STATIC_EDGE_DISPLACEMENT**2 * frame_energies[1:] / 4
    is_temporarily_static = (is_strong[1:] & is_unchanged).sum(0, keepdim=True) >= 2
    return ((is_sharp.any(0, keepdim=True) | is_temporarily_static) & (density > MIN_CAPTION_DENSITY)).float()


def detect_overlays(luma_frames: Tensor) -> Tensor | None:
    """Return a mask ``(1, 1, H, W)`` of the overlays in consecutive ``luma_frames`` ``(frame_count, 1, H, W)``.

    The mask is 1 on overlays and 0 elsewhere. The result is ``None`` if there are fewer than
    ``MIN_OVERLAY_FRAME_COUNT`` frames or no static edges, or if the mask covers ``MAX_OVERLAY_AREA_FRACTION`` of the
    frame or more.
    """
    if len(luma_frames) < MIN_OVERLAY_FRAME_COUNT:
        return None
    temporal_mean = luma_frames.mean(0, keepdim=True)
    energy = blur_image(compute_gradient_energy(temporal_mean), DENOISE_SIGMA)
    variance = blur_image((luma_frames - temporal_mean).square_().mean(0, keepdim=True), DENOISE_SIGMA)
    min_energy = subsample_grid(energy).quantile(STRONG_EDGE_QUANTILE)
    value_range = subsample_grid(luma_frames[:1]).flatten().aminmax()
    # A codec repeats low-contrast texture for many frames, so only high-contrast edges are evidence of an overlay.
    min_energy = torch.maximum(min_energy, (MIN_EDGE_GRADIENT * (value_range.max - value_range.min)) ** 2)
    static_edges = _detect_static_edges(variance, energy, min_energy)
    # Isolated static pixels are false positives.
    static_edges *= blur_image(static_edges, TEXTURE_SMOOTHING_SIGMA) > MIN_STATIC_EDGE_DENSITY
    if not static_edges.any():
        return None
    mask = static_edges.clone()
    for rows in find_row_bands(static_edges, 2 * CAPTION_BLOCK_SIZE):
        mask[:, :, rows] += _detect_changing_characters(
            luma_frames[:, :, rows], static_edges[:, :, rows], energy[:, :, rows], min_energy
        )
    mask = erode_image(
        dilate_image(mask.clamp_(max=1), 4), 2
    )  # morphological closing fills the interior of the strokes
    return mask if mask.mean() < MAX_OVERLAY_AREA_FRACTION else None
