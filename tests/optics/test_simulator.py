"""The turbulence simulator and the camera model: agreement with theory, determinism and input validation."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fixtures import convert_to_batch, load_photo_crop

import realatm
from realatm.errors import InputError
from realatm.imaging import warp_by_flow
from realatm.optics import psf
from realatm.optics.camera import Camera
from realatm.optics.random_fields import DEFAULT_OBJECT_PIXEL_SIZE, RandomFieldFilters
from realatm.optics.render import compute_interpolation_matrix
from realatm.optics.simulator import Simulator
from realatm.optics.zernike import compute_covariance, evaluate_modes

CPU = torch.device("cpu")


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def test_zernike_covariance_matches_noll_values():
    covariance = compute_covariance()
    variances = covariance.diagonal()
    np.testing.assert_allclose(variances[[0, 2, 5, 9]], [0.448879, 0.023218, 0.006191, 0.002454], atol=1e-6)
    np.testing.assert_allclose([covariance[0, 6], covariance[2, 9]], [-0.014164, -0.003879], atol=1e-6)
    residuals = 1.0324 - variances.cumsum()[[0, 1, 4, 8, 19, 34]]
    np.testing.assert_allclose(residuals, [0.5835, 0.1347, 0.0650, 0.0402, 0.0208, 0.0131], atol=1e-4)


def test_zernike_modes_are_orthonormal():
    modes, mask = evaluate_modes(256)
    np.testing.assert_allclose(modes[:, mask] @ modes[:, mask].T / mask.sum(), np.eye(35), atol=0.02)


def test_unaberrated_pupil_produces_airy_pattern_and_tilt_translates_it():
    airy = psf.compute_focal_intensity(torch.zeros(35))
    assert airy.max() == pytest.approx(np.pi / 16, abs=0.003) and airy.sum() == pytest.approx(0.978, abs=0.003)
    tilted = psf.compute_focal_intensity(torch.eye(35)[0] * np.pi / 4)
    torch.testing.assert_close(tilted[:, 1:], airy[:, :-1], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("strength", "expected"),
    [(0.5, (0.615, 0.741, 0.373, 0.963)), (1, (0.487, 0.445, 0.338, 0.887)), (2, (0.232, 0.175, 0.242, 0.688))],
)
def test_long_and_short_exposure_mtf_and_strehl_ratio_match_theory(strength, expected):
    white_noise = torch.randn(2000, 35, generator=create_generator())
    long_exposure = strength ** (5 / 6) * white_noise @ psf.compute_mixing_matrix(CPU).T
    short_exposure = long_exposure * (torch.arange(35) > 1)  # without the tilt modes
    actual, airy_peak = [], psf.compute_focal_intensity(torch.zeros(35), 64, 64).max()
    for coefficients, frequency_index in ((long_exposure, 8), (short_exposure, 16)):
        chunk_means = [psf.compute_focal_intensity(chunk, 64, 64).mean(0) for chunk in coefficients.split(100)]
        mean_psf = torch.stack(chunk_means).mean(0)
        actual += [torch.fft.fft2(mean_psf)[0, frequency_index].abs(), mean_psf[32, 32] / airy_peak]
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_random_field_spatial_correlation_matches_theory():
    filters, generator = RandomFieldFilters(160, 160, 8, True, DEFAULT_OBJECT_PIXEL_SIZE, CPU), create_generator()
    tilt, modes = filters(*(torch.randn(60, *shape, generator=generator) for shape in filters.get_noise_shapes()))

    def measure_correlations(field, lags):
        return [1 - (field[..., lag:] - field[..., :-lag]).square().mean() / 2 for lag in lags]

    longitudinal, transverse = (measure_correlations(tilt[:, axis], (3, 13, 53)) for axis in (0, 1))
    np.testing.assert_allclose([longitudinal, transverse], [[0.956, 0.814, 0.582], [0.982, 0.905, 0.732]], atol=0.03)
    np.testing.assert_allclose(measure_correlations(modes[:, 2], (1, 2, 4)), [0.62, 0.42, 0.25], atol=0.03)


@pytest.mark.parametrize(("strength", "expected_pixels"), [(0.5, 0.479), (2.0, 1.520)])
def test_rms_tilt_matches_theory(strength, expected_pixels):
    tilt = Simulator((strength, strength), "physical", kernels=1)(torch.zeros(1200, 3, 8, 8), create_generator()).tilt
    np.testing.assert_allclose(tilt.square().mean((0, 2, 3)).sqrt(), expected_pixels, rtol=0.05)


@pytest.mark.parametrize(("preset", "spacing", "min_psnr"), [("p2s", 16, 43), ("physical", 8, 52)])
def test_psf_basis_approximates_convolution_with_exact_psfs(preset, spacing, min_psnr):
    x = convert_to_batch(load_photo_crop(48, 48))
    degraded = Simulator((2, 2), preset)(x, create_generator())
    warped_and_ones = torch.cat([warp_by_flow(x, -degraded.tilt, "cubic", "mirror"), torch.ones_like(x[:, :1])], 1)
    padded = F.pad(warped_and_ones, [16] * 4, "reflect")[0, :, None]
    positions = F.pad(torch.arange(48.0)[None], (16, 16), "reflect")[0]
    node_weights = compute_interpolation_matrix(positions, 48 // spacing + 1, spacing).T
    kernels = psf.compute_psfs(degraded.coefficients[0].permute(1, 2, 0))
    blurred = sum(
        F.conv2d(padded * weights_y[:, None] * weights_x, kernels[row, column].flip(0, 1)[None, None])
        for row, weights_y in enumerate(node_weights)
        for column, weights_x in enumerate(node_weights)
    )[:, 0]
    expected = (blurred[:3] / blurred[3]).clamp(0, 1)
    assert -10 * (degraded.y[0] - expected).square().mean().log10() > min_psnr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("size", [(1, 1), (5, 70), (37, 20)])
def test_constant_image_of_any_size_is_unchanged(size, device):
    x = torch.full((2, 3, *size), 0.6, device=device)
    torch.testing.assert_close(Simulator()(x, torch.Generator(device)).y, x, atol=1e-4, rtol=0)


def test_output_is_determined_by_generator_seed():
    x = convert_to_batch(load_photo_crop())
    first, same_seed, other_seed = (Simulator()(x, create_generator(seed)).y for seed in (1, 1, 2))
    assert torch.equal(first, same_seed) and not torch.equal(first, other_seed)


def test_stream_has_requested_temporal_correlation_and_constant_strength():
    simulator = Simulator(correlation=(0.6, 0.6), kernels=1)
    first, second = simulator.stream([torch.zeros(500, 3, 16, 16)] * 2, create_generator())
    assert torch.equal(first.strength, second.strength)
    assert np.corrcoef(first.tilt.flatten(), second.tilt.flatten())[0, 1] == pytest.approx(0.6, abs=0.06)


def test_mean_tilt_is_removed_and_parameter_maps_are_standardized():
    simulator = Simulator(remove_mean_tilt=True)
    degraded = simulator(torch.zeros(40, 3, 160, 160), create_generator())
    maps = simulator.compute_parameter_maps(degraded)
    assert degraded.tilt.mean((2, 3)).abs().max() < 1e-5 and maps.shape == (40, 4, 80, 80)
    np.testing.assert_allclose([maps.mean((0, 2, 3)) + 1, maps.std((0, 2, 3))], 1, atol=0.35)


def test_default_camera_is_identity():
    x = torch.full((1, 3, 64, 64), 0.5)
    assert torch.equal(Camera().apply_sensor_model(x, 0), x)


def test_camera_noise_has_requested_std_and_differs_between_frames():
    x = torch.full((1, 3, 64, 64), 0.5)
    first, second = (Camera(noise=(4, 4)).apply_sensor_model(x, 0, frame_index) for frame_index in (0, 1))
    assert 255 * first.std() == pytest.approx(4, rel=0.05) and not torch.equal(first, second)


def test_descending_strength_range_is_rejected():
    with pytest.raises(InputError, match="strength"):
        Simulator((2, 1))


def test_simulator_without_generator_uses_global_seed():
    x, simulator = convert_to_batch(load_photo_crop()), realatm.Simulator(1.5)
    torch.manual_seed(0)
    first, second = simulator(x), simulator(x)
    torch.manual_seed(0)
    assert torch.equal(simulator(x).y, first.y) and not torch.equal(first.y, second.y) and first.strength == 1.5


def test_gradient_is_adjoint_of_degradation():
    torch.manual_seed(0)
    x = (0.4 + 0.2 * torch.rand(2, 3, 24, 40)).requires_grad_()
    perturbation, output_gradient = 0.05 * torch.randn_like(x).clamp(-1, 1), torch.rand_like(x)
    with torch.inference_mode():  # also populates the simulator's caches with inference tensors
        perturbed_y = Simulator(1.1)(x.detach() + perturbation, create_generator()).y
    y = Simulator(1.1)(x, create_generator()).y
    (gradient,) = torch.autograd.grad(y, x, output_gradient)
    expected = float(((perturbed_y - y.detach()) * output_gradient).sum())
    assert float((gradient * perturbation).sum()) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        ([torch.full((1, 3, 8, 8), 128, dtype=torch.uint8)], "divide by 255"),
        ([np.zeros((1, 3, 8, 8))], "not ndarray"),
        ([torch.full((1, 3, 8, 8), 128.0)], "from 128 to 128"),
        ([torch.full((1, 3, 8, 8), -1.0)], "from -1"),
        ([torch.full((1, 3, 8, 8), torch.nan)], "finite"),
        ([torch.zeros(3, 8, 8)], r"not \(3, 8, 8\)"),
        ([torch.zeros(1, 8, 8, 3)], "1 to 4 channels"),
        ([torch.zeros(1, 3, 8, 8), torch.zeros(2, 3, 8, 8)], "one shape"),
    ],
)
def test_invalid_dtype_shape_or_value_range_is_rejected(clip, message):
    with pytest.raises(InputError, match=message):
        list(Simulator().stream(clip))
