"""Reads and writes the formats that Pillow supports. High-bit-depth color is decoded by other libraries."""

import io
import re
import struct
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from realatm.errors import InputError
from realatm.media.color import HLG, PQ, get_non_srgb_cicp
from realatm.media.frame import Frame, scale_to_uint16, validate_size
from realatm.media.image.metadata.exif import copy_exif
from realatm.media.image.metadata.gain_maps import (
    GAIN_MAP_NAME,
    has_gain_map,
    has_tone_map_brand,
    is_gain_map_identifier,
)
from realatm.media.image.png import apply_hdr_chunks

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # validate_size enforces the limit

_READABLE_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "AVIF")
# For each EXIF orientation: the column step (-1 flips horizontally), then the counterclockwise 90-degree rotations.
_ORIENTATION_TRANSFORMS = {2: (-1, 0), 3: (1, 2), 4: (-1, 2), 5: (-1, 1), 6: (1, 3), 7: (-1, 3), 8: (1, 1)}
_QUALITY_BY_PRESET = {"low": 75, "medium": 88, "high": 97, "best": 100}  # Pillow's scale of 0 to 100
_PNG_BIT_DEPTH_OFFSET = 24  # bytes from the start of the file
_IPTC_RESOURCE_ID = 0x0404  # among Photoshop's image resources
_JPEG_EOI_SOI_MARKERS = bytes.fromhex("ffd9ffd8")  # the boundary between two frames of Motion JPEG


def apply_orientation(frame: Frame, orientation: int) -> Frame:
    """Return ``frame`` flipped and rotated for display, as the EXIF ``orientation`` (1 to 8) specifies."""
    column_step, rotation_count = _ORIENTATION_TRANSFORMS.get(orientation, (1, 0))
    return frame.transform_arrays(lambda array: np.rot90(array[:, ::column_step], rotation_count))


def normalize_dpi(dpi: tuple[float, float] | None, orientation: int) -> tuple[float, float] | None:
    """Return the ``(x, y)`` resolution ``dpi``, swapped if the EXIF ``orientation`` (1 to 8) transposes the image.

    Return None if ``dpi`` is None, or if a value is a placeholder (1 or less) or exceeds JPEG's limit of 65535.
    """
    if not dpi or not all(1 < value < 2**16 for value in dpi):
        return None
    dpi_x, dpi_y = map(float, dpi)
    return (dpi_y, dpi_x) if _ORIENTATION_TRANSFORMS.get(orientation, (1, 0))[1] % 2 else (dpi_x, dpi_y)


def parse_exif(data: bytes) -> Image.Exif:
    """Return the serialized EXIF ``data`` as a mapping from tag code to value."""
    exif = Image.Exif()
    exif.load(data)
    return exif


def _remove_orientation(exif: bytes) -> bytes:
    """Return ``exif`` without its orientation tag, for pixels to which the orientation has been applied."""
    with suppress(SyntaxError, struct.error):  # viewers ignore the orientation in corrupt EXIF data
        if parse_exif(exif).get(ExifTags.Base.Orientation, 1) != 1:
            return copy_exif(exif, {ExifTags.Base.Orientation})
    return exif


def convert_to_frame(image: Image.Image) -> Frame:
    """Return an open ``image`` as a gray or RGB frame in display orientation. ``image`` is reoriented in place."""
    icc, exif = image.info.get("icc_profile"), _remove_orientation(image.info.get("exif") or b"")
    notes = (f"its {image.mode} colors were converted to RGB",) if image.mode in ("CMYK", "LAB") else ()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):
        return Frame(np.atleast_3d(np.asarray(image).astype(np.uint16)), None, icc, exif)
    if image.mode == "CMYK" and icc:  # a CMYK profile is invalid for the RGB result, so it is applied and dropped
        srgb_image = ImageCms.profileToProfile(image, io.BytesIO(icc), ImageCms.createProfile("sRGB"), outputMode="RGB")
        image, icc = srgb_image or image, None
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    samples = np.asarray(image if image.mode == mode else image.convert(mode))
    return replace(Frame.from_samples(samples), icc=icc, exif=exif, notes=notes)


def _decode_high_bit_depth(image: Image.Image, data: bytes) -> tuple[np.ndarray | None, tuple[int, int] | None]:
    """Decode the high-bit-depth samples and color codes that Pillow omits from ``image``, opened from ``data``.

    Returns:
        The samples as full-range uint16, ``(H, W)`` or ``(H, W, C)``, or None unless the file is a PNG, an RGB PPM or
            an AVIF of more than 8 bits; and the H.273 ``(primaries, transfer)`` of an HDR or wide-gamut AVIF, or None.
    """
    import imagecodecs

    if image.format == "PNG":
        return imagecodecs.png_decode(data) if data[_PNG_BIT_DEPTH_OFFSET] == 16 else None, None
    if image.format == "PPM" and image.mode == "RGB":
        (video_frame,) = av.CodecContext.create("ppm", "r").decode(av.Packet(data))  # type: ignore[attr-defined]
        return video_frame.to_ndarray() if video_frame.format.components[0].bits > 8 else None, None
    if image.format == "AVIF":
        info = imagecodecs.avif_info(data)
        bit_depth, cicp = info["bitspersample"], get_non_srgb_cicp(int(info["primaries"]), int(info["transfer"]))
        if info["iccprofile"] and info["transfer"] not in (PQ, HLG):
            cicp = None
        return scale_to_uint16(imagecodecs.avif_decode(data), bit_depth) if bit_depth > 8 else None, cicp
    return None, None


