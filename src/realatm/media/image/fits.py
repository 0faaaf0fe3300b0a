"""Reads and writes FITS images and cubes with astropy. Rows are stored bottom-up, unless ROWORDER is TOP-DOWN."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from realatm.errors import InputError, require_extra
from realatm.media import bayer
from realatm.media.frame import Frame, validate_size
from realatm.media.image.axes import RGB_CHANNEL_COUNT, AxisLayout, AxisType, PlaneAxis, resolve_axes
from realatm.media.image.metadata.fits_header import (
    label_axis,
    merge_primary_header,
    read_axes,
    read_blank_value,
    write_blank_value,
)
from realatm.media.image.samples import convert_to_frame, denormalize_frame
from realatm.media.image.value_range import ValueRange

_DATA_DEPENDENT_KEYWORDS = ("BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")
"""Header keywords that describe the input's samples, and are therefore removed from the output."""
_BAYER_KEYWORDS = ("BAYERPAT", "XBAYROFF", "YBAYROFF")


def _import_astropy_fits() -> Any:
    """Return ``astropy.io.fits`` with its warnings disabled, or raise InputError if astropy is not installed."""
    require_extra("astropy", "fits")
    from astropy.io import fits
    from astropy.utils.exceptions import AstropyWarning

    # Capture programs write nonconforming headers, and a truncated file raises an error when it is read.
    warnings.filterwarnings("ignore", category=AstropyWarning)
    return fits


@contextmanager
def _open_image_hdu(path: Path) -> Iterator[tuple[Any, Any, bool]]:
    """Open the FITS file ``path``, and yield ``(image_hdu, header, has_other_data)``.

    ``image_hdu`` is the first header-data unit (HDU) with at least two axes. ``header`` is a copy of that HDU's header,
    merged with the primary header. ``has_other_data`` is whether another HDU contains data.
    """
    with _import_astropy_fits().open(path, memmap=False) as hdus:
        image_hdus = [hdu for hdu in hdus if hdu.is_image and len(hdu.shape) >= 2]
        if not image_hdus:
            raise InputError(f"{path} contains no image HDU with at least 2 axes; pass a FITS image or cube")
        image_hdu = image_hdus[0]
        validate_size(image_hdu.shape[-1], image_hdu.shape[-2], path)
        is_compressed = hasattr(image_hdu, "tile_shape")
        if image_hdu.fileinfo()["datLoc"] + image_hdu.size > path.stat().st_size and not is_compressed:
            raise InputError(
                f"{path} is truncated: it has {path.stat().st_size:,} bytes, but its header declares "
                f"{image_hdu.size:,} bytes of image data; copy it again"
            )
        header = image_hdu.header
        header = header.copy() if image_hdu is hdus[0] else merge_primary_header(header, hdus[0].header)
        yield image_hdu, header, sum(hdu.size > 0 for hdu in hdus) > 1


def _list_frame_indices(
    shape: tuple[int, ...], header: Any, plane_axis: PlaneAxis | None, path: Path
) -> tuple[list[tuple[int | slice, ...]], AxisLayout]:
    """Return one NumPy index tuple per frame of a FITS array of ``shape``, and the layout of the array's axes.

    Each tuple covers the axes before the rows and columns, and has ``slice(None)`` for the RGB axis. ``plane_axis``
    overrides the axis types in ``header``, and ``path`` is for error messages.
    """
    axes = read_axes(header, shape)
    if shape[-1] == RGB_CHANNEL_COUNT < shape[0] and axes and axes[-1].type is AxisType.UNLABELED and not plane_axis:
        raise InputError(f"{path} has NAXIS1=3, which suggests interleaved RGB; save it with the channels on NAXIS3")
    layout = resolve_axes(axes, plane_axis, path)
    ranges = [[slice(None)] if index == layout.color_index else range(axis.size) for index, axis in enumerate(axes)]
    return list(product(*ranges)), layout


def count_frames(path: Path, plane_axis: PlaneAxis | None = None) -> int:
    """Return the number of frames in the first image HDU of ``path``. ``plane_axis`` overrides its axis types."""
    with _open_image_hdu(path) as (image_hdu, header, _):
        return len(_list_frame_indices(image_hdu.shape, header, plane_axis, path)[0])


def _is_bottom_up(header: Any) -> bool:
    """Return whether the bottom row is stored first, which is the default unless ROWORDER is TOP-DOWN."""
    return header.get("ROWORDER") != "TOP-DOWN"


def _demosaic_bayer_frame(frame: Frame, header: Any) -> Frame:
    """Return ``frame``, whose rows are in file order, demosaiced if it is gray and ``header`` has a valid BAYERPAT."""
    pattern = str(header.get("BAYERPAT", "")).strip()
    if pattern not in bayer.BAYER_PATTERNS or frame.pixels.shape[2] != 1:
        return frame
    offsets = [int(header.get(keyword, 0)) for keyword in ("YBAYROFF", "XBAYROFF")]
    if header.get("ROWORDER") == "BOTTOM-UP":  # the pattern refers to the top row, which is stored last
        offsets[0] += len(frame.pixels) - 1
    shifted_pattern = np.roll(np.reshape(list(pattern), (2, 2)), offsets, (0, 1))
    return bayer.demosaic_frame(frame, "".join(shifted_pattern.flat))


