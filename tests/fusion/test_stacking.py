"""Stacking of a static scene, and split-half verification of the stack."""

import cv2
import numpy as np
import pytest
from fixtures import (
    add_turbulence,
    add_water_distortion,
    get_cli_error,
    load_photo_crop,
    measure_psnr,
    read_all_frames,
    run_cli,
    write_frames,
)

from realatm import Restorer
from realatm.evaluation.scoring import compute_split_half_agreements
from realatm.media.frame import to_float
from realatm.restoration.verification import compute_split_half_consistency

GROUND_TRUTH = load_photo_crop(96, 112)
PLANET_IMAGE = (np.hypot(*(np.mgrid[:48, :48] - 23.5)) < 22)[..., None] * load_photo_crop(48, 48, left=200)


@pytest.fixture(scope="module")
def turbulent_frames():
    return add_turbulence([GROUND_TRUTH] * 24)


def stack_frames(frames, **options):
    return Restorer.load("video").still(frames, sharpen=False, **options)


def measure_best_match_psnr(image, template):
    """Return the PSNR of ``template`` at its best-matching position in ``image``, in dB."""
    squared_errors = cv2.matchTemplate(to_float(image), to_float(template), cv2.TM_SQDIFF)
    return -10 * np.log10(squared_errors.min() / template.size)


def simulate_drifting_planet(start_x, pixels_per_frame, frame_count=24):
    """Return turbulent frames of ``PLANET_IMAGE`` moving right over a black background from column ``start_x``."""
    scene = np.pad(PLANET_IMAGE, ((24, 24), (200, 200), (0, 0)))
    frames = [scene[:, 200 - start_x - pixels_per_frame * index :][:, :128] for index in range(frame_count)]
    return add_turbulence(frames, 1.0)


@pytest.mark.parametrize("start_x", [10, -30], ids=["starts-inside-frame", "starts-outside-frame"])
def test_stack_of_drifting_planet_has_higher_psnr_than_input_frames(start_x):
    frames = simulate_drifting_planet(start_x, 2, 32)
    input_psnr = np.mean([measure_best_match_psnr(frame, PLANET_IMAGE) for frame in frames[20::3]])
    assert measure_best_match_psnr(stack_frames(frames), PLANET_IMAGE) > input_psnr + 0.5


def test_hot_pixels_are_removed_from_stack():
    frames = np.stack(simulate_drifting_planet(20, 1))
    defective_frames = frames.copy()
    defective_frames[(slice(None), *np.random.default_rng(0).integers(4, 92, (2, 25)))] = 255
    expected, actual = to_float(stack_frames(frames)), to_float(stack_frames(defective_frames))
    is_background = cv2.dilate(expected, np.ones((7, 7))) < 0.01
    assert actual[is_background].max() < 0.02 and measure_psnr(actual, expected) > 35


def test_transient_occluder_is_rejected_from_stack(turbulent_frames):
    occluded_frames = np.stack(turbulent_frames)
    for index in range(6):
        occluded_frames[8 + index, 30:70, 20 + 4 * index : 50 + 4 * index] = 0, 0, 255
    assert measure_psnr(stack_frames(occluded_frames), stack_frames(turbulent_frames)) > 35


