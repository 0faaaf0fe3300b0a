"""Reads and writes TIFF files. tifffile decodes grayscale and RGB of any dtype, and Pillow the other color models."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TiffPage

from realatm.media.frame import Frame, get_max_value, scale_to_uint16, validate_size
from realatm.media.image import pillow
from realatm.media.image.axes import RGB_CHANNEL_COUNT, PlaneAxis
from realatm.media.image.metadata.tiff_exif import (
    DIRECTORY_TAGS,
    PLACEHOLDER_TAGS,
    TEXT_TAGS,
    append_exif_directories,
    get_byte_order,
    read_page_exif,
)
from realatm.media.image.nodata import parse_nodata_value
from realatm.media.image.samples import convert_to_frame, denormalize_frame
from realatm.media.image.tiff_layout import read_tiff_layout
from realatm.media.image.value_range import ValueRange

_MAX_CLASSIC_TIFF_BYTES = 3 << 30  # below the 4 GiB limit of classic TIFF, which more programs support than BigTIFF
_DROPPED_TAG_NAMES = {
    "XMP": "XMP data",
    "IPTCNAA": "IPTC data",
    "GDAL_METADATA": "GDAL metadata",
    **dict.fromkeys(("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag"), "GeoTIFF tags"),
}
"""For each TIFF tag that is not copied, its description in the list of dropped metadata."""
_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_NODATA_TAG = tifffile.TIFF.TAGS["GDAL_NODATA"]


def _open_tiff(path: Path) -> tifffile.TiffFile:
    return tifffile.TiffFile(path, _multifile=False)  # OME metadata may name other files, which are not opened


def count_frames(path: Path, plane_axis: PlaneAxis | None = None) -> int:
    """Return the number of frames in the TIFF file ``path``. ``plane_axis`` overrides its axis labels."""
    with _open_tiff(path) as tiff:
        return len(read_tiff_layout(tiff, plane_axis, path).frames)


def _unpremultiply_alpha(color: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return premultiplied ``color``, ``(H, W, C)``, as straight color of the same shape and dtype.

    ``alpha`` is ``(H, W, 1)``, in the full range of an unsigned dtype or in [0, 1]. Transparent pixels become 0.
    """
    opacity = alpha / np.float32(get_max_value(alpha.dtype))
    straight_color = np.divide(color, opacity, out=np.zeros(color.shape, np.float32), where=opacity > 0)
    if color.dtype.kind == "u":
        straight_color = np.rint(straight_color).clip(0, get_max_value(color.dtype))
    return straight_color.astype(color.dtype)


def _expand_packed_samples(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    """Return unsigned ``samples`` of any shape as full-range uint16 if ``page`` has a packed bit depth, such as 12.

    Other samples are returned unchanged.
    """
    if samples.dtype.kind in "ub" and isinstance(page.bitspersample, int) and page.bitspersample not in (8, 16, 32, 64):
        return scale_to_uint16(samples, page.bitspersample)
    return samples


def _convert_to_min_is_black(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    """Return ``samples`` of any shape, inverted if ``page`` stores white as 0, and otherwise unchanged."""
    return get_max_value(samples.dtype) - samples if page.photometric == PHOTOMETRIC.MINISWHITE else samples


def _read_nodata_tag(page: TiffPage, dtype: np.dtype) -> str:
    """Return the no-data value in the GDAL_NODATA tag of ``page`` as text, or an empty string if there is no tag.

    ``dtype`` is the type of the stored samples. The value is converted like those samples: a packed bit depth is scaled
    to 16 bits, and a white-is-zero page is inverted.
    """
    text = str(page.tags.valueof(_NODATA_TAG, "")).strip()
    if (value := parse_nodata_value(text, dtype)) is None or np.isnan(value):
        return text
    (converted_value,) = _convert_to_min_is_black(_expand_packed_samples(np.array([value]), page), page)
    return text if converted_value == value else str(converted_value)


def _decode_with_tifffile(pages: tuple[TiffPage, ...], value_range: ValueRange | None) -> Frame:
    """Decode one grayscale, RGB or palette page, or three ``pages`` of one channel each, to a frame.

    ``value_range`` normalizes the samples to [0, 1], as in :func:`convert_to_frame`. The orientation is not applied.
    """
    page = pages[0]
    planes = [plane for channel_page in pages for plane in channel_page.asarray(squeeze=False)[:, 0]]
    samples = planes[0] if len(planes) == 1 else np.concatenate(planes, -1)
    if page.photometric == PHOTOMETRIC.PALETTE and len(pages) == 1:
        return Frame(page.colormap.T[samples[..., 0]])  # type: ignore[union-attr]
    nodata_tag = _read_nodata_tag(page, samples.dtype)
    samples = _expand_packed_samples(samples, page)
    # GDAL writes three bands of more than 8 bits as gray with two unspecified extra samples.
    has_three_bands = page.photometric in _GRAY_PHOTOMETRICS and page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,) * 2
    is_gray = page.photometric in _GRAY_PHOTOMETRICS and len(pages) == 1 and not has_three_bands
    color, extra_samples = np.split(samples, [1 if is_gray else RGB_CHANNEL_COUNT], axis=2)
    extra_sample_type = page.extrasamples[0] if page.extrasamples else EXTRASAMPLE.UNASSALPHA
    alpha = extra_samples[..., :1] if extra_samples.size and extra_sample_type != EXTRASAMPLE.UNSPECIFIED else None
    if alpha is not None and extra_sample_type == EXTRASAMPLE.ASSOCALPHA:
        color = _unpremultiply_alpha(color, alpha)
    frame = convert_to_frame(_convert_to_min_is_black(color, page), alpha, value_range, nodata_tag)
    dropped_metadata = ("extra channels",) if extra_samples.shape[2] > (alpha is not None) else ()
    notes = ("its 3 bands were read as RGB",) if has_three_bands else ()
    return replace(frame, dropped_metadata=dropped_metadata, notes=notes)


def _is_pillow_required(page: TiffPage) -> bool:
    """Return whether the color model of ``page`` needs a conversion that tifffile does not perform."""
    if page.photometric == PHOTOMETRIC.YCBCR:  # the JPEG decoder returns RGB
        return page.compression != COMPRESSION.JPEG
    if page.photometric == PHOTOMETRIC.PALETTE or page.bitspersample == 1:
        return page.bitspersample != 16
    return page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)


