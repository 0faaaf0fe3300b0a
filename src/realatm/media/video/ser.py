"""Reads SER version 3, the format of planetary cameras. FFmpeg's demuxer ignores its bit depth and timestamps."""

import struct
from collections.abc import Iterator
from datetime import datetime, timedelta
from fractions import Fraction
from pathlib import Path

import numpy as np

from realatm.errors import InputError
from realatm.media.bayer import demosaic_frame
from realatm.media.frame import Frame, scale_to_uint16, validate_size
from realatm.media.info import DEFAULT_FRAME_RATE, TIMESTAMP_TOLERANCE_SECONDS, Notify, VideoInfo

_HEADER_STRUCT = struct.Struct("<14s7i40s40s40s2q")
_COLOR_ID_MONO, _COLOR_ID_RGB, _COLOR_ID_BGR = 0, 100, 101
_BAYER_PATTERNS = {8: "RGGB", 9: "GRBG", 10: "GBRG", 11: "BGGR"}  # by color ID
_TICKS_PER_SECOND = 10**7  # the epoch is the start of year 1
_PTS_TIME_BASE = Fraction(1, 100_000)  # seconds
_TIMESTAMP_TRIM_FRACTION = 0.1  # discarded at each end of the sorted timestamps, to exclude corrupt ones
_MIN_FRAME_RATE = Fraction(1, 1000)  # frames per second
_BYTE_ORDER_SAMPLE_FRAME_COUNT = 5
"""The number of evenly spaced frames from which the byte order is detected."""
_MAX_GRADIENT_RATIO = 0.8
"""A byte order is selected if its normalized gradient is below this fraction of the other byte order's."""


def _compute_normalized_gradient(frames: np.ndarray) -> float:
    """Return the mean absolute horizontal difference of ``frames``, divided by their standard deviation.

    ``frames`` is ``(N, H, W, C)``, for N frames of uint16 sensor data. Differences are between samples two pixels
    apart, which have the same Bayer color.
    """
    values = frames.astype(np.float32)
    return float(np.abs(values[:, :, 2:] - values[:, :, :-2]).sum() / (values.size * values.std() + 1e-9))


def _detect_byte_order(frames: np.ndarray, bit_depth: int) -> np.dtype:
    """Return the little- or big-endian uint16 dtype of ``frames``, the stored samples ``(N, H, W, C)`` of N frames.

    A byte order is selected if its :func:`_compute_normalized_gradient` is below ``_MAX_GRADIENT_RATIO`` times that of
    the other byte order. Otherwise the result is little-endian, unless the samples fit in ``bit_depth`` bits only as
    big-endian. The header's endianness flag is not used, because capture programs interpret it in opposite ways.
    """
    little_endian, big_endian = frames.view("<u2"), frames.view(">u2")
    little_endian_gradient, big_endian_gradient = (
        _compute_normalized_gradient(little_endian),
        _compute_normalized_gradient(big_endian),
    )
    if min(little_endian_gradient, big_endian_gradient) < _MAX_GRADIENT_RATIO * max(
        little_endian_gradient, big_endian_gradient
    ):
        return big_endian.dtype if big_endian_gradient < little_endian_gradient else little_endian.dtype
    return big_endian.dtype if big_endian.max() < 2**bit_depth <= little_endian.max() else little_endian.dtype


def _decode_text_field(field: bytes) -> str:
    """Return a NUL-padded Latin-1 header ``field`` as text."""
    return field.partition(b"\0")[0].decode("latin-1").strip()


def _convert_ticks_to_pts(ticks: np.ndarray) -> np.ndarray | None:
    """Return the PTS ``(N,)`` of N frames in ``_PTS_TIME_BASE`` units, with the first frame at 0.

    ``ticks``, ``(N,)``, are the capture times in units of 100 ns. The result is None unless there are at least two, and
    all are positive and strictly increasing.
    """
    if len(ticks) < 2 or ticks.min() <= 0:
        return None
    timestamps = (ticks - ticks[0]) // int(_TICKS_PER_SECOND * _PTS_TIME_BASE)
    return timestamps if np.diff(timestamps).min() > 0 else None


