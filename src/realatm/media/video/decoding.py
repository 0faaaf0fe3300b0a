"""Decodes a video's frames, and raises an error for corruption or truncation, which FFmpeg would conceal."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import av
from av.container import InputContainer

from realatm.errors import InputError
from realatm.media.frame import MAX_PIXEL_COUNT, validate_size
from realatm.media.info import DEFAULT_FRAME_RATE, Notify
from realatm.media.pipes import is_pipe
from realatm.media.video.demuxing import (
    allows_timestamp_discontinuities,
    get_demuxer_name,
    get_packet_timestamp,
    has_timestamps,
    read_packets,
    seek_before,
)
from realatm.media.video.integrity import describe_truncation, measure_packet_gaps

_MAX_CORRUPT_PACKETS_AT_SPLICE = 2
"""The number of packets that may be flagged as corrupt where two MPEG-TS recordings are concatenated."""
_MAX_PACKET_GAP_BYTES, _MAX_PACKET_GAP_SECONDS = 512, 0.01
"""A gap between Matroska packets that exceeds both limits indicates that the demuxer skipped corrupt data."""
_MAX_REORDERED_FRAMES = 16  # the limit in H.264 and HEVC
_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRACTION = 1.0, 0.1
"""A container's declared duration may exceed its content by the larger of these without a warning."""


def find_primary_stream(container: InputContainer, path: Path) -> av.VideoStream:
    """Return the main video stream of ``container``, or raise an ``InputError`` naming ``path`` if none is usable."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise InputError(f"{path} has no video stream; pass a video, an image or a directory")
    if stream.codec_context is None:
        raise InputError(
            f"{path} uses an unsupported codec, such as camera raw video: FFmpeg has no decoder for stream "
            f"{stream.index}; export it as ProRes"
        )
    validate_size(stream.codec_context.width, stream.codec_context.height, path)
    return stream


def _create_decoder_context(stream: av.VideoStream) -> av.VideoCodecContext:
    """Return a decoder context for ``stream`` that reports corrupt data and decodes WebM's alpha channel."""
    context = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and context.name in ("vp8", "vp9"):  # FFmpeg's native decoders ignore WebM's alpha
        context = av.CodecContext.create({"vp8": "libvpx", "vp9": "libvpx-vp9"}[context.name], "r")  # type: ignore
    context.options = {"err_detect": "crccheck+explode", "max_pixels": str(MAX_PIXEL_COUNT)}
    if context.name == "h264":
        # "explode" would also fail on the harmless missing references of a trimmed stream. With one thread, the decoder
        # flags every frame to which it applied error concealment.
        context.options["err_detect"] = "crccheck"
        context.thread_count = 1
    return context


def _skip_to_keyframe(packets: Iterator[av.Packet], start_seconds: float | None, notify: Notify) -> Iterator[av.Packet]:
    """Return ``packets`` from the last keyframe at or before the container timestamp ``start_seconds``.

    If there is no such keyframe, or ``start_seconds`` is None, the packets start at the first keyframe. If
    ``start_seconds`` is None, ``notify`` receives a message with the number of frames skipped before that keyframe.
    """
    gop_packets: list[av.Packet] = []
    undecodable_count = 0
    for packet in packets:
        timestamp = get_packet_timestamp(packet)
        is_after_start = start_seconds is None or (timestamp is not None and timestamp > start_seconds)
        if packet.is_keyframe and not (is_after_start and gop_packets) and (timestamp is not None or not gop_packets):
            gop_packets = [packet]
        elif gop_packets:
            gop_packets.append(packet)
        else:
            undecodable_count += not packet.is_discard
        if is_after_start and gop_packets:
            break
    if undecodable_count and gop_packets and start_seconds is None:
        notify(f"skipped {undecodable_count} frames before the first keyframe, which cannot be decoded")
    return chain(gop_packets, packets)