def test_stack_is_robust_to_flicker_and_black_frame(turbulent_frames):
    frames = [frame if index % 2 else frame // 5 * 4 for index, frame in enumerate(turbulent_frames)]
    frames[12] = frames[12] * 0
    actual, expected = to_float(stack_frames(frames)), to_float(stack_frames(turbulent_frames))
    assert measure_psnr(actual * expected.mean() / actual.mean(), expected) > 35


def test_stack_corrects_water_distortion():
    frames = add_water_distortion(GROUND_TRUTH, 48)
    assert measure_psnr(stack_frames(frames), GROUND_TRUTH) > measure_psnr(np.mean(frames, 0) / 255, GROUND_TRUTH) + 4


@pytest.mark.parametrize("keep_fraction", [1, 0.5])
def test_water_distortion_is_distinguished_from_turbulence(turbulent_frames, keep_fraction):
    def has_water_distortion(frames):
        with Restorer.load("video").open_stacker(frames, keep_fraction) as stacker:
            return stacker.stack_frames().has_water_distortion

    assert has_water_distortion(add_water_distortion(GROUND_TRUTH, 24))
    assert not has_water_distortion(turbulent_frames)


def test_sharpness_weighting_and_frame_selection_each_increase_psnr():
    frames = add_turbulence([GROUND_TRUTH] * 24, 0.4)
    frames = [frame if index % 4 == 0 else cv2.GaussianBlur(frame, (0, 0), 2) for index, frame in enumerate(frames)]
    unweighted_psnr = measure_psnr(np.mean(frames, 0) / 255, GROUND_TRUTH)
    weighted_psnr = measure_psnr(stack_frames(frames), GROUND_TRUTH)
    selection_psnr = measure_psnr(stack_frames(frames, keep=0.25), GROUND_TRUTH)
    assert unweighted_psnr + 2 < weighted_psnr < selection_psnr - 0.3


def test_stack_corrects_chromatic_dispersion(turbulent_frames):
    dispersed_frames = [
        np.dstack([np.roll(frame[..., 0], 2, 0), frame[..., 1], np.roll(frame[..., 2], -2, 0)])
        for frame in turbulent_frames
    ]
    interior = np.s_[8:-8, 8:-8]
    assert measure_psnr(dispersed_frames[0], turbulent_frames[0]) < 30
    assert measure_psnr(stack_frames(dispersed_frames)[interior], stack_frames(turbulent_frames)[interior]) > 35


def test_iterator_and_list_inputs_produce_identical_stacks(turbulent_frames):
    np.testing.assert_array_equal(stack_frames(iter(turbulent_frames[:6])), stack_frames(turbulent_frames[:6]))


def test_still_option_writes_sharpened_image_and_stack_option_writes_uint16_image(tmp_path, turbulent_frames, capsys):
    input_directory = write_frames(tmp_path / "clip", turbulent_frames)
    run_cli("restore", input_directory, "--still", "-o", tmp_path / "still.png")
    run_cli("restore", input_directory, "--stack", "--keep", "50%", "-o", tmp_path / "stack.tif")
    assert "stacked 12 of 24 frames" in capsys.readouterr().err
    (still,), (stack,) = read_all_frames(tmp_path / "still.png"), read_all_frames(tmp_path / "stack.tif")
    assert stack.pixels.dtype == np.uint16 and (stack.pixels % 257).any()
    input_psnr = np.mean([measure_psnr(frame, GROUND_TRUTH) for frame in turbulent_frames])
    assert measure_psnr(still.pixels, GROUND_TRUTH) > measure_psnr(stack.pixels, GROUND_TRUTH) > input_psnr


def test_keep_option_requires_still_option(tmp_path, turbulent_frames):
    assert "--still" in get_cli_error("restore", write_frames(tmp_path / "clip", turbulent_frames), "--keep", "50%")


def test_still_option_rejects_clip_with_scene_cut(tmp_path, turbulent_frames):
    input_directory = write_frames(tmp_path / "clip", turbulent_frames)
    write_frames(input_directory, add_turbulence([load_photo_crop(96, 112, "coffee")] * 4), "frame9{}.png")
    assert "scene changes at frame 24" in get_cli_error("restore", input_directory, "--still")


def test_split_half_verification_flags_region_that_differs_between_halves(tmp_path, capsys):
    clean_frames = np.stack([GROUND_TRUTH] * 24)
    for half, seed in ((clean_frames[:12], 0), (clean_frames[12:], 1)):  # an independent fine texture per half
        texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 120, (32, 32)), (0, 0), 1)[..., None]
        half[:, 32:64, 40:72] = (128 + texture).clip(0, 255)
    frames = add_turbulence(list(clean_frames), 1.0)
    run_cli("restore", write_frames(tmp_path / "clip", frames), "--still", "--verify", "-o", tmp_path / "still.png")
    assert "its halves agree on" in capsys.readouterr().err
    assert read_all_frames(tmp_path / "still_check.png")[0].pixels.shape[0] > 2 * len(GROUND_TRUTH)

    restorer = Restorer.load("video")
    with restorer.open_stacker(frames) as stacker:
        consistency = compute_split_half_consistency(stacker.stack_halves(), restorer.postprocessor, sharpen=True)
    disagreement = consistency.disagreement[0, 0]
    assert disagreement[40:56, 48:64].mean() > 0.5
    assert disagreement[:, :24].mean() < 0.2


def test_invalid_verify_arguments_are_rejected_before_output_is_written(tmp_path, turbulent_frames):
    input_directory = write_frames(tmp_path / "clip", turbulent_frames[:4])
    assert "--still" in get_cli_error("restore", input_directory, "--verify")
    arguments = "restore", input_directory, "--still", "--verify", "-o"
    assert "at least 8" in get_cli_error(*arguments, tmp_path / "a.png")
    assert "one image file" in get_cli_error(*arguments, tmp_path / "output_directory")
    (tmp_path / "b_check.png").write_text("existing content")
    assert "--overwrite" in get_cli_error(*arguments, tmp_path / "b.png")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b_check.png", "clip"]


def test_split_half_agreement_is_computed_only_for_static_scenes(turbulent_frames):
    restorers = {"video": Restorer.load("video"), "realatm": Restorer.load("realatm")}
    agreements = compute_split_half_agreements(turbulent_frames, restorers)
    assert agreements.keys() == {"raw input", "video"} and 0.8 < min(agreements.values()) < 1
    panning_frames = add_turbulence([load_photo_crop(96, 112, left=100 + 3 * index) for index in range(16)])
    assert not compute_split_half_agreements(panning_frames, restorers)
