"""Runs the generator on frames of any size, in overlapping tiles that leave no seams."""

from itertools import pairwise, product
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.networks import BaseGenerator
from realatm.networks.conditioning import FUSED_CHANNELS

MIN_UNPADDED_SIZE = 16  # pixels; a smaller height or width is padded at both ends


def _split_axis(size: int, tile_size: int, multiple: int) -> list[tuple[int, int]]:
    """Return ``(start, stop)`` ranges of nearly equal length, at most about ``tile_size``, aligned to ``multiple``.

    The ranges cover an axis of ``size``. All values are in pixels.
    """
    tile_count = -(-size // max(tile_size, multiple))
    return list(pairwise(multiple * (size // multiple * index // tile_count) for index in range(tile_count + 1)))


def pad_to_multiple(y: Tensor, multiple: int) -> tuple[Tensor, int, int]:
    """Return ``y`` replicate-padded to a height and width divisible by ``multiple``, and the top and left padding.

    ``y`` is ``(B, C, H, W)``, and ``multiple`` and the padding are in pixels.

    An axis shorter than ``MIN_UNPADDED_SIZE`` is padded at both ends. Otherwise every pixel would be adjacent to the
    convolutions' zero padding, which changes the brightness.
    """
    height, width = y.shape[2:]
    top, left = (2 * cast(int, torch.sym_max(MIN_UNPADDED_SIZE - size, 0)) for size in (height, width))
    padded_height, padded_width = (
        (size + multiple - 1) // multiple * multiple for size in (height + 2 * top, width + 2 * left)
    )
    return F.pad(y, (left, padded_width - width - left, top, padded_height - height - top), "replicate"), top, left


def run_tiled(generator: BaseGenerator, y: Tensor, tile_size: int) -> Tensor:
    """Return ``generator(y)``, computed in tiles of about ``tile_size`` pixels that overlap by its receptive field.

    ``y`` is RGB ``(B, 3, H, W)`` in about [0, 1] or the ``(B, 9, H, W)`` channels of ``networks.conditioning``, of any
    height and width. The result is unclamped RGB ``(B, 3, H, W)`` on the same intensity scale.
    """
    (height, width), multiple, radius = y.shape[2:], generator.multiple, generator.reach or 0
    if height % multiple or width % multiple or min(height, width) < MIN_UNPADDED_SIZE:
        padded_y, top, left = pad_to_multiple(y, multiple)
        return run_tiled(generator, padded_y, tile_size)[..., top : top + height, left : left + width]
    if height * width <= generator.get_max_untiled_area(tile_size):
        return generator(y)
    restore_tile = generator.build_tile_function(y)
    x_hat = torch.empty_like(y[:, FUSED_CHANNELS])
    tile_ranges = product(_split_axis(height, tile_size, multiple), _split_axis(width, tile_size, multiple))
    for (top, bottom), (left, right) in tile_ranges:
        top_margin, left_margin = min(top, radius), min(left, radius)
        tile = y[..., top - top_margin : bottom + radius, left - left_margin : right + radius]
        tile = restore_tile(tile)
        x_hat[..., top:bottom, left:right] = tile[
            ..., top_margin : top_margin + bottom - top, left_margin : left_margin + right - left
        ]
    return x_hat
