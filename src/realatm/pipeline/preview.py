"""Previews: fuses a few frames around a timestamp once, then sharpens and composes them at any ``amount``."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from realatm.errors import InputError
from realatm.fusion.analysis.shot_detection import FrameType, analyze_frames
from realatm.fusion.stacking.stacker import HalfStacks, Stack
from realatm.fusion.video.pipeline import FusedFrame
from realatm.media.frame import Frame
from realatm.media.info import TIMESTAMP_TOLERANCE_SECONDS
from realatm.pipeline.frame_reader import SourcePixels, promote_to_16_bits
from realatm.pipeline.restore import RestorationJob
from realatm.pipeline.selection import FrameSource
from realatm.restoration.arrays import InputFrame
from realatm.restoration.clip_stages import compose_frames, group_by_key_frame, sharpen_frames
from realatm.restoration.concurrency import fork_items, limit_fusion_threads
from realatm.restoration.postprocessing import PostProcessor
from realatm.restoration.report import RestorationReport
from realatm.restoration.restorer import Restorer
from realatm.restoration.verification import SplitHalfConsistency, compute_split_half_consistency
from realatm.tensors import planes_to_pixels

PREVIEW_FRAME_COUNT = 12  # the default length of a preview
PREROLL_FRAME_COUNT = 24  # frames fused before the requested timestamp, so that the temporal average converges
MAX_STILL_PREVIEW_FRAME_COUNT = 48  # the approximate number of frames stacked for the preview of a still


class PreviewFrame(NamedTuple):
    """An input ``frame``, with the fused frames from which its restored frame is computed.

    Args:
        fused_frames: The fusion results of the earlier frames on which the restored frame depends, followed by that of
            ``frame``. It is empty if the frame is restored without fusion.
    """

    frame: Frame
    fused_frames: Sequence[FusedFrame] = ()


def _copy_color_channels(frame: Frame) -> Tensor:
    """Return a validated copy of the color channels of ``frame``: ``(H, W, 1 or 3)``, uint8, uint16 or float32."""
    return InputFrame.from_array(frame.pixels).pixels


@dataclass
class Preview:
    """A few consecutive frames of a clip, or the single frame of an image or a still, to restore at any amount.

    Args:
        restorer: Supplies the generator that sharpens the frames.
        selected_index: The index in ``frames`` of the requested timestamp.
        matches_full_run: Whether fusion used the same frames as a full run would, which makes the results equal.
        stack: The stack of a still, or None for a clip or an image.
        sharpen: Whether the generator is applied to ``stack``.
        get_half_stacks: For a still, returns a stack of each half of its frames, computed on the first call.
    """

    restorer: Restorer
    frames: list[PreviewFrame]
    selected_index: int
    matches_full_run: bool
    stack: Stack | None = None
    sharpen: bool = True
    get_half_stacks: Callable[[], HalfStacks] | None = None
    _cached_amount: float | None = field(default=None, init=False)
    _cached_results: dict[int, Tensor] = field(default_factory=dict, init=False)

    def _compute_restored_pixels(self, index: int, amount: float) -> Tensor:
        """Return frame ``index`` sharpened at ``amount`` and composed: ``(H, W, C)``, in the input frame's dtype."""
        frame, fused_frames = self.frames[index]
        postprocessor = PostProcessor(self.restorer.inference, amount)
        if self.stack is not None:
            return planes_to_pixels(postprocessor.process_stack(self.stack, self.sharpen), _copy_color_channels(frame))
        if fused_frames:
            return list(compose_frames(sharpen_frames(fused_frames, postprocessor)))[-1]
        return postprocessor.restore_single_frame(_copy_color_channels(frame))

    def _get_restored_pixels(self, index: int, amount: float) -> Tensor:
        """Return frame ``index`` restored at ``amount``: ``(H, W, C)``, in the input's dtype.

        Results are cached for the most recent ``amount``.
        """
        if amount != self._cached_amount:
            self._cached_amount = amount
            self._cached_results.clear()
        if index not in self._cached_results:
            self._cached_results[index] = self._compute_restored_pixels(index, amount)
        return self._cached_results[index]

    def get_input_frame(self, index: int) -> Frame:
        return self.frames[index].frame

    def get_restored_frame(self, index: int, amount: float) -> Frame:
        """Return frame ``index`` restored at ``amount`` (0 to 2), with the metadata of its input frame."""
        return replace(self.get_input_frame(index), pixels=self._get_restored_pixels(index, amount).numpy())

    def verify_still(self, amount: float) -> tuple[Frame, Tensor, SplitHalfConsistency]:
        """Return a still's input frame, its result at ``amount`` (0 to 2), and its split-half consistency.

        The result is float RGB ``(1, 3, H, W)`` in about [0, 1].
        """
        if self.get_half_stacks is None or self.stack is None:
            raise InputError(
                "the split-half check requires the preview of a still, but this preview has "
                f"{len(self.frames)} unstacked frames; set the field result to still"
            )
        postprocessor = PostProcessor(self.restorer.inference, amount)
        return (
            self.get_input_frame(0),
            postprocessor.process_stack(self.stack, sharpen=True),
            compute_split_half_consistency(self.get_half_stacks(), postprocessor, sharpen=True),
        )

    def format_report(self, amount: float) -> str:
        """Return the one-line ``RestorationReport`` of ``frames`` at ``amount``, or an empty string without fusion."""
        report = RestorationReport()
        if self.stack:
            report.record_stack(self.stack)
        for index, (_, fused_frames) in enumerate(self.frames):
            if fused_frames:
                # The first frame counts as a shot start, even if its shot began earlier.
                fused_frame = fused_frames[-1] if index else fused_frames[-1]._replace(frame_type=FrameType.SHOT_START)
                report.record_frame(fused_frame, self._get_restored_pixels(index, amount))
        return str(report) if report.frame_type_counts or report.stacked_frame_counts else ""