def is_supported_image(path: Path) -> bool:
    """Return whether Pillow identifies ``path`` as one of ``_READABLE_FORMATS``. Motion JPEG is excluded."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=_READABLE_FORMATS) as image:
        return image.format != "JPEG" or _JPEG_EOI_SOI_MARKERS not in path.read_bytes()
    return False


def _list_dropped_metadata(image: Image.Image, data: bytes) -> tuple[str, ...]:
    """Return the names of the metadata in ``image`` that ``Frame`` does not store. ``data`` is the file content."""
    text_keys = set(getattr(image, "text", ())) - {"Software", "XML:com.adobe.xmp"}
    presence_by_name = {
        "XMP data": "xmp" in image.info,
        "comments": text_keys or "comment" in image.info,
        "IPTC data": _IPTC_RESOURCE_ID in image.info.get("photoshop", ()),
        "the motion photo's video": re.search(rb"MotionPhoto|MicroVideo", image.info.get("xmp") or b""),
        "the gamma tag": abs(image.info.get("gamma", 1 / 2.2) - 1 / 2.2) > 0.01,
        GAIN_MAP_NAME: has_gain_map(image, data),
    }
    extra_image_count = getattr(image, "n_frames", 1) - 1 - bool(presence_by_name[GAIN_MAP_NAME])
    presence_by_name["embedded previews and further images"] = extra_image_count > 0
    return tuple(name for name, is_present in presence_by_name.items() if is_present)


def read_image(path: Path) -> Frame:
    """Return the image ``path``, in one of ``_READABLE_FORMATS``, at its full bit depth and in display orientation."""
    data = path.read_bytes()
    with Image.open(io.BytesIO(data), formats=_READABLE_FORMATS) as image:
        validate_size(*image.size, path)
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
            raise InputError(
                f"{path} is an animated {image.format}, which is unsupported; save it as a video or frames"
            )
        if image.mode == "F":
            raise InputError(f"{path} is a floating-point PFM, which is unsupported; save it as TIFF")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        uint16_samples, cicp = _decode_high_bit_depth(image, data)
        frame = convert_to_frame(image)
        dpi, is_png = normalize_dpi(image.info.get("dpi"), orientation), image.format == "PNG"
        dropped_metadata = _list_dropped_metadata(image, data)
    if uint16_samples is not None:
        uint16_frame = apply_orientation(Frame.from_samples(uint16_samples), orientation)
        frame = replace(uint16_frame, icc=frame.icc, exif=frame.exif)
    frame = replace(frame, cicp=cicp, dpi=dpi, dropped_metadata=dropped_metadata)
    return apply_hdr_chunks(frame, data) if is_png else frame


def read_heif(path: Path) -> Frame:
    """Read the primary image of the HEIF file ``path``. libheif assembles its tiles and applies its orientation."""
    import pillow_heif

    data = path.read_bytes()
    heif = pillow_heif.open_heif(data, convert_hdr_to_8bit=False)
    validate_size(heif.size[0], heif.size[1], path)
    info = heif.info
    exif = _remove_orientation(info.get("exif") or b"")
    is_gain_map = [is_gain_map_identifier(auxiliary_type.encode()) for auxiliary_type in info.get("aux", ())]
    icc, nclx = info.get("icc_profile"), info.get("nclx_profile")
    cicp = get_non_srgb_cicp(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx and not icc else None
    presence_by_name = {
        "XMP data": info.get("xmp"),
        GAIN_MAP_NAME: any(is_gain_map) or has_tone_map_brand(data),
        "depth maps and mattes": info.get("depth_images") or not all(is_gain_map),
        "HDR mastering data": "content_light_level" in info or "mastering_display_colour_volume" in info,
        "further images": len(heif) > 1,
    }
    dropped_metadata = tuple(name for name, is_present in presence_by_name.items() if is_present)
    frame = Frame.from_samples(np.array(heif))
    return replace(frame, icc=icc, exif=exif, cicp=cicp, dropped_metadata=dropped_metadata)


def encode_image(frame: Frame, format_name: str, quality: str | None) -> bytes:
    """Return ``frame`` encoded in Pillow's format ``format_name``.

    ``quality`` is a key of ``_QUALITY_BY_PRESET``. None means ``"high"``, or lossless for WebP. The image is encoded in
    memory, because Pillow does not detect a partial write to a file when the disk is full.
    """
    options: dict[str, Any] = {"icc_profile": frame.icc, "quality": _QUALITY_BY_PRESET[quality or "high"]}
    if frame.dpi:
        options["dpi"] = frame.dpi
    if frame.exif:
        options["exif"] = frame.exif
    if format_name == "JPEG":
        options["subsampling"] = 0
    elif format_name == "AVIF":
        options["subsampling"] = "4:4:4"
    elif format_name == "WEBP":
        options["lossless"] = quality in (None, "best")
    elif format_name == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    buffer = io.BytesIO()
    Image.fromarray(frame.samples).save(buffer, format_name, **options)
    return buffer.getvalue()