def read_frames(
    path: Path, start_index: int = 0, value_range: ValueRange | None = None, plane_axis: PlaneAxis | None = None
) -> Iterator[Frame]:
    """Yield the frames of the first image HDU. The parameters are those of :func:`formats.read_pages`."""
    with _open_image_hdu(path) as (image_hdu, header, has_other_data):
        indices, layout = _list_frame_indices(image_hdu.shape, header, plane_axis, path)
        blank_value, header_text = read_blank_value(header), header.tostring()
        nodata_tag = "" if blank_value is None else str(blank_value)
        dropped_metadata = ("further FITS extensions",) if has_other_data else ()
        for index in indices[start_index:]:
            planes = image_hdu.section[(*index, ...)]
            if blank_value is not None:  # astropy has converted the integers to floats, with NaN for BLANK
                planes = np.where(np.isnan(planes), blank_value, np.nan_to_num(planes).astype(blank_value.dtype))
            samples = planes[..., None] if planes.ndim == 2 else np.moveaxis(planes, 0, 2)
            frame = _demosaic_bayer_frame(convert_to_frame(samples, None, value_range, nodata_tag), header)
            if _is_bottom_up(header):
                frame = frame.transform_arrays(np.flipud)
            yield replace(frame, fits_header=header_text, dropped_metadata=dropped_metadata, notes=layout.notes)


def _convert_to_planes(frame: Frame, header: Any) -> np.ndarray:
    """Return the samples of ``frame`` in the file's units, ``(H, W)`` or ``(3, H, W)``, in ``header``'s row order."""
    pixels = denormalize_frame(frame).pixels
    if frame.missing is not None and frame.nodata_tag and pixels.dtype.kind == "f":
        pixels = np.where(frame.missing.mask, np.nan, pixels)  # the only no-data value of floating-point FITS
    pixels = pixels[::-1] if _is_bottom_up(header) else pixels
    return pixels[..., 0] if pixels.shape[2] == 1 else np.moveaxis(pixels, 2, 0)


def write_frames(path: Path, frames: Iterable[Frame], frame_count: int | None) -> list[str]:
    """Write ``frames`` to ``path`` as one image or a cube, and return the names of the dropped metadata.

    ``frame_count`` is unused, and exists to match the signature of :func:`tiff.write_frames`.
    """
    fits = _import_astropy_fits()
    with TemporaryFile(dir=path.parent) as spool_file:  # a cube may not fit in memory
        dropped_metadata: list[str] = []
        for written_count, frame in enumerate(frames, 1):
            if written_count == 1:
                first_frame, header = frame, fits.Header.fromstring(frame.fits_header)
            planes = _convert_to_planes(frame, header)
            spool_file.write(planes.tobytes())
            if frame.fits_header != first_frame.fits_header:
                dropped_metadata.append("the FITS headers of later frames")
            if frame.nodata_tag and (planes.dtype.kind == "f" or frame.nodata_tag != first_frame.nodata_tag):
                dropped_metadata.append(f"the no-data value {frame.nodata_tag}")
        spool_file.flush()
        shape = planes.shape if written_count == 1 else (written_count, *planes.shape)
        dropped_metadata += ["EXIF data"] * bool(frame.exif) + ["the colour profile"] * bool(frame.icc)
        axis_types = [AxisType.CHANNEL] * (planes.ndim == 3) + [AxisType.TIME] * (written_count > 1)
        for axis_number, axis_type in enumerate(axis_types, 3):
            if label_axis(header, axis_number, shape[-axis_number], axis_type):
                dropped_metadata.append(f"the coordinates of NAXIS{axis_number}")
        is_resized = (header.get("NAXIS2"), header.get("NAXIS1")) != planes.shape[-2:]
        if is_resized and "CRPIX1" in header:
            dropped_metadata.append("the sky coordinates")
            for keyword_pattern in ("CRPIX1*", "CRPIX2*", "CRVAL1*", "CRVAL2*", "CTYPE1*", "CTYPE2*"):
                del header[keyword_pattern]
        for keyword in _DATA_DEPENDENT_KEYWORDS + _BAYER_KEYWORDS * (planes.ndim == 3):
            header.remove(keyword, ignore_missing=True)
        header.strip()
        write_blank_value(header, first_frame.nodata_tag, planes.dtype)
        data = np.memmap(spool_file, planes.dtype, "r+", shape=shape)
        fits.PrimaryHDU(data, header).writeto(path, overwrite=True, output_verify="silentfix+ignore")
    return list(dict.fromkeys(dropped_metadata))
