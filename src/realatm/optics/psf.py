"""Point spread functions (PSFs) from Zernike coefficients, and a low-rank basis that approximates them."""

from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from realatm.optics.zernike import NOLL_INDICES, compute_covariance, evaluate_modes

PSF_OVERSAMPLING = 2  # pixels per λ/D
PSF_SIZE = 33  # pixels
PSF_RADIUS = PSF_SIZE // 2
PSF_BASIS_SAMPLE_COUNT = 3000  # random PSFs to which the basis is fitted


@cache
def _build_pupil_model(pupil_size: int, psf_size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Zernike modes, the pupil's amplitude, and the DFT matrix from the pupil to the focal plane.

    Their shapes are ``(35, pupil_size²)``, ``(pupil_size, pupil_size)`` and ``(pupil_size, psf_size)``. The amplitude
    is scaled so that the untruncated PSF sums to 1.
    """
    modes, mask = evaluate_modes(pupil_size)
    dft_length = pupil_size * PSF_OVERSAMPLING
    phase = np.outer(np.arange(psf_size) - psf_size // 2, np.arange(pupil_size) - (pupil_size - 1) / 2) / dft_length
    return (
        torch.tensor(modes.reshape(len(modes), -1), dtype=torch.float32, device=device),
        torch.tensor(mask / np.sqrt(mask.sum()) / dft_length, dtype=torch.float32, device=device),
        torch.tensor(np.exp(-2j * np.pi * phase).T, dtype=torch.complex64, device=device),
    )


def compute_focal_intensity(coefficients: Tensor, pupil_size: int = 32, psf_size: int = PSF_SIZE) -> Tensor:
    """Return the focal-plane intensity ``(..., psf_size, psf_size)``, as a fraction of the total energy per pixel.

    Args:
        coefficients: Zernike coefficients ``(..., 35)``, in radians.
        pupil_size: The number of samples along the pupil's diameter.
        psf_size: The height and width of the result, in pixels.
    """
    modes, amplitude, dft_matrix = _build_pupil_model(pupil_size, psf_size, coefficients.device)
    phase = (coefficients @ modes).unflatten(-1, (pupil_size, pupil_size))
    pupil_field = torch.complex(phase.cos() * amplitude, phase.sin() * amplitude)
    focal_field = (pupil_field @ dft_matrix).mT.contiguous() @ dft_matrix
    return (focal_field.real.square() + focal_field.imag.square()).mT


def compute_psfs(coefficients: Tensor) -> Tensor:
    """Return PSF kernels ``(..., 33, 33)`` that sum to 1, for Zernike ``coefficients`` ``(..., 35)`` in radians.

    The two tilt coefficients are ignored, because the simulator applies tilt as a warp.
    """
    kernels = compute_focal_intensity(torch.cat([torch.zeros_like(coefficients[..., :2]), coefficients[..., 2:]], -1))
    return kernels / kernels.sum((-2, -1), keepdim=True)


@cache
def compute_mixing_matrix(device: torch.device) -> Tensor:
    """Return the Cholesky factor ``(35, 35)`` of the Zernike coefficients' covariance at D/r0 = 1."""
    return torch.tensor(np.linalg.cholesky(compute_covariance()), dtype=torch.float32, device=device)


def _apply_frequency_response(kernels: Tensor, response: Tensor) -> Tensor:
    """Return ``kernels`` ``(..., 33, 33)`` filtered by ``response`` ``(33, 33)``, a real gain per FFT bin."""
    return torch.fft.ifft2(torch.fft.fft2(kernels) * response).real


@lru_cache(maxsize=8)
def compute_psf_basis(
    min_strength: float, max_strength: float, blur_gain: float, kernel_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the principal components of random PSFs with D/r0 from ``min_strength`` to ``max_strength``.

    The approximation error is weighted by the inverse of the spatial frequency, which models the amplitude spectrum of
    natural images. ``blur_gain`` scales the Zernike coefficients of the PSFs. ``kernel_count`` is the number of
    components.

    Returns:
        The mean PSF followed by the components, ``(kernel_count + 1, 33, 33)``, and the matrix ``(33², kernel_count)``
        that projects a mean-subtracted PSF onto the components.
    """
    generator = torch.Generator().manual_seed(0)
    strength = min_strength + (max_strength - min_strength) * torch.rand(PSF_BASIS_SAMPLE_COUNT, 1, generator=generator)
    white_noise = torch.randn(PSF_BASIS_SAMPLE_COUNT, len(NOLL_INDICES), generator=generator)
    samples = compute_psfs(blur_gain * strength ** (5 / 6) * white_noise @ compute_mixing_matrix(torch.device("cpu")).T)
    frequency = torch.fft.fftfreq(PSF_SIZE)
    spectral_weight = (frequency[:, None] ** 2 + frequency**2 + PSF_SIZE**-2) ** -0.5

    mean_psf = samples.mean(0, keepdim=True)
    weighted_samples = _apply_frequency_response(samples - mean_psf, spectral_weight).flatten(1)
    eigenvectors = torch.linalg.eigh(weighted_samples.T @ weighted_samples).eigenvectors
    components = eigenvectors[:, -kernel_count:].T.reshape(kernel_count, PSF_SIZE, PSF_SIZE)
    kernels = torch.cat([mean_psf, _apply_frequency_response(components, 1 / spectral_weight)])
    projection = _apply_frequency_response(components, spectral_weight).flatten(1).T.contiguous()
    return kernels.to(device), projection.to(device)


psfs = compute_psfs  # public alias
