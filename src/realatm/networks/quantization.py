"""Dynamic int8 quantization of residual blocks. An x86 CPU multiplies int8 twice as fast as bfloat16.

Each input is scaled by its maximum magnitude, so it needs no calibration and cannot saturate. The convolutions' outputs
and the residual sum stay in floating point.
"""

from functools import cache
from typing import cast

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from realatm.devices import cpu_has_bf16
from realatm.memory import describe_allocation_failure

SIGNED_ZERO_POINT = 128  # the uint8 value that represents 0 in an input that can be negative
MAX_INT8_RELATIVE_ERROR = 0.06  # the relative L2 error that cpu_has_int8 accepts; a correct result has about 0.02
ONEDNN_CONV_GEOMETRY = [1, 1], [1, 1], [1, 1], 1  # stride, padding, dilation and groups of a 3×3 convolution


def _quantize_activations(x: Tensor, zero_point: int) -> tuple[Tensor, float, int]:
    """Return the channels-last features ``x`` ``(B, C, H, W)`` as uint8, with their scale and ``zero_point``.

    A uint8 value ``q`` represents ``(q - zero_point) * scale``.
    """
    rows = x.permute(0, 2, 3, 1).flatten(2)
    minimum, maximum = rows.aminmax()
    scale = max(-float(minimum), float(maximum), 1e-20) / (255 - zero_point)
    # OpenCV needs one pass where PyTorch needs four. The results are non-negative, so its absolute value is a no-op.
    quantized_rows = cv2.convertScaleAbs(rows.float().flatten(0, 1).numpy(), alpha=1 / scale, beta=zero_point)
    return torch.from_numpy(quantized_rows).view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2), scale, zero_point


def _pack_weights(layer: nn.Conv2d) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the int8 weights of ``layer`` in oneDNN's layout, and each output channel's scale, zero point and bias.

    The scales, zero points and biases are each ``(layer.out_channels,)``.
    """
    max_weight = 127 if torch.cpu._is_vnni_supported() else 63  # without VNNI, sums of two products must fit 16 bits
    weight = layer.weight.detach().contiguous()
    scales = weight.abs().amax((1, 2, 3)).clamp(min=1e-20) / max_weight
    quantized_weight = (weight / scales.view(-1, 1, 1, 1)).round().to(torch.int8)
    packed_weight = torch.ops.onednn.qconv_prepack(quantized_weight, scales, 1.0, 0, *ONEDNN_CONV_GEOMETRY, None)
    return (
        packed_weight,
        scales,
        torch.zeros(len(scales), dtype=torch.long),
        layer.get_parameter("bias").detach().clone(),
    )


class QuantizedBlock(nn.Module):
    """An inference-only int8 replacement for ``block``, which must compute ``x + second(relu(first(x)))``."""

    def __init__(self, block: nn.Module, first: nn.Conv2d, second: nn.Conv2d) -> None:
        super().__init__()
        self.block, self.first, self.second = block, _pack_weights(first), _pack_weights(second)

    def forward(self, x: Tensor) -> Tensor:
        """Return the residual block's output, of the shape and dtype of the channels-last ``x`` ``(B, C, H, W)``."""
        if x.shape[2] * x.shape[3] <= x.shape[1]:  # for such small inputs, oneDNN repacks the weights on every call
            return self.block(x)
        convolve, arguments = torch.ops.onednn.qconv2d_pointwise, (*ONEDNN_CONV_GEOMETRY, 1.0, 0, x.dtype)
        hidden_features = convolve(
            *_quantize_activations(x, SIGNED_ZERO_POINT), *self.first, *arguments, "relu", [], ""
        )
        return convolve(*_quantize_activations(hidden_features, 0), *self.second, *arguments, "none", [], "").add_(x)


@torch.no_grad()
def _measure_int8_error() -> float:
    """Return the relative L2 error of a random 32-channel ``QuantizedBlock`` against the same block in float32.

    The result is the maximum over float32 input and, if the CPU supports it, bfloat16 input.
    """
    generator = torch.Generator().manual_seed(0)  # the caller's random state must not change
    weight, bias = (0.1 * torch.randn(shape, generator=generator) for shape in ((32, 32, 3, 3), (32,)))
    layer = cast(nn.Conv2d, nn.ParameterDict({"weight": weight, "bias": bias}))
    x = torch.randn(1, 32, 12, 12, generator=generator).contiguous(memory_format=torch.channels_last)
    residual = F.conv2d(F.conv2d(x, weight, bias, padding=1).relu(), weight, bias, padding=1)
    block = QuantizedBlock(nn.Identity(), layer, layer)
    dtypes = (torch.float32, torch.bfloat16) if cpu_has_bf16() else (torch.float32,)
    errors = torch.stack([(block(x.to(dtype)) - x - residual).norm() for dtype in dtypes])
    return float(errors.max() / residual.norm())


@cache
def cpu_has_int8() -> bool:
    """Return whether the CPU has AVX2 or AVX-512, and PyTorch's private int8 operators give correct results on it."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    try:
        with torch.autocast("cpu", enabled=False):
            return _measure_int8_error() < MAX_INT8_RELATIVE_ERROR
    except Exception as error:  # any release of PyTorch may remove these operators or change their signatures
        if describe_allocation_failure(error):
            raise
        return False
