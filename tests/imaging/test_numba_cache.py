"""A corrupt or unwritable Numba disk cache causes a recompilation and no error."""

import numpy as np
import pytest
from numba.core import caching, config

from realatm.imaging.compilation import compile_loop

CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zero-filled": lambda data: bytes(len(data)),
}


def double_values(values):
    for index in range(len(values)):
        values[index] *= 2


def run_loop():
    """Run ``double_values`` as a new process would, and return whether it was loaded from the cache."""
    loop, values = compile_loop()(double_values), np.arange(3.0)
    loop(values)
    assert values.tolist() == [0, 2, 4]
    return bool(loop.stats.cache_hits)


@pytest.fixture(autouse=True)
def temporary_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_file_is_replaced(tmp_path, suffix, corruption):
    run_loop()
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert not run_loop()
    assert run_loop()


def test_numba_function_runs_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])
    assert not run_loop()


def test_numba_function_runs_when_corrupt_cache_cannot_be_rewritten(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    run_loop()
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert not run_loop()
