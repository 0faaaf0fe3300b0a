"""Opens a video's container and reads its packets."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags

from realatm.errors import InputError
from realatm.media.frame import MAX_PIXEL_COUNT
from realatm.media.pipes import PipeReader, is_pipe, open_pipe

# The allowed FFmpeg demuxers, with their common suffixes. Playlists and concat scripts are excluded, because they
# reference other files or hosts.
_SUFFIXES_BY_DEMUXER = {
    "mov": ".mp4 .m4v .mov .qt .3gp .3g2 .f4v .mj2 .lrv .insv",
    "matroska": ".mkv .webm",
    "avi": ".avi .divx",
    "mpegts": ".ts .mts .m2ts .m2t .tod .trp",
    "mpeg": ".mpg .mpeg .vob .mod .ps",
    "mxf": ".mxf",
    "asf": ".wmv .asf",
    "flv,live_flv": ".flv",
    "dv": ".dv .dif",
    "dhav": ".dav",
    "cine": ".cine",
    "gif": ".gif",
    "ogg": ".ogv",
    "nut": ".nut",
    "ivf": ".ivf",
    "wtv": ".wtv",
    "rm": ".rm .rmvb",
    "gxf": ".gxf",
    "yuv4mpegpipe": ".y4m",
    "h264": ".h264 .264 .avc",
    "hevc": ".h265 .265 .hevc",
    "vvc": ".h266 .266 .vvc",
    "av1,obu": ".obu",
    "mpegvideo": ".m1v .m2v .mpv",
    "mjpeg,mpjpeg,jpeg_pipe": ".mjpg .mjpeg",
    "m4v,h263,vc1,dnxhd,mxg,ifv,hxvs": ".h263 .vc1 .mxg .ifv",
}
CONTAINER_SUFFIXES = {suffix for suffixes in _SUFFIXES_BY_DEMUXER.values() for suffix in suffixes.split()}
_PLAYLIST_SIGNATURES = (b"#EXTM3U", b"ffconcat")
_SEEKABLE_DEMUXERS = ("mov", "matroska", "avi", "mxf", "flv", "asf", "nut", "yuv4mpegpipe", "dv", "cine")
MAX_TIMESTAMP_OVERLAP_SECONDS = 1
"""If a timestamp is earlier than the previous one by more than this, it is treated as a timestamp reset."""
SEEK_MARGIN_SECONDS = 2.0
"""Extra time that is read around a time range, because packets are not stored in exact timestamp order."""
_MAX_BACKWARD_JUMP_SECONDS, _MAX_FORWARD_JUMP_SECONDS = 0.1, 10.0
"""In formats such as MPEG-TS, a timestamp jump beyond these limits marks the start of a concatenated recording."""


def _describe_open_failure(path: Path, error: av.FFmpegError) -> str:
    """Return the cause of FFmpeg's failure to open ``path``, with a remedy if there is one."""
    if error.errno in (errno.EACCES, errno.ENOENT):
        return str(error.strerror)
    if is_pipe(path):
        return "the pipe contains no supported stream; send YUV4MPEG, as with ffmpeg -f yuv4mpegpipe"
    with path.open("rb") as file:
        header = file.read(16)
    if header.startswith(_PLAYLIST_SIGNATURES):
        return "it is a playlist, which only references other files; pass one of those files"
    if path.suffix.lower() not in CONTAINER_SUFFIXES:
        return f"its format ({path.suffix or 'no suffix'}) is unsupported; export it as MP4, MOV, TIFF or PNG"
    if header[4:8] == b"ftyp":
        return "its index is missing or corrupt, as after an interrupted recording or copy"
    return f"its content is not {path.suffix} or any other supported format"


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    """Yield the container of the file or pipe ``path``, or raise an ``InputError`` if no allowed demuxer opens it."""
    demuxers = ",".join(_SUFFIXES_BY_DEMUXER)
    options = {"format_whitelist": demuxers, "protocol_whitelist": "file", "max_pixels": str(MAX_PIXEL_COUNT)}
    with ExitStack() as stack:
        source = PipeReader(stack.enter_context(open_pipe(path, "rb"))) if is_pipe(path) else f"file:{path.resolve()}"
        try:
            container = av.open(source, "r", options=options)
        except av.FFmpegError as error:
            raise InputError(f"cannot read {path} as a video: {_describe_open_failure(path, error)}") from error
        yield stack.enter_context(container)


