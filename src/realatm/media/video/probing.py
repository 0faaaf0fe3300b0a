"""Extracts the properties that an output must preserve from a video stream and its first frame."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.stream import Disposition

from realatm.media import color
from realatm.media.color_matrices import YCGCO_MATRIX, get_swscale_matrix
from realatm.media.info import DEFAULT_FRAME_RATE, VideoInfo
from realatm.media.video.demuxing import has_timestamps
from realatm.media.video.tags import read_tags

_CHROMA_SUBSAMPLINGS = {(1, 1): "444", (2, 1): "422", (2, 2): "420", (4, 1): "411", (1, 2): "440", (4, 4): "410"}
"""The chroma subsampling name, such as ``"420"`` for 4:2:0, by horizontal and vertical subsampling factor."""
_AUXILIARY_STREAM_DESCRIPTIONS = {"audio": "sound", "subtitle": "subtitles", "attachment": "attachments"}
_DROPPED_SIDE_DATA_DESCRIPTIONS = {
    "A53_CC": "closed captions",
    "DYNAMIC_HDR_PLUS": "HDR10+ data",
    "DOVI_METADATA": "Dolby Vision data",
    "SPHERICAL": "the 360° projection",
    "STEREO3D": "the stereo layout",
    "ICC_PROFILE": "the colour profile",
}


def get_chroma_subsampling(pixel_format: av.VideoFormat) -> str:
    """Return the subsampling of a YUV ``pixel_format``, such as ``"420"``, or an empty string for other formats."""
    if len(pixel_format.components) < 3 or pixel_format.is_rgb or pixel_format.is_bayer:
        return ""
    return _CHROMA_SUBSAMPLINGS[4 // pixel_format.chroma_width(4), 4 // pixel_format.chroma_height(4)]


def get_frame_pts(stream: av.VideoStream, frame: av.VideoFrame) -> int | None:
    """Return the presentation timestamp of ``frame``, in the time base of ``stream``."""
    # AVI stores no PTS, so the PTS of reordered frames is out of order, whereas their DTS increases.
    return frame.dts if stream.container.format.name == "avi" else frame.pts


def _read_orientation(frame: av.VideoFrame) -> tuple[int, ...]:
    """Return the signs ``(a, b, c, d)`` of the 2x2 linear part of ``frame``'s display matrix.

    The rotation is rounded to a multiple of 90 degrees. Without a matrix, the result is the identity.
    """
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1, 0, 0, 1
    coefficients = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].astype(np.int64)
    coefficients[[1, 2] if abs(coefficients[0]) >= abs(coefficients[1]) else [0, 3]] = 0
    return tuple(np.sign(coefficients).tolist())


def _read_crop_margins(stream: av.VideoStream, frame: av.VideoFrame) -> tuple[int, ...]:
    """Return MOV's clean aperture or Matroska's pixel crop as ``(top, bottom, left, right)``, in pixels.

    A crop that leaves no pixels of ``frame`` is ignored, as in players.
    """
    side_data = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    top, bottom, left, right = margins = struct.unpack_from("<4I", side_data)
    return margins if top + bottom < frame.height and left + right < frame.width else (0, 0, 0, 0)


def _describe_other_streams(video_stream: av.VideoStream) -> tuple[list[str], list[str]]:
    """Return descriptions of the streams besides ``video_stream``: those that can be copied, and those that cannot."""
    container = video_stream.container
    chapters = container.chapters()
    copyable_descriptions, dropped_descriptions = ["chapters"] * bool(chapters), []
    for stream in container.streams:
        if stream.type in _AUXILIARY_STREAM_DESCRIPTIONS:
            copyable_descriptions.append(_AUXILIARY_STREAM_DESCRIPTIONS[stream.type])
        elif stream.type == "video" and stream.index != video_stream.index:
            is_cover_art = stream.disposition & Disposition.attached_pic
            dropped_descriptions.append("the cover image" if is_cover_art else "other video tracks")
        elif stream.type == "data" and "timecode" not in stream.metadata:
            is_chapter_stream = chapters and stream.name == "bin_data"
            if not is_chapter_stream:
                dropped_descriptions.append("data tracks (such as GPS)")
    return copyable_descriptions, dropped_descriptions


def _convert_to_fraction(rational: av.AVRational) -> Fraction | None:
    """Return ``rational`` as a ``Fraction``, which supports all arithmetic, or None if it is zero (unknown)."""
    return Fraction(rational.num, rational.den) if rational else None


def read_video_info(
    stream: av.VideoStream, first_frame: av.VideoFrame, path: Path, frame_rate_override: Fraction | None
) -> VideoInfo:
    """Return the properties of ``stream``, whose first decoded frame is ``first_frame``.

    ``frame_rate_override``, in frames per second, applies only if the container has no timestamps. ``path`` is for
    error messages.
    """
    container, pixel_format = stream.container, first_frame.format
    assert isinstance(container, av.container.InputContainer)
    is_timestamped = has_timestamps(container)
    frame_rate = (
        (None if is_timestamped else frame_rate_override)
        or _convert_to_fraction(stream.guessed_rate or stream.average_rate)
        or DEFAULT_FRAME_RATE
    )
    time_base = (_convert_to_fraction(stream.time_base) if is_timestamped else None) or 1 / frame_rate
    aspect_ratio, orientation = _convert_to_fraction(stream.sample_aspect_ratio), _read_orientation(first_frame)
    chroma = get_chroma_subsampling(pixel_format)
    auxiliary_streams, dropped_metadata = _describe_other_streams(stream)
    side_data_types = {side_data_type.name for side_data_type in first_frame.side_data}
    dropped_metadata += [text for name, text in _DROPPED_SIDE_DATA_DESCRIPTIONS.items() if name in side_data_types]
    if first_frame.rotation % 90:
        dropped_metadata.append(
            f"the display rotation of {first_frame.rotation} degrees (the nearest right angle was applied)"
        )
    return VideoInfo(
        frame_count=stream.frames or round((container.duration or 0) / av.time_base * frame_rate),
        frame_rate=frame_rate,
        time_base=time_base,
        start_seconds=float((get_frame_pts(stream, first_frame) or 0) * time_base) if is_timestamped else 0.0,
        has_timestamps=is_timestamped,
        pixel_aspect_ratio=1 / aspect_ratio if aspect_ratio and orientation[0] == 0 else aspect_ratio,
        bit_depth=pixel_format.bits_per_pixel if pixel_format.is_bayer else pixel_format.components[0].bits,
        codec=stream.codec_context.codec.canonical_name,
        profile=stream.profile or "",
        pixel_format=pixel_format.name,
        chroma=chroma,
        colorspace=get_swscale_matrix(first_frame, path) if chroma else color.UNSPECIFIED,
        color_range=first_frame.color_range,
        color_primaries=first_frame.color_primaries,
        color_trc=first_frame.color_trc,
        orientation=orientation,
        crop_margins=_read_crop_margins(stream, first_frame),
        is_ycgco=bool(chroma) and first_frame.colorspace == YCGCO_MATRIX,
        mastering_display=color.read_mastering_display(first_frame),
        light_levels=color.read_light_levels(first_frame),
        tags=read_tags(container),
        auxiliary_streams=tuple(dict.fromkeys(auxiliary_streams)),
        dropped_metadata=tuple(dict.fromkeys(dropped_metadata)),
    )
