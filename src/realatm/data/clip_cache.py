"""Disk cache of training clips.

Generating a clip costs far more than training on a crop of it, so many crops are sampled from each cached clip, and
the number of clips can grow during a run. Clips are generated on first use, seeded by their stage and file index.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from realatm.data.crops import Batch
from realatm.data.scenes import SceneCollection, compute_fingerprint
from realatm.runtime import derive_seed

INITIAL_CLIP_COUNT = 64
"""The number of clips that crops are sampled from at the start of a run, if ``ClipCache.crops_per_clip`` is nonzero."""
MAX_HELD_OUT_CLIP_COUNT = 64
"""The maximum number of clips for validation or test."""

# Layout of a crop parameter vector. Element 0 is the clip index, and the others are uniform in [0, 1).
POSITION_PARAMETERS = slice(1, 4)  # frame, top, left
FLIP_PARAMETERS = slice(4, 7)  # vertical flip, horizontal flip, transposition
AUGMENTATION_PARAMETERS = slice(7, 12)  # passed to ClipCache.unpack_samples

CLIP_CODE_PATHS = (
    "data",
    "fusion",
    "registration",
    "imaging",
    "optics",
    "media",
    "metrics/fidelity.py",
    "networks/conditioning.py",
    "atomic_write.py",
    "color.py",
    "devices.py",
    "errors.py",
    "cuda_graphs.py",
    "memory.py",
    "renaming.py",
    "runtime.py",
    "tensors.py",
)
"""The source paths that clips depend on, relative to the package. Editing any of them changes the cache key."""
CACHE_KEY_DISTRIBUTIONS = ("av", "numpy", "torch")
"""The Python packages whose versions are part of the cache key, in addition to OpenCV's version."""


