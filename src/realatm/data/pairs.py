"""Crops of degraded frames and their ground truth, for supervised training of the teacher."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from realatm.color import LUMA_WEIGHTS
from realatm.data.cache import ArrayCache
from realatm.data.crops import Batch, as_tensor, sample_random_crop
from realatm.data.layouts import Case
from realatm.data.scenes import MAX_SAMPLING_ATTEMPTS, SceneCollection
from realatm.errors import InputError
from realatm.imaging import blur_image
from realatm.imaging.arrays import warp_array_affine
from realatm.media.frame import to_float
from realatm.media.sources import Source
from realatm.metrics.fidelity import MAX_SHIFT_PIXELS, estimate_best_shift
from realatm.tensors import as_array, as_batch

ALIGNMENT_FRAME_COUNT = 16
"""The approximate number of evenly spaced frames that are averaged to estimate a ground truth's alignment."""
MAX_GRAYSCALE_CHANNEL_STD = 0.02
"""A frame in [0, 1] is grayscale if each pixel's standard deviation over RGB is below this. Codecs add chroma noise."""
PHOTOMETRIC_FIT_BLUR_SIGMA_PIXELS = 6.0
"""The blur applied before fitting gain and offset. It exceeds the turbulence blur, which would bias the gain."""
Frames = list[np.ndarray]
"""Consecutive frames, each ``(H, W, C)``."""


@dataclass(frozen=True)
class _GroundTruthAlignment:
    """Transform of a separately recorded ground truth to the degraded frames' position, gain, offset and color mode.

    Without this transform, the model would learn to reproduce the differences between the two recordings.

    Args:
        shift: ``(dy, dx)``, in pixels.
        is_grayscale: Whether the ground truth is converted to luma.
        gain: The factor for each RGB channel, ``(3,)``.
        offset: The value that is then added to each channel, ``(3,)``.
    """

    shift: tuple[float, float]
    is_grayscale: bool
    gain: np.ndarray
    offset: np.ndarray

    @classmethod
    def from_images(cls, ground_truth: np.ndarray, degraded_image: np.ndarray) -> _GroundTruthAlignment:
        """Return the transform from ``ground_truth`` to ``degraded_image``, both ``(H, W, 3)`` in [0, 1]."""
        is_large_enough = min(ground_truth.shape[:2]) > 6 * MAX_SHIFT_PIXELS
        shift = estimate_best_shift(as_batch(ground_truth), as_batch(degraded_image)) if is_large_enough else (0.0, 0.0)
        is_grayscale = bool(degraded_image.std(2).max() < MAX_GRAYSCALE_CHANNEL_STD)
        translated_image = cls(shift, is_grayscale, np.ones(3), np.zeros(3))(ground_truth)
        source_pixels, target_pixels = (
            as_array(blur_image(as_batch(image), PHOTOMETRIC_FIT_BLUR_SIGMA_PIXELS)).reshape(-1, 3)
            for image in (translated_image, degraded_image)
        )
        gain = (target_pixels.std(0) + 1e-4) / (source_pixels.std(0) + 1e-4)
        return cls(shift, is_grayscale, gain, target_pixels.mean(0) - gain * source_pixels.mean(0))

    def __call__(self, ground_truth: np.ndarray) -> np.ndarray:
        """Return the ``Frame.pixels`` array ``ground_truth`` with this shift, gain and offset applied.

        The result is float32 ``(H, W, 3)`` in [0, 1].
        """
        dy, dx = self.shift
        matrix = np.array([[1, 0, -dx], [0, 1, -dy]], np.float32)
        translated_image = warp_array_affine(to_float(ground_truth), matrix, ground_truth.shape[:2], "cubic")
        if self.is_grayscale:
            translated_image = translated_image @ LUMA_WEIGHTS[:, None]
        return (translated_image * self.gain + self.offset).clip(0, 1).astype(np.float32)


