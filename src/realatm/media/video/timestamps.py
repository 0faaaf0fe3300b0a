"""Maps source timestamps to an output's time base, within the timing limits of AVI, GIF and YUV4MPEG."""

import math
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from realatm.media.frame import Frame
from realatm.media.info import Notify
from realatm.media.sources import Source
from realatm.media.video.decoding import find_primary_stream
from realatm.media.video.demuxing import get_packet_timestamp, open_video, read_packets

_GIF_TIME_BASE = Fraction(1, 100)  # seconds
_MIN_GIF_DURATION_TICKS = 2  # browsers display a shorter frame for 0.1 s
_MAX_AVI_FRAME_RATE = 1000  # frames per second
_FRAME_RATE_TOLERANCE_FRACTION = 0.25
"""The fraction by which the peak frame rate may exceed the nominal one without requiring a finer AVI time base."""


def _find_min_frame_interval(source: Source) -> float:
    """Return the minimum interval in seconds between the frame timestamps of ``source``.

    The result is infinity if there are fewer than two distinct timestamps.
    """
    with open_video(source.path) as container:
        stream = find_primary_stream(container, source.path)
        timestamps = {
            get_packet_timestamp(packet) for packet in read_packets(container) if packet.stream_index == stream.index
        }
    sorted_timestamps = sorted(timestamp for timestamp in timestamps if timestamp is not None)
    return min((end - start for start, end in pairwise(sorted_timestamps)), default=math.inf)


def _select_avi_time_base(source: Source) -> Fraction:
    """Return a time base in seconds that can represent the shortest frame duration of ``source``.

    AVI has a constant frame rate, so it represents a variable frame rate by leaving ticks without a frame.
    """
    frame_rate = source.info.frame_rate
    if not (source.has_container and source.info.has_timestamps):
        return 1 / frame_rate
    ticks_per_frame = math.ceil(1 / (frame_rate * _find_min_frame_interval(source)) - _FRAME_RATE_TOLERANCE_FRACTION)
    return 1 / (frame_rate * max(min(ticks_per_frame, _MAX_AVI_FRAME_RATE // frame_rate), 1))


class FrameTiming(NamedTuple):
    """The timing of one output frame, in units of the output's time base.

    Args:
        pts: The presentation timestamp, or None if the frame is dropped.
        duration: The display duration.
        padding_pts: The timestamps before ``pts`` at which the previous frame is repeated.
    """

    pts: int | None
    duration: int = 1
    padding_pts: range = range(0)


class TimestampMapper:
    """Assigns increasing timestamps in ``time_base`` units. The source timestamp ``origin_seconds`` maps to zero.

    ``suffix`` is the output's container format, which determines ``time_base``, in seconds per tick. ``notify``
    receives a message if that format forces frames to be repeated, dropped or delayed.
    """

    def __init__(self, suffix: str, source: Source, origin_seconds: float, notify: Notify) -> None:
        self.suffix, self.info, self.origin_seconds, self.notify = suffix, source.info, origin_seconds, notify
        self.time_base = {".gif": _GIF_TIME_BASE, ".y4m": 1 / self.info.frame_rate}.get(suffix, self.info.time_base)
        if suffix == ".avi":
            self.time_base = _select_avi_time_base(source)
        self.next_free_pts = 0

    @property
    def frame_rate(self) -> Fraction:
        """The frame rate that the output declares, in frames per second."""
        return 1 / self.time_base if self.suffix == ".avi" else self.info.frame_rate

    def map_frame(self, frame: Frame, index: int) -> FrameTiming:
        """Return the output timing of ``frame``. Frames must be passed in presentation order.

        ``index`` is the frame's zero-based index in the output, from which the timestamp is derived if it has no PTS.
        """
        info = self.info
        if frame.pts is None:
            seconds = index / info.frame_rate
        else:
            seconds = frame.pts * info.time_base - Fraction(self.origin_seconds)
        target_pts = round(seconds / self.time_base)
        duration = max(round((frame.duration * info.time_base or 1 / info.frame_rate) / self.time_base), 1)
        if self.suffix == ".y4m":
            if target_pts != self.next_free_pts:
                self.notify("frames were repeated or dropped, since YUV4MPEG has a constant frame rate")
            timing = FrameTiming(
                target_pts if target_pts >= self.next_free_pts else None,
                padding_pts=range(self.next_free_pts, target_pts),
            )
            self.next_free_pts = max(self.next_free_pts, target_pts + 1)
            return timing
        min_duration = _MIN_GIF_DURATION_TICKS if self.suffix == ".gif" else 1
        if self.suffix == ".gif" and self.next_free_pts > target_pts + min_duration:
            self.notify("the output plays more slowly, since GIF is limited to 50 fps")
        pts = max(target_pts, self.next_free_pts)
        self.next_free_pts = pts + min_duration
        if self.suffix == ".avi":
            has_start_offset = index == 0 and pts > 0  # AVI can skip any tick except the first
            return FrameTiming(pts, padding_pts=range(has_start_offset))
        return FrameTiming(pts, max(duration, min_duration))
