"""Video restoration is invariant to exposure, letterboxing, duplicate frames, upscaling and overlays."""

import cv2
import numpy as np
import pytest
import torch
from fixtures import add_turbulence, load_photo_crop, measure_psnr
from hypothesis import given, settings
from hypothesis import strategies as st

from realatm import InputError, Restorer
from realatm.fusion.analysis.letterbox import detect_active_area
from realatm.fusion.analysis.shot_detection import FrameType, analyze_frames, wait_for_frame_types
from realatm.media.frame import from_float, to_float
from realatm.restoration.report import RestorationReport

INPUT_FRAMES = np.stack(add_turbulence([load_photo_crop(112, 128)] * 14))
limit_examples = settings(max_examples=3)


def restore_frames(frames, report=None, **options):
    return np.stack(list(Restorer.load("video", **options).stream(frames, live=False, report=report)))


@pytest.fixture(scope="module")
def baseline():
    return restore_frames(INPUT_FRAMES).astype(float)


def measure_similarity(result, baseline, region=np.s_[:]):
    """Return 1 minus the MSE of ``result`` from ``baseline`` in ``region``, relative to that of ``INPUT_FRAMES``."""
    return 1 - np.square(result - baseline)[region].mean() / np.square(INPUT_FRAMES - baseline)[region].mean()


def detect_frame_types(frames):
    return [frame.frame_type for frame in wait_for_frame_types(analyze_frames(map(torch.from_numpy, frames)))]


@limit_examples
@given(gain=st.integers(2, 200), offset=st.integers(0, 9000))
def test_restoration_is_equivariant_to_gain_and_offset(baseline, gain, offset):
    result = restore_frames(offset + gain * INPUT_FRAMES.astype(np.uint16))
    assert measure_similarity(((result - float(offset)) / gain).clip(0, 255), baseline) > 0.98


@limit_examples
@given(final_gain=st.floats(0.5, 0.8), flicker_gain=st.floats(0.8, 1))
def test_restoration_is_equivariant_to_fade_and_flicker(baseline, final_gain, flicker_gain):
    frame_count = len(INPUT_FRAMES)
    gain = (np.linspace(1, final_gain, frame_count) * flicker_gain ** (np.arange(frame_count) % 2))[:, None, None, None]
    result = restore_frames((INPUT_FRAMES * gain).round().astype(np.uint8))
    assert measure_similarity(result / gain, baseline) > 0.9


@limit_examples
@given(bar_height=st.integers(0, 30), bar_width=st.integers(3, 30))
def test_letterbox_bars_do_not_change_restored_active_area(baseline, bar_height, bar_width):
    padding = (0, 0), (bar_height, bar_height), (bar_width, bar_width), (0, 0)
    np.testing.assert_array_equal(restore_frames(np.pad(INPUT_FRAMES, padding)), np.pad(baseline, padding))


def test_black_background_is_not_detected_as_letterbox():
    disk = (np.hypot(*(np.mgrid[:96, :96] - 48)) < 25).astype(np.uint8)[..., None] * 200
    assert detect_active_area([torch.from_numpy(disk)] * 3) == (slice(0, 96), slice(0, 96))


@limit_examples
@given(repeat_count=st.integers(2, 5))
def test_duplicate_input_frames_produce_duplicate_output_frames(baseline, repeat_count):
    result = restore_frames(np.repeat(INPUT_FRAMES, repeat_count, 0))
    np.testing.assert_array_equal(result, np.repeat(baseline, repeat_count, 0))


def test_live_stream_with_duplicate_frames_is_fused(baseline):
    result = list(Restorer.load("video").stream(np.repeat(INPUT_FRAMES, 5, 0)))
    assert measure_similarity(np.stack(result[::5]), baseline, np.s_[9:]) > 0.7


def test_reencoded_duplicates_are_classified_as_duplicates():
    codec_noise = np.random.default_rng(0).integers(-1, 2, INPUT_FRAMES.shape)
    duplicates = (INPUT_FRAMES + codec_noise).clip(0, 255).astype(np.uint8)
    frames = np.stack([INPUT_FRAMES, duplicates], 1).reshape(-1, *INPUT_FRAMES.shape[1:])
    assert detect_frame_types(frames)[2:] == [FrameType.DISTINCT, FrameType.DUPLICATE] * (len(INPUT_FRAMES) - 1)


@pytest.mark.parametrize("intensity", [0, 255])
def test_outlier_frame_is_output_unchanged_and_excluded_from_fusion(intensity):
    frames = INPUT_FRAMES.copy()
    frames[6] = intensity
    result = restore_frames(frames)
    np.testing.assert_array_equal(np.delete(result, 6, 0), restore_frames(np.delete(INPUT_FRAMES, 6, 0)))
    assert (result[6] == intensity).all()


