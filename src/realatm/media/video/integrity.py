"""Detects truncated videos, which FFmpeg treats as complete.

Declared durations are often inaccurate, so the file size is compared with the size that the container's headers imply.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer

from realatm.media.video.demuxing import get_demuxer_name

_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")
_TS_SYNC_BYTE = 0x47
_TS_PACKET_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # bytes: the packet size and the offset of the sync byte


def _read_bytes(path: Path, offset: int, byte_count: int) -> bytes:
    """Return up to ``byte_count`` bytes of ``path`` from the byte ``offset``. A negative offset is treated as 0."""
    with path.open("rb") as file:
        file.seek(max(offset, 0))
        return file.read(byte_count)


def _read_declared_matroska_size(path: Path) -> int:
    """Return the file size in bytes that the Matroska Segment element of ``path`` declares, or 0 if it is unknown."""
    header = _read_bytes(path, 0, 256)
    offset = header.find(_MATROSKA_SEGMENT_ID) + len(_MATROSKA_SEGMENT_ID)
    field_width = 9 - header[offset].bit_length()  # the leading zeros of an EBML integer encode its width in bytes
    value_mask = 2 ** (7 * field_width) - 1
    segment_size = int.from_bytes(header[offset : offset + field_width]) & value_mask
    # All ones means an unknown size, as in a live recording.
    return 0 if segment_size == value_mask else offset + field_width + segment_size


def _read_declared_avi_size(path: Path) -> int:
    """Return the total size in bytes that the RIFF chunks of ``path`` declare. OpenDML has one chunk per gigabyte."""
    total_size = 0
    while len(header := _read_bytes(path, total_size, 8)) == 8 and header.startswith(b"RIFF"):
        (chunk_size,) = struct.unpack("<I", header[4:])
        if chunk_size in (0, 2**32 - 1):  # a placeholder that the muxer never updated
            break
        total_size += 8 + chunk_size
    return total_size


def _compute_indexed_end_offset(container: InputContainer) -> int:
    """Return the byte offset at which the last indexed packet of ``container`` ends, or 0 if there is no index."""
    last_entries = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
    return max((entry.pos + entry.size for entry in last_entries), default=0)


def _has_complete_last_ts_packet(path: Path, file_size: int) -> bool:
    """Return whether the MPEG-TS file ``path``, of ``file_size`` bytes, ends at a packet boundary.

    Only the sync bytes of the last two packets are checked.
    """
    for packet_size, sync_offset in _TS_PACKET_LAYOUTS:
        tail = _read_bytes(path, file_size - 2 * packet_size, 2 * packet_size)
        if set(tail[sync_offset::packet_size]) == {_TS_SYNC_BYTE}:
            return True
    return False


def measure_packet_gaps(packets: Iterator[av.Packet]) -> Iterator[tuple[av.Packet, int]]:
    """Yield each of ``packets`` with the number of bytes between the end of the previous packet and its start."""
    end_offset = None
    for packet in packets:
        start_offset = packet.pos or 0
        yield packet, 0 if end_offset is None else start_offset - end_offset
        side_data_size = sum(data.data_size for data in packet.iter_sidedata())
        end_offset = max(start_offset, end_offset or 0) + packet.size + side_data_size  # laced packets share an offset


def describe_truncation(container: InputContainer, path: Path, last_packet: av.Packet) -> str:
    """Return a phrase such as ``"512 bytes are missing"`` if ``container`` is truncated, or else ``""``.

    ``container`` must have been demuxed to its end. ``path`` is its file or pipe, and ``last_packet`` is its last video
    packet.
    """
    demuxer, is_piped = get_demuxer_name(container), container.file is not None
    file_size = container.file.file.size if is_piped else path.stat().st_size
    if demuxer == "yuv4mpegpipe":
        return "its last frame is partial" if (last_packet.pos or 0) + last_packet.size < file_size else ""
    if is_piped:
        return ""
    if demuxer == "mpegts":
        return "" if _has_complete_last_ts_packet(path, file_size) else "its last packet is partial"
    if demuxer == "gif":
        return "" if b"\0;" in _read_bytes(path, file_size - 32, 32) else "the GIF trailer is missing"
    declared_size = 0
    if demuxer == "mov":
        declared_size = _compute_indexed_end_offset(container)
    elif demuxer == "matroska":
        declared_size = _read_declared_matroska_size(path)
    elif demuxer == "avi":
        declared_size = _read_declared_avi_size(path)
    return f"{declared_size - file_size:,} bytes are missing" if declared_size > file_size else ""
