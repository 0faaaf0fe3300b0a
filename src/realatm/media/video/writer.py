"""Writes a video that preserves its source's timestamps, color metadata, tags and auxiliary streams."""

import errno
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer, OutputContainer

from realatm.errors import InputError
from realatm.media import color
from realatm.media.aspect import resample_to_square_pixels
from realatm.media.frame import Frame
from realatm.media.info import DEFAULT_FRAME_RATE, Notify, VideoInfo, ignore_message
from realatm.media.pipes import is_pipe, open_pipe
from realatm.media.sources import Source
from realatm.media.video import tags
from realatm.media.video.codec_selection import EDITING_CODECS, EncoderConfig, select_encoder
from realatm.media.video.demuxing import open_video
from realatm.media.video.encoding import SUFFIXES_WITHOUT_COLOR_TAGS, VideoStreamEncoder
from realatm.media.video.geotags import LOCATION_REMOVED_DESCRIPTION, LocationFilter, is_location_key
from realatm.media.video.streams import MAX_PRIMING_SECONDS, AuxiliaryStreamMuxer, supports_auxiliary_streams
from realatm.media.video.timestamps import TimestampMapper

_IO_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EACCES, errno.ENAMETOOLONG, errno.EPIPE)
"""The ``errno`` values of file system and pipe errors, which are re-raised instead of reported as encoder errors."""
_MUXER_NAMES = {".mkv": "matroska", ".y4m": "yuv4mpegpipe"}  # other muxers are named after their suffix


@dataclass(frozen=True)
class OutputSettings:
    """The user's encoding options for an output.

    Args:
        codec: h264, hevc, prores or ffv1. None selects it from the source and the container.
        quality: low, medium, high or best. None selects it from the source.
        keep_location: Whether the recording location is copied to the output.
    """

    codec: str | None = None
    quality: str | None = None
    keep_location: bool = False


def get_container_suffix(path: Path, settings: OutputSettings) -> str:
    """Return the suffix of the container format for ``path``.

    For a pipe, this is ``".mkv"`` if its name ends in ``.mkv`` or ``settings.codec`` is set, and otherwise ``".y4m"``.
    """
    suffix = path.suffix.lower().replace(".m4v", ".mp4")
    if is_pipe(path):
        return ".mkv" if settings.codec or suffix == ".mkv" else ".y4m"
    return suffix


def _find_origin_seconds(
    input_container: InputContainer | None, info: VideoInfo, first_frame: Frame, is_trimmed: bool
) -> float:
    """Return the source timestamp in seconds at which the output starts.

    This is the timestamp of ``first_frame``, unless the audio in ``input_container`` starts more than
    ``MAX_PRIMING_SECONDS`` earlier. Audio is ignored if ``input_container`` is None, or if ``is_trimmed``, which means
    that the output starts after the source's first frame.
    """
    video_start = float((first_frame.pts or 0) * info.time_base)
    if is_trimmed or input_container is None:
        return video_start
    streams = [stream for stream in input_container.streams.audio if stream.start_time is not None]
    audio_starts = (float(stream.start_time * stream.time_base) for stream in streams)  # type: ignore[operator]
    audio_start = min(audio_starts, default=video_start)
    return audio_start if video_start - audio_start > MAX_PRIMING_SECONDS else video_start


def _open_output(path: Path, suffix: str, metadata: dict[str, str], stack: ExitStack) -> OutputContainer:
    """Return the file or pipe ``path`` opened as a container of the format ``suffix``, which ``stack`` closes.

    ``metadata`` holds the tags to be written, which determine the MP4 muxer's options. They are not written here.
    """
    # Limit interleaving to one second. By default, the muxer buffers ten seconds while it awaits a subtitle packet.
    options = {"max_interleave_delta": str(av.time_base)}
    if suffix in (".mp4", ".mov"):
        options["movflags"] = "+faststart" + "+use_metadata_tags" * tags.needs_keyed_metadata(metadata)
    elif suffix == ".y4m":
        options["strict"] = "unofficial"  # allows more than 8 bits
    url = f"file:{path}"
    if is_pipe(path):
        url = f"pipe:{stack.enter_context(open_pipe(path, 'wb')).fileno()}"
        options["flush_packets"] = "1"
    return stack.enter_context(av.open(url, "w", _MUXER_NAMES.get(suffix, suffix[1:]), container_options=options))


