"""Size-limited copies of datasets, for training on a host with a small upload limit."""

import logging
from itertools import islice
from pathlib import Path

import numpy as np

from realatm.errors import InputError
from realatm.media.frame import Frame
from realatm.media.image.formats import write_image
from realatm.media.sources import find_sources

log = logging.getLogger(__name__)
CROP_SIZE_PIXELS = 256
"""The maximum height and width of the center crop of each packed frame."""
MAX_FRAMES_PER_SCENE = 32
"""The maximum number of frames that are packed from the start of each scene."""


def pack_dataset(root: Path, output_directory: Path, budget_bytes: int) -> None:
    """Write center crops of the first frames of the scenes under ``root`` to ``output_directory``.

    The files total at most ``budget_bytes``. Scenes are processed in random order. Each scene's limit is the remaining
    byte count divided by the remaining scene count, but its first frame may exceed that limit. The crops are PNG files,
    because lossy compression would cause a domain shift.
    """
    sources = find_sources(root)
    order = np.random.default_rng(0).permutation(len(sources))
    written_frame_count = 0
    for visited_count, source_index in enumerate(order):
        scene_directory = output_directory / f"{source_index:06}"
        scene_budget_bytes = budget_bytes / (len(order) - visited_count)
        scene_directory.mkdir(parents=True)
        try:
            for frame_index, frame in enumerate(islice(sources[source_index].read_frames(), MAX_FRAMES_PER_SCENE)):
                top, left = (max(length - CROP_SIZE_PIXELS, 0) // 2 for length in frame.pixels.shape[:2])
                pixels = frame.pixels[top : top + CROP_SIZE_PIXELS, left : left + CROP_SIZE_PIXELS]
                path = scene_directory / f"{frame_index:02}.png"
                write_image(path, Frame(pixels))
                file_size = path.stat().st_size
                if file_size > budget_bytes or (frame_index and file_size > scene_budget_bytes):
                    path.unlink()
                    break
                budget_bytes -= file_size
                scene_budget_bytes -= file_size
                written_frame_count += 1
        except InputError as error:
            log.warning("Skipping a file: %s", error)
        if not any(scene_directory.iterdir()):
            scene_directory.rmdir()
    if not written_frame_count:
        raise InputError(f"no frame of {root} fits in the limit of {budget_bytes:,} bytes; increase --megabytes")
