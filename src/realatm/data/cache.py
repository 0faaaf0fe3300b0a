"""Size-limited LRU disk cache for decoded videos and training clips. Missing or corrupt entries are regenerated."""

import hashlib
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import numpy as np

from realatm.atomic_write import STAGING_PREFIX, atomic_write
from realatm.errors import InputError
from realatm.runtime import get_cache_directory

log = logging.getLogger(__name__)
SIZE_LIMIT_ENV_VAR = "REALATM_CACHE_GIGABYTES"
DEFAULT_SIZE_LIMIT_GIGABYTES = 30  # fits the clip cache of the default config
RESCAN_INTERVAL_FRACTION = 0.02
"""The fraction of the size limit that may be written between two scans of the directory."""
ENTRY_PATH_PATTERN = re.compile(r"(frames/[0-9a-f]{24}|clips/[0-9a-f]{16}/[0-9]+)(\.fallback)?(_[0-9]+)?\.npy")
"""The relative paths of cache entries, which may be evicted. ``atomic_write`` appends a number if a rename fails."""
TEMPORARY_CACHE_PREFIX = "temporary-realatm-"
"""The directory name prefix of the caches that :func:`create_temporary_cache` creates."""
STALE_DIRECTORY_AGE_SECONDS = 24 * 3600
"""The time since its last modification after which a staging directory or a temporary cache is deleted."""
NPY_HEADER_BYTES = 128
"""The length of the ``.npy`` header, which an entry's checksum covers."""
CHECKSUM_BYTES = hashlib.sha256().digest_size
"""The length of the checksum that is appended to each cache entry."""
MAX_WRITE_ATTEMPTS = 10
"""Write attempts per cache entry. Another process can evict a new entry before this process has memory-mapped it."""


def _read_size_limit() -> float:
    """Return the cache's size limit in bytes, from the environment variable that ``SIZE_LIMIT_ENV_VAR`` names."""
    text = os.environ.get(SIZE_LIMIT_ENV_VAR) or DEFAULT_SIZE_LIMIT_GIGABYTES
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise InputError(f"{SIZE_LIMIT_ENV_VAR} is {text!r}; set it to a number greater than 0")


def _compute_entry_checksum(file: BinaryIO, name: str, npy_byte_count: int) -> bytes:
    """Return the SHA-256 digest of the entry's ``name``, ``npy_byte_count`` and the ``.npy`` header in ``file``.

    The digest is stored after the array, where NumPy ignores it.
    """
    file.seek(0)
    return hashlib.sha256(f"{name} {npy_byte_count}".encode() + file.read(NPY_HEADER_BYTES)).digest()


def _load_entry(path: Path, name: str) -> np.ndarray | None:
    """Return a memory map of the cache entry ``name`` at ``path``, and mark the entry as recently used.

    The result is None if the file is absent or unreadable, or if its checksum does not match.
    """
    with suppress(FileNotFoundError, PermissionError, IsADirectoryError), path.open("rb") as file:
        npy_byte_count = file.seek(max(file.seek(0, os.SEEK_END) - CHECKSUM_BYTES, 0))
        if file.read() == _compute_entry_checksum(file, name, npy_byte_count):
            with suppress(OSError):  # the cache may be read-only
                os.utime(path)
            return np.load(path, mmap_mode="r")
    return None


