"""Detects interlaced frames that are flagged as progressive, and corrects their flags."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain

import av
from av.video.reformatter import Interpolation, VideoReformatter

from realatm.errors import InputError
from realatm.media.video.filters import MIN_INTERLACED_SIZE_PIXELS, apply_filter_graph, build_filter_graph

_FIELD_ORDERS = ("tff", "bff")
_MAX_ANALYSIS_WIDTH_PIXELS = 640  # only columns are subsampled, because combing is a property of rows
_IDET_OPTIONS = "intl_thres=1.05"
"""Options of FFmpeg's interlace detection filter, ``idet``."""
_STRICT_FIELDMATCH_OPTIONS = "combmatch=full"
"""Options with which FFmpeg's ``fieldmatch`` filter detects only high-contrast combing."""
_SENSITIVE_FIELDMATCH_OPTIONS = "combmatch=full:cthresh=3:combpel=64"
"""Options with which ``fieldmatch`` also detects low-contrast combing, with false positives on sharp detail."""
_VOTE_WINDOW_FRAMES = 16
"""The number of most recent frames whose ``idet`` classifications determine the field order."""
_MIN_VOTE_COUNT, _MIN_FINAL_VOTE_COUNT = 8, 3  # required for a decision in mid-stream, and at the end of a stream
_MIN_AGREEMENT_FRACTION = 0.8
"""The fraction of votes that must agree to change the field order. Row noise makes single ``idet`` votes random."""


class _FieldOrderDetector:
    """Detects the field order by a vote over the per-frame results of FFmpeg's ``idet``.

    ``field_order`` is ``"tff"`` (top field first), ``"bff"`` (bottom field first), or None for progressive video.
    ``first_frame`` defines the size and bit depth, and is not counted until it is passed to :meth:`add_frame`.
    """

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self.field_order: str | None = None
        self.votes = deque[str](maxlen=_VOTE_WINDOW_FRAMES)
        self.reformatter = VideoReformatter()
        self.width = first_frame.width // math.ceil(first_frame.width / _MAX_ANALYSIS_WIDTH_PIXELS)
        self.pixel_format = "gray16le" if first_frame.format.components[0].bits > 8 else "gray"
        self.luma = self._extract_luma(first_frame)
        self.graph = build_filter_graph(self.luma, ("idet", _IDET_OPTIONS))

    def _extract_luma(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return the luma of ``frame`` as a gray frame of ``self.width`` columns and the original height."""
        return self.reformatter.reformat(
            frame, width=self.width, format=self.pixel_format, interpolation=Interpolation.POINT, threads=1
        )

    def is_latest_frame_combed(self, fieldmatch_options: str) -> bool:
        """Return whether the spatial test of FFmpeg's ``fieldmatch`` filter finds combing in the latest frame.

        ``fieldmatch_options`` sets that test's sensitivity. ``idet`` alone misclassifies vertically scrolling text as
        interlaced.
        """
        graph = build_filter_graph(self.luma, ("fieldmatch", fieldmatch_options))
        return any(
            result.interlaced_frame for result in apply_filter_graph(graph, self.luma) + apply_filter_graph(graph, None)
        )

    @property
    def has_pending_change(self) -> bool:
        """Whether ``field_order`` may be about to change.

        This is true if ``idet`` has classified no frame yet, or classified one of the last two frames as interlaced
        with another field order.
        """
        latest_votes = list(self.votes)[-2:]
        return not latest_votes or any(vote in _FIELD_ORDERS and vote != self.field_order for vote in latest_votes)

    def update_field_order(self, min_vote_count: int) -> None:
        """Update ``field_order`` from ``votes``, the recent ``idet`` results, if there are at least ``min_vote_count``.

        Progressive video requires ``_MIN_AGREEMENT_FRACTION`` of the votes. A field order must lead the opposite order
        by that fraction, and the latest frame must show combing.
        """
        if len(self.votes) < min_vote_count:
            return
        required_count = _MIN_AGREEMENT_FRACTION * len(self.votes)
        margin = self.votes.count("tff") - self.votes.count("bff")
        field_order = "tff" if margin > 0 else "bff"
        if self.votes.count("progressive") >= required_count:
            self.field_order = None
        elif (
            abs(margin) >= required_count
            and field_order != self.field_order
            and self.is_latest_frame_combed(_SENSITIVE_FIELDMATCH_OPTIONS)
        ):
            self.field_order = field_order

    def add_frame(self, frame: av.VideoFrame) -> None:
        """Record the classification of ``frame`` by ``idet``, and update ``field_order``."""
        self.luma = self._extract_luma(frame)
        self.votes.extend(
            result.metadata["lavfi.idet.single.current_frame"] for result in apply_filter_graph(self.graph, self.luma)
        )
        self.update_field_order(_MIN_VOTE_COUNT)


def flag_combed_frames(frames: Iterator[av.VideoFrame], is_live: bool) -> Iterator[av.VideoFrame]:
    """Yield ``frames``, with the interlaced flag and field order set on those that are combed.

    The output is delayed by two frames, or by up to ``_VOTE_WINDOW_FRAMES`` while the field order is undecided. If
    ``is_live``, as for a pipe, only the first ``_MIN_VOTE_COUNT`` frames are delayed, and only if the first frame has
    high-contrast combing.
    """
    if (first_frame := next(frames, None)) is None:
        return
    if (
        first_frame.interlaced_frame
        or first_frame.format.is_bayer
        or min(first_frame.width, first_frame.height) < MIN_INTERLACED_SIZE_PIXELS
    ):
        yield from chain([first_frame], frames)
        return
    detector, buffer = _FieldOrderDetector(first_frame), deque[av.VideoFrame]()
    graphs = {field_order: build_filter_graph(first_frame, ("setfield", field_order)) for field_order in _FIELD_ORDERS}
    buffering_end_index = (
        math.inf if not is_live else _MIN_VOTE_COUNT * detector.is_latest_frame_combed(_STRICT_FIELDMATCH_OPTIONS)
    )

    def drain_buffer(remaining_count: int) -> Iterator[av.VideoFrame]:
        """Yield the oldest buffered frames, flagged with the field order, until ``remaining_count`` frames are left."""
        while len(buffer) > remaining_count:
            frame = buffer.popleft()
            yield from apply_filter_graph(graphs[detector.field_order], frame) if detector.field_order else [frame]

    try:
        for index, frame in enumerate(chain([first_frame], frames)):
            detector.add_frame(frame)
            buffer.append(frame)
            if index >= buffering_end_index:
                yield from drain_buffer(0)
            else:  # idet's votes lag by one frame, and its first one lacks a previous frame
                yield from drain_buffer(_VOTE_WINDOW_FRAMES if detector.has_pending_change else 2)
    except InputError:
        yield from drain_buffer(0)  # the corruption may be after the range that the caller reads
        raise
    detector.update_field_order(_MIN_FINAL_VOTE_COUNT)
    yield from drain_buffer(0)