def _estimate_frame_rate(ticks: np.ndarray) -> Fraction | None:
    """Return the capture rate in frames per second, or None if it is undefined or outside 0.001 to 100,000.

    ``ticks``, ``(N,)``, are the capture times of N frames in units of 100 ns. They may be shuffled, repeated, or zero.
    """
    indices = np.flatnonzero(ticks > 0)
    if len(indices) < 2:
        return None
    sorted_ticks, trim_count = np.sort(ticks[indices]), int(len(indices) * _TIMESTAMP_TRIM_FRACTION)
    duration = Fraction(int(sorted_ticks[-1 - trim_count] - sorted_ticks[trim_count]), _TICKS_PER_SECOND)
    frame_rate = int(indices[-1 - trim_count] - indices[trim_count]) / duration if duration else Fraction(0)
    return frame_rate.limit_denominator(1001) if _MIN_FRAME_RATE <= frame_rate <= 1 / _PTS_TIME_BASE else None


class SerReader:
    """Reads the frames of a SER file. ``frame_rate``, in frames per second, is used if it has no valid timestamps.

    Attributes:
        shape: ``(H, W, C)`` of one stored frame.
        complete_frame_count: The number of whole frames in the file, which may be less than the header declares.
        timestamps: Each frame's PTS in ``_PTS_TIME_BASE`` units, or None if the file has no valid timestamps.
    """

    def __init__(self, path: Path, frame_rate: Fraction | None) -> None:
        with path.open("rb") as file:
            fields = _HEADER_STRUCT.unpack(file.read(_HEADER_STRUCT.size).ljust(_HEADER_STRUCT.size, b"\0"))
        _, _, self.color_id, _, width, height, self.bit_depth, frame_count = fields[:8]
        observer, camera, telescope, _, utc_ticks = fields[8:]
        if min(width, height, frame_count) < 1 or not 1 <= self.bit_depth <= 16:
            raise InputError(
                f"cannot read {path} as a video: it has no valid SER header (size {width}x{height} and frame count "
                f"{frame_count} must be positive, and bit depth {self.bit_depth} must be 1 to 16)"
            )
        if self.color_id not in (_COLOR_ID_MONO, _COLOR_ID_RGB, _COLOR_ID_BGR, *_BAYER_PATTERNS):
            raise InputError(
                f"{path} has the unsupported SER color ID {self.color_id}, which is not mono (0), Bayer (8 to 11), "
                "RGB (100) or BGR (101); export it as RGB"
            )
        validate_size(width, height, path)
        self.path, self.dtype = path, np.dtype("<u2" if self.bit_depth > 8 else "u1")
        self.shape = (height, width, 3 if self.color_id in (_COLOR_ID_RGB, _COLOR_ID_BGR) else 1)
        self.frame_bytes = int(np.prod(self.shape)) * self.dtype.itemsize
        self.complete_frame_count = min(frame_count, (path.stat().st_size - _HEADER_STRUCT.size) // self.frame_bytes)
        if self.complete_frame_count < 1:
            raise InputError(
                f"{path} is truncated before the end of its first frame, at {path.stat().st_size:,} of "
                f"{_HEADER_STRUCT.size + self.frame_bytes:,} bytes; copy the file again"
            )
        if self.bit_depth > 8:
            self._detect_sample_format()

        text_fields = {"artist": observer, "model": camera, "comment": telescope}
        tags = {key: _decode_text_field(field) for key, field in text_fields.items()}
        if 0 < utc_ticks < 9998 * 365 * 86400 * _TICKS_PER_SECOND:  # within the range of datetime
            tags["creation_time"] = (datetime.min + timedelta(seconds=utc_ticks / _TICKS_PER_SECOND)).isoformat() + "Z"

        ticks = self._read_capture_times(frame_count)
        self.timestamps = _convert_ticks_to_pts(ticks)
        self.has_invalid_timestamps = self.timestamps is None and len(ticks) > 1
        if self.timestamps is None:
            frame_rate = frame_rate or _estimate_frame_rate(ticks) or DEFAULT_FRAME_RATE
            time_base = 1 / frame_rate
        else:
            time_base = _PTS_TIME_BASE
            frame_rate = ((frame_count - 1) / (int(self.timestamps[-1]) * time_base)).limit_denominator(1001)
        self.info = VideoInfo(
            frame_count,
            frame_rate,
            time_base,
            has_timestamps=self.timestamps is not None,
            bit_depth=8 * self.dtype.itemsize,
            codec="ser",
            tags={key: value for key, value in tags.items() if value},
        )

    def _detect_sample_format(self) -> None:
        """Set ``dtype`` and ``bit_depth`` of a file with 16-bit samples from a subset of its frames and rows."""
        indices = np.linspace(0, self.complete_frame_count - 1, _BYTE_ORDER_SAMPLE_FRAME_COUNT, dtype=int)
        row_stride = max(self.shape[0] // 128, 1)
        frames = np.stack([self._read_samples(index)[::row_stride] for index in indices])
        self.dtype = _detect_byte_order(frames, self.bit_depth)
        if frames.view(self.dtype).max() >= 2**self.bit_depth:  # some programs scale the samples to 16 bits
            self.bit_depth = 16

    def _read_samples(self, index: int) -> np.ndarray:
        """Return the unscaled uint8 or uint16 samples ``(H, W, C)`` of the frame at ``index``."""
        offset = _HEADER_STRUCT.size + int(index) * self.frame_bytes
        return np.fromfile(self.path, self.dtype, int(np.prod(self.shape)), offset=offset).reshape(self.shape)

    def _read_capture_times(self, frame_count: int) -> np.ndarray:
        """Return the capture times ``(frame_count,)`` in units of 100 ns, or an empty array if any is missing."""
        offset = min(_HEADER_STRUCT.size + frame_count * self.frame_bytes, self.path.stat().st_size)
        ticks = np.fromfile(self.path, "<i8", min(frame_count, self.complete_frame_count), offset=offset)
        return ticks if len(ticks) == frame_count else ticks[:0]

    def _read_frame(self, index: int, pts: int, duration: int) -> Frame:
        """Return the frame at ``index`` as gray or RGB, demosaiced and scaled to the range of its dtype.

        ``pts`` and ``duration`` are in units of ``info.time_base``.
        """
        pixels = self._read_samples(index)
        pixels = scale_to_uint16(pixels, self.bit_depth) if self.bit_depth > 8 else pixels
        frame = Frame(pixels[..., ::-1] if self.color_id == _COLOR_ID_BGR else pixels, pts=pts, duration=duration)
        return demosaic_frame(frame, _BAYER_PATTERNS[self.color_id]) if self.color_id in _BAYER_PATTERNS else frame

    def read_frames(self, start_seconds: float, notify: Notify) -> Iterator[Frame]:
        """Yield the complete frames from ``start_seconds`` after the first frame.

        If the file is truncated, ``InputError`` is raised after the last complete frame. ``notify`` receives a message
        if the timestamps are invalid.
        """
        info = self.info
        if self.has_invalid_timestamps:
            notify(
                "its timestamps are out of order, repeated or missing, so its frames are evenly spaced "
                f"at {float(info.frame_rate):.4g} fps; --fps sets another rate"
            )
        timestamps = np.arange(self.complete_frame_count) if self.timestamps is None else self.timestamps
        nominal_duration = max(round(1 / (info.frame_rate * info.time_base)), 1)
        durations = np.diff(timestamps, append=timestamps[-1] + nominal_duration)
        start_index = np.searchsorted(timestamps, (start_seconds - TIMESTAMP_TOLERANCE_SECONDS) / info.time_base)
        for index in range(start_index, self.complete_frame_count):
            yield self._read_frame(index, int(timestamps[index]), int(durations[index]))
        if self.complete_frame_count < info.frame_count:
            end_seconds = float((self.complete_frame_count - 1.5) / info.frame_rate)
            raise InputError(
                f"{self.path} is truncated after {self.complete_frame_count} of {info.frame_count} frames; "
                f"copy the file again, or restore the valid part with --end {end_seconds:.4f}"
            )
