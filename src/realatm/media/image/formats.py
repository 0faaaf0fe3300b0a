"""Image file I/O: the capabilities of each format, and dispatch to the module that reads or writes it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, UnidentifiedImageError

from realatm.errors import InputError
from realatm.media.color import convert_to_srgb
from realatm.media.frame import MAX_PIXEL_COUNT, Frame
from realatm.media.image import pillow, png
from realatm.media.image.axes import PlaneAxis
from realatm.media.image.value_range import ValueRange


@dataclass(frozen=True)
class ImageFormat:
    """The capabilities of an image format.

    Args:
        name: The format's name, as in Pillow.
        max_bit_depth: The highest integer bit depth that is written, in bits per sample.
        is_multipage: Whether one file can store several frames, of any dtype and value range, as in TIFF and FITS.
    """

    name: str
    max_bit_depth: int = 8
    supports_alpha: bool = False
    supports_icc_and_exif: bool = True
    is_multipage: bool = False

    def get_max_bit_depth(self, frame: Frame) -> int:
        """Return the highest integer bit depth at which ``frame`` can be written in this format.

        This is ``max_bit_depth``, except that a grayscale frame in PPM format can have 16 bits.
        """
        return 16 if self.name == "PPM" and frame.pixels.shape[2] == 1 else self.max_bit_depth


PNG = ImageFormat("PNG", 16, supports_alpha=True)
TIFF = ImageFormat("TIFF", 16, supports_alpha=True, is_multipage=True)
FITS = ImageFormat("FITS", 16, is_multipage=True)
_HEIF = ImageFormat("HEIF", supports_alpha=True)
FORMATS_BY_SUFFIX = {
    ".png": PNG,
    **dict.fromkeys((".jpg", ".jpeg", ".jfif", ".jpe"), ImageFormat("JPEG")),
    **dict.fromkeys((".tif", ".tiff"), TIFF),
    **dict.fromkeys((".fits", ".fit", ".fts"), FITS),
    **dict.fromkeys((".heic", ".heif", ".hif"), _HEIF),
    ".avif": ImageFormat("AVIF", supports_alpha=True),
    ".webp": ImageFormat("WEBP", supports_alpha=True),
    ".bmp": ImageFormat("BMP", supports_icc_and_exif=False),
    **dict.fromkeys((".pgm", ".ppm", ".pnm"), ImageFormat("PPM", supports_icc_and_exif=False)),
}
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def get_image_format(path: Path) -> ImageFormat | None:
    """Return the image format for the suffix of ``path``, or None if the suffix is unknown."""
    return FORMATS_BY_SUFFIX.get(path.suffix.lower())


def _detect_non_pillow_format(path: Path) -> ImageFormat | None:
    """Return TIFF, FITS or HEIF if ``path`` starts with the signature of that format, or else None.

    The content is checked instead of the suffix, because suffixes are often wrong.
    """
    with path.open("rb") as file:
        header = file.read(32)
    if header.startswith(_TIFF_SIGNATURES):
        return TIFF
    if header.startswith(b"SIMPLE  ="):
        return FITS
    return _HEIF if header[4:8] == b"ftyp" and header[8:12] in _HEIF_BRANDS and b"avif" not in header else None


def is_image_file(path: Path) -> bool:
    """Return whether the content of ``path`` is in a supported image format other than TIFF.

    TIFF content returns False, because camera raw files have the same signature.
    """
    image_format = _detect_non_pillow_format(path)
    return image_format != TIFF if image_format else pillow.is_supported_image(path)


def _import_multipage_module(image_format: ImageFormat) -> ModuleType:
    """Return the ``tiff`` or ``fits`` module. The import is lazy, to reduce the startup time for other formats."""
    return import_module(f"realatm.media.image.{image_format.name.lower()}")


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception within the block to an InputError that names ``path``."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels; downscale it first"
        ) from error
    except UnidentifiedImageError as error:
        raise InputError(f"cannot read {path} as an image: its content is not in a supported format") from error
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # the decoders report corrupt data with many exception types
        raise InputError(f"cannot read {path} as an image: {error}") from error


def count_pages(path: Path, plane_axis: PlaneAxis | None = None) -> int:
    """Return the number of frames in the image file ``path``.

    ``plane_axis`` overrides the file's metadata on whether its planes are frames or RGB channels.
    """
    with _translate_read_errors(path):
        image_format = _detect_non_pillow_format(path)
        if image_format and image_format.is_multipage:
            return _import_multipage_module(image_format).count_frames(path, plane_axis)
        return 1


def read_pages(
    path: Path, start_index: int = 0, value_range: ValueRange | None = None, plane_axis: PlaneAxis | None = None
) -> Iterator[Frame]:
    """Yield the frames of the image file ``path``.

    Args:
        start_index: The index of the first frame to read from a multipage file.
        value_range: Normalizes samples that have no fixed white level. By default, each frame uses its own range.
        plane_axis: Overrides the file's metadata on whether its planes are frames or RGB.
    """
    with _translate_read_errors(path):
        image_format = _detect_non_pillow_format(path)
        if image_format and image_format.is_multipage:
            frames = _import_multipage_module(image_format).read_frames(path, start_index, value_range, plane_axis)
        else:
            frames = [pillow.read_heif(path) if image_format else pillow.read_image(path)]
        for frame in frames:
            yield replace(frame, source_path=path)


def read_image(path: Path, value_range: ValueRange | None = None, plane_axis: PlaneAxis | None = None) -> Frame:
    """Return the only frame of ``path``, or raise InputError if the file has several.

    ``value_range`` and ``plane_axis`` are as in :func:`read_pages`.
    """
    frames = read_pages(path, 0, value_range, plane_axis)
    frame = next(frames)
    if next(frames, None):
        raise InputError(f"{path} contains several frames, but one image was expected; pass it as a separate input")
    return frame


def _convert_for_format(frame: Frame, image_format: ImageFormat, path: Path) -> tuple[Frame, list[str]]:
    """Return ``frame`` converted to the capabilities of ``image_format``, and the names of the dropped metadata.

    Raises:
        InputError: If the frame would lose its transparency, or be reduced to 8 bits. The message names ``path``.
    """
    dropped_metadata = list(frame.dropped_metadata)
    if not (image_format.supports_alpha or (image_format.is_multipage and frame.has_nodata_alpha)):
        if frame.is_transparent:
            raise InputError(f"{path.name} cannot store the image's transparency; write .png or .tif")
        frame = replace(frame, alpha=None)
    bit_depth = 8 * frame.pixels.itemsize
    if bit_depth > 8 and image_format.get_max_bit_depth(frame) == 8:
        raise InputError(f"{path.name} cannot store {bit_depth} bits per sample, only 8; write .png or .tif")
    if bit_depth > 16 and not image_format.is_multipage:
        if frame.value_range:
            dropped_metadata.append(frame.value_range.description)
        frame = frame.with_bit_depth(16)
    if frame.cicp and image_format != PNG:
        dropped_metadata.append("HDR and wide-gamut colour (converted to sRGB)")
        frame = convert_to_srgb(frame)
    if not image_format.supports_icc_and_exif:
        dropped_metadata += ["EXIF data"] * bool(frame.exif) + ["the colour profile"] * bool(frame.icc)
    if frame.missing is not None and not image_format.is_multipage:
        name = "the no-data values (made transparent)" if frame.has_nodata_alpha else "the no-data values"
        dropped_metadata.append(name)
    if frame.fits_header and image_format != FITS:
        dropped_metadata.append("the FITS header")
    return frame, dropped_metadata


def write_pages(path: Path, frames: Iterable[Frame], frame_count: int | None, quality: str | None = None) -> list[str]:
    """Write ``frames`` in the format for the suffix of ``path``, and return the names of the dropped metadata.

    Args:
        frames: Exactly one frame, unless the format is TIFF or FITS.
        frame_count: The estimated number of frames, or None if it is unknown. It selects between TIFF and BigTIFF.
        quality: ``"low"``, ``"medium"``, ``"high"`` or ``"best"``, for lossy formats.
    """
    image_format, dropped_metadata = FORMATS_BY_SUFFIX[path.suffix.lower()], dict[str, None]()

    def convert_frame(frame: Frame) -> Frame:
        """Return ``frame`` converted for ``image_format``, and record the omitted data in ``dropped_metadata``."""
        frame, names = _convert_for_format(frame, image_format, path)
        dropped_metadata.update(dict.fromkeys(names))
        return frame

    if image_format.is_multipage:
        module = _import_multipage_module(image_format)
        dropped_by_writer = module.write_frames(path, map(convert_frame, frames), frame_count)
        return [*dropped_metadata, *dropped_by_writer]
    (frame,) = map(convert_frame, frames)
    data = png.encode_frame(frame) if image_format == PNG else pillow.encode_image(frame, image_format.name, quality)
    path.write_bytes(data)
    return list(dropped_metadata)


def write_image(path: Path, frame: Frame) -> list[str]:
    """Write ``frame`` to ``path``, and return the names of the dropped metadata."""
    return write_pages(path, [frame], 1)


def encode_png(pixels: np.ndarray) -> bytes:
    """Return ``pixels``, ``(H, W, 1 or 3)`` of uint8, uint16 or floats in [0, 1], as an 8-bit PNG file for display."""
    return png.encode_frame(Frame(pixels).with_bit_depth(8))
