"""Estimation of a shot's resolution limit, and of the working scale that follows from it.

The method is Fourier ring correlation (van Heel and Schatz, 2005): scene detail is correlated between registered
frames, while noise and compression artifacts are not.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from realatm.fusion.analysis.overlays import detect_overlays
from realatm.fusion.constants import MIN_WORKING_SIZE, TEXTURE_SMOOTHING_SIGMA
from realatm.imaging import average_pool, blur_image, compute_luma
from realatm.registration.constants import DENOISE_SIGMA, REGISTRATION_INPUT_STD, STRUCTURE_SIGMA, WIDE_SMOOTHING_SIGMA
from realatm.registration.flow_fields import inpaint_mask, warp_image
from realatm.registration.optical_flow import MaskedImage, register_images
from realatm.registration.robust_statistics import EPSILON, compute_cauchy_weight, subsample_grid
from realatm.tensors import pixels_to_planes

TARGET_CUTOFF_FREQUENCY = 0.122  # cycles per pixel, of the finest detail after downsampling
MAX_CUTOFF_FREQUENCY = 0.27  # cycles per pixel; large frames may be downsampled up to this
PIXELS_PER_UNIT_SCALE = 280_000  # a frame may be downsampled by its pixel count divided by this
MIN_WORKING_SCALE = 1.2  # a smaller factor does not justify resampling
SPECTRUM_PATCH_SIZE = 192  # pixels; height and width of the crops whose spectra are compared
SPECTRUM_PATCH_COUNT = 3  # number of crops whose spectra are summed; those with the most detail are chosen
MIN_PYRAMID_SIZE = 112  # pixels along the shorter axis of the coarsest level
NORMALIZATION_SAMPLE_COUNT = 65_536  # pixels from which a frame's mean and standard deviation are estimated
FLOW_SMOOTHING_SIGMA = 2.0  # half-resolution pixels; prevents the flow from aligning the noise
SPECTRUM_HIGHPASS_SIGMA = 6.0  # pixels; coarser structure is excluded from the spectra
MISMATCH_SMOOTHING_SIGMA = 5.0  # pixels; averages the squared difference of two registered images
RING_EDGE_FREQUENCIES = 0.5 * 2 ** (np.arange(-10, 1) / 2.5)  # cycles per pixel
MAX_RELIABLE_FREQUENCY = 0.3  # cycles per pixel; a higher cutoff may be the limit of the pixel grid


def _select_detailed_patches(luma_frames: Tensor) -> list[Tensor]:
    """Return the crops of ``luma_frames`` ``(frame_count, 1, H, W)`` with the most high-pass energy.

    The in-focus regions therefore determine the working scale. There are up to ``SPECTRUM_PATCH_COUNT`` crops.
    Each crop has all frames, and at most ``SPECTRUM_PATCH_SIZE`` pixels per axis.
    """
    height, width = luma_frames.shape[2:]
    patch_height, patch_width = min(height, SPECTRUM_PATCH_SIZE), min(width, SPECTRUM_PATCH_SIZE)
    tops = np.linspace(0, height - patch_height, math.ceil(height / patch_height)).astype(int)
    lefts = np.linspace(0, width - patch_width, math.ceil(width / patch_width)).astype(int)
    patches = [luma_frames[..., top : top + patch_height, left : left + patch_width] for top in tops for left in lefts]
    patches.sort(key=lambda patch: -float((patch[:1] - blur_image(patch[:1], TEXTURE_SMOOTHING_SIGMA)).square().mean()))
    return patches[:SPECTRUM_PATCH_COUNT]


def _compute_inlier_weights(image_pair: Tensor) -> Tensor:
    """Return weights ``(1, 1, H, W)`` near 0 where the channels of ``image_pair`` differ in coarse structure.

    Such regions contain motion or occlusion, and carry no information about resolution. ``image_pair`` ``(1, 2, H, W)``
    holds two registered luma images. The weights are in [0, 1].
    """
    first, second = blur_image(image_pair, STRUCTURE_SIGMA).split(1, 1)
    energy = blur_image(first.square() + second.square(), MISMATCH_SMOOTHING_SIGMA)
    mismatch = blur_image((first - second).square(), MISMATCH_SMOOTHING_SIGMA) / (energy + EPSILON)
    mismatch_scale = 2 * subsample_grid(mismatch).quantile(0.2) + 0.01
    return blur_image(compute_cauchy_weight(mismatch, mismatch_scale).square(), WIDE_SMOOTHING_SIGMA)


def _compute_cross_and_power_spectra(patch: Tensor) -> Tensor:
    """Return the real cross-spectrum and the mean power spectrum of two averages, as ``(2, H, W // 2 + 1)``.

    The averages are over the first and the last third of ``patch`` ``(frame_count, 1, H, W)``, after registration.
    """
    denoised_patch = blur_image(patch, DENOISE_SIGMA)
    reference = denoised_patch[len(patch) // 2].expand_as(patch).contiguous()
    flow = register_images(MaskedImage.from_unmasked(reference), MaskedImage.from_unmasked(denoised_patch))
    # Smoothing prevents the flow from aligning the noise.
    registered_patch = warp_image(patch, blur_image(flow, FLOW_SMOOTHING_SIGMA))
    group_size = max(len(patch) // 3, 1)
    groups = registered_patch[:group_size], registered_patch[-group_size:]
    averages = torch.cat([group.mean(0, keepdim=True) for group in groups], 1)
    averages -= blur_image(averages, SPECTRUM_HIGHPASS_SIGMA)
    window = torch.outer(*(torch.hann_window(size, device=patch.device) for size in patch.shape[2:]))
    first, last = torch.fft.rfft2(averages * _compute_inlier_weights(averages) * window.sqrt())[0]
    return torch.stack([(first * last.conj()).real, (first.abs().square() + last.abs().square()) / 2])


def _estimate_cutoff_frequency(luma_frames: Tensor) -> float:
    """Return the frequency, in cycles per pixel, at which the ring correlation of ``luma_frames`` falls to 0.5.

    ``luma_frames`` ``(frame_count, 1, H, W)`` are consecutive frames of one shot. The ring correlation is the
    correlation between the spectra of the early and the late frames, within each radial frequency band.
    """
    if (overlay_mask := detect_overlays(luma_frames)) is not None:
        luma_frames = inpaint_mask(luma_frames, overlay_mask)
    std, mean = torch.std_mean(subsample_grid(luma_frames, NORMALIZATION_SAMPLE_COUNT), (2, 3), keepdim=True)
    gain = REGISTRATION_INPUT_STD / (std + 1e-7)
    patches = [(patch - mean) * gain for patch in _select_detailed_patches(luma_frames)]
    spectra = torch.stack([_compute_cross_and_power_spectra(patch) for patch in patches]).sum(0).cpu().numpy()
    height, width = patches[0].shape[2:]
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    cross_power, power = (np.histogram(frequency, RING_EDGE_FREQUENCIES, weights=values)[0] for values in spectra)
    # A soft count of the rings, ramping from a correlation of 0.3 to 0.7, is less noisy than the threshold crossing.
    correlated_ring_count = np.clip((cross_power / (power + EPSILON) - 0.3) / 0.4, 0, 1).sum()
    return float(np.interp(correlated_ring_count, np.arange(len(RING_EDGE_FREQUENCIES)), RING_EDGE_FREQUENCIES))


def estimate_resolution_limit(frames: Sequence[Tensor], device: torch.device) -> float:
    """Return the frequency of the finest scene detail, in cycles per pixel, by a coarse-to-fine search.

    ``frames`` are the input pixels ``(H, W, C)`` of consecutive frames. Pixel values are integers, or floats in [0, 1].
    """
    factor = 2 ** max(int(math.log2(min(frames[0].shape[:2]) / MIN_PYRAMID_SIZE)), 0)
    luma_frames = torch.cat([compute_luma(pixels_to_planes(frame, device)) for frame in frames])
    while True:
        cutoff_frequency = _estimate_cutoff_frequency(average_pool(luma_frames, factor))
        if cutoff_frequency < MAX_RELIABLE_FREQUENCY or factor == 1:
            return cutoff_frequency / factor
        factor //= 2


def compute_working_scale(cutoff_frequency: float, height: int, width: int) -> float:
    """Return the downsampling factor for frames whose finest detail is at ``cutoff_frequency`` cycles per pixel.

    ``height`` and ``width`` are the frames' size in pixels. The factor is 1, or at least ``MIN_WORKING_SCALE``.
    """
    quality_scale = TARGET_CUTOFF_FREQUENCY / cutoff_frequency
    # Large frames are slow to fuse, so they are downsampled further while the loss of detail is negligible.
    speed_scale = min(height * width / PIXELS_PER_UNIT_SCALE, MAX_CUTOFF_FREQUENCY / cutoff_frequency)
    scale = min(max(quality_scale, speed_scale), min(height, width) / MIN_WORKING_SIZE)
    return scale if scale >= MIN_WORKING_SCALE else 1.0
