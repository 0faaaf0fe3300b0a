"""Degradation of a clean clip by turbulence, optics, a sensor and a codec, with parameter ranges of real video."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from realatm.fusion.analysis.working_geometry import downsample_antialiased
from realatm.imaging import blur_image, resize_image, warp_by_flow
from realatm.imaging.arrays import blur_array
from realatm.media.frame import from_float, to_float
from realatm.media.video.writer import simulate_h264_compression
from realatm.optics.camera import Camera
from realatm.optics.simulator import LOG_STRENGTH_STD, NO_TURBULENCE_PARAMETERS, Simulator
from realatm.tensors import as_array, as_batch

WATER_WAVE_COUNT = 6
"""The number of sinusoidal plane waves that are summed for water-surface distortion."""
SLOW_TURBULENCE_CORRELATION_RANGE = (0.85, 0.97)
"""The frame-to-frame correlation of turbulence at a high frame rate."""
SLOW_TURBULENCE_PROBABILITY = 0.13
"""The probability that a clip's temporal correlation is sampled from ``SLOW_TURBULENCE_CORRELATION_RANGE``."""
CRF_RANGE = (14, 34)
"""The range of H.264's constant rate factor."""


class DegradedClip(NamedTuple):
    """Degraded frames and their ground truth, each float ``(H, W, 3)`` in [0, 1].

    ``phi`` ``(H, W, 2)`` holds the time-averaged, standardized maps of the local blur and of log D/r0, the ratio of the
    aperture diameter to the Fried parameter.
    """

    ground_truth: list[np.ndarray]
    frames: list[np.ndarray]
    phi: np.ndarray


def _resize_to_square(x: Tensor, size: int) -> Tensor:
    """Return ``x`` ``(B, C, H, W)`` resized bicubically to ``(B, C, size, size)`` and clamped to [0, 1]."""
    return resize_image(x, (size, size), "cubic", antialias=x.shape[2] > size).clamp(0, 1)


def _map_unique_frames[T, R](function: Callable[[T], R], frames: list[T]) -> list[R]:
    """Return ``function`` applied to each of ``frames``. An object that occurs several times is processed once."""
    results = {key: function(frame) for key, frame in {id(frame): frame for frame in frames}.items()}
    return [results[id(frame)] for frame in frames]


def _randomize_correlation(simulator: Simulator, rng: np.random.Generator) -> Simulator:
    """Return ``simulator``, or with ``SLOW_TURBULENCE_PROBABILITY`` a copy with a high temporal correlation."""
    if rng.random() < SLOW_TURBULENCE_PROBABILITY:
        return replace(simulator, correlation=SLOW_TURBULENCE_CORRELATION_RANGE)
    return simulator


def _apply_water_distortion(frames: list[Tensor], rng: np.random.Generator) -> list[Tensor]:
    """Return ``frames``, each ``(1, 3, size, size)`` in [0, 1], warped by random water waves and slightly blurred."""
    size = frames[0].shape[2]
    rows, columns = np.mgrid[:size:4, :size:4]
    angle, phase = rng.uniform(0, 2 * np.pi, (2, WATER_WAVE_COUNT, 1, 1))
    wavenumber = 2 * np.pi / rng.uniform(60, 220, (WATER_WAVE_COUNT, 1, 1))
    frequency = 2 * np.pi / rng.uniform(8, 30) * rng.uniform(0.6, 1.5, (WATER_WAVE_COUNT, 1, 1))
    phase = phase + wavenumber * (columns * np.cos(angle) + rows * np.sin(angle))
    amplitude = rng.uniform(0.7, 2.5) * np.stack([np.cos(angle), np.sin(angle)])
    blur_sigma = rng.uniform(0.2, 0.8)
    distorted_frames = []
    for frame_index, x in enumerate(frames):
        flow = torch.from_numpy((amplitude * np.sin(phase - frequency * frame_index)).sum(1)).float()
        distorted_frames.append(
            blur_image(warp_by_flow(x, resize_image(flow[None], x.shape), "cubic", "mirror"), blur_sigma)
        )
    return distorted_frames