def _describe_dropped_frame_data(encoder: EncoderConfig, suffix: str, info: VideoInfo, first_frame: Frame) -> list[str]:
    """Return descriptions of the precision and metadata of ``info`` and ``first_frame`` that the output omits.

    The output uses ``encoder`` in the container format ``suffix``.
    """
    pixel_format = av.VideoFormat(encoder.pixel_format)
    bit_depth = pixel_format.components[0].bits
    chroma = "".join(filter(str.isdigit, pixel_format.name))[:3] if pixel_format.name.startswith("yuv") else "444"
    conditions = {
        f"depth ({info.bit_depth} bits became {bit_depth})": bit_depth < info.bit_depth,
        f"chroma detail ({':'.join(info.chroma)} became {':'.join(chroma)})": chroma < info.chroma,
        "HDR mastering data": (info.mastering_display or info.light_levels) and not encoder.supports_mastering_data,
        "HDR and wide-gamut tags": first_frame.cicp and suffix in SUFFIXES_WITHOUT_COLOR_TAGS,
        "the colour profile": first_frame.icc,
        "EXIF data": first_frame.exif,
        "the FITS header": first_frame.fits_header,
    }
    return [
        *first_frame.dropped_metadata,
        *([first_frame.value_range.description] if first_frame.value_range else []),
        *(description for description, is_dropped in conditions.items() if is_dropped),
    ]


def _describe_dropped_tags(path: Path, suffix: str, metadata: dict[str, str], has_chapters: bool) -> list[str]:
    """Return descriptions of the tags in ``metadata`` and the chapters that the finished output ``path`` lacks.

    ``suffix`` is the container format, and ``has_chapters`` is whether chapters were passed to the muxer. The output is
    read back, because muxers silently drop what their format does not support.
    """
    if is_pipe(path):
        return [] if suffix == ".mkv" else tags.describe_tags(set(metadata))
    if not (metadata or has_chapters):
        return []
    with open_video(path) as container:
        dropped_chapters = ["chapters"] if has_chapters and not container.chapters() else []
        written_keys = set(tags.read_tags(container))
    if any(map(is_location_key, written_keys)):  # muxers rename the key, such as location-eng to location
        written_keys.update(filter(is_location_key, metadata))
    return dropped_chapters + tags.describe_tags(set(metadata) - written_keys)


