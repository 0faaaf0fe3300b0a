"""The cache of decoded videos and training clips: its size limit, its invalidation, and the separation of stages."""

import os
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from fixtures import get_cli_error, load_photo_crop, write_clip, write_frames

import realatm
from realatm.data import clip_cache
from realatm.data.cache import TEMPORARY_CACHE_PREFIX
from realatm.data.distillation import DISTILLATION_CODE_PATHS
from realatm.data.module import DataSettings, TurbulenceDataModule
from realatm.data.scenes import SceneCollection
from realatm.data.synthesis.fused_clips import FusedClipFactory
from realatm.media.sources import find_sources
from realatm.optics.camera import Camera
from realatm.optics.simulator import Simulator
from realatm.runtime import get_cache_directory

CLIP_FACTORY = FusedClipFactory(Simulator(), Camera(), 4, 16, 3, plain=0.3, calm=0.1, drawn=1.0, zooms=[1])
PACKAGE_DIRECTORY = Path(realatm.__file__).parent


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("REALATM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def create_data_module(clean_directory):
    return TurbulenceDataModule(DataSettings(str(clean_directory), crop=32), False, 1, 0, CLIP_FACTORY)


def get_training_cache_key(clean_directory):
    return create_data_module(clean_directory).training.samplers[0].cache_key


def test_cache_stays_within_size_limit_and_regenerates_evicted_videos(tmp_path, cache_root, monkeypatch, caplog):
    monkeypatch.setenv("REALATM_CACHE_GIGABYTES", "0.0005")
    user_path = get_cache_directory() / "frames" / "user_file.npy"
    user_path.parent.mkdir()
    np.save(user_path, np.zeros(10))
    for index in range(4):
        write_clip(tmp_path / f"{index}.mp4", [load_photo_crop(left=50 * index)] * 10)
    sources = [source for index in range(4) for source in find_sources(tmp_path / f"{index}.mp4")]
    scenes = SceneCollection(sources)
    for index, source in enumerate(sources):
        np.testing.assert_array_equal(scenes.read_frame(index, 0), next(source.read_frames()).pixels)
        assert 3e5 < sum(path.stat().st_size for path in cache_root.rglob("*.npy")) <= 5e5
    assert user_path.exists()
    assert caplog.text.count("increase REALATM_CACHE_GIGABYTES") == 1


def test_cache_contains_no_decoded_video_after_failed_adaptation(tmp_path, cache_root, monkeypatch):
    def raise_input_error(*_):
        assert list(cache_root.rglob("*.npy"))
        raise realatm.InputError("injected failure")

    monkeypatch.setattr("realatm.adaptation.tuning.match_camera", raise_input_error)
    monkeypatch.setattr("realatm.adaptation.tuning.get_sample_directory", lambda: tmp_path)
    write_frames(tmp_path / "clean", [load_photo_crop()])
    (stale_directory := get_cache_directory() / f"{TEMPORARY_CACHE_PREFIX}killed").mkdir()
    np.save(stale_directory / "frames.npy", np.zeros(3))
    os.utime(stale_directory, (0, 0))
    message = get_cli_error("adapt", write_clip(tmp_path / "a.mp4"), "-o", tmp_path / "a.safetensors")
    assert "injected failure" in message
    assert not list(cache_root.rglob("*.npy"))


def test_training_validation_and_test_clips_are_distinct(tmp_path):
    for name in ("astronaut", "coffee"):
        write_frames(tmp_path / "clean", [load_photo_crop(name=name)], f"{name}.png")
    module = create_data_module(tmp_path / "clean")
    samplers = [dataset.samplers[0] for dataset in (module.training, module.validation, module.test)]
    targets = [sampler.load_clip(index)[0, ..., 9:12].astype(float) for sampler in samplers for index in range(4)]
    assert min(np.abs(first - second).mean() for first, second in combinations(targets, 2)) > 0.02


def test_modified_input_frame_changes_cache_key(tmp_path):
    directory = write_frames(tmp_path / "clean", [load_photo_crop(left=160 + offset) for offset in range(3)])
    original_key = get_training_cache_key(directory)
    assert get_training_cache_key(directory) == original_key
    os.utime(directory / "frame1.png", (1, 1))
    assert get_training_cache_key(directory) != original_key


def test_cache_key_changes_only_with_source_files_that_clips_depend_on(tmp_path, monkeypatch):
    package_copy = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "realatm", ignore=shutil.ignore_patterns("weights"))
    directory = write_frames(tmp_path / "clean", [load_photo_crop()])
    compute_uncached_digest = clip_cache.compute_source_digest.__wrapped__
    monkeypatch.setattr(clip_cache, "compute_source_digest", lambda paths: compute_uncached_digest(paths, package_copy))

    def is_key_changed_by_edit(relative_path):
        original_key = get_training_cache_key(directory)
        (package_copy / relative_path).parent.mkdir(parents=True, exist_ok=True)
        with (package_copy / relative_path).open("a") as file:
            file.write("\n")
        return get_training_cache_key(directory) != original_key

    assert all(map(is_key_changed_by_edit, ["fusion/video/batched.py", "fusion/new/table.bin", "optics/camera.py"]))
    assert not any(map(is_key_changed_by_edit, ["fusion/__pycache__/flow.nbi", "training/losses.py"]))


def find_unhashed_imports(module_name, source_paths):
    """Return the ``realatm`` modules that ``module_name`` imports, transitively, from outside ``source_paths``."""
    script = f"import sys, {module_name}; print(*(name for name in sys.modules if name.startswith('realatm.')))"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    prefixes = tuple("realatm." + path.removesuffix(".py").replace("/", ".") for path in source_paths)
    return {name for name in imported if not name.startswith(prefixes)}


def test_cache_key_covers_every_module_that_clip_synthesis_imports():
    # Importing networks.conditioning also runs networks/__init__.py, whose imports do not affect clips.
    source_paths = (*clip_cache.CLIP_CODE_PATHS, "networks")
    unhashed_modules = find_unhashed_imports("realatm.data.synthesis.fused_clips", source_paths)
    assert unhashed_modules <= {"realatm.metrics"}  # its __init__.py has no code


def test_cache_key_covers_every_module_that_distillation_imports():
    assert find_unhashed_imports("realatm.data.distillation", DISTILLATION_CODE_PATHS) <= {"realatm.metrics"}
