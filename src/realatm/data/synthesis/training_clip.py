"""A training clip before fusion, and the construction of the target for each of its fused frames."""

from typing import NamedTuple

import numpy as np

from realatm.fusion.analysis.working_geometry import estimate_normalization
from realatm.imaging import blur_image, compute_luma
from realatm.imaging.arrays import blur_array
from realatm.networks.conditioning import FUSED_CHANNELS
from realatm.registration.flow_fields import warp_image
from realatm.registration.optical_flow import MaskedImage, register_images
from realatm.tensors import as_array, as_batch

BLUR_SIGMA_CANDIDATES = np.geomspace(0.3, 4.0, 15)
"""The Gaussian sigmas, in pixels, among which :func:`estimate_relative_blur` selects the best fit."""


def estimate_relative_blur(ground_truth: np.ndarray, image: np.ndarray) -> float:
    """Return the sigma, in pixels, of the Gaussian blur of ``ground_truth`` that best fits ``image`` in MSE.

    Both images are float ``(H, W, 3)``, with a nominal range of [0, 1].
    """
    errors = [np.square(blur_array(ground_truth, sigma) - image).mean() for sigma in BLUR_SIGMA_CANDIDATES]
    return float(BLUR_SIGMA_CANDIDATES[np.argmin(errors)])


class TrainingClip(NamedTuple):
    """Degraded frames, ``(H, W, 3)`` with a nominal range of [0, 1], with their ground truth and ``phi`` if known.

    Args:
        phi: The standardized maps ``(H, W, 2)`` of the local blur and of log D/r0 (aperture over Fried parameter).
        alignment_weight: The fraction of the optical flow by which the ground truth is warped toward the fused frame.
            Residual tilt between input and target would train the model to blur.
        zoom: The width of the turbulence blur, as a multiple of its width at the simulator's focal length.
        target_blur_fraction: The fraction of the fused frame's blur sigma that is applied to the ground truth, so that
            the model does not learn to hallucinate finer detail.
    """

    frames: list[np.ndarray]
    ground_truth: list[np.ndarray] | None = None
    phi: np.ndarray | None = None
    alignment_weight: float = 0.0
    zoom: float = 1.0
    target_blur_fraction: float = 0.0

    def normalize_exposure(self) -> TrainingClip:
        """Return the clip with the first frame's exposure normalization applied to all frames and the ground truth."""
        normalization = estimate_normalization(as_batch(self.frames[0]))
        frames, ground_truth = (
            [as_array(normalization.normalize_image(as_batch(image))) for image in images or []]
            for images in (self.frames, self.ground_truth)
        )
        return self._replace(frames=frames, ground_truth=ground_truth or None)

    def _align_ground_truth(self, ground_truth: np.ndarray, fused_frame: np.ndarray) -> np.ndarray:
        """Return ``ground_truth`` warped toward ``fused_frame`` by ``alignment_weight`` of a smoothed, clamped flow.

        ``ground_truth`` and the result are ``(H, W, 3)``. ``fused_frame`` is the model's input, ``(H, W, 9)``.
        """
        x = as_batch(ground_truth).contiguous()
        flow = register_images(
            MaskedImage.from_unmasked(compute_luma(as_batch(fused_frame))),
            MaskedImage.from_unmasked(blur_image(compute_luma(x), self.zoom)),
        )
        flow = self.alignment_weight * blur_image(flow, 4.0).clamp(-2 * self.zoom, 2 * self.zoom)
        return as_array(warp_image(x, flow, "spline"))

    def pack_frame_channels(self, frame_index: int, fused_frame: np.ndarray) -> np.ndarray:
        """Return ``fused_frame``, the model's input ``(H, W, 9)``, with the target of ``frame_index`` appended.

        The result has 9 channels without ground truth, 12 with the RGB target, and 14 if ``phi`` is also known.
        """
        if self.ground_truth is None:
            return fused_frame
        target = self.ground_truth[frame_index]
        if self.alignment_weight:
            target = self._align_ground_truth(target, fused_frame)
        if self.target_blur_fraction:
            fused_blur_sigma = estimate_relative_blur(target, fused_frame[..., FUSED_CHANNELS])
            target = blur_array(target, self.target_blur_fraction * fused_blur_sigma)
        return np.dstack([fused_frame, target] if self.phi is None else [fused_frame, target, self.phi])
