"""Estimation of the strength and correlation time of turbulence from a shot's trajectories.

The estimates rely on non-rigid displacement, which a moving camera or a rigid object does not cause. A *series* holds
each cell's x and y in pixels, newest frame first. *Acceleration* is its second difference at a given lag, and the
*acceleration floor* is a low quantile of the RMS acceleration over cells. A *structure ratio* is the mean squared
acceleration at one lag divided by that at lag 1.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import DIFFERENTIAL_TILT_QUANTILE, STATIC_LOG_ODDS
from realatm.fusion.motion.differential_tilt import estimate_differential_tilt
from realatm.fusion.motion.gaussian_process import (
    STRUCTURE_FUNCTION_LAGS,
    MotionModels,
    compute_log_prior,
    get_process_table,
)
from realatm.fusion.motion.trajectories import (
    compute_mean_squared_acceleration,
    convert_positions_to_series,
    convert_series_to_positions,
    get_max_lag,
)
from realatm.registration.robust_statistics import (
    apply_linear_ramp,
    compute_weighted_mean,
    compute_weighted_quantile,
    subsample_grid,
)

STRUCTURE_RATIO_QUANTILE = 0.25  # over cells, for differential displacement
STATIC_STRUCTURE_RATIO_QUANTILE = 0.35  # over cells, for the trajectories of a static scene
MAX_TILT_VARIANCE_RATIO = 2.0  # relative to the variance of differential displacement
CORRELATION_TIME_PENALTY = 0.03  # favors the faster of two turbulence processes that fit equally well
FAST_TURBULENCE_PROCESS_COUNT = 6  # leading turbulence processes, which are the only ones allowed in a moving scene
MIN_STATIC_CELL_FRACTION = 0.8  # of the cells, above which the scene is classified as static
MAX_STATIC_CAMERA_SPEED = 3  # pixels per frame
MIN_WATER_STRUCTURE_RATIO = 2.4  # lag 2 relative to lag 1; atmospheric turbulence stays below 2
MIN_WATER_ACCELERATION = 0.45  # pixels; acceleration floor of the differential displacement
MAX_WATER_CAMERA_SPEED_RATIO = 3  # of camera speed to the acceleration floor of the differential displacement
LIKELIHOOD_EXPONENT_DECAY = 0.8  # per unit of log structure-function ratio above 1
ACCELERATION_FLOOR_QUANTILE = 0.08  # over cells; gives the turbulence strength
FLOW_ERROR_PER_SPEED = 0.03  # pixels of error per pixel per frame of camera speed
HIGH_MOTION_QUANTILE = 0.75  # over cells; the acceleration at this quantile measures scene motion
MAX_TURBULENCE_ACCELERATION_RATIO = 3.8  # of HIGH_MOTION_QUANTILE to the floor; any excess is scene motion
FLOW_ERROR_PER_MOTION = 0.06  # pixels of flow error per pixel of scene motion
MAX_FLOW_ERROR = 0.45  # pixels
LOG_LIKELIHOOD_WEIGHT = 0.7  # of a cell's log-likelihood, relative to the log prior
CELL_VARIANCE_RATIO_RANGE = (0.65, 1.6)  # of a cell's turbulence variance to the median
PERSISTENCE_LOG_RATIO_RANGE = (1.5, 3)  # log structure-function ratios over which tilt becomes predictable
SAMPLED_CELL_COUNT = 200  # approximate size of the subsampled grid that the estimates use
RECENT_FRAME_COUNT = 16  # newest frames from which jitter and short-lag strength are estimated


class TurbulenceEstimate(NamedTuple):
    """Turbulence statistics for each sample. Shapes are ``(B, 1, 1, 1)`` unless stated.

    Args:
        process_index: Row of the best-fitting process in ``gaussian_process.ProcessTable``, ``(B,)``.
        likelihood_exponent: Inverse temperature of the motion models' likelihood, ``(B,)``.
        strength: A low quantile of the cells' RMS acceleration, minus the expected optical-flow error, in pixels. The
            value is about 0 without turbulence.
        max_tilt_variance: Upper bound on the tilt variance, derived from differential displacement, in squared pixels.
        jitter: RMS local acceleration at lag 1, in pixels.
        differential_tilt: RMS acceleration of the differential displacement, in pixels. The generator infers the amount
            of blur from this value.
    """

    process_index: Tensor
    likelihood_exponent: Tensor
    strength: Tensor
    max_tilt_variance: Tensor
    jitter: Tensor
    differential_tilt: Tensor

    @property
    def persistence(self) -> Tensor:
        """Fraction ``(B, 1, 1, 1)`` of the current tilt that is predicted for the next frame; 0 for fast turbulence."""
        log_structure_ratio = get_process_table(self.process_index.device).log_structure_ratio[self.process_index]
        return apply_linear_ramp(log_structure_ratio, *PERSISTENCE_LOG_RATIO_RANGE).view(-1, 1, 1, 1)


def compute_innovation_maps(models: MotionModels, position_series: Tensor) -> Tensor:
    """Return each cell's mean squared prediction error (innovation) under each of the motion ``models``.

    ``position_series`` ``(B, h, w, 2, frame_count)`` holds each cell's x and y in pixels. The result is
    ``(B, 2, model_count, h, w)`` in squared pixels, for x and y separately.
    """
    axis_maps = [models.compute_mean_squared_innovation(axis).permute(0, 3, 1, 2) for axis in position_series.unbind(3)]
    return torch.stack(axis_maps, 1).contiguous()


def compute_cell_log_likelihoods(
    models: MotionModels, innovation_maps: Tensor, weights: Tensor, max_variance: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each cell's log-likelihood under each of the motion ``models``, and the median turbulence variance.

    The log-likelihoods are scaled by ``LOG_LIKELIHOOD_WEIGHT``, and have the shape of ``innovation_maps``
    ``(B, 2, model_count, h, w)``, the result of :func:`compute_innovation_maps`. The median is over cells with
    ``weights`` ``(B, 1, h, w)``, and is capped at ``max_variance``; both variances are ``(B, 1, 1, 1)`` in squared
    pixels. Each cell's variance is fitted within ``CELL_VARIANCE_RATIO_RANGE`` times the median.
    """
    ml_variance = models.estimate_max_likelihood_variance(innovation_maps.mean(1, keepdim=True))[:, 0]
    median_variance = torch.minimum(compute_weighted_quantile(ml_variance, weights, 0.5), max_variance)
    min_ratio, max_ratio = CELL_VARIANCE_RATIO_RANGE
    variance = innovation_maps.clamp(min_ratio * median_variance[:, None], max_ratio * median_variance[:, None])
    return LOG_LIKELIHOOD_WEIGHT * models.compute_log_likelihood(innovation_maps, variance), median_variance


