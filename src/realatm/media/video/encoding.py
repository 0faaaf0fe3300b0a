"""Converts frames to an encoder's pixel format and color matrix, and encodes them into an output's video stream."""

import os

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, VideoReformatter

from realatm.media import color
from realatm.media.frame import Frame, get_max_value
from realatm.media.video.codec_selection import EncoderConfig
from realatm.media.video.timestamps import TimestampMapper

SUFFIXES_WITHOUT_COLOR_TAGS = (".avi", ".gif", ".y4m")
_TRANSPARENT_PALETTE_INDEX = 255
_NO_FRAME_THREADING_ENCODERS = ("rawvideo", "prores_ks")  # threads add pipe latency, or exhaust memory
_MAX_ENCODER_THREAD_COUNT = 4  # each thread buffers several frames


def _quantize_to_palette(frame: av.VideoFrame, alpha: np.ndarray | None) -> av.VideoFrame:
    """Return ``frame`` in the 256-color ``pal8`` format, transparent where ``alpha`` is below half opacity.

    ``alpha`` is ``(H, W, 1)``, in the full range of its dtype, or None for an opaque frame.
    """
    image = frame.to_image().quantize(256 if alpha is None else _TRANSPARENT_PALETTE_INDEX)
    indices, palette = np.array(image), np.full((256, 4), 255, np.uint8)  # ARGB
    colors = np.array(image.getpalette()).reshape(-1, 3)
    palette[: len(colors), 1:] = colors
    if alpha is not None:
        indices[alpha[..., 0] < get_max_value(alpha.dtype) / 2] = _TRANSPARENT_PALETTE_INDEX
        palette[_TRANSPARENT_PALETTE_INDEX] = 0
    return av.VideoFrame.from_ndarray((indices, palette), "pal8")  # type: ignore[arg-type]


class VideoStreamEncoder:
    """Adds a video stream with the size of ``first_frame`` to ``output``, and encodes frames into it with ``encoder``.

    ``timestamp_mapper`` provides the time base and the source's properties. ``has_alpha`` is whether the stream stores
    alpha.
    """

    def __init__(
        self, output: OutputContainer, encoder: EncoderConfig, first_frame: Frame, timestamp_mapper: TimestampMapper
    ) -> None:
        self.output, self.timestamp_mapper, self.reformatter = output, timestamp_mapper, VideoReformatter()
        self.durations_by_pts: dict[int | None, int] = {}
        self.previous_frame: av.VideoFrame | None = None
        stream = output.add_stream(encoder.name, timestamp_mapper.frame_rate, encoder.options)
        assert isinstance(stream, av.VideoStream)
        self.stream, context = stream, stream.codec_context
        info, suffix = timestamp_mapper.info, timestamp_mapper.suffix
        context.height, context.width = first_frame.pixels.shape[:2]
        context.pix_fmt = encoder.pixel_format
        stream.time_base = context.time_base = timestamp_mapper.time_base
        if encoder.name not in _NO_FRAME_THREADING_ENCODERS:
            context.thread_type, context.thread_count = "AUTO", min(os.cpu_count() or 1, _MAX_ENCODER_THREAD_COUNT)
        if encoder.name == "libx265" and suffix != ".mkv":
            context.codec_tag = "hvc1"  # Apple's players reject the default, hev1
        if info.pixel_aspect_ratio and suffix != ".gif":
            context.sample_aspect_ratio = info.pixel_aspect_ratio
        context.color_primaries, context.color_trc = info.color_primaries, info.color_trc
        context.color_range = ColorRange.JPEG
        if encoder.pixel_format.startswith("yuv"):
            uses_source_matrix = suffix not in SUFFIXES_WITHOUT_COLOR_TAGS or info.colorspace == color.BT2020
            default_matrix = color.BT2020 if info.color_primaries == color.BT2020 else None
            default_matrix = default_matrix or color.get_default_matrix(context.width, context.height)
            context.colorspace = info.colorspace if info.chroma and uses_source_matrix else default_matrix
            uses_source_range = info.chroma and encoder.name != "prores_ks" and suffix != ".avi"
            context.color_range = (info.color_range if uses_source_range else 0) or ColorRange.MPEG
        self.has_alpha = len(av.VideoFormat(encoder.pixel_format).components) == 4
        if encoder.name == "gif":  # GIF supports only binary transparency
            self.has_alpha = first_frame.is_transparent and len(np.unique(first_frame.samples[..., -1])) <= 2

    def _convert_frame(self, frame: Frame) -> av.VideoFrame:
        """Return ``frame`` in the stream's pixel format, color matrix and range."""
        context = self.stream.codec_context
        frame = frame.with_bit_depth(16) if frame.pixels.dtype.kind == "f" else frame
        samples = frame.pixels[..., 0] if frame.pixels.shape[2] == 1 else frame.pixels
        if self.has_alpha and frame.alpha is not None:
            samples = np.dstack([np.broadcast_to(frame.pixels, (*samples.shape[:2], 3)), frame.alpha])
        video_frame = color.to_video_frame(samples)
        if context.pix_fmt == "pal8":
            return _quantize_to_palette(video_frame, frame.alpha if self.has_alpha else None)
        # The converted frame inherits this matrix.
        video_frame.colorspace, video_frame.color_range = context.colorspace, ColorRange.JPEG
        video_frame.color_primaries, video_frame.color_trc = context.color_primaries, context.color_trc
        return self.reformatter.reformat(
            video_frame,
            format=context.pix_fmt,
            interpolation=color.ACCURATE_SCALING_FLAGS,
            dst_color_range=context.color_range,
            threads=color.CONVERSION_THREAD_COUNT,
        )

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        """Encode ``frame``, and mux the packets that become available. None flushes the encoder."""
        for packet in self.stream.encode(frame):
            # Encoders discard frame durations, and MP4 does not play the last frame if it has no duration.
            packet.duration = self.durations_by_pts.pop(packet.pts, 1)
            self.output.mux(packet)

    def _encode_frame_at(self, frame: av.VideoFrame, pts: int, duration: int) -> None:
        """Encode ``frame`` with the timestamp ``pts`` and ``duration``, both in units of the output's time base."""
        frame.pts, frame.time_base = pts, self.timestamp_mapper.time_base
        self.durations_by_pts[pts] = duration
        self._encode_frame(frame)

    def write_frame(self, frame: Frame, index: int) -> None:
        """Encode ``frame``, whose zero-based index in the output is ``index``.

        If the container requires a constant frame rate, the previous frame is first repeated to fill a timestamp gap,
        or ``frame`` is dropped if its timestamp is already in use.
        """
        video_frame, timing = self._convert_frame(frame), self.timestamp_mapper.map_frame(frame, index)
        for pts in timing.padding_pts:
            self._encode_frame_at(self.previous_frame or video_frame, pts, 1)
        if timing.pts is not None:
            self._encode_frame_at(video_frame, timing.pts, timing.duration)
        self.previous_frame = video_frame

    def flush_frames(self) -> None:
        """Encode and mux the frames that the encoder still buffers."""
        self._encode_frame(None)
