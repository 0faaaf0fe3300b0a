"""The DDF operator, ``Y[b,c,p] = Σₜ S[b,t,p] · K[b,c,t] · X[b,c,p+t]`` over the 3×3 taps t, with zero padding.

``X`` holds the features ``(B, C, H, W)``, ``S`` the spatial filters ``(B, 9, H, W)`` and ``K`` the channel filters
``(B, C, 9)``. ``b`` indexes the batch, ``c`` the channels and ``p`` the pixels.
"""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

log = logging.getLogger(__name__)
DDFBackend = Callable[[Tensor, Tensor, Tensor], Tensor]
_backend_override: ContextVar[DDFBackend | None] = ContextVar("ddf", default=None)


def apply_ddf_unfold(x: Tensor, spatial_filters: Tensor, channel_filters: Tensor) -> Tensor:
    """Return the filtered ``x`` ``(B, C, H, W)``, computed with ``F.unfold`` as a reference for tests and benchmarks.

    ``spatial_filters`` is ``(B, 9, H, W)`` and ``channel_filters`` is ``(B, C, 9)``. The intermediate buffer has nine
    times the size of ``x``.
    """
    taps = F.unfold(x, 3, padding=1).view(*x.shape[:2], 9, *x.shape[2:])
    return (taps * channel_filters[..., None, None] * spatial_filters[:, None]).sum(2).to(x.dtype)


def apply_ddf_shifted(x: Tensor, spatial_filters: Tensor, channel_filters: Tensor) -> Tensor:
    """Return the filtered ``x`` ``(B, C, H, W)`` as a sum of nine shifted products, which compiles and exports to ONNX.

    ``spatial_filters`` is ``(B, 9, H, W)`` and ``channel_filters`` is ``(B, C, 9)``, on any device.
    """
    height, width = x.shape[2:]
    padded_features = F.pad(x.to(torch.promote_types(x.dtype, torch.float32)), (1, 1, 1, 1))

    def compute_tap_product(tap: int) -> Tensor:
        """Return the shifted ``x`` times both filters' weights at row-major index ``tap`` (0-8), ``(B, C, H, W)``."""
        shifted_features = padded_features[:, :, tap // 3 : tap // 3 + height, tap % 3 : tap % 3 + width]
        return shifted_features * channel_filters[:, :, tap, None, None] * spatial_filters[:, tap, None]

    return sum(map(compute_tap_product, range(1, 9)), compute_tap_product(0)).to(x.dtype)


class _CompiledBackend:
    """Runs :func:`apply_ddf_shifted` through ``torch.compile``, and in eager mode after the first failure.

    Triton needs a C compiler and ``Python.h``, and does not officially support compute capabilities below 8.0.
    """

    def __init__(self) -> None:
        self.compiled: DDFBackend | None = torch.compile(apply_ddf_shifted, dynamic=True)

    def __call__(self, x: Tensor, spatial_filters: Tensor, channel_filters: Tensor) -> Tensor:
        """Return the filtered ``x`` ``(B, C, H, W)``, for the arguments of :func:`apply_ddf_shifted`."""
        from torch._functorch import config

        if self.compiled is not None:
            try:
                # A lazily compiled backward pass would fail outside this try block.
                with config.patch(force_non_lazy_backward_lowering=True):
                    return self.compiled(x, spatial_filters, channel_filters)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Dynamo, Inductor, Triton and the C compiler raise unrelated exception types
                self.compiled = None
                cause = str(error).strip().partition("\n")[0]
                log.warning("The DDF operator did not compile (%s), so it runs in eager mode, which is slower", cause)
        return apply_ddf_shifted(x, spatial_filters, channel_filters)


@cache
def _get_cuda_backend() -> DDFBackend:
    """Return the compiled backend if Triton, GCC and the GPU support it, and otherwise the eager one."""
    # Inductor fuses the nine products into one elementwise kernel, so Turing needs no tensor cores from Triton.
    can_compile = find_spec("triton") and shutil.which("gcc") and torch.cuda.get_device_capability() >= (7, 0)
    logging.getLogger("torch.utils._sympy.interp").setLevel(logging.ERROR)  # harmless warnings about dynamic shapes
    return _CompiledBackend() if can_compile else apply_ddf_shifted


def uses_numba(x: Tensor) -> bool:
    """Return whether :func:`apply_ddf` selects the Numba backend for ``x``."""
    return x.is_cpu and not torch.compiler.is_compiling() and _backend_override.get() is None


def apply_ddf(x: Tensor, spatial_filters: Tensor, channel_filters: Tensor) -> Tensor:
    """Return the filtered ``x`` ``(B, C, H, W)``, from the fastest backend unless ``use_ddf_backend`` selects one.

    ``spatial_filters`` is ``(B, 9, H, W)`` and ``channel_filters`` is ``(B, C, 9)``.
    """
    if torch.compiler.is_compiling():
        return apply_ddf_shifted(x, spatial_filters, channel_filters)
    if backend := _backend_override.get():
        return backend(x, spatial_filters, channel_filters)
    if uses_numba(x):
        from realatm.networks.ddf.kernels import apply_ddf_numba

        return apply_ddf_numba(x, spatial_filters, channel_filters)
    return (_get_cuda_backend() if x.is_cuda else apply_ddf_shifted)(x, spatial_filters, channel_filters)


@contextmanager
def use_ddf_backend(backend: DDFBackend | None) -> Iterator[None]:
    """Make :func:`apply_ddf` use ``backend`` in this thread. ``None`` selects the fastest backend."""
    token = _backend_override.set(backend)
    try:
        yield
    finally:
        _backend_override.reset(token)
