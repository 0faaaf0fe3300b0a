"""Estimation of exposure and illumination changes, so that they are not detected as scene changes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.imaging import average_pool, blur_image
from realatm.registration.constants import DENOISE_SIGMA, MAX_CONTRAST_RATIO, WIDE_SMOOTHING_SIGMA
from realatm.registration.flow_fields import compute_local_mean
from realatm.registration.robust_statistics import (
    EPSILON,
    compute_cauchy_weight,
    compute_weighted_mean,
    compute_weighted_quantile,
)

LOG_GAIN_DEADBAND = 0.015  # smaller changes of the log gain are attributed to blur
MEAN_INTENSITY_DEADBAND = 0.002  # normalized intensity; smaller changes of the mean level are attributed to flicker
MEAN_INTENSITY_UPDATE_RATE = 0.2  # per frame, for changes within the deadband
INLIER_SCALE_RATIO = 6  # squared Cauchy scale, relative to the median squared error


class Exposure(NamedTuple):
    """The affine intensity model ``frame = gain * normalized + offset``.

    ``gain`` is ``(B, 1, 1, 1)`` and ``offset`` is ``(B, C, 1, 1)``.
    """

    gain: Tensor
    offset: Tensor

    def normalize_image(self, frame: Tensor) -> Tensor:
        """Return ``(frame - offset) / gain`` for ``frame`` ``(B, C, H, W)``.

        This maps input intensities to the normalized range, about [0, 1].
        """
        return (frame - self.offset).mul_(self.gain.reciprocal())

    def denormalize_image(self, normalized_image: Tensor) -> Tensor:
        """Return ``gain * normalized_image + offset`` for ``normalized_image`` ``(B, C, H, W)``.

        This maps the normalized range, about [0, 1], to input intensities.
        """
        return (normalized_image * self.gain).add_(self.offset)

    def compose_with(self, inner_exposure: Exposure) -> Exposure:
        """Return the exposure that applies ``inner_exposure`` first and this exposure second."""
        return Exposure(self.gain * inner_exposure.gain, self.denormalize_image(inner_exposure.offset))


def compute_lowpass(image: Tensor) -> Tensor:
    """Return ``image`` ``(B, C, H, W)`` as a smoothed ``(B, C, H/8, W/8)``, which suppresses turbulence distortion."""
    return blur_image(average_pool(image, 8), DENOISE_SIGMA)


def _compute_inlier_weights(difference: Tensor, validity_mask: Tensor) -> Tensor:
    """Return ``validity_mask`` ``(B, 1, h, w)``, multiplied by the squared Cauchy weight of ``difference``.

    ``difference`` ``(B, C, h, w)`` is the residual between two registered images. The squared Cauchy scale is
    ``INLIER_SCALE_RATIO`` times the median squared residual.
    """
    squared_error = difference.square().mean(1, keepdim=True)
    squared_scale = INLIER_SCALE_RATIO * compute_weighted_quantile(squared_error, validity_mask, 0.5) + 1e-6
    return validity_mask * compute_cauchy_weight(squared_error, squared_scale).square()


def _match_moments(frame: Tensor, template: Tensor, weights: Tensor) -> Exposure:
    """Return the exposure that matches the weighted channel means and total variance of ``template`` to ``frame``.

    Both images are ``(B, C, h, w)``, and ``weights`` is ``(B, 1, h, w)``. The gain is clamped between
    ``1 / MAX_CONTRAST_RATIO`` and ``MAX_CONTRAST_RATIO``.
    """
    pair = torch.stack([frame, template])
    weights = weights / (weights.sum((2, 3), keepdim=True) + EPSILON)
    means = (pair * weights).sum((3, 4), keepdim=True)
    variances = ((pair - means).square_() * weights).sum((2, 3, 4), keepdim=True) + 1e-5
    gain = (variances[0] / variances[1]).sqrt().clamp(1 / MAX_CONTRAST_RATIO, MAX_CONTRAST_RATIO)
    return Exposure(gain, means[0] - gain * means[1])


def fit_exposure(frame: Tensor, template: Tensor, validity_mask: Tensor) -> Exposure:
    """Return the exposure that maps ``template`` to ``frame``. One reweighting step makes it robust to moving objects.

    Both are registered low-pass images ``(B, C, h, w)``, and ``validity_mask`` is ``(B, 1, h, w)``.
    """
    initial_fit = _match_moments(frame, template, validity_mask)
    return _match_moments(
        frame, template, _compute_inlier_weights(frame - initial_fit.denormalize_image(template), validity_mask)
    )


def apply_exposure_deadband(change: Exposure, template: Tensor, validity_mask: Tensor) -> Exposure:
    """Return the exposure ``change`` with small changes of gain and mean level suppressed.

    Changes within ``LOG_GAIN_DEADBAND`` and ``MEAN_INTENSITY_DEADBAND`` are flicker caused by turbulence, which must
    not be reapplied to the output. The mean level is the mean of the low-pass ``template`` ``(B, C, h, w)``, weighted
    by ``validity_mask`` ``(B, 1, h, w)``.
    """
    gain = F.softshrink(change.gain.log(), LOG_GAIN_DEADBAND).exp()
    level = compute_weighted_mean(template, validity_mask)
    level_change = change.denormalize_image(level) - level
    level_change = F.softshrink(level_change, MEAN_INTENSITY_DEADBAND).lerp(level_change, MEAN_INTENSITY_UPDATE_RATE)
    return Exposure(gain, level + level_change - gain * level)


def estimate_illumination_change(frame: Tensor, template: Tensor, validity_mask: Tensor) -> Tensor:
    """Return the smooth component ``(B, 3, h, w)`` of ``frame - template``, such as a cloud's shadow.

    Both are registered low-pass images ``(B, 3, h, w)``. ``validity_mask`` ``(B, 1, h, w)`` is 1 where both contain the
    scene.
    """
    difference = frame - template
    return compute_local_mean(
        difference, _compute_inlier_weights(difference, validity_mask) + 1e-6, WIDE_SMOOTHING_SIGMA
    )
