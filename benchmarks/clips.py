"""Simulated turbulent clips of any size for benchmarks, from a held-out photograph."""

from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import torch

from realatm.data.sample import HELD_OUT_PHOTOGRAPH, load_photograph
from realatm.media.frame import Frame, convert_to_uint16, from_float, to_float
from realatm.media.image.formats import write_image
from realatm.media.sources import find_single_source
from realatm.media.video.writer import write_video
from realatm.optics.simulator import Simulator
from realatm.tensors import as_array, as_batch

TILE_SIZE = 320  # pixels; larger frames repeat the tile by reflection
LOOP_FRAME_COUNT = 60  # the number of simulated frames, which longer clips repeat


def _add_turbulence(frames: list[np.ndarray]) -> list[np.ndarray]:
    """Return the uint8 ``(H, W, 3)`` ``frames`` with seeded, temporally correlated turbulence."""
    simulator = Simulator((1.5, 1.5), correlation=(0.3, 0.3))
    results = simulator.stream((as_batch(to_float(frame)) for frame in frames), torch.Generator().manual_seed(0))
    return [from_float(as_array(result.y)) for result in results]


class BenchmarkClips:
    """Writes benchmark inputs to ``directory``. ``large_video_path`` replaces the simulated 1080p clip."""

    def __init__(self, directory: Path, large_video_path: Path | None) -> None:
        scene = load_photograph(HELD_OUT_PHOTOGRAPH)
        # The camera pans sinusoidally by up to two pixels per frame, so that the clip loops.
        pan_offsets = (
            (140 + 20 * np.sin(np.arange(LOOP_FRAME_COUNT) * 2 * np.pi / LOOP_FRAME_COUNT)).round().astype(int)
        )
        self.static_frames = _add_turbulence([scene[40 : 40 + TILE_SIZE, 140 : 140 + TILE_SIZE]] * LOOP_FRAME_COUNT)
        self.panning_frames = _add_turbulence(
            [scene[40 : 40 + TILE_SIZE, left : left + TILE_SIZE] for left in pan_offsets]
        )
        self.directory, self.image_path = directory, directory / "image.png"
        write_image(self.image_path, Frame(self.static_frames[0][:256, :256]))
        self.large_video_path = large_video_path or self.write_video(1920, 1080, 48)

    def _write_video_if_missing(self, name: str, frames: Iterable[np.ndarray]) -> Path:
        """Encode ``frames`` to the file ``name`` in ``directory`` unless that file exists, and return its path."""
        if not (path := self.directory / name).exists():
            write_video(path, map(Frame, frames), find_single_source(self.image_path))
        return path

    def generate_frames(self, width: int, height: int, frame_count: int, panning: bool = False) -> Iterable[np.ndarray]:
        """Return ``frame_count`` turbulent uint8 frames ``(height, width, 3)``. With ``panning``, the camera moves."""
        padding = (0, height), (0, width), (0, 0)
        frames = islice(cycle(self.panning_frames if panning else self.static_frames), frame_count)
        return (np.pad(frame, padding, "reflect")[:height, :width] for frame in frames)

    def write_video(self, width: int, height: int, frame_count: int, channels: int = 3, panning: bool = False) -> Path:
        """Write the first ``channels`` channels of :meth:`generate_frames` to an MP4 file, and return its path."""
        frames = (frame[..., :channels] for frame in self.generate_frames(width, height, frame_count, panning))
        return self._write_video_if_missing(f"{width}x{height}x{frame_count}x{channels}_{panning}.mp4", frames)

    def write_uint16_directory(self, width: int, height: int, frame_count: int) -> Path:
        """Write ``frame_count`` 16-bit PNG frames of ``width`` × ``height`` to a directory, and return its path."""
        (directory := self.directory / "uint16").mkdir(exist_ok=True)
        for index, frame in enumerate(self.generate_frames(width, height, frame_count)):
            write_image(directory / f"{index:04}.png", Frame(convert_to_uint16(frame)))
        return directory

    def write_long_1080p_video(self, frame_count: int) -> Path:
        """Write ``frame_count`` frames of the 1080p clip, looped forward and backward, and return the path."""
        frames = [
            frame.pixels for frame in islice(find_single_source(self.large_video_path).read_frames(), LOOP_FRAME_COUNT)
        ]
        return self._write_video_if_missing("long.mp4", islice(cycle(frames + frames[-2:0:-1]), frame_count))

    def write_soft_4k_video(self) -> Path:
        """Write the central 960×540 pixels of the 1080p clip's first 24 frames, upsampled 4×, and return the path."""
        crops = (
            frame.pixels[270:810, 480:1440]
            for frame in islice(find_single_source(self.large_video_path).read_frames(), 24)
        )
        return self._write_video_if_missing(
            "soft.mp4", (cv2.resize(crop, (3840, 2160), interpolation=cv2.INTER_CUBIC) for crop in crops)
        )
