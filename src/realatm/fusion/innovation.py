"""Comparison of a registered frame with the template: history rejection, sharpness weighting and clamping.

As in a Kalman filter, the innovation is the difference between the observation (the frame) and its prediction (the
template).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.constants import TEXTURE_SMOOTHING_SIGMA
from realatm.imaging import (
    average_pool,
    blur_image,
    compute_gradients,
    compute_luma,
    dilate_image,
    erode_image,
    resize_image,
)
from realatm.registration.constants import CELL_SIZE, DENOISE_SIGMA
from realatm.registration.robust_statistics import (
    EPSILON,
    compute_weighted_mean,
    compute_weighted_quantile,
    compute_weighted_quantiles,
    subsample_grid,
)

SHARPNESS_RATIO_RANGE = (0.3, 2.0)  # limits the frame's gradient energy, relative to the template's
ERROR_SMOOTHING_SIGMA = 1.5  # half-resolution pixels; averages the squared error
BLUR_DETAIL_SIGMA = 1.5  # half-resolution pixels; finer detail varies with the blur
UNIFORM_PIXEL_FRACTION = 0.25  # of the pixels; the least textured ones, from which noise is estimated
TEXTURED_PIXEL_FRACTION = 0.4  # of the pixels; the most textured ones, from which misregistration is estimated
NOISE_VARIANCE_FLOOR = 1.5e-05  # squared normalized intensity
MAX_NOISE_VARIANCE = 1e-4  # squared normalized intensity
MAX_MISREGISTRATION_VARIANCE = 1.1  # squared pixels
VARIANCE_TO_ERROR_FACTOR = 0.8  # converts the running variance to the expected squared error
MAX_SQUARED_ERROR_RATIO = 2.5  # caps a frame's squared error, relative to the expected one
HISTORY_REJECTION_THRESHOLD = 1.9  # ratio of squared error to expected squared error
HISTORY_REJECTION_SCALE = 3.2  # excess ratio at which the history is reduced to the weight of one frame
CLAMP_MARGIN_RATIO = 0.7  # relative to the local value range
CLAMP_RELAXATION_FRAMES = 10  # accumulated frames that add one local value range to the margin


class Innovation(NamedTuple):
    """The difference between a registered frame and the template, as maps ``(B, 1, H/2, W/2)``.

    Args:
        change_score: Scene-change score, which is 0 where blur, noise and misregistration explain the difference.
        variance: Squared difference, capped so that a passing object does not inflate the running variance.
    """

    change_score: Tensor
    variance: Tensor


def compute_gradient_energy(luma: Tensor) -> Tensor:
    """Return the squared gradient magnitude of ``luma``. Both are ``(B, 1, H, W)``."""
    gradient_x, gradient_y = compute_gradients(luma)
    return gradient_x.square_().addcmul_(gradient_y, gradient_y)


def _estimate_error_model(
    squared_error: Tensor, gradient_energy: Tensor, validity_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit ``squared_error = noise_variance + misregistration_variance * gradient_energy``, and return both variances.

    The arguments are ``(B, 1, h, w)``, and the variances are ``(B, 1, 1, 1)``. Noise, in squared normalized intensity,
    is estimated in uniform regions, and misregistration, in squared pixels, in textured ones.
    """
    squared_error, gradient_energy, validity_mask = map(subsample_grid, (squared_error, gradient_energy, validity_mask))
    max_uniform_energy, min_textured_energy = compute_weighted_quantiles(
        gradient_energy, validity_mask, (UNIFORM_PIXEL_FRACTION, 1 - TEXTURED_PIXEL_FRACTION)
    )
    noise_variance = compute_weighted_quantile(
        squared_error, validity_mask * (gradient_energy <= max_uniform_energy), 0.5
    )
    misregistration_variance = compute_weighted_quantile(
        squared_error / (gradient_energy + 1e-9), validity_mask * (gradient_energy >= min_textured_energy), 0.5
    )
    return (
        noise_variance.clamp(0, MAX_NOISE_VARIANCE) + NOISE_VARIANCE_FLOOR,
        misregistration_variance.clamp(0, MAX_MISREGISTRATION_VARIANCE),
    )


