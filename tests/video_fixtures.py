"""Helpers that remux, decode and inspect test videos, and write SER files. ``fixtures.write_clip`` encodes videos."""

import struct
from fractions import Fraction

import av
import numpy as np
from fixtures import load_photo_crop

SER_HEADER_BYTES = 178
SER_START_TICKS = 637135310450000000  # 2020-01-02, in units of 100 ns since year 1


def make_panning_frames(frame_count=30):
    """Return crops of a photograph that pan horizontally by 3 pixels per frame."""
    return [load_photo_crop(left=100 + 3 * index) for index in range(frame_count)]


def decode_video(path):
    """Return the frames of the first video stream, decoded by PyAV without realatm's reader."""
    with av.open(path) as container:
        return list(container.decode(video=0))


def detect_beep_timestamps(path):
    """Return the onset, in seconds, of each beep in the first audio stream that follows 0.1 s of silence."""
    onsets, last_loud_timestamp = [], -np.inf
    with av.open(path) as container:
        resampler = av.AudioResampler("fltp")
        for frame in container.decode(audio=0):
            amplitudes = np.abs(resampler.resample(frame)[0].to_ndarray()).max(axis=0)
            loud_timestamps = frame.time + np.flatnonzero(amplitudes > 0.1) / frame.rate
            if len(loud_timestamps):
                if loud_timestamps[0] - last_loud_timestamp > 0.1:
                    onsets.append(loud_timestamps[0])
                last_loud_timestamp = loud_timestamps[-1]
    return onsets


def remux_video(
    input_path,
    output_path,
    offset_seconds=0.0,
    stream_types=("video", "audio"),
    packet_filter=lambda packet: True,
    configure_output=None,
    **options,
):
    """Copy the packets that pass ``packet_filter`` to ``output_path`` without transcoding, and return that path.

    Args:
        offset_seconds: Added to the timestamps of the streams whose type is in ``stream_types``.
        configure_output: Called with the output container before muxing. It may return additional packets.
    """
    with av.open(input_path) as source, av.open(output_path, "w", **options) as output:
        streams = [output.add_stream_from_template(stream, opaque=True) for stream in source.streams]
        extra_packets = configure_output(output) if configure_output else None
        for packet in filter(packet_filter, [packet for packet in source.demux() if packet.size]):
            offset_ticks = round(offset_seconds / packet.time_base) * (packet.stream.type in stream_types)
            packet.pts, packet.dts = (
                packet.pts + offset_ticks,
                None if packet.dts is None else packet.dts + offset_ticks,
            )
            packet.stream = streams[packet.stream_index]
            output.mux(packet)
        output.mux(extra_packets or [])
    return output_path


def add_subtitle_and_chapters(output):
    """Add two chapters that meet at 0.2 s and a subtitle stream, and return a cue from 0.1 to 0.3 s."""
    cue = av.Packet("range 4 km, é".encode())
    cue.stream, cue.time_base = output.add_mux_stream("subrip"), Fraction(1, 1000)
    cue.pts, cue.dts, cue.duration = 100, 100, 200
    chapter_ranges_ms = {"near": (0, 200), "far": (200, 400)}
    output.set_chapters(
        [
            {"id": chapter_id, "start": start, "end": end, "time_base": cue.time_base, "metadata": {"title": title}}
            for chapter_id, (title, (start, end)) in enumerate(chapter_ranges_ms.items(), 1)
        ]
    )
    return [cue]


def write_ser(path, frames, color_id=0, bit_depth=None, endianness_flag=0, ticks=()):
    """Write ``frames`` ``(N, H, W[, 3])`` as a SER file. ``ticks`` are timestamps from ``SER_START_TICKS``."""
    bit_depth = bit_depth or 8 * frames.itemsize
    frame_count, height, width = frames.shape[:3]
    fields = b"LUCAM-RECORDER", 0, color_id, endianness_flag, width, height, bit_depth, frame_count
    header = struct.pack("<14s7i", *fields).ljust(SER_HEADER_BYTES, b"\0")
    trailer = (np.array(ticks, "<i8") + SER_START_TICKS).tobytes()
    path.write_bytes(header + frames.tobytes() + trailer)
    return path
