"""Atmospheric turbulence as tilt followed by blur, after Mao, Chimitt and Chan (ICCV 2021)."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from realatm.errors import InputError
from realatm.imaging import average_pool, warp_by_flow
from realatm.optics import psf
from realatm.optics.random_fields import DEFAULT_OBJECT_PIXEL_SIZE, get_field_filters
from realatm.optics.render import apply_varying_blur, compute_interpolation_matrix
from realatm.optics.zernike import compute_covariance

Range = tuple[float, float]
VALUE_RANGE_TOLERANCE = 0.25  # accepted beyond [0, 1], because a network's output may overshoot
CPU_PSF_CHUNK_SIZE, GPU_PSF_CHUNK_SIZE = 128, 16_384  # PSFs computed per call

# Statistics that standardize the maps of ``Simulator.compute_parameter_maps`` over the paper's range of D/r0
TILT_STD = 0.65  # pixels, at a tilt gain of 1
BLUR_NORM_MEAN, BLUR_NORM_STD = 1.17, 0.45  # norm of the high-order coefficients, relative to its RMS at D/r0 = 1
LOG_STRENGTH_MEAN, LOG_STRENGTH_STD = 0.16, 0.38  # of the natural logarithm of D/r0
NO_TURBULENCE_PARAMETERS = (0.0, 0.0, -2.5, -2.5)  # the values of those maps for an undegraded image


class Preset(NamedTuple):
    """The parameters of a simulator preset.

    ``tilt_gain`` and ``blur_gain`` multiply the tilt and the high-order Zernike coefficients. ``spacing`` is the
    distance, in pixels, between the lattice nodes at which a point spread function (PSF) is computed.
    """

    tilt_gain: float
    blur_gain: float
    spacing: int


PRESETS = {"physical": Preset(1.0, 1.0, 8), "p2s": Preset(1.5, 2.5, 16)}


def sample_uniform(bounds: Range, batch_size: int, generator: torch.Generator) -> Tensor:
    """Return uniform random values ``(batch_size, 1, 1, 1)`` within ``bounds``, on the device of ``generator``."""
    low, high = bounds
    return low + (high - low) * torch.rand(batch_size, 1, 1, 1, generator=generator, device=generator.device)


def _convert_to_range(value: Range | float) -> Range:
    """Return ``value`` as a ``(min, max)`` tuple. A scalar becomes both bounds."""
    return (value, value) if isinstance(value, int | float) else (value[0], value[1])


def _validate_frames(x: Tensor) -> None:
    """Raise ``InputError`` unless ``x`` is a non-empty float tensor ``(B, 1 to 4, H, W)`` with values in [0, 1].

    Values may exceed that range by ``VALUE_RANGE_TOLERANCE``.
    """
    if not isinstance(x, Tensor) or not x.is_floating_point():
        actual_type = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"simulator input must be a float tensor, not {actual_type}; for 8-bit pixels, divide by 255")
    if x.ndim != 4 or not x.numel() or x.shape[1] > 4:
        raise InputError(f"simulator input must have shape (B, C, H, W) with 1 to 4 channels, not {tuple(x.shape)}")
    low, high = (float(value) for value in x.detach().aminmax())
    if not (low >= -VALUE_RANGE_TOLERANCE and high <= 1 + VALUE_RANGE_TOLERANCE):
        raise InputError(f"simulator input ranges from {low:g} to {high:g}; scale it to finite values in [0, 1]")


def _update_autoregressive_noise(previous_state: Tensor, innovation: Tensor, correlation: Tensor) -> Tensor:
    """Return the next state of a unit-variance AR(1) process.

    Args:
        previous_state: The state at the previous frame, ``(B, ...)``.
        innovation: Standard normal noise of the same shape.
        correlation: Each sample's correlation between consecutive states, ``(B, 1, 1, 1)`` in [0, 1].
    """
    angle = correlation.acos().view(-1, *[1] * (innovation.ndim - 1))
    return previous_state * angle.cos() + innovation * angle.sin()


class DegradedBatch(NamedTuple):
    """A batch of degraded frames and the turbulence parameters that produced it.

    Args:
        y: The degraded frames, float32 ``(B, C, H, W)`` in [0, 1].
        strength: D/r0, the aperture diameter over the Fried parameter, ``(B,)``.
        tilt: The displacement in pixels, ``(B, 2, H, W)``, x first.
        coefficients: The Zernike coefficients at the lattice nodes, ``(B, 35, rows, columns)``, in radians.
    """

    y: Tensor
    strength: Tensor
    tilt: Tensor
    coefficients: Tensor


@dataclass(frozen=True)
class Simulator:
    """A turbulence simulator that is differentiable with respect to the image. Each sample draws its own parameters.

    Args:
        strength: D/r0, the aperture diameter over the Fried parameter: a value or a range.
        preset: ``physical`` follows theory; ``p2s`` matches the severity of the paper's simulator.
        remove_mean_tilt: Whether to subtract the global shift, which is unobservable from a single frame.
        correlation: The correlation between consecutive frames: a value or a range.
        tilt_scale: The range of an additional factor on tilt, because the ratio of tilt to blur varies in real video.
        kernels: The number of kernels in the PSF basis.
        span: The size of a pixel in the object plane, in aperture diameters. A larger value shortens the spatial
            correlation length of tilt and blur.

    Example:
        >>> Simulator(strength=1.5)(torch.rand(2, 3, 32, 48)).y.shape
        torch.Size([2, 3, 32, 48])
    """

    strength: Range | float = (0.5, 2.0)
    preset: str = "p2s"
    remove_mean_tilt: bool = False
    correlation: Range | float = (0.0, 0.8)
    tilt_scale: Range = (1.0, 1.0)
    kernels: int = 16
    span: float = DEFAULT_OBJECT_PIXEL_SIZE

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise InputError(f"unknown turbulence preset {self.preset!r}; choose from {', '.join(PRESETS)}")
        for name, max_value in (("strength", 10), ("correlation", 1)):
            low, high = _convert_to_range(getattr(self, name))
            if not 0 <= low <= high <= max_value:
                raise InputError(f"turbulence {name} is {[low, high]}; it must satisfy 0 <= min <= max <= {max_value}")
        if not self.span > 0:
            raise InputError(f"turbulence span is {self.span}; it must be greater than 0")

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> DegradedBatch:
        """Return the float frames ``x`` ``(B, C, H, W)`` in [0, 1], each degraded by independent turbulence.

        ``generator`` must be on the device of ``x``. By default it is seeded from PyTorch's global generator.
        """
        return next(self.stream([x], generator))

    def stream(self, clips: Iterable[Tensor], generator: torch.Generator | None = None) -> Iterator[DegradedBatch]:
        """Yield each time step ``(B, C, H, W)`` of ``clips``, degraded by temporally correlated turbulence.

        Values are floats in [0, 1], and ``generator`` must be on the frames' device.
        """
        spacing, is_physical = PRESETS[self.preset].spacing, self.preset == "physical"
        noise, expected_shape = list[Tensor](), None
        for x in clips:
            _validate_frames(x)
            expected_shape = expected_shape or x.shape
            if x.shape != expected_shape:
                raise InputError(
                    f"frame shape changed from {tuple(expected_shape)} to {tuple(x.shape)}; use one shape per clip"
                )
            generator = generator or torch.Generator(x.device).manual_seed(int(torch.randint(1 << 62, ())))
            if generator.device.type != x.device.type:
                raise InputError(f"frames are on {x.device} but generator is on {generator.device}; use one device")
            batch_size, _, height, width = x.shape
            filters = get_field_filters(height, width, spacing, is_physical, self.span, x.device)
            innovations = [
                torch.randn(batch_size, *shape, generator=generator, device=x.device)
                for shape in filters.get_noise_shapes()
            ]
            if not noise:
                noise = innovations
                strength, correlation, tilt_scale = (
                    sample_uniform(_convert_to_range(bounds), batch_size, generator)
                    for bounds in (self.strength, self.correlation, self.tilt_scale)
                )
            else:
                noise = [
                    _update_autoregressive_noise(previous_state, innovation, correlation)
                    for previous_state, innovation in zip(noise, innovations, strict=True)
                ]
            with torch.autocast(x.device.type, enabled=False):
                degraded_batch = self._render_frames(x.float(), *filters(*noise), strength, tilt_scale)
            yield degraded_batch

    def _render_frames(
        self, x: Tensor, tilt_field: Tensor, mode_fields: Tensor, strength: Tensor, tilt_scale: Tensor
    ) -> DegradedBatch:
        """Return ``x`` ``(B, C, H, W)``, in [0, 1], warped and blurred by the random fields, with their parameters.

        Args:
            tilt_field: Unit-variance tilt per pixel, ``(B, 2, h, w)``, at least as large as ``x``.
            mode_fields: Unit-variance fields of the Zernike modes at the lattice nodes, ``(B, 35, rows, columns)``.
            strength: D/r0, ``(B, 1, 1, 1)``.
            tilt_scale: An additional factor on tilt, ``(B, 1, 1, 1)``.
        """
        preset, amplitude, mixing = PRESETS[self.preset], strength ** (5 / 6), psf.compute_mixing_matrix(x.device)
        unit_tilt_pixels = 2 * psf.PSF_OVERSAMPLING / math.pi * mixing[0, 0] * preset.tilt_gain  # RMS at D/r0 = 1
        tilt = tilt_field[..., : x.shape[2], : x.shape[3]] * (unit_tilt_pixels * amplitude * tilt_scale)
        if self.remove_mean_tilt:
            tilt = tilt - tilt.mean((2, 3), keepdim=True)
        coefficients = mode_fields.permute(0, 2, 3, 1) @ mixing.T * (amplitude * preset.blur_gain)
        coefficients[..., :2] *= preset.tilt_gain / preset.blur_gain

        strength_range = _convert_to_range(self.strength)
        kernels, projection = psf.compute_psf_basis(*strength_range, preset.blur_gain, self.kernels, x.device)
        chunks = coefficients.flatten(0, 2).split(CPU_PSF_CHUNK_SIZE if x.is_cpu else GPU_PSF_CHUNK_SIZE)
        weights = torch.cat([(psf.compute_psfs(chunk) - kernels[0]).flatten(1) @ projection for chunk in chunks])
        weights = F.pad(weights, (1, 0), value=1.0)  # the mean PSF has weight 1
        weights = weights.unflatten(0, coefficients.shape[:3]).permute(0, 3, 1, 2)
        y = apply_varying_blur(warp_by_flow(x, -tilt, "cubic", "mirror"), kernels, weights, preset.spacing).clamp(0, 1)
        return DegradedBatch(y, strength.flatten(), tilt, coefficients.permute(0, 3, 1, 2))

    def compute_parameter_maps(self, degraded_batch: DegradedBatch) -> Tensor:
        """Return the degradation parameters of ``degraded_batch`` as maps ``(B, 4, H/2, W/2)``.

        The maps are φ in Eq. 10 of the Real-ATM paper. The channels are x tilt, y tilt, local blur and log D/r0, each
        standardized to about zero mean and unit variance.
        """
        preset = PRESETS[self.preset]
        local_tilt = degraded_batch.tilt - degraded_batch.tilt.mean((2, 3), keepdim=True)
        tilt = average_pool(local_tilt, 2) / preset.tilt_gain / TILT_STD
        blur = degraded_batch.coefficients[:, 2:].square().sum(1, keepdim=True).sqrt()
        blur = blur / (preset.blur_gain * math.sqrt(compute_covariance()[2:, 2:].trace()))
        interpolation_y, interpolation_x = (
            compute_interpolation_matrix(torch.arange(size, device=blur.device) * 2 + 0.5, node_count, preset.spacing)
            for size, node_count in zip(tilt.shape[2:], blur.shape[2:], strict=True)
        )
        blur = (interpolation_y @ blur @ interpolation_x.T - BLUR_NORM_MEAN) / BLUR_NORM_STD
        strength = (
            degraded_batch.strength.clamp(min=0.1).log().view(-1, 1, 1, 1) - LOG_STRENGTH_MEAN
        ) / LOG_STRENGTH_STD
        return torch.cat([tilt, blur, strength.expand_as(blur)], 1)
