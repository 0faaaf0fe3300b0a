"""``realatm adapt``: camera matching, model selection and the command's outputs."""

import math

import pytest
import torch
from fixtures import (
    add_turbulence,
    compose_config,
    convert_to_batch,
    load_photo_crop,
    read_all_frames,
    run_cli,
    write_frames,
)
from safetensors.torch import load_file

from realatm.adaptation import model_selection
from realatm.adaptation.camera_matching import match_camera
from realatm.adaptation.model_selection import get_rejection_reason
from realatm.optics.camera import Camera
from realatm.restoration.modelfile import locate_model
from realatm.training.parts import instantiate_config
from realatm.training.recipe import Recipe

BASELINE_SCORES = {
    "val/psnr": 25.0,
    "real/psnr": math.nan,  # no distillation targets
    "real/colour_drift": 0.2,
    "real/added_noise": 0.1,
    "real/edge_gain": 1.3,
}


@pytest.mark.parametrize(
    ("changed_scores", "expected_reason"),
    [
        ({}, None),
        ({"real/colour_drift": 4.0}, "it shifted the colors"),
        ({"real/added_noise": 0.5}, "it added noise"),
        ({"real/added_noise": math.nan}, "it added noise"),
        ({"real/edge_gain": 0.5}, "it blurred the edges"),
        ({"val/psnr": 24.0}, "its PSNR on simulated pairs was too low"),
    ],
)
def test_rejection_reason_identifies_regressed_metric(changed_scores, expected_reason):
    assert get_rejection_reason(BASELINE_SCORES | changed_scores, BASELINE_SCORES) == expected_reason


def test_target_psnr_replaces_no_reference_checks_when_available():
    baseline = BASELINE_SCORES | {"real/psnr": 30.0}
    assert get_rejection_reason(baseline | {"real/colour_drift": 4.0, "real/psnr": 31.0}, baseline) is None
    assert "fused clips" in get_rejection_reason(baseline | {"real/psnr": 29.0}, baseline)
    assert "simulated" in get_rejection_reason(baseline | {"real/psnr": 31.0}, baseline, temporal=True)


@pytest.mark.parametrize(("model_name", "preset"), [("realatm", "shipped"), ("video", "shipped_video")])
def test_shipped_model_recipe_matches_its_preset(model_name, preset):
    config = compose_config(f"preset={preset}")
    groups = (instantiate_config(config[group]) for group in ("loss", "turbulence", "camera", "schedule"))
    assert Recipe.from_model_file(model_name) == Recipe(*groups, config.clips.restraint if "clips" in config else 0)


def test_camera_matching_distinguishes_noise_levels():
    images = [add_turbulence([load_photo_crop(48, 48, left=40 * index)], seed=index)[0] for index in range(6)]
    crops = torch.cat([convert_to_batch(image) for image in images])
    low_noise, high_noise = (
        match_camera(Camera(noise=(sigma, sigma)).apply_sensor_model(crops[3:], 0), crops[:3]) for sigma in (0.5, 8)
    )
    assert low_noise.noise[1] < high_noise.noise[0]


def test_camera_matching_distinguishes_lens_blur_from_smooth_scene():
    def load_crop_grid(name):
        crops = [load_photo_crop(64, 64, name, 40 * row, 80 * column) for row in range(3) for column in range(4)]
        return torch.cat([convert_to_batch(crop) for crop in crops])

    textured, smooth = load_crop_grid("camera"), load_crop_grid("coffee")
    sharp, defocused = (
        match_camera(Camera(blur=(sigma, sigma)).apply_sensor_model(smooth, 0), textured) for sigma in (0.0, 2.0)
    )
    assert sharp.blur[1] < 1 < defocused.blur[1]


@pytest.mark.parametrize(
    ("model_name", "frame_count", "min_gain", "expected_summary"),
    [
        ("synatm", 4, 1.0, "No gain was found"),
        ("synatm", 4, -1.0, "of your input: edge gain"),
        ("video", 16, -1.0, "against their clip's fusion"),
    ],
)
def test_adapt_retains_initial_weights_unless_ssim_improves(
    tmp_path, monkeypatch, capsys, model_name, frame_count, min_gain, expected_summary
):
    def stop_training(_callback, trainer, _module):
        trainer.should_stop = True

    monkeypatch.setattr("realatm.adaptation.tuning.match_camera", lambda *_: Camera(noise=(9, 9)))
    monkeypatch.setattr("realatm.adaptation.tuning.ITERATIONS_PER_EPOCH", 3)
    monkeypatch.setattr(model_selection.TimedCosineSchedule, "elapsed_fraction", 0.5)
    monkeypatch.setattr(model_selection.BestModelSelector, "on_train_epoch_end", stop_training)
    monkeypatch.setattr(model_selection, "MIN_SSIM_GAIN", min_gain)
    monkeypatch.setattr(model_selection, "get_rejection_reason", lambda *_: None)
    input_directory = write_frames(tmp_path / "clip", add_turbulence([load_photo_crop(96, 96)] * frame_count))
    output_path = tmp_path / "adapted.safetensors"
    run_cli("adapt", input_directory, "--model", model_name, "--minutes", 0.1, "-o", output_path)
    assert expected_summary in capsys.readouterr().out
    initial, adapted = (load_file(path) for path in (locate_model(model_name), output_path))
    assert all(torch.equal(initial[key], adapted[key]) for key in initial if "generator" in key) == (min_gain > 0)
    assert Recipe.from_model_file(output_path) == Recipe.from_model_file(model_name)
    assert read_all_frames(tmp_path / "adapted_compare.png")[0].pixels.shape == (96, 3 * 96, 3)
