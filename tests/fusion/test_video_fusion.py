"""Video fusion removes turbulence, preserves true motion, and runs on any device in bounded memory."""

import gc
from itertools import cycle, islice
from typing import NamedTuple

import cv2
import numpy as np
import pytest
import torch
from fixtures import add_turbulence, add_water_distortion, load_photo_crop, measure_psnr, run_cli, write_frames
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from realatm import Restorer
from realatm.fusion.constants import LIVE_LOOKAHEAD_FRAMES
from realatm.fusion.video.fixed_lag_smoother import FixedLagSmoother
from realatm.fusion.video.pipeline import generate_conditioned_frames
from realatm.imaging import opencv
from realatm.media.frame import to_float
from realatm.metrics.jitter import compute_jitter
from realatm.networks.conditioning import FUSED_CHANNELS
from realatm.registration.exposure import Exposure
from realatm.restoration.report import RestorationReport
from realatm.tensors import pixels_to_planes

SCENE = load_photo_crop(96, 112)


def fuse_frames(frames):
    """Return the fused RGB image of each frame, without running the generator."""
    return [channels[..., FUSED_CHANNELS] for channels in generate_conditioned_frames(map(to_float, frames))]


def measure_mean_psnr(frames, ground_truth):
    return np.mean([measure_psnr(frame, expected) for frame, expected in zip(frames, ground_truth, strict=True)])


@pytest.fixture(scope="module")
def turbulent_clip():
    return add_turbulence([SCENE] * 32)


def test_fusion_of_static_scene_increases_psnr_from_first_frame_and_reduces_jitter(turbulent_clip):
    restored = list(Restorer.load("video").stream(turbulent_clip))
    assert measure_mean_psnr(restored[16:], [SCENE] * 16) > measure_mean_psnr(turbulent_clip[16:], [SCENE] * 16) + 4
    assert measure_mean_psnr(restored[:3], [SCENE] * 3) > measure_mean_psnr(turbulent_clip[:3], [SCENE] * 3) + 2
    assert compute_jitter(*map(to_float, restored[20:23])) < 0.3
    assert compute_jitter(*map(to_float, turbulent_clip[20:23])) > 2


@pytest.mark.parametrize("frame_count", [1, 2, 3, 9, 10, 12])
def test_stream_yields_one_frame_per_input_with_bounded_lookahead(turbulent_clip, frame_count):
    consumed = []
    results = Restorer.load("video").stream(consumed.append(frame) or frame for frame in turbulent_clip[:frame_count])
    expected_counts = [min(index + 1 + LIVE_LOOKAHEAD_FRAMES, frame_count) for index in range(frame_count)]
    assert [len(consumed) for _ in results] == expected_counts


@given(st.integers(1, 75), st.integers(1, 75))
def test_fusion_accepts_any_frame_size(height, width):
    frames = [to_float(load_photo_crop(height, width, left=160 + index % 2)) for index in range(4)]
    results = list(generate_conditioned_frames(frames))
    assert np.isfinite(results).all()
    assert np.shape(results) == (4, height, width, 9)
    assert Restorer.load("video").still(frames).shape == (height, width, 3)


def test_fusion_of_panning_clip_increases_psnr_including_at_borders():
    ground_truth = [load_photo_crop(96, 112, left=100 + 3 * index) for index in range(24)]
    degraded = add_turbulence(ground_truth, 1.0)
    fused = fuse_frames(degraded)
    for region in (np.s_[:], np.s_[:, -6:], np.s_[:, :6]):
        fused_crops, degraded_crops, expected = (
            [frame[region] for frame in clip] for clip in (fused, degraded, ground_truth)
        )
        assert measure_mean_psnr(fused_crops, expected) > measure_mean_psnr(degraded_crops, expected)


def test_small_target_on_uniform_background_is_stabilized():
    degraded = add_turbulence([np.pad(load_photo_crop(40, 40, left=200), ((60, 60), (60, 60), (0, 0)))] * 20)
    degraded_std, fused_std = (
        np.std([to_float(frame) for frame in clip[12:]], 0).mean() for clip in (degraded, fuse_frames(degraded))
    )
    assert fused_std < degraded_std / 3


