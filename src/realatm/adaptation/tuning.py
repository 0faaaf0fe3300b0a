"""Fine-tunes a model: the student on the user's real data, and the teacher on a simulated camera matched to that data.

With clips, the student is trained by distillation from their fusion. With only images, it uses the other student
terms of the model's recipe.
"""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from lightning import Trainer

from realatm.adaptation.camera_matching import match_camera
from realatm.adaptation.model_selection import BestModelSelector, TimedCosineSchedule
from realatm.data.cache import ArrayCache
from realatm.data.crops import CropSampler, ZippedDataset
from realatm.data.distillation import Distillation, has_clips
from realatm.data.module import DataSettings, TurbulenceDataModule
from realatm.data.sample import get_sample_directory
from realatm.data.scenes import SceneCollection
from realatm.data.synthesis.fused_clips import FusedClipFactory
from realatm.devices import cpu_has_bf16
from realatm.errors import InputError
from realatm.evaluation.thumbnails import find_most_detailed_pixel, get_centered_slice
from realatm.media.frame import Frame
from realatm.media.image.formats import write_image
from realatm.media.sources import Source, find_sources
from realatm.networks.serialization import save_model
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.restoration.inference import select_device
from realatm.restoration.restorer import Restorer, get_default_model
from realatm.training.extra_losses import ExtraLosses
from realatm.training.initialization import load_networks, suppress_framework_warnings
from realatm.training.module import RealATM
from realatm.training.optimizer import Optimization, OptimizerFactory, OrthogonalAdam
from realatm.training.perceptual import PerceptualLoss
from realatm.training.recipe import Recipe

CROP_SIZE = 80  # pixels
BATCH_SIZE = 4
ITERATIONS_PER_EPOCH = 200
LEARNING_RATE_FACTOR = 0.5  # relative to the learning rate in the model's recipe
DISTILLATION_WEIGHTS = {False: 8.0, True: 0.3}
"""``loss.distillation``, by whether the model is temporal.

A temporal model generates the targets, so a temporal student gains less from them.
"""
MATCHED_CAMERA_FRACTION = 0.7
"""The fraction of the teacher's clips that use only the matched camera. The others preserve generalization."""
REAL_CLIPS_PER_MINUTE, SIMULATED_CLIPS_PER_MINUTE, MIN_CLIP_COUNT = 8, 40, 4
"""The number of training clips to generate per minute of fine-tuning, and its lower bound."""
MATCHING_CROP_SIZE = 96  # pixels
COMPARISON_CROP_SIZE, COMPARISON_CLIP_FRAME_COUNT = 400, 24
"""The crop size, in pixels, and the length of the clip that is restored for the comparison image."""


def _sample_crops(scenes: SceneCollection, crop_count: int) -> torch.Tensor:
    """Return seeded crops of ``scenes``, ``(crop_count, 3, MATCHING_CROP_SIZE, MATCHING_CROP_SIZE)`` in [0, 1]."""
    dataset = ZippedDataset([CropSampler("y", scenes, MATCHING_CROP_SIZE)], 0)
    return torch.stack([dataset[index]["y"] for index in range(crop_count)])


def _estimate_camera(real_scenes: SceneCollection, clean_directory: Path, simulator: Simulator) -> Camera:
    """Return the camera under which simulated crops from ``clean_directory`` best match ``real_scenes``."""
    clean_crops = _sample_crops(SceneCollection(find_sources(clean_directory), cache=real_scenes.cache), 32)
    return match_camera(_sample_crops(real_scenes, 96), simulator(clean_crops, torch.Generator().manual_seed(0)).y)


