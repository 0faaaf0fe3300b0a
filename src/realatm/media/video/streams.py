"""Muxes a source's audio, subtitles and attachments into an output video."""

import av
from av.container import InputContainer, OutputContainer

from realatm.media.info import Notify
from realatm.media.video.demuxing import (
    MAX_TIMESTAMP_OVERLAP_SECONDS,
    SEEK_MARGIN_SECONDS,
    get_packet_timestamp,
    get_stream_type,
    read_packets,
    seek_before,
)
from realatm.media.video.geotags import LocationFilter
from realatm.media.video.transcoding import (
    COPYABLE_AUDIO_CODECS,
    StreamConverter,
    StreamCopier,
    create_stream_converter,
)

MAX_PRIMING_SECONDS = 0.1
"""Audio that precedes the first video frame by at most this long is treated as encoder priming samples."""


def supports_auxiliary_streams(suffix: str) -> bool:
    """Return whether the container ``suffix`` can store streams other than video."""
    return suffix in COPYABLE_AUDIO_CODECS


class AuxiliaryStreamMuxer:
    """Muxes the non-video streams of ``source`` into ``output``. ``dropped_streams`` describes those that it omits.

    Args:
        suffix: The container format of ``output``, such as ``".mp4"``.
        time_range: The source timestamps in seconds at which the output starts and ends.
        is_trimmed: Whether the output starts after the source's start, so that earlier packets are dropped.
        location_filter: Removes the recording location from the streams' tags.
        excluded_indices: The indices of the streams to omit, because they contain the recording location.
        notify: Receives messages on transcoded, corrupt or dropped audio.
    """

    def __init__(
        self,
        source: InputContainer,
        output: OutputContainer,
        suffix: str,
        time_range: tuple[float, float],
        is_trimmed: bool,
        location_filter: LocationFilter,
        excluded_indices: set[int],
        notify: Notify,
    ) -> None:
        self.output, self.suffix, self.is_trimmed = output, suffix, is_trimmed
        self.origin_seconds, self.end_seconds = time_range
        self.converters: dict[int, StreamConverter] = {}  # by source stream index
        self.dropped_streams: list[str] = []
        self.notify = notify
        self.last_audio_timestamps: dict[int, float] = {}  # seconds, by source stream index
        for stream in (*source.streams.audio, *source.streams.subtitles):
            if stream.index in excluded_indices:
                self.dropped_streams.append(f"subtitle track {stream.index} (GPS telemetry)")
            elif converter := create_stream_converter(stream, output, suffix, notify):
                tags = {key: value for key, value in stream.metadata.items() if key in ("language", "title")}
                converter.stream.metadata.update(location_filter.filter_tags(tags))
                converter.stream.disposition = stream.disposition
                self.converters[stream.index] = converter
            else:
                self.dropped_streams.append(f"{'sound' if stream.type == 'audio' else 'subtitle'} track {stream.index}")
        for attachment in source.streams.attachments:
            if attachment.index in excluded_indices:
                self.dropped_streams.append(f"attachment {attachment.index} (GPS telemetry)")
            elif suffix == ".mkv":
                output.add_stream_from_template(attachment)
            else:
                self.dropped_streams.append("attachments")
        if is_trimmed and not source.streams.subtitles:  # a cue that is still active may have started at any time
            seek_before(source, self.origin_seconds)
        self.packets = read_packets(source) if self.converters else iter(())

    def _is_preroll_allowed(self, packet: av.Packet, timestamp: float) -> bool:
        """Return whether an audio ``packet`` that precedes the output's start may be copied.

        ``timestamp`` is the packet's source timestamp in seconds. The result is false for a trimmed output. MP4 and MOV
        accept any such packet, because players skip it. Other containers would delay the video instead, so they accept
        only encoder priming samples within ``MAX_PRIMING_SECONDS`` of the start.
        """
        is_priming = packet.has_sidedata("skip_samples") and self.origin_seconds - timestamp < MAX_PRIMING_SECONDS
        return not self.is_trimmed and (is_priming or self.suffix in (".mp4", ".mov"))

    def _rebase_packet(self, packet: av.Packet, timestamp: float) -> bool:
        """Shift ``packet`` in place to the output's timeline, and return whether to mux it.

        ``timestamp`` is the packet's source timestamp in seconds. A subtitle's duration is clipped to the output's time
        range.
        """
        time_base, converter = packet.time_base, self.converters[packet.stream_index]
        packet_end = timestamp + float((packet.duration or 0) * time_base)
        if timestamp >= self.end_seconds:
            return False
        is_before_start = timestamp < self.origin_seconds
        if get_stream_type(packet) == "subtitle":
            if is_before_start and packet_end <= self.origin_seconds:
                return False
            timestamp = max(timestamp, self.origin_seconds)
            packet.duration = round((min(packet_end, self.end_seconds) - timestamp) / time_base)
        elif (
            is_before_start and isinstance(converter, StreamCopier) and not self._is_preroll_allowed(packet, timestamp)
        ):
            return False
        packet.pts = packet.dts = round((timestamp - self.origin_seconds) / time_base)
        return True

    def mux_packets_until(self, source_seconds: float) -> None:
        """Mux packets up to the source timestamp ``source_seconds``, which interleaves them with the video frames."""
        for packet in self.packets:
            if (timestamp := get_packet_timestamp(packet)) is None:
                continue
            if get_stream_type(packet) == "audio":
                if (
                    timestamp
                    < self.last_audio_timestamps.get(packet.stream_index, timestamp) - MAX_TIMESTAMP_OVERLAP_SECONDS
                ):
                    self.notify("the audio timestamps restart in mid-stream, so some of the later audio was dropped")
                self.last_audio_timestamps[packet.stream_index] = timestamp
            if packet.stream_index in self.converters and self._rebase_packet(packet, timestamp):
                self.output.mux(self.converters[packet.stream_index].convert_packet(packet))
            if timestamp >= source_seconds:
                return

    def flush_streams(self) -> None:
        """Mux the remaining packets of the time range, and flush the encoders."""
        self.mux_packets_until(self.end_seconds + SEEK_MARGIN_SECONDS)
        for converter in self.converters.values():
            self.output.mux(converter.convert_packet(None))
