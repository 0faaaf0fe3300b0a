"""Operations on flow fields: composition, inversion, affine fitting and inpainting.

A flow is ``(B, 2, h, w)``, x first. Its unit is the pixel of the image that it warps, even if its own grid is coarser.
The cell grid has one sample per ``CELL_SIZE`` × ``CELL_SIZE`` pixels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.cuda_graphs import cache_constant_tensor
from realatm.imaging import average_pool, blur_image, resize_image, warp_by_flow
from realatm.imaging.conventions import Border, WarpInterpolation
from realatm.registration.constants import CELL_SIZE, STRUCTURE_SIGMA, WIDE_SMOOTHING_SIGMA
from realatm.registration.robust_statistics import EPSILON, apply_linear_ramp

SLOPE_RIDGE_PENALTY = 0.001  # for coordinates in [-1, 1] and weights that sum to 1
INVERSION_ITERATION_COUNT = 2  # fixed-point iterations of ``invert_flow``
INPAINTING_MARGIN_ROWS = 16  # context above and below a masked region


def sample_at_flow(cell_values: Tensor, flow: Tensor, border: Border = "edge") -> Tensor:
    """Return ``cell_values`` ``(B, C, h, w)`` sampled at each cell plus ``flow`` ``(B, 2, h, w)``, in pixels.

    Both are on the cell grid. ``border`` selects the value of samples outside the grid.
    """
    return warp_by_flow(cell_values, flow / CELL_SIZE, border=border)


def compose_flows(first_flow: Tensor, second_flow: Tensor) -> Tensor:
    """Return the flow ``first_flow(p) + second_flow(p + first_flow(p))``.

    All three flows are ``(B, 2, h, w)`` on the cell grid, in pixels.
    """
    return sample_at_flow(second_flow, first_flow).add_(first_flow)


def invert_flow(flow: Tensor) -> Tensor:
    """Return the inverse of a smooth ``flow`` on the cell grid, by fixed-point iteration (Chen et al., 2008).

    Both flows are ``(B, 2, h, w)``, in pixels.
    """
    inverse_flow = -flow
    for _ in range(INVERSION_ITERATION_COUNT):
        inverse_flow = sample_at_flow(flow, inverse_flow).neg_()
    return inverse_flow


def warp_image(image: Tensor, flow: Tensor, interpolation: WarpInterpolation = "cubic") -> Tensor:
    """Return ``image`` ``(B, C, H, W)`` warped by ``flow``, which is first upsampled to the size of ``image``.

    ``flow`` ``(B, 2, h, w)`` is in pixels of ``image``. Samples outside the image are mirrored.
    """
    return warp_by_flow(image, resize_image(flow, image.shape), interpolation, "mirror")


def compute_local_mean(values: Tensor, weights: Tensor, sigma: float, factor: int = 1) -> Tensor:
    """Return the weighted local mean of ``values``, by normalized convolution (Knutsson and Westin, 1993).

    ``values`` is ``(B, C, H, W)``, ``weights`` is ``(B, 1, H, W)``, and the result is
    ``(B, C, H / factor, W / factor)``. The Gaussian's ``sigma`` is in pixels of the result.
    """
    weighted_sum = blur_image(average_pool(values * weights, factor), sigma)
    return weighted_sum / (blur_image(average_pool(weights, factor), sigma) + EPSILON)


def inpaint_flow(flow: Tensor, confidence: Tensor) -> Tensor:
    """Return ``flow`` ``(B, 2, h, w)`` blended toward its confidence-weighted local mean.

    ``confidence`` ``(B, 1, h, w)`` is in [0, 1], where 1 keeps the flow and 0 replaces it.
    """
    local_mean = compute_local_mean(flow, confidence.square() + 1e-4, WIDE_SMOOTHING_SIGMA, factor=2)
    return resize_image(local_mean, flow.shape).lerp(flow, confidence)


@cache_constant_tensor
def _build_affine_basis(height: int, width: int, device: torch.device) -> Tensor:
    """Return the basis functions 1, x and y, ``(3, height * width)``, as defined in :func:`get_affine_basis`."""
    half_size = max(height, width) / 2
    x = (torch.arange(width, device=device) + 0.5 - width / 2) / half_size
    y = (torch.arange(height, device=device) + 0.5 - height / 2) / half_size
    basis_functions = torch.broadcast_tensors(x.new_ones(()), x, y[:, None])
    return torch.stack(basis_functions).flatten(1)


def get_affine_basis(reference: Tensor) -> Tensor:
    """Return the basis functions 1, x and y, as ``(3, h * w)``, on the grid of ``reference`` ``(B, C, h, w)``.

    The origin is the center, and the longer axis ranges from -1 to 1.
    """
    return _build_affine_basis(reference.shape[2], reference.shape[3], reference.device)


@cache_constant_tensor
def _build_ridge_matrix(device: torch.device) -> Tensor:
    """Return the 3×3 ridge penalty on the affine slopes, which limits extrapolation from a small textured region."""
    return torch.diag(torch.tensor([0, SLOPE_RIDGE_PENALTY, SLOPE_RIDGE_PENALTY], device=device))


def _invert_symmetric_matrices(matrices: Tensor) -> Tensor:
    """Return the inverses of ``matrices`` ``(B, 3, 3)`` by Cramer's rule, which needs no GPU synchronization."""
    adjugate = torch.linalg.cross(matrices.roll(-1, 1), matrices.roll(-2, 1))
    return adjugate / (adjugate[:, :1] @ matrices[:, :, :1])


