"""Training on a paired dataset: frame correspondence, splits, ground truth alignment and validation errors."""

import json

import cv2
import numpy as np
import pytest
import torch
from fixtures import (
    add_turbulence,
    compose_config,
    get_cli_error,
    load_photo_crop,
    measure_psnr,
    write_clip,
    write_frames,
)

from realatm import InputError, Restorer
from realatm.data.module import DataSettings, TurbulenceDataModule
from realatm.evaluation.runs import Run
from realatm.media.frame import from_float, to_float
from realatm.train import run_training

STAGES = ("train", "val", "test")


def create_data_module(root, student=False, **settings):
    return TurbulenceDataModule(DataSettings(pairs=str(root), crop=32, **settings), student, 1, 0)


def get_case_names(module, stage):
    return {case.name for case in module.scenes[stage]["x"].cases}


def write_inverted_pair(root, name, left, frame_count=2):
    """Write a scene whose degraded frames are the negatives of its ground truth, so that a mismatch is detectable."""
    clip = [load_photo_crop(left=left + offset) for offset in range(frame_count)]
    write_frames(root / "gt" / name, clip)
    write_frames(root / "turb" / name, [255 - frame for frame in clip])


@pytest.fixture(scope="module")
def paired_dataset(tmp_path_factory):
    """The root of four turbulent clips with one ground truth image each."""
    root = tmp_path_factory.mktemp("pairs")
    for index in range(4):
        ground_truth = load_photo_crop(left=100 + 40 * index)
        write_frames(root / "gt", [ground_truth], f"{index}.png")
        write_frames(root / "turb" / str(index), add_turbulence([ground_truth] * 4, 1.0, index))
    return root


def test_crops_correspond_to_ground_truth_frames_above_video_size_limit(tmp_path):
    write_inverted_pair(tmp_path, "frame_directory", 100, 6)
    clip = [load_photo_crop(left=100 + offset) for offset in range(80)]
    for start, name in enumerate(("a", "b")):
        write_frames(tmp_path / "gt" / name, clip[start:], "{:03}.png")
        write_clip(tmp_path / "turb" / f"{name}.mkv", [255 - frame for frame in clip[start:]], "ffv1", "bgr0")
    module = create_data_module(tmp_path, video_megabytes=1)
    for dataset in (module.training, module.validation, module.test):
        for sample in (dataset[index] for index in range(10)):
            assert set(sample) == {"x", "y"} and torch.allclose(sample["x"], 1 - sample["y"], atol=1e-5)


def test_each_scene_is_in_exactly_one_split(tmp_path):
    for scene_index in range(4):
        for strength in ("weak", "strong"):
            write_inverted_pair(tmp_path, f"{scene_index}_{strength}", 100 + 40 * scene_index)
    dissimilar_frames = [load_photo_crop(name=name) for name in ("coffee", "chelsea", "rocket")]
    for directory_name in ("gt", "turb"):  # these are detected as separate images, and not as a clip
        write_frames(tmp_path / directory_name / "4_fast", dissimilar_frames)
    for seed in range(5):
        module = create_data_module(tmp_path, True, split_seed=seed)
        splits = [{name.split("/")[1][0] for name in get_case_names(module, stage)} for stage in STAGES]
        assert sorted(scene for split in splits for scene in split) == list("01234") and all(splits)
        training_scenes = module.scenes["train"]
        assert set(training_scenes["real"].sources) == {case.source for case in training_scenes["x"].cases}


def test_predefined_test_directory_is_excluded_from_training(tmp_path):
    for index, directory_name in enumerate(["train_static"] * 3 + ["test_static"] * 2):
        write_inverted_pair(tmp_path / directory_name, str(index), 100 + 40 * index)
    assert get_case_names(create_data_module(tmp_path), "test") == {"test_static/turb/3", "test_static/turb/4"}
    module = create_data_module(tmp_path / "train_static", test=str(tmp_path / "test_static"))
    assert [len(get_case_names(module, stage)) for stage in STAGES] == [2, 1, 2]


@pytest.mark.parametrize("channel_count", [1, 3])
def test_unaligned_ground_truth_is_corrected_for_translation_gain_and_offset(tmp_path, channel_count):
    for index in range(2):
        left = 150 + 40 * index
        write_frames(tmp_path / str(index), [load_photo_crop(96, 96, top=83, left=left - 2) // 2 + 60], "gt.png")
        degraded = cv2.GaussianBlur(to_float(load_photo_crop(96, 96, left=left)), (0, 0), 0.5)
        write_frames(tmp_path / str(index) / "turb", [from_float(degraded, channel_count)] * 2)
    scenes = create_data_module(tmp_path).scenes["train"]["x"]
    (y,), (x,) = scenes.sample_crops(96, np.random.default_rng(0))
    assert measure_psnr(x[8:-8, 8:-8], y[8:-8, 8:-8]) > 32


def test_invalid_paired_datasets_raise_input_error(paired_dataset, tmp_path):
    with pytest.raises(InputError, match=r"data\.pairs=DIRECTORY"):
        TurbulenceDataModule(DataSettings(str(paired_dataset)), False, 1, 0)
    assert "data.pairs" in get_cli_error("pack", "--clean", paired_dataset, "-o", tmp_path / "pack")
    with pytest.raises(InputError, match="both set"):
        create_data_module(paired_dataset, clean=str(paired_dataset / "gt"))
    with pytest.raises(InputError, match="no input with ground truth"):
        create_data_module(paired_dataset / "gt")
    write_inverted_pair(tmp_path, "a", 100)
    with pytest.raises(InputError, match="too few scenes"):
        create_data_module(tmp_path)
    write_inverted_pair(tmp_path, "b", 160)
    write_frames(tmp_path / "turb" / "b", [255 - load_photo_crop(left=162)], "frame2.png")
    with pytest.raises(InputError, match="turb/b has 3 frames but its ground truth has 2"):
        create_data_module(tmp_path)
    write_frames(tmp_path / "turb" / "b", [255 - load_photo_crop(40, 40)] * 3)
    write_frames(tmp_path / "gt" / "b", [load_photo_crop()] * 3)
    with pytest.raises(InputError, match="40x40 but its ground truth is 96x64"):
        create_data_module(tmp_path)


def test_real_data_excludes_ground_truth_of_paired_dataset(paired_dataset):
    module = TurbulenceDataModule(DataSettings(str(paired_dataset / "gt"), str(paired_dataset)), True, 1, 0)
    assert {source.path.parent.name for source in module.scenes["train"]["real"].sources} == {"turb"}


@pytest.mark.parametrize("experiment", ["realatm", "video"])
def test_paired_training_runs_all_stages_without_simulator(
    tiny_overrides, paired_dataset, tmp_path, experiment, monkeypatch
):
    monkeypatch.setattr("realatm.optics.simulator.Simulator.stream", None)
    overrides = [f"experiment={experiment}", "data.clean=null", "data.real=null", f"data.pairs={paired_dataset}"]
    if experiment == "video":
        overrides += ["clips.count=3", "clips.longest=4"]
    run_training(compose_config(*tiny_overrides, *overrides, "schedule.epochs=1"), tmp_path)
    curves, scores = Run("", tmp_path).read_curves(), json.loads((tmp_path / "scores.json").read_text())
    assert curves["gradient/teacher/pixel"][3] > 0 and curves["gradient/student/reproduce"][3] > 0
    assert curves["teacher/degradation"][3] == 0 and scores["test/input_psnr"] != scores["val/input_psnr"]
    assert Restorer.load(tmp_path).temporal == (experiment == "video")
