"""Filters that convert white noise to the spatially correlated, unit-variance fields of the Zernike coefficients."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from realatm.optics.zernike import MAX_RADIAL_ORDER, NOLL_INDICES, compute_power_spectrum

DEFAULT_OBJECT_PIXEL_SIZE = 0.075  # size of a pixel in the object plane, in aperture diameters, as in the P2S simulator
P2S_CORRELATION_LENGTH = 100  # pixels at ``DEFAULT_OBJECT_PIXEL_SIZE``; for the high-order modes of the ``p2s`` preset


def _compute_discrete_spectrum(
    radial_order: int, height: int, width: int, span: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of a mode's variance in each bin of a ``(height, width)`` FFT, and each bin's angle.

    Both results are ``(height, width)``, and the angles are in radians. ``span`` is the size of a pixel in aperture
    diameters.
    """
    fy, fx = np.fft.fftfreq(height, span)[:, None], np.fft.fftfreq(width, span)
    return compute_power_spectrum(radial_order, np.hypot(fy, fx)) / (height * width * span**2), np.arctan2(fy, fx)


class RandomFieldFilters:
    """The filters for one frame size. Tilt is generated per pixel, and the high-order modes on a lattice of nodes.

    Args:
        spacing: The distance between lattice nodes, in pixels.
        is_physical: If true, the high-order modes have the spectrum of ``compute_power_spectrum``. Otherwise their
            correlation decays exponentially over ``P2S_CORRELATION_LENGTH``.
        span: The size of a pixel in the object plane, in aperture diameters.
    """

    def __init__(
        self, height: int, width: int, spacing: int, is_physical: bool, span: float, device: torch.device
    ) -> None:
        self.spacing, self.is_physical, self.span = spacing, is_physical, span
        self.lattice_size = (math.ceil(height / spacing) + 1, math.ceil(width / spacing) + 1)
        # The FFT covers twice the frame, so that the periodic field does not wrap around within it.
        fft_height, fft_width = (2 * spacing * (node_count - 1) for node_count in self.lattice_size)
        self.fft_size = (fft_height, fft_width)
        power, angle = _compute_discrete_spectrum(1, fft_height, fft_width, span)
        self.global_tilt_std = float(np.sqrt(max(1 - power.sum(), 0)))  # of the frequencies below the first bin
        response = 1j * np.sqrt(2 * fft_height * fft_width * power) * np.stack([np.cos(angle), np.sin(angle)])
        self.tilt_filter = torch.tensor(response[..., : fft_width // 2 + 1], dtype=torch.complex64, device=device)
        if is_physical:  # one frequency response per mode
            self.high_order_noise_size = (fft_height // spacing, fft_width // spacing)
            responses = {n: self._compute_lattice_response(n) for n in range(2, MAX_RADIAL_ORDER + 1)}
            filters = [np.stack([responses[n] for _, n, _ in NOLL_INDICES[2:]])]
        else:  # one Cholesky factor per axis
            self.high_order_noise_size = self.lattice_size
            positions = [
                np.arange(node_count) * spacing * span / DEFAULT_OBJECT_PIXEL_SIZE for node_count in self.lattice_size
            ]
            filters = [np.linalg.cholesky(np.exp(-np.abs(p[:, None] - p) / P2S_CORRELATION_LENGTH)) for p in positions]
        self.high_order_filters = [torch.tensor(values, dtype=torch.float32, device=device) for values in filters]

    def _compute_lattice_response(self, radial_order: int) -> np.ndarray:
        """Return the amplitude response for ``radial_order`` on the lattice, including aliased higher frequencies.

        The response has one value per FFT bin, in the shape ``high_order_noise_size``.
        """
        power = _compute_discrete_spectrum(radial_order, *self.fft_size, self.span)[0]
        power[0, 0] = max(1 - power.sum(), 0)
        height, width = self.high_order_noise_size
        aliased_power = power.reshape(self.spacing, height, self.spacing, width).sum((0, 2))
        return np.sqrt(aliased_power * aliased_power.size)

    def get_noise_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes of the three white-noise arguments of :meth:`__call__`, without the batch dimension."""
        return [(1, *self.tilt_filter.shape[1:], 2), (2, 1, 1), (len(NOLL_INDICES) - 2, *self.high_order_noise_size)]

    def __call__(
        self, tilt_noise: Tensor, global_tilt_noise: Tensor, high_order_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the unit-variance tilt field ``(B, 2, h, w)`` and all 35 mode fields ``(B, 35, *lattice_size)``.

        The tilt is per pixel and extends to the last lattice node, so it covers the frame. The arguments are standard
        normal noise, with a batch axis followed by the shapes from ``get_noise_shapes``.
        """
        # White noise has a white spectrum, so the forward FFT is skipped. The inverse real FFT keeps only the
        # Hermitian part of the first column, so that column needs twice the variance.
        spectrum = torch.view_as_complex(tilt_noise) * self.tilt_filter
        spectrum[..., 0] *= 2**0.5
        fft_height, fft_width = self.fft_size
        row_spectra = torch.fft.ifft(spectrum, dim=-2, norm="ortho")[..., : fft_height // 2 + 1, :]
        tilt = torch.fft.irfft(row_spectra, fft_width, norm="ortho")[..., : fft_width // 2 + 1]
        tilt = tilt * 0.5**0.5 + self.global_tilt_std * global_tilt_noise
        if self.is_physical:
            row_count, column_count = self.lattice_size
            high_orders = torch.fft.ifft2(torch.fft.fft2(high_order_noise) * self.high_order_filters[0]).real
            high_orders = high_orders[..., :row_count, :column_count]
        else:
            high_orders = self.high_order_filters[0] @ high_order_noise @ self.high_order_filters[1].T
        return tilt, torch.cat([tilt[..., :: self.spacing, :: self.spacing], high_orders], 1)


get_field_filters = lru_cache(maxsize=32)(RandomFieldFilters)