def _find_best_process_index(structure_ratios: Tensor, process_count: int | None = None) -> Tensor:
    """Return the ``ProcessTable`` row, ``(B,)``, of the turbulence process that best fits ``structure_ratios``.

    ``structure_ratios`` ``(B, lag_count, 1, 1)``, from :func:`_compute_structure_ratios`, is compared with each
    process's structure function, up to a scale factor. Only the first ``process_count`` processes are candidates, or
    all of them by default.
    """
    table = get_process_table(structure_ratios.device)
    candidates = table.log_structure_function[:process_count, : structure_ratios.shape[1]]
    residuals = structure_ratios.log().flatten(1)[:, None] - candidates
    squared_error = (residuals - residuals.mean(2, keepdim=True)).square().sum(2)
    return (squared_error + CORRELATION_TIME_PENALTY * table.log_structure_ratio[:process_count]).argmin(1)


def _estimate_acceleration_floor(position_series: Tensor, weights: Tensor, lag: int) -> Tensor:
    """Return a low weighted quantile, over cells, of the RMS acceleration at ``lag`` frames, in pixels.

    ``position_series`` ``(B, h, w, 2, frame_count)`` holds each cell's x and y in pixels. ``weights`` is
    ``(B, 1, h, w)``, and the result is ``(B, 1, 1, 1)``.
    """
    # Short trajectories give noisy estimates, which would bias a low quantile toward zero.
    quantile = max(ACCELERATION_FLOOR_QUANTILE, 1 / (position_series.shape[4] - 1))
    return compute_weighted_quantile(compute_mean_squared_acceleration(position_series, lag), weights, quantile).sqrt()


def _estimate_scene_motion(local_series: Tensor, weights: Tensor) -> Tensor:
    """Return the RMS acceleration that is attributed to scene motion, ``(B, 1, 1, 1)`` in pixels and at least 0.

    The value is the ``HIGH_MOTION_QUANTILE`` of the cells' RMS acceleration, minus
    ``MAX_TURBULENCE_ACCELERATION_RATIO`` times the result of :func:`_estimate_acceleration_floor`. ``local_series``
    ``(B, h, w, 2, frame_count)`` holds the trajectories with the camera's motion subtracted, and ``weights``
    ``(B, 1, h, w)`` weights the cells.
    """
    lag = get_max_lag(local_series)
    squared_acceleration = compute_mean_squared_acceleration(local_series, lag)
    high_acceleration = compute_weighted_quantile(squared_acceleration, weights, HIGH_MOTION_QUANTILE).sqrt()
    acceleration_floor = _estimate_acceleration_floor(local_series, weights, lag)
    return (high_acceleration - MAX_TURBULENCE_ACCELERATION_RATIO * acceleration_floor).clamp(min=0)


