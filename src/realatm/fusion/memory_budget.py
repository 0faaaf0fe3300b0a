"""Estimates of fusion's memory use, which limit its lookahead."""

import math

from realatm.devices import MemoryBudget
from realatm.fusion.analysis.working_geometry import WorkingGeometry
from realatm.fusion.constants import FILE_LOOKAHEAD_FRAMES, LIVE_LOOKAHEAD_FRAMES, MAX_LOOKAHEAD_BYTES

# Measured memory use
ACCUMULATION_BYTES_PER_WORKING_PIXEL = 450  # of one accumulation step
BUFFERED_BYTES_PER_WORKING_PIXEL = 32  # of each frame in the lookahead buffer
BYTES_PER_FULL_SIZE_PIXEL = 60  # per pixel of the active area, before downsampling


def validate_memory_budget(
    geometry: WorkingGeometry, buffered_frame_count: int, input_frame_bytes: int, budget: MemoryBudget | None = None
) -> None:
    """Raise an error if the estimated memory use of fusing a shot exceeds ``budget``.

    ``buffered_frame_count`` frames are held at once, and each input frame takes ``input_frame_bytes`` bytes. The
    default ``budget`` is the memory budget of ``geometry.device``.
    """
    bytes_per_working_pixel = (
        ACCUMULATION_BYTES_PER_WORKING_PIXEL + buffered_frame_count * BUFFERED_BYTES_PER_WORKING_PIXEL
    )
    required_bytes = (
        math.prod(geometry.working_size) * bytes_per_working_pixel
        + math.prod(geometry.active_size) * BYTES_PER_FULL_SIZE_PIXEL
        + buffered_frame_count * input_frame_bytes
    )
    height, width = geometry.active_size
    task = f"fusing {width}x{height} frames at scale {geometry.scale:.1f}"
    remedy = "select a region with --crop, or pass a larger --scale"
    (budget or MemoryBudget(geometry.device)).validate_allocation(required_bytes, task, remedy)


def compute_max_lookahead(
    geometry: WorkingGeometry, input_frame_bytes: int, live: bool, budget: MemoryBudget | None = None
) -> int:
    """Return the number of distinct frames to read ahead, after validating that they fit in ``budget``.

    Args:
        input_frame_bytes: Size of one input frame, in bytes.
        live: If true, the result is ``LIVE_LOOKAHEAD_FRAMES``. Otherwise it is between that value and
            ``FILE_LOOKAHEAD_FRAMES``, depending on how many frames fit in ``MAX_LOOKAHEAD_BYTES``.
        budget: The available memory, by default that of ``geometry.device``. Pass the same budget for all shots of a
            clip.
    """
    buffered_frame_bytes = math.prod(geometry.working_size) * BUFFERED_BYTES_PER_WORKING_PIXEL + input_frame_bytes
    max_frame_count = LIVE_LOOKAHEAD_FRAMES if live else FILE_LOOKAHEAD_FRAMES
    frame_count = min(max(MAX_LOOKAHEAD_BYTES // buffered_frame_bytes, LIVE_LOOKAHEAD_FRAMES), max_frame_count)
    validate_memory_budget(geometry, frame_count, input_frame_bytes, budget)
    return frame_count
