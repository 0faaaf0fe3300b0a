"""``Restorer``, the Python API of ``realatm restore``."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch

from realatm.devices import MemoryBudget
from realatm.errors import InputError
from realatm.fusion.analysis.shot_detection import AnalyzedFrame, analyze_frames
from realatm.fusion.motion.stabilization import StabilizationMode
from realatm.fusion.stacking.stacker import Stacker
from realatm.fusion.video.pipeline import FusedFrame, FusionOptions, fuse_frames
from realatm.media.frame import convert_to_uint16
from realatm.networks import BaseGenerator, NetworkClass
from realatm.restoration.arrays import InputFrame, PixelSequence, open_rereadable_frames
from realatm.restoration.clip_stages import compose_frames, sharpen_frames
from realatm.restoration.concurrency import (
    fork_items,
    get_worker_count,
    iterate_with_fusion_threads,
    limit_fusion_threads,
    map_items_in_order,
)
from realatm.restoration.inference import InferenceRunner, select_device
from realatm.restoration.modelfile import load_generator
from realatm.restoration.postprocessing import PostProcessor
from realatm.restoration.report import RestorationReport
from realatm.tensors import planes_to_pixels

MAX_WORKING_SCALE = 64  # the largest downsampling factor
# Measured peak memory for restoring one frame without fusion.
SINGLE_FRAME_MODEL_BYTES_PER_PIXEL = 40
TEMPORAL_MODEL_BYTES_PER_PIXEL = 100
INFERENCE_BYTES_PER_TILE = 250_000_000
MEMORY_CHECK_MIN_PIXELS = 1_000_000  # smaller frames are assumed to fit


def get_default_model(is_clip: bool) -> str:
    """Return the name of the shipped model for a clip if ``is_clip`` is set, or else for a single image."""
    return "video" if is_clip else "realatm"


class StreamOptions(NamedTuple):
    """How the stages of one clip are scheduled.

    Args:
        frame_shape: The shape of the clip's first frame, ``(H, W, ...)``.
        worker_count: The number of threads in a parallel stage. With 0, the caller's thread runs every stage.
        is_live: Whether fusion's lookahead is limited to ``LIVE_LOOKAHEAD_FRAMES``.
    """

    frame_shape: tuple[int, ...]
    worker_count: int
    is_live: bool


class Restorer:
    """Restores NumPy frames: ``(H, W)`` or ``(H, W, C)``, uint8, uint16, or float in [0, 1].

    Results have their input's shape and dtype. A second or fourth channel is alpha and passes through.

    Args:
        device: A PyTorch device, or ``auto`` for the first usable one of CUDA, MPS and the CPU.
        tile: The tile size for large frames, in pixels. It sets the memory use; its effect on the result is negligible.
        amount: 0 returns the input, 1 applies the full effect, and up to 2 exaggerates it.
        stabilise: ``smooth`` removes camera shake, ``lock`` removes all camera motion, and ``off`` preserves it.
        scale: The downsampling factor at which a clip is fused. By default it is estimated for each shot.
    """

    def __init__(
        self,
        generator: BaseGenerator,
        device: str | torch.device = "auto",
        tile: int | None = None,
        amount: float = 1.0,
        stabilise: StabilizationMode = "smooth",
        scale: float | None = None,
    ) -> None:
        if not 0 <= amount <= 2:
            raise InputError(f"amount is {amount}; it must be from 0 to 2")
        if stabilise not in get_args(StabilizationMode):
            raise InputError(f"stabilise is {stabilise!r}; it must be one of {', '.join(get_args(StabilizationMode))}")
        if scale is not None and not 1 <= scale <= MAX_WORKING_SCALE:
            raise InputError(f"scale is {scale}; it must be from 1 (full resolution) to {MAX_WORKING_SCALE}")
        self.device = select_device(device)
        self.inference = InferenceRunner(generator, self.device, tile)
        self.generator = self.inference.generator
        self.temporal = generator.temporal
        self.amount = amount
        self.stabilise = stabilise
        self.scale = scale

    @classmethod
    def load(
        cls,
        model: str | Path = "realatm",
        device: str = "auto",
        tile: int | None = None,
        amount: float = 1.0,
        *,
        stabilise: StabilizationMode = "smooth",
        scale: float | None = None,
        network: NetworkClass | None = None,
    ) -> Restorer:
        """Return a restorer for ``model``: a shipped model's name, a model file, or a run directory.

        For a custom generator, pass its class or the class's dotted name as ``network``. The other parameters are
        those of :class:`Restorer`.
        """
        return cls(load_generator(model, network), device, tile, amount, stabilise, scale)

    @property
    def postprocessor(self) -> PostProcessor:
        return PostProcessor(self.inference, self.amount)

    def _compute_max_worker_count(self, frame_shape: tuple[int, ...], worker_count: int = 0) -> int:
        """Return ``worker_count``, reduced to the number of frames that fit in memory during single-frame restoration.

        ``frame_shape`` is ``(H, W, ...)``. Raise ``InputError`` if not even one frame fits.
        """
        height, width = frame_shape[:2]
        if height * width < MEMORY_CHECK_MIN_PIXELS:
            return worker_count
        bytes_per_pixel = TEMPORAL_MODEL_BYTES_PER_PIXEL if self.temporal else SINGLE_FRAME_MODEL_BYTES_PER_PIXEL
        frame_bytes = height * width * bytes_per_pixel + INFERENCE_BYTES_PER_TILE
        budget = MemoryBudget(self.device)
        budget.validate_allocation(frame_bytes, f"restoring a {width}x{height} frame", "select a region with --crop")
        return min(worker_count, budget.available_bytes // frame_bytes)

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Return ``frame``, ``(H, W)`` or ``(H, W, C)``, restored as a single image, in the same shape and dtype.

        ``frame`` is uint8, uint16, or float in [0, 1].
        """
        input_frame = InputFrame.from_array(frame)
        self._compute_max_worker_count(input_frame.array.shape)  # raises if the frame does not fit in memory
        return input_frame.with_pixels(self.postprocessor.restore_single_frame(input_frame.pixels))

    def get_stream_options(self, frame_shape: tuple[int, ...], prefetch: bool, live: bool) -> StreamOptions:
        """Return the ``StreamOptions`` for a clip whose frames have ``frame_shape`` ``(H, W, ...)``.

        ``prefetch`` enables worker threads, and ``live`` limits the lookahead, as in :meth:`stream`.
        """
        worker_count = get_worker_count(self.device, frame_shape, self.temporal) if prefetch else 0
        if not self.temporal:
            worker_count = self._compute_max_worker_count(frame_shape, worker_count)
        return StreamOptions(frame_shape, worker_count, live)

    def fuse_frames(self, frames: Iterable[AnalyzedFrame], options: StreamOptions) -> Iterator[FusedFrame]:
        """Yield each of ``frames`` fused with this restorer's ``stabilise`` and ``scale``, regardless of ``amount``."""
        fused_frames = fuse_frames(frames, FusionOptions(self.stabilise, self.scale, options.is_live, self.device))
        fused_frames = iterate_with_fusion_threads(fused_frames, options.frame_shape, options.worker_count)
        for first_frame in islice(fused_frames, 1):
            if first_frame.is_unfusable:  # fusion checks the memory only of clips that it fuses
                self._compute_max_worker_count(first_frame.pixels.shape)  # raises if the frame does not fit in memory
            yield first_frame
            del first_frame  # or its buffers would be held until the clip ends
        yield from fused_frames

    def stream(
        self,
        frames: Iterable[np.ndarray],
        prefetch: bool = False,
        live: bool = True,
        report: RestorationReport | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield one restored frame for each of a clip's ``frames``, in constant memory.

        Args:
            frames: Arrays ``(H, W)`` or ``(H, W, C)``: uint8, uint16, or float in [0, 1]. Each result has its input's
                shape and dtype.
            prefetch: Read a few more frames ahead and process them in parallel: faster, and equal up to rounding.
            live: Limit a temporal model's lookahead to eight frames. Otherwise use the longer lookahead that
                ``realatm restore`` uses for a file, which gives a better result. A single-frame model ignores it.
            report: Accumulates each frame's type, scale and jitter statistics. A single-frame model ignores it.
        """
        input_frames = map(InputFrame.from_array, frames)
        if (first_frame := next(input_frames, None)) is None:
            return
        options = self.get_stream_options(first_frame.array.shape, prefetch, live)
        leading_frames, trailing_frames = fork_items(chain([first_frame], input_frames))
        pixels = (frame.pixels for frame in leading_frames)
        if self.temporal:
            fused_frames = self.fuse_frames(analyze_frames(pixels), options)
            sharpened_frames = sharpen_frames(fused_frames, self.postprocessor, options.worker_count)
            results = compose_frames(sharpened_frames, options.worker_count, report)
        else:
            results = map_items_in_order(self.postprocessor.restore_single_frame, pixels, options.worker_count)
        for result in results:
            yield next(trailing_frames).with_pixels(result)

    @contextmanager
    def open_stacker(self, frames: Iterable[np.ndarray], keep: float = 1.0) -> Iterator[Stacker]:
        """Analyze ``frames`` and yield a ``Stacker`` for them. Its stacks do not depend on the model or on ``amount``.

        ``frames`` are arrays ``(H, W)`` or ``(H, W, C)``: uint8, uint16, or float in [0, 1]. ``keep`` is the fraction
        of them to stack, sharpest first, in (0, 1].
        """
        if not 0 < keep <= 1:
            raise InputError(f"keep is {keep:g}; it must be a fraction of the frames, above 0 and at most 1 (100%)")
        with open_rereadable_frames(frames) as frames:
            if (first_frame := next(iter(frames), None)) is None:
                raise InputError("frames is empty; pass at least one frame")
            with limit_fusion_threads(InputFrame.from_array(first_frame).array.shape):
                stacker = Stacker(PixelSequence(frames), self.device, self.scale, keep)
                # Raises if memory is insufficient: even a one-frame stack is composed at full resolution.
                self._compute_max_worker_count(np.shape(first_frame))
                yield stacker

    def still(
        self,
        frames: Iterable[np.ndarray],
        sharpen: bool = True,
        keep: float = 1.0,
        report: RestorationReport | None = None,
    ) -> np.ndarray:
        """Return one image fused from ``frames`` of a static scene, in the first frame's shape and dtype.

        Args:
            frames: Arrays ``(H, W)`` or ``(H, W, C)``: uint8, uint16, or float in [0, 1]. An iterator is spooled to a
                temporary file, to be reread.
            sharpen: If false, return the unsharpened stack, as uint16.
            keep: The fraction of the frames to stack, sharpest first, in (0, 1].
            report: Receives the stack's scale and frame counts, and whether it has a letterbox or overlays.
        """
        with open_rereadable_frames(frames) as frames, self.open_stacker(frames, keep) as stacker:
            first_frame, stack = InputFrame.from_array(next(iter(frames))), stacker.stack_frames()
        if report is not None:
            report.record_stack(stack)
        if not sharpen:
            first_frame = InputFrame(convert_to_uint16(first_frame.array))
        image = self.postprocessor.process_stack(stack, sharpen)
        return first_frame.with_pixels(planes_to_pixels(image, first_frame.pixels))
