"""Identifies the time axis and the color axis of a TIFF stack or a FITS cube."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Literal

from realatm.errors import InputError

PlaneAxis = Literal["color", "time"]
"""The value of ``--plane-axis``: whether a file's planes are RGB channels or frames, regardless of its metadata."""
RGB_CHANNEL_COUNT = 3


class AxisType(Enum):
    """The meaning of an axis, according to the file's metadata."""

    TIME = auto()
    CHANNEL = auto()
    UNLABELED = auto()
    """An axis without a label that is read as RGB if it has three planes, such as NAXIS3 of a FITS cube."""


@dataclass(frozen=True)
class Axis:
    """An array axis other than the rows and columns, with ``size`` planes. ``name`` identifies the axis in messages."""

    name: str
    size: int
    type: AxisType


@dataclass(frozen=True)
class AxisLayout:
    """Identifies which of a file's axes, other than its rows and columns, holds the RGB channels.

    Args:
        color_index: The index of the RGB axis, or None if there is none. The remaining axes index the frames.
        notes: Messages for the user on assumptions about unlabeled axes.
    """

    color_index: int | None = None
    notes: tuple[str, ...] = ()


def resolve_axes(axes: Sequence[Axis], override: PlaneAxis | None, path: Path, is_gray: bool = True) -> AxisLayout:
    """Return the layout that identifies the RGB axis among ``axes``, a file's axes other than rows and columns.

    Args:
        override: The value of ``--plane-axis``, which takes precedence over the axis types.
        path: The file, for error messages.
        is_gray: Whether each plane has a single channel.

    Raises:
        InputError: If the non-RGB axes are not one time series, or if ``override`` is ``"color"`` and no axis of a
            gray stack has three planes.
    """
    nonsingleton_axes = {index: axis for index, axis in enumerate(axes) if axis.size > 1}
    if override == "time" and len(nonsingleton_axes) == 1:
        return AxisLayout()
    candidates = [
        index
        for index, axis in nonsingleton_axes.items()
        if is_gray and axis.size == RGB_CHANNEL_COUNT and (axis.type is not AxisType.TIME or override == "color")
    ]
    color_index = max(candidates, key=lambda index: (axes[index].type is AxisType.CHANNEL, index), default=None)
    frame_axes = [axis for index, axis in nonsingleton_axes.items() if index != color_index]
    if len(frame_axes) > 1 or any(axis.type is AxisType.CHANNEL for axis in frame_axes):
        sizes = ", ".join(f"{axis.name}={axis.size}" for axis in nonsingleton_axes.values())
        remedy = ", or pass --plane-axis time if they are frames" if len(nonsingleton_axes) == 1 else ""
        raise InputError(
            f"{path} has planes ({sizes}) that are not one gray or RGB time series; "
            f"save each channel or slice as a separate file{remedy}"
        )
    if override == "color" and color_index is None and is_gray and nonsingleton_axes:
        raise InputError(
            f"--plane-axis color needs an axis of {RGB_CHANNEL_COUNT} planes, and {path} has none "
            f"({frame_axes[0].name}={frame_axes[0].size}); omit --plane-axis"
        )
    if color_index is None or override or axes[color_index].type is AxisType.CHANNEL:
        return AxisLayout(color_index)
    remedy = "; pass --plane-axis time if they are frames" if len(nonsingleton_axes) == 1 else ""
    return AxisLayout(color_index, (f"its 3 unlabeled planes were read as RGB{remedy}",))
