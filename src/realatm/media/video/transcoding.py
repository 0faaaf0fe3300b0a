"""Copies or transcodes one audio or subtitle stream, depending on the codecs that the output container supports."""

import math
from fractions import Fraction

import av
from av.container import OutputContainer
from av.filter import Graph
from av.stream import Stream
from av.subtitles.stream import SubtitleStream

from realatm.media.info import Notify
from realatm.media.video.filters import apply_filter_graph, build_filter_graph

_PCM_CODECS = {f"pcm_{sample_type}{order}" for sample_type in ("s16", "s24", "s32", "f32") for order in ("le", "be")}
COPYABLE_AUDIO_CODECS = {
    ".mp4": {"aac", "mp3", "ac3", "eac3", "opus", "flac", "alac"},
    ".mov": {"aac", "mp3", "ac3", "eac3", "alac", *_PCM_CODECS},
    ".webm": {"opus", "vorbis"},
    ".mkv": {"aac", "mp2", "mp3", "ac3", "eac3", "dts", "truehd", "opus", "vorbis", "flac", "alac", *_PCM_CODECS},
    ".avi": set(),  # it has no timestamps, so audio is always transcoded, with silence in any gap
}
"""The audio codecs that players support in each container. FFmpeg would also mux others, which few can play."""
_LOSSY_AUDIO_ENCODERS = {".mp4": "aac", ".webm": "libopus"}  # for the containers without PCM
_LOSSY_SAMPLE_RATE_HZ = 48_000
_LOSSY_BIT_RATE_PER_CHANNEL = 96_000  # bits per second
_OPUS_CHANNEL_LAYOUTS = ("mono", "stereo", "3.0", "quad", "5.0", "5.1", "6.1", "7.1")  # for 1 to 8 channels
_TEXT_SUBTITLE_CODECS = {".mp4": "mov_text", ".mov": "mov_text", ".mkv": "ass", ".webm": "webvtt"}
_MATROSKA_SUBTITLE_CODECS = {"subrip", "ass", "dvd_subtitle", "dvb_subtitle", "hdmv_pgs_subtitle"}
_SUBTITLE_TIME_BASE = Fraction(1, 1000)  # seconds


class StreamCopier:
    """Adds a copy of ``input_stream`` to ``output``, and passes its packets through without decoding them.

    Packet timestamps must already be relative to the output's start. ``min_dts`` is the lowest DTS that the next packet
    may have, in the packets' time base.
    """

    def __init__(self, input_stream: Stream, output: OutputContainer) -> None:
        self.stream = output.add_stream_from_template(input_stream, opaque=True)
        self.min_dts = -math.inf

    def convert_packet(self, packet: av.Packet | None) -> list[av.Packet]:
        """Assign ``packet`` to the output stream, and return it as a one-element list.

        The list is empty if ``packet`` is None, or if its DTS is missing or out of order.
        """
        if packet is None or packet.dts is None or packet.dts < self.min_dts:
            return []
        self.min_dts = packet.dts + (self.stream.type == "audio")  # concatenated recordings may overlap slightly
        packet.stream = self.stream
        return [packet]


