"""Camera degradation that is applied in addition to turbulence. The paper's teacher is trained without it."""

from dataclasses import dataclass

import torch
from kornia.enhance import jpeg_codec_differentiable
from torch import Tensor

from realatm import imaging
from realatm.optics.simulator import Range, sample_uniform
from realatm.runtime import derive_seed

MIN_BLUR_SIGMA = 0.05  # pixels; a sigma of zero has no Gaussian kernel
HAZE_CONTRAST_RANGE = (0.15, 0.7)  # fraction of the original contrast


def _blur_per_sample(x: Tensor, sigmas: Tensor) -> Tensor:
    """Return each sample of ``x`` ``(B, C, H, W)`` blurred by a Gaussian of its entry in ``sigmas``.

    ``sigmas`` is ``(B, 1, 1, 1)``, in pixels.
    """
    pairs = zip(x.split(1), sigmas.clamp(min=MIN_BLUR_SIGMA).flatten().tolist(), strict=True)
    return torch.cat([imaging.blur_image(sample, sigma) for sample, sigma in pairs])


@dataclass(frozen=True)
class Camera:
    """A random camera model. Each sample's parameters are drawn uniformly from these ranges.

    Negative values are clamped to zero, which disables the effect. The defaults leave the image unchanged.

    Args:
        grey: The probability that a scene is converted to grayscale.
        hazy: The probability that a scene's contrast is multiplied by a factor in ``HAZE_CONTRAST_RANGE``.
        blur: The sigma of a Gaussian defocus, in pixels.
        noise: The standard deviation of the sensor noise, in 8-bit levels.
        sharpen: The amount of in-camera unsharp masking.
        compressed: The probability of JPEG compression.
        quality: The JPEG quality, up to 100.
        radius: The sigma of the unsharp mask, in pixels.
    """

    grey: float = 0.0
    hazy: float = 0.0
    blur: Range = (0.0, 0.0)
    noise: Range = (0.0, 0.0)
    sharpen: Range = (0.0, 0.0)
    compressed: float = 0.0
    quality: Range = (50.0, 95.0)
    radius: Range = (1.2, 1.2)

    def apply_scene_appearance(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return the ground truth ``x`` with random grayscale conversion and haze, which restoration must preserve.

        ``x`` and the result are ``(B, 3, H, W)`` in [0, 1].
        """
        if not (self.grey or self.hazy):
            return x
        grayscale_variate, haze_variate, airlight = (sample_uniform((0, 1), len(x), generator) for _ in range(3))
        x = torch.where(grayscale_variate < self.grey, imaging.compute_luma(x), x)
        contrast = torch.where(haze_variate < self.hazy, sample_uniform(HAZE_CONTRAST_RANGE, len(x), generator), 1.0)
        return x * contrast + airlight * (1 - contrast)

    def apply_sensor_model(self, y: Tensor, seed: int, frame_index: int = 0) -> Tensor:
        """Return ``y`` ``(B, 3, H, W)``, in [0, 1], after defocus, noise, sharpening and JPEG compression.

        ``seed`` determines the camera's parameters. The noise also depends on ``frame_index``.
        """
        generator = torch.Generator(y.device).manual_seed(seed)
        ranges = (self.blur, self.noise, self.sharpen, (0.0, 1.0), self.quality, self.radius)
        blur_sigma, noise_std, unsharp_amount, compression_variate, jpeg_quality, unsharp_sigma = (
            sample_uniform(bounds, len(y), generator).clamp(min=0) for bounds in ranges
        )
        if blur_sigma.any():
            y = _blur_per_sample(y, blur_sigma)
        if noise_std.any():
            generator.manual_seed(derive_seed(seed, frame_index))
            white_noise = torch.randn(y.shape, generator=generator, device=y.device)
            is_grayscale = (y - y[:, :1]).abs().amax((1, 2, 3), keepdim=True) < 1e-4
            color_noise = 0.8 * white_noise[:, :1] + 0.6 * white_noise.roll(1, 3)  # correlated channels, unit variance
            y = y + torch.where(is_grayscale, white_noise[:, :1], color_noise) * (noise_std / 255)
        if unsharp_amount.any():
            y = y + unsharp_amount * (y - _blur_per_sample(y, unsharp_sigma))
        y = y.clamp(0, 1)
        is_compressed = compression_variate.flatten() < self.compressed
        if is_compressed.any():
            compressed_images = jpeg_codec_differentiable(y[is_compressed], jpeg_quality.flatten()[is_compressed])
            y[is_compressed] = compressed_images.clamp(0, 1)
        return y
