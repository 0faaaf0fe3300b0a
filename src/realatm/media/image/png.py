"""Encodes PNG with libpng, which supports 16-bit RGB unlike Pillow, and reads and writes its ancillary chunks."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from realatm.media.color import get_non_srgb_cicp
from realatm.media.frame import Frame, get_max_value

_SIGNATURE_BYTES = 8
_IHDR_END_OFFSET = 33  # the signature and IHDR
_METERS_PER_INCH = 0.0254
_SOFTWARE_NAME = "realatm"
_SRGB_CICP = (1, 13)  # H.273 primaries and transfer characteristics
_DROPPED_CHUNK_NAMES = {b"mDCV": "HDR mastering data", b"cLLI": "HDR mastering data", b"gmAP": "the HDR gain map"}
"""For each PNG chunk type that is not copied, its description in the list of dropped metadata."""


def _generate_metadata_chunks(frame: Frame) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the content of each ancillary chunk for ``frame``."""
    yield b"tEXt", f"Software\0{_SOFTWARE_NAME}".encode()
    if frame.cicp:
        yield b"cICP", bytes([*frame.cicp, 0, 1])  # RGB, at full range
    if frame.icc:
        yield b"iCCP", b"ICC Profile\0\0" + zlib.compress(frame.icc)
    if frame.dpi:
        yield b"pHYs", struct.pack(">2IB", *(round(value / _METERS_PER_INCH) for value in frame.dpi), 1)
    if frame.exif:
        yield b"eXIf", frame.exif.removeprefix(b"Exif\0\0")


def encode_frame(frame: Frame) -> bytes:
    """Return a uint8 or uint16 ``frame`` encoded as a PNG file, with its metadata."""
    from imagecodecs import PNG, png_encode

    samples = frame.samples
    samples = samples.ravel().reshape(samples.shape)  # png_encode checks even the strides of axes of length 1
    # The UP filter with run-length encoding is several times faster than the defaults, and noisy images are
    # barely larger.
    data = png_encode(samples, level=1, filter=PNG.FILTER.UP, strategy=PNG.STRATEGY.RLE)
    chunk_buffer = io.BytesIO()
    for chunk_type, content in _generate_metadata_chunks(frame):
        PngImagePlugin.putchunk(chunk_buffer, chunk_type, content)
    return b"".join([data[:_IHDR_END_OFFSET], chunk_buffer.getvalue(), memoryview(data)[_IHDR_END_OFFSET:]])


def read_header_chunks(data: bytes) -> dict[bytes, bytes]:
    """Return the content of each chunk before IDAT in the PNG file ``data``, by chunk type, such as ``b"cICP"``.

    Pillow does not expose the HDR chunks.
    """
    file = io.BytesIO(data)
    file.seek(_SIGNATURE_BYTES)
    stream, chunks = PngImagePlugin.ChunkStream(file), dict[bytes, bytes]()
    while True:
        chunk_type, offset, length = stream.read()
        if chunk_type in (b"IDAT", b"IEND"):
            return chunks
        chunks[chunk_type] = data[offset : offset + length]
        file.seek(length + 4, io.SEEK_CUR)  # the content and its checksum


def _expand_narrow_range(pixels: np.ndarray) -> np.ndarray:
    """Return unsigned ``pixels``, ``(H, W, C)``, scaled from narrow range (16 to 235 at 8 bits) to full range."""
    max_value, scale = get_max_value(pixels.dtype), 256 ** (pixels.itemsize - 1)
    return np.rint(((pixels / np.float32(scale) - 16) / 219).clip(0, 1) * max_value).astype(pixels.dtype)


def apply_hdr_chunks(frame: Frame, data: bytes) -> Frame:
    """Return ``frame`` with the color codes and sample range from the cICP chunk of the PNG file content ``data``.

    cICP takes precedence over an ICC profile (PNG 3, 4.3). Other HDR chunks are listed in ``dropped_metadata``.
    """
    chunks = read_header_chunks(data)
    dropped_metadata = frame.dropped_metadata
    dropped_metadata += tuple(name for chunk_type, name in _DROPPED_CHUNK_NAMES.items() if chunk_type in chunks)
    if len(chunks.get(b"cICP", b"")) != 4:
        return replace(frame, dropped_metadata=dropped_metadata)
    primaries, transfer, _, is_full_range = chunks[b"cICP"]
    cicp = get_non_srgb_cicp(primaries, transfer)
    if cicp is None and (primaries, transfer) != _SRGB_CICP:
        dropped_metadata += ("the cICP tag",)
    elif cicp is None and frame.icc:  # the output has no cICP chunk, so the profile would take effect there
        frame = replace(frame, icc=None)
        dropped_metadata += ("the colour profile that cICP overrides",)
    if not is_full_range:
        notes = (*frame.notes, "its narrow-range samples were expanded to full range")
        frame = replace(frame, pixels=_expand_narrow_range(frame.pixels), notes=notes)
    return replace(frame, cicp=cicp, dropped_metadata=dropped_metadata)


def has_realatm_signature(path: Path) -> bool:
    """Return whether ``path`` is a PNG file whose Software tag shows that realatm wrote it."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _SOFTWARE_NAME
    return False
