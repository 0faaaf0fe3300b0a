"""Stream properties of a clip, and the callback type for non-fatal messages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from realatm.media.color import UNSPECIFIED

DEFAULT_FRAME_RATE = Fraction(25)
"""Frames per second, for a clip that declares no frame rate."""
TIMESTAMP_TOLERANCE_SECONDS = 1e-6
"""Tolerance for comparing timestamps, so that a decimal ``--start`` or ``--end`` matches a frame despite rounding."""

Notify = Callable[[str], None]
"""Callback that reports a non-fatal message to the user."""


def ignore_message(_: str) -> None:
    """Discard the message. This is the no-op ``Notify`` callback."""


@dataclass(frozen=True)
class VideoInfo:
    """The timing, pixel format, color properties and metadata of an input clip.

    Args:
        frame_count: The estimated number of frames, or 0 if it is unknown.
        frame_rate: Frames per second.
        time_base: Seconds per unit of ``Frame.pts``.
        start_seconds: The container timestamp of the first frame.
        has_timestamps: Whether the clip stores timestamps.
        pixel_aspect_ratio: A pixel's width divided by its height, in display orientation.
        bit_depth: Bits per sample.
        codec: FFmpeg's name of the codec, ``"ser"``, or empty for an image sequence.
        profile: FFmpeg's name of the codec profile.
        pixel_format: FFmpeg's name of the decoded pixel format.
        chroma: The chroma subsampling, such as ``"420"`` or ``"422"``, or empty for RGB and grayscale.
        colorspace: The H.273 code of the color matrix.
        color_range: FFmpeg's code of the sample range: 0 is unspecified, 1 limited and 2 full.
        color_primaries: The H.273 code of the primaries.
        color_trc: The H.273 code of the transfer function.
        orientation: The signs of the display matrix's four rotation and reflection terms.
        crop_margins: The container's crop in pixels: top, bottom, left and right, before rotation.
        is_ycgco: Whether the samples are YCgCo. ``colorspace`` is then the matrix for the output only.
        mastering_display: HDR mastering display metadata, in x264 and x265 notation.
        light_levels: HDR content light levels, as ``"MaxCLL,MaxFALL"`` in nits.
        tags: Metadata tags, such as the date, the timecode and the title.
        auxiliary_streams: Descriptions of the non-video content that a video output can copy, such as ``"subtitles"``.
        dropped_metadata: Descriptions of the input file's data that no output preserves, such as ``"closed captions"``.
    """

    frame_count: int
    frame_rate: Fraction
    time_base: Fraction
    start_seconds: float = 0.0
    has_timestamps: bool = False
    pixel_aspect_ratio: Fraction | None = None
    bit_depth: int = 8
    codec: str = ""
    profile: str = ""
    pixel_format: str = ""
    chroma: str = ""
    colorspace: int = UNSPECIFIED
    color_range: int = 0
    color_primaries: int = UNSPECIFIED
    color_trc: int = UNSPECIFIED
    orientation: tuple[int, ...] = (1, 0, 0, 1)
    crop_margins: tuple[int, ...] = (0, 0, 0, 0)
    is_ycgco: bool = False
    mastering_display: str = ""
    light_levels: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    auxiliary_streams: tuple[str, ...] = ()
    dropped_metadata: tuple[str, ...] = ()

    def pts_to_seconds(self, pts: int | None) -> float:
        """Convert ``pts``, in units of ``time_base``, to seconds after the first frame."""
        return float((pts or 0) * self.time_base) - self.start_seconds
