"""Runs a generator on a device: in tiles that fit its memory, and at its fastest precision."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from threading import RLock

import torch
from torch import Tensor, nn

from realatm.devices import cpu_has_bf16, get_cuda_driver_error
from realatm.errors import InputError
from realatm.memory import describe_allocation_failure
from realatm.networks import BaseGenerator
from realatm.networks.ddf import apply_ddf_shifted, use_ddf_backend
from realatm.restoration.tiling import run_tiled

MIN_TILE_SIZE = 32  # pixels
DDF_COMPILATION_PIXEL_THRESHOLDS = {"cpu": 1.5e6, "cuda": 4e9}
"""By device type, the processed pixel count from which the compiled decoupled dynamic filter (DDF) kernel is used.

For fewer pixels, loading or compiling the kernel takes more time than it saves.
"""
_TF32_LOCK = RLock()


@cache
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def select_device(name: str | torch.device = "auto") -> torch.device:
    """Return the device ``name``, or raise ``InputError`` if it is unavailable.

    ``auto`` selects the first usable one of CUDA, MPS and the CPU.
    """
    device_type, _, index = str(name).partition(":")
    driver_error = get_cuda_driver_error() if device_type in ("auto", "cuda") else None
    if driver_error and device_type == "cuda":
        raise InputError(f"device {name} is not available: {driver_error}")
    if driver_error:
        _warn_once(f"using the CPU: {driver_error}")
    has_cuda = device_type in ("auto", "cuda") and not driver_error and torch.cuda.is_available()
    availability = {"cuda": has_cuda, "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = device_type = next(candidate for candidate, is_available in availability.items() if is_available)
    is_index_valid = not index or (index.isdigit() and int(index) < max(torch.cuda.device_count(), 1))
    if not availability.get(device_type) or not is_index_valid:
        raise InputError(f"device {name} is not available on this machine; use cpu, or auto to select one")
    return torch.device(name)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 operands to TF32's 10-bit mantissa, which it does by default."""
    cudnn = torch.backends.cudnn
    with _TF32_LOCK:  # the setting is process-wide
        # If the caller has disabled TF32 through ``fp32_precision``, ``flags`` may raise.
        if cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
            yield
            return
        current_flags = {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
        with cudnn.flags(**current_flags, allow_tf32=False, fp32_precision="ieee"):
            yield


class InferenceRunner:
    """Runs ``generator`` on ``device`` in tiles of ``tile`` pixels per side, or of a default size if that is None.

    The generator's weights must not change after the first run.
    """

    def __init__(self, generator: BaseGenerator, device: torch.device, tile: int | None) -> None:
        if tile is not None and tile < MIN_TILE_SIZE:
            raise InputError(f"tile is {tile}; it must be at least {MIN_TILE_SIZE} pixels")
        self.generator = generator.to(device)
        self.device = device
        # Tiles overlap by the receptive-field radius, which must remain a small fraction of their size.
        self.tile = tile or max(512 if device.type == "cpu" else 2048, 10 * (generator.reach or 0))
        self._processed_pixel_count = 0

    def __getstate__(self) -> dict[str, object]:
        """Return the state without the optimized generator, whose packed weights cannot be pickled or copied."""
        return {name: value for name, value in vars(self).items() if name != "_optimized_generator"}

    @cached_property
    def _optimized_generator(self) -> BaseGenerator:
        """The reduced-precision generator: on a CPU, a quantized copy, in bfloat16 if the CPU supports it.

        On other devices, or without ``supports_reduced_precision``, this is ``generator`` itself.
        """
        if self.device.type != "cpu" or not self.generator.supports_reduced_precision:
            return self.generator
        generator_copy = copy.deepcopy(self.generator)
        generator_copy.quantize_for_cpu()
        for layer in generator_copy.modules():
            if cpu_has_bf16() and isinstance(layer, nn.Conv2d | nn.Linear):
                layer.bfloat16()  # or autocast would convert its weights for each call
        return generator_copy

    @contextmanager
    def _set_precision(self, use_float32: bool) -> Iterator[None]:
        """Autocast to float16 on CUDA, or to bfloat16 on a CPU that supports it, unless ``use_float32`` is set."""
        is_reduced = not use_float32 and self.generator.supports_reduced_precision
        if self.device.type == "cuda":
            with (
                torch.autocast("cuda", torch.float16, enabled=is_reduced),
                nullcontext() if is_reduced else _disable_tf32(),
            ):
                yield
        else:
            use_bfloat16 = is_reduced and self.device.type == "cpu" and cpu_has_bf16()
            with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
                yield

    @torch.inference_mode()
    def __call__(self, y: Tensor, use_float32: bool = False) -> Tensor:
        """Return RGB ``(B, 3, H, W)`` for the generator input ``y``, halving the tile size if memory runs out.

        ``y`` is float32 RGB ``(B, 3, H, W)`` in about [0, 1], or for a temporal generator the ``(B, 9, H, W)``
        channels of ``networks.conditioning``. The result has the intensity scale of ``y``, and is not clamped.
        With ``use_float32``, or for a generator without ``supports_reduced_precision``, every device uses float32.
        """
        self._processed_pixel_count += y[0, 0].numel()
        is_warming_up = self._processed_pixel_count < DDF_COMPILATION_PIXEL_THRESHOLDS.get(self.device.type, 0)
        with use_ddf_backend(apply_ddf_shifted if is_warming_up else None), self._set_precision(use_float32):
            while True:
                try:
                    generator = self.generator if use_float32 else self._optimized_generator
                    return run_tiled(generator, y, self.tile).contiguous()
                except RuntimeError as error:
                    if (message := describe_allocation_failure(error)) is None:
                        raise
                    if self.tile < 2 * MIN_TILE_SIZE:
                        raise InputError(message) from error
                    self.tile //= 2
