"""Interprets and updates FITS headers: inherited cards, axis types and the BLANK value."""

import re
from typing import Any

import numpy as np

from realatm.media.image.axes import RGB_CHANNEL_COUNT, Axis, AxisType
from realatm.media.image.nodata import parse_nodata_value

# CTYPEn values of the FITS standard 4.0 (tables 25 and 30), and those that stacking programs write.
_TIME_CTYPE_PATTERN = re.compile(r"TIME|UTC|UT1?|TAI|TT|TDB|TCG|TCB|GPS|LOCAL|M?JD|FRAME")
_CHANNEL_CTYPE_PATTERN = re.compile(
    r"RGB|COLOU?R|BAND|FILTER|STOKES|FREQ|ENER|WAV[EN]|AWAV|LAMBDA|V(RAD|OPT|ELO)|ZOPT|FELO"
)
_TIME_UNITS = ("s", "ms", "us", "min", "h", "d")
_COLOR_SPACE_KEYWORDS = ("COLORSPC", "CSPACE")
_AXIS_KEYWORDS = ("CTYPE", "CUNIT", "CRPIX", "CRVAL", "CDELT")
"""Prefixes of the world coordinate (WCS) keywords of one axis, to which the axis number is appended."""
_UNINHERITED_KEYWORDS = ("BLANK", "NEXTEND", "EXTNAME", "EXTVER")
"""Keywords of the primary header that are not copied to an extension's header."""


def merge_primary_header(header: Any, primary_header: Any) -> Any:
    """Return a copy of an extension's ``header``, plus the ``primary_header`` cards that it does not override."""
    merged_header, inherited_cards = header.copy(), primary_header.copy(strip=True)
    for keyword in _UNINHERITED_KEYWORDS:
        inherited_cards.remove(keyword, ignore_missing=True)
    merged_header.extend(inherited_cards, unique=True)
    merged_header.remove("INHERIT", ignore_missing=True)  # the output is a primary header, where INHERIT is invalid
    return merged_header


def _get_axis_type(header: Any, axis_number: int) -> AxisType | None:
    """Return the type that ``header`` declares for the one-based ``axis_number``, or None if it declares none."""
    label = str(header.get(f"CTYPE{axis_number}", "")).strip().upper()
    if _TIME_CTYPE_PATTERN.match(label) or header.get(f"CUNIT{axis_number}") in _TIME_UNITS:
        return AxisType.TIME
    if _CHANNEL_CTYPE_PATTERN.match(label):
        return AxisType.CHANNEL
    if axis_number > 3:
        return None
    color_space = "".join(str(header.get(keyword, "")) for keyword in _COLOR_SPACE_KEYWORDS).upper()
    if "RGB" in color_space:
        return AxisType.CHANNEL
    # NUMKIN is the frame count of an Andor camera's kinetic series.
    return AxisType.TIME if color_space.startswith(("GRAY", "GREY", "MONO")) or "NUMKIN" in header else None


def read_axes(header: Any, shape: tuple[int, ...]) -> list[Axis]:
    """Return the axes of the NumPy ``shape`` that precede its rows and columns, with their types from ``header``."""
    axes = []
    for axis_number, size in zip(range(len(shape), 2, -1), shape, strict=False):
        default_type = AxisType.UNLABELED if axis_number == 3 else AxisType.TIME
        name = str(header.get(f"CTYPE{axis_number}") or f"NAXIS{axis_number}")
        axes.append(Axis(name, size, _get_axis_type(header, axis_number) or default_type))
    return axes


def label_axis(header: Any, axis_number: int, size: int, axis_type: AxisType) -> bool:
    """Update ``header`` in place, so that the one-based ``axis_number``, of length ``size``, is read as ``axis_type``.

    Return whether any of that axis's world coordinate (WCS) cards were removed.
    """
    current_type = _get_axis_type(header, axis_number)
    if current_type is axis_type or (current_type is None and size != RGB_CHANNEL_COUNT):
        return False
    keywords = [f"{keyword}{axis_number}" for keyword in _AXIS_KEYWORDS if f"{keyword}{axis_number}" in header]
    for keyword in keywords:
        del header[keyword]
    header[f"CTYPE{axis_number}"] = "TIME" if axis_type is AxisType.TIME else "RGB"
    return bool(keywords)


def _get_bzero_offset(dtype: np.dtype) -> int:
    """Return the BZERO offset with which FITS stores samples of the integer ``dtype``.

    FITS stores 8-bit integers as unsigned and wider integers as signed, so only the other types have a nonzero offset.
    """
    if dtype.itemsize == 1:
        return -128 if dtype.kind == "i" else 0
    return 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" else 0


def read_blank_value(header: Any) -> np.generic | None:
    """Return the BLANK (no-data) value in ``header`` as a scalar of the image's integer type.

    Return None if there is no valid BLANK card, or if the image is floating-point or scaled.
    """
    if isinstance(header.get("BLANK"), int) and header["BITPIX"] > 0 and header.get("BSCALE", 1) == 1:
        for kind in "iu":
            dtype = np.dtype(f"{kind}{header['BITPIX'] // 8}")
            if header.get("BZERO", 0) == _get_bzero_offset(dtype):
                return parse_nodata_value(str(header["BLANK"] + _get_bzero_offset(dtype)), dtype)
    return None


def write_blank_value(header: Any, nodata_tag: str, dtype: np.dtype) -> None:
    """Set BLANK in ``header`` to the no-data value ``nodata_tag``, if that text is a value of the integer ``dtype``."""
    if dtype.kind != "f" and (value := parse_nodata_value(nodata_tag, dtype)) is not None:
        header["BLANK"] = value.item() - _get_bzero_offset(dtype)
