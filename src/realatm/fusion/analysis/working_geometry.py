"""A shot's working geometry (letterbox crop, downsampling and padding) and its intensity normalization."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.fusion.analysis.letterbox import ActiveArea, detect_active_area
from realatm.fusion.analysis.resolution import compute_working_scale, estimate_resolution_limit
from realatm.fusion.constants import MIN_FRAME_COUNT, MIN_FRAME_SIZE, MIN_WORKING_SIZE, NOISE_SIGMA
from realatm.imaging import average_pool, blur_image, compute_luma, dilate_image, erode_image, resize_image
from realatm.registration.constants import STRUCTURE_SIGMA, WIDE_SMOOTHING_SIGMA
from realatm.registration.exposure import Exposure
from realatm.registration.optical_flow import FLOW_IMAGE_SIZE_MULTIPLE
from realatm.registration.robust_statistics import subsample_grid
from realatm.tensors import pixels_to_planes

PADDING_PIXELS = 8  # minimum margin by which the template extends beyond the frame on each side
PREFILTER_SIGMA = 0.33  # output pixels; antialiasing filter for downsampling
UNSHARP_AMOUNT = 1.0  # gain of the unsharp mask; best inverts the downsampling of photographs
UNSHARP_SIGMA = 0.5  # pixels; of the unsharp mask that precedes upsampling
VALUE_RANGE_QUANTILES = (0.002, 0.998)  # robust minimum and maximum of an image
VALUE_RANGE_SAMPLE_COUNT = 16_384  # pixels from which VALUE_RANGE_QUANTILES are estimated
NORMALIZED_INTENSITY_MIDPOINT = 0.45  # of the normalized value range
NORMALIZED_CONTRAST_BOUNDS = (0.45, 0.85)  # minimum and maximum width of the normalized value range
NORMALIZED_NOISE_STD = 0.5 / 255  # normalized intensity; the target, as far as NORMALIZED_CONTRAST_BOUNDS permits
NOISE_VARIANCE_QUANTILE = 0.25  # of the local variance; uniform regions contain only noise


def downsample_antialiased(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Return ``image`` ``(B, C, H, W)`` low-pass filtered and resampled to the smaller height and width ``size``."""
    if image.shape[2:] == size:
        return image
    pool_factor = max(int(image.shape[2] / size[0] / 1.5), 1)
    if pool_factor > 1:  # average pooling is much faster than a wide Gaussian
        divisible_size = tuple(math.ceil(length / pool_factor) * pool_factor for length in image.shape[2:])
        image = average_pool(resize_image(image, divisible_size), pool_factor)
    remaining_factor = image.shape[2] / size[0]
    sigma = round(PREFILTER_SIGMA * math.sqrt(max(remaining_factor**2 - 1, 0.1)), 2)
    return resize_image(blur_image(image, sigma), size, "cubic")


def upsample_edge_preserving(image: Tensor, size: tuple[int, int]) -> Tensor:
    """Return ``image`` ``(B, C, H, W)`` resampled to the larger height and width ``size``.

    This approximately inverts :func:`downsample_antialiased`. An unsharp mask compensates for the interpolation's
    blur, and a clamp to the local value range prevents overshoot.
    """
    if image.shape[2:] == size:
        return image
    intermediate_size = min(size, (2 * image.shape[2], 2 * image.shape[3]))  # beyond 2×, interpolation adds no blur
    sharpened_image = blur_image(image, UNSHARP_SIGMA).lerp(image, 1 + UNSHARP_AMOUNT)
    upsampled_image = resize_image(sharpened_image, intermediate_size, "cubic")
    upsampled_image = upsampled_image.clamp(
        resize_image(erode_image(image), intermediate_size), resize_image(dilate_image(image), intermediate_size)
    )
    return resize_image(upsampled_image, size, "cubic")