def fit_affine(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted least-squares coefficients ``(B, C, 3)`` of :func:`get_affine_basis` for each channel.

    ``values`` is ``(B, C, h, w)`` and ``weights`` is ``(B, 1, h, w)``.
    """
    basis = get_affine_basis(values)
    weights = weights.flatten(2) + 1e-6
    weighted_basis = basis * (weights / weights.sum(2, keepdim=True))
    normal_matrix = weighted_basis @ basis.T + _build_ridge_matrix(values.device)
    projection = _invert_symmetric_matrices(normal_matrix) @ weighted_basis
    return values.flatten(2) @ projection.mT


def evaluate_affine(coefficients: Tensor, reference: Tensor) -> Tensor:
    """Return the values ``(B, C, h, w)`` of :func:`fit_affine`'s ``coefficients`` on the grid of ``reference``.

    ``coefficients`` is ``(B, C, 3)``. Only the grid size ``(h, w)`` and the device of ``reference`` are used.
    """
    return (coefficients @ get_affine_basis(reference)).unflatten(2, reference.shape[2:])


def find_row_bands(mask: Tensor, margin: int) -> list[slice]:
    """Return the contiguous row ranges within ``margin`` rows of a nonzero pixel of ``mask`` ``(1, 1, H, W)``.

    Overlays occupy few rows, so processing only these ranges saves time.
    """
    dilated_rows = F.max_pool1d(mask[0].amax(2), 2 * margin + 1, 1, margin)[0]
    boundaries = F.pad(dilated_rows > 0, (1, 1)).diff().nonzero().view(-1, 2)
    return [slice(start, stop) for start, stop in boundaries.tolist()]


def inpaint_mask(image: Tensor, mask: Tensor) -> Tensor:
    """Return a copy of ``image`` ``(B, C, H, W)``, inpainted from its surroundings where ``mask`` is 1.

    ``mask`` is ``(1, 1, H, W)``, in [0, 1].
    """
    image = image.clone()
    for rows in find_row_bands(mask, INPAINTING_MARGIN_ROWS):
        band, validity_mask = image[:, :, rows], 1 - mask[:, :, rows]
        fine_mean = compute_local_mean(band, validity_mask, STRUCTURE_SIGMA, factor=2)
        coarse_mean = compute_local_mean(band, validity_mask + 1e-6, WIDE_SMOOTHING_SIGMA, factor=8)
        fine_weight = apply_linear_ramp(blur_image(average_pool(validity_mask, 2), STRUCTURE_SIGMA), 0, 0.1)
        fill = resize_image(coarse_mean, fine_mean.shape).lerp(fine_mean, fine_weight)
        band.lerp_(resize_image(fill, band.shape), mask[:, :, rows])
    return image
