"""Separation of true motion from turbulence in each cell's trajectory.

A trajectory is split into the camera's affine motion and a local residual. Each is smoothed under every motion model
of ``gaussian_process``, and the results are combined by Bayesian model averaging (Hoeting et al., 1999).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import STATIC_LOG_ODDS
from realatm.fusion.motion.differential_tilt import compute_differential_displacement
from realatm.fusion.motion.gaussian_process import MotionModels, compute_log_prior
from realatm.fusion.motion.stabilization import (
    StabilizationMode,
    compute_camera_speed,
    estimate_background_weights,
    stabilize_camera_path,
)
from realatm.fusion.motion.trajectories import (
    Trajectories,
    compute_static_update_gain,
    compute_tracking_weights,
    convert_positions_to_series,
)
from realatm.fusion.motion.turbulence import (
    TurbulenceEstimate,
    compute_cell_log_likelihoods,
    compute_innovation_maps,
    estimate_turbulence,
)
from realatm.imaging import average_pool, resize_image, warp_by_flow
from realatm.registration.constants import CELL_SIZE
from realatm.registration.flow_fields import compute_local_mean, evaluate_affine, fit_affine, get_affine_basis

EVIDENCE_POOLING_SIGMA = 2.4  # blocks of 8 pixels; averages the log innovation of neighboring trajectories
CROSS_AXIS_WEIGHT = 0.5  # of the other axis's log-likelihood; both weights sum to 2
DRIFT_MODEL_COUNT = 3  # leading motion models that describe at most a slow drift
MIN_GLOBAL_TILT_PROCESS_INDEX = 3  # the fastest turbulence process allowed for global tilt


class MotionPosterior(NamedTuple):
    """The posterior over motion models for each block of 2×2 cells, updated every ``MOTION_UPDATE_INTERVAL`` frames.

    Args:
        turbulence: The turbulence estimate that the posterior is conditioned on.
        model_probabilities: Probability of each motion model, for x and for y, ``(B, 2, model_count, h, w)``.
        background_weights: Weights for fitting the camera's motion, ``(B, 1, h, w)``.
        turbulence_variance: Median variance of the local turbulence, ``(B, 1, 1, 1)``, in squared pixels.
    """

    turbulence: TurbulenceEstimate
    model_probabilities: Tensor
    background_weights: Tensor
    turbulence_variance: Tensor

    @property
    def static_probability(self) -> Tensor:
        """Probability that a block has no motion but the camera's, ``(B, 1, h, w)``."""
        return self.model_probabilities[:, :, 0].amin(1, keepdim=True)

    @property
    def slow_motion_probability(self) -> Tensor:
        """Probability that a block is static or drifts slowly, ``(B, 1, h, w)``."""
        return self.model_probabilities[:, :, :DRIFT_MODEL_COUNT].sum(2).amin(1, keepdim=True)


class MotionEstimate(NamedTuple):
    """The local and camera motion inferred from a set of trajectories.

    Args:
        posterior: The posterior of the latest motion update.
        models: The motion models for the current trajectory length.
        observed_path: Affine coefficients of the camera's motion, including global tilt, ``(B, 2, frame_count, 3)``.
        stabilized_path: The camera path of the output, of the same shape.
        camera_static_probability: Probability that the camera is static, ``(B, 1, 1, 1)``.
    """

    posterior: MotionPosterior
    models: MotionModels
    observed_path: Tensor
    stabilized_path: Tensor
    camera_static_probability: Tensor

    def compensate_motion(self, forward_flow: Tensor, inverse_flow: Tensor) -> MotionEstimate:
        """Return the estimate relative to a template that has moved by ``forward_flow``.

        ``forward_flow`` and its inverse, ``inverse_flow``, are ``(B, 2, h, w)`` on the cell grid, in pixels.
        """
        block_flow = average_pool(inverse_flow, 2) / (2 * CELL_SIZE)
        probabilities, background_weights = self.posterior.model_probabilities, self.posterior.background_weights
        posterior = self.posterior._replace(
            model_probabilities=warp_by_flow(probabilities.flatten(1, 2), block_flow).view(probabilities.shape),
            background_weights=warp_by_flow(background_weights, block_flow),
        )
        # Like the trajectories, the camera paths are relative to the template's current position.
        camera_step = fit_affine(average_pool(forward_flow, 2), background_weights)[:, :, None]
        return self._replace(
            posterior=posterior,
            observed_path=self.observed_path - camera_step,
            stabilized_path=self.stabilized_path - camera_step,
        )