def _limit_time_range(source: FrameSource, start: float, end: float) -> FrameSource:
    """Return ``source`` with its time range intersected with the range from ``start`` to ``end`` seconds."""
    selection = source.selection
    return replace(source, selection=replace(selection, start=max(start, selection.start), end=min(end, selection.end)))


def _select_preview_frames(
    frames: Iterable[PreviewFrame], source: FrameSource, timestamp: float, frame_count: int
) -> tuple[list[PreviewFrame], int]:
    """Return up to ``frame_count`` of ``frames`` from ``timestamp`` seconds on, and that timestamp's index among them.

    If ``frames`` ends too early, the selection is its last ``frame_count`` frames. ``source`` supplies the time base.
    """
    window = deque[PreviewFrame](maxlen=frame_count)
    count_from_timestamp = 0
    for preview_frame in frames:
        window.append(preview_frame)
        if source.source.info.pts_to_seconds(preview_frame.frame.pts) + TIMESTAMP_TOLERANCE_SECONDS >= timestamp:
            count_from_timestamp += 1
        if count_from_timestamp == frame_count:
            break
    return list(window), len(window) - max(count_from_timestamp, 1)


def _fuse_preview_frames(
    source: FrameSource, restorer: Restorer, frame_shape: tuple[int, ...]
) -> Iterator[PreviewFrame]:
    """Yield a ``PreviewFrame`` for each frame of ``source``, fused by ``restorer``.

    Each one includes the earlier frames of its ``group_by_key_frame`` group, because a group shares one
    ``ResidualCache``. ``frame_shape`` is the shape ``(H, W, C)`` of the first frame of ``source``.
    """
    leading_frames, trailing_frames = fork_items(source)
    analyzed_frames = analyze_frames(map(_copy_color_channels, leading_frames))
    fused_frames = restorer.fuse_frames(
        analyzed_frames, restorer.get_stream_options(frame_shape, prefetch=False, live=False)
    )
    previous_group: list[FusedFrame] = []
    for group in group_by_key_frame(fused_frames):
        current_group: list[FusedFrame] = []
        for fused_frame in group:
            current_group.append(fused_frame)
            # The original of a duplicate may be in the previous group.
            earlier_frames = previous_group if fused_frame.frame_type is FrameType.DUPLICATE else []
            yield PreviewFrame(next(trailing_frames), earlier_frames + current_group)
        previous_group = current_group


def read_frame_at(source: FrameSource, timestamp: float) -> Frame:
    """Return the first frame of ``source`` at or after ``timestamp`` seconds."""
    return next(iter(_limit_time_range(source, timestamp, source.selection.end)))


def _create_still_preview(job: RestorationJob, source: FrameSource, timestamp: float, input_frame: Frame) -> Preview:
    """Return the preview of a still of about ``MAX_STILL_PREVIEW_FRAME_COUNT`` frames around ``timestamp`` seconds.

    A shorter clip is stacked entirely. ``input_frame`` is the frame at ``timestamp``, shown as the preview's input.
    """
    matches_full_run = source.frame_count is not None and source.frame_count <= MAX_STILL_PREVIEW_FRAME_COUNT
    if not matches_full_run:
        duration = float(MAX_STILL_PREVIEW_FRAME_COUNT / source.source.info.frame_rate)
        start = max(timestamp - duration / 2, source.selection.start)
        source = _limit_time_range(source, start, start + duration)
    restorer = job.get_restorer(source)
    with restorer.open_stacker(SourcePixels(source), job.keep_fraction) as stacker:
        stack = stacker.stack_frames()
    frames = [PreviewFrame(promote_to_16_bits(input_frame))]
    return Preview(restorer, frames, 0, matches_full_run, stack, job.sharpen, cache(stacker.stack_halves))


def create_preview(
    job: RestorationJob, frame_source: FrameSource, timestamp: float, frame_count: int = PREVIEW_FRAME_COUNT
) -> Preview:
    """Return a preview of ``job`` on up to ``frame_count`` frames of ``frame_source``, starting at ``timestamp``.

    ``timestamp`` is in seconds after the clip's first frame, and is ignored for an image.
    An exception from ``frame_source.on_frame`` cancels the preview.
    """
    source = frame_source.source
    if not frame_source.is_rereadable:
        raise InputError(f"{source.path} is a pipe, which cannot be previewed; save the video to a file first")
    start, end = frame_source.time_range
    if not source.is_clip:
        timestamp = 0.0
    elif start < end and not start <= timestamp < end:
        raise InputError(f"the preview timestamp {timestamp:g} s is not in the range from {start:g} s to {end:g} s")
    input_frame = read_frame_at(frame_source, timestamp)
    restorer, frame_shape = job.get_restorer(frame_source), input_frame.pixels.shape
    with limit_fusion_threads(frame_shape):
        if job.still:
            return _create_still_preview(job, frame_source, timestamp, input_frame)
        segment = _limit_time_range(frame_source, timestamp - float(PREROLL_FRAME_COUNT / source.info.frame_rate), end)
        is_fused = restorer.temporal and source.is_clip
        all_frames = _fuse_preview_frames(segment, restorer, frame_shape) if is_fused else map(PreviewFrame, segment)
        frames, index = _select_preview_frames(all_frames, frame_source, timestamp, frame_count)
    return Preview(restorer, frames, index, matches_full_run=not is_fused or segment.selection.start == start)
