"""The split-half check of a still: detail on which stacks of two disjoint sets of frames disagree is unreliable.

Agreement does not prove that detail is real, since one generator sharpens both halves and may repeat an error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.analysis.working_geometry import downsample_antialiased
from realatm.fusion.stacking.stacker import HalfStacks, Stack
from realatm.imaging import blur_image, compute_luma, resize_image
from realatm.registration.flow_fields import warp_image
from realatm.registration.optical_flow import MaskedImage, register_images
from realatm.restoration.postprocessing import PostProcessor

# Gaussian sigmas, in pixels at the working scale
HIGH_PASS_SIGMA = 2.0  # of the high-pass filter that extracts fine detail
COMPARISON_WINDOW_SIGMA = 4.0  # of the window over which the halves' detail is compared
FLOW_SMOOTHING_SIGMA = 6.0  # of the flow that aligns the halves

VISIBLE_DETAIL_RMS = 0.01  # normalized intensity; detail with this RMS has weight 0.5, and weaker detail has less
HIGHLIGHT_RGB = (1.0, 0.1, 0.1)
FULL_HIGHLIGHT_DISAGREEMENT = 0.5  # the highlight saturates at this disagreement


class SplitHalfConsistency(NamedTuple):
    """The result of the split-half check.

    Args:
        first: The still of the first half of the clip, RGB ``(1, 3, H, W)`` in about [0, 1].
        second: The still of the second half of the clip, in the same shape.
        disagreement: ``(1, 1, H, W)``, from 0 where the halves have equal detail or none, to 1 for unrelated detail.
        agreement: The fraction of the visible fine detail that is common to both halves.
    """

    first: Tensor
    second: Tensor
    disagreement: Tensor
    agreement: float

    def highlight_disagreement(self, image: Tensor) -> Tensor:
        """Return ``image``, RGB ``(1, 3, H, W)`` in [0, 1], in grayscale, tinted red where the halves disagree."""
        alpha = (self.disagreement / FULL_HIGHLIGHT_DISAGREEMENT).clamp(max=1).square()
        return compute_luma(image).expand_as(image).lerp(image.new_tensor(HIGHLIGHT_RGB).view(1, 3, 1, 1), 0.8 * alpha)


def _compute_normalized_luma(image: Tensor, stack: Stack) -> Tensor:
    """Return the luma ``(1, 1, *working_size)`` of the active area of ``image``, RGB ``(1, 3, H, W)`` in [0, 1].

    ``stack`` supplies the geometry, and the exposure by which the intensity is normalized.
    """
    active_area = image[..., stack.geometry.active_area.rows, stack.geometry.active_area.columns].contiguous()
    return compute_luma(
        stack.exposure.normalize_image(downsample_antialiased(active_area, stack.geometry.working_size))
    )


@torch.inference_mode()
def compute_split_half_consistency(
    halves: HalfStacks, postprocessor: PostProcessor, sharpen: bool
) -> SplitHalfConsistency:
    """Return the results of both ``halves``, sharpened if ``sharpen`` is set, and the agreement of their detail."""
    images = [postprocessor.process_stack(half, sharpen) for half in halves]
    first_luma, second_luma = (
        _compute_normalized_luma(image, half) for image, half in zip(images, halves, strict=True)
    )
    # Each half retains the mean displacement of its own frames, so the halves are aligned before they are compared.
    flow = blur_image(
        register_images(MaskedImage.from_unmasked(first_luma), MaskedImage.from_unmasked(second_luma)),
        FLOW_SMOOTHING_SIGMA / 2,
    )
    second_luma = warp_image(second_luma, flow, "spline")
    first_luma, second_luma = (luma - blur_image(luma, HIGH_PASS_SIGMA) for luma in (first_luma, second_luma))
    detail_energy = blur_image(first_luma.square() + second_luma.square(), COMPARISON_WINDOW_SIGMA)
    normalizer = detail_energy + 2 * VISIBLE_DETAIL_RMS**2
    disagreement = blur_image((first_luma - second_luma).square(), COMPARISON_WINDOW_SIGMA) / normalizer
    agreement = 1 - disagreement.sum() / ((detail_energy / normalizer).sum() + 1e-6)

    disagreement_map = torch.zeros_like(images[0][:, :1])
    geometry = halves.first.geometry
    rows, columns = geometry.active_area
    disagreement_map[..., rows, columns] = resize_image(disagreement, geometry.active_size).clamp(max=1)
    return SplitHalfConsistency(images[0], images[1], disagreement_map, float(agreement.clamp(0, 1)))
