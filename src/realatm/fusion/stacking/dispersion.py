"""Correction of atmospheric dispersion.

The atmosphere refracts blue light more than red, which gives color fringes to a planet at low elevation.
"""

import torch
from torch import Tensor

from realatm.imaging import blur_image, compute_gradients, warp_by_flow
from realatm.registration.robust_statistics import EPSILON

BANDPASS_SIGMAS = (4.0, 1.5)  # pixels, for the coarse and the fine stage
ITERATIONS_PER_STAGE = 3  # Lucas-Kanade iterations at each of BANDPASS_SIGMAS
MIN_CHANNEL_SHIFT = 0.2  # pixels; a smaller shift does not justify resampling
MIN_CHANNEL_CORRELATION = 0.8  # with the green channel, after alignment


def _compute_normalized_bandpass(channel: Tensor, sigma: float) -> Tensor:
    """Return the difference of Gaussians of ``channel`` at ``sigma`` and ``3 * sigma`` pixels, scaled to unit RMS.

    ``channel`` and the result are ``(1, 1, H, W)``.
    """
    bandpass = blur_image(channel, sigma) - blur_image(channel, 3 * sigma)
    return bandpass / (bandpass.square().mean().sqrt() + EPSILON)


def _shift_channel(channel: Tensor, shift: Tensor) -> Tensor:
    """Return ``channel`` ``(1, 1, H, W)`` sampled at each pixel plus ``shift``, which is ``(dx, dy)`` in pixels."""
    return warp_by_flow(channel, shift.view(1, 2, 1, 1).expand(-1, -1, *channel.shape[2:]), "cubic")


def _align_channel_to_green(channel: Tensor, green: Tensor) -> Tensor:
    """Return ``channel`` translated onto ``green`` by Lucas-Kanade iterations. Both are ``(1, 1, H, W)``.

    ``channel`` is returned unchanged unless the shift exceeds ``MIN_CHANNEL_SHIFT`` pixels and the correlation of the
    aligned channels exceeds ``MIN_CHANNEL_CORRELATION``.
    """
    shift = channel.new_zeros(2)
    for sigma in BANDPASS_SIGMAS:
        source, target = _compute_normalized_bandpass(channel, sigma), _compute_normalized_bandpass(green, sigma)
        gradients = torch.stack(compute_gradients(target)).flatten(1)
        hessian = gradients @ gradients.T
        hessian += torch.eye(2, device=channel.device) * (1e-3 * hessian.trace() + EPSILON)
        for _ in range(ITERATIONS_PER_STAGE):
            shift += torch.linalg.solve(hessian, gradients @ (target - _shift_channel(source, shift)).flatten())
    correlation = (_shift_channel(source, shift) * target).mean()
    is_displaced = shift.norm() > MIN_CHANNEL_SHIFT and correlation > MIN_CHANNEL_CORRELATION
    return _shift_channel(channel, shift) if is_displaced else channel


def correct_dispersion(image: Tensor) -> Tensor:
    """Return the RGB ``image`` ``(1, 3, H, W)`` with its red and blue channels aligned to the green channel.

    Each channel is translated as a whole. The result has the shape and value range of ``image``.
    """
    red, green, blue = image.split(1, 1)
    if torch.equal(red, blue):  # grayscale
        return image
    return torch.cat([_align_channel_to_green(red, green), green, _align_channel_to_green(blue, green)], 1)
