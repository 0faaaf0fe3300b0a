"""The video model must not amplify compression artifacts on a smooth subject, such as a planet."""

import cv2
import numpy as np
import pytest
import torch
from fixtures import add_turbulence

from realatm import Restorer
from realatm.imaging import blur_image
from realatm.media.frame import from_float, to_float
from realatm.media.video.writer import simulate_h264_compression
from realatm.networks.conditioning import DEFAULT_DIFFERENTIAL_TILT, ConditionedFrame
from realatm.tensors import pixels_to_planes


def test_h264_artifacts_on_blurred_planet_are_not_doubled():
    y, x = np.mgrid[:192, :192]
    disk = (np.hypot(y - 96, x - 96) < 70) * (0.6 + 0.1 * np.sin(y / 9))
    planet = from_float(cv2.GaussianBlur(disk, (0, 0), 6)[..., None].repeat(3, 2))
    rng = np.random.default_rng(0)
    noisy = [
        from_float(to_float(frame) + rng.normal(0, 0.01, (192, 192, 1))) for frame in add_turbulence([planet] * 12, 2.5)
    ]
    compressed = simulate_h264_compression(noisy, 32)

    def measure_horizontal_detail(frame):
        """Return the standard deviation of the second difference along x, which is 0 for the horizontal bands."""
        return np.diff(to_float(frame)[66:126, 66:126], 2, axis=1).std()

    restored = Restorer.load("video").still(compressed)
    assert measure_horizontal_detail(restored) < 2 * measure_horizontal_detail(compressed[6])


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="the generator amplifies a faint 8-pixel pattern about 16 times when its tilt input reports strong blur",
)
def test_block_artifacts_on_strongly_blurred_planet_are_not_amplified():
    y, x = np.mgrid[:192, :192]
    planet = cv2.GaussianBlur((np.hypot(y - 96, x - 96) < 70) * 0.7, (0, 0), 14)
    artifacts = 0.001 * (np.sin(x * np.pi / 4) + np.sin(y * np.pi / 4)) * (planet > 0.05)
    postprocessor = Restorer.load("video").postprocessor

    def apply_generator(image):
        conditioned = ConditionedFrame.from_single_image(image, 48)
        conditioned = conditioned._replace(
            tilt=torch.full_like(conditioned.tilt, 5 * DEFAULT_DIFFERENTIAL_TILT), variance=conditioned.variance + 1e-5
        )
        return postprocessor.sharpen_frame(conditioned.to_channels(), use_float32=True)

    def apply_unsharp_mask(image):
        """Sharpen linearly, as a negative control that cannot distinguish artifacts from detail."""
        return image + 3 * (image - blur_image(image, 14))

    def measure_gain(sharpen):
        clean, degraded = (
            sharpen(pixels_to_planes(torch.tensor(image[..., None]))) for image in (planet, planet + artifacts)
        )
        return float((degraded - clean).std() / artifacts.std())

    if measure_gain(apply_unsharp_mask) <= 3:  # not an assertion, which the xfail marker would hide
        pytest.fail("the negative control does not amplify the artifacts")
    assert measure_gain(apply_generator) < 3
