"""Copies EXIF data tag by tag.

``Image.Exif.tobytes`` re-infers field types and replaces non-ASCII text with question marks, so this module uses
Pillow's lower-level directory class, which preserves both.
"""

import io
import struct
from collections.abc import Container
from typing import IO

from PIL import TiffTags
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2

EXIF_PREFIX = b"Exif\0\0"
TIFF_HEADER_BYTES = 8
_SUBDIRECTORY_TAGS: dict[int | None, tuple[int, ...]] = {None: (IFD.Exif, IFD.GPSInfo), IFD.Exif: (IFD.Interop,)}
# These tags contain offsets to data that is not copied.
_OFFSET_TAGS = {Base.StripOffsets, Base.TileOffsets, Base.SubIFDs, Base.JpegIFOffset, Base.JpegIFByteCount}


def copy_ifd(
    file: IO[bytes],
    header: bytes,
    group: int | None,
    input_offset: int,
    output_offset: int,
    excluded_tags: Container[int],
) -> bytes:
    """Return one image file directory (IFD) of the TIFF ``file`` and its subdirectories, serialized as bytes.

    Args:
        header: The 8-byte TIFF header of ``file``.
        group: The code of the tag that points to the directory, or None for a top-level directory.
        input_offset: The byte offset of the directory in ``file``.
        output_offset: The byte offset from the output's TIFF header at which the result will be written.
        excluded_tags: The codes of the tags to omit.
    """
    directory = ImageFileDirectory_v2(header, group=group)
    file.seek(input_offset)
    directory.load(file)
    for tag in list(directory):
        if tag in excluded_tags or tag in _OFFSET_TAGS:
            del directory[tag]
        elif isinstance(value := directory[tag], str):
            directory[tag] = value.encode("latin-1")
    offsets = {tag: directory[tag] for tag in _SUBDIRECTORY_TAGS.get(group, ()) if tag in directory}
    directory.tagtype.update(dict.fromkeys(offsets, TiffTags.LONG))
    end_offset, subdirectories = output_offset + len(directory.tobytes(output_offset)), b""
    for tag, offset in offsets.items():
        directory[tag] = end_offset + len(subdirectories)
        subdirectories += copy_ifd(file, header, tag, offset, directory[tag], excluded_tags)
    return directory.tobytes(output_offset) + subdirectories


def copy_exif(data: bytes, excluded_tags: Container[int]) -> bytes:
    """Return the EXIF ``data`` without the tag codes ``excluded_tags``, the thumbnail, or unreferenced bytes."""
    return extract_exif(io.BytesIO(data.removeprefix(EXIF_PREFIX).removeprefix(EXIF_PREFIX)), excluded_tags)


def extract_exif(file: IO[bytes], excluded_tags: Container[int], offset: int | None = None) -> bytes:
    """Return one directory of a classic TIFF ``file`` as EXIF data, without the tag codes ``excluded_tags``.

    ``offset`` is the directory's byte offset in ``file``, or None for the first directory.
    """
    header = file.read(TIFF_HEADER_BYTES)
    offset = offset or ImageFileDirectory_v2(header).next
    directories = copy_ifd(file, header, None, offset, TIFF_HEADER_BYTES, excluded_tags)
    first_offset = struct.pack("<I" if header.startswith(b"II") else ">I", TIFF_HEADER_BYTES)
    return EXIF_PREFIX + header[:4] + first_offset + directories