def test_fast_object_causes_no_ghosting():
    ground_truth = [SCENE // 2 for _ in range(16)]
    for index, frame in enumerate(ground_truth):
        frame[40:56, 6 * index : 6 * index + 16] = 255
    fused = fuse_frames(add_turbulence(ground_truth, 1.0))[12]
    assert fused[44:52, 76:84].mean() > 0.9
    assert np.abs(fused - to_float(ground_truth[12]))[40:56, 24:64].mean() < 0.03


def test_shot_boundary_resets_fusion_state(turbulent_clip):
    second_shot = add_turbulence([load_photo_crop(96, 112, "coffee")] * 10)
    np.testing.assert_array_equal(fuse_frames([*turbulent_clip[:12], *second_shot])[12:], fuse_frames(second_shot))


def test_turbulence_free_video_is_unchanged():
    clean, report = [load_photo_crop(96, 112, left=100 + index) for index in range(12)], RestorationReport()
    np.testing.assert_array_equal(list(Restorer.load("video").stream(clean, report=report)), clean)
    assert "no turbulence found" in str(report)


def test_turbulence_free_video_of_large_oscillating_subject_is_unchanged():
    clean = []
    for time in range(40):
        frame = load_photo_crop(192, 192, left=160 + round(12 * np.sin(time / 5)), top=40 + round(4 * np.sin(time / 7)))
        left = 70 + round(60 * np.sin(time / 4))
        frame[110:170, left : left + 50] = load_photo_crop(60, 50, "coffee", top=180)
        clean.append(frame)
    np.testing.assert_array_equal(list(Restorer.load("video").stream(clean, live=False)), clean)


def test_water_distortion_is_removed():
    degraded = add_water_distortion(SCENE, 48)
    restored = list(Restorer.load("video").stream(degraded, live=False))
    assert measure_mean_psnr(restored[24:], [SCENE] * 24) > measure_mean_psnr(degraded[24:], [SCENE] * 24) + 4


def measure_camera_path(frames, scene):
    """Return the ``(x, y)`` position in ``scene`` of each frame's interior, which excludes a 24-pixel border."""
    score_maps = (cv2.matchTemplate(scene, frame[24:-24, 24:-24], cv2.TM_CCOEFF_NORMED) for frame in frames)
    return np.array([cv2.minMaxLoc(scores)[3] for scores in score_maps])


class HandheldClip(NamedTuple):
    """Turbulent ``frames`` from a camera that pans and shakes along ``camera_path`` within a larger ``scene``."""

    scene: np.ndarray
    camera_path: np.ndarray
    frames: list


@pytest.fixture(scope="module")
def handheld_clip():
    scene, time = load_photo_crop(160, 200), np.arange(24)
    origins = np.stack([20 + time // 2, 20 + 0 * time], 1) + np.random.default_rng(0).integers(-4, 5, (24, 2))
    return HandheldClip(scene, origins + 24, add_turbulence([scene[y : y + 112, x : x + 128] for x, y in origins], 1.0))


def test_stabilization_modes_preserve_smooth_or_remove_camera_motion(handheld_clip):
    scene, true_path, frames = handheld_clip
    off_path, smooth_path, lock_path = (
        measure_camera_path(Restorer.load("video", stabilise=mode).stream(frames, live=False), scene)
        for mode in ("off", "smooth", "lock")
    )
    assert np.abs(off_path - true_path).mean() < 1
    assert np.abs(np.diff(smooth_path, 2, 0)).mean() < 1
    assert smooth_path[-1, 0] - smooth_path[0, 0] > 6
    assert np.ptp(lock_path, axis=0).max() <= 1


def test_crop_and_full_frame_have_same_stabilized_path(handheld_clip):
    scene, _, frames = handheld_clip
    full_frame_path, crop_path = (
        measure_camera_path(Restorer.load("video").stream([frame[region] for frame in frames], live=False), scene)
        for region in (np.s_[:], np.s_[16:, 24:])
    )
    assert np.abs(crop_path - (24, 16) - full_frame_path).max() <= 1


XFAIL_BORDER_ERROR = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="the outer 3 pixels, which few input frames cover, have more than twice the interior's mean error",
)


@pytest.mark.parametrize("max_error_ratio", [2.5, pytest.param(2, marks=XFAIL_BORDER_ERROR)])
def test_stabilized_borders_are_filled_from_other_frames(handheld_clip, max_error_ratio):
    scene, _, frames = handheld_clip
    restored = list(Restorer.load("video").stream(frames, live=False))
    ground_truth = [scene[y - 24 :, x - 24 :][:112, :128] for x, y in measure_camera_path(restored, scene)]
    border_mask = np.pad(np.zeros((106, 122), bool), 3, constant_values=True)
    errors = np.abs(np.stack(restored).astype(float) - ground_truth).mean((0, 3))
    assert errors[border_mask].mean() < max_error_ratio * errors[~border_mask].mean()


def test_low_restoration_amount_causes_no_double_edges(handheld_clip):
    def measure_sharpness(frames):
        return np.mean([cv2.Laplacian(cv2.GaussianBlur(to_float(frame), (0, 0), 1), -1).std() for frame in frames])

    degraded = handheld_clip.frames[:12]
    assert measure_sharpness(Restorer.load("video", amount=0.12).stream(degraded)) > 0.9 * measure_sharpness(degraded)
    np.testing.assert_array_equal(list(Restorer.load("video", amount=0).stream(degraded)), degraded)


def test_restore_command_prints_report_line(tmp_path, turbulent_clip, capsys):
    run_cli("restore", write_frames(tmp_path / "clip", turbulent_clip[:12]), "-o", tmp_path / "out")
    assert "1 shot, scale 1.0, no overlays; wobble" in capsys.readouterr().err
    high_jitter_report = RestorationReport(turbulent_frame_count=9, scales={1.0}, jitter_samples=[(4.0, 3.0)])
    assert "could not steady" in str(high_jitter_report)


def test_tensor_count_does_not_grow_with_clip_length(turbulent_clip):
    def count_live_tensors():
        return sum(type(instance) is torch.Tensor for instance in gc.get_objects())

    results = generate_conditioned_frames(to_float(frame[:48, :48]) for frame in islice(cycle(turbulent_clip), 170))
    early_count, late_count = (count_live_tensors() for index, _ in enumerate(results) if index in (60, 156))
    assert late_count <= early_count


def run_smoother(clips):
    """Fuse ``clips`` ``(frame_count, B, 3, H, W)`` on their device, and return ``(frame_count, B, 9, H, W)``."""
    validity_mask = torch.ones_like(clips[0, :, :1, ::2, ::2])
    identity_exposure = Exposure(validity_mask[..., :1, :1], 0 * clips[0, ..., :1, :1])
    smoother = FixedLagSmoother(list(clips[:3]), validity_mask, identity_exposure, "smooth", 24)
    for frame in clips:
        smoother.push_frame(frame, validity_mask)
    return torch.stack([smoother.pop_renderer()().conditioned.to_channels() for _ in clips])


@pytest.fixture(scope="module")
def clip_batch(turbulent_clip, handheld_clip):
    clips = turbulent_clip[:10], [frame[:96, :112] for frame in handheld_clip.frames[:10]]
    return torch.cat([torch.stack([pixels_to_planes(torch.from_numpy(frame)) for frame in clip]) for clip in clips], 1)


def test_smoother_makes_no_device_to_host_copy(clip_batch):
    assert run_smoother(clip_batch.to("meta")).shape == (10, 2, 9, 96, 112)


def test_smoother_makes_no_host_to_device_copy_after_first_run(clip_batch):
    """A CUDA graph cannot capture such a copy."""
    host_operators = []

    class HostOperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if any(isinstance(value, torch.Tensor) and value.is_cpu and value.ndim for value in (*args, result)):
                host_operators.append(operator)
            return result

    clips = clip_batch[:3].to("meta")
    run_smoother(clips)
    with HostOperatorRecorder():
        run_smoother(clips)
        assert not host_operators
        clip_batch.to("meta")  # a positive control
    assert host_operators


def test_clips_in_batch_are_independent(clip_batch):
    expected = torch.cat([run_smoother(clip) for clip in clip_batch.split(1, 1)], 1)
    assert (run_smoother(clip_batch) - expected)[:, :, FUSED_CHANNELS].abs().mean() < 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_pytorch_backend_matches_opencv_backend(clip_batch, device, monkeypatch):
    expected = run_smoother(clip_batch)
    monkeypatch.setattr(opencv, "supports_tensor", lambda tensor: False)
    assert (run_smoother(clip_batch.to(device)).cpu() - expected)[:, :, FUSED_CHANNELS].abs().mean() < 1e-3
