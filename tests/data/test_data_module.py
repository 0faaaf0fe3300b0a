"""Crop sampling, scene splits, batch sampling, validation of the data settings, and dataset packing."""

import numpy as np
import pytest
import torch
from fixtures import TINY_RUN_OVERRIDES, VGG_PATH, compose_config, load_photo_crop, run_cli, write_clip, write_frames

from realatm.data.crops import CropSampler, RankBatchSampler, ZippedDataset, sample_random_crop
from realatm.data.module import DataSettings, TurbulenceDataModule
from realatm.data.scenes import SceneCollection
from realatm.errors import InputError
from realatm.media.sources import Source, find_sources
from realatm.train import run_training


def test_random_crops_cover_all_eight_orientations():
    frame, rng = np.arange(4).reshape(2, 2, 1), np.random.default_rng(0)
    assert len({sample_random_crop([frame], 2, rng)[0].tobytes() for _ in range(100)}) == 8


def test_mixed_formats_are_sampled_and_corrupt_files_are_logged_once(tmp_path, caplog):
    write_frames(tmp_path, [load_photo_crop(9, 7)], "small.png")
    write_frames(tmp_path, [load_photo_crop(name="camera").astype(np.uint16) * 257], "16-bit gray.tif")
    write_clip(tmp_path / "clip.mp4")
    (tmp_path / "corrupt.jpg").write_bytes(b"not an image")
    (tmp_path / "truncated.mp4").write_bytes((tmp_path / "clip.mp4").read_bytes()[:900])
    dataset = ZippedDataset([CropSampler("x", SceneCollection(find_sources(tmp_path)), 32)], 0)
    crops = torch.stack([dataset[index]["x"] for index in range(40)])
    assert crops.shape == (40, 3, 32, 32) and 0 <= crops.min() < crops.max() <= 1
    assert torch.equal(dataset[7]["x"], crops[7])
    assert [sum(name in line for line in caplog.messages) for name in ("corrupt.jpg", "truncated.mp4")] == [1, 1]


def test_video_is_decoded_once_and_its_cache_entry_is_within_size_limit(tmp_path, monkeypatch):
    frames = [load_photo_crop(64, 64, left=100 + offset) for offset in range(200)]
    sources = find_sources(write_clip(tmp_path / "long.mp4", frames))
    assert 32 <= SceneCollection(sources, video_megabytes=1).get_frame_count(0) <= 2**20 // (64 * 64 * 3)
    monkeypatch.setattr(Source, "read_frames", None)
    assert len(SceneCollection(sources, video_megabytes=1).sample_frames(np.random.default_rng(0), 5)) == 5


def test_images_above_memory_limit_are_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("realatm.data.scenes.MAX_IMAGE_CACHE_BYTES", 0)
    scenes = SceneCollection(find_sources(write_frames(tmp_path, [load_photo_crop()])))
    assert scenes.read_frame(0, 0) is not scenes.read_frame(0, 0)
    np.testing.assert_array_equal(scenes.read_frame(0, 0), load_photo_crop())


def test_reds_layout_is_split_by_scene_deterministically(tmp_path):
    for scene_index in range(5):
        frames = [load_photo_crop(left=40 * scene_index + offset) for offset in range(3)]
        write_frames(tmp_path / "train_sharp" / f"{scene_index:03}", frames, "{:08}.png")

    def split_scene_names():
        splits = SceneCollection.split_train_validation(tmp_path, 0.2, 0, 1)
        return [{source.path.name for source in split.sources} for split in splits]

    training, validation = split_scene_names()
    assert len(training) == 4 and training | validation == {"000", "001", "002", "003", "004"}
    assert split_scene_names()[1] == validation


def test_batch_sampler_partitions_batches_across_ranks_and_resumes_mid_epoch():
    batches = [[list(batch) for batch in RankBatchSampler(lambda: 4, 3, 4, rank, 2)] for rank in (0, 1)]
    assert batches == [[[16, 18], [20, 22]], [[17, 19], [21, 23]]]


def test_incomplete_data_settings_are_rejected_and_empty_settings_use_sample_dataset(tmp_path, caplog):
    image_directory = str(write_frames(tmp_path / "images", [load_photo_crop()]))
    (tmp_path / "empty").mkdir()
    for paths, expected_message in (
        ({"clean": image_directory}, "add data.real"),
        ({"real": image_directory}, "add data.clean"),
        ({"clean": image_directory, "real": str(tmp_path / "absent")}, "absent does not exist"),
        ({"clean": str(tmp_path / "empty"), "real": image_directory}, "empty contains no"),
    ):
        with pytest.raises(InputError, match=expected_message):
            TurbulenceDataModule(DataSettings(**paths), True, 1, 0)
    assert set(TurbulenceDataModule(DataSettings(image_directory), False, 1, 0).training[0]) == {"x"}
    assert set(TurbulenceDataModule(DataSettings(), True, 1, 0).training[0]) == {"x", "real"}
    assert "uses the sample dataset" in caplog.text


def test_packed_dataset_is_within_size_limit_and_usable_for_training(tmp_path, monkeypatch):
    monkeypatch.setattr("realatm.training.perceptual.get_vgg_weights_path", lambda _: VGG_PATH)
    clean = write_frames(tmp_path / "clean", [load_photo_crop(300, 300, left=offset) for offset in range(20)])
    real, pack_directory = write_clip(tmp_path / "real.mp4"), tmp_path / "pack"
    run_cli("pack", "--clean", clean, "--real", real, "-o", pack_directory, "--megabytes", 2)
    assert 1.3e6 < sum(path.stat().st_size for path in pack_directory.rglob("*.*")) <= 2e6
    overrides = [f"data.{domain}={pack_directory / domain}" for domain in ("clean", "real")]
    config = compose_config(*TINY_RUN_OVERRIDES, *overrides, f"perceptual.weights={pack_directory}")
    run_training(config, tmp_path / "run")
    assert (tmp_path / "run" / "model.safetensors").exists()
