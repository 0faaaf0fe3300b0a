"""The DDF layer, which predicts its filters from its input, and the bottleneck block that contains it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from realatm.networks.ddf.operator import apply_ddf, uses_numba

FILTER_INIT_STD = math.sqrt(2) / 3  # the standard deviation of He initialization for nine taps
VARIANCE_EPSILON = 1e-5  # added to the variance of a filter's taps


def standardize_filters(taps: Tensor) -> Tensor:
    """Return ``taps`` ``(B, 9, H, W)`` with zero mean and unit unbiased standard deviation along axis 1.

    A uniform region makes all taps equal, so this computes in at least float32 and adds ``VARIANCE_EPSILON`` to the
    variance.

    Example:
        >>> standardize_filters(torch.ones(1, 9, 1, 1, dtype=torch.float16)).abs().sum()
        tensor(0.)
    """
    taps = taps.to(torch.promote_types(taps.dtype, torch.float32))
    if taps.is_cpu and taps.requires_grad:  # layer_norm has the fastest backward pass on a CPU, but is slow on a GPU
        scale = taps.new_full((9,), math.sqrt(8 / 9))
        return F.layer_norm(taps.permute(0, 2, 3, 1), (9,), scale, eps=VARIANCE_EPSILON * 8 / 9).permute(0, 3, 1, 2)
    if uses_numba(taps):
        from realatm.networks.ddf.kernels import standardize_filters_numba

        return standardize_filters_numba(taps, VARIANCE_EPSILON)
    centered_taps = taps - taps.mean(1, keepdim=True)
    standardized_taps = centered_taps * (
        1 / (centered_taps.square().sum(1, keepdim=True) / 8 + VARIANCE_EPSILON).sqrt()
    )
    return standardized_taps.contiguous(memory_format=torch.channels_last)


class DDF(nn.Module):
    """A dynamic depthwise 3×3 filter: the product of a per-pixel filter and a per-channel filter."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        hidden_size = max(channel_count // 5, 1)
        self.spatial = nn.Conv2d(channel_count, 9, 1)
        self.channel = nn.Sequential(
            nn.Linear(channel_count, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 9 * channel_count)
        )
        self.scale = nn.Parameter(torch.randn(channel_count, 9) * FILTER_INIT_STD)

    def forward(self, x: Tensor, global_average: Tensor) -> Tensor:
        """Return the filtered features ``x`` ``(B, C, H, W)``.

        ``global_average`` ``(B, C)`` is the spatial mean of ``x`` over the full frame, so all tiles share one value.
        """
        spatial_filters = standardize_filters(self.spatial(x))
        channel_filters = (
            standardize_filters(self.channel(global_average).unflatten(1, (-1, 9)).mT[..., None])[..., 0].mT
            * self.scale
        )
        # The spatial filters' gain is cheaper to apply to the channel filters.
        return apply_ddf(x, spatial_filters, channel_filters * FILTER_INIT_STD)


class Bottleneck(nn.Module):
    """A residual block of a 1×1 convolution, a DDF layer and another 1×1 convolution.

    It has no BatchNorm, whose statistics would mix the synthetic and real domains and diverge between ranks.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(channel_count, channel_count // 4, 1)
        self.filter = DDF(channel_count // 4)
        self.up = nn.Conv2d(channel_count // 4, channel_count, 1)

    def forward(self, x: Tensor, global_average: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the output, of the shape of ``x`` ``(B, C, H, W)``, and the ``global_average`` that was used.

        ``global_average`` ``(B, C/4)`` is the spatial mean of the DDF layer's input over the full frame. If it is None,
        it is computed from ``x``.
        """
        hidden_features = self.down(x).relu_()
        global_average = hidden_features.mean((2, 3)) if global_average is None else global_average
        return self.up(self.filter(hidden_features, global_average).relu()).add_(x), global_average
