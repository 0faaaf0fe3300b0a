"""Full-reference metrics of a restoration ``x_hat`` against its ground truth ``x``, both ``(B, 3, H, W)``."""

from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from realatm.imaging import compute_luma, resize_image

MAX_SHIFT_PIXELS = 5  # search radius of the alignment
ALIGNMENT_MARGIN_PIXELS = 2 * MAX_SHIFT_PIXELS  # cropped from each edge for the alignment
MAX_PSNR_DB = 100.0
SSIM_WINDOW_RADIUS = 5  # pixels; that of torchmetrics' default window


def compute_psnr(x_hat: Tensor, x: Tensor) -> Tensor:
    """Return the RGB PSNR ``(B,)`` in dB, capped at ``MAX_PSNR_DB`` so that identical images have a finite score.

    The restoration ``x_hat`` and its ground truth ``x`` are ``(B, 3, H, W)`` in [0, 1].
    """
    return peak_signal_noise_ratio(x_hat, x, 1.0, reduction="none", dim=(1, 2, 3)).clamp(max=MAX_PSNR_DB).reshape(-1)


def compute_ssim(x_hat: Tensor, x: Tensor) -> Tensor:
    """Return the luma SSIM ``(B,)``, averaged over the positions whose 11×11 Gaussian window is inside the image.

    The restoration ``x_hat`` and its ground truth ``x`` are ``(B, 3, H, W)`` in [0, 1].
    """
    _, ssim_map = structural_similarity_index_measure(
        compute_luma(x_hat), compute_luma(x), data_range=1.0, return_full_image=True
    )
    interior_slice = slice(SSIM_WINDOW_RADIUS, -SSIM_WINDOW_RADIUS)
    return ssim_map[..., interior_slice, interior_slice].mean((1, 2, 3))


def _crop_interior_luma(x: Tensor) -> Tensor:
    """Return the luma ``(B, 1, h, w)`` of ``x`` ``(B, 3, H, W)``, without ``ALIGNMENT_MARGIN_PIXELS`` at each edge."""
    interior_slice = slice(ALIGNMENT_MARGIN_PIXELS, -ALIGNMENT_MARGIN_PIXELS)
    return compute_luma(x)[..., interior_slice, interior_slice]


def _build_shifted_views(x_hat: Tensor) -> dict[tuple[float, float], Tensor]:
    """Return the interior luma of ``x_hat`` at each half-pixel shift ``(dy, dx)`` up to ``MAX_SHIFT_PIXELS``.

    ``x_hat`` is ``(B, 3, H, W)``. The keys are in pixels, and the values have the shape of ``_crop_interior_luma``'s
    result.
    """
    height, width = x_hat.shape[2:]
    upsampled_luma = resize_image(compute_luma(x_hat), (2 * height - 1, 2 * width - 1), "cubic", align_corners=True)

    def get_shifted_slice(half_pixels: int, size: int) -> slice:
        """Return the slice of the upsampled axis for the interior of ``size`` pixels, shifted by ``half_pixels``."""
        return slice(2 * ALIGNMENT_MARGIN_PIXELS + half_pixels, 2 * (size - ALIGNMENT_MARGIN_PIXELS) + half_pixels, 2)

    half_pixel_shifts = range(-2 * MAX_SHIFT_PIXELS, 2 * MAX_SHIFT_PIXELS + 1)
    return {
        (dy / 2, dx / 2): upsampled_luma[..., get_shifted_slice(dy, height), get_shifted_slice(dx, width)]
        for dy in half_pixel_shifts
        for dx in half_pixel_shifts
    }


def estimate_best_shift(x_hat: Tensor, x: Tensor) -> tuple[float, float]:
    """Return the shift ``(dy, dx)`` of ``x_hat`` from ``x``, in pixels, that maximizes their correlation.

    Both images are ``(1, 3, H, W)`` in [0, 1]. The shift is a multiple of 0.5, up to ``MAX_SHIFT_PIXELS`` per axis.
    """
    target = _crop_interior_luma(x)
    target, shifted_views = target - target.mean(), _build_shifted_views(x_hat)

    def compute_correlation(shift: tuple[float, float]) -> float:
        """Return the correlation of the view at ``shift`` with ``target``, up to a constant factor."""
        centered_luma = shifted_views[shift] - shifted_views[shift].mean()
        return float((centered_luma * target).sum() / (centered_luma.norm() + 1e-12))

    return max(shifted_views, key=compute_correlation)


def align_to_reference(x_hat: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``x_hat`` aligned in shift, gain and offset to the separately captured reference ``x``, and ``x``.

    Both arguments are ``(1, 3, H, W)`` in [0, 1].
    Both results are luma, repeated to three channels and cropped by ``ALIGNMENT_MARGIN_PIXELS``.
    """
    target, aligned_luma = _crop_interior_luma(x), _build_shifted_views(x_hat)[estimate_best_shift(x_hat, x)]
    centered_luma = aligned_luma - aligned_luma.mean()
    gain = (centered_luma * (target - target.mean())).sum() / (centered_luma.square().sum() + 1e-12)
    return (centered_luma * gain + target.mean()).expand(-1, 3, -1, -1), target.expand(-1, 3, -1, -1)
