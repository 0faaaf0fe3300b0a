"""Clip cache in the training device's memory. A GPU consumes crops faster than data loader workers produce them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from realatm.data.clip_cache import ClipCache
from realatm.data.crops import Batch
from realatm.errors import InputError


@dataclass(frozen=True)
class _ClipFileDataset(Dataset[int]):
    """Dataset of file indices. Reading an index generates that file of ``clip_cache``, unless it is on disk."""

    clip_cache: ClipCache

    def __len__(self) -> int:
        return -(-self.clip_cache.clip_count // self.clip_cache.clips_per_file)

    def __getitem__(self, file_index: int) -> int:
        """Generate the file ``file_index`` unless it is cached, and return ``file_index``."""
        self.clip_cache.load_clip_file(file_index)
        return file_index


@dataclass(frozen=True)
class CropParameterSampler:
    """Sampler that returns a ``(12,)`` crop parameter vector of ``clip_cache`` under the batch key ``key``.

    A :class:`DeviceClipCache` later converts the vector to a sample on the training device.
    """

    key: str
    clip_cache: ClipCache

    def __call__(self, rng: np.random.Generator, index: int) -> Batch:
        return {self.key: self.clip_cache.sample_crop_parameters(rng, index)}


class DeviceClipCache:
    """Copy of ``clip_cache`` in device memory, loaded on demand, which gives the same samples as ``clip_cache``.

    ``create_loader`` builds the data loader whose workers generate the clip files in advance.
    """

    def __init__(self, clip_cache: ClipCache, create_loader: Callable[..., DataLoader[int]]) -> None:
        self.clip_cache = clip_cache
        self._create_loader = create_loader
        self._file_indices: Iterator[int] | None = None
        self._clips: list[Tensor] = []

    def _load_next_file(self, device: torch.device) -> None:
        """Wait until the next clip file is generated, and copy its clips to ``device``."""
        if self._file_indices is None:
            dataset = _ClipFileDataset(self.clip_cache)
            self._file_indices = iter(self._create_loader(dataset, prefetch_factor=len(dataset)))
        try:
            self._clips.extend(torch.tensor(self.clip_cache.load_clip_file(next(self._file_indices)), device=device))
        except torch.OutOfMemoryError as error:
            cause = f"{device} is out of memory after {len(self._clips)} of {self.clip_cache.clip_count} cached clips"
            raise InputError(f"{cause}; resume with data.resident=false") from error

    def __call__(self, crop_parameters: Tensor, device: torch.device) -> Batch:
        """Return the batch on ``device`` for ``crop_parameters`` ``(B, 12)``, one parameter vector per sample."""
        clip_indices = crop_parameters[:, 0].long().tolist()
        while len(self._clips) <= max(clip_indices):
            self._load_next_file(device)
        crops = [
            self.clip_cache.crop_clip(self._clips[clip_index], parameters)
            for clip_index, parameters in zip(clip_indices, crop_parameters.tolist(), strict=True)
        ]
        return self.clip_cache.build_samples(torch.stack(crops), crop_parameters.float().to(device))
