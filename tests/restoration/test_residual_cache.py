"""``ResidualCache`` skips inference on unchanged regions, with little error."""

import pytest
import torch
from fixtures import convert_to_batch, load_photo_crop

from realatm import Restorer
from realatm.fusion.analysis.working_geometry import WorkingGeometry
from realatm.imaging import blur_image
from realatm.networks.conditioning import ConditionedFrame
from realatm.restoration.residual_cache import ResidualCache, translate_image

KEY_IMAGE = blur_image(convert_to_batch(load_photo_crop(304, 304, top=0, left=100)).contiguous(), 1.2)
GEOMETRY = WorkingGeometry.from_full_frame(torch.empty(288, 288, 3), torch.device("cpu"))


def measure_cached_inference(image, translation=(0.0, 0.0)):
    """Return the fraction of ``image`` that is recomputed after ``KEY_IMAGE``, and the RMS error of the result."""
    sharpen, areas = Restorer.load("video", "cpu").postprocessor.sharpen_frame, []
    cache = ResidualCache(lambda channels: areas.append(channels[:, 0].numel()) or sharpen(channels))
    key_channels, channels = (ConditionedFrame.from_single_image(x, 40).to_channels() for x in (KEY_IMAGE, image))
    cache(key_channels, GEOMETRY, torch.zeros(2))
    error = GEOMETRY.crop_padding(cache(channels, GEOMETRY, torch.tensor(translation)) - sharpen(channels))
    return sum(areas[1:]) / areas[0], float(error.square().mean().sqrt())


@pytest.mark.parametrize("translation", [(0.0, 0.0), (1.4, -0.7)])
def test_residual_is_reused_under_camera_translation(translation):
    image = translate_image(KEY_IMAGE, -translation[0], -translation[1])
    recomputed_fraction, error = measure_cached_inference(image, translation)
    assert recomputed_fraction < 0.3 and error < 0.006


XFAIL_RESIDUAL_ERROR = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="partial inference differs from full inference by an RMS above 0.003"
)


@pytest.mark.parametrize("max_error", [0.006, pytest.param(0.003, marks=XFAIL_RESIDUAL_ERROR)])
def test_only_changed_region_is_recomputed(max_error):
    image = KEY_IMAGE.clone()
    image[..., 100:130, 200:240] = KEY_IMAGE[..., 40:70, 60:100]
    recomputed_fraction, error = measure_cached_inference(image)
    assert 0 < recomputed_fraction < 0.4 and error < max_error


def test_unrelated_image_is_fully_recomputed():
    assert measure_cached_inference(KEY_IMAGE.flip(2)) == (1, pytest.approx(0, abs=1e-6))