def _write_comparison(source: Source, restorers: list[Restorer], path: Path) -> None:
    """Write to ``path`` the most detailed crop of ``source``, and to its right the output of each of ``restorers``."""
    frames = [frame.pixels for frame in islice(source.read_frames(), COMPARISON_CLIP_FRAME_COUNT)]
    crop_center = find_most_detailed_pixel(frames[0])
    crop_slices = tuple(
        get_centered_slice(center, COMPARISON_CROP_SIZE, size)
        for center, size in zip(crop_center, frames[0].shape[:2], strict=True)
    )
    input_clip = [frame[crop_slices] for frame in frames]
    clips = [input_clip, *(list(restorer.stream(input_clip, live=False)) for restorer in restorers)]
    write_image(path, Frame(np.hstack([clip[2 * len(input_clip) // 3] for clip in clips])))


def _load_recipe(model: str, temporal: bool) -> Recipe:
    """Return the recipe of ``model``, or if it has none, that of the default single-frame or ``temporal`` model."""
    recipe = Recipe.from_model_file(model) or Recipe.from_model_file(get_default_model(temporal))
    assert recipe is not None
    return recipe


def _build_data_module(
    input_path: Path, clean_directory: Path, recipe: Recipe, temporal: bool, minutes: float, cache: ArrayCache
) -> TurbulenceDataModule:
    """Return the data module for ``minutes`` of fine-tuning, with ``input_path`` as the real data.

    The teacher's ground truth comes from ``clean_directory``. ``temporal`` is whether the generator takes fused frames.
    """

    def compute_clip_count(clips_per_minute: int) -> int:
        """Return the number of clips to generate for ``minutes``, at least ``MIN_CLIP_COUNT``."""
        return max(round(clips_per_minute * minutes), MIN_CLIP_COUNT)

    clip_factory = distillation = None
    if temporal:
        clip_factory = FusedClipFactory(
            recipe.turbulence,
            recipe.camera,
            count=compute_clip_count(SIMULATED_CLIPS_PER_MINUTE),
            margin=16,
            longest=32,
            plain=0.1,
            calm=0.03,
            drawn=0.15,
            zooms=[1],
            restraint=recipe.target_blur_fraction,
            exact=MATCHED_CAMERA_FRACTION,
        )
    if recipe.loss.distillation:
        clip_count = compute_clip_count(REAL_CLIPS_PER_MINUTE)
        distillation = Distillation("video", clip_count, frames=40, margin=80, temporal=temporal, split_by_time=True)
    settings = DataSettings(
        str(clean_directory),
        str(input_path),
        crop=CROP_SIZE,
        batch=BATCH_SIZE,
        validation_share=0.2,
        validation_pairs=48,
    )
    return TurbulenceDataModule(settings, True, ITERATIONS_PER_EPOCH, 0, clip_factory, cache, distillation)


def _build_trainer(device: torch.device, allow_bf16: bool, selector: BestModelSelector) -> Trainer:
    """Return a trainer that runs until ``selector`` stops it.

    ``allow_bf16`` enables bfloat16 autocast if ``device`` is a CPU that supports it.
    """
    return Trainer(
        accelerator=device.type,
        devices=1 if device.index is None or device.type != "cuda" else [device.index],
        precision="bf16-mixed" if allow_bf16 and device.type == "cpu" and cpu_has_bf16() else "32-true",
        max_epochs=selector.schedule.epochs,
        callbacks=[selector],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=-1,  # scores the initial model on the full validation set
    )


def adapt_model(
    input_path: Path,
    model: str | None,
    minutes: float,
    device_name: str,
    output_path: Path,
    comparison_path: Path,
    network: str | None,
    cache: ArrayCache,
) -> str:
    """Fine-tune ``model`` for about ``minutes``, write the best weights, and return a summary of the score changes.

    Args:
        input_path: The real images or videos: a file or a directory.
        model: A model file, a run directory or a shipped name. ``None`` selects the default for the input.
        device_name: The value of ``--device``, such as ``auto`` or ``cuda:1``.
        output_path: The model file to write.
        comparison_path: The image to write, which shows the input and its restoration before and after fine-tuning.
        network: The import path of a custom generator's class.
        cache: Stores the decoded frames and the generated clips.
    """
    suppress_framework_warnings()
    sources, device = find_sources(input_path), select_device(device_name)
    clean_directory = get_sample_directory() / "clean"
    model = model or get_default_model(any(source.is_clip for source in sources))
    networks = load_networks(model, network)
    generator = networks.generator
    base_recipe = _load_recipe(model, generator.temporal)
    learning_rate = LEARNING_RATE_FACTOR * base_recipe.schedule.rate
    schedule = TimedCosineSchedule(
        epochs=10**6,  # unreachable: the time limit ends the run
        iterations=ITERATIONS_PER_EPOCH,
        rate=learning_rate,
        final_rate=learning_rate / 30,
        duration_seconds=60 * minutes,
    )
    if not (scenes := SceneCollection(sources, cache=cache)).has_readable_frame():
        raise InputError(f"{input_path} has no readable frame; see the warnings above")

    loss = replace(base_recipe.loss, distillation=0.0)
    if has_clips(scenes):
        loss = replace(loss, distillation=DISTILLATION_WEIGHTS[generator.temporal], adversarial=0, reproduce_student=0)
    camera = _estimate_camera(scenes, clean_directory, base_recipe.turbulence)
    recipe = replace(base_recipe, loss=loss, camera=camera, schedule=schedule)
    data_module = _build_data_module(input_path, clean_directory, recipe, generator.temporal, minutes, cache)
    perceptual = PerceptualLoss(patch=24)
    selector = BestModelSelector(schedule, has_clips(scenes), generator.temporal)
    trainer = _build_trainer(device, generator.supports_reduced_precision, selector)
    optimization, extra_losses = Optimization(OptimizerFactory(OrthogonalAdam)), ExtraLosses({}, {})
    trainer.fit(
        RealATM(networks, perceptual, recipe, optimization, extra_losses, has_student=True, seed=0), data_module
    )

    networks.load_state_dict(selector.best_weights)
    # With the base recipe, the output can be fine-tuned again in the same way.
    save_model(output_path, generator.architecture, networks, base_recipe.to_dict())
    restorers = [Restorer.load(version, device_name, network=network) for version in (model, output_path)]
    _write_comparison(data_module.scenes["val"]["real"].sources[0], restorers, comparison_path)
    return selector.describe_outcome()