def _estimate_turbulence_strength(
    local_series: Tensor, weights: Tensor, camera_speed: Tensor, scene_motion: Tensor, is_static: Tensor
) -> Tensor:
    """Return the turbulence strength, ``(B, 1, 1, 1)`` in pixels.

    The strength is a low quantile of the cells' RMS acceleration, minus the expected error of the optical flow.

    Args:
        local_series: Trajectories with the camera's motion subtracted, ``(B, h, w, 2, frame_count)``.
        weights: Weight of each cell, ``(B, 1, h, w)``.
        camera_speed: ``(B, 1, 1, 1)`` in pixels per frame. Each unit adds ``FLOW_ERROR_PER_SPEED`` to the expected
            error.
        scene_motion: ``(B, 1, 1, 1)`` in pixels. Each unit adds ``FLOW_ERROR_PER_MOTION`` to the expected error.
        is_static: Whether the scene is static, ``(B, 1, 1, 1)``, which permits a measurement at a long lag.
    """
    flow_error = (FLOW_ERROR_PER_SPEED * camera_speed + FLOW_ERROR_PER_MOTION * scene_motion).clamp(max=MAX_FLOW_ERROR)
    short_lag_floor = torch.minimum(
        _estimate_acceleration_floor(local_series, weights, 1),
        _estimate_acceleration_floor(local_series[..., :RECENT_FRAME_COUNT], weights, 1),
    )
    # Slow distortion has almost no acceleration at lag 1, so a static scene is also measured at a long lag.
    lag = get_max_lag(local_series)
    long_lag_floor = _estimate_acceleration_floor(local_series, weights, lag)
    long_lag_strength = long_lag_floor / math.sqrt(lag) - flow_error * math.sqrt(lag)
    return torch.maximum(short_lag_floor - flow_error, long_lag_strength * (is_static & (scene_motion == 0)))


def _compute_structure_ratios(position_series: Tensor, weights: Tensor, quantile: float) -> Tensor:
    """Return a ``quantile``, over cells, of the mean squared acceleration at each lag relative to that at lag 1.

    The result is ``(B, lag_count, 1, 1)``, for the ``STRUCTURE_FUNCTION_LAGS`` up to a third of ``frame_count``.
    ``position_series`` ``(B, h, w, 2, frame_count)`` holds each cell's x and y in pixels, and ``weights``
    ``(B, 1, h, w)`` weights the cells.
    """
    lags = [lag for lag in STRUCTURE_FUNCTION_LAGS if lag == 1 or 3 * lag <= position_series.shape[4]]
    structure_function = torch.cat([compute_mean_squared_acceleration(position_series, lag) for lag in lags], 1) + 1e-6
    return compute_weighted_quantile(structure_function / structure_function[:, :1], weights, quantile)


def _is_scene_mostly_static(
    local_series: Tensor, weights: Tensor, process_index: Tensor, max_variance: Tensor
) -> Tensor:
    """Return whether the scene is static or nearly so, as booleans ``(B, 1, 1, 1)``.

    A sample is true if the posterior probability of the two slowest motion models, averaged over cells, exceeds
    ``MIN_STATIC_CELL_FRACTION``.

    Args:
        local_series: Trajectories with the camera's motion subtracted, ``(B, h, w, 2, frame_count)``.
        weights: Weight of each cell, ``(B, 1, h, w)``.
        process_index: The assumed turbulence process, ``(B,)``.
        max_variance: Upper bound on the turbulence variance, ``(B, 1, 1, 1)`` in squared pixels.
    """
    models = MotionModels.from_process_index(process_index, local_series.shape[4])
    innovation_maps = compute_innovation_maps(models, local_series)
    log_likelihood, _ = compute_cell_log_likelihoods(models, innovation_maps, weights, max_variance)
    posterior = (log_likelihood.sum(1) + compute_log_prior(STATIC_LOG_ODDS, models)[..., None, None]).softmax(1)
    return compute_weighted_mean(posterior[:, :2].sum(1, keepdim=True), weights) > MIN_STATIC_CELL_FRACTION


