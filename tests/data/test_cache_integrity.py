"""The cache deletes only its own files, replaces corrupt ones, and tolerates files that Windows has locked."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures import load_photo_crop, write_clip, write_frames

from realatm.data.cache import TEMPORARY_CACHE_PREFIX, ArrayCache, create_temporary_cache
from realatm.data.sample import get_sample_directory
from realatm.data.scenes import SceneCollection
from realatm.media.sources import find_sources
from realatm.runtime import get_cache_directory

EXPECTED_ARRAY = np.arange(24_000, dtype=np.float32).reshape(4, -1)
CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated header": lambda path: os.truncate(path, 40),
    "truncated array": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "altered header": lambda path: path.write_bytes(path.read_bytes().replace(b"False", b"True ", 1)),
    "different array": lambda path: np.save(path, np.zeros(3)),
}


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("REALATM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def locked_paths(monkeypatch):
    """Paths in this set can be neither deleted nor replaced, as on Windows while a process has them open."""
    paths = set()

    def reject_locked_path(function, argument_index):
        def call_unless_locked(*arguments, **options):
            if Path(arguments[argument_index]) in paths:
                raise PermissionError(13, "Access is denied", str(arguments[argument_index]))
            return function(*arguments, **options)

        return call_unless_locked

    for name, argument_index in (("unlink", 0), ("replace", 1), ("rename", 1)):
        monkeypatch.setattr(os, name, reject_locked_path(getattr(os, name), argument_index))
    return paths


def get_entry_name(index):
    return f"clips/{'a' * 16}/{index}.npy"


def write_array(path):
    np.save(path, EXPECTED_ARRAY)


def fail_on_write(path):
    pytest.fail(f"{path} was regenerated unexpectedly")


def test_eviction_and_cleanup_preserve_user_files(tmp_path, cache_root, monkeypatch):
    monkeypatch.setenv("REALATM_CACHE_GIGABYTES", "0.0002")
    names = ["temporary-projects/a.npy", "clips/20260101_roof/001.npy", get_entry_name(0), f"frames/{'b' * 24}.npy"]
    user_paths = [
        *(cache_root / name for name in names),
        tmp_path / "linked" / "7.npy",
        get_cache_directory() / names[0],
    ]
    for path in user_paths:
        path.parent.mkdir(parents=True)
        write_array(path)
        for old_path in (path, path.parent):
            os.utime(old_path, (0, 0))
    for link in (
        cache_root / "temporary-link",
        cache_root / "clips" / ("c" * 16),
        get_cache_directory() / f"{TEMPORARY_CACHE_PREFIX}link",
    ):
        link.symlink_to(tmp_path / "linked")
    with create_temporary_cache():
        for index in range(1, 5):
            ArrayCache().get_or_create(get_entry_name(index), write_array)
    assert not (get_cache_directory() / get_entry_name(1)).exists()
    for path in user_paths:
        np.testing.assert_array_equal(np.load(path), EXPECTED_ARRAY)


def test_temporary_directories_are_deleted_only_when_stale():
    stale_directories = [
        get_cache_directory() / f"{TEMPORARY_CACHE_PREFIX}killed",
        get_cache_directory() / "frames" / ".partial-0123abcd",
    ]
    recent_directories = [
        get_cache_directory() / f"{TEMPORARY_CACHE_PREFIX}running",
        get_cache_directory() / "frames" / ".partial-4567abcd",
    ]
    for directory in stale_directories + recent_directories:
        write_frames(directory, [load_photo_crop()])
    for directory in stale_directories:
        os.utime(directory, (0, 0))
    with create_temporary_cache():
        ArrayCache().get_or_create(get_entry_name(0), write_array)
    assert not any(map(Path.exists, stale_directories)) and all(map(Path.exists, recent_directories))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entries_are_regenerated(tmp_path, cache_root, corruption):
    (source,) = find_sources(write_clip(tmp_path / "clip.mp4"))
    SceneCollection([source]).cache.get_or_create(get_entry_name(0), write_array)
    for path in list(cache_root.rglob("*.npy")):
        CORRUPTIONS[corruption](path)
    np.testing.assert_array_equal(
        SceneCollection([source]).read_frames(0, range(10)), [frame.pixels for frame in source.read_frames()]
    )
    np.testing.assert_array_equal(ArrayCache().get_or_create(get_entry_name(0), write_array), EXPECTED_ARRAY)
    ArrayCache().get_or_create(get_entry_name(0), fail_on_write)


def test_sample_dataset_is_repaired_and_excludes_user_files(cache_root):
    write_frames(cache_root / "sample" / "clean", [load_photo_crop()])
    directory = get_sample_directory()
    expected = {path: path.read_bytes() for path in directory.rglob("*.png")}
    assert len(expected) == 18
    (directory / "clean" / "brick.png").write_bytes(b"")
    os.truncate(directory / "real" / "coins.png", 900)
    (directory / "real" / "text.png").unlink()
    assert {path: path.read_bytes() for path in get_sample_directory().rglob("*.png")} == expected


def test_entry_locked_by_concurrent_writer_is_reused(cache_root, locked_paths, monkeypatch):
    name = get_entry_name(0)

    def write_concurrently(path):
        ArrayCache().get_or_create(name, write_array)
        locked_paths.add(get_cache_directory() / name)
        write_array(path)

    np.testing.assert_array_equal(ArrayCache().get_or_create(name, write_concurrently), EXPECTED_ARRAY)
    locked_paths.clear()
    monkeypatch.setenv("REALATM_CACHE_GIGABYTES", "0.0001")
    ArrayCache().get_or_create(get_entry_name(1), write_array)
    assert [path.name for path in cache_root.rglob("*.npy")] == ["1.npy"]  # the duplicate is evicted too


def test_locked_corrupt_entry_is_regenerated_once_at_fallback_path(locked_paths):
    name = get_entry_name(0)
    ArrayCache().get_or_create(name, write_array)
    os.truncate(get_cache_directory() / name, 0)
    locked_paths.add(get_cache_directory() / name)
    np.testing.assert_array_equal(ArrayCache().get_or_create(name, write_array), EXPECTED_ARRAY)
    np.testing.assert_array_equal(ArrayCache().get_or_create(name, fail_on_write), EXPECTED_ARRAY)


def test_size_limit_is_enforced_when_oldest_entry_is_locked(cache_root, locked_paths, monkeypatch):
    monkeypatch.setenv("REALATM_CACHE_GIGABYTES", "0.00025")
    ArrayCache().get_or_create(get_entry_name(0), write_array)
    os.utime(oldest_path := get_cache_directory() / get_entry_name(0), (0, 0))
    locked_paths.add(oldest_path)
    for index in range(1, 4):
        ArrayCache().get_or_create(get_entry_name(index), write_array)
    assert oldest_path.exists() and sum(path.stat().st_size for path in cache_root.rglob("*.npy")) <= 250_000


def test_cache_entry_copied_to_different_name_is_rejected():
    ArrayCache().get_or_create(get_entry_name(0), lambda path: np.save(path, -EXPECTED_ARRAY))
    shutil.copy(get_cache_directory() / get_entry_name(0), get_cache_directory() / get_entry_name(1))
    np.testing.assert_array_equal(ArrayCache().get_or_create(get_entry_name(1), write_array), EXPECTED_ARRAY)
