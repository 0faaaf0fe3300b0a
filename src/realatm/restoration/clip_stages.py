"""The sharpen and compose stages of a clip, which turn fused frames into output pixels."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from realatm.fusion.analysis.shot_detection import FrameType
from realatm.fusion.composition import compose_frame
from realatm.fusion.constants import MAX_DUPLICATES_PER_FRAME
from realatm.fusion.video.pipeline import FusedFrame
from realatm.restoration.concurrency import map_items_in_order, run_job_groups
from realatm.restoration.postprocessing import PostProcessor
from realatm.restoration.report import RestorationReport
from realatm.restoration.residual_cache import KEY_FRAME_INTERVAL, ResidualCache
from realatm.tensors import pixels_to_planes, planes_to_pixels

FULL_STABILIZATION_AMOUNT = 0.25  # below this amount, the result is blended with the unstabilized input frame


class SharpenedFrame(NamedTuple):
    """A fused frame with the generator's result.

    Args:
        image: Float RGB ``(1, 3, h, w)`` in about [0, 1], at the padded working size, or at full size if the
            frame is unfusable. None if the output is the unmodified input.
        flow_to_input: The displacement from each 4×4 cell of ``image`` to the input frame, ``(1, 2, h/4, w/4)``, in
            pixels at the working scale. None without fusion.
        blend_weight: The weight of ``image`` against the input frame, from 0 to 1.
    """

    fused_frame: FusedFrame
    image: Tensor | None = None
    flow_to_input: Tensor | None = None
    blend_weight: float = 1.0


def group_by_key_frame(frames: Iterable[FusedFrame]) -> Iterator[Iterator[FusedFrame]]:
    """Split ``frames`` into consecutive groups that each share one ``ResidualCache``, and yield the groups.

    A group has up to ``KEY_FRAME_INTERVAL`` frames, not counting duplicates and outliers.
    Groups are lazy: each must be exhausted before the next is requested.
    """
    frames = iter(frames)

    def read_group(first_frame: FusedFrame) -> Iterator[FusedFrame]:
        """Yield ``first_frame`` and the following ``frames`` until ``KEY_FRAME_INTERVAL`` of them are distinct.

        A group also ends after ``KEY_FRAME_INTERVAL * MAX_DUPLICATES_PER_FRAME`` frames of any type.
        """
        distinct_count = 0
        for length, fused_frame in enumerate(chain([first_frame], frames), 1):
            yield fused_frame
            distinct_count += fused_frame.frame_type not in (FrameType.DUPLICATE, FrameType.OUTLIER)
            if distinct_count == KEY_FRAME_INTERVAL or length == KEY_FRAME_INTERVAL * MAX_DUPLICATES_PER_FRAME:
                return

    return map(read_group, frames)


@torch.inference_mode()
def _sharpen_fused_frame(fused_frame: FusedFrame, postprocessor: PostProcessor, cache: ResidualCache) -> SharpenedFrame:
    """Return ``fused_frame`` rendered and sharpened. ``cache`` holds the residual of its group's key frame."""
    if fused_frame.is_unfusable:
        return SharpenedFrame(fused_frame.release_buffers(), postprocessor.sharpen_single_frame(fused_frame.pixels))
    stabilized_frame, amount_weight = fused_frame.stabilized, min(postprocessor.amount / FULL_STABILIZATION_AMOUNT, 1)
    if stabilized_frame is None or not (blend_weight := stabilized_frame.turbulence_weight * amount_weight):
        return SharpenedFrame(fused_frame.release_buffers())
    conditioned_frame, exposure, flow_to_input = stabilized_frame.render_frame()
    channels = conditioned_frame.to_channels()
    del conditioned_frame  # frees large images before the generator's memory peak
    if channels.is_cpu:
        image = cache(channels, stabilized_frame.geometry, stabilized_frame.cumulative_translation)
    else:  # the cache's change detection would synchronize a GPU with the host
        image = postprocessor.sharpen_frame(channels)
    return SharpenedFrame(fused_frame.release_buffers(), exposure.denormalize_image(image), flow_to_input, blend_weight)


def sharpen_frames(
    frames: Iterable[FusedFrame], postprocessor: PostProcessor, worker_count: int = 0
) -> Iterator[SharpenedFrame]:
    """Yield each of ``frames`` rendered, and sharpened by ``postprocessor``.

    The groups of :func:`group_by_key_frame` run on ``worker_count`` threads, or on the calling thread if it is 0.
    """

    def create_jobs(group: Iterable[FusedFrame]) -> Iterator[Callable[[], SharpenedFrame]]:
        """Return a sharpening job for each frame of ``group``. The jobs share a cache, so they must run in order."""
        cache = ResidualCache(postprocessor.sharpen_frame)
        return (partial(_sharpen_fused_frame, fused_frame, postprocessor, cache) for fused_frame in group)

    # Pending frames are large, so there are only enough for every worker to have started a group.
    max_pending = KEY_FRAME_INTERVAL * (worker_count - 1) + 2
    return run_job_groups(map(create_jobs, group_by_key_frame(frames)), worker_count, max_pending)


@torch.inference_mode()
def _compose_pixels(sharpened_frame: SharpenedFrame) -> tuple[FusedFrame, Tensor]:
    """Return the fused frame of ``sharpened_frame``, and its output pixels ``(H, W, 1 or 3)`` in the input's dtype."""
    fused_frame, image, flow_to_input, blend_weight = sharpened_frame
    if image is None:
        return fused_frame, fused_frame.pixels
    if fused_frame.stabilized is not None and flow_to_input is not None:
        image = compose_frame(image, fused_frame.pixels, fused_frame.stabilized, flow_to_input, blend_weight)
    return fused_frame, planes_to_pixels(image, fused_frame.pixels)


def _compute_duplicate_result(original_result: Tensor, original: Tensor, duplicate: Tensor) -> Tensor:
    """Return ``original_result + duplicate - original``, the output for the repeated frame ``duplicate``.

    ``original`` is the input frame that ``duplicate`` repeats, and ``original_result`` is its output. Adding the
    difference of the inputs preserves a small change, such as in an on-screen clock. All arguments and the result
    are pixels ``(H, W, 1 or 3)`` of one dtype.
    """
    if torch.equal(original, duplicate):
        return original_result.clone()
    planes = pixels_to_planes(original_result) + pixels_to_planes(duplicate) - pixels_to_planes(original)
    return planes_to_pixels(planes, duplicate)


def compose_frames(
    frames: Iterable[SharpenedFrame], worker_count: int = 0, report: RestorationReport | None = None
) -> Iterator[Tensor]:
    """Yield the output pixels ``(H, W, 1 or 3)`` for each of ``frames``, in its input's dtype.

    Args:
        worker_count: The number of threads that compose frames. With 0, they are composed on the calling thread.
        report: Accumulates each frame's type, scale and jitter statistics, unless it is None.
    """
    original = None  # the result and the input pixels that a duplicate repeats
    for fused_frame, result in map_items_in_order(_compose_pixels, frames, worker_count):
        if fused_frame.frame_type is FrameType.DUPLICATE and original is not None and not fused_frame.is_unfusable:
            result = _compute_duplicate_result(*original, fused_frame.pixels)
        elif fused_frame.frame_type is not FrameType.OUTLIER:
            original = result.clone(), fused_frame.pixels  # the caller may modify the result in place
        if report is not None:
            report.record_frame(fused_frame, result)
        yield result