def _infer_motion_posterior(trajectories: Trajectories) -> tuple[MotionPosterior, Tensor]:
    """Return the posterior over motion models, and the observed camera path, both inferred from ``trajectories``.

    The path ``(B, 2, frame_count, 3)`` holds 3 affine coefficients for x and y in each frame, in pixels.
    """
    confidence = average_pool(trajectories.confidence, 2)
    weights = compute_tracking_weights(confidence)
    positions = average_pool(trajectories.positions, 2)
    background_weights = estimate_background_weights(convert_positions_to_series(positions), weights)
    camera_path = fit_affine(positions, background_weights)
    positions -= evaluate_affine(camera_path, positions)
    camera_path = camera_path.unflatten(1, (2, -1))
    local_series = convert_positions_to_series(positions)
    differential_series = convert_positions_to_series(compute_differential_displacement(positions, weights))
    turbulence = estimate_turbulence(local_series, differential_series, weights, compute_camera_speed(camera_path))

    models = MotionModels.from_process_index(
        turbulence.process_index, trajectories.length, turbulence.likelihood_exponent
    )
    log_innovation = compute_innovation_maps(models, local_series).log_()
    # A geometric mean prevents one outlier trajectory from classifying its neighbors as moving.
    pooled_innovation = compute_local_mean(log_innovation.flatten(1, 2), confidence + 1e-3, EVIDENCE_POOLING_SIGMA)
    log_likelihood, turbulence_variance = compute_cell_log_likelihoods(
        models, pooled_innovation.exp_().view(log_innovation.shape), weights, turbulence.max_tilt_variance
    )
    # Motion along one axis is evidence of motion along the other.
    log_likelihood = 2 * log_likelihood.lerp(log_likelihood.flip(1), CROSS_AXIS_WEIGHT / 2)
    probabilities = (log_likelihood + compute_log_prior(STATIC_LOG_ODDS, models)[:, None, :, None, None]).softmax(2)
    return MotionPosterior(turbulence, probabilities, background_weights, turbulence_variance), camera_path


def separate_motion(
    trajectories: Trajectories, stabilization: StabilizationMode, previous_estimate: MotionEstimate | None
) -> MotionEstimate:
    """Return the local and camera motion in ``trajectories``, which must have at least three frames.

    With ``previous_estimate=None``, as at a motion update, the posterior is inferred again. Otherwise the posterior of
    ``previous_estimate`` is reused, and its camera path is extended by the newest frame. ``stabilization`` is as in
    :func:`stabilize_camera_path`.
    """
    if previous_estimate is None:
        posterior, observed_path = _infer_motion_posterior(trajectories)
    else:
        posterior = previous_estimate.posterior
        latest_affine = fit_affine(average_pool(trajectories.latest_positions, 2), posterior.background_weights)
        observed_path = torch.cat([latest_affine[:, :, None], previous_estimate.observed_path], 2)
        observed_path = observed_path[:, :, : trajectories.length]
    process_index, likelihood_exponent = posterior.turbulence.process_index, posterior.turbulence.likelihood_exponent
    models = MotionModels.from_process_index(process_index, trajectories.length, likelihood_exponent)
    # Global tilt comes from the largest eddies, which have the longest correlation time.
    camera_models = MotionModels.from_process_index(
        process_index.clamp(min=MIN_GLOBAL_TILT_PROCESS_INDEX), trajectories.length, likelihood_exponent
    )
    stabilized_path, camera_static_probability = stabilize_camera_path(
        observed_path, trajectories, camera_models, posterior.turbulence_variance, stabilization
    )
    return MotionEstimate(posterior, models, observed_path, stabilized_path, camera_static_probability)


def estimate_true_positions(trajectories: Trajectories, estimate: MotionEstimate, ages: list[int]) -> list[Tensor]:
    """Return each cell's turbulence-free position under the stabilized camera, ``(B, 2, h, w)``, at each of ``ages``.

    ``estimate`` is the :func:`separate_motion` result for ``trajectories``. ``ages`` count frames back from the newest,
    which is 0. Positions are in pixels, relative to the template.
    """
    static_frame_count = trajectories.static_frame_count
    batch_size, _, *grid_size = static_frame_count.shape
    ages = [min(age, trajectories.length - 1) for age in ages]
    filters = torch.cat([estimate.models.smoothing_matrices[:, None, :, age] for age in ages], 2)
    # The filters are linear, so the camera path is filtered as three coefficients and subtracted afterward.
    smoothed_positions = (filters @ trajectories.positions.view(batch_size, 2, trajectories.length, -1)).flatten(0, 2)
    smoothed_positions.addmm_(
        (filters @ estimate.observed_path).flatten(0, 2), get_affine_basis(static_frame_count), alpha=-1
    )
    model_weights = resize_image(estimate.posterior.model_probabilities.flatten(1, 2), static_frame_count.shape)
    model_weights = model_weights.unflatten(1, (2, 1, -1))
    model_weights[:, :, :, 0] *= compute_static_update_gain(static_frame_count)[:, None]
    local_positions = smoothed_positions.view(batch_size, 2, len(ages), -1, *grid_size).mul_(model_weights).sum(3)
    return [
        local_positions[:, :, index] + evaluate_affine(estimate.stabilized_path[:, :, age], static_frame_count)
        for index, age in enumerate(ages)
    ]