def _read_frame(path: Path, pages: tuple[TiffPage, ...], value_range: ValueRange | None) -> Frame:
    """Return the frame stored in ``pages`` of ``path``, in display orientation, with the first page's metadata.

    ``value_range`` normalizes the samples to [0, 1], as in :func:`convert_to_frame`.
    """
    page = pages[0]
    validate_size(page.imagewidth, page.imagelength, path)
    orientation = page.tags.valueof("Orientation", 1)
    if len(pages) == 1 and _is_pillow_required(page):
        with Image.open(path, formats=["TIFF"]) as image:
            image.seek(page.index)
            frame = pillow.convert_to_frame(image)
        frame = replace(frame, dropped_metadata=("the low 8 bits",) if page.bitspersample == 16 else ())
    else:
        frame = pillow.apply_orientation(_decode_with_tifffile(pages, value_range), orientation)
        frame = replace(frame, icc=page.iccprofile)
    dropped_metadata = frame.dropped_metadata
    dropped_metadata += tuple(name for tag, name in _DROPPED_TAG_NAMES.items() if tag in page.tags)
    if page.parent.is_bigtiff and any(tag in page.tags for tag in DIRECTORY_TAGS):
        dropped_metadata += ("the EXIF and GPS directories",)
    if _NODATA_TAG in page.tags and not frame.nodata_tag:
        dropped_metadata += ("the no-data value",)
    if page.description and not page.is_shaped:  # a "shaped" description contains only the array's shape
        dropped_metadata += ("the description",)
    has_resolution_unit = page.resolutionunit != RESUNIT.NONE
    dpi = pillow.normalize_dpi(page.get_resolution(RESUNIT.INCH) if has_resolution_unit else None, orientation)
    return replace(frame, exif=read_page_exif(path, page), dpi=dpi, dropped_metadata=dropped_metadata)


def read_frames(
    path: Path, start_index: int = 0, value_range: ValueRange | None = None, plane_axis: PlaneAxis | None = None
) -> Iterator[Frame]:
    """Yield the frames of the TIFF file ``path``. The parameters are those of :func:`formats.read_pages`."""
    with _open_tiff(path) as tiff:
        layout = read_tiff_layout(tiff, plane_axis, path)
        for pages in layout.frames[start_index:]:
            frame = _read_frame(path, pages, value_range)
            yield replace(
                frame,
                dropped_metadata=frame.dropped_metadata + layout.dropped_metadata,
                notes=frame.notes + layout.notes,
            )


def _write_page(writer: tifffile.TiffWriter, frame: Frame, reserve_directories: bool) -> bool:
    """Write ``frame`` as one page with ``writer``, and return whether any of its EXIF tags were omitted.

    ``reserve_directories`` adds the placeholder entries that :func:`append_exif_directories` replaces.
    """
    frame, exif = denormalize_frame(frame), pillow.parse_exif(frame.exif)
    text_by_tag = {tag: str(exif[tag]) for tag in TEXT_TAGS if tag in exif}
    directory_tags = DIRECTORY_TAGS & set(exif) if reserve_directories else set()
    if frame.nodata_tag:
        text_by_tag[_NODATA_TAG] = frame.nodata_tag
    writer.write(
        frame.samples,
        photometric="minisblack" if frame.pixels.shape[2] == 1 else "rgb",
        extrasamples=None if frame.alpha is None else ["unassalpha"],
        iccprofile=frame.icc,
        resolution=frame.dpi,
        # Pillow decodes EXIF text as Latin-1, so this encoding reproduces the original bytes.
        extratags=[
            *((tag, "s", 0, text.encode("latin-1"), False) for tag, text in text_by_tag.items()),
            *((PLACEHOLDER_TAGS[tag], "I", 1, 0, False) for tag in directory_tags),
        ],
        compression="zlib",
        compressionargs={"level": 1},
        software="realatm",
        metadata=None,
    )
    return bool(set(exif) - TEXT_TAGS - directory_tags)


def write_frames(path: Path, frames: Iterable[Frame], frame_count: int | None) -> list[str]:
    """Write ``frames`` to ``path``, one per page, and return the names of the dropped metadata.

    The file is a BigTIFF if the estimated ``frame_count`` is None or implies more than ``_MAX_CLASSIC_TIFF_BYTES``.
    """
    frames = iter(frames)
    first_frame = next(frames)
    is_bigtiff = (
        frame_count is None or frame_count * denormalize_frame(first_frame).samples.nbytes > _MAX_CLASSIC_TIFF_BYTES
    )
    with tifffile.TiffWriter(path, bigtiff=is_bigtiff, byteorder=get_byte_order(first_frame.exif)) as writer:
        has_dropped_tags = [_write_page(writer, first_frame, reserve_directories=not is_bigtiff)]
        has_dropped_tags += [_write_page(writer, frame, reserve_directories=False) for frame in frames]
    if first_frame.exif:
        append_exif_directories(path, first_frame.exif)
    return ["some EXIF data"] if any(has_dropped_tags) else []
