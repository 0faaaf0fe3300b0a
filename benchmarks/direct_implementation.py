"""The speed baseline: a direct implementation of the paper, in eager fp32 PyTorch with the default memory format."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.networks.ddf import apply_ddf_unfold, use_ddf_backend
from realatm.optics.psf import PSF_RADIUS


def apply_direct_blur(x: Tensor, kernels: Tensor, weights: Tensor, _: int) -> Tensor:
    """Return ``x`` convolved with each 33×33 PSF in ``kernels`` and mixed per pixel by the interpolated ``weights``.

    ``x`` and the result are ``(B, C, H, W)``. ``kernels`` is ``(K, 33, 33)`` for ``K`` basis kernels, and ``weights``
    is ``(B, K, rows, columns)`` on a coarse lattice. Frames are processed one at a time to bound memory.
    """
    frames = []
    for frame, node_weights in zip(F.pad(x, [PSF_RADIUS] * 4, "reflect"), weights, strict=True):
        pixel_weights = F.interpolate(node_weights[None], x.shape[2:], mode="bilinear", align_corners=True)
        frames.append((F.conv2d(frame[:, None], kernels[:, None]) * pixel_weights).sum(1))
    return torch.stack(frames)


@contextmanager
def use_direct_implementation() -> Iterator[None]:
    """Make networks and simulators use the direct implementation within this context."""
    contiguous_format = patch.object(torch, "channels_last", torch.contiguous_format)
    pytorch_operators = patch("realatm.imaging.opencv.supports_tensor", lambda _: False)
    direct_blur = patch("realatm.optics.simulator.apply_varying_blur", apply_direct_blur)
    with use_ddf_backend(apply_ddf_unfold), contiguous_format, pytorch_operators, direct_blur:
        yield