def get_demuxer_name(container: InputContainer) -> str:
    """Return the first name of the container's demuxer, such as ``matroska`` for ``matroska,webm``."""
    return container.format.name.partition(",")[0]


def _has_format_flag(container: InputContainer, flag: Flags) -> bool:
    return bool(container.format.flags & flag.value)  # type: ignore[operator]


def allows_timestamp_discontinuities(container: InputContainer) -> bool:
    """Return whether timestamps may jump, as in broadcast formats such as MPEG-TS, which can be concatenated."""
    return _has_format_flag(container, Flags.ts_discont)


def has_timestamps(container: InputContainer) -> bool:
    """Return whether the format stores timestamps. Elementary streams, such as a .h264 file, do not."""
    return not _has_format_flag(container, Flags.no_timestamps) and "jpeg" not in get_demuxer_name(container)


def get_stream_type(packet: av.Packet) -> str:
    """Return the type of the stream of ``packet``, such as ``"video"``, ``"audio"`` or ``"subtitle"``."""
    assert packet.stream is not None, "demuxed packets always have a stream"
    return packet.stream.type


def get_packet_timestamp(packet: av.Packet) -> float | None:
    """Return the PTS of ``packet`` in seconds, falling back to its DTS, or None if it has neither."""
    ticks = packet.dts if packet.pts is None else packet.pts
    return None if ticks is None else float(ticks * packet.time_base)


def seek_before(container: InputContainer, timestamp: float) -> None:
    """Seek ``container`` to at least ``SEEK_MARGIN_SECONDS`` before the container ``timestamp``, in seconds.

    The position is unchanged for a pipe, for a format that is not seekable, or if the target precedes the start.
    """
    target = round((timestamp - SEEK_MARGIN_SECONDS) * av.time_base)
    is_seekable = get_demuxer_name(container) in _SEEKABLE_DEMUXERS and container.file is None
    if is_seekable and target > (container.start_time or 0):
        with suppress(av.FFmpegError):  # reading then continues from the current position
            container.seek(target)


def _remove_timestamp_discontinuities(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """Yield ``packets`` with timestamps shifted to remove the jumps between concatenated recordings."""
    # Offsets and end times are in seconds, and the dictionaries are keyed by stream index.
    latest_offset = 0.0
    offsets: dict[int, float] = {}
    end_times: dict[int, float] = {}
    for packet in packets:
        if packet.dts is None:
            yield packet
            continue
        index, timestamp = packet.stream_index, float(packet.dts * packet.time_base)
        offset = latest_offset
        if index in end_times:
            min_timestamp = end_times[index] - _MAX_BACKWARD_JUMP_SECONDS
            max_timestamp = max(end_times.values()) + _MAX_FORWARD_JUMP_SECONDS
            # One stream's last packets of a recording may follow another stream's first packets of the next.
            valid_offsets = [
                candidate
                for candidate in (offsets[index], latest_offset)
                if min_timestamp <= timestamp + candidate <= max_timestamp
            ]
            if not valid_offsets:
                latest_offset = end_times[index] - timestamp
            offset = valid_offsets[0] if valid_offsets else latest_offset
        if get_stream_type(packet) in ("video", "audio"):
            offsets[index] = offset
            end_times[index] = timestamp + offset + float((packet.duration or 0) * packet.time_base)
        offset_ticks = round(offset / packet.time_base)
        packet.dts += offset_ticks
        if packet.pts is not None:
            packet.pts += offset_ticks
        yield packet


def read_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Return the non-empty packets of all streams, with continuous timestamps across concatenated recordings."""
    packets = (packet for packet in container.demux() if packet.size)
    return _remove_timestamp_discontinuities(packets) if allows_timestamp_discontinuities(container) else packets