def _has_water_distortion(
    differential_series: Tensor, weights: Tensor, structure_ratios: Tensor, camera_speed: Tensor
) -> Tensor:
    """Return whether the distortion is that of a water surface, as booleans ``(B, 1, 1, 1)``.

    Such distortion is smooth in time (``MIN_WATER_STRUCTURE_RATIO``), large in almost all cells
    (``MIN_WATER_ACCELERATION``), and seen by a nearly static camera (``MAX_WATER_CAMERA_SPEED_RATIO``).

    ``differential_series`` ``(B, h, w, 2, frame_count)`` is each cell's displacement relative to its neighbors, in
    pixels. ``structure_ratios`` ``(B, lag_count, 1, 1)`` is the result of :func:`_compute_structure_ratios` for
    ``differential_series`` and ``weights`` ``(B, 1, h, w)``. ``camera_speed`` ``(B, 1, 1, 1)`` is in pixels per frame.
    """
    is_smooth = structure_ratios[:, :2].amax(1, keepdim=True) > MIN_WATER_STRUCTURE_RATIO
    acceleration = _estimate_acceleration_floor(differential_series, weights, get_max_lag(differential_series))
    is_camera_slow = camera_speed < MAX_WATER_CAMERA_SPEED_RATIO * acceleration
    return is_smooth & (acceleration > MIN_WATER_ACCELERATION) & is_camera_slow


def estimate_turbulence(
    local_series: Tensor, differential_series: Tensor, weights: Tensor, camera_speed: Tensor
) -> TurbulenceEstimate:
    """Return the turbulence statistics of each sample, from a subsampled grid of its trajectories.

    Args:
        local_series: Trajectories with the camera's motion subtracted, ``(B, h, w, 2, frame_count)`` in pixels.
        differential_series: ``local_series`` minus its local spatial mean, of the same shape.
        weights: Weight of each cell, ``(B, 1, h, w)``.
        camera_speed: ``(B, 1, 1, 1)`` in pixels per frame.
    """
    local_series, differential_series = (
        convert_positions_to_series(
            subsample_grid(convert_series_to_positions(position_series), SAMPLED_CELL_COUNT)
        ).contiguous()
        for position_series in (local_series, differential_series)
    )
    weights = subsample_grid(weights, SAMPLED_CELL_COUNT)
    max_variance = MAX_TILT_VARIANCE_RATIO * compute_weighted_quantile(
        compute_mean_squared_acceleration(differential_series, 1) + 1e-6, weights, DIFFERENTIAL_TILT_QUANTILE
    )
    # Scene motion can only increase the ratios at long lags, so a low quantile isolates the turbulence.
    structure_ratios = _compute_structure_ratios(differential_series, weights, STRUCTURE_RATIO_QUANTILE)

    # Slow distortion is classified as turbulence only if most of the scene is static under that hypothesis.
    scene_motion = _estimate_scene_motion(local_series, weights)
    is_water = _has_water_distortion(differential_series, weights, structure_ratios, camera_speed) & (scene_motion == 0)
    is_static = _is_scene_mostly_static(local_series, weights, _find_best_process_index(structure_ratios), max_variance)
    is_static = (is_static & (camera_speed < MAX_STATIC_CAMERA_SPEED)) | is_water
    process_index = torch.where(
        is_static.flatten(),
        _find_best_process_index(_compute_structure_ratios(local_series, weights, STATIC_STRUCTURE_RATIO_QUANTILE)),
        _find_best_process_index(structure_ratios[:, :3], FAST_TURBULENCE_PROCESS_COUNT),
    )
    max_variance = torch.where(is_water, torch.inf, max_variance)
    log_structure_ratio = get_process_table(process_index.device).log_structure_ratio[process_index]
    likelihood_exponent = torch.exp(-LIKELIHOOD_EXPONENT_DECAY * (log_structure_ratio - 1).clamp(min=0))

    recent_acceleration = compute_mean_squared_acceleration(local_series[..., :RECENT_FRAME_COUNT], 1)
    return TurbulenceEstimate(
        process_index=process_index,
        likelihood_exponent=torch.where(is_water.flatten(), 0.0, likelihood_exponent),
        strength=_estimate_turbulence_strength(local_series, weights, camera_speed, scene_motion, is_static),
        max_tilt_variance=max_variance,
        jitter=torch.minimum(compute_weighted_quantile(recent_acceleration, weights, 0.5), 4 * max_variance).sqrt(),
        # A water surface causes large displacement but little blur, so it gets the short lag and a lower tilt.
        differential_tilt=estimate_differential_tilt(differential_series, weights, is_static & ~is_water),
    )
