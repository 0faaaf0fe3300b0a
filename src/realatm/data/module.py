"""The LightningDataModule, which combines samples of the synthetic and the real domain in each batch."""

import logging
import multiprocessing
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import cv2
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from realatm.data.cache import ArrayCache
from realatm.data.clip_cache import ClipCache
from realatm.data.crops import Batch, CropSampler, RankBatchSampler, SampleFunction, ZippedDataset
from realatm.data.device_cache import CropParameterSampler, DeviceClipCache
from realatm.data.distillation import Distillation, has_clips
from realatm.data.layouts import find_paired_directory, reject_paired_dataset
from realatm.data.paired_splits import find_paired_cases, split_cases
from realatm.data.pairs import PairedCropSampler, PairedScenes
from realatm.data.sample import get_sample_directory
from realatm.data.scenes import SceneCollection
from realatm.errors import InputError
from realatm.media.sources import find_sources
from realatm.runtime import derive_seed

log = logging.getLogger(__name__)
MIN_TEST_CROP_SIZE = 160
"""The minimum crop size in pixels if ``data.test`` is set, so that scores of different presets are comparable."""
EVALUATION_BATCH_SIZE = 16
"""The number of samples per validation or test batch."""
SamplerFactory = Callable[[str, SceneCollection, int, str], SampleFunction]
"""Creates a sampler from its batch key, its scenes, the crop size, and its stage (``train``, ``val`` or ``test``)."""


@dataclass(frozen=True)
class DataSettings:
    """The ``data`` config group. ``conf/data/paper.yaml`` documents each field."""

    clean: str | None = None
    real: str | None = None
    test: str | None = None
    crop: int = 160
    batch: int = 16
    workers: int = 0
    validation_share: float = 0.1
    validation_pairs: int = 128
    test_pairs: int = 2500
    split_seed: int = 0
    video_megabytes: int = 1024
    pairs: str | None = None
    drawn: float = 0.0
    resident: bool = False

    def __post_init__(self) -> None:
        if self.crop < 16 or self.crop % 2:
            raise InputError(f"data.crop is {self.crop}; it must be even and at least 16")
        for name in ("batch", "validation_pairs", "test_pairs"):
            if (value := getattr(self, name)) < 1:
                raise InputError(f"data.{name} is {value}; it must be at least 1")

    def resolve_directories(self, student: bool) -> dict[str, Path]:
        """Return the paths of the fields ``clean``, ``pairs``, ``real`` and ``test`` that are set, by field name.

        If none of the first three is set, ``clean`` and ``real`` are the sample dataset's directories.
        ``student`` is whether the run trains the student, which needs real data.
        """
        values = {name: getattr(self, name) for name in ("clean", "pairs", "real", "test")}
        directories = {name: Path(str(root)).expanduser() for name, root in values.items() if root is not None}
        if directories.keys() <= {"test"}:
            log.warning(
                "No training data is set, so this run uses the sample dataset: scikit-image's public-domain "
                "photographs as clean data, and simulated degradations as real data. Set data.clean and data.real."
            )
            sample_directory = get_sample_directory()
            return directories | {"clean": sample_directory / "clean", "real": sample_directory / "real"}
        if self.clean is not None and self.pairs is not None:
            raise InputError(
                f"data.clean={self.clean} and data.pairs={self.pairs} are both set; set one of them to null"
            )
        if self.clean is None and self.pairs is None:
            raise InputError(
                f"data.real is {self.real}, but data.clean is null; add data.clean=DIRECTORY of sharp images or video"
            )
        if self.clean is not None and self.real is None and student:
            raise InputError(
                f"data.clean is {self.clean}, but data.real is null; add data.real=DIRECTORY, or use experiment=synatm"
            )
        return directories


def _load_test_scenes(root: Path, video_megabytes: int, cache: ArrayCache) -> SceneCollection:
    """Return the scenes of ``data.test``: paired if ``root`` includes ground truth, and otherwise clean.

    ``video_megabytes`` is the size limit of each decoded video, in MiB.
    """
    if find_paired_directory(root):
        return PairedScenes(find_paired_cases(root), video_megabytes, cache)
    if not (scenes := SceneCollection(find_sources(root), video_megabytes, cache)).has_readable_frame():
        raise InputError(f"{root} contains no readable images or videos; see the warnings above")
    return scenes


