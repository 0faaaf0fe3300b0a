"""Estimation of the camera's motion, its separation from global tilt, and stabilization.

A camera path holds the coefficients of ``flow_fields.get_affine_basis`` for each axis and frame,
``(B, 2, frame_count, 3)``.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from realatm.cuda_graphs import cache_constant_tensor
from realatm.fusion.motion.gaussian_process import MotionModels, compute_log_prior
from realatm.fusion.motion.trajectories import (
    Trajectories,
    compute_mean_squared_acceleration,
    compute_static_update_gain,
)
from realatm.registration.constants import CELL_SIZE, STRUCTURE_SIGMA
from realatm.registration.flow_fields import compute_local_mean, evaluate_affine, fit_affine
from realatm.registration.robust_statistics import compute_cauchy_weight, compute_weighted_quantile

StabilizationMode = Literal["off", "smooth", "lock"]

BACKGROUND_CAUCHY_SCALE = 4  # squared acceleration, relative to that of the smoothest trajectories
BACKGROUND_WEIGHT_EXPONENT = 3  # applied to the Cauchy weight of a trajectory's acceleration
INLIER_CAUCHY_SCALE = 8  # squared drift residual, relative to its 0.4 quantile
STATIC_CAMERA_LOG_ODDS = (3, 3, 3, 3, 5, 5)  # prior for each of AFFINE_MODES
MAX_GLOBAL_TILT_VARIANCE_RATIO = 14  # relative to the variance of local tilt
MAX_LINEAR_MODE_VARIANCE_RATIO = 1.6  # relative to the variance of the shear modes
LOWPASS_MODEL_INDEX = 5  # the motion model of `smooth`; it halves a shake with a period of about 13 frames
MAX_STABILIZATION_SHIFT_FRACTION = {"smooth": 0.1, "lock": 0.25}  # of the smaller frame dimension

# An orthonormal basis of affine motion. Each mode has its own posterior, since a camera can roll without shearing.
_SQRT_HALF = math.sqrt(0.5)
AFFINE_MODES = (
    (1, 0, 0, 0, 0, 0),  # horizontal translation
    (0, 0, 0, 1, 0, 0),  # vertical translation
    (0, 0, -_SQRT_HALF, 0, _SQRT_HALF, 0),  # roll
    (0, _SQRT_HALF, 0, 0, 0, _SQRT_HALF),  # zoom
    (0, 0, _SQRT_HALF, 0, _SQRT_HALF, 0),  # shear
    (0, _SQRT_HALF, 0, 0, 0, -_SQRT_HALF),  # stretch, which is a shear at 45°
)
TRANSLATION_MODES, LINEAR_MODES, SHEAR_MODES = slice(0, 2), slice(2, 6), slice(4, 6)


@cache_constant_tensor
def _get_mode_matrix(device: torch.device) -> Tensor:
    """Return ``AFFINE_MODES`` as a ``(6, 6)`` matrix with one mode per row."""
    return torch.tensor(AFFINE_MODES, device=device)


def _downweight_accelerating_cells(position_series: Tensor, weights: Tensor) -> Tensor:
    """Return ``weights`` ``(B, 1, h, w)``, reduced for cells that accelerate more than the smoothest cells.

    ``position_series`` ``(B, h, w, 2, frame_count)`` holds each cell's x and y in pixels. The reference acceleration is
    the 0.2 quantile over cells, so a moving subject is down-weighted even if it covers most of the frame.
    """
    lag = min(4, (position_series.shape[4] - 1) // 2)
    squared_acceleration = compute_local_mean(
        compute_mean_squared_acceleration(position_series[..., : 8 * lag], lag), weights + 1e-3, STRUCTURE_SIGMA
    )
    squared_scale = BACKGROUND_CAUCHY_SCALE * compute_weighted_quantile(squared_acceleration, weights, 0.2) + 1e-4
    return weights * compute_cauchy_weight(squared_acceleration, squared_scale) ** BACKGROUND_WEIGHT_EXPONENT


def estimate_background_weights(position_series: Tensor, weights: Tensor) -> Tensor:
    """Return ``weights`` ``(B, 1, h, w)``, reduced for the trajectories that do not follow the dominant affine motion.

    The affine motion is fitted by iteratively reweighted least squares to the trajectories ``position_series``
    ``(B, h, w, 2, frame_count)``, which hold x and y in pixels.
    """
    length = position_series.shape[4]
    weights = _downweight_accelerating_cells(position_series, weights)
    # The difference between a trajectory's halves is proportional to its velocity, which distinguishes an object.
    drift = position_series[..., : length // 2].mean(4) - position_series[..., length // 2 :].mean(4)
    drift = drift.permute(0, 3, 1, 2).contiguous()
    fitted_drift = compute_weighted_quantile(drift, weights, 0.5)
    for _ in range(2):
        squared_residual = (drift - fitted_drift).square().sum(1, keepdim=True)
        squared_scale = INLIER_CAUCHY_SCALE * compute_weighted_quantile(squared_residual, weights, 0.4) + 1e-3
        inlier_weights = weights * compute_cauchy_weight(squared_residual, squared_scale) ** 2
        fitted_drift = evaluate_affine(fit_affine(drift, inlier_weights), drift)
    return inlier_weights


def compute_camera_speed(camera_path: Tensor) -> Tensor:
    """Return the mean translation speed of ``camera_path``, as ``(B, 1, 1, 1)`` in pixels per frame.

    ``camera_path`` ``(B, 2, frame_count, 3)`` holds 3 affine coefficients for x and y in each frame. The speed is
    measured at a lag of up to 8 frames, so that global tilt contributes little.
    """
    lag = min(8, camera_path.shape[2] - 1)
    return (camera_path[:, :, lag:, 0] - camera_path[:, :, :-lag, 0]).norm(dim=1).mean(1).view(-1, 1, 1, 1) / lag


def _infer_mode_posterior(models: MotionModels, mode_series: Tensor, local_variance: Tensor) -> Tensor:
    """Return the probability of each of the motion ``models`` for each affine mode, ``(B, 6, model_count)``.

    ``mode_series`` ``(B, 6, frame_count)`` holds the amplitude of each of ``AFFINE_MODES`` in each frame, in pixels.
    The tilt variance of the two translation modes is capped at ``MAX_GLOBAL_TILT_VARIANCE_RATIO`` times
    ``local_variance``, the variance of local tilt, ``(B, 1, 1, 1)`` in squared pixels.
    """
    squared_innovation = models.compute_mean_squared_innovation(mode_series)
    # A camera causes almost no shear, so the shear modes measure the turbulence in all the linear modes.
    shear_variance = models.estimate_max_likelihood_variance(squared_innovation)[:, SHEAR_MODES].mean(1, keepdim=True)
    translation_variance = torch.minimum(
        squared_innovation[:, TRANSLATION_MODES], MAX_GLOBAL_TILT_VARIANCE_RATIO * local_variance[:, 0]
    )
    linear_variance = squared_innovation[:, LINEAR_MODES].clamp(
        shear_variance / MAX_LINEAR_MODE_VARIANCE_RATIO, shear_variance * MAX_LINEAR_MODE_VARIANCE_RATIO
    )
    variance = torch.cat([translation_variance, linear_variance], 1)
    log_prior = torch.stack([compute_log_prior(log_odds, models) for log_odds in STATIC_CAMERA_LOG_ODDS], 1)
    return (models.compute_log_likelihood(squared_innovation, variance) + log_prior).softmax(2)


def stabilize_camera_path(
    observed_path: Tensor,
    trajectories: Trajectories,
    models: MotionModels,
    local_variance: Tensor,
    stabilization: StabilizationMode,
) -> tuple[Tensor, Tensor]:
    """Return the output's camera path, shaped like ``observed_path``, and the probability of a static camera.

    Args:
        observed_path: The camera's motion plus global tilt, ``(B, 2, frame_count, 3)`` in pixels.
        trajectories: Supply the grid size, the trajectory length and the camera's static frame count.
        models: The motion models under the turbulence process of global tilt.
        local_variance: Variance of local tilt, ``(B, 1, 1, 1)`` in squared pixels, which bounds that of global tilt.
        stabilization: ``off`` removes only global tilt, ``smooth`` also camera shake, and ``lock`` all camera motion.

    Returns:
        The stabilized path, in pixels, and the probability, ``(B, 1, 1, 1)``.
    """
    mode_matrix = _get_mode_matrix(observed_path.device)
    mode_series = mode_matrix @ observed_path.mT.flatten(1, 2)
    model_weights = _infer_mode_posterior(models, mode_series, local_variance)
    if stabilization == "lock":
        model_weights = torch.zeros_like(model_weights)
        model_weights[..., 0] = 1
    static_probability = model_weights[:, TRANSLATION_MODES, :1, None].amin(1, keepdim=True)
    # The template translates by integer pixels, so it cannot store a running mean of the translation. `lock` applies
    # the gain to translation regardless, since its view must not move.
    averaged_modes = slice(None) if stabilization == "lock" else LINEAR_MODES
    model_weights[:, averaged_modes, 0] *= compute_static_update_gain(trajectories.camera_static_frame_count)[:, 0, 0]
    filters = torch.einsum("bkm,bmts->bkts", model_weights, models.smoothing_matrices)
    if stabilization == "smooth":
        # One fixed low-pass filter replaces the filters of all the models that include shake.
        shake_models = slice(LOWPASS_MODEL_INDEX + 1, None)
        fastest_process_index = torch.zeros(1, dtype=torch.long, device=observed_path.device)
        lowpass_models = MotionModels.from_process_index(fastest_process_index, trajectories.length)
        lowpass_filter = lowpass_models.smoothing_matrices[:, LOWPASS_MODEL_INDEX, None]
        filters[:, TRANSLATION_MODES] += torch.einsum(
            "bkm,bmts->bkts",
            model_weights[:, TRANSLATION_MODES, shake_models],
            lowpass_filter - models.smoothing_matrices[:, shake_models],
        )
    stabilized_path = (mode_matrix.T @ (filters @ mode_series[..., None])[..., 0]).unflatten(1, (2, 3)).mT
    if stabilization != "off":
        max_shift = MAX_STABILIZATION_SHIFT_FRACTION[stabilization] * CELL_SIZE * min(trajectories.confidence.shape[2:])
        stabilized_path = stabilized_path.clamp(observed_path - max_shift, observed_path + max_shift)
    return stabilized_path, static_probability