def write_video(
    path: Path,
    frames: Iterator[Frame],
    source: Source,
    start_seconds: float = 0.0,
    end_seconds: float = math.inf,
    settings: OutputSettings | None = None,
    notify: Notify = ignore_message,
) -> list[str]:
    """Encode ``frames`` to ``path``, and return descriptions of the source data that the output omits.

    ``frames`` replace those of ``source`` between ``start_seconds`` and ``end_seconds`` after its first frame. The
    source's tags, and its audio, subtitles and chapters in that range, are copied. ``settings`` selects the codec and
    quality, and ``notify`` receives non-fatal messages.
    """
    settings = settings or OutputSettings()
    info, suffix, is_trimmed = source.info, get_container_suffix(path, settings), start_seconds > 0
    if suffix == ".gif":  # browsers ignore the pixel aspect ratio of a GIF
        frames = (resample_to_square_pixels(frame, info.pixel_aspect_ratio, notify) for frame in frames)
    first_frame, location_filter = next(frames), LocationFilter(settings.keep_location)
    metadata = location_filter.filter_tags(info.tags)
    encoder = select_encoder(suffix, info, first_frame, settings.codec, settings.quality)
    dropped_items = _describe_dropped_frame_data(encoder, suffix, info, first_frame)
    if info.codec in EDITING_CODECS and encoder.codec != info.codec and not settings.codec:
        notify(f"the output codec is {encoder.codec}, since {info.codec} does not support {suffix} or these frames")
    try:
        with ExitStack() as stack:
            copies_streams = source.has_container and supports_auxiliary_streams(suffix) and info.auxiliary_streams
            input_container = stack.enter_context(open_video(source.path)) if copies_streams else None
            origin_seconds = _find_origin_seconds(input_container, info, first_frame, is_trimmed)
            time_range = origin_seconds, info.start_seconds + end_seconds

            output = _open_output(path, suffix, metadata, stack)
            output.metadata.update(tags.uppercase_iso6709_keys(metadata))
            if "timecode" in info.tags:
                start_index = round(info.pts_to_seconds(first_frame.pts) * info.frame_rate)
                output.metadata["timecode"] = tags.advance_timecode(info.tags["timecode"], start_index, info.frame_rate)
            timestamp_mapper = TimestampMapper(suffix, source, origin_seconds, notify)
            video_encoder = VideoStreamEncoder(output, encoder, first_frame, timestamp_mapper)
            auxiliary_muxer = None
            if input_container:
                excluded_indices = location_filter.find_excluded_streams(source.path)
                auxiliary_muxer = AuxiliaryStreamMuxer(
                    input_container, output, suffix, time_range, is_trimmed, location_filter, excluded_indices, notify
                )
                tags.copy_chapters(input_container, output, *time_range, location_filter)
            dropped_items += auxiliary_muxer.dropped_streams if auxiliary_muxer else info.auxiliary_streams
            has_chapters = bool(output.chapters())

            for index, frame in enumerate(chain([first_frame], frames)):
                if not video_encoder.has_alpha and "transparency" not in dropped_items and frame.is_transparent:
                    dropped_items.append("transparency")
                video_encoder.write_frame(frame, index)
                if auxiliary_muxer:
                    auxiliary_muxer.mux_packets_until(float((frame.pts or 0) * info.time_base))
            video_encoder.flush_frames()
            if auxiliary_muxer:
                auxiliary_muxer.flush_streams()
    except av.FFmpegError as error:
        if error.errno in _IO_ERROR_CODES:
            raise
        height, width = first_frame.pixels.shape[:2]
        raise InputError(
            f"FFmpeg cannot write {width}x{height} {encoder.pixel_format} with {encoder.name} into {suffix} "
            f"({error.strerror}); try .mkv with --codec ffv1"
        ) from error
    dropped_items += [LOCATION_REMOVED_DESCRIPTION] * location_filter.has_removed_location
    return dropped_items + _describe_dropped_tags(path, suffix, metadata, has_chapters)


def simulate_h264_compression(frames: list[np.ndarray], crf: int) -> list[np.ndarray]:
    """Return ``frames`` after an H.264 round trip at the constant rate factor ``crf`` (0 to 51; lower is better).

    Each input and output frame is uint8 RGB ``(H, W, 3)``, with H and W even.
    """
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width = frames[0].shape[:2]
    encoder.pix_fmt, encoder.time_base = "yuv420p", 1 / DEFAULT_FRAME_RATE
    # Without cpu-independent, x264's fastest rate control is not deterministic on small frames.
    encoder.options = {"crf": str(crf), "preset": "veryfast", "x264-params": "cpu-independent=1"}
    encoder.thread_count = 1
    yuv_frames = [
        color.to_video_frame(frame).reformat(format="yuv420p", interpolation=color.ACCURATE_SCALING_FLAGS)
        for frame in frames
    ]
    packets = [packet for frame in (*yuv_frames, None) for packet in encoder.encode(frame)]
    decoded_frames = (frame for packet in (*packets, None) for frame in decoder.decode(packet))
    return [frame.to_ndarray(format="rgb24", interpolation=color.ACCURATE_SCALING_FLAGS) for frame in decoded_frames]