def _load_scenes(settings: DataSettings, student: bool, cache: ArrayCache) -> dict[str, dict[str, SceneCollection]]:
    """Return the scenes by stage (``train``, ``val``, ``test``) and then by batch key (``x``, ``real``).

    ``student`` is whether the run trains the student, which needs real training scenes.
    """
    directories, video_megabytes = settings.resolve_directories(student), settings.video_megabytes
    scenes: dict[str, dict[str, SceneCollection]] = {"train": {}, "val": {}, "test": {}}

    def split_scenes(root: Path) -> tuple[SceneCollection, SceneCollection]:
        """Return the training scenes and the validation scenes under ``root``."""
        return SceneCollection.split_train_validation(
            root, settings.validation_share, settings.split_seed, video_megabytes, cache
        )

    if "pairs" in directories:
        needs_test_split = "test" not in directories
        splits = split_cases(directories["pairs"], settings.validation_share, settings.split_seed, needs_test_split)
        for stage, cases in splits.items():
            if stage != "test" or needs_test_split:
                scenes[stage]["x"] = PairedScenes(cases, video_megabytes, cache)
            if stage != "test" and student and "real" not in directories:
                degraded_sources = [case.source for case in cases]  # these serve as the student's real data
                scenes[stage]["real"] = SceneCollection(degraded_sources, video_megabytes, cache, sample_segments=False)
    else:
        reject_paired_dataset(directories["clean"], "data.clean")
        scenes["train"]["x"], scenes["val"]["x"] = split_scenes(directories["clean"])
        scenes["test"]["x"] = scenes["val"]["x"]
    if "real" in directories:
        real_training_scenes, scenes["val"]["real"] = split_scenes(directories["real"])
        if student:
            scenes["train"]["real"] = real_training_scenes
    if "test" in directories:
        scenes["test"]["x"] = _load_test_scenes(directories["test"], video_megabytes, cache)
    return scenes


