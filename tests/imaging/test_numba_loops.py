"""The Numba loops and the interleaved cubic warp agree with the PyTorch backend."""

import pytest
import torch

from realatm.imaging import opencv, pytorch


def make_random_tensor(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("size", [(2, 2), (7, 9), (32, 48)])
def test_gradient_products_match_pytorch(size):
    image, error = (make_random_tensor(2, 1, *size, seed=seed) for seed in (0, 1))
    expected = pytorch.pool_gradient_products(image, error)
    torch.testing.assert_close(opencv.pool_gradient_products(image, error), expected)


@pytest.mark.parametrize("border", ["edge", "zero"])
@pytest.mark.parametrize(("interpolation", "channel_count"), [("linear", 40), ("cubic", 3)])
def test_multichannel_warp_matches_pytorch(interpolation, channel_count, border):
    image, flow = make_random_tensor(2, channel_count, 11, 13), 8 * make_random_tensor(2, 2, 9, 14, seed=1) - 4
    expected = pytorch.warp_by_flow(image, flow, interpolation, border)
    torch.testing.assert_close(opencv.warp_by_flow(image, flow, interpolation, border), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shift", [float("nan"), float("inf"), -1e30])
def test_bilinear_warp_treats_invalid_flow_as_outside_the_image(shift):
    assert not opencv.warp_by_flow(
        make_random_tensor(1, 2, 5, 6), torch.full((1, 2, 5, 6), shift), "linear", "zero"
    ).any()