@cache
def compute_source_digest(source_paths: tuple[str, ...], package_directory: Path = Path(__file__).parents[1]) -> str:
    """Return the SHA-256 of the library versions and of all files under ``source_paths`` in ``package_directory``."""
    digest = hashlib.sha256(repr([cv2.__version__, *map(version, CACHE_KEY_DISTRIBUTIONS)]).encode())
    for source_path in source_paths:
        for path in sorted([package_directory / source_path, *(package_directory / source_path).rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.relative_to(package_directory).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def compute_cache_key(
    settings: object, scenes: SceneCollection, source_paths: tuple[str, ...] = CLIP_CODE_PATHS
) -> int:
    """Return a hash of the inputs of clip generation: ``repr(settings)``, the files of ``scenes`` and the source code.

    ``source_paths`` selects the source code, relative to the package directory.
    """
    fingerprints = list(map(compute_fingerprint, scenes.sources))
    return derive_seed(compute_source_digest(source_paths), settings, scenes.video_megabytes, fingerprints)


@dataclass(frozen=True)
class ClipCache:
    """Sampler of random crops from ``clip_count`` cached clips.

    Args:
        generate_clips: Returns ``(clip_count, frame_count, H, W, C)`` for a clip count and a random generator.
        unpack_samples: Converts crops, ``(B, C, crop_size, crop_size)``, and their ``AUGMENTATION_PARAMETERS``,
            ``(B, 5)``, to a batch.
        scenes: The clips' source scenes, whose ``cache`` stores the clip files.
        cache_key: The hash from :func:`compute_cache_key`, which names the directory of the clip files.
        stage: ``train``, ``val`` or ``test``.
        crop_size: The height and width of a crop, in pixels.
        clips_per_file: The number of clips per call of ``generate_clips``.
        crops_per_clip: The number of samples after which one more clip is used, starting from ``INITIAL_CLIP_COUNT``
            clips. With 0, all ``clip_count`` clips are used from the start.
    """

    generate_clips: Callable[[int, np.random.Generator], np.ndarray]
    unpack_samples: Callable[[Tensor, Tensor], Batch]
    scenes: SceneCollection
    cache_key: int
    stage: str
    crop_size: int
    clip_count: int
    clips_per_file: int = 1
    crops_per_clip: int = 0

    def _write_clip_file(self, file_index: int, path: Path) -> None:
        """Generate the clips of file ``file_index``, and save them to ``path`` as a float16 ``.npy`` array."""
        # The seed includes the stage, so held-out clips share no synthetic text, motion or turbulence with training.
        rng = np.random.default_rng(derive_seed(self.stage, file_index))
        np.save(path, self.generate_clips(self.clips_per_file, rng).astype(np.float16))

    def load_clip_file(self, file_index: int) -> np.ndarray:
        """Return file ``file_index``, generated on demand, as float16 ``(clips_per_file, frame_count, H, W, C)``."""
        name = f"clips/{self.cache_key:016x}/{file_index}.npy"
        return self.scenes.cache.get_or_create(name, partial(self._write_clip_file, file_index))

    def load_clip(self, clip_index: int) -> np.ndarray:
        """Return the clip at ``clip_index`` as float16 ``(frame_count, H, W, C)``, generating it if needed."""
        file_index, offset = divmod(clip_index, self.clips_per_file)
        return self.load_clip_file(file_index)[offset]

    def sample_crop_parameters(self, rng: np.random.Generator, index: int) -> Tensor:
        """Return the crop parameter vector ``(12,)`` of sample ``index``, which holds all of its random values.

        Element 0 is the clip index. The other elements are uniform in [0, 1).
        """
        clip_count = self.clip_count if self.stage == "train" else min(self.clip_count, MAX_HELD_OUT_CLIP_COUNT)
        if self.crops_per_clip:
            clip_count = min(clip_count, INITIAL_CLIP_COUNT + index // self.crops_per_clip)
        parameters = rng.random(AUGMENTATION_PARAMETERS.stop)
        parameters[0] = int(parameters[0] * clip_count)
        return torch.from_numpy(parameters)

    def crop_clip[Array: (np.ndarray, Tensor)](self, clip: Array, parameters: list[float]) -> Array:
        """Return the ``(crop_size, crop_size, C)`` view of one frame of ``clip`` that ``parameters`` selects.

        ``clip`` is ``(frame_count, H, W, C)``, and ``parameters`` is a vector from ``sample_crop_parameters``.
        """
        frame_count, height, width, _ = clip.shape
        position_counts = frame_count, height - self.crop_size + 1, width - self.crop_size + 1
        fractions = parameters[POSITION_PARAMETERS]
        frame_index, top, left = (
            int(fraction * count) for fraction, count in zip(fractions, position_counts, strict=True)
        )
        return clip[frame_index, top : top + self.crop_size, left : left + self.crop_size]

    def build_samples(self, crops: Tensor, parameters: Tensor) -> Batch:
        """Return a batch from ``crops``, ``(B, H, W, C)``, flipped and transposed by ``parameters`` (Section 3.1).

        ``parameters`` is ``(B, 12)``, one vector from ``sample_crop_parameters`` per crop. ``unpack_samples``
        determines the batch's keys.
        """
        flip_y, flip_x, transpose = (parameters[:, FLIP_PARAMETERS] < 0.5).T[..., None, None, None]
        crops = crops.flip(1).where(flip_y, crops)
        crops = crops.flip(2).where(flip_x, crops)
        crops = crops.transpose(1, 2).where(transpose, crops)
        return self.unpack_samples(crops.permute(0, 3, 1, 2).contiguous(), parameters[:, AUGMENTATION_PARAMETERS])

    def __call__(self, rng: np.random.Generator, index: int) -> Batch:
        """Return sample ``index``: a ``(C, H, W)`` tensor for each key that ``unpack_samples`` produces."""
        parameters = self.sample_crop_parameters(rng, index)
        crop = torch.tensor(self.crop_clip(self.load_clip(int(parameters[0])), parameters.tolist()))
        return {key: values[0] for key, values in self.build_samples(crop[None], parameters[None].float()).items()}