def _get_multiprocessing_context() -> BaseContext:
    """Return the ``forkserver`` context where it is available, and otherwise ``spawn``.

    OpenCV's thread pool is not fork-safe, and spawned workers import PyTorch sequentially, which is slow.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload(["realatm.train"])
    return multiprocessing.get_context("forkserver")


def _initialize_worker(_: int) -> None:
    """Make a data loader worker ignore SIGINT and SIGHUP, and limit OpenCV to one thread."""
    # A terminal sends SIGINT and SIGHUP to the workers too, but the run needs them until it has saved a checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGHUP"):  # absent on Windows
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    cv2.setNumThreads(1)  # PyTorch also limits itself to one thread in a worker


class TurbulenceDataModule(LightningDataModule):
    """The ``training``, ``validation`` and ``test`` datasets of a run, and their data loaders.

    Args:
        student: Whether the student is trained. If not, real data is optional and is used only for validation.
        iterations: The number of training steps per epoch.
        seed: The seed of the training samples. Validation and test samples have fixed seeds.
        sampler_factory: Creates the samplers. By default they return single-frame crops.
        cache: Stores decoded videos and clips. The default is the user's cache directory.
        distillation: Replaces ``sampler_factory`` for the real domain, if the student is trained.
    """

    def __init__(
        self,
        settings: DataSettings,
        student: bool,
        iterations: int,
        seed: int,
        sampler_factory: SamplerFactory | None = None,
        cache: ArrayCache | None = None,
        distillation: Distillation | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.iterations = settings, iterations
        self.scenes = _load_scenes(settings, student, cache or ArrayCache())
        distillation = distillation if student else None
        if distillation is not None:
            training, validation = (self.scenes[stage]["real"] for stage in ("train", "val"))
            # If training or validation has no clips of its own, both stages use all scenes, but different frames.
            if (
                distillation.split_by_time
                or not (has_clips(training) and has_clips(validation))
                or training is validation
            ):
                distillation = replace(distillation, split_by_time=True)
                self.scenes["train"]["real"] = self.scenes["val"]["real"] = training.merge_collections(validation)

        def create_sampler(key: str, scenes: SceneCollection, crop_size: int, stage: str) -> SampleFunction:
            """Return the sampler of ``crop_size``-pixel crops of ``scenes`` for the batch ``key`` and ``stage``."""
            if key == "real" and distillation is not None:
                return distillation(scenes, crop_size, stage)
            if sampler_factory is not None:
                return sampler_factory(key, scenes, crop_size, stage)
            if isinstance(scenes, PairedScenes):
                return PairedCropSampler(scenes, crop_size)
            return CropSampler(key, scenes, crop_size, settings.drawn if (key, stage) == ("x", "train") else 0.0)

        def create_dataset(stage: str, crop_size: int, seed: int) -> ZippedDataset:
            """Return the dataset of ``stage``, with one sampler of ``crop_size``-pixel crops per batch key."""
            samplers = [create_sampler(key, scenes, crop_size, stage) for key, scenes in self.scenes[stage].items()]
            return ZippedDataset(samplers, seed)

        test_crop_size = max(settings.crop, MIN_TEST_CROP_SIZE) if settings.test else settings.crop
        self.training = create_dataset("train", settings.crop, seed)
        self._device_caches: dict[str, DeviceClipCache] = {}
        if settings.resident:
            samplers = list(map(self._attach_device_cache, self.training.samplers))
            self.training = replace(self.training, samplers=samplers)
        self.validation = create_dataset("val", settings.crop, -1)
        self.test = create_dataset("test", test_crop_size, derive_seed("test"))

    def _attach_device_cache(self, sampler: SampleFunction) -> SampleFunction:
        """Return a crop parameter sampler if ``sampler`` is a ``ClipCache``, and otherwise ``sampler`` itself.

        For a ``ClipCache``, this also registers the device cache that applies those parameters.
        """
        if not isinstance(sampler, ClipCache):
            return sampler
        key = f"crop_parameters{len(self._device_caches)}"
        self._device_caches[key] = DeviceClipCache(sampler, partial(self._create_loader, batch_size=None))
        return CropParameterSampler(key, sampler)

    def _create_loader(self, dataset: Dataset[Any], prefetch_factor: int = 2, **options: Any) -> DataLoader[Any]:
        """Return a loader with ``data.workers`` workers, which each prefetch ``prefetch_factor`` batches.

        ``options`` are passed to ``DataLoader``.
        """
        if worker_count := self.settings.workers:
            options |= {"multiprocessing_context": _get_multiprocessing_context(), "prefetch_factor": prefetch_factor}
        return DataLoader(dataset, num_workers=worker_count, worker_init_fn=_initialize_worker, **options)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, _: int) -> Batch:
        """Return ``batch`` as float32 on ``device``, with crop parameters replaced by the samples that they select."""
        device_batch = Batch()
        for key, value in batch.items():
            if device_cache := self._device_caches.get(key):
                device_batch |= device_cache(value, device)
            else:
                device_batch[key] = value.to(device, non_blocking=device.type == "cuda")
        return {key: value.float() for key, value in device_batch.items()}

    def train_dataloader(self) -> DataLoader[Batch]:
        """Return this rank's training loader, which starts at the LightningModule's current iteration."""
        trainer, settings = self.trainer, self.settings
        assert trainer is not None
        if settings.batch % trainer.world_size:
            raise InputError(
                f"data.batch={settings.batch} is not divisible by {trainer.world_size} ranks; "
                f"set data.batch to a multiple of {trainer.world_size}"
            )
        batch_sampler = RankBatchSampler(
            lambda: trainer.lightning_module.iteration,  # type: ignore[arg-type, return-value]
            *(self.iterations, settings.batch, trainer.global_rank, trainer.world_size),
        )
        return self._create_loader(
            self.training,
            batch_sampler=batch_sampler,
            persistent_workers=settings.workers > 0,
            pin_memory=trainer.strategy.root_device.type == "cuda",
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self.validation, EVALUATION_BATCH_SIZE, sampler=range(self.settings.validation_pairs))

    def test_dataloader(self) -> DataLoader[Batch]:
        return DataLoader(self.test, EVALUATION_BATCH_SIZE, sampler=range(self.settings.test_pairs))
