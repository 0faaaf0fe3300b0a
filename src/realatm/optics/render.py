"""Spatially varying blur, as a weighted sum of FFT convolutions."""

import torch
from scipy.fft import next_fast_len
from torch import Tensor

from realatm.optics.psf import PSF_RADIUS


def _compute_reflection_indices(size: int, device: torch.device) -> Tensor:
    """Return the indices that reflect-pad an axis of ``size`` pixels by at least ``PSF_RADIUS``, to a fast FFT length.

    The result is 1-D. Unlike ``F.pad``, this accepts an axis that is shorter than the padding.
    """
    period = max(2 * size - 2, 1)
    indices = (torch.arange(next_fast_len(size + 2 * PSF_RADIUS, real=True), device=device) - PSF_RADIUS) % period
    return torch.minimum(indices, period - indices)


def compute_interpolation_matrix(positions: Tensor, node_count: int, spacing: int) -> Tensor:
    """Return the linear interpolation weights ``(len(positions), node_count)`` from nodes to pixel ``positions``.

    The nodes start at position 0 and are ``spacing`` pixels apart.
    """
    distances = (positions[:, None] / spacing - torch.arange(node_count, device=positions.device)).abs()
    return (1 - distances).clamp(min=0)


def apply_varying_blur(x: Tensor, kernels: Tensor, weights: Tensor, spacing: int) -> Tensor:
    """Return ``x`` ``(B, C, H, W)`` with each pixel scattered by its own PSF: ``Σₖ kernelsₖ ∗ (weightsₖ x)``.

    The sum is divided by the same sum for an all-ones image, so that a constant image stays constant.

    Args:
        kernels: The basis of point spread function (PSF) kernels, ``(kernel_count, 33, 33)``.
        weights: The basis weights at the lattice nodes, ``(B, kernel_count, rows, columns)``.
        spacing: The distance between nodes, in pixels.
    """
    height, width = x.shape[2:]
    rows, columns = _compute_reflection_indices(height, x.device), _compute_reflection_indices(width, x.device)
    fft_size = (len(rows), len(columns))
    padded_image = torch.cat([x, torch.ones_like(x[:, :1])], 1)[:, :, rows][..., columns].contiguous()
    interpolation_y = compute_interpolation_matrix(rows, weights.shape[2], spacing)
    interpolation_x = compute_interpolation_matrix(columns, weights.shape[3], spacing)
    responses = torch.fft.rfft2(kernels, fft_size)
    spectrum = responses.new_zeros(*padded_image.shape[:2], *responses.shape[1:])
    for response, node_weights in zip(responses, weights.unbind(1), strict=True):
        pixel_weights = interpolation_y @ node_weights @ interpolation_x.T
        spectrum.addcmul_(torch.fft.rfft2(padded_image * pixel_weights[:, None]), response)
    blurred_image = torch.fft.irfft2(spectrum, fft_size)[..., 2 * PSF_RADIUS :, 2 * PSF_RADIUS :][..., :height, :width]
    return blurred_image[:, :-1] / blurred_image[:, -1:]