def _delete_file(path: Path) -> bool:
    """Delete ``path`` and return whether it is now absent. Windows cannot delete an open or memory-mapped file."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _delete_stale_directories(directories: Iterable[Path]) -> None:
    """Delete the ``directories`` older than ``STALE_DIRECTORY_AGE_SECONDS``, which remain after a process is killed."""
    for directory in directories:
        with suppress(FileNotFoundError):
            if time.time() - directory.stat().st_mtime > STALE_DIRECTORY_AGE_SECONDS:
                shutil.rmtree(directory, ignore_errors=True)  # does not follow symbolic links


class ArrayCache:
    """NumPy arrays on disk, keyed by relative path. Above the size limit, the least recently used are evicted."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or get_cache_directory()
        self.size_limit_bytes = _read_size_limit()
        self._start_time = time.time() - 1  # file timestamps are coarser than time.time()
        self._bytes_since_scan = math.inf  # so that the first write always scans
        self._has_warned = False

    def get_or_create(self, name: str, write_array: Callable[[Path], None]) -> np.ndarray:
        """Return a read-only memory map of the ``.npy`` file at the relative path ``name``.

        If the file is absent or corrupt, ``write_array`` is first called with a path to write the array to.
        """
        path = self.directory / name
        fallback_path = path.with_suffix(".fallback.npy")  # for a corrupt file that cannot be deleted
        for _ in range(MAX_WRITE_ATTEMPTS):
            for candidate in (path, fallback_path):
                if (array := _load_entry(candidate, name)) is not None:
                    return array
            self._write_entry(path if _delete_file(path) else fallback_path, name, write_array)
        raise InputError(
            f"cache entry {path} is unreadable after {MAX_WRITE_ATTEMPTS} write attempts; "
            f"increase {SIZE_LIMIT_ENV_VAR} or change REALATM_CACHE"
        )

    def _write_entry(self, path: Path, name: str, write_array: Callable[[Path], None]) -> None:
        """Create ``path`` atomically with ``write_array``, and append the checksum of the entry ``name``."""
        try:
            with atomic_write(path) as temporary_path:
                write_array(temporary_path)
                npy_byte_count = temporary_path.stat().st_size
                with temporary_path.open("a+b") as file:
                    checksum = _compute_entry_checksum(file, name, npy_byte_count)
                    file.seek(0, os.SEEK_END)
                    file.write(checksum)
                self._evict_entries(npy_byte_count + CHECKSUM_BYTES)
        except InputError:
            # On Windows the rename fails if another process has published and mapped the same entry meanwhile.
            if _load_entry(path, name) is None:
                raise

    def _find_cache_paths(self, pattern: str) -> list[Path]:
        """Return the paths in ``frames/`` and in the subdirectories of ``clips/`` that match the glob ``pattern``."""
        return [*self.directory.glob(f"frames/{pattern}"), *self.directory.glob(f"clips/*/{pattern}")]

    def _evict_entries(self, new_entry_bytes: int) -> None:
        """Delete the least recently used entries until ``new_entry_bytes`` more bytes fit in the size limit.

        The directory is scanned only after ``RESCAN_INTERVAL_FRACTION`` of the limit was written since the last scan.
        """
        self._bytes_since_scan += new_entry_bytes
        if self._bytes_since_scan < RESCAN_INTERVAL_FRACTION * self.size_limit_bytes:
            return
        self._bytes_since_scan = 0
        _delete_stale_directories(self._find_cache_paths(f"{STAGING_PREFIX}*"))
        entries = []
        for path in self._find_cache_paths("*.npy"):
            if ENTRY_PATH_PATTERN.fullmatch(path.relative_to(self.directory).as_posix()) and not path.is_symlink():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    entries.append((status.st_mtime, status.st_size, path))
        total_bytes = new_entry_bytes + sum(entry_size for _, entry_size, _ in entries)
        excess_bytes = total_bytes - (1 - RESCAN_INTERVAL_FRACTION) * self.size_limit_bytes
        for last_used, entry_size, path in sorted(entries):
            if excess_bytes <= 0:
                break
            if _delete_file(path):
                excess_bytes -= entry_size
            if last_used >= self._start_time and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "This run's data exceeds the cache size limit, which slows it down; increase %s", SIZE_LIMIT_ENV_VAR
                )


@contextmanager
def create_temporary_cache() -> Iterator[ArrayCache]:
    """Yield a cache that is deleted on exit. Stale temporary caches of killed processes are deleted first."""
    _delete_stale_directories(get_cache_directory().glob(f"{TEMPORARY_CACHE_PREFIX}*"))
    # Not in the system's temporary directory, which is often a RAM-backed tmpfs.
    with TemporaryDirectory(
        prefix=TEMPORARY_CACHE_PREFIX, dir=get_cache_directory(), ignore_cleanup_errors=True
    ) as name:
        yield ArrayCache(Path(name))
