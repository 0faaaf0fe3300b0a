"""Gaussian-process models of a trajectory, as the sum of smooth true motion and stationary turbulence.

A trajectory lists one coordinate of a point, newest frame first. Each model is precomputed as two matrices, from one
Cholesky factor (Rasmussen and Williams, 2006, algorithm 2.1). The leading submatrices of these matrices model a shorter
trajectory, so one table serves every length.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import TRAJECTORY_LENGTH

TEMPERED_STATIC_LOG_ODDS = 7  # added to the prior as the likelihood exponent falls to 0


class MotionVariances(NamedTuple):
    """The parameters of a motion model, in units in which the turbulence's first difference has a variance of 1.5.

    Args:
        velocity: Variance of a constant velocity.
        acceleration: Variance of each frame's random change of velocity.
        shake: Variance of each frame's random change of position.
    """

    velocity: float
    acceleration: float
    shake: float


MOTION_MODEL_VARIANCES = (
    MotionVariances(0, 0, 0),  # static
    MotionVariances(1e-2, 0, 0),
    MotionVariances(1, 1e-5, 0),
    MotionVariances(1, 3e-4, 0),
    MotionVariances(3, 4e-3, 0),
    MotionVariances(10, 5e-2, 0),
    MotionVariances(30, 1, 0.3),
    MotionVariances(300, 30, 10),
    MotionVariances(1e4, 3e3, 1e3),  # erratic
)
STRUCTURE_FUNCTION_LAGS = (1, 2, 4, 8, 16)  # frames; the acceleration at these lags identifies the turbulence process
WHITE_NOISE_FRACTIONS = (0.003, 0.03, 0.15)  # of the variance; white noise models the optical flow's error
ATMOSPHERE_CORRELATION_TIMES = (0.45, 0.8, 1.4, 2.5, 5, 10, 20, 40)  # frames; Matérn order 1/2
WATER_CORRELATION_TIMES = (1, 1.6, 2.5, 4, 7, 12)  # frames; Matérn order 5/2, which is smoother


class ProcessTable(NamedTuple):
    """Precomputed Gaussian-process matrices for each combination of a turbulence process and a motion model.

    In the shapes, ``N`` is ``TRAJECTORY_LENGTH``. An innovation is the normalized error of predicting one position from
    those before it in the trajectory.

    Args:
        log_structure_function: Log variance of the turbulence's acceleration at ``STRUCTURE_FUNCTION_LAGS``,
            ``(process_count, lag_count)``.
        whitening_matrices: Map a trajectory to its independent innovations, ``(process_count, model_count, N - 1, N)``.
        log_determinants: Log determinant of the covariance of the first 1 to ``N - 1`` differences,
            ``(process_count, model_count, N - 1)``.
        turbulence_matrices: Map the innovations to the posterior mean of the turbulence,
            ``(process_count, model_count, N, N - 1)``.
    """

    log_structure_function: Tensor
    whitening_matrices: Tensor
    log_determinants: Tensor
    turbulence_matrices: Tensor

    @property
    def log_structure_ratio(self) -> Tensor:
        """Each process's log ratio of acceleration variance at the longest lag to that at lag 1, ``(process_count,)``.

        The ratio is 0 for white noise, and grows with the correlation time.
        """
        return self.log_structure_function[:, -1] - self.log_structure_function[:, 0]


def _build_turbulence_covariances(lags: Tensor) -> Tensor:
    """Return the covariance of each turbulence process, a Matérn kernel plus white noise, ``(process_count, N, N)``.

    ``lags`` ``(N, N)`` holds the time differences between ``N`` frames. Each covariance is scaled so that the first
    difference of the process has a variance of 1.5.
    """
    atmosphere_kernels = [torch.exp(-lags / time) for time in ATMOSPHERE_CORRELATION_TIMES]
    scaled_lags = (lags * 5**0.5 / time for time in WATER_CORRELATION_TIMES)
    water_kernels = [(1 + r + r * r / 3) * torch.exp(-r) for r in scaled_lags]
    combinations = product(atmosphere_kernels + water_kernels, WHITE_NOISE_FRACTIONS)
    covariances = torch.stack([(1 - fraction) * kernel + fraction * (lags == 0) for kernel, fraction in combinations])
    return covariances * 0.75 / (1 - covariances[:, :1, 1:2])


def _build_motion_covariances(time: Tensor) -> Tensor:
    """Return the covariance of each of ``MOTION_MODEL_VARIANCES``, ``(model_count, frame_count, frame_count)``.

    ``time`` ``(frame_count,)`` holds the consecutive frame indices of a trajectory.
    """
    integrator = time.new_ones(len(time), len(time)).tril()
    double_integrator = integrator @ integrator
    kernels = [torch.outer(time, time), double_integrator @ double_integrator.T, integrator @ integrator.T]
    return torch.tensordot(time.new_tensor(MOTION_MODEL_VARIANCES), torch.stack(kernels), 1)


@cache
def get_process_table(device: torch.device) -> ProcessTable:
    """Return the cached ``ProcessTable`` on ``device``, in float32. It is computed in float64 on the CPU."""
    time = torch.arange(TRAJECTORY_LENGTH, dtype=torch.float64)
    turbulence_covariances = _build_turbulence_covariances((time[:, None] - time).abs())
    covariances = turbulence_covariances[:, None] + _build_motion_covariances(time)
    # Modeling first differences is equivalent to a uniform prior on the absolute position.
    difference_operator = torch.eye(TRAJECTORY_LENGTH, dtype=torch.float64).diff(dim=0)
    cholesky_factors = torch.linalg.cholesky(difference_operator @ covariances @ difference_operator.T)
    whitening_matrices = torch.linalg.solve_triangular(cholesky_factors, difference_operator, upper=False)
    variance, covariance_at_lag, covariance_at_double_lag = (
        turbulence_covariances[:, 0, [multiple * lag for lag in STRUCTURE_FUNCTION_LAGS]] for multiple in (0, 1, 2)
    )
    table = ProcessTable(
        log_structure_function=torch.log(6 * variance - 8 * covariance_at_lag + 2 * covariance_at_double_lag),
        whitening_matrices=whitening_matrices,
        log_determinants=2 * cholesky_factors.diagonal(0, 2, 3).log().cumsum(2),
        turbulence_matrices=turbulence_covariances[:, None] @ whitening_matrices.mT,
    )
    # Tiny values are flushed to zero, because denormal numbers would slow every product with these matrices.
    return ProcessTable._make(values.where(values.abs() > 1e-12, 0).float().contiguous().to(device) for values in table)


class MotionModels(NamedTuple):
    """All motion models for trajectories of ``frame_count`` frames, under each sample's turbulence process.

    Args:
        whitening_matrices: Map a trajectory to its independent innovations,
            ``(B, model_count, frame_count - 1, frame_count)``.
        log_determinants: Log determinant of the covariance of a trajectory's first differences, ``(B, model_count)``.
        smoothing_matrices: Map a trajectory to the posterior mean of its true motion,
            ``(B, model_count, frame_count, frame_count)``.
        likelihood_exponent: Inverse temperature of the likelihood, ``(B,)``. It is below 1 for slow turbulence, which
            gives few independent observations of the motion.
    """

    whitening_matrices: Tensor
    log_determinants: Tensor
    smoothing_matrices: Tensor
    likelihood_exponent: Tensor

    @classmethod
    def from_process_index(
        cls, process_index: Tensor, length: int, likelihood_exponent: Tensor | None = None
    ) -> MotionModels:
        """Return the motion models for trajectories of ``length`` frames.

        Args:
            process_index: Each sample's row of the process table, ``(B,)``.
            likelihood_exponent: Inverse temperature of the likelihood, ``(B,)``. It is 1 by default.
        """
        table = get_process_table(process_index.device)
        whitening_matrices = table.whitening_matrices[process_index][:, :, : length - 1, :length]
        turbulence_filters = table.turbulence_matrices[process_index][:, :, :length, : length - 1] @ whitening_matrices
        smoothing_matrices = torch.eye(length, device=process_index.device) - turbulence_filters
        if likelihood_exponent is None:
            likelihood_exponent = torch.ones_like(process_index, dtype=smoothing_matrices.dtype)
        log_determinants = table.log_determinants[process_index][:, :, length - 2]
        return cls(whitening_matrices, log_determinants, smoothing_matrices, likelihood_exponent)

    def compute_mean_squared_innovation(self, trajectories: Tensor) -> Tensor:
        """Return the mean squared prediction error (innovation) of ``trajectories`` under each motion model.

        ``trajectories`` is ``(B, ..., frame_count)`` in pixels, and the result is ``(B, ..., model_count)`` in squared
        pixels.
        """
        model_count, innovation_count = self.whitening_matrices.shape[1:3]
        innovations = trajectories.flatten(1, -2) @ self.whitening_matrices.flatten(1, 2).mT
        norms = torch.linalg.vector_norm(innovations.unflatten(2, (model_count, innovation_count)), dim=3)
        return (norms.square() / innovation_count + 1e-6).view(*trajectories.shape[:-1], -1)

    def compute_log_likelihood(self, squared_innovation: Tensor, variance: Tensor) -> Tensor:
        """Return each model's tempered log-likelihood, up to a constant, with its covariance scaled by ``variance``.

        Tempering multiplies the log-likelihood by ``likelihood_exponent``. ``squared_innovation`` is the mean squared
        innovation, ``(B, C, model_count, ...)``, and the result has the same shape. ``C`` indexes coordinate axes or
        affine modes. ``variance`` broadcasts to that shape. Both arguments are in squared pixels.
        """
        innovation_count, ndim = self.whitening_matrices.shape[2], squared_innovation.ndim
        log_determinants = self.log_determinants.view(len(squared_innovation), 1, -1, *[1] * (ndim - 3))
        exponent = self.likelihood_exponent.view(-1, *[1] * (ndim - 1))
        deviance = innovation_count * (variance.log() + squared_innovation / variance) + log_determinants
        return -0.5 * exponent * deviance

    def estimate_max_likelihood_variance(self, squared_innovation: Tensor) -> Tensor:
        """Return the maximum-likelihood turbulence variance, ``(B, C, 1, ...)`` in squared pixels.

        The variance is the entry of ``squared_innovation`` ``(B, C, model_count, ...)`` for the most likely motion
        model.
        """
        log_likelihood = self.compute_log_likelihood(squared_innovation, squared_innovation)
        return squared_innovation.gather(2, log_likelihood.max(2, keepdim=True).indices)


def compute_log_prior(static_log_odds: float, models: MotionModels) -> Tensor:
    """Return the unnormalized log prior of each motion model, ``(B, model_count)``.

    The static model gets ``static_log_odds + TEMPERED_STATIC_LOG_ODDS * (1 - models.likelihood_exponent)``, and the
    other models get 0.
    """
    is_static_model = torch.arange(len(MOTION_MODEL_VARIANCES), device=models.whitening_matrices.device) == 0
    return is_static_model * (static_log_odds + TEMPERED_STATIC_LOG_ODDS * (1 - models.likelihood_exponent[:, None]))