def compute_innovation(
    registered_frame: Tensor, template: Tensor, running_variance: Tensor, validity_mask: Tensor
) -> Innovation:
    """Test a registered frame for scene changes, and return the score and the capped squared difference.

    Args:
        registered_frame: The frame warped onto the template, at half resolution, ``(B, 3, H/2, W/2)`` in about [0, 1].
        template: The running average, of the same shape.
        running_variance: Mean squared difference of earlier frames from the template, ``(B, 1, H/2, W/2)``.
        validity_mask: 1 where both images contain the scene, ``(B, 1, H/2, W/2)``.
    """
    difference = blur_image(registered_frame - template, DENOISE_SIGMA)
    squared_difference = blur_image(compute_luma(difference * difference), ERROR_SMOOTHING_SIGMA)
    # A change of blur correlates with the template's fine detail. It is projected out, since the scene is unchanged.
    template_luma = compute_luma(template)
    detail = blur_image(template_luma, DENOISE_SIGMA)
    detail -= blur_image(detail, BLUR_DETAIL_SIGMA)
    covariance, detail_energy = (
        blur_image(detail * factor, ERROR_SMOOTHING_SIGMA) for factor in (compute_luma(difference), detail)
    )
    squared_error = squared_difference.addcdiv(covariance.square_(), detail_energy.add_(1e-8), value=-1)

    energies = (
        average_pool(compute_gradient_energy(luma), 2) for luma in (compute_luma(registered_frame), template_luma)
    )
    gradient_energy = torch.minimum(*(blur_image(energy, TEXTURE_SMOOTHING_SIGMA) for energy in energies))
    gradient_energy = resize_image(gradient_energy / 4, squared_error.shape)  # per full-resolution pixel
    noise_variance, misregistration_variance = _estimate_error_model(squared_error, gradient_energy, validity_mask)
    expected_error = (VARIANCE_TO_ERROR_FACTOR * running_variance).clamp_(
        misregistration_variance * gradient_energy, MAX_MISREGISTRATION_VARIANCE * gradient_energy
    )
    expected_error += noise_variance
    excess_ratio = squared_error.div_(expected_error).sub_(HISTORY_REJECTION_THRESHOLD).clamp_(min=0)
    return Innovation(
        change_score=excess_ratio.div_(HISTORY_REJECTION_SCALE).square_(),
        variance=squared_difference.minimum(MAX_SQUARED_ERROR_RATIO * expected_error),
    )


def _compute_cell_sharpness(image: Tensor) -> Tensor:
    """Return the smoothed gradient energy ``(B, 1, h, w)`` of ``image`` ``(B, 3, H, W)``, on the cell grid."""
    gradient_energy = compute_gradient_energy(blur_image(compute_luma(image), DENOISE_SIGMA))
    return blur_image(average_pool(gradient_energy, CELL_SIZE), TEXTURE_SMOOTHING_SIGMA)


def compute_sharpness_ratio(registered_frame: Tensor, template: Tensor, validity_mask: Tensor) -> Tensor:
    """Return the gradient energy of ``registered_frame`` relative to that of ``template``, ``(B, 1, h, w)`` per cell.

    This is the quality metric of lucky-region fusion (Aubailly et al., 2009), clamped to ``SHARPNESS_RATIO_RANGE``.
    Both images are ``(B, 3, H, W)`` in about [0, 1]. To keep the ratio near 1 in uniform regions, a fifth of the
    template's mean gradient energy within ``validity_mask`` ``(B, 1, H/2, W/2)`` is added to both energies.
    """
    frame_sharpness, template_sharpness = _compute_cell_sharpness(registered_frame), _compute_cell_sharpness(template)
    floor = (
        0.2 * compute_weighted_mean(template_sharpness, resize_image(validity_mask, template_sharpness.shape)) + EPSILON
    )
    return ((frame_sharpness + floor) / (template_sharpness + floor)).clamp_(*SHARPNESS_RATIO_RANGE)


def clamp_to_neighborhood(
    image: Tensor, registered_frame: Tensor, frame_counts: Tensor, validity_mask: Tensor
) -> Tensor:
    """Clamp ``image`` in place to the local value range of the frame, which limits ghosting (Karis, 2014).

    Args:
        image: The running average, ``(B, 3, H, W)`` in about [0, 1], which is also returned.
        registered_frame: The frame warped onto ``image``, at half resolution, ``(B, 3, H/2, W/2)`` in about [0, 1].
        frame_counts: Effective number of frames in the average, ``(B, 1, H/2, W/2)``. A higher count widens the range.
        validity_mask: 1 where the frame contains the scene, ``(B, 1, H/2, W/2)``. Elsewhere the range is widened by 1.
    """
    local_min, local_max = erode_image(registered_frame), dilate_image(registered_frame)
    # A blurred frame has lower contrast than a long average, so the margin grows with the frame count.
    relative_margin = (frame_counts / CLAMP_RELAXATION_FRAMES).square_().add_(CLAMP_MARGIN_RATIO)
    margin = torch.addcmul(0.02 * relative_margin + (1 - validity_mask), local_max - local_min, relative_margin)
    return image.clamp_(
        resize_image(local_min.sub_(margin), image.shape), resize_image(local_max.add_(margin), image.shape)
    )
