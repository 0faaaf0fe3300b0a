"""Fits the simulated camera to real images, so that fine-tuning can be validated on pairs with a ground truth.

Crops are RGB tensors, ``(B, 3, H, W)`` in [0, 1].
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from realatm.imaging import blur_image, compute_luma
from realatm.metrics.no_reference import compute_gradient_magnitude, compute_top_fraction_mean
from realatm.optics.camera import Camera

CANDIDATE_COUNT = 36  # per search round
ELITE_COUNT = 6  # the best candidates so far, around which the next round is sampled
SEARCH_ROUND_COUNT = 3
MUTATION_SIGMA = 0.12  # of the normalized parameters, which range from 0 to 1
PARAMETER_EXPONENTS, PARAMETER_SCALES, PARAMETER_OFFSETS = (1.5, 2, 2, 1), (3.0, 12.0, 1.5, 70.0), (0, 0, 0, 30)
"""Map normalized parameters to blur sigma, noise sigma, sharpening amount and JPEG quality, in ``Camera``'s units.

Exponents above 1 bias the search toward mild degradations.
"""
SHARPENING_PENALTY = 0.2
"""Added to the feature distance per unit of sharpening, as more blur with more sharpening resembles less of both."""
SHARPNESS_QUANTILE = 0.8  # of the per-crop edge sharpness
CODEC_BLOCK_SIZE = 8  # pixels
SECOND_DIFFERENCE_CLAMP = 0.02  # for luma in [0, 1]; keeps scene edges from dominating the blockiness


def _measure_edge_sharpness(y: Tensor, sigma: float) -> Tensor:
    """Return a high quantile, over the crops ``y``, of the log ratio of peak gradients at ``sigma`` and 3 ``sigma``.

    Only the half of the crops with the strongest edges counts. Peaks are used because nearly every scene has a step
    edge, whereas the mean edge width depends on the scene. ``sigma`` is in pixels.
    """
    fine_peak, coarse_peak = (
        compute_gradient_magnitude(y, scale).flatten(1).amax(1) + 1e-4 for scale in (sigma, 3 * sigma)
    )
    return (fine_peak / coarse_peak)[coarse_peak >= coarse_peak.median()].log().quantile(SHARPNESS_QUANTILE)


def _measure_blockiness(luma: Tensor) -> Tensor:
    """Return the median relative amplitude of the horizontal second differences at the codec's block period.

    ``luma`` is ``(B, 1, H, W)`` in [0, 1]. The Fourier magnitude makes the scalar result independent of the block
    grid's offset.
    """
    column_profile = luma.diff(2, dim=3).abs().clamp(max=SECOND_DIFFERENCE_CLAMP).mean(2)
    width = column_profile.shape[2] // CODEC_BLOCK_SIZE * CODEC_BLOCK_SIZE
    block_profile = column_profile[..., :width].unflatten(2, (-1, CODEC_BLOCK_SIZE)).mean(2)
    spectrum = torch.fft.rfft(block_profile).abs()
    return (spectrum[..., 1] / (spectrum[..., 0] + 1e-6)).median()


def _extract_camera_features(y: Tensor) -> Tensor:
    """Return a ``(5,)`` vector for the crops ``y``: log noise and edge sharpness, each at two scales, and blockiness.

    Noise is measured in flat regions. The features are scaled to contribute equally to a Euclidean distance.
    """
    luma, coarse_gradient = compute_luma(y), compute_gradient_magnitude(y, 3.0)
    scale_space = [luma, blur_image(luma, 0.7), blur_image(luma, 1.4)]
    bands = [(scale_space[level] - scale_space[level + 1]).abs() for level in range(2)]
    noise_levels = [compute_top_fraction_mean(band, -coarse_gradient, 0.25).quantile(0.2) + 2e-4 for band in bands]
    sharpness = [4 * _measure_edge_sharpness(y, sigma) for sigma in (0.6, 1.0)]
    return torch.stack([*(level.log() for level in noise_levels), *sharpness, 10 * _measure_blockiness(luma)])


def _build_camera(candidates: np.ndarray, grayscale_fraction: float) -> Camera:
    """Return the camera whose ranges span the 15th to 85th percentiles of ``candidates``.

    ``candidates`` is ``(count, 5)`` in [0, 1]: blur, noise, sharpening, JPEG quality, and a JPEG switch (on below 0.5).
    ``grayscale_fraction`` is the fraction of samples that the camera converts to grayscale.
    """
    parameters = candidates[:, :4] ** PARAMETER_EXPONENTS * PARAMETER_SCALES + PARAMETER_OFFSETS
    blur, noise, sharpen, quality = (tuple(np.quantile(column, [0.15, 0.85]).tolist()) for column in parameters.T)
    compressed_fraction = float((candidates[:, 4] < 0.5).mean())
    return Camera(
        grey=grayscale_fraction,
        hazy=0.3,
        blur=blur,
        noise=noise,
        sharpen=sharpen,
        compressed=compressed_fraction,
        quality=quality,
    )


def match_camera(real: Tensor, simulated: Tensor) -> Camera:
    """Return the camera ranges under which the ``simulated`` crops best match the features of the ``real`` crops.

    The search is evolutionary: each round samples around the best candidates so far.
    """
    rng, target_features = np.random.default_rng(0), _extract_camera_features(real)
    grayscale_fraction = float((real.std(1).mean((1, 2)) < 1e-3).float().mean())
    candidates = rng.random((CANDIDATE_COUNT, 5))
    scored_candidates: list[tuple[float, np.ndarray]] = []
    for _ in range(SEARCH_ROUND_COUNT):
        for candidate in candidates:
            camera = _build_camera(candidate[None], grayscale_fraction)
            features = _extract_camera_features(camera.apply_sensor_model(simulated, 0))
            cost = float((features - target_features).norm()) + SHARPENING_PENALTY * camera.sharpen[0]
            scored_candidates.append((cost, candidate))
        ranking = sorted(scored_candidates, key=lambda entry: entry[0])
        elites = np.array([candidate for _, candidate in ranking[:ELITE_COUNT]])
        candidates = rng.normal(rng.choice(elites, CANDIDATE_COUNT), MUTATION_SIGMA).clip(0, 1)
    camera = _build_camera(elites, grayscale_fraction)
    min_blur, max_blur = camera.blur
    # A smooth scene biases the blur estimate upward, and a model trained for too much blur oversharpens.
    return replace(camera, blur=(min_blur / 2, max_blur))
