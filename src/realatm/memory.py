"""Measures the host memory that the process can still allocate, and describes allocation failures."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from errno import ENOMEM
from pathlib import Path

import psutil

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_V1_MEMORY_FIELDS = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
CGROUP_V2_MEMORY_FIELDS = "memory.max", "memory.current", ("active_file", "inactive_file")
"""The files with a cgroup's limit and usage, and the keys of its reclaimable page cache in ``memory.stat``."""

MIN_CODEC_MEMORY_BYTES = 64_000_000  # with less available memory, an FFmpeg error counts as a failed allocation
# PyTorch, oneDNN, CUDA, OpenCV, threading and the dynamic loader have no exception class for a failed allocation.
ALLOCATION_FAILURE_PATTERN = re.compile(
    r"out of memory|(can't|cannot) allocate memory|(not enough|insufficient) memory|bad.alloc|ALLOC(ATION)?_FAILED"
    r"|can't start new thread|failed to map segment|cannot map zero-fill pages",
    re.IGNORECASE,
)


def _iter_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes remaining under each memory limit of the process's cgroup and its ancestors."""
    for line in PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root = CGROUP_ROOT / "memory" if controllers else CGROUP_ROOT
        limit_file, usage_file, cache_keys = CGROUP_V1_MEMORY_FIELDS if controllers else CGROUP_V2_MEMORY_FIELDS
        cgroup = Path(name.lstrip("/"))
        # A container may mount its own cgroup as the root, so that only the last of these directories exists.
        for directory in (root / path for path in (cgroup, *cgroup.parents)):
            with suppress(OSError, ValueError):  # no memory controller at this level, or a limit of "max"
                limit, usage = (int((directory / file).read_text()) for file in (limit_file, usage_file))
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                yield limit - usage + sum(int(statistics.get(key, 0)) for key in cache_keys)


def _iter_rlimit_headroom() -> Iterator[int]:
    """Yield the bytes remaining under ``ulimit -v`` and ``ulimit -d``."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    memory = process.memory_info()
    for resource, usage in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
        if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
            yield limit - usage


def get_available_host_memory() -> int:
    """Return the host's available memory in bytes, capped by the process's cgroup and resource limits."""
    return max(min([psutil.virtual_memory().available, *_iter_cgroup_headroom(), *_iter_rlimit_headroom()]), 0)


def release_freed_memory() -> None:
    """Return glibc's free pages to the system, so that they count as available (see ``runtime.keep_freed_memory``)."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


def describe_allocation_failure(error: BaseException) -> str | None:
    """Return an error message if ``error`` or its cause is a failed allocation on any device, and None otherwise."""
    # The message of a ValueError or a file error may quote user input, which could match the pattern.
    message = "" if isinstance(error, ValueError) or getattr(error, "filename", None) else str(error)
    has_memory_code = isinstance(error, MemoryError) or getattr(error, "errno", None) == ENOMEM
    # FFmpeg's codecs report a failed allocation as invalid data, or as an error of an external library.
    is_codec_failure = type(error).__module__ == "av.error" and get_available_host_memory() < MIN_CODEC_MEMORY_BYTES
    if has_memory_code or is_codec_failure or ALLOCATION_FAILURE_PATTERN.search(message):
        if re.search(r"\b(CUDA|CUBLAS|CUDNN|MPS)", message):
            return "out of GPU memory; free GPU memory, use smaller frames (--crop, a larger --scale) or --device cpu"
        return "out of memory; free memory, raise the memory limit, or use smaller frames (--crop, a larger --scale)"
    return describe_allocation_failure(error.__cause__) if error.__cause__ else None
