"""Self-distillation: the student's targets from restored real clips, and their effect on training."""

import numpy as np
import pytest
import torch
from fixtures import (
    VGG_PATH,
    add_turbulence,
    compose_config,
    convert_to_batch,
    load_photo_crop,
    measure_psnr,
    write_frames,
)

from realatm import Restorer
from realatm.data.distillation import SPLIT_BLOCK_FRAME_COUNT, VALIDATION_BLOCK_INTERVAL, Distillation
from realatm.data.scenes import SceneCollection
from realatm.errors import InputError
from realatm.media.frame import from_float
from realatm.media.sources import find_sources
from realatm.optics.camera import Camera
from realatm.tensors import as_array
from realatm.train import run_training

UNSEEN_CAMERA = Camera(noise=(4, 4), sharpen=(1, 1))
"""A camera with noise and sharpening, which the paper's teacher is not trained on."""


def degrade_frames(clean_frames, seed):
    """Return ``clean_frames`` after simulated turbulence and ``UNSEEN_CAMERA``, as uint8."""
    return [
        from_float(as_array(UNSEEN_CAMERA.apply_sensor_model(convert_to_batch(frame), seed, frame_index)))
        for frame_index, frame in enumerate(add_turbulence(clean_frames, 0.6, seed))
    ]


def test_distillation_improves_psnr_on_held_out_scene(tmp_path):
    write_frames(tmp_path / "clean", [load_photo_crop(128, 128, "astronaut")])
    for seed, name in enumerate(("chelsea", "camera")):
        write_frames(tmp_path / "real" / name, degrade_frames([load_photo_crop(80, 80, name)] * 24, seed))
    overrides = [
        *("preset=shipped", "init=synatm", "logger=csv", "trainer.accelerator=cpu", "trainer.precision=32-true"),
        *(f'data.{domain}="{tmp_path / domain}"' for domain in ("clean", "real")),
        *("data.crop=48", "data.batch=2", "data.validation_pairs=2", "data.test_pairs=2", "distillation.count=4"),
        *("camera=perfect", "loss.identity=0"),
        *("schedule.epochs=1", "schedule.iterations=50", "schedule.warmup=3", f'perceptual.weights="{VGG_PATH}"'),
    ]
    ground_truth, psnr = load_photo_crop(96, 96, "coffee"), {}
    for experiment in ("synatm", "distilled"):
        run_training(compose_config(f"experiment={experiment}", *overrides), tmp_path / experiment)
        restored = Restorer.load(tmp_path / experiment).stream(degrade_frames([ground_truth] * 4, 9))
        psnr[experiment] = np.mean([measure_psnr(frame, ground_truth) for frame in restored])
    assert psnr["distilled"] > psnr["synatm"] + 0.4


def test_targets_are_denoised_and_changing_regions_have_low_confidence(tmp_path):
    clean_frames = np.stack([load_photo_crop(96, 96)] * 24)
    clean_frames[:, :16] = clean_frames[:, -16:] = clean_frames[:, :, :16] = clean_frames[:, :, -16:] = 128
    for frame_index, frame in enumerate(clean_frames):
        frame[36:60, 36:60] = load_photo_crop(24, 24, "astronaut", left=100 + 24 * (frame_index % 3))
    scenes = SceneCollection(find_sources(write_frames(tmp_path / "clip", degrade_frames(list(clean_frames), 0))))
    (clip,) = Distillation("video", 1, 24, 16).generate_clips(scenes, 80, "train", 1, np.random.default_rng(0))
    inputs, targets, confidence = map(torch.from_numpy, np.split(clip, [3, 6], 3))
    assert confidence[:, 42:54, 42:54].mean() < 0.5 * confidence[:, 20:28].mean()
    input_noise, target_noise = (frames[:, :8].diff(dim=1).std() for frames in (inputs, targets))
    assert target_noise < 0.5 * input_noise


def test_temporal_split_gives_disjoint_training_and_validation_frames():
    distillation = Distillation("video", 1, 40, 16, split_by_time=True)
    source_indices, rng = range(5, 45), np.random.default_rng(0)
    training, validation = (
        set(distillation._select_frame_indices(source_indices, stage, rng)) for stage in ("train", "val")
    )
    assert training and validation and not training & validation
    assert all(
        source_indices[index] // SPLIT_BLOCK_FRAME_COUNT % VALIDATION_BLOCK_INTERVAL == 0 for index in validation
    )


def test_distillation_rejects_real_data_without_clips(tiny_overrides, tmp_path):
    with pytest.raises(InputError, match="needs clips of at least"):
        run_training(compose_config("experiment=distilled", *tiny_overrides), tmp_path)
