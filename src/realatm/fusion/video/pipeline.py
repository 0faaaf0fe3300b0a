"""The fusion stage of a clip, which fuses each analyzed frame with the other frames of its shot."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from realatm.devices import MemoryBudget
from realatm.fusion.analysis.shot_detection import AnalyzedFrame, FrameType, analyze_frames
from realatm.fusion.analysis.working_geometry import estimate_working_geometry
from realatm.fusion.composition import compose_conditioned_frame
from realatm.fusion.constants import (
    LIVE_LOOKAHEAD_FRAMES,
    MAX_DUPLICATES_PER_FRAME,
    MAX_LOOKAHEAD_BYTES,
    MIN_FRAME_COUNT,
    MIN_FRAME_SIZE,
    PROBE_FRAME_COUNT,
)
from realatm.fusion.memory_budget import compute_max_lookahead
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.fusion.video.shot import ShotFuser, StabilizedFrame
from realatm.networks.conditioning import ConditionedFrame
from realatm.tensors import as_array, pixels_to_planes

FIRST_GEOMETRY_PROBE_FRAMES = 96  # frames until the working geometry is estimated again
GEOMETRY_PROBE_INTERVAL_FRAMES = 256  # frames between later estimates of the working geometry
MAX_SCALE_CHANGE_RATIO = 1.6  # a larger change of the working scale restarts the shot
CPU_DEVICE = torch.device("cpu")


@dataclass(frozen=True)
class FusionOptions:
    """The options of :func:`fuse_frames`.

    Args:
        stabilization: ``off`` keeps the camera's motion, ``smooth`` removes its shake, and ``lock`` removes all of it.
        scale: The downsampling factor from a frame to its working size. By default it is estimated for each shot.
        live: Whether to limit the lookahead to ``LIVE_LOOKAHEAD_FRAMES``. A longer lookahead gives a better result.
    """

    stabilization: StabilizationMode = "smooth"
    scale: float | None = None
    live: bool = True
    device: torch.device = CPU_DEVICE


class FusedFrame(NamedTuple):
    """An input frame, its classification and the corresponding fused frame.

    Args:
        pixels: The input frame, ``(H, W, 1 or 3)``, as integers or as floats in [0, 1].
        stabilized: The fusion result, or None for duplicates, outliers, and shots too short or too small to fuse.
        is_unfusable: Whether the frame is smaller than ``MIN_FRAME_SIZE`` pixels or the entire clip has fewer than
            ``MIN_FRAME_COUNT`` frames, so that the frame is restored as a single image.
    """

    pixels: Tensor
    frame_type: FrameType
    stabilized: StabilizedFrame | None
    is_unfusable: bool

    def release_buffers(self) -> FusedFrame:
        """Return a copy without the renderer, whose accumulated images take most of this frame's memory."""
        return self._replace(stabilized=self.stabilized and self.stabilized._replace(renderer=None))