@pytest.mark.parametrize("factor", [3, 4])
def test_working_scale_compensates_for_upscaled_input(baseline, factor):
    report = RestorationReport()
    upscaled = [cv2.resize(frame, None, fx=factor, fy=factor, interpolation=cv2.INTER_CUBIC) for frame in INPUT_FRAMES]
    result = [cv2.resize(frame, (128, 112), interpolation=cv2.INTER_AREA) for frame in restore_frames(upscaled, report)]
    assert measure_similarity(np.stack(result), baseline) > 0.8
    assert factor / 2 < min(report.scales) <= factor * 1.2


def test_scale_argument_overrides_estimated_working_scale():
    report = RestorationReport()
    restore_frames(INPUT_FRAMES[:4], report, scale=2)
    assert report.scales == {2}


def test_scale_below_one_is_rejected():
    with pytest.raises(InputError, match="scale"):
        Restorer.load("video", scale=0.5)


@pytest.mark.parametrize("frames_per_second", [1, 5])
def test_timestamp_overlay_is_preserved_and_does_not_affect_other_pixels(baseline, frames_per_second):
    frames, report = INPUT_FRAMES.copy(), RestorationReport()
    for index, frame in enumerate(frames):
        for intensity, thickness in ((0, 3), (255, 1)):
            cv2.putText(frame, f"11:42:{index // frames_per_second:02}", (6, 18), 0, 0.55, (intensity,) * 3, thickness)
    result = restore_frames(frames, report)
    is_overlay = np.abs(frames.astype(int) - INPUT_FRAMES) > 30
    assert np.abs(result.astype(int) - frames)[is_overlay].mean() < 2
    assert measure_similarity(result, baseline, np.s_[:, 36:]) > 0.9 and report.has_overlays


def test_moving_illumination_gradient_causes_no_banding_in_uniform_region():
    scene = np.pad(to_float(load_photo_crop(48, 128)), ((64, 0), (0, 0), (0, 0)), constant_values=0.7)
    gains = [1 - 0.25 * np.exp(-(((np.arange(128) - 60 - 3 * index) / 40) ** 2))[:, None] for index in range(16)]
    turbulent_frames = add_turbulence([from_float(scene)] * 16)
    frames = [from_float(to_float(frame) * gain) for frame, gain in zip(turbulent_frames, gains, strict=True)]
    assert measure_psnr(restore_frames(frames)[12, :40], frames[12][:40]) > 44


@pytest.mark.parametrize("photo_name", ["coffee", "chelsea", "rocket"])
def test_cut_is_detected_in_letterboxed_clip(photo_name):
    scenes = [load_photo_crop(64, 128) // 4 + 150] * 5 + [load_photo_crop(64, 128, photo_name) // 4 + 150] * 5
    frame_types = detect_frame_types([np.pad(frame, ((24, 24), (0, 0), (0, 0))) for frame in add_turbulence(scenes)])
    assert [index for index, frame_type in enumerate(frame_types) if frame_type is FrameType.SHOT_START] == [0, 5]


def test_shot_detection_distinguishes_cut_from_strong_tilt_on_periodic_pattern():
    angle = np.arctan2(*(np.mgrid[:96, :96] - 47.5))
    siemens_star = from_float(np.dstack([0.5 + 0.4 * np.sign(np.sin(18 * angle))] * 3))
    second_shot = add_turbulence([load_photo_crop(96, 96, "coffee")] * 5)
    assert detect_frame_types([*add_turbulence([siemens_star] * 12, 2.5), *second_shot]) == [
        FrameType.SHOT_START,
        *[FrameType.DISTINCT] * 11,
        FrameType.SHOT_START,
        *[FrameType.DISTINCT] * 4,
    ]


def test_insufficient_memory_is_reported_before_first_output_frame(monkeypatch):
    monkeypatch.setattr("realatm.devices.get_available_memory", lambda device: 1e6)
    with pytest.raises(InputError, match=r"needs .* GB.*--crop"):
        next(Restorer.load("video").stream(INPUT_FRAMES))


@pytest.mark.parametrize("noise_std", [10, 30])
def test_low_snr_clip_is_detected_as_single_shot(noise_std):
    disk = 40 + 25 * (np.hypot(*(np.mgrid[:160, :160] - 80)) < 30)
    frames = np.random.default_rng(0).normal(disk, noise_std, (10, 160, 160)).clip(0, 255).astype(np.uint8)
    assert detect_frame_types(frames[..., None]) == [FrameType.SHOT_START, *[FrameType.DISTINCT] * 9]
