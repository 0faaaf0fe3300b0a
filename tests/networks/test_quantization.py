"""Int8 residual blocks approximate the float32 blocks that they replace."""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from fixtures import convert_to_batch, load_photo_crop

from realatm import Restorer
from realatm.imaging import blur_image
from realatm.networks.conditioning import ConditionedFrame
from realatm.networks.quantization import QuantizedBlock, cpu_has_int8
from realatm.networks.unet import ResidualBlock

pytestmark = pytest.mark.skipif(not cpu_has_int8(), reason="needs an x86 CPU with AVX2")


@torch.inference_mode()
@pytest.mark.parametrize("magnitude", [1e-4, 1, 1e4])
def test_int8_relative_error_is_small_for_any_input_magnitude(magnitude):
    torch.manual_seed(0)
    block = ResidualBlock(32)
    x = magnitude * torch.randn(2, 32, 20, 24).contiguous(memory_format=torch.channels_last)
    expected = block(x) - x
    error = QuantizedBlock(block, block.first, block.second)(x) - x - expected
    assert 0 < error.std() < 0.04 * expected.std()


def test_quantized_video_model_is_within_half_a_gray_level_of_float32():
    inference = Restorer.load("video", "cpu").inference
    blurred = blur_image(convert_to_batch(load_photo_crop(192, 192)), 1.5)
    y = ConditionedFrame.from_single_image(blurred, 40).to_channels()
    error = 255 * (inference(y) - inference(y, use_float32=True))
    assert 0 < error.std() < 0.5
    assert not any(isinstance(layer, QuantizedBlock) for layer in inference.generator.modules())


def test_restorer_is_picklable_after_quantized_inference():
    restorer, image = Restorer.load("video", "cpu"), load_photo_crop(192, 192)
    expected = restorer(image)
    assert (pickle.loads(pickle.dumps(restorer))(image) == expected).all()


def test_int8_accumulation_does_not_overflow_without_vnni():
    program = """
import torch
from realatm.networks.unet import ResidualBlock
from realatm.networks.quantization import QuantizedBlock
torch.cpu._is_vnni_supported = lambda: False
torch.set_grad_enabled(False)
block, x = ResidualBlock(32), torch.ones(1, 32, 16, 16).contiguous(memory_format=torch.channels_last)
block.first.weight.fill_(0.01)
torch.testing.assert_close(QuantizedBlock(block, block.first, block.second)(x), block(x), atol=0.05, rtol=0)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
