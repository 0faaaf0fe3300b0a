"""Synthesis of the video model's training clips: textures, degradations, targets and sampling."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from fixtures import add_turbulence, load_photo_crop, measure_psnr, write_frames

from realatm.data.clip_cache import ClipCache
from realatm.data.scenes import SceneCollection
from realatm.data.synthesis.degradation import DegradationConfig
from realatm.data.synthesis.fused_clips import STORED_FRAMES_PER_CLIP, FusedClipFactory
from realatm.data.synthesis.textures import generate_foliage_texture
from realatm.data.synthesis.training_clip import TrainingClip, estimate_relative_blur
from realatm.media.frame import to_float
from realatm.media.sources import find_sources
from realatm.media.video.writer import simulate_h264_compression
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator

CLIP_FACTORY = FusedClipFactory(
    Simulator(), Camera(noise=(0, 2)), count=50, margin=16, longest=6, plain=0.3, calm=0.1, drawn=0.5, zooms=[1, 2]
)
INPUT_CHANNELS, TARGET_CHANNELS = slice(0, 9), slice(9, 12)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return SceneCollection(find_sources(write_frames(tmp_path_factory.mktemp("clean"), [load_photo_crop(128, 128)])))


def generate_teacher_clips(factory, scenes, seed):
    return factory.generate_clips(True, scenes, 32, 4, np.random.default_rng(seed))


def test_clips_are_deterministic_and_paired_with_their_targets(scenes):
    clips = np.concatenate([generate_teacher_clips(CLIP_FACTORY, scenes, seed) for seed in (*range(6), 0)])
    assert np.isfinite(clips).all() and np.array_equal(clips[:4], clips[-4:])
    fused_frames, targets = clips[:, 0, ..., :3], clips[:, 0, ..., TARGET_CHANNELS]
    matched_psnr, mismatched_psnr = (
        [measure_psnr(fused, target) for fused, target in zip(fused_frames, targets[offset:], strict=False)]
        for offset in (0, 1)
    )
    assert np.median(matched_psnr) > np.median(mismatched_psnr) + 6


@pytest.mark.parametrize(
    "baseline_probability, text_probability, expect_blur", [(0, 0, True), (0, 1, False), (1, 0, False)]
)
def test_target_blur_is_not_applied_to_text_or_baseline_clips(
    scenes, baseline_probability, text_probability, expect_blur
):
    factory = replace(CLIP_FACTORY, plain=baseline_probability, calm=0, drawn=text_probability)
    without_blur, with_blur = (
        generate_teacher_clips(replace(factory, restraint=fraction), scenes, 0) for fraction in (0, 1)
    )
    assert np.array_equal(without_blur[..., INPUT_CHANNELS], with_blur[..., INPUT_CHANNELS])
    baseline_sharpness, sharpness = (
        np.diff(clips[..., TARGET_CHANNELS], 2, axis=2).std() for clips in (without_blur, with_blur)
    )
    assert sharpness < 0.7 * baseline_sharpness if expect_blur else sharpness == baseline_sharpness


def test_cached_clip_count_increases_with_sample_index(scenes, monkeypatch):
    clip_indices = []

    def record_clip_index(_, clip_index):
        clip_indices.append(clip_index)
        return np.zeros((STORED_FRAMES_PER_CLIP, 32, 32, 14), np.float16)

    monkeypatch.setattr("realatm.data.clip_cache.INITIAL_CLIP_COUNT", 2)
    monkeypatch.setattr(ClipCache, "load_clip", record_clip_index)
    sampler = replace(CLIP_FACTORY, reuse=10)("x", scenes, 32, "train")
    for index in range(1000):
        sampler(np.random.default_rng(index), index)
    assert max(clip_indices[:50]) < 7 and max(clip_indices) == 49


def test_blur_in_linear_light_raises_mean_of_bar_pattern():
    bars = np.tile(np.arange(48)[:, None, None] // 2 % 2, (1, 48, 3)).astype(np.float32)
    linear, gamma_encoded = (
        DegradationConfig(Simulator((2, 2)), Camera(), gamma=gamma).degrade_clip([bars], 0) for gamma in (1, 2.2)
    )
    assert np.array_equal(gamma_encoded.ground_truth, [bars])
    assert np.mean(gamma_encoded.frames) > np.mean(linear.frames) + 0.15


def test_h264_compression_reduces_psnr_and_preserves_mean():
    frames = [load_photo_crop(left=160 + offset) for offset in range(6)]
    high_quality, low_quality = (simulate_h264_compression(frames, crf) for crf in (12, 35))
    assert measure_psnr(high_quality[5], frames[5]) > measure_psnr(low_quality[5], frames[5]) + 4 > 24
    assert abs(to_float(high_quality[5]).mean() - to_float(frames[5]).mean()) < 0.5 / 255


def test_h264_compression_is_deterministic():
    frames = add_turbulence([load_photo_crop(56, 56)] * 6)
    expected, *results = (simulate_h264_compression(frames, 25) for _ in range(6))
    assert all(np.array_equal(expected, result) for result in results)


def test_larger_simulator_span_increases_tilt_gradient():
    x, generator = torch.zeros(8, 1, 64, 64), torch.Generator().manual_seed(0)
    small_span_gradient, large_span_gradient = (
        Simulator((1, 1), span=span, kernels=1)(x, generator).tilt.diff().std() for span in (0.075, 0.6)
    )
    assert large_span_gradient > 3 * small_span_gradient


@pytest.mark.parametrize("sigma", [0.7, 1.5, 3.0])
def test_relative_blur_estimate_is_robust_to_noise(sigma):
    ground_truth = to_float(load_photo_crop(96, 96))
    noise = np.random.default_rng(0).normal(0, 0.02, ground_truth.shape)
    degraded = cv2.GaussianBlur(ground_truth, (0, 0), sigma) + noise
    assert estimate_relative_blur(ground_truth, degraded) == pytest.approx(sigma, rel=0.12)


def test_target_blur_is_proportional_to_fused_frame_blur():
    ground_truth = to_float(load_photo_crop(96, 96))
    clip = TrainingClip([ground_truth], [ground_truth], target_blur_fraction=0.5)
    sharp_target, blurred_target = (
        clip.pack_frame_channels(0, fused)[..., 3:]
        for fused in (ground_truth, cv2.GaussianBlur(ground_truth, (0, 0), 3))
    )
    assert measure_psnr(sharp_target, ground_truth) > 60
    assert measure_psnr(blurred_target, cv2.GaussianBlur(ground_truth, (0, 0), 1.5)) > 40


def test_optical_blur_is_anisotropic_and_not_applied_to_ground_truth():
    image = np.random.default_rng(0).random((48, 48, 3), np.float32)
    degraded = DegradationConfig(Simulator((0.1, 0.1)), Camera(), blur_sigmas=(2.0, 0.3)).degrade_clip([image], 0)
    vertical_gradient, horizontal_gradient = (np.diff(degraded.frames[0], axis=axis).std() for axis in (0, 1))
    assert horizontal_gradient < vertical_gradient / 2
    assert np.array_equal(degraded.ground_truth, [image])


@pytest.mark.parametrize("seed", range(8))
def test_foliage_without_shadow_has_local_contrast_in_most_blocks(seed, monkeypatch):
    monkeypatch.setattr("realatm.data.synthesis.textures.SHADOW_PROBABILITY", 0)
    image = generate_foliage_texture(96, np.random.default_rng(seed))
    assert image.shape == (96, 96, 3) and image.min() >= 0 and image.max() <= 1
    block_contrast = np.log(image).mean(2).reshape(12, 8, 12, 8).std((1, 3))
    assert np.quantile(block_contrast, 0.1) > 0.01


def test_foliage_with_shadow_has_compressed_dark_range(monkeypatch):
    def measure_dark_range_fraction(shadow_probability):
        monkeypatch.setattr("realatm.data.synthesis.textures.SHADOW_PROBABILITY", shadow_probability)
        images = np.stack([generate_foliage_texture(96, np.random.default_rng(seed)) for seed in range(8)])
        assert images.shape == (8, 96, 96, 3) and images.min() >= 0 and images.max() <= 1
        black_level, dark_level, white_level = np.quantile(images.mean(3), [0.02, 0.3, 0.98], axis=(1, 2))
        return np.median((dark_level - black_level) / (white_level - black_level))

    assert measure_dark_range_fraction(1) < measure_dark_range_fraction(0) / 3
