"""Checks hardware capabilities: bfloat16 on the CPU, compatibility of the CUDA driver, and available memory."""

import ctypes
import warnings
from functools import cache

import torch

from realatm.errors import InputError
from realatm.memory import get_available_host_memory, release_freed_memory

MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
"""The oldest driver branch for each CUDA major version, from NVIDIA's minor version compatibility table."""


@cache
def cpu_has_bf16() -> bool:
    """Return whether the CPU has bfloat16 instructions (AVX-512 BF16 or AMX)."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def get_driver_version() -> str | None:
    """Return the NVIDIA driver version from NVML, such as ``550.54.15``, or None if NVML is unavailable."""
    version = ctypes.create_string_buffer(80)  # NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        nvml.nvmlInit()
        nvml.nvmlSystemGetDriverVersion(version, len(version))
    except OSError, AttributeError:
        return None
    return version.value.decode() or None


def _describe_init_failure(cuda_version: str, error: Exception) -> str:
    """Return the cause and the remedy of a CUDA initialization ``error``, given the installed driver's version.

    ``cuda_version`` is the CUDA version of the PyTorch build, such as ``12.8``.
    """
    driver_version = get_driver_version()
    driver = f"NVIDIA driver {driver_version}" if driver_version else "the NVIDIA driver"
    min_version = MIN_DRIVER_VERSIONS.get(int(cuda_version.partition(".")[0]))
    if driver_version and min_version and int(driver_version.partition(".")[0]) >= min_version:
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"CUDA {cuda_version} failed to initialize with {driver} ({cause}); reboot, or reinstall the driver"
    required_driver = f"driver {min_version} or later" if min_version else "a newer driver"
    return (
        f"{driver} cannot run PyTorch's CUDA {cuda_version}, which needs {required_driver}; "
        "update the driver, or install a PyTorch build for an older CUDA from pytorch.org"
    )


def get_cuda_driver_error() -> str | None:
    """Return an error message if NVML lists visible GPUs but CUDA fails to initialize, and None otherwise.

    ``torch.cuda.is_available`` misses this case: once Lightning is imported, it only queries NVML. This function
    initializes CUDA where there is a GPU, so call it only if a GPU may be used.
    """
    with warnings.catch_warnings(action="ignore"):  # PyTorch's own warning names no required version
        if torch.version.cuda is None or torch.cuda.device_count() == 0:
            return None
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return _describe_init_failure(torch.version.cuda, error)
    return None


def get_available_memory(device: torch.device) -> int:
    """Return the bytes that the process can still allocate on ``device``, including PyTorch's CUDA cache."""
    if device.type != "cuda":
        return get_available_host_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class MemoryBudget:
    """The memory that one job may use on ``device``.

    ``available_bytes`` is the largest amount of free memory that any ``validate_allocation`` call has measured. The
    latest measurement alone would count memory that the job can reuse, such as an earlier shot's buffers, as
    unavailable.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.available_bytes = 0

    def validate_allocation(self, required_bytes: int, task: str, remedy: str) -> None:
        """Raise an ``InputError`` if ``required_bytes`` exceeds the budget.

        The message starts with ``task``, which describes the operation, and ends with ``remedy``.
        """
        if required_bytes > max(self.available_bytes, available_bytes := get_available_memory(self.device)):
            release_freed_memory()
            available_bytes = get_available_memory(self.device)
        self.available_bytes = max(self.available_bytes, available_bytes)
        if required_bytes > self.available_bytes:
            raise InputError(
                f"{task} needs {required_bytes / 1e9:.1f} GB, and {self.device} has "
                f"{self.available_bytes / 1e9:.1f} GB free; {remedy}"
            )