class Decoder:
    """One decoding pass over the primary video stream of ``container``.

    Args:
        path: The file or pipe that ``container`` was opened from.
        notify: Receives non-fatal messages, such as the number of skipped frames.
        origin_seconds: The container timestamp of the video's first frame, or None if this pass starts at that frame.
    """

    def __init__(
        self, container: InputContainer, path: Path, notify: Notify, origin_seconds: float | None = None
    ) -> None:
        self.container, self.path, self.notify, self.origin_seconds = container, path, notify, origin_seconds
        self.stream = find_primary_stream(container, path)
        self.decoded_seconds = 0.0  # the time from the video's first frame to the latest decoded frame
        self.stream_end_seconds: dict[int, float] = {}  # the end time of the latest packet, by stream index

    def _create_data_error(self, condition: str, detail: str) -> InputError:
        """Return an error for invalid video data, which suggests an ``--end`` value that precedes that data.

        ``condition`` is ``"truncated"`` or ``"corrupt"``, and ``detail`` describes the invalid data.
        """
        cause = f"{self.path} is {condition} after {self.decoded_seconds:.2f} s: {detail}"
        end_seconds = math.floor(self.decoded_seconds * 1000) / 1000
        alternative = f", or restore the valid part with --end {end_seconds:.3f}" if self.decoded_seconds > 0 else ""
        return InputError(f"{cause}; copy the file again{alternative}")

    def _read_video_packets(self) -> Iterator[av.Packet]:
        """Yield the packets of the primary stream, and raise an ``InputError`` if the demuxer skipped corrupt data."""
        demuxer_resynchronizes = get_demuxer_name(self.container) == "matroska"
        for packet, gap_bytes in measure_packet_gaps(read_packets(self.container)):
            if (timestamp := get_packet_timestamp(packet)) is not None:
                previous_end = self.stream_end_seconds.get(packet.stream_index, timestamp)
                # Resynchronizing after unparsable data leaves a gap in both the byte offsets and the timestamps.
                has_gap = gap_bytes > _MAX_PACKET_GAP_BYTES and timestamp > previous_end + _MAX_PACKET_GAP_SECONDS
                if demuxer_resynchronizes and has_gap:
                    detail = f"the demuxer skipped {gap_bytes:,} bytes and {timestamp - previous_end:.2f} s"
                    raise self._create_data_error("corrupt", detail)
                packet_end = timestamp + float((packet.duration or 0) * packet.time_base)
                self.stream_end_seconds[packet.stream_index] = max(previous_end, packet_end)
            if packet.stream_index == self.stream.index:
                yield packet

    def _validate_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yield ``packets``, and raise an ``InputError`` at a packet that is flagged as corrupt.

        In MPEG-TS and similar formats, up to ``_MAX_CORRUPT_PACKETS_AT_SPLICE`` such packets are accepted directly
        before a keyframe, where another recording may start.
        """
        pending_packets: list[av.Packet] = []
        for packet in packets:
            if packet.is_keyframe and allows_timestamp_discontinuities(self.container):
                yield from pending_packets
                pending_packets = []
            if pending_packets or packet.is_corrupt:
                pending_packets.append(packet)
            else:
                yield packet
            if len(pending_packets) > _MAX_CORRUPT_PACKETS_AT_SPLICE:
                detail = f"the demuxer flagged a packet of {pending_packets[0].size:,} bytes as invalid"
                raise self._create_data_error("corrupt", detail)
        if pending_packets:
            raise self._create_data_error("truncated", "its last packet is partial")

    def _decode_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
        """Yield the frames of ``packets``, then raise an ``InputError`` if the container shows that data is missing."""
        context, last_packet = _create_decoder_context(self.stream), None
        try:
            for last_packet in packets:
                yield from context.decode(last_packet)
        except InputError:
            if is_pipe(self.path):  # a pipe cannot be read again, so its partial output must get the buffered frames
                yield from context.decode(None)
            raise
        yield from context.decode(None)
        if last_packet is None:
            return
        if detail := describe_truncation(self.container, self.path, last_packet):
            raise self._create_data_error("truncated", detail)
        entries = self.stream.index_entries
        is_avi = get_demuxer_name(self.container) == "avi"
        if is_avi and len(entries) and (last_packet.dts or 0) < entries[-1].timestamp:
            raise InputError(
                f"{self.path} is corrupt: its index lists frames up to number {entries[-1].timestamp}, "
                f"but those after number {last_packet.dts or 0} are missing; copy the file again"
            )

    def _create_decode_error(self, remaining_packets: Iterator[av.Packet], detail: str) -> InputError:
        """Return an ``InputError`` for a frame that cannot be decoded.

        The error reports truncation if ``remaining_packets`` is empty. Otherwise it reports corruption, with ``detail``
        as the cause.
        """
        with suppress(av.FFmpegError):
            if next(remaining_packets, None) is None:
                return self._create_data_error("truncated", "its last packet is partial")
        return self._create_data_error("corrupt", detail)

    def _record_progress(self, frame: av.VideoFrame, frame_index: int) -> None:
        """Set ``decoded_seconds`` from the PTS of ``frame``, or from ``frame_index`` if there is no PTS."""
        frame_interval = 1 / float(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
        timestamp = frame_index * frame_interval
        if has_timestamps(self.container) and frame.pts is not None and self.stream.time_base:
            timestamp = float(frame.pts * self.stream.time_base)
        if self.origin_seconds is None:
            self.origin_seconds = timestamp
        self.decoded_seconds = max(timestamp - self.origin_seconds, 0)

    def _report_duration_mismatch(self) -> None:
        """Notify the user if the packets end before the container's declared duration by more than the tolerance."""
        declared_seconds = (self.container.duration or 0) / av.time_base
        actual_seconds = max(self.stream_end_seconds.values(), default=0)
        is_reliable = has_timestamps(self.container) and not allows_timestamp_discontinuities(self.container)
        tolerance = max(_DURATION_TOLERANCE_SECONDS, _DURATION_TOLERANCE_FRACTION * declared_seconds)
        if is_reliable and actual_seconds < declared_seconds - tolerance:
            self.notify(f"the container declares {declared_seconds:.2f} s, but contains {actual_seconds:.2f} s")

    def decode_frames(self, start_seconds: float | None = None) -> Iterator[av.VideoFrame]:
        """Yield every frame from a keyframe at or before the container timestamp ``start_seconds``.

        If ``start_seconds`` is None, decoding starts at the first keyframe. Corruption or truncation raises
        ``InputError``.
        """
        if start_seconds is not None:
            if get_demuxer_name(self.container) == "avi":  # its timestamps are in decoding order
                start_seconds -= _MAX_REORDERED_FRAMES / float(self.stream.guessed_rate or DEFAULT_FRAME_RATE)
            seek_before(self.container, start_seconds)
        packets: Iterator[av.Packet] = iter(())
        frame_count = 0
        try:
            packets = self._validate_packets(_skip_to_keyframe(self._read_video_packets(), start_seconds, self.notify))
            for frame in self._decode_packets(packets):
                if frame.is_corrupt:
                    if frame_count or frame.key_frame:
                        raise self._create_decode_error(packets, "the decoder flagged a frame as invalid")
                    continue  # a leading frame of an open GOP, whose reference frames were trimmed
                self._record_progress(frame, frame_count)
                frame_count += 1
                yield frame
        except av.error.PatchWelcomeError as error:
            raise InputError(
                f"{self.path} uses an unsupported feature of the {self.stream.name} codec; export it as H.264 or ProRes"
            ) from error
        except av.FFmpegError as error:
            raise self._create_decode_error(packets, f"FFmpeg reported {error.strerror!r}") from error
        self._report_duration_mismatch()