@dataclass(frozen=True)
class WorkingGeometry:
    """The mapping from a shot's input frames to the images that fusion processes: crop, downsample, pad.

    Args:
        active_area: The region inside the letterbox bars.
        scale: The downsampling factor, in input pixels per working pixel.
        device: The device on which fusion runs.
    """

    active_area: ActiveArea
    scale: float
    device: torch.device

    @classmethod
    def from_full_frame(cls, pixels: Tensor, device: torch.device) -> WorkingGeometry:
        """Return the geometry that neither crops nor downsamples the input ``pixels`` ``(H, W, C)``."""
        return cls(ActiveArea(slice(0, pixels.shape[0]), slice(0, pixels.shape[1])), 1.0, device)

    @property
    def active_size(self) -> tuple[int, int]:
        """The height and width after cropping, in pixels."""
        rows, columns = self.active_area
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def working_size(self) -> tuple[int, int]:
        """The height and width after downsampling, in pixels."""
        height, width = self.active_size
        return round(height / self.scale), round(width / self.scale)

    @property
    def padded_size(self) -> tuple[int, ...]:
        """The height and width after padding, in pixels. Both are multiples of ``FLOW_IMAGE_SIZE_MULTIPLE``."""
        return tuple(
            math.ceil((length + 2 * PADDING_PIXELS) / FLOW_IMAGE_SIZE_MULTIPLE) * FLOW_IMAGE_SIZE_MULTIPLE
            for length in self.working_size
        )

    def crop_active_area(self, pixels: Tensor) -> Tensor:
        """Return the active area of the input ``pixels`` ``(H, W, C)`` as float RGB ``(1, 3, *active_size)``.

        Integer samples are scaled to [0, 1], and float samples keep their values.
        """
        return pixels_to_planes(pixels[self.active_area], self.device)

    def downsample_frame(self, pixels: Tensor) -> Tensor:
        """Return the active area of the input ``pixels`` ``(H, W, C)`` as float RGB ``(1, 3, *working_size)``.

        Integer samples are scaled to [0, 1], and float samples keep their values.
        """
        return downsample_antialiased(self.crop_active_area(pixels), self.working_size)

    def pad_frame(self, image: Tensor, mode: str = "reflect") -> Tensor:
        """Return ``image`` ``(B, C, *working_size)`` padded to ``padded_size``, with the ``F.pad`` mode ``mode``.

        The padding lets the template retain content that has just moved out of the frame.
        """
        bottom, right = (
            padded_length - length - PADDING_PIXELS
            for padded_length, length in zip(self.padded_size, self.working_size, strict=True)
        )
        return F.pad(image, (PADDING_PIXELS, right, PADDING_PIXELS, bottom), mode)

    def build_validity_mask(self, overlay_mask: Tensor | None) -> Tensor:
        """Return a mask at half of ``padded_size``: 0 on the padding and on ``overlay_mask``, and 1 elsewhere.

        The result is ``(1, 1, h, w)``. ``overlay_mask`` is ``(1, 1, *working_size)``, or None without overlays.
        """
        if overlay_mask is None:
            validity_mask = torch.ones(1, 1, *self.working_size, device=self.device)
        else:
            validity_mask = 1 - dilate_image(overlay_mask)
        return average_pool(self.pad_frame(validity_mask, "constant"), 2)

    def crop_padding(self, padded_image: Tensor) -> Tensor:
        """Return a view ``(B, C, *working_size)`` of ``padded_image`` ``(B, C, *padded_size)`` without its padding."""
        height, width = self.working_size
        return padded_image[..., PADDING_PIXELS : PADDING_PIXELS + height, PADDING_PIXELS : PADDING_PIXELS + width]


def estimate_working_geometry(
    frames: Sequence[Tensor], device: torch.device, scale: float | None = None
) -> WorkingGeometry:
    """Return a shot's working geometry, from the input pixels ``(H, W, C)`` of consecutive ``frames``.

    ``scale`` overrides the estimated downsampling factor. In both cases, the factor is capped so that
    ``MIN_FRAME_SIZE`` pixels remain along the shorter axis. Pixel values are integers, or floats in [0, 1].
    """
    geometry = WorkingGeometry(detect_active_area(frames), 1.0, device)
    height, width = geometry.active_size
    if scale is None and len(frames) >= MIN_FRAME_COUNT and min(height, width) > MIN_WORKING_SIZE:
        cutoff_frequency = estimate_resolution_limit([frame[geometry.active_area] for frame in frames], device)
        scale = compute_working_scale(cutoff_frequency, height, width)
    return replace(geometry, scale=min(scale or 1.0, min(height, width) / MIN_FRAME_SIZE))


def estimate_normalization(image: Tensor) -> Exposure:
    """Return the exposure that normalizes ``image`` ``(1, 3, H, W)`` to the value range that the generator expects.

    ``image`` is RGB in [0, 1]. The gain scales the noise's standard deviation to ``NORMALIZED_NOISE_STD``, but is
    clamped so that the width of the normalized value range stays within ``NORMALIZED_CONTRAST_BOUNDS``.
    """
    samples = subsample_grid(blur_image(image, STRUCTURE_SIGMA), VALUE_RANGE_SAMPLE_COUNT).flatten()
    low, high = samples.quantile(samples.new_tensor(VALUE_RANGE_QUANTILES))
    luma = compute_luma(image)
    highpass = luma - blur_image(luma, NOISE_SIGMA)
    noise_std = (
        subsample_grid(blur_image(highpass.square(), WIDE_SMOOTHING_SIGMA)).quantile(NOISE_VARIANCE_QUANTILE).sqrt()
    )
    min_contrast, max_contrast = NORMALIZED_CONTRAST_BOUNDS
    gain = (noise_std / NORMALIZED_NOISE_STD).clamp((high - low) / max_contrast, (high - low) / min_contrast) + 1e-7
    offset = (low + high) / 2 - gain * NORMALIZED_INTENSITY_MIDPOINT
    return Exposure(gain.view(1, 1, 1, 1), offset.expand(1, 3, 1, 1))
