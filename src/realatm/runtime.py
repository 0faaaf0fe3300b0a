"""Process-level helpers: the cache directory, seed derivation, config flattening and malloc tuning."""

import ctypes
import hashlib
import os
import platform
from pathlib import Path

from platformdirs import user_cache_path


def _create_private_directory(directory: Path) -> Path:
    """Create ``directory`` with mode 0o700 (owner only) unless it exists, and return it."""
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)  # the cache contains the user's decoded videos
    return directory


def get_cache_directory() -> Path:
    """Create and return realatm's cache directory. Files that are deleted from it are regenerated on demand."""
    if not (parent := os.environ.get("REALATM_CACHE")):
        return _create_private_directory(user_cache_path("realatm"))
    # The user's files may be in REALATM_CACHE under any name, so nothing is read or deleted outside this subdirectory.
    directory = _create_private_directory(Path(parent).expanduser()) / "realatm-cache"
    directory.mkdir(exist_ok=True)
    return directory


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed from the SHA-256 of ``repr(parts)``, so that it is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def flatten_config(tree: object, prefix: str = "") -> dict[str, object]:
    """Return the leaves of the nested dictionary ``tree``, keyed by dotted paths such as ``outer.inner.name``.

    ``prefix`` is prepended to each key, and must be empty or end with a dot.
    """
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        name: leaf for key, value in tree.items() for name, leaf in flatten_config(value, f"{prefix}{key}.").items()
    }


def keep_freed_memory(max_retained_bytes: int = 1 << 28) -> None:
    """Make glibc reuse freed memory instead of unmapping it, since page faults dominate tensor operations.

    Allocations of more than ``max_retained_bytes`` are still returned to the system.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # mallopt's parameter numbers
        for option, size in ((trim_threshold, 1 << 30), (top_pad, 1 << 26), (mmap_threshold, max_retained_bytes)):
            ctypes.CDLL("libc.so.6").mallopt(option, size)