class _ClipFuser:
    """Buffers the lookahead of a clip, and passes each distinct frame to the ``ShotFuser`` of its shot."""

    def __init__(self, frames: Iterable[AnalyzedFrame], options: FusionOptions) -> None:
        self.frames: Iterator[AnalyzedFrame] | None = iter(frames)  # None once exhausted
        self.options = options
        self.memory_budget = MemoryBudget(options.device)
        self.queue = deque[AnalyzedFrame]()
        self.lookahead = LIVE_LOOKAHEAD_FRAMES
        self.shot: ShotFuser | None = None
        self.recent_frames = deque[Tensor](maxlen=PROBE_FRAME_COUNT)
        self.next_probe_index = 0
        self.read_frame_count = 0

    def _is_queue_full(self) -> bool:
        """Return whether the queue holds the oldest frame and its lookahead, or exceeds its length or memory limit."""
        if self.options.live or len(self.queue) <= LIVE_LOOKAHEAD_FRAMES:
            return len(self.queue) > LIVE_LOOKAHEAD_FRAMES
        distinct_count = sum(frame.is_distinct for frame in self.queue)
        byte_count = len(self.queue) * self.queue[0].pixels.nbytes
        is_over_limit = len(self.queue) > MAX_DUPLICATES_PER_FRAME * self.lookahead or byte_count > MAX_LOOKAHEAD_BYTES
        return distinct_count > self.lookahead or is_over_limit

    def fill_queue(self) -> None:
        """Read frames into the queue until it is full or the clip has ended."""
        while self.frames is not None and not self._is_queue_full():
            if (frame := next(self.frames, None)) is None:
                self.frames = None
            else:
                self.queue.append(frame)
                self.read_frame_count += 1

    def _get_queued_shot_frames(self) -> tuple[list[Tensor], bool]:
        """Return the queued distinct frames of the oldest frame's shot, and whether the shot ends with them.

        The frames are input pixels ``(H, W, 1 or 3)``. Pixel values are integers, or floats in [0, 1].
        """
        shot_frames = [self.queue[0].pixels]
        for frame in islice(self.queue, 1, None):
            if frame.frame_type in (None, FrameType.SHOT_START):
                return shot_frames, frame.frame_type is FrameType.SHOT_START
            if frame.is_distinct:
                shot_frames.append(frame.pixels)
        return shot_frames, self.frames is None

    def _start_shot(self) -> None:
        """Create the ``ShotFuser`` for the shot of the oldest queued frame, and push the first frames to it.

        ``self.shot`` stays None with fewer than ``MIN_FRAME_COUNT`` frames, or with frames smaller than
        ``MIN_FRAME_SIZE`` pixels.
        """
        queued_frames, _ = self._get_queued_shot_frames()
        first_frames = queued_frames[:PROBE_FRAME_COUNT]
        # With many duplicates, a live lookahead holds too few distinct frames, so past frames are added.
        past_frames = [] if len(first_frames) >= MIN_FRAME_COUNT else list(self.recent_frames)
        probe_frames = past_frames + first_frames
        if len(probe_frames) < MIN_FRAME_COUNT or min(first_frames[0].shape[:2]) < MIN_FRAME_SIZE:
            self.recent_frames.append(first_frames[0])
            return
        geometry = estimate_working_geometry(probe_frames, self.options.device, self.options.scale)
        self.lookahead = compute_max_lookahead(geometry, first_frames[0].nbytes, self.options.live, self.memory_budget)
        self.shot = ShotFuser(probe_frames, geometry, self.options.stabilization, self.lookahead)
        for pixels in probe_frames:
            self.shot.push_frame(pixels)
        for _ in past_frames:
            self.shot.pop_frame()
        self.next_probe_index = PROBE_FRAME_COUNT if past_frames else FIRST_GEOMETRY_PROBE_FRAMES

    def _detect_geometry_change(self, shot: ShotFuser) -> bool:
        """Return whether a zoom, a fade or a new letterbox has changed the working geometry of ``shot``.

        The geometry is estimated again only once ``next_probe_index`` frames have been pushed, and ``next_probe_index``
        is then advanced. Other calls return False.
        """
        if (
            shot.pushed_frame_count < self.next_probe_index
            or len(self.recent_frames) < PROBE_FRAME_COUNT
            or len(shot) < LIVE_LOOKAHEAD_FRAMES // 4
        ):
            return False
        self.next_probe_index = shot.pushed_frame_count + min(
            4 * shot.pushed_frame_count, GEOMETRY_PROBE_INTERVAL_FRAMES
        )
        geometry = estimate_working_geometry(list(self.recent_frames), self.options.device, self.options.scale)
        size_ratios = np.divide(geometry.active_size, shot.geometry.active_size)
        ratios = [geometry.scale / shot.geometry.scale, *size_ratios**4]  # a tighter tolerance for the active area
        return bool(np.abs(np.log(ratios)).max() > np.log(MAX_SCALE_CHANGE_RATIO))

    def _fuse_oldest_frame(self) -> StabilizedFrame | None:
        """Return the fused frame for the oldest queued frame, which must be distinct, or None in an unfused shot."""
        if self.queue[0].frame_type is FrameType.SHOT_START:
            self.shot = None
            self.recent_frames.clear()
        elif self.shot is not None and self._detect_geometry_change(self.shot):
            self.shot = None
        if self.shot is None:
            self._start_shot()
            self.fill_queue()
        if self.shot is None:
            return None
        queued_frames, is_shot_complete = self._get_queued_shot_frames()
        new_frames = queued_frames[len(self.shot) :]
        for pixels in new_frames:
            self.shot.push_frame(pixels)
        self.recent_frames.extend(new_frames)
        if is_shot_complete:
            self.shot.flush_overlay_masks()
        return self.shot.pop_frame()

    def pop_frame(self) -> FusedFrame:
        """Remove the oldest frame from the queue, and return it as a ``FusedFrame``."""
        frame = self.queue[0]
        assert frame.frame_type is not None
        stabilized_frame = self._fuse_oldest_frame() if frame.is_distinct else None
        self.queue.popleft()
        is_unfusable = self.read_frame_count < MIN_FRAME_COUNT or min(frame.pixels.shape[:2]) < MIN_FRAME_SIZE
        return FusedFrame(frame.pixels, frame.frame_type, stabilized_frame, is_unfusable)


@torch.inference_mode()
def fuse_frames(frames: Iterable[AnalyzedFrame], options: FusionOptions) -> Iterator[FusedFrame]:
    """Yield a ``FusedFrame`` for each of ``frames`` from :func:`analyze_frames`, in order and in bounded memory.

    ``options`` selects the stabilization, the working scale, the lookahead and the device.
    """
    fuser = _ClipFuser(frames, options)
    fuser.fill_queue()
    while fuser.queue:
        yield fuser.pop_frame()
        fuser.fill_queue()


def fuse_clip(frames: Iterable[Tensor], options: FusionOptions) -> Iterator[FusedFrame]:
    """Return an iterator of the ``FusedFrame`` of each of ``frames``, which are input pixels ``(H, W, 1 or 3)``.

    Pixel values are integers, or floats in [0, 1].
    """
    return fuse_frames(analyze_frames(frames), options)


def generate_conditioned_frames(frames: Iterable[np.ndarray], live: bool = True) -> Iterator[np.ndarray]:
    """Yield a temporal generator's input, ``(H, W, 9)``, for each float RGB frame, in that frame's size and range.

    Each of ``frames`` is ``(H, W, 3)`` in [0, 1]. ``networks.conditioning`` defines the nine channels. Camera motion is
    not stabilized. With ``live``, each result is delayed by at most ``LIVE_LOOKAHEAD_FRAMES`` frames.
    """
    channels = None  # of the last fused frame, which its duplicates repeat
    for fused_frame in fuse_clip(map(torch.tensor, frames), FusionOptions("off", 1.0, live)):
        if fused_frame.stabilized is not None:
            channels = compose_conditioned_frame(fused_frame.pixels, fused_frame.stabilized)
        elif channels is None or fused_frame.frame_type is not FrameType.DUPLICATE:
            yield as_array(ConditionedFrame.from_single_image(pixels_to_planes(fused_frame.pixels)).to_channels())
            channels = channels if fused_frame.frame_type is FrameType.OUTLIER else None
            continue
        yield as_array(channels)
