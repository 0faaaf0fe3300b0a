"""The image operators: agreement of the OpenCV and PyTorch backends, and expected values."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fixtures import copy_between_guard_pages
from hypothesis import given
from hypothesis import strategies as st

from realatm import imaging
from realatm.imaging import arrays, opencv, pytorch

TAPS_X, TAPS_Y = np.float32([0.1, -0.3, 0.5, 0.2, 0.4]), np.float32([0.7, 0.2, 0.1])
OPERATOR_CASES = {
    "blur": ("convolve_separable", lambda image: imaging.blur_image(image, 1.7)),
    "wide blur": ("convolve_separable", lambda image: imaging.blur_image(image, 4.6)),
    "zero border": ("convolve_separable", lambda image: imaging.convolve_separable(image, TAPS_X, TAPS_Y, "zero")),
    "mirror border": ("convolve_separable", lambda image: imaging.convolve_separable(image, TAPS_X, TAPS_Y, "mirror")),
    "single tap": ("convolve_separable", lambda image: imaging.convolve_separable(image, TAPS_X, TAPS_Y[:1])),
    "linear upsample": ("resize_image", lambda image: imaging.resize_image(image, (81, 75))),
    "cubic upsample": ("resize_image", lambda image: imaging.resize_image(image, (81, 75), "cubic")),
    "linear downsample": ("resize_image", lambda image: imaging.resize_image(image, (2, 9))),
    "cubic downsample": ("resize_image", lambda image: imaging.resize_image(image, (2, 9), "cubic")),
    "pool by 2": ("average_pool", lambda image: imaging.average_pool(image, 2)),
    "pool by 3": ("average_pool", lambda image: imaging.average_pool(image, 3)),
    "dilate_image": ("dilate_image", lambda image: imaging.dilate_image(image, 2)),
    "erode_image": ("erode_image", imaging.erode_image),
    "median": ("apply_median_filter", imaging.apply_median_filter),
    "gradients": ("compute_gradients", imaging.compute_gradients),
    "box filter": ("apply_box_filter", lambda image: imaging.apply_box_filter(image, 2)),
    "pixel unshuffle": (
        "pixel_unshuffle",
        lambda image: imaging.pixel_unshuffle(imaging.resize_image(image, (14, 50))),
    ),
    "pixel shuffle": ("pixel_shuffle", lambda image: imaging.pixel_shuffle(image.repeat(1, 4, 1, 1))),
}
"""Maps each case to the name of a backend function and to an operator that calls it."""
WARP_MODES = [*product(["linear", "cubic"], ["edge", "mirror", "zero"]), ("spline", "mirror")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SIZES = st.integers(3, 70)
MEMORY_FORMATS = st.sampled_from([torch.contiguous_format, torch.channels_last])


def make_noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def make_uniform_flow(dx, dy, height, width):
    return torch.tensor([dx, dy]).view(1, 2, 1, 1).expand(1, 2, height, width)


def run_on_backend(backend, function_name, operator, *inputs):
    """Return ``operator(*inputs)``, and assert that it called ``function_name`` of ``backend``."""
    with patch.object(backend, function_name, wraps=getattr(backend, function_name)) as spy:
        result = operator(*inputs)
    spy.assert_called()
    return result


def assert_backends_agree(function_name, operator, inputs, device, tolerance):
    expected = run_on_backend(pytorch, function_name, operator, *(tensor.double().to(device) for tensor in inputs))
    actual = run_on_backend(opencv, function_name, operator, *map(copy_between_guard_pages, inputs))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False, check_device=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", OPERATOR_CASES)
@given(height=SIZES, width=SIZES, memory_format=MEMORY_FORMATS)
def test_opencv_and_pytorch_operators_produce_equal_results(case, device, height, width, memory_format):
    image = make_noise(2, 3, height, width).contiguous(memory_format=memory_format)
    assert_backends_agree(*OPERATOR_CASES[case], [image], device, tolerance=2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("interpolation", "border"), WARP_MODES)
@pytest.mark.parametrize("max_shift", [0.3, 5, 200])
@given(height=SIZES, width=SIZES, memory_format=MEMORY_FORMATS)
def test_opencv_and_pytorch_warps_produce_equal_results(
    interpolation, border, max_shift, device, height, width, memory_format
):
    image, flow = make_noise(2, 3, height, width), (make_noise(2, 2, height, width) * 2 - 1) * max_shift
    inputs = [tensor.contiguous(memory_format=memory_format) for tensor in (image, flow)]
    assert_backends_agree(
        "warp_by_flow", lambda *tensors: imaging.warp_by_flow(*tensors, interpolation, border), inputs, device, 1e-4
    )


@pytest.mark.parametrize(("interpolation", "border"), WARP_MODES)
@pytest.mark.parametrize("flow_size", [(7, 9), (90, 100)])
def test_warp_backends_agree_when_flow_and_image_sizes_differ(interpolation, border, flow_size):
    inputs = make_noise(1, 2, 20, 24), make_noise(1, 2, *flow_size) * 4 - 2
    assert_backends_agree(
        "warp_by_flow", lambda *tensors: imaging.warp_by_flow(*tensors, interpolation, border), inputs, "cpu", 1e-4
    )


@pytest.mark.parametrize("case", OPERATOR_CASES)
def test_operator_propagates_gradients(case):
    result = OPERATOR_CASES[case][1](make_noise(1, 3, 8, 10).requires_grad_())
    assert all(output.requires_grad for output in (result if isinstance(result, tuple) else [result]))


@pytest.mark.parametrize(("interpolation", "border"), WARP_MODES)
def test_non_finite_flow_reads_no_memory_outside_image(interpolation, border):
    image = make_noise(1, 1, 8, 40)
    flow = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, 0.0]).repeat(2 * 8 * 8).view(1, 2, 8, 40)
    warped = imaging.warp_by_flow(copy_between_guard_pages(image), flow, interpolation, border)
    torch.testing.assert_close(warped[..., 4::5], image[..., 4::5], atol=1e-4, rtol=0)


def test_warp_samples_at_position_plus_flow():
    image = make_noise(1, 1, 8, 8)
    torch.testing.assert_close(
        imaging.warp_by_flow(image, make_uniform_flow(2.0, 1.0, 8, 8))[..., :7, :6], image[..., 1:, 2:]
    )


def test_spline_warp_preserves_high_frequencies_through_repeated_resampling():
    warped = stripes = torch.sin(torch.arange(256) * 2 * torch.pi / 8).expand(1, 1, 8, 256).contiguous()
    for _ in range(16):
        warped = imaging.warp_by_flow(warped, make_uniform_flow(0.5, 0.0, 8, 256), "spline", "mirror")
    torch.testing.assert_close(warped[..., 32:192], stripes[..., 40:200], atol=0.025, rtol=0)


def test_repeated_spline_warp_by_zero_flow_is_identity():
    image = warped = make_noise(1, 3, 24, 30)
    for _ in range(100):
        warped = imaging.warp_by_flow(warped, torch.zeros(1, 2, 24, 30), "spline", "mirror")
    torch.testing.assert_close(warped, image, atol=2e-3, rtol=0)


def test_warp_accepts_image_wider_than_opencv_limit():
    image = make_noise(1, 1, 2, 32_768)
    torch.testing.assert_close(imaging.warp_by_flow(image, torch.zeros(1, 2, 2, 32_768)), image, atol=5e-3, rtol=0)


def test_nearest_and_corner_aligned_resize_preserve_samples_and_area_resize_averages_blocks():
    image = make_noise(1, 2, 8, 12)
    assert torch.equal(imaging.resize_image(image, (16, 24), "nearest")[..., 1::2, ::2], image)
    torch.testing.assert_close(imaging.resize_image(image, (2, 3), "area"), imaging.average_pool(image, 4))
    torch.testing.assert_close(imaging.resize_image(image, (15, 23), "cubic", align_corners=True)[..., ::2, ::2], image)


def test_antialiased_resize_suppresses_aliasing():
    stripes = (torch.arange(90) % 2).float().expand(1, 1, 9, 90)
    assert imaging.resize_image(stripes, (3, 30), "cubic").std() > 0.4
    assert imaging.resize_image(stripes, (3, 30), "cubic", antialias=True).std() < 0.05


@pytest.mark.parametrize("channel_shape", [(), (1,), (3,)])
def test_array_operators_preserve_channel_axis_and_interpret_size_as_height_width(channel_shape):
    image = make_noise(8, 12, *channel_shape).numpy()
    translation = np.float32([[1, 0, 2], [0, 1, 1]])
    assert arrays.blur_array(image, 1.0).shape == arrays.box_blur_array(image, 3).shape == image.shape
    assert arrays.resize_array(image, (4, 5)).shape == (4, 5, *channel_shape)
    np.testing.assert_allclose(arrays.warp_array_affine(image, translation, (8, 12))[1:, 2:], image[:-1, :-2])
    np.testing.assert_allclose(arrays.correlate_array(image, np.float32([[0, 0, 1]]))[:, :-1], image[:, 1:])
