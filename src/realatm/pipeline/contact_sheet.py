"""Labeled contact sheets that compare several ``--amount`` values, or show the split-half check of a still."""

import math
from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from realatm.media.aspect import resample_to_square_pixels
from realatm.media.color import convert_to_srgb
from realatm.media.frame import Frame, from_float
from realatm.media.info import ignore_message
from realatm.pipeline.frame_reader import replace_rgb
from realatm.pipeline.preview import Preview
from realatm.restoration.verification import SplitHalfConsistency
from realatm.tensors import as_array, as_batch

PREVIEW_AMOUNTS = (0.25, 0.5, 1.0, 1.5, 2.0)
PANEL_SPACING = 4  # pixels
MIN_FONT_SIZE = 14  # pixels
PANEL_WIDTH_TO_FONT_SIZE_RATIO = 32  # so that the labels of a large sheet are legible when it is scaled down


def convert_for_display(frame: Frame) -> Frame:
    """Return ``frame`` as 8-bit SDR pixels, with no metadata but its ICC profile."""
    srgb_frame = convert_to_srgb(frame).with_bit_depth(8)
    return Frame(srgb_frame.pixels, icc=srgb_frame.icc)


def render_amounts_sheet(
    preview: Preview, amounts: Iterable[float] = PREVIEW_AMOUNTS, pixel_aspect_ratio: Fraction | None = None
) -> Frame:
    """Return a contact sheet of the selected frame of ``preview`` and its result at each of ``amounts`` (0 to 2).

    ``pixel_aspect_ratio`` is the width of an input pixel over its height, or None for square pixels.
    """
    index = preview.selected_index
    results = {f"--amount {amount:g}": preview.get_restored_frame(index, amount) for amount in sorted(amounts)}
    return _render_sheet({"input": preview.get_input_frame(index)} | results, 3, pixel_aspect_ratio)


def render_verification_sheet(
    input_frame: Frame, still: Tensor, consistency: SplitHalfConsistency, pixel_aspect_ratio: Fraction | None = None
) -> Frame:
    """Return a contact sheet of the result of each half of a clip, ``still``, and where the two halves disagree.

    Args:
        input_frame: A frame of the clip, which supplies the color space.
        still: The result of the whole clip, float RGB ``(1, 3, H, W)`` in [0, 1].
        consistency: The half stacks' results and their disagreement map.
        pixel_aspect_ratio: The width of an input pixel over its height, or None for square pixels.
    """
    display_frame = convert_for_display(replace_rgb(input_frame, still))
    highlight_image = consistency.highlight_disagreement(as_batch(display_frame.rgb).to(still.device))
    panels = {
        "first half": replace_rgb(input_frame, consistency.first),
        "second half": replace_rgb(input_frame, consistency.second),
        "whole clip": display_frame,
        f"red: halves disagree ({1 - consistency.agreement:.0%})": Frame(from_float(as_array(highlight_image))),
    }
    return _render_sheet(panels, 2, pixel_aspect_ratio)


def _render_sheet(frames_by_label: dict[str, Frame], column_count: int, pixel_aspect_ratio: Fraction | None) -> Frame:
    """Return an 8-bit grid of the equally sized ``frames_by_label`` at full resolution, each below its label.

    The grid has ``column_count`` columns. Frames are resampled from ``pixel_aspect_ratio`` to square pixels.
    """
    panels = {
        label: resample_to_square_pixels(convert_for_display(frame), pixel_aspect_ratio, ignore_message)
        for label, frame in frames_by_label.items()
    }
    first_panel = next(iter(panels.values()))
    is_grayscale = all(panel.pixels.shape[2] == 1 for panel in panels.values())
    height, width = first_panel.pixels.shape[:2]
    font_size = max(width // PANEL_WIDTH_TO_FONT_SIZE_RATIO, MIN_FONT_SIZE)
    label_height = font_size * 3 // 2
    cell_width = max(width, font_size * max(map(len, panels)) * 2 // 3) + PANEL_SPACING
    cell_height = label_height + height + PANEL_SPACING
    row_count = math.ceil(len(panels) / column_count)
    sheet_size = column_count * cell_width - PANEL_SPACING, row_count * cell_height - PANEL_SPACING
    sheet = Image.new("L" if is_grayscale else "RGB", sheet_size)
    for index, (label, panel) in enumerate(panels.items()):
        left = index % column_count * cell_width
        top = index // column_count * cell_height
        ImageDraw.Draw(sheet).text(
            (left + PANEL_SPACING, top + label_height // 2), label, "white", anchor="lm", font_size=font_size
        )
        sheet.paste(Image.fromarray(panel.samples), (left, top + label_height))
    is_profile_valid = is_grayscale == (first_panel.pixels.shape[2] == 1)
    return Frame(np.atleast_3d(np.array(sheet)), icc=first_panel.icc if is_profile_valid else None)
