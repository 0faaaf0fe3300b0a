"""EXIF data in TIFF files: the text tags of a page, and its EXIF and GPS directories, which tifffile cannot write."""

import io
import struct
from pathlib import Path
from typing import Literal

from PIL import Image
from PIL.ExifTags import IFD, Base
from tifffile import TiffFile, TiffPage

from realatm.media.image.metadata.exif import EXIF_PREFIX, TIFF_HEADER_BYTES, copy_ifd, extract_exif

TEXT_TAGS = {Base[name].value for name in ("Make", "Model", "DateTime", "Artist", "Copyright")}
"""The codes of the EXIF text tags that are stored directly in a TIFF page's directory."""
DIRECTORY_TAGS = {IFD.Exif.value, IFD.GPSInfo.value}
"""The codes of the tags that hold the offsets of the EXIF and GPS directories."""
PLACEHOLDER_TAGS = {tag: tag - 1 for tag in DIRECTORY_TAGS}
"""For each of ``DIRECTORY_TAGS``, which tifffile cannot write, an unassigned adjacent code that reserves its entry."""


def read_page_exif(path: Path, page: TiffPage) -> bytes:
    """Return the EXIF data of ``page`` in the TIFF file ``path``, or empty bytes if the page has none.

    For a BigTIFF, the result contains only ``TEXT_TAGS``.
    """
    if not page.parent.is_bigtiff and any(tag in page.tags for tag in DIRECTORY_TAGS):
        excluded_tags = {tag.code for tag in page.tags} - TEXT_TAGS - DIRECTORY_TAGS
        with path.open("rb") as file:
            return extract_exif(file, excluded_tags, page.offset)
    exif = Image.Exif()
    exif.update({tag: str(page.tags.valueof(tag)).encode() for tag in TEXT_TAGS if tag in page.tags})
    return exif.tobytes() if exif else b""


def get_byte_order(exif: bytes) -> Literal["<", ">"]:
    """Return the ``struct`` byte order of ``exif``: ``">"`` if it is big-endian, and otherwise ``"<"``."""
    return ">" if exif.removeprefix(EXIF_PREFIX).startswith(b"MM") else "<"


def append_exif_directories(path: Path, data: bytes) -> None:
    """Append the EXIF and GPS directories in ``data`` to the TIFF file ``path``.

    Their offsets replace the ``PLACEHOLDER_TAGS`` entries of the first page. The file must be a classic TIFF with the
    byte order of ``data``.
    """
    exif, source = Image.Exif(), io.BytesIO(data.removeprefix(EXIF_PREFIX))
    exif.load(data)
    header = source.read(TIFF_HEADER_BYTES)
    with TiffFile(path) as tiff:
        tags = tiff.pages.first.tags
        entry_offsets = {tag: tags[code].offset for tag, code in PLACEHOLDER_TAGS.items() if code in tags}
    with path.open("r+b") as file:
        for tag, entry_offset in entry_offsets.items():
            file.write(bytes(file.seek(0, io.SEEK_END) % 2))  # directories start on a word boundary
            offset = file.tell()
            file.write(copy_ifd(source, header, tag, exif[tag], offset, ()))
            file.seek(entry_offset)
            file.write(struct.pack(f"{get_byte_order(data)}HHII", tag, 4, 1, offset))  # one LONG
