"""Zernike modes and their statistics under Kolmogorov turbulence (Noll, 1976). The piston mode is excluded.

A mode is identified by its Noll index ``j``, its radial order ``n`` and its azimuthal order ``m``.
"""

from functools import cache
from math import factorial, gamma, sqrt

import numpy as np
from scipy.special import jv

MAX_RADIAL_ORDER = 7
KOLMOGOROV_COVARIANCE_SCALE = 2.246065  # rad², at D/r0 = 1


def _list_noll_indices() -> list[tuple[int, int, int]]:
    """Return the Noll index, radial order and azimuthal order of each Zernike mode, sorted by Noll index.

    The list covers the radial orders from 1 to ``MAX_RADIAL_ORDER``, so the piston mode is excluded.
    """
    orders = [(n, m) for n in range(MAX_RADIAL_ORDER + 1) for m in range(n % 2, n + 1, 2) for _ in range(2 if m else 1)]
    return [(j, n, m) for j, (n, m) in enumerate(orders, 1)][1:]


NOLL_INDICES = _list_noll_indices()  # (j, n, m) for j from 2 to 36; the first two are the tilts


def _evaluate_mode(j: int, n: int, m: int, rho: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Return the mode ``(j, n, m)``, with unit RMS over the unit disk, at the polar coordinates ``rho``, ``theta``.

    ``j`` is the Noll index, ``n`` the radial order and ``m`` the azimuthal order. ``rho`` is in pupil radii and
    ``theta`` in radians. The result has their shape.
    """
    radial_factor = np.zeros_like(rho)
    for k in range((n - m) // 2 + 1):
        denominator = factorial(k) * factorial((n + m) // 2 - k) * factorial((n - m) // 2 - k)
        radial_factor += (-1) ** k * factorial(n - k) / denominator * rho ** (n - 2 * k)
    angular_factor = sqrt(2) * (np.sin if j % 2 else np.cos)(m * theta) if m else 1
    return sqrt(n + 1) * radial_factor * angular_factor


def evaluate_modes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the modes ``(35, size, size)`` at the pixel centers of a pupil, and its boolean mask ``(size, size)``.

    ``size`` is the pupil's diameter in pixels. The 35 Zernike modes are in Noll order, each with unit RMS.
    """
    coordinates = (np.arange(size) + 0.5) * 2 / size - 1
    rho, theta = np.hypot(coordinates[:, None], coordinates), np.arctan2(coordinates[:, None], coordinates)
    return np.stack([_evaluate_mode(j, n, m, rho, theta) for j, n, m in NOLL_INDICES]), rho <= 1


def _compute_mode_covariance(j: int, n: int, m: int, j2: int, n2: int, m2: int) -> float:
    """Return the covariance of the coefficients of the modes ``(j, n, m)`` and ``(j2, n2, m2)`` at D/r0 = 1.

    The unit is rad². ``j`` is the Noll index, ``n`` the radial order and ``m`` the azimuthal order.
    """
    if m != m2 or (m and (j - j2) % 2):
        return 0.0
    denominator = gamma((n - n2 + 17 / 3) / 2) * gamma((n2 - n + 17 / 3) / 2) * gamma((n + n2 + 23 / 3) / 2)
    sign = (-1) ** ((n + n2 - 2 * m) // 2)
    return KOLMOGOROV_COVARIANCE_SCALE * sign * sqrt((n + 1) * (n2 + 1)) * gamma((n + n2 - 5 / 3) / 2) / denominator


@cache
def compute_covariance() -> np.ndarray:
    """Return the covariance matrix ``(35, 35)`` of the Zernike coefficients at D/r0 = 1, in rad²."""
    return np.array([[_compute_mode_covariance(*row, *column) for column in NOLL_INDICES] for row in NOLL_INDICES])


@cache
def _tabulate_log_spectrum(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return log frequencies and the log spectral density of radial order ``n``, integrated along the optical path.

    Both results are ``(500,)`` natural logarithms. Frequencies are in cycles per aperture diameter.
    """
    path_fraction = (np.arange(64) + 0.5) / 64  # from the aperture to the object
    path_weight, scale = (1 - path_fraction) ** (5 / 3), (1 - path_fraction) / path_fraction
    v = np.linspace(1e-4, 4, 4000)  # the substitution z = v³ removes the integrand's singularity at zero
    normalization = np.trapezoid(3 * v**-12 * jv(n + 1, v**3) ** 2, v)
    frequency = np.geomspace(1e-4, 20, 500)
    z = np.pi * frequency[:, None] * scale
    layer_densities = path_weight / path_weight.sum() * np.pi * scale**2 / 2 * z ** (-17 / 3) * jv(n + 1, z) ** 2
    return np.log(frequency), np.log(layer_densities.sum(1) / normalization)


def compute_power_spectrum(n: int, frequency: np.ndarray) -> np.ndarray:
    """Return the spatial power spectral density of a Zernike coefficient of radial order ``n``, for a spherical wave.

    ``frequency`` is in cycles per aperture diameter, and the result has its shape.
    The density at frequency 0 is set to 0.
    """
    return np.exp(np.interp(np.log(frequency.clip(1e-9)), *_tabulate_log_spectrum(n))) * (frequency > 0)
