"""Selects the time range and the region of a source that a job reads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from realatm.errors import InputError
from realatm.media import bayer
from realatm.media.frame import Frame
from realatm.media.image.axes import PlaneAxis
from realatm.media.info import Notify, ignore_message
from realatm.media.pipes import is_pipe
from realatm.media.sources import Source


@dataclass(frozen=True)
class Selection:
    """Which part of each source to read, and how to interpret it.

    Args:
        start: The start of the time range to read from a clip, in seconds.
        end: The end of that time range, in seconds.
        crop: ``(x, y, width, height)`` in pixels, after the frame's orientation is applied.
        frame_rate: Frames per second, for a clip without timestamps.
        bayer: The pattern of a raw mosaic that is stored as grayscale, or ``NONE`` to disable mosaic detection.
        plane_axis: The meaning of the planes of a FITS cube or TIFF stack, overriding its metadata.
    """

    start: float = 0.0
    end: float = math.inf
    crop: tuple[int, ...] | None = None
    frame_rate: Fraction | None = None
    bayer: str | None = None
    plane_axis: PlaneAxis | None = None

    def configure_source(self, source: Source) -> Source:
        """Return a copy of ``source`` with this selection's ``frame_rate`` and ``plane_axis``."""
        return replace(source, frame_rate=self.frame_rate).with_plane_axis(self.plane_axis)


@dataclass(frozen=True)
class FrameSource:
    """The selected frames of a source. If ``is_rereadable``, each ``iter()`` starts an independent pass.

    Args:
        requires_uniform_size: Raise ``InputError`` for a frame whose size differs from the first frame's.
        notify: Receives non-fatal messages about the input.
        on_frame: Called after each frame with the number of frames that a pass has read.
    """

    source: Source
    selection: Selection = Selection()
    requires_uniform_size: bool = False
    notify: Notify = ignore_message
    on_frame: Callable[[int], None] | None = None

    @property
    def is_rereadable(self) -> bool:
        """False for a pipe, which can be read only once."""
        return not is_pipe(self.source.path)

    @property
    def time_range(self) -> tuple[float, float]:
        """The selected start and end in seconds. For an image, the range is unbounded."""
        return (self.selection.start, self.selection.end) if self.source.is_clip else (0.0, math.inf)

    @property
    def frame_count(self) -> int | None:
        """The estimated number of selected frames, or None if it is unknown."""
        if not self.source.is_clip:
            return 1
        info, (start, end) = self.source.info, self.time_range
        end_index = min(info.frame_count or math.inf, end * info.frame_rate)
        return None if end_index == math.inf else max(round(end_index - start * info.frame_rate), 1)

    def intersect_missing_samples(self, frame: Frame) -> Frame:
        """Return ``frame`` with its no-data mask reduced to the samples that are missing in every selected frame.

        A still lacks data only at those samples, since every other sample has a value in at least one frame.
        """
        if frame.missing is None:
            return frame
        mask = frame.missing.mask
        for other_frame in replace(self, on_frame=None):
            mask = mask & (False if other_frame.missing is None else other_frame.missing.mask)
            if not mask.any():
                return replace(frame, missing=None, alpha=None if frame.has_nodata_alpha else frame.alpha)
        return frame.with_missing_samples(replace(frame.missing, mask=mask))

    def _is_demosaicing_required(self, first_frame: Frame) -> bool:
        """Return whether ``selection.bayer`` names a pattern and ``first_frame`` is grayscale.

        Raise ``InputError`` if ``first_frame`` is detected as a mosaic and ``selection.bayer`` is None.
        """
        if self.selection.bayer is None and bayer.detect_mosaic(first_frame.pixels):
            raise InputError(
                f"{self.source.path} looks like a raw Bayer mosaic, and fusion would destroy its color; pass the "
                f"camera's pattern with --bayer {', '.join(bayer.BAYER_PATTERNS)}, or --bayer none for grayscale"
            )
        is_requested = self.selection.bayer in bayer.BAYER_PATTERNS
        if is_requested and not bayer.is_grayscale(first_frame.pixels):
            self.notify(f"--bayer {self.selection.bayer} was ignored, since the input is in color already")
            return False
        return is_requested

    def __iter__(self) -> Iterator[Frame]:
        """Yield the selected frames, demosaiced and cropped. Raise ``InputError`` if the time range has none."""
        start, end = self.time_range
        size, is_mosaic = None, False
        for read_count, frame in enumerate(self.source.read_frames(start, end, self.notify), 1):
            if size is None:
                size, is_mosaic = frame.pixels.shape[:2], self._is_demosaicing_required(frame)
            if self.requires_uniform_size and frame.pixels.shape[:2] != size:
                raise InputError(
                    f"{frame.source_path} differs in size from the clip's first frame "
                    f"({frame.pixels.shape[1]}x{frame.pixels.shape[0]}, expected {size[1]}x{size[0]}); "
                    "move it out of the directory"
                )
            if is_mosaic:
                frame = bayer.demosaic_frame(frame, str(self.selection.bayer))
            if self.on_frame:
                self.on_frame(read_count)
            yield frame.crop_to_rectangle(*self.selection.crop) if self.selection.crop else frame
        if size is None:
            raise InputError(f"{self.source.path} has no frames from {start:g} s to {end:g} s; change the time range")
