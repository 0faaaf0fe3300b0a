"""Recognizes HDR gain maps by the identifiers of Adobe (Ultra HDR), Apple and ISO 21496-1.

A gain map is aligned with the distorted input and would not match the restored image, so no output includes it.
"""

import re

from PIL import Image, ImageSequence

GAIN_MAP_NAME = "the HDR gain map"
"""The description of a gain map in the list of dropped metadata."""
_IDENTIFIER_PATTERN = re.compile(rb"hdr-?gain-?map|urn:iso:std:iso:ts:21496", re.IGNORECASE)


def is_gain_map_identifier(text: bytes) -> bool:
    """Return whether ``text``, a JPEG segment or a HEIF auxiliary image type, contains a gain map identifier."""
    return _IDENTIFIER_PATTERN.search(text) is not None


def has_tone_map_brand(data: bytes) -> bool:
    """Return whether the ``ftyp`` box of the HEIF or AVIF file content ``data`` lists the ``tmap`` brand.

    That brand indicates a gain map, which the decoders do not report.
    """
    box_size = int.from_bytes(data[:4])
    return any(data[offset : offset + 4] == b"tmap" for offset in range(8, min(box_size, len(data)), 4))


def has_gain_map(image: Image.Image, data: bytes) -> bool:
    """Return whether ``image``, opened from the file content ``data``, has a gain map.

    As a side effect, an MPO ``image`` may be left at another frame.
    """
    if image.format == "AVIF":
        return has_tone_map_brand(data)
    if image.format not in ("JPEG", "MPO"):
        return False
    try:  # Apple labels only the secondary image
        return any(
            is_gain_map_identifier(segment)
            for frame in ImageSequence.Iterator(image)
            for _, segment in getattr(frame, "applist", ())
        )
    except OSError, SyntaxError, ValueError:  # editors remove secondary images without updating the MPO index
        return False
