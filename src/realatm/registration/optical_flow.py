"""Optical flow from a template to a frame.

Phase correlation estimates the global shift (Kuglin and Hines, 1975), and pyramidal Lucas-Kanade estimates the
remaining local flow (Lucas and Kanade, 1981; Bouguet, 2001).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.imaging import average_pool, blur_image, pool_gradient_products, resize_image, warp_by_flow
from realatm.registration.constants import ANTIALIAS_SIGMA, CELL_SIZE, HIGHPASS_SIGMA
from realatm.registration.exposure import fit_exposure
from realatm.registration.flow_fields import sample_at_flow
from realatm.registration.robust_statistics import EPSILON

FLOW_IMAGE_SIZE_MULTIPLE = 16  # pixels; must divide the height and width of the images that ``estimate_flow`` takes
PYRAMID_FACTORS = (4, 2, 2, 1)  # downsampling factor of each Lucas-Kanade iteration

# Gaussian sigmas, in pixels of the grid that they filter
PRESMOOTH_SIGMA = 0.78  # suppresses noise before the pyramid is built
LUCAS_KANADE_WINDOW_SIGMA = 1.9  # Lucas-Kanade window at factor 1
COARSE_LUCAS_KANADE_WINDOW_SIGMA = 1.5  # Lucas-Kanade window at larger factors
PRIOR_WINDOW_SIGMA = 2.5  # window of the prior flow at factor 1
COARSE_PRIOR_WINDOW_SIGMA = 1.4  # window of the prior flow at larger factors
WIDE_PRIOR_WINDOW_SIGMA = 6.0  # window between that of the prior flow and the full frame

RESIDUAL_DAMPING = 0.11  # relative to the window's squared residual
TEXTURE_DAMPING = 0.06  # relative to the window's gradient energy
GLOBAL_TEXTURE_DAMPING = 0.005  # relative to the frame's mean gradient energy
PRIOR_DAMPING = 0.05  # of the prior flow, relative to the total Lucas-Kanade damping
WIDE_PRIOR_DAMPING = 0.02  # of the wide window's prior flow, relative to the total Lucas-Kanade damping
EDGE_CONFIDENCE_WEIGHT = 0.03  # of the gradient energy in the confidence, which keeps a straight edge above 0


class MaskedImage(NamedTuple):
    """A luma image ``(B, 1, H, W)`` and its validity mask, which is in [0, 1] and may have any resolution.

    ``luma`` is float, in about [0, 1].
    """

    luma: Tensor
    validity_mask: Tensor

    @classmethod
    def from_unmasked(cls, luma: Tensor) -> MaskedImage:
        """Return ``luma`` ``(B, 1, H, W)`` with every pixel valid."""
        return cls(luma, luma.new_ones(len(luma), 1, 1, 1))


class FlowEstimate(NamedTuple):
    """The template-to-frame flow ``(B, 2, H/2, W/2)`` in pixels, and its confidence ``(B, 1, H/2, W/2)``.

    ``confidence`` is non-negative and unbounded. It is 0 in uniform regions, and highest at corners.
    """

    flow: Tensor
    confidence: Tensor


def _build_pyramid(image: MaskedImage, max_factor: int) -> dict[int, MaskedImage]:
    """Return the Gaussian pyramid of ``image``, keyed by downsampling factor from 1 to ``max_factor``."""
    levels = [blur_image(image.luma, PRESMOOTH_SIGMA)]
    while len(levels) < max_factor.bit_length():
        levels.append(blur_image(average_pool(levels[-1], 2), ANTIALIAS_SIGMA))
    return {1 << index: MaskedImage(luma, image.validity_mask) for index, luma in enumerate(levels)}


def _compute_masked_highpass(image: MaskedImage) -> Tensor:
    """Return the high-pass filtered luma ``(B, 1, H, W)`` of ``image``, multiplied by its validity mask."""
    return (image.luma - blur_image(image.luma, HIGHPASS_SIGMA)) * resize_image(image.validity_mask, image.luma.shape)


def estimate_global_shift(template: MaskedImage, frame: MaskedImage) -> Tensor:
    """Return the shift ``(B, 2, 1, 1)`` from ``template`` to ``frame`` in integer pixels, x first.

    The shift is the peak of the images' partially whitened cross-correlation.
    """
    height, width = template.luma.shape[2:]
    device = template.luma.device
    frame_spectrum, template_spectrum = (
        torch.fft.rfft2(_compute_masked_highpass(image)) for image in (frame, template)
    )
    cross_spectrum = frame_spectrum * template_spectrum.conj()
    correlation = torch.fft.irfft2(cross_spectrum * (cross_spectrum.abs() + EPSILON).rsqrt(), (height, width))
    dx = torch.fft.fftfreq(width, 1 / width, device=device)
    dy = torch.fft.fftfreq(height, 1 / height, device=device)
    # A periodic pattern has a peak at every period, so a penalty selects the smallest shift.
    distance = torch.hypot(dx, dy[:, None]) / min(height, width)
    peak_index = (correlation / (1 + 4 * distance)).flatten(1).argmax(1)
    return torch.stack([dx[peak_index % width], dy[peak_index // width]], 1)[..., None, None]


def _solve_normal_equations(equations: Tensor, damping: Tensor | float, prior_flow: Tensor) -> Tensor:
    """Return the flow that solves ``(A + damping I) flow = b + damping prior_flow`` at each pixel.

    ``equations`` ``(B, 5, h, w)`` holds the entries xx, xy and yy of the symmetric 2×2 matrix ``A``, and then the x and
    y entries of the right-hand side ``b``. ``damping`` broadcasts to ``(B, 1, h, w)``, and ``prior_flow`` to the shape
    of the result, ``(B, 2, h, w)``.
    """
    xy = equations[:, 1:2]
    diagonal, right_hand_side = equations[:, 0:3:2] + damping, (damping * prior_flow).add(equations[:, 3:])
    determinant = (diagonal[:, :1] * diagonal[:, 1:]).addcmul_(xy, xy, value=-1)
    return diagonal.flip(1).mul_(right_hand_side).addcmul_(xy, right_hand_side.flip(1), value=-1).div_(determinant)


def _compute_overlap_mask(template: MaskedImage, frame: MaskedImage, flow: Tensor, spacing: int) -> Tensor:
    """Return the joint validity ``(B, 1, h, w)``, in [0, 1], of ``template`` and of ``frame`` warped by ``flow``.

    ``flow`` ``(B, 2, h, w)`` is in pixels, and ``spacing`` is the step of its grid in the same pixels.
    """
    frame_mask = warp_by_flow(resize_image(frame.validity_mask, flow.shape), flow / spacing, border="zero")
    return resize_image(template.validity_mask, flow.shape) * frame_mask


def _estimate_prior_flow(equations: Tensor, flow: Tensor, factor: int) -> Tensor:
    """Return the flow that solves ``equations`` over successively narrower windows, starting from the full frame.

    This prior regularizes the windows on an edge or in a uniform region, whose own equations are singular.

    Args:
        equations: Normal equations ``(B, 5, h, w)``, as in :func:`_solve_normal_equations`.
        flow: The current estimate, ``(B, 2, h, w)`` in pixels of the pyramid level, as is the result.
        factor: The downsampling factor of the pyramid level, which selects the window size.
    """
    sigma = PRIOR_WINDOW_SIGMA if factor == 1 else COARSE_PRIOR_WINDOW_SIGMA
    local_equations = blur_image(average_pool(equations, 2), sigma)
    pool_factor = min(2, *local_equations.shape[2:])
    wide_equations = blur_image(average_pool(local_equations, pool_factor), WIDE_PRIOR_WINDOW_SIGMA)
    global_equations = wide_equations.mean((2, 3), keepdim=True)
    prior_flow = _solve_normal_equations(global_equations, 1e-4, flow.mean((2, 3), keepdim=True))
    prior_flow = _solve_normal_equations(wide_equations, WIDE_PRIOR_DAMPING, prior_flow)
    prior_flow = _solve_normal_equations(
        local_equations, PRIOR_DAMPING, resize_image(prior_flow, local_equations.shape)
    )
    return resize_image(prior_flow, flow.shape)


def _refine_flow(template: MaskedImage, frame: MaskedImage, flow: Tensor, factor: int) -> FlowEstimate:
    """Return the flow and its confidence after one Lucas-Kanade iteration, at half the size of the images.

    ``template`` and ``frame`` are the pyramid level that is downsampled by ``factor``. The initial ``flow``
    ``(B, 2, h, w)`` may have any resolution. Both flows are in full-resolution pixels.
    """
    height, width = template.luma.shape[2:]
    flow = resize_image(flow, (height // 2, width // 2)) / factor
    error = template.luma - warp_by_flow(frame.luma, resize_image(flow, (height, width)))
    terms = pool_gradient_products(template.luma, error)
    # The unknown is the total flow, not its increment, so that a window can average over different flows.
    terms[:, 3:5].addcmul_(terms[:, :2], flow[:, :1]).addcmul_(terms[:, 1:3], flow[:, 1:])
    terms *= _compute_overlap_mask(template, frame, flow, 2)
    equations, residual = blur_image(
        terms, LUCAS_KANADE_WINDOW_SIGMA if factor == 1 else COARSE_LUCAS_KANADE_WINDOW_SIGMA
    ).split([5, 1], 1)

    xx, xy, yy = equations[:, :3].split(1, 1)
    energy = xx + yy
    global_damping = GLOBAL_TEXTURE_DAMPING * energy.mean((2, 3), keepdim=True) + 1e-9
    damping = torch.add(global_damping, energy, alpha=TEXTURE_DAMPING).add_(residual, alpha=RESIDUAL_DAMPING)
    flow = _solve_normal_equations(equations, damping, _estimate_prior_flow(equations / damping, flow, factor))
    # Approximates the structure tensor's smaller eigenvalue (Shi and Tomasi, 1994), plus a term for straight edges.
    confidence = (xx * yy).addcmul_(xy, xy, value=-1).div_(energy + EPSILON).add_(energy, alpha=EDGE_CONFIDENCE_WEIGHT)
    return FlowEstimate(flow.mul_(factor), confidence.div_(damping).clamp_(min=0))


def estimate_flow(
    template: MaskedImage, frame: MaskedImage, initial_flow: Tensor, pyramid_factors: tuple[int, ...] = PYRAMID_FACTORS
) -> FlowEstimate:
    """Return the flow from ``template`` to ``frame``, and its confidence.

    The height and width of both images must be multiples of ``FLOW_IMAGE_SIZE_MULTIPLE``. The flow is
    ``(B, 2, H/2, W/2)`` in pixels, and the confidence is ``(B, 1, H/2, W/2)``.

    Args:
        initial_flow: A prediction ``(B, 2, h, w)`` on the cell grid, in pixels. An error in its global shift is
            corrected by phase correlation.
        pyramid_factors: The downsampling factor of each Lucas-Kanade iteration, as powers of two.
    """
    max_factor = max(CELL_SIZE, *pyramid_factors)
    template_pyramid, frame_pyramid = (_build_pyramid(image, max_factor) for image in (template, frame))
    coarse_template, coarse_frame = template_pyramid[CELL_SIZE], frame_pyramid[CELL_SIZE]
    prewarped_frame = MaskedImage(
        sample_at_flow(coarse_frame.luma, initial_flow),
        sample_at_flow(resize_image(frame.validity_mask, initial_flow.shape), initial_flow),
    )
    flow = initial_flow + CELL_SIZE * estimate_global_shift(coarse_template, prewarped_frame)
    # Lucas-Kanade assumes brightness constancy, so the exposure is matched first.
    exposure_inputs = (
        sample_at_flow(coarse_frame.luma, flow),
        coarse_template.luma,
        _compute_overlap_mask(template, frame, flow, CELL_SIZE).square(),
    )
    exposure = fit_exposure(*(average_pool(values, 2) for values in exposure_inputs))
    frame_pyramid = {
        factor: MaskedImage(exposure.normalize_image(frame_pyramid[factor].luma), frame.validity_mask)
        for factor in set(pyramid_factors)
    }
    for factor in pyramid_factors:
        flow, confidence = _refine_flow(template_pyramid[factor], frame_pyramid[factor], flow, factor)
    return FlowEstimate(flow, confidence)


def register_images(template: MaskedImage, frame: MaskedImage) -> Tensor:
    """Return the flow ``(B, 2, H/2, W/2)`` from ``template`` to ``frame`` in pixels, starting from zero flow.

    The images may have any common size.
    """
    batch_size, _, height, width = frame.luma.shape
    padding = 0, -width % FLOW_IMAGE_SIZE_MULTIPLE, 0, -height % FLOW_IMAGE_SIZE_MULTIPLE
    template, frame = (
        MaskedImage(F.pad(image.luma, padding, "replicate"), image.validity_mask) for image in (template, frame)
    )
    zero_flow = frame.luma.new_zeros(batch_size, 2, *(size // CELL_SIZE for size in frame.luma.shape[2:]))
    return estimate_flow(template, frame, zero_flow).flow[..., : height // 2, : width // 2].contiguous()
