"""Reads an image sequence as a clip: the files of a directory, or the pages of one file."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from realatm.media.frame import Frame
from realatm.media.image import formats
from realatm.media.image.axes import PlaneAxis
from realatm.media.image.nodata import fill_missing_samples
from realatm.media.image.value_range import ValueRange
from realatm.media.info import DEFAULT_FRAME_RATE, TIMESTAMP_TOLERANCE_SECONDS, Notify, VideoInfo


class ImageSequenceReader:
    """Reads the images in ``files``, or the pages of ``path`` if ``files`` is empty, at a constant ``frame_rate``.

    ``frame_rate`` is in frames per second, and None means ``DEFAULT_FRAME_RATE``. ``plane_axis`` overrides each file's
    metadata on whether its planes are frames or RGB channels.
    """

    def __init__(
        self, path: Path, files: tuple[Path, ...], frame_rate: Fraction | None, plane_axis: PlaneAxis | None
    ) -> None:
        self.plane_axis = plane_axis
        self.path, self.files, self.frame_rate = path, files, frame_rate or DEFAULT_FRAME_RATE

    def _read_images(self, start_index: int, value_range: ValueRange | None) -> Iterator[Frame]:
        """Return the frames from ``start_index``, normalized by ``value_range``, or each by its own range if None."""
        if self.files:
            return (formats.read_image(path, value_range, self.plane_axis) for path in self.files[start_index:])
        return formats.read_pages(self.path, start_index, value_range, self.plane_axis)

    @cached_property
    def info(self) -> VideoInfo:
        """The clip's properties. The bit depth and the color codes are those of the first frame."""
        frame = next(self._read_images(0, None))
        frame_count = len(self.files) or formats.count_pages(self.path, self.plane_axis)
        info = VideoInfo(frame_count, self.frame_rate, 1 / self.frame_rate, bit_depth=8 * frame.pixels.itemsize)
        return replace(info, color_primaries=frame.cicp[0], color_trc=frame.cicp[1]) if frame.cicp else info

    @cached_property
    def _value_range(self) -> ValueRange | None:
        """The union of all frames' value ranges, or None for a single image or for uint8 and uint16 samples."""
        if len(self.files) == 1 or self.info.bit_depth <= 16:
            return None
        all_frames = self._read_images(0, None)
        # The range of a frame without any valid sample is arbitrary.
        frames = (frame for frame in all_frames if frame.missing is None or not frame.missing.mask.all())
        ranges = [frame.value_range for frame in frames if frame.value_range]
        return ValueRange.from_ranges(ranges) if ranges else None

    def read_frames(self, start_seconds: float, notify: Notify) -> Iterator[Frame]:
        """Yield the frames from ``start_seconds`` after the first frame, each with its index as ``pts``.

        ``notify`` receives a frame's ``notes`` whenever they differ from those of the previous frame.
        """
        start_index = max(math.ceil((start_seconds - TIMESTAMP_TOLERANCE_SECONDS) * self.frame_rate), 0)
        previous_frame: Frame | None = None
        for index, frame in enumerate(self._read_images(start_index, self._value_range), start_index):
            if previous_frame is None or frame.notes != previous_frame.notes:
                for note in frame.notes:
                    notify(note)
            # Temporal fusion blends filled samples into other frames, so the fill uses the previous frame's texture.
            if frame.missing and previous_frame and previous_frame.pixels.shape == frame.pixels.shape:
                frame = replace(
                    frame, pixels=fill_missing_samples(frame.pixels, frame.missing.mask, previous_frame.pixels)
                )
            previous_frame = frame
            yield replace(frame, pts=index, duration=1)