class AudioTranscoder:
    """Transcodes ``input_stream`` into a new stream of ``output``: PCM, or lossy if the container has no PCM.

    ``suffix`` identifies the container, such as ``".mp4"``. ``notify`` receives messages on lossy or corrupt audio.
    """

    def __init__(self, input_stream: av.AudioStream, output: OutputContainer, suffix: str, notify: Notify) -> None:
        context = input_stream.codec_context
        layout, sample_rate = context.layout.name, context.sample_rate
        if context.channels <= len(_OPUS_CHANNEL_LAYOUTS) and (suffix in _LOSSY_AUDIO_ENCODERS or "channels" in layout):
            layout = _OPUS_CHANNEL_LAYOUTS[context.channels - 1]
        if encoder_name := _LOSSY_AUDIO_ENCODERS.get(suffix):
            notify(f"the audio was transcoded, since {suffix} does not support {context.name}")
            bit_rate = _LOSSY_BIT_RATE_PER_CHANNEL * context.channels
            self.stream = output.add_stream(encoder_name, _LOSSY_SAMPLE_RATE_HZ, layout=layout, bit_rate=bit_rate)
        else:
            is_high_bit_depth = context.format is not None and context.format.name.startswith("s32")
            self.stream = output.add_stream(
                "pcm_s24le" if is_high_bit_depth else "pcm_s16le", sample_rate, layout=layout
            )
        self.notify = notify
        self.graph: Graph | None = None
        self.input_format: tuple[object, ...] = ()
        self.encoded_sample_count = 0

    def _encode_frame(self, frame: av.AudioFrame | None) -> list[av.Packet]:
        """Resample and encode ``frame``, and return the resulting packets. None flushes the resampler."""
        assert isinstance(self.stream, av.AudioStream)
        resampled_frames = apply_filter_graph(self.graph, frame) if self.graph else []
        self.encoded_sample_count += sum(resampled_frame.samples for resampled_frame in resampled_frames)
        return [packet for resampled_frame in resampled_frames for packet in self.stream.encode(resampled_frame)]

    def convert_packet(self, packet: av.Packet | None) -> list[av.Packet]:
        """Transcode ``packet``, and return the output packets that become available. None flushes the encoder."""
        stream = self.stream
        assert isinstance(stream, av.AudioStream)
        context = stream.codec_context
        assert context.format is not None
        if packet is None:
            return self._encode_frame(None) + stream.encode(None)
        try:
            frames = packet.decode()
        except av.FFmpegError:
            self.notify("corrupt audio packets were replaced by silence")
            return []
        output_packets = []
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            if (input_format := (frame.format.name, frame.layout.name, frame.sample_rate)) != self.input_format:
                output_packets += self._encode_frame(None)
                first_pts = round(self.encoded_sample_count * frame.sample_rate / context.sample_rate)
                # async pads and trims the audio to match its timestamps.
                resample_options = f"{context.sample_rate}:async=1:min_hard_comp=0.02:first_pts={first_pts}"
                format_options = f"sample_fmts={context.format.name}:channel_layouts={context.layout.name}"
                self.graph = build_filter_graph(frame, ("aresample", resample_options), ("aformat", format_options))
                self.input_format = input_format
            output_packets += self._encode_frame(frame)
        return output_packets


class SubtitleTranscoder:
    """Transcodes the text subtitles ``input_stream`` into a new stream of ``output``, with the encoder ``codec``."""

    def __init__(self, input_stream: SubtitleStream, output: OutputContainer, codec: str) -> None:
        self.decoder = input_stream.codec_context
        self.decoder.open(strict=False)  # generates subtitle_header, which defines the styles
        stream = output.add_stream(codec, time_base=_SUBTITLE_TIME_BASE)
        assert isinstance(stream, SubtitleStream)
        self.stream, self.encoder = stream, stream.codec_context
        self.encoder.subtitle_header = self.decoder.subtitle_header

    def convert_packet(self, packet: av.Packet | None) -> list[av.Packet]:
        """Return the transcoded ``packet``, as a one-element list, or ``[]`` if it is None or has no cue."""
        if packet is None or not (cue := self.decoder.decode2(packet)):
            return []
        output_packet = self.encoder.encode_subtitle(cue)
        output_packet.stream, output_packet.time_base = self.stream, packet.time_base
        output_packet.pts, output_packet.dts, output_packet.duration = packet.pts, packet.pts, packet.duration
        return [output_packet]


StreamConverter = StreamCopier | AudioTranscoder | SubtitleTranscoder


def create_stream_converter(
    input_stream: Stream, output: OutputContainer, suffix: str, notify: Notify
) -> StreamConverter | None:
    """Add a stream for the audio or subtitle ``input_stream`` to ``output``, and return its converter.

    Return None, and add no stream, if the input is undecodable or the container ``suffix`` cannot store it. ``notify``
    receives messages on lossy or corrupt audio.
    """
    if input_stream.codec_context is None:  # such as a phone's spatial audio, which accompanies a standard stream
        return None
    codec = input_stream.codec_context.codec
    if isinstance(input_stream, av.AudioStream):
        context = input_stream.codec_context
        if not (context.channels and context.sample_rate):  # a broadcast can declare a stream that has no packets
            return None
        if codec.canonical_name in COPYABLE_AUDIO_CODECS[suffix]:
            return StreamCopier(input_stream, output)
        if suffix in _LOSSY_AUDIO_ENCODERS and context.channels > len(_OPUS_CHANNEL_LAYOUTS):
            return None
        return AudioTranscoder(input_stream, output, suffix, notify)
    text_codec = _TEXT_SUBTITLE_CODECS.get(suffix)
    if codec.canonical_name == text_codec or (suffix == ".mkv" and codec.canonical_name in _MATROSKA_SUBTITLE_CODECS):
        return StreamCopier(input_stream, output)
    if text_codec and codec.text_sub:
        return SubtitleTranscoder(input_stream, output, text_codec)  # type: ignore[arg-type]
    return None
