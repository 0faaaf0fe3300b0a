"""Reads a video as progressive, display-oriented RGB or gray frames with increasing timestamps."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from realatm.errors import InputError
from realatm.media import color
from realatm.media.color_matrices import convert_ycgco, get_swscale_matrix
from realatm.media.frame import Frame, from_float
from realatm.media.info import TIMESTAMP_TOLERANCE_SECONDS, Notify, VideoInfo, ignore_message
from realatm.media.pipes import is_pipe
from realatm.media.video.combing import flag_combed_frames
from realatm.media.video.decoding import Decoder
from realatm.media.video.demuxing import MAX_TIMESTAMP_OVERLAP_SECONDS, open_video
from realatm.media.video.filters import deinterlace_frames, is_interlaced
from realatm.media.video.probing import get_chroma_subsampling, get_frame_pts, read_video_info

_StreamAndFrame = tuple[av.VideoStream, av.VideoFrame]


def _apply_orientation(pixels: np.ndarray, orientation: tuple[int, ...]) -> np.ndarray:
    """Return a rotated and mirrored view of ``pixels``, ``(H, W)`` or ``(H, W, C)``. H and W may be swapped.

    ``orientation`` holds the signs ``(a, b, c, d)`` of the display matrix's 2x2 linear part.
    """
    a, b, c, d = orientation
    return pixels.swapaxes(0, 1)[:: b or 1, :: c or 1] if a == 0 else pixels[:: d or 1, ::a]


class VideoReader:
    """Reads the frames of the video file or pipe ``path``. A pipe can be read only once.

    ``frame_rate``, in frames per second, is used only if the video has no timestamps.
    """

    def __init__(self, path: Path, frame_rate: Fraction | None) -> None:
        self.path, self.frame_rate = path, frame_rate
        self._pipe_frames: Iterator[_StreamAndFrame] | None = None

    def _decode_frames(self, start_seconds: float | None, notify: Notify) -> Iterator[_StreamAndFrame]:
        """Yield each frame with its stream, from a keyframe before the container timestamp ``start_seconds``.

        If ``start_seconds`` is None, decoding starts at the first keyframe. ``notify`` receives non-fatal messages.
        """
        with open_video(self.path) as container:
            decoder = Decoder(container, self.path, notify, None if start_seconds is None else self.info.start_seconds)
            for frame in decoder.decode_frames(start_seconds):
                yield decoder.stream, frame

    @cached_property
    def info(self) -> VideoInfo:
        """The video's properties. Reading them decodes the first frame, which is buffered if the input is a pipe."""
        decoded_frames = self._decode_frames(None, ignore_message)
        if (first_item := next(decoded_frames, None)) is None:
            raise InputError(f"{self.path} has no decodable frames in its video stream; copy or export it again")
        info = read_video_info(*first_item, self.path, self.frame_rate)
        if is_pipe(self.path):
            self._pipe_frames = chain([first_item], decoded_frames)
        return info

    def _assign_timestamps(self, decoded_frames: Iterator[_StreamAndFrame]) -> Iterator[av.VideoFrame]:
        """Yield ``decoded_frames`` with strictly increasing PTS and nonzero durations, in units of ``info.time_base``.

        A change of the frame size raises an ``InputError``.
        """
        info, frame_size, previous_pts = self.info, None, None
        nominal_duration = max(round(1 / (info.frame_rate * info.time_base)), 1)
        for stream, frame in decoded_frames:
            frame_size = frame_size or (frame.width, frame.height)
            if frame_size != (frame.width, frame.height):
                raise InputError(
                    f"{self.path} changes its frame size after {info.pts_to_seconds(previous_pts):.3f} s, "
                    f"from {frame_size[0]}x{frame_size[1]} to {frame.width}x{frame.height}; "
                    "select each segment with --start and --end"
                )
            pts = get_frame_pts(stream, frame) if info.has_timestamps else None
            if previous_pts is None:
                pts = pts or 0
            elif pts is None or (previous_pts - pts) * info.time_base > MAX_TIMESTAMP_OVERLAP_SECONDS:
                pts = previous_pts + nominal_duration
            elif pts <= previous_pts:  # shorten frames until the source PTS catches up, which resynchronizes audio
                pts = previous_pts + max(nominal_duration // 4, 1)
            frame.pts = previous_pts = pts
            frame.duration = (frame.duration if info.has_timestamps else 0) or nominal_duration
            frame.time_base = info.time_base
            yield frame

    def _normalize_color_format(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return ``frame`` prepared for swscale and FFmpeg's filters.

        A palette frame is converted to gray or RGB. A YUV frame is tagged in place with a color matrix that swscale
        implements, and a gray frame with an unspecified matrix.
        """
        if frame.format.has_palette:  # capture programs store grayscale AVI with a palette
            is_gray = not np.ptp(frame.to_ndarray()[1][:, 1:], axis=1).any()
            return frame.reformat(
                format="gray" if is_gray else "rgb24",
                interpolation=color.ACCURATE_SCALING_FLAGS,
                dst_color_range=ColorRange.JPEG,
            )
        if get_chroma_subsampling(frame.format):
            frame.colorspace = get_swscale_matrix(frame, self.path)
        elif not frame.format.is_rgb:
            frame.colorspace = color.UNSPECIFIED
        return frame

    def _convert_to_progressive(self, frames: Iterator[av.VideoFrame], notify: Notify) -> Iterator[av.VideoFrame]:
        """Yield ``frames``, deinterlaced if flagged or detected as interlaced, which is reported to ``notify``."""
        frames = flag_combed_frames(map(self._normalize_color_format, frames), is_live=is_pipe(self.path))
        for frame in frames:
            if is_interlaced(frame):
                notify("the video is interlaced, so each pair of fields was deinterlaced to one frame")
                yield from deinterlace_frames(frame, frames)
            else:
                yield frame

    def _convert_frame(self, video_frame: av.VideoFrame, reformatter: VideoReformatter) -> Frame:
        """Return ``video_frame`` as a full-range RGB or gray ``Frame``, with the container's crop and rotation.

        The samples are uint8, or uint16 for a source of more than 8 bits. ``reformatter`` caches the swscale context.
        """
        info, pixel_format = self.info, video_frame.format
        is_gray, has_alpha = pixel_format.name.startswith(("gray", "mono")), len(pixel_format.components) in (2, 4)
        target_format = color.get_packed_pixel_format(4 if has_alpha else 1 if is_gray else 3, info.bit_depth > 8)
        if target_format == "rgb24" and info.chroma:
            target_format = "gbrp"  # identical values, in half the conversion time
        samples = reformatter.reformat(
            video_frame,
            format=target_format,
            interpolation=color.ACCURATE_SCALING_FLAGS,
            dst_color_range=ColorRange.JPEG,
            threads=color.CONVERSION_THREAD_COUNT,
        ).to_ndarray()
        if info.is_ycgco:
            samples[..., :3] = from_float(convert_ycgco(video_frame), 3, samples.dtype)
        top, bottom, left, right = info.crop_margins
        cropped_samples = samples[top : video_frame.height - bottom, left : video_frame.width - right]
        frame = Frame.from_samples(_apply_orientation(cropped_samples, info.orientation))
        is_opaque_gif = info.codec == "gif" and not frame.is_transparent  # every GIF is decoded with alpha
        return Frame(
            frame.pixels,
            None if is_opaque_gif else frame.alpha,
            pts=video_frame.pts,
            duration=video_frame.duration,
            cicp=color.get_non_srgb_cicp(info.color_primaries, info.color_trc),
        )

    def read_frames(self, start_seconds: float, notify: Notify) -> Iterator[Frame]:
        """Yield the frames from ``start_seconds`` after the first frame. ``notify`` receives non-fatal messages."""
        info, reformatter = self.info, VideoReformatter()
        if is_pipe(self.path):
            decoded_frames, self._pipe_frames = self._pipe_frames, None
            if decoded_frames is None:
                raise InputError(f"{self.path} is a pipe, which cannot be read twice; save the video to a file first")
        else:
            seek_seconds = info.start_seconds + start_seconds if start_seconds and info.has_timestamps else None
            decoded_frames = self._decode_frames(seek_seconds, notify)
        for frame in self._convert_to_progressive(self._assign_timestamps(decoded_frames), notify):
            if info.pts_to_seconds(frame.pts) + TIMESTAMP_TOLERANCE_SECONDS >= start_seconds:
                yield self._convert_frame(frame, reformatter)
