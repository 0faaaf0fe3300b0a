"""Converts between the ``(H, W, C)`` pixel arrays of ``media`` and the ``(B, C, H, W)`` tensors of other packages."""

import numpy as np
import torch
from torch import Tensor

from realatm.errors import InputError
from realatm.imaging import compute_luma


def as_batch(frame: np.ndarray) -> Tensor:
    """Return ``frame`` ``(H, W, C)`` as a tensor ``(1, C, H, W)`` with the same dtype and values.

    The tensor shares the memory of a contiguous ``frame``.
    """
    return torch.from_numpy(np.ascontiguousarray(frame))[None].permute(0, 3, 1, 2)


def as_array(batch: Tensor) -> np.ndarray:
    """Return the first image of ``batch`` ``(B, C, H, W)`` as a contiguous array ``(H, W, C)`` of the same dtype."""
    return batch[0].permute(1, 2, 0).contiguous().cpu().numpy()


def pixels_to_planes(pixels: Tensor, device: torch.device | None = None) -> Tensor:
    """Return ``pixels`` ``(H, W, 1 or 3)`` as a new float32 RGB tensor ``(1, 3, H, W)`` in [0, 1].

    Integer samples are divided by their dtype's maximum, and float samples keep their values.
    The result is on ``device``, or on the device of ``pixels`` if ``device`` is None.
    """
    if pixels.is_cpu and device is not None and device.type == "cuda":
        pixels = pixels.pin_memory().to(device, non_blocking=True)  # a blocking copy would wait for all queued work
    planes = pixels.to(device or pixels.device)[None].permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
    planes = planes.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return planes if pixels.is_floating_point() else planes.mul_(1 / torch.iinfo(pixels.dtype).max)


def planes_to_pixels(planes: Tensor, template: Tensor) -> Tensor:
    """Return ``planes`` ``(1, 3, H, W)`` as CPU pixels ``(H, W, C)`` with the dtype and channel count of ``template``.

    ``template`` is pixels ``(H, W, 1 or 3)``. Values are clipped to [0, 1] first, and a non-finite value raises
    ``InputError``. This is the inverse of :func:`pixels_to_planes`.
    """
    if not planes.sum().isfinite():
        raise InputError(
            f"the restored frame is not finite (its values sum to {planes.sum().item():g}), so nothing was written; "
            "the model is corrupt, pass another --model"
        )
    values = (planes if template.shape[2] == 3 else compute_luma(planes))[0].clamp(0, 1)
    if not template.is_floating_point():
        values.mul_(torch.iinfo(template.dtype).max).add_(0.5)  # the cast truncates
    return torch.stack(values.to(template.dtype).unbind(), 2).cpu()
