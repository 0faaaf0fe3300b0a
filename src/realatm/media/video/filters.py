"""Builds and runs FFmpeg filter graphs, and deinterlaces video with the ``bwdif`` filter."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain

import av
from av.filter import Graph

from realatm.errors import InputError

MIN_INTERLACED_SIZE_PIXELS = 8  # bwdif needs a few rows of each chroma plane


def build_filter_graph(template: av.VideoFrame | av.AudioFrame, *filters: tuple[str, str]) -> Graph:
    """Return a linear graph of ``filters``, each ``(name, options)``, for frames in the format of ``template``."""
    graph, time_base = Graph(), template.time_base or Fraction(1)
    if isinstance(template, av.VideoFrame):
        format_options = f"video_size={template.width}x{template.height}:pix_fmt={template.format.name}"
        color_options = f"colorspace={template.colorspace}:range={template.color_range}"
        source, sink_name = graph.add("buffer", f"{format_options}:{color_options}:time_base={time_base}"), "buffersink"
    else:
        format_options = (
            f"sample_rate={template.sample_rate}:sample_fmt={template.format.name}"
            f":channel_layout={template.layout.name}"
        )
        source, sink_name = graph.add("abuffer", f"{format_options}:time_base={time_base}"), "abuffersink"
    graph.link_nodes(source, *(graph.add(name, options) for name, options in filters), graph.add(sink_name)).configure()
    return graph


def apply_filter_graph(graph: Graph, frame: av.VideoFrame | av.AudioFrame | None) -> list:
    """Push ``frame`` into ``graph``, and return the output frames that become available. None flushes the graph."""
    graph.push(frame)
    output_frames = []
    with suppress(av.BlockingIOError, av.EOFError):
        while True:
            output_frames.append(graph.pull())
    return output_frames


def is_interlaced(frame: av.VideoFrame) -> bool:
    """Return whether ``frame`` is flagged as interlaced and is large enough to deinterlace."""
    return frame.interlaced_frame and min(frame.width, frame.height) >= MIN_INTERLACED_SIZE_PIXELS


def deinterlace_frames(
    first_frame: av.VideoFrame, remaining_frames: Iterator[av.VideoFrame]
) -> Iterator[av.VideoFrame]:
    """Yield one progressive frame for each input frame, with the same PTS and duration, using ``bwdif``.

    The input is ``first_frame``, which defines the format, followed by ``remaining_frames``.
    """
    graph = build_filter_graph(first_frame, ("bwdif", "mode=send_frame:deint=interlaced"))
    pending_timestamps = deque[tuple[int | None, int]]()  # (PTS, duration), saved because bwdif rescales them

    def filter_frame(frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
        """Push ``frame``, and yield the available output frames with their original timing. None flushes the graph."""
        for output_frame in apply_filter_graph(graph, frame):
            output_frame.pts, output_frame.duration = pending_timestamps.popleft()
            yield output_frame

    try:
        for frame in chain([first_frame], remaining_frames):
            pending_timestamps.append((frame.pts, frame.duration))
            yield from filter_frame(frame)
    except InputError:
        yield from filter_frame(None)  # the corruption may be after the range that the caller reads
        raise
    yield from filter_frame(None)
