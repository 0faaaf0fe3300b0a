"""Training samples. Each is a pure function of a seed and its index, so a resumed run gets the same samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from realatm.data.scenes import SceneCollection
from realatm.data.synthesis.text import render_text_board
from realatm.media.frame import to_float
from realatm.runtime import derive_seed
from realatm.tensors import as_batch

Batch = dict[str, Tensor]
"""Tensors by key: ``x`` is clean, and ``real`` has real turbulence.

A sampler that provides degraded inputs adds ``y`` and, if they are known, the degradation parameter maps ``phi``.
Distillation adds ``target``, the restoration of ``real``, and ``confidence``, the per-pixel weight of ``target``.
"""
SampleFunction = Callable[[np.random.Generator, int], Batch]
"""A sampler. It takes a random generator, seeded per sample, and the sample's index, and returns that sample."""


def sample_random_crop(frames: Sequence[np.ndarray], size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the same random ``(size, size, C)`` crop of each frame, randomly flipped and transposed (Section 3.1).

    ``frames`` are ``(H, W, C)``. Frames smaller than ``size`` pixels are padded by reflection.
    """
    top, left = (int(rng.integers(max(length - size, 0) + 1)) for length in frames[0].shape[:2])
    step_y, step_x, transpose_sign = rng.choice([1, -1], 3)

    def crop_frame(frame: np.ndarray) -> np.ndarray:
        """Return the ``(size, size, C)`` crop of ``frame`` ``(H, W, C)``, padded, flipped and transposed."""
        crop = frame[top : top + size, left : left + size]
        if crop.shape[:2] != (size, size):
            crop = np.pad(crop, ((0, size - crop.shape[0]), (0, size - crop.shape[1]), (0, 0)), "symmetric")
        crop = crop[::step_y, ::step_x]
        return crop.swapaxes(0, 1) if transpose_sign < 0 else crop

    return [crop_frame(frame) for frame in frames]


def as_tensor(rgb: np.ndarray) -> Tensor:
    """Return the ``(H, W, 3)`` array ``rgb`` as a ``(3, H, W)`` tensor, with the same values."""
    return as_batch(rgb)[0]


@dataclass(frozen=True)
class CropSampler:
    """Sampler of single-frame crops, ``(3, size, size)`` in [0, 1], under the batch key ``key``.

    With probability ``text_probability``, a crop is synthetic text instead of a region of ``scenes``.
    """

    key: str
    scenes: SceneCollection
    size: int
    text_probability: float = 0.0

    def __call__(self, rng: np.random.Generator, index: int) -> Batch:
        if self.text_probability and rng.random() < self.text_probability:
            return {self.key: as_tensor(render_text_board(self.size, rng))}
        return {self.key: as_tensor(to_float(sample_random_crop(self.scenes.sample_frames(rng), self.size, rng)[0]))}


@dataclass(frozen=True)
class ZippedDataset(Dataset[Batch]):
    """Dataset whose items merge one sample from each of ``samplers``.

    Each sampler has an independent random generator, so adding a real-data sampler does not change the clean crops.
    """

    samplers: Sequence[SampleFunction]
    seed: int

    def __getitem__(self, index: int) -> Batch:
        sample = Batch()
        for sampler_index, sampler in enumerate(self.samplers):
            sample |= sampler(np.random.default_rng(derive_seed(self.seed, sampler_index, index)), index)
        return sample


@dataclass(frozen=True)
class RankBatchSampler:
    """Batch sampler of one rank's sample indices, from the current iteration to the end of its epoch.

    ``batch_size`` is the total over all ranks.
    """

    get_iteration: Callable[[], int]
    iterations_per_epoch: int
    batch_size: int
    rank: int
    world_size: int

    def __len__(self) -> int:
        return self.iterations_per_epoch

    def __iter__(self) -> Iterator[range]:
        start = self.get_iteration()
        epoch_end = (start // self.iterations_per_epoch + 1) * self.iterations_per_epoch
        for iteration in range(start, epoch_end):
            yield range(iteration * self.batch_size + self.rank, (iteration + 1) * self.batch_size, self.world_size)