@dataclass(frozen=True)
class DegradationConfig:
    """The degradation parameters of one clip. With the defaults, only ``simulator`` and ``camera`` are applied.

    Args:
        simulator: The turbulence simulator, or None for no turbulence.
        zoom: The focal length, as a multiple of the focal length that ``simulator`` models.
        digital_zoom: Whether the zoom is applied after the sensor, which also magnifies noise and sharpening halos.
        unblurred_fraction: The blend weight of a frame with tilt but no blur, to model a sensor that undersamples.
        blur_sigmas: The horizontal and vertical sigmas, in pixels, of a Gaussian blur from optics and resampling.
        gamma: The exponent from pixel values to linear light. Blur in linear light makes dark lines thin and pale.
        exposure: A gain. Above 1, highlights clip after the blur; below 1, the signal-to-noise ratio falls.
        fixed_pattern_noise_std: The standard deviation of noise that is constant over time, in 8-bit levels.
        crf: H.264's constant rate factor, or 0 for no compression.
        recording_scale: The ratio of recorded size to output size, to model fusion at a reduced working resolution.
        water_distortion: Whether to apply water-surface distortion, if ``simulator`` is None.
    """

    simulator: Simulator | None
    camera: Camera
    zoom: float = 1.0
    digital_zoom: bool = False
    unblurred_fraction: float = 0.0
    blur_sigmas: tuple[float, float] = (0.0, 0.0)
    gamma: float = 1.0
    exposure: float = 1.0
    fixed_pattern_noise_std: float = 0.0
    crf: int = 0
    recording_scale: float = 1.0
    water_distortion: bool = False

    @classmethod
    def sample_baseline_config(cls, kernel_count: int, rng: np.random.Generator) -> DegradationConfig:
        """Return a config with the paper's turbulence, ``kernel_count`` PSF basis kernels and almost no noise."""
        return cls(_randomize_correlation(Simulator(kernels=kernel_count), rng), Camera(noise=(-0.7, 0.7)))

    @classmethod
    def sample_compressed_config(cls, kernel_count: int, camera: Camera, rng: np.random.Generator) -> DegradationConfig:
        """Return a config with the paper's turbulence, ``kernel_count`` PSF basis kernels, and H.264 at a random CRF.

        The config's camera is ``camera`` without its blur, sharpening and JPEG compression.
        """
        sensor = replace(camera, blur=(0, 0), sharpen=(0, 0), compressed=0)
        return replace(cls.sample_baseline_config(kernel_count, rng), camera=sensor, crf=round(rng.uniform(*CRF_RANGE)))

    @classmethod
    def sample_varied_config(
        cls, simulator: Simulator, camera: Camera, zoom: float, rng: np.random.Generator
    ) -> DegradationConfig:
        """Return a config at ``zoom`` in which each optional degradation is independently enabled at random.

        ``zoom`` is the focal length, relative to that of ``simulator``.
        """

        def sample_optional_value(probability: float, low: float, high: float, default: float = 0.0) -> float:
            """Return a uniform value from ``low`` to ``high`` with ``probability``, and otherwise ``default``."""
            return rng.uniform(low, high) if rng.random() < probability else default

        # Tilt increases more slowly with zoom than blur does.
        min_tilt_scale, max_tilt_scale = (scale * zoom**-0.4 for scale in simulator.tilt_scale)
        # Turbulence near the target has a short spatial correlation length.
        span = simulator.span * float(rng.choice([1, 2, 4, 8, 8]))
        blur_sigmas = sample_optional_value(0.35, 0.4, 1.6) * np.exp(rng.normal(0, 0.2, 2))
        return cls(
            _randomize_correlation(replace(simulator, tilt_scale=(min_tilt_scale, max_tilt_scale), span=span), rng),
            camera,
            zoom,
            digital_zoom=zoom > 1 and rng.random() < 0.3,
            unblurred_fraction=sample_optional_value(0.35 * (zoom <= 1), 0.1, 1.0),
            blur_sigmas=tuple(blur_sigmas.tolist()),
            gamma=sample_optional_value(0.8, 1.8, 2.6, 1.0),
            exposure=sample_optional_value(0.12, 1.0, 1.5, sample_optional_value(0.15, 0.25, 0.7, 1.0)),
            fixed_pattern_noise_std=sample_optional_value(0.3, 0.0, 0.7),
            crf=round(sample_optional_value(0.7, *CRF_RANGE)),
            recording_scale=sample_optional_value(0.35, 1.15, 1.8, 1.0),
        )

    def _apply_turbulence(
        self, simulator: Simulator, clean_frames: list[Tensor], seed: int
    ) -> tuple[list[Tensor], Tensor]:
        """Return the turbulent frames, and the standardized blur and log D/r0 maps averaged over time.

        Each of ``clean_frames`` is ``(1, 3, size, size)`` in [0, 1], and the maps are ``(1, 2, size, size)``. Each
        turbulent frame is ``(1, C, h, h)``, where ``h`` is about ``size / zoom`` and ``C`` is 1 for a grayscale clip.
        """
        size = clean_frames[0].shape[2]
        simulation_size = max(round(size / self.zoom / 8), 2) * 8
        is_grayscale = float(clean_frames[0].std(1).max()) < 1e-4
        channel_count = 1 if is_grayscale else 3  # one channel halves the simulation time
        linear_frames = _map_unique_frames(
            lambda x: _resize_to_square(x[:, :channel_count] ** self.gamma, simulation_size), clean_frames
        )
        steps = simulator.stream(linear_frames, torch.Generator().manual_seed(seed))
        frames, parameter_maps = [], []
        for frame_index, (x, step) in enumerate(zip(linear_frames, steps, strict=True)):
            y = step.y
            if self.unblurred_fraction:
                y = y.lerp(warp_by_flow(x, -step.tilt, "cubic", "mirror"), self.unblurred_fraction)
            if any(self.blur_sigmas):
                y = as_batch(blur_array(as_array(y), *self.blur_sigmas))
            frames.append(y.clamp(min=0) ** (1 / self.gamma))
            if frame_index % 4 == 0:
                parameter_maps.append(simulator.compute_parameter_maps(step)[:, 2:])
        # The maps are logarithmic, so the change of blur width by the zoom and the unblurred blend is an offset.
        blur_scale = size / simulation_size * max(1 - self.unblurred_fraction, 0.1) ** 0.5
        phi = torch.stack(parameter_maps).mean(0) + np.log(blur_scale) / LOG_STRENGTH_STD
        return frames, resize_image(phi, (size, size), "nearest")

    def _simulate_recording(self, frames: list[Tensor], size: int, seed: int) -> list[np.ndarray]:
        """Return ``frames`` after the sensor model, 8-bit quantization and H.264, as float ``(size, size, 3)``.

        Each input frame is ``(1, 1 or 3, h, h)``. Inputs and results are in [0, 1]. ``seed`` determines the noise.
        """
        recorded_size = 2 * round(size * self.recording_scale / 2)
        unit_noise = np.random.default_rng(seed).standard_normal((recorded_size, recorded_size, 1), "f4")
        fixed_pattern_noise = self.fixed_pattern_noise_std / 255 * unit_noise
        recorded_frames = []
        for frame_index, y in enumerate(frames):
            y = (y * self.exposure).clamp(0, 1).expand(-1, 3, -1, -1)
            y = y if self.digital_zoom else _resize_to_square(y, recorded_size)
            y = self.camera.apply_sensor_model(y, seed, frame_index)
            recorded_frames.append(from_float(as_array(_resize_to_square(y, recorded_size)) + fixed_pattern_noise))
        if self.crf:
            recorded_frames = simulate_h264_compression(recorded_frames, self.crf)
        return [as_array(downsample_antialiased(as_batch(to_float(frame)), (size, size))) for frame in recorded_frames]

    def degrade_clip(self, clip: list[np.ndarray], seed: int) -> DegradedClip:
        """Return the degraded frames of ``clip``, the ground truth at the same exposure, and the maps ``phi``.

        Each frame of ``clip`` is ``(size, size, 3)`` in [0, 1]. ``seed`` determines the turbulence and the noise.
        """
        size = len(clip[0])
        clean_frames = _map_unique_frames(
            lambda frame: self.camera.apply_scene_appearance(as_batch(frame), torch.Generator().manual_seed(seed)), clip
        )
        ground_truth = _map_unique_frames(lambda x: as_array((x * self.exposure).clamp(max=1)), clean_frames)
        frames, phi = clean_frames, torch.full((1, 2, size, size), NO_TURBULENCE_PARAMETERS[-1])
        if self.simulator is not None:
            frames, phi = self._apply_turbulence(self.simulator, clean_frames, seed + 1)
        elif self.water_distortion:
            frames = _apply_water_distortion(clean_frames, np.random.default_rng(seed + 1))
        return DegradedClip(ground_truth, self._simulate_recording(frames, size, seed + 2), as_array(phi))