class PairedScenes(SceneCollection):
    """Scene collection that holds the degraded input and the ground truth of each of ``cases``, as separate scenes.

    :meth:`sample_crops` returns corresponding crops of both. ``video_megabytes`` limits each decoded video, in MiB.
    """

    def __init__(self, cases: Sequence[Case], video_megabytes: int, cache: ArrayCache) -> None:
        sources = dict.fromkeys(source for case in cases for source in (case.source, case.ground_truth) if source)
        # Sampled segments would break the correspondence of frame indices between a video and its ground truth.
        super().__init__(list(sources), video_megabytes, cache, sample_segments=False)
        indices: dict[Source | None, int] = {source: index for index, source in enumerate(self.sources)}
        self._scene_indices = indices
        self.cases = [case for case in cases if case.source in indices and case.ground_truth in indices]
        self._alignments: dict[Case, _GroundTruthAlignment] = {}
        if not self.cases:
            raise InputError(
                f"no pair of a split is readable (pair count: {len(cases)}, first pair: {cases[0].name}); "
                "see the warnings above"
            )
        # Report mismatched frame counts and sizes before training starts.
        for case in self.cases:
            self._count_frame_pairs(case)
        self.sample_crops(1, np.random.default_rng(0))

    def _count_frame_pairs(self, case: Case) -> int:
        """Return the number of degraded frames of ``case`` that have a ground truth frame.

        Raises ``InputError`` if the two frame counts differ, unless ``video_megabytes`` truncated the shorter video.
        """
        degraded_index, ground_truth_index = self._scene_indices[case.source], self._scene_indices[case.ground_truth]
        frame_count = self.get_frame_count(degraded_index)
        if not self.sources[ground_truth_index].is_clip:
            return frame_count
        ground_truth_count = self.get_frame_count(ground_truth_index)
        shorter_index = min(degraded_index, ground_truth_index, key=self.get_frame_count)
        if frame_count != ground_truth_count and not self.is_size_limited(shorter_index):
            raise InputError(
                f"{case.name} has {frame_count} frames but its ground truth has {ground_truth_count}; "
                "trim them to the same length"
            )
        return min(frame_count, ground_truth_count)

    def _read_frame_pairs(
        self, case: Case, frame_indices: range, stop_at_gap: bool = False
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the readable ``(frame, ground_truth)`` pairs of ``case`` at ``frame_indices``.

        Each image is ``(H, W, C)``, with the dtype and range of ``Frame.pixels``. With ``stop_at_gap``, reading ends at
        the first unreadable pair that follows a readable pair.
        """
        degraded_index, ground_truth_index = self._scene_indices[case.source], self._scene_indices[case.ground_truth]
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for frame_index in frame_indices:
            y = self.read_frame(degraded_index, frame_index)
            x = self.read_frame(ground_truth_index, frame_index if self.sources[ground_truth_index].is_clip else 0)
            if y is None or x is None:
                if stop_at_gap and pairs:
                    break
                continue
            if y.shape[:2] != x.shape[:2]:
                sizes = f"{y.shape[1]}x{y.shape[0]} but its ground truth is {x.shape[1]}x{x.shape[0]}"
                raise InputError(f"{case.name} is {sizes}; crop or resize them to the same size")
            pairs.append((y, x))
        return pairs

    def _align_ground_truth(self, case: Case, ground_truth_frames: Sequence[np.ndarray]) -> Frames:
        """Return ``ground_truth_frames`` aligned to the degraded frames. The transform is cached per ``case``.

        The inputs are ``Frame.pixels`` arrays, ``(H, W, C)``, and the results are float32 ``(H, W, 3)`` in [0, 1].
        """
        if case not in self._alignments:
            pair_count = self._count_frame_pairs(case)
            pairs = self._read_frame_pairs(case, range(0, pair_count, max(pair_count // ALIGNMENT_FRAME_COUNT, 1)))
            mean_y, mean_x = (np.mean([*map(to_float, frames)], 0) for frames in zip(*pairs, strict=True))
            self._alignments[case] = _GroundTruthAlignment.from_images(mean_x, mean_y)
        alignment = self._alignments[case]
        if case.ground_truth and case.ground_truth.is_clip:
            return list(map(alignment, ground_truth_frames))
        return [alignment(ground_truth_frames[0])] * len(ground_truth_frames)

    def sample_crops(self, size: int, rng: np.random.Generator, frame_count: int = 1) -> tuple[Frames, Frames]:
        """Return the same crop of up to ``frame_count`` consecutive frames of a random case and of their ground truth.

        The degraded frames are the first list. Each frame is float ``(size, size, 3)`` in [0, 1].
        """
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            case = self.cases[rng.integers(len(self.cases))]
            frame_indices = self.sample_frame_range(self._count_frame_pairs(case), frame_count, rng)
            if pairs := self._read_frame_pairs(case, frame_indices, stop_at_gap=True):
                frames, ground_truth = zip(*pairs, strict=True)
                targets = self._align_ground_truth(case, ground_truth) if case.needs_alignment else ground_truth
                crops = [to_float(crop) for crop in sample_random_crop([*frames, *targets], size, rng)]
                return crops[: len(frames)], crops[len(frames) :]
        raise InputError(f"none of the {len(self.cases)} paired scenes has a readable frame; see the warnings above")


@dataclass(frozen=True)
class PairedCropSampler:
    """Sampler of single-frame crops, with the degraded crop under ``y`` and its ground truth under ``x``.

    Both crops are ``(3, size, size)`` in [0, 1].
    """

    scenes: PairedScenes
    size: int

    def __call__(self, rng: np.random.Generator, index: int) -> Batch:
        (y,), (x,) = self.scenes.sample_crops(self.size, rng)
        return {"x": as_tensor(x), "y": as_tensor(y)}
